"""What a GPU would have to do, counted on any machine: `python -m benchmarks.counts`."""

import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch

import layerscope
from benchmarks import models
from benchmarks.meter import Meter, fake_device
from layerscope import probes, stats

MIB = 2**20
MODELS = {"ResNet-50": models.resnet50, "GPT-2": models.gpt2, "7B": models.llama_7b}


class Count(NamedTuple):
    """`tensors` with `values` in all were summarized."""

    meter: Meter
    tensors: int
    values: int


class _Discard:
    def write(self, frame: Any) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


def one_tensor(path: str, numel: int, dtype: torch.dtype = torch.float32) -> Count:
    """As an activation is summarized, up to the moment when its result joins the queue."""
    with fake_device(path) as device:
        tensor = torch.empty(numel, dtype=dtype)
        with device.metered() as meter:
            stats.start_summaries({0: tensor}, 512)
    return Count(meter, 1, numel)


def weights_and_gradients(path: str, make: Callable[[], models.Example]) -> Count:
    """A sampled step with their histograms, and nothing else."""
    chosen = [probes.GradientHistograms(), probes.WeightStats(update_ratio=False)]
    return sampled_step(path, make, chosen)


def defaults(path: str, make: Callable[[], models.Example]) -> Count:
    """The graph needs values, and does nothing in a later sampled step."""
    return sampled_step(path, make, probes.defaults(exclude="graph"))


def sampled_step(
    path: str, make: Callable[[], models.Example], chosen: list[probes.Probe]
) -> Count:
    """The second one, in which the diagnostics know which function follows each layer."""
    sizes: list[int] = []
    start = stats.start_summaries

    def noting(mapping: Any, *arguments: Any) -> stats.Pending:
        for values in mapping.values():
            sizes.extend(t.numel() for t in (values if isinstance(values, list) else [values]))
        return start(mapping, *arguments)

    # The first step is not counted, and so takes the path that is quick to simulate.
    with fake_device("triton") as device, warnings.catch_warnings():
        # The results are all zero, which the diagnostics take for a fault.
        warnings.simplefilter("ignore", layerscope.LayerscopeWarning)
        warnings.filterwarnings("error", ".*(failed|cause|left out)", layerscope.LayerscopeWarning)
        model, batch = make()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step() -> None:
            optimizer.zero_grad()
            loss = model(*batch)
            loss.backward()
            optimizer.step()
            monitor.step(loss)

        with layerscope.watch(model, optimizer, chosen, [_Discard()]) as monitor:
            step()
            monitor.sample_next()
            os.environ["LAYERSCOPE_KERNELS"] = path
            with mock.patch.object(stats, "start_summaries", noting), device.metered() as meter:
                step()
    return Count(meter, len(sizes), sum(sizes))


def unsampled_step(path: str, make: Callable[[], models.Example]) -> Count:
    """What `StepRecorder` does in every step."""
    with fake_device(path) as device:
        model, batch = make()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        chosen = [probes.StepRecorder(strict=True)]
        with layerscope.watch(model, optimizer, chosen, [_Discard()]) as monitor:
            for step in range(3):
                with device.metered() if step == 2 else nullcontext():
                    optimizer.zero_grad()
                    loss = model(*batch)
                    loss.backward()
                    optimizer.step()
                    monitor.step(loss)
    weights = list(model.parameters())
    return Count(device.meter, 2 * len(weights), 2 * sum(each.numel() for each in weights))


def show(label: str, count: Count) -> None:
    meter = count.meter
    launches, moved = meter.launches.total(), meter.moved / count.values
    with_casts = moved + meter.cast / count.values
    print(
        f"{label:<44}{count.tensors:>8}{meter.batches:>8}{launches:>9}{moved:>8.1f}"
        f"{with_casts:>8.1f}{meter.peak / MIB:>8.1f}{meter.waits:>6}",
        flush=True,
    )


def main() -> None:
    for path in ("triton", "histc"):
        print(f"\n{path:<44} tensors batches launches B/value  +casts     MiB waits")
        for numel in (8 * 1024 * 768, 256 * 256 * 56 * 56):
            show(f"one activation of {numel:,} values", one_tensor(path, numel))
        for name, make in MODELS.items():
            show(f"{name}: weights and gradients", weights_and_gradients(path, make))
            show(f"{name}: defaults()", defaults(path, make))
            show(f"{name}: a step that is not sampled", unsampled_step(path, make))


if __name__ == "__main__":
    main()
