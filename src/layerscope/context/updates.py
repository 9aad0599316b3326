"""Measuring how far a step moved each weight, without a copy of the model."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerscope import stats
from layerscope.context.batch import Batch
from layerscope.context.reader import Reader
from layerscope.context.view import View
from layerscope.hooks.optimizers import held_by

if TYPE_CHECKING:
    from layerscope.context.step import Step

LARGEST_SAMPLE = 16_384
"""A tensor up to this size is compared whole, and a larger one on this many fixed positions."""
_SMALLEST_SAMPLE = 256
_ALL_SAMPLES = 2**22  # with thousands of large tensors, each one's sample shrinks to fit this
_LONGEST_RUN = 16  # neighbouring values in a sample: one cache line of float32
_VALUES_A_PLACE = 1024
_FEWEST_PLACES = 1024
_BLOCK = 2**18  # values compared at a time
_CPU_BLOCK = 2**15  # there, they should stay in the cache


class Update(NamedTuple):
    """The L2 norms of a step's change to a weight and of the weight before it."""

    change: float
    weight: float
    numel: int
    sampled: bool

    @property
    def ratio(self) -> float:
        """`change / weight`, which is NaN for a weight of all zeros."""
        return self.change / self.weight if self.weight else math.nan


@dataclass(frozen=True)
class _Block:
    """Tensors of one device and dtype, and their sampled values before the update."""

    names: list[str]
    tensors: list[Tensor]
    before: Tensor


class Updates(Reader):
    name = "weight updates"

    def __init__(self, step: "Step") -> None:
        super().__init__(step)
        self._readings: dict[View, dict[str, Update]] = {}
        self._blocks: list[_Block] = []
        self._limit = LARGEST_SAMPLE

    def request(self, view: View) -> dict[str, Update]:
        return self._readings.setdefault(View(view.selection, group_depth=view.group_depth), {})

    def before_first_update(self, batch: Batch) -> None:
        parameters = self.step.parameters()
        wanted = {name for view in self._readings for name in view.selection.pick(parameters)}
        # A GAN's other half is frozen at this moment, and is updated later in the step.
        optimizers = self.step.target.optimizers
        held = {id(p) for o in optimizers for p in held_by(o)} if len(optimizers) > 1 else ()
        moving = {
            name: parameter
            for name, parameter in parameters.items()
            if name in wanted and (parameter.requires_grad or id(parameter) in held)
        }
        tensors = {
            name: values
            for name, piece in self.step.pieces(moving).items()
            if (values := piece.values) is not None and _can_sample(values)
        }
        sizes = [tensor.numel() for tensor in tensors.values()]
        while (
            self._limit > _SMALLEST_SAMPLE
            and sum(min(size, self._limit) for size in sizes) > _ALL_SAMPLES
        ):
            self._limit //= 2
        for names in _blocks(tensors, self._limit):
            members = [tensors[name] for name in names]
            self._blocks.append(_Block(names, members, _sample(members, self._limit)))

    def conclude(self) -> dict[str, tuple[float, float, int, bool]]:
        if self.step.skipped:
            return {}
        sums = {}
        for block, (changes, weights) in zip(self._blocks, self._squares(), strict=True):
            for name, tensor, change, weight in zip(
                block.names, block.tensors, changes, weights, strict=True
            ):
                numel = tensor.numel()
                share = numel / min(numel, self._limit)
                sums[name] = (change * share, weight * share, numel, share > 1)
        return sums

    def merge(self, parts: list[Any]) -> None:
        target = self.step.target
        if not target.sharded:
            parts = parts[:1]
        elif len(parts) < target.world_size:
            return  # the batch of weights has said that shards are missing
        parameters = self.step.parameters()
        for view, reading in self._readings.items():
            for label, names in view.groups(parameters).items():
                found = [
                    part[name]
                    for name in names
                    for part in parts
                    if name in part and (parameters[name].requires_grad or part[name][0])
                ]
                if found:
                    total = found[0] if len(found) == 1 else map(sum, zip(*found, strict=True))
                    change, weight, numel, sampled = total
                    reading[label] = Update(change**0.5, weight**0.5, numel, bool(sampled))

    def release(self) -> None:
        self._blocks.clear()

    def _squares(self) -> list[list[list[float]]]:
        """For each block, its tensors' sums of squared changes and of squared weights."""
        squares = []
        for block in self._blocks:
            lengths = [min(tensor.numel(), self._limit) for tensor in block.tensors]
            before, after = block.before, _sample(block.tensors, self._limit)
            if before.device.type != "cuda":  # not every other device has float64
                before, after = before.cpu(), after.cpu()
            wide = torch.complex128 if before.is_complex() else torch.float64
            rows = torch.stack([after, before]).to(wide)
            change, weight = rows.unbind()
            change.sub_(weight)
            rows = (rows.abs() if rows.is_complex() else rows).square_()
            sizes = torch.tensor([lengths, lengths], device="cpu").to(
                rows.device, non_blocking=True
            )
            squares.append(torch.segment_reduce(rows, "sum", lengths=sizes, axis=1, unsafe=True))
        return _to_lists(squares)


def _can_sample(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() > 0


def _blocks(tensors: dict[str, Tensor], limit: int) -> list[list[str]]:
    blocks: list[list[str]] = []
    filling: dict[Any, tuple[list[str], int]] = {}
    for name, tensor in tensors.items():
        kind = (tensor.device, tensor.dtype)
        names, size = filling.get(kind, ([], _BLOCK))
        if size >= (_CPU_BLOCK if tensor.is_cpu else _BLOCK):
            names, size = [], 0
            blocks.append(names)
        names.append(name)
        filling[kind] = (names, size + min(tensor.numel(), limit))
    return blocks


@torch.no_grad()
def _sample(tensors: list[Tensor], limit: int) -> Tensor:
    return torch.cat(
        [t.flatten() if t.numel() <= limit else _spread_sample(t, limit) for t in tensors]
    )


def _spread_sample(tensor: Tensor, size: int) -> Tensor:
    # Going by the order in memory saves a copy of a channels-last or transposed weight.
    ordered = stats.in_memory_order(tensor)
    places, run = _places(tensor.numel(), size, tensor.device)
    if ordered.is_contiguous():
        return ordered.view(-1).unfold(0, run, run).index_select(0, places).view(-1)
    positions = places.unsqueeze(1) * run + torch.arange(run, device=tensor.device)
    return ordered.take(positions).view(-1)


@lru_cache(maxsize=64)
def _places(numel: int, size: int, device: torch.device) -> tuple[Tensor, int]:
    """A run at a random place in each of many equal stretches: even strides would hit one column.

    Each place costs a cache miss, so a smaller tensor has fewer places and longer runs. Returns the
    places, counted in runs, and a run's length.
    """
    run = _LONGEST_RUN
    while run > 1 and (numel > _VALUES_A_PLACE * size // run or size // run < _FEWEST_PLACES):
        run //= 2
    places = size // run
    bounds = np.arange(places + 1, dtype=np.int64) * (numel // run) // places
    chosen = np.random.default_rng(0).integers(bounds[:-1], bounds[1:])
    return torch.from_numpy(chosen).to(device, non_blocking=True), run


def _to_lists(tensors: list[Tensor]) -> list[Any]:
    """Tensors of two rows as lists, with one transfer a device."""
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_device[tensor.device].append(index)
    lists: list[Any] = [None] * len(tensors)
    for indices in by_device.values():
        joined = torch.cat([tensors[index] for index in indices], dim=1).cpu()
        widths = [tensors[index].shape[1] for index in indices]
        for index, part in zip(indices, joined.split(widths, dim=1), strict=True):
            lists[index] = part.tolist()
    return lists
