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
from layerscope.stats.quiet import quietly
from layerscope.stats.rows import Integers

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
    numels: list[int]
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
        numels = dict(zip(tensors, map(Tensor.numel, tensors.values()), strict=True))
        sizes = np.array(list(numels.values()))
        while self._limit > _SMALLEST_SAMPLE and sizes.clip(max=self._limit).sum() > _ALL_SAMPLES:
            self._limit //= 2
        for names in _blocks(tensors, numels, self._limit):
            members, its_numels = [tensors[n] for n in names], [numels[n] for n in names]
            before = _sample(members, its_numels, self._limit)
            self._blocks.append(_Block(names, members, its_numels, before))

    @quietly
    def conclude(self) -> dict[str, tuple[float, float, int, bool]]:
        if self.step.skipped:
            return {}
        sums: dict[str, tuple[float, float, int, bool]] = {}
        squares = _on_the_host([self._squares(block) for block in self._blocks])
        for block, its_squares in zip(self._blocks, squares, strict=True):
            shares = (np.array(block.numels) / self._limit).clip(min=1)
            columns = *(its_squares * shares).tolist(), block.numels, (shares > 1).tolist()
            sums.update(zip(block.names, zip(*columns, strict=True), strict=True))
        return sums

    def merge(self, parts: list[Any]) -> None:
        target = self.step.target
        if not target.sharded:
            parts = parts[:1]
        elif len(parts) < target.world_size:
            return  # the batch of weights has said that shards are missing
        parameters = self.step.parameters()
        moved: dict[str, list[Any]] = defaultdict(list)
        for part in parts:
            for name, sums in part.items():
                if name in parameters and (sums[0] or parameters[name].requires_grad):
                    moved[name].append(sums)
        for view, reading in self._readings.items():
            for label, names in view.groups(parameters).items():
                found = moved[names[0]] if len(names) == 1 else [s for n in names for s in moved[n]]
                if found:
                    total = found[0] if len(found) == 1 else map(sum, zip(*found, strict=True))
                    change, weight, numel, sampled = total
                    reading[label] = Update(change**0.5, weight**0.5, numel, bool(sampled))

    def release(self) -> None:
        self._blocks.clear()

    def _squares(self, block: _Block) -> Tensor:
        """Two rows: each tensor's sum of squared changes, and of squared weights."""
        lengths = np.minimum(block.numels, self._limit)
        before, after = block.before, _sample(block.tensors, block.numels, self._limit)
        if not before.is_cuda:  # not every other device has float64
            before, after = before.cpu(), after.cpu()
        wide = torch.complex128 if before.is_complex() else torch.float64
        rows = before.new_empty((2, len(before)), dtype=wide)
        change, weight = rows.unbind()
        change.copy_(after).sub_(weight.copy_(before))
        rows = rows.abs() if rows.is_complex() else rows
        rows.mul_(rows)
        return (_sums_on_the_cpu if rows.is_cpu else _sums_on_a_device)(rows, lengths)


def _sums_on_a_device(rows: Tensor, lengths: Integers) -> Tensor:
    sizes = torch.from_numpy(np.array([lengths, lengths])).to(rows.device, non_blocking=True)
    return torch.segment_reduce(rows, "sum", lengths=sizes, axis=1, unsafe=True)


def _sums_on_the_cpu(rows: Tensor, lengths: Integers) -> Tensor:
    """There, `segment_reduce` adds one value at a time."""
    return torch.from_numpy(np.add.reduceat(rows.numpy(), lengths.cumsum() - lengths, axis=1))


def _can_sample(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() > 0


def _blocks(tensors: dict[str, Tensor], numels: dict[str, int], limit: int) -> list[list[str]]:
    alike: dict[tuple[torch.device, torch.dtype], list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        alike[tensor.device, tensor.dtype].append(name)
    blocks: list[list[str]] = []
    for (device, _), names in alike.items():
        room = 0
        for name in names:
            if room <= 0:
                room = _CPU_BLOCK if device.type == "cpu" else _BLOCK
                blocks.append([])
            blocks[-1].append(name)
            room -= min(numels[name], limit)
    return blocks


@torch.no_grad()
def _sample(tensors: list[Tensor], numels: list[int], limit: int) -> Tensor:
    if max(numels) > limit:
        sized = zip(tensors, numels, strict=True)
        tensors = [t if numel <= limit else _spread_sample(t, limit) for t, numel in sized]
    return torch.cat(stats.flattened(tensors))


def _spread_sample(tensor: Tensor, size: int) -> Tensor:
    # Going by the order in memory saves a copy of a channels-last or transposed weight.
    ordered = stats.in_memory_order(tensor)
    places, run = _places(tensor.numel(), size, tensor.device)
    if ordered.is_contiguous():
        runs = ordered.as_strided((ordered.numel() // run, run), (run, 1))
        return runs.index_select(0, places).view(-1)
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


def _on_the_host(tensors: list[Tensor]) -> list[Any]:
    """Tensors of two rows as arrays, with one transfer a device."""
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_device[tensor.device].append(index)
    arrays: list[Any] = [None] * len(tensors)
    for indices in by_device.values():
        joined = torch.cat([tensors[index] for index in indices], dim=1).cpu()
        widths = [tensors[index].shape[1] for index in indices]
        for index, part in zip(indices, joined.split(widths, dim=1), strict=True):
            arrays[index] = part.numpy()
    return arrays
