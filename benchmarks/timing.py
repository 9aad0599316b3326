"""Time several pieces of work in turn, so that a slow spell of the machine hits them all."""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

K = TypeVar("K", bound=Hashable)


def interleaved(
    work: Mapping[K, Callable[[], object]],
    rounds: int = 7,
    device: str = "cpu",
    clock: Callable[[], float] = time.perf_counter,
) -> dict[K, float]:
    """The shortest time of each piece of work, in seconds, after one call to warm it up.

    Whatever else runs on the machine can only add time, so the shortest is the most repeatable.
    For work on one CPU thread, `clock=time.process_time` leaves out still more of it.
    """
    times: dict[K, list[float]] = {name: [] for name in work}
    for _ in range(rounds + 1):
        for name, run in work.items():
            _wait_for(device)
            start = clock()
            run()
            _wait_for(device)
            times[name].append(clock() - start)
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def report(
    label: str,
    value: float,
    unit: str,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Print a figure, and beside it its target if it has one."""
    target = ""
    if at_least is not None:
        target = f"at least {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    elif at_most is not None:
        target = f"at most {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    print(f"{label:<62}{value:9.2f} {unit:<5}{target}".rstrip(), flush=True)


def _wait_for(device: str) -> None:
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
