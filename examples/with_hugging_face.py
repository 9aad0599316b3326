"""Drive `layerscope.watch` from another trainer's callbacks: here, Hugging Face's `Trainer`.

It trains a tiny GPT-2, from scratch, on the bytes of Python's own `argparse` source. It needs
`pip install transformers accelerate`, and downloads nothing.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import layerscope
from layerscope import probes, sinks


class Layerscope(TrainerCallback):
    """The optimizer's hooks do the rest: accumulation, clipping and the loss scale."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.monitor = layerscope.watch(
            parts["model"],
            parts["optimizer"],
            probes.defaults(every_n_steps=10),
            [sinks.TensorBoard(args.output_dir)],
            start_step=state.global_step,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.monitor.step()
        control.should_training_stop |= self.monitor.should_stop

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.monitor.epoch()

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.monitor.close()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tiny GPT-2 under layerscope.")
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
    data = [{"input_ids": row, "labels": row} for row in text.unfold(0, 64, 64)]
    sizes = {"n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 2}
    config = GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes)
    arguments = TrainingArguments(
        "runs/hugging_face",
        max_steps=steps,
        learning_rate=1e-3,
        gradient_accumulation_steps=2,
        report_to=[],
        save_strategy="no",
    )
    Trainer(
        GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Layerscope()]
    ).train()
    print("Open the result with: tensorboard --logdir runs/hugging_face")


if __name__ == "__main__":
    main()
