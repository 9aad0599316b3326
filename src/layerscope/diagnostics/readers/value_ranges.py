"""Noting the least and greatest value of all that flows through one pass, with no sync."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from layerscope.compat.autograd import untransformed, version_of
from layerscope.hooks.handles import Hooks
from layerscope.hooks.output_gradients import on_gradient
from layerscope.hooks.shards import local
from layerscope.hooks.structure import Path, tensors_in
from layerscope.hooks.subscription import Listener
from layerscope.stats import OnDevice, collect, in_memory_order, start_summaries
from layerscope.summary import Summary

Range = Callable[[], tuple[float, float]]
"""Gives the least and the greatest value, once the step is over. Both are NaN if any value is."""
Known = Callable[[Tensor], Callable[[], Summary] | None]
"""Gives a tensor's summary in the same way, if another hook has just started one."""
_clock = count(1)


@dataclass(frozen=True, slots=True)
class CallRanges:
    module: str
    inputs: list[Range]
    outputs: list[Range]
    is_half: bool


@dataclass(frozen=True, slots=True)
class GradientRange:
    """The gradient of a module's output. `values` is a true range, and `zeros` a share, for fp16.

    For other types `values` tells only whether all are finite.
    """

    module: str
    values: Range | None
    zeros: Callable[[], float] | None = None


@dataclass(slots=True)
class _Seen:
    tensor: "weakref.ref[Tensor]"
    version: int
    values: Range
    makers: list[str]


class ValueRanges(Listener):
    """Listens to one pass. A tensor that passes from module to module is reduced only once.

    Attributes:
        calls: In the order in which they returned, so a module follows its parts.
        arrivals: In the order of the backward pass. What a function made for a module `m` counts
            as the output of a module `m input`.
        reached_at: Orders passes by their first arrival. A backward pass may go through several.
        users: For each module, the modules that were given its output.
        wrappers: For each module, the outermost one that returned its output as it was.
    """

    def __init__(self, count_zeros: bool, known: Known) -> None:
        self._known = known
        self.calls: list[CallRanges] = []
        self.arrivals: list[GradientRange] = []
        self.reached_at = 0
        self.users: dict[str, set[str]] = defaultdict(set)
        self.wrappers: dict[str, str] = {}
        self._count_zeros = count_zeros
        self._seen: dict[int, _Seen] = {}
        self._passed_on: set[tuple[str, Path]] = set()

    def output(self, name: str, inputs: tuple[Any, ...], output: Any) -> None:
        outputs = measurable(output)
        given = []
        for _, tensor in measurable(inputs):
            # A module that works in place has overwritten its input, which may be known already.
            is_returned = any(tensor is result for _, result in outputs)
            seen = self._look_at(tensor, changes=int(is_returned))
            given.append(seen.values)
            if not (seen.makers or is_returned or tensor.grad_fn is None):
                # A function made it. Its gradient tells that function's faults from the module's.
                seen.makers.append(f"{name} input")
                on_gradient(Hooks(), tensor, partial(self.gradient, seen.makers[0], ()))
            for maker in seen.makers:
                self.users[maker].add(name)
        made = []
        for path, tensor in outputs:
            seen = self._look_at(tensor)
            if seen.makers and _is_inside(seen.makers[0], name):
                self._passed_on.add((name, path))
                self.wrappers[seen.makers[0]] = name
            seen.makers.append(name)
            made.append(seen.values)
        is_half = any(tensor.dtype == torch.float16 for _, tensor in outputs)
        self.calls.append(CallRanges(name, given, made, is_half))

    def gradient(self, name: str, path: Path, gradient: Tensor) -> None:
        self.reached_at = self.reached_at or next(_clock)
        if (name, path) in self._passed_on or not measurable(gradient):
            self.arrivals.append(GradientRange(name, None))
            return
        mine, is_half = local(gradient), gradient.dtype == torch.float16
        summary, zeros = self._known(mine), None
        if is_half and self._count_zeros:
            summary = summary or _summary_of(mine)
            zeros = partial(_share_of_zeros, summary)
        if is_half or summary is not None:
            values = range_of(mine, summary)
        else:  # a third of the cost, and not finite if any value isn't
            total = OnDevice(mine.sum())
            values = partial(_read, total, total)
        self.arrivals.append(GradientRange(name, values, zeros))

    def _look_at(self, tensor: Tensor, changes: int = 0) -> _Seen:
        seen, version = self._seen.get(id(tensor)), version_of(tensor) or 0
        if seen is None or seen.tensor() is not tensor or version - seen.version > changes:
            values = range_of(tensor, self._known(local(tensor)))
            seen = _Seen(weakref.ref(tensor), version, values, [])
            self._seen[id(tensor)] = seen
        return seen


def measurable(value: Any) -> list[tuple[Path, Tensor]]:
    """The tensors in `value` that can hold a NaN and can be reduced."""
    return [
        (path, tensor)
        for path, tensor in tensors_in(value)
        if tensor.is_floating_point()
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or untransformed(tensor) is not tensor)
        and tensor.element_size() > 1
        and local(tensor).numel()
    ]


def range_of(tensor: Tensor, summary: Callable[[], Summary] | None = None) -> Range:
    if summary is not None:
        return lambda: _range_in(summary())
    least, greatest = torch.aminmax(in_memory_order(local(tensor.detach())))  # so it needs no copy
    return partial(_read, OnDevice(least), OnDevice(greatest))


def _read(least: OnDevice, greatest: OnDevice) -> tuple[float, float]:
    return float(least), float(greatest)


def _range_in(summary: Summary) -> tuple[float, float]:
    if summary.nan:
        return math.nan, math.nan
    ends = [summary.min, summary.max] * bool(summary.finite)
    ends += [-math.inf] * bool(summary.neginf) + [math.inf] * bool(summary.posinf)
    return min(ends), max(ends)


def _summary_of(tensor: Tensor) -> Callable[[], Summary]:
    """On a GPU, `count_nonzero` would make a copy of eight bytes a value."""
    pending = start_summaries({0: tensor}, 0)
    return cache(lambda: collect([pending])[0][0])


def _share_of_zeros(summary: Callable[[], Summary]) -> float:
    return summary().zeros / summary().numel


def _is_inside(name: str, outer: str) -> bool:
    return name.startswith(f"{outer}.") or (bool(name) and not outer)
