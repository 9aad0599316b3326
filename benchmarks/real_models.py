"""`defaults()` on ResNet-50 and GPT-2, as a share of step time: `python -m benchmarks.real_models`.

The models have their real sizes and random weights. Sampled and plain steps take turns on one
model under one monitor, which writes TensorBoard files and flushes after each sampled step.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

import layerscope
from benchmarks.timing import interleaved, report
from layerscope import probes, sinks

NEVER = 10**9


def resnet50(size: int) -> tuple[nn.Module, dict[str, Tensor]]:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    images, labels = torch.randn(size, 3, 224, 224), torch.randint(1000, (size,))
    return model, {"pixel_values": images, "labels": labels}


def gpt2(size: int) -> tuple[nn.Module, dict[str, Tensor]]:
    tokens = torch.randint(50257, (size // 2, 128))
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    return model, {"input_ids": tokens, "labels": tokens}


def measure(make: Callable, options: argparse.Namespace, folder: str) -> None:
    torch.manual_seed(0)
    model, batch = make(options.batch_size)
    model.to(options.device).train()
    batch = {name: tensor.to(options.device) for name, tensor in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    clock = time.process_time if options.device == "cpu" else time.perf_counter

    def step() -> None:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        monitor.step(loss)

    def sampled() -> None:
        monitor.sample_next()
        step()
        monitor.flush()

    with layerscope.watch(
        model, optimizer, probes.defaults(NEVER), [sinks.TensorBoard(folder)]
    ) as monitor:
        started = clock()
        step()
        first = clock() - started
        times = interleaved(
            {"plain": step, "sampled": sampled}, options.rounds, options.device, clock
        )

    plain, recorded = times["plain"], recorder_seconds(model, batch, options, clock)
    share = 100 * (times["sampled"] - plain) / plain
    shape = tuple(next(iter(batch.values())).shape)
    print(f"\n{make.__name__}, batches of {shape}: a plain step takes {plain:.2f} s")
    report("  StepRecorder's part in it", 100 * recorded / (plain - recorded), "%", at_most=1)
    report("  added at every_n_steps=1", share, "%")
    report("  added at every_n_steps=50", share / 50, "%")
    report("  added once, by the first step (graph, warm-up)", first / plain - 1, "steps")


def recorder_seconds(
    model: nn.Module, batch: dict[str, Tensor], options: argparse.Namespace, clock: Callable
) -> float:
    """What it adds to a step. That is lost in a real step's noise, so this step has no passes."""
    model(**batch).loss.backward()
    weights, loss = list(model.parameters()), torch.ones((), device=options.device)
    optimizer = torch.optim.SGD(weights, lr=0.0)
    optimizer.step = torch.optim.Optimizer.profile_hook_step(lambda *_: None).__get__(optimizer)

    def step() -> None:
        optimizer.step()
        monitor.step(loss)

    chosen = [probes.StepRecorder(strict=True)]
    with (
        tempfile.TemporaryDirectory() as folder,
        layerscope.watch(model, optimizer, chosen, [sinks.RunFolder(folder)]) as monitor,
    ):
        step()
        seconds = interleaved({"step": step}, 4 * options.rounds, options.device, clock)["step"]
        monitor.flush()
        assert layerscope.load_run(folder).scalars("steps/gradient_norm")[-1][1] > 0
    return seconds


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=8, help="images; half as many texts")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    warnings.filterwarnings("error", ".* failed ", layerscope.LayerscopeWarning)
    with tempfile.TemporaryDirectory() as folder:
        for make in (resnet50, gpt2):
            measure(make, options, folder)


if __name__ == "__main__":
    main()
