"""Real DeepSpeed on two CPU ranks: every set-up in turn, through one front end or bare.

Each set-up gets a folder, in which each rank leaves what its model was given and the weights that
it had, so that the test can work the true numbers out.
"""

import os
import sys
import warnings
from contextlib import chdir, nullcontext
from pathlib import Path

import accelerate
import deepspeed
import torch
import transformers
from deepspeed.accelerator import get_accelerator

import layerscope
from layerscope.callbacks.transformers import LayerscopeCallback
from tests.field.deepspeed_task import BATCH, RATE, SET_UPS, STEPS, WINDOW, Regression, samples


class Diary:
    """The batches of each step, the weights before and after it, and whether it was skipped."""

    def __init__(self, model):
        self.model, self.weights, self.batches, self.skipped = model, [], [], []
        model.register_forward_pre_hook(self._keep_batch, with_kwargs=True)

    def _keep_batch(self, model, args, kwargs):
        self.batches.append({name: kwargs[name].double() for name in ("x", "labels")})

    def keep_weights(self):
        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            named = self.model.named_parameters()
            self.weights.append({name: weight.detach().double() for name, weight in named})

    def end_step(self, engine):
        self.keep_weights()
        self.skipped.append(not engine.was_step_applied())


def config_of(set_up):
    return {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_accumulation_steps": WINDOW,
        "gradient_clipping": 0.5,
        **SET_UPS[set_up],
    }


def own_loop(model, diary, set_up, watched):
    """In a process's first set-up, `watch(model)` also comes before the process group."""
    monitor = layerscope.watch(model) if watched == "model" else None
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    config = config_of(set_up)
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if watched == "engine":
        monitor = layerscope.watch(engine)
    elif watched == "steps":
        monitor = layerscope.watch(engine, optimizer)
    of_another_model = torch.ones(2, requires_grad=True)
    dtype = next(model.parameters()).dtype
    x, labels = (values[engine.global_rank :: 2].split(BATCH) for values in samples())
    with monitor or nullcontext():
        diary.keep_weights()
        for index in range(STEPS * WINDOW):
            engine.backward(engine(x=x[index].to(dtype), labels=labels[index])["loss"])
            engine.step()
            if (index + 1) % WINDOW == 0:
                diary.end_step(engine)
                if watched == "steps":
                    monitor.step()
                of_another_model.square().sum().backward()


def in_trainer(model, diary, set_up, watched):
    class KeepDiary(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            diary.keep_weights()

        def on_step_end(self, *args, **kwargs):
            diary.end_step(trainer.model_wrapped)

    config = config_of(set_up)
    args = transformers.TrainingArguments(
        "output",
        deepspeed=config,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=WINDOW,
        max_grad_norm=config["gradient_clipping"],
        bf16="bf16" in config,
        fp16="fp16" in config,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_steps=STEPS,
        save_strategy="no",
        disable_tqdm=True,
    )
    data = [{"x": x, "labels": label} for x, label in zip(*samples(), strict=True)]
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[KeepDiary()])
    if watched:
        trainer.add_callback(LayerscopeCallback())
    trainer.train()


FRONT_ENDS = {
    "bare_loop": (own_loop, None),
    "watch_model": (own_loop, "model"),
    "watch_engine": (own_loop, "engine"),
    "counted_by_loop": (own_loop, "steps"),
    "bare_trainer": (in_trainer, None),
    "callback": (in_trainer, "callback"),
}


def record(front_end, set_up):
    train, watched = FRONT_ENDS[front_end]
    torch.manual_seed(0)
    diary = Diary(Regression())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(diary.model, diary, set_up, watched)
    ours = [str(w.message) for w in caught if issubclass(w.category, layerscope.LayerscopeWarning)]
    kept = {name: getattr(diary, name) for name in ("weights", "batches", "skipped")}
    torch.save({**kept, "warnings": ours}, f"rank-{os.environ['RANK']}.pt")


if __name__ == "__main__":
    # Both refuse 16-bit training on a CPU like most, where torch is only slower at it.
    get_accelerator().is_fp16_supported = lambda: True
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    # Without a backend for the CPU, Accelerate would give both ranks the same batches.
    backend = "gloo", accelerate.DistributedType.MULTI_CPU
    accelerate.PartialState._prepare_backend = lambda *args: backend
    # Ranks talk through gloo, so that no C++ extension is built for shared memory.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    for front_end in sys.argv[1:]:
        for set_up in SET_UPS:
            folder = Path(front_end, set_up)
            folder.mkdir(parents=True, exist_ok=True)
            with chdir(folder):
                record(front_end, set_up)
