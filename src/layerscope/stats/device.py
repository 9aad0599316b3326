"""Reducing pieces on an accelerator. Nothing here waits for the device, except `fetch`.

Pieces are the rows of a matrix, padded with NaN, so a batch takes the same few kernels whether it
holds one chunk of a large tensor or thousands of small tensors.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope.stats import rows
from layerscope.stats.rows import EXTREME, GAIN, Floats, Layout
from layerscope.stats.values import Piece, cut

CHUNK = 1 << 22  # elements of a matrix, which is 32 MiB in float64


@dataclass(frozen=True, slots=True)
class Result:
    """What is still on the device: a float64 row for each piece, with its counts last."""

    layout: Layout
    table: Tensor
    stream: "torch.cuda.Stream | None"


def summarize(pieces: Sequence[Piece], device: torch.device, bins: int, scale: str) -> Result:
    """Each piece's tallies and moments, and its counts over the range of its key."""
    work = _Work(pieces, device, bins, scale)
    table = work.measure()
    if bins:
        low = work.over_key(table.select(1, rows.LOW), "amin")
        high = work.over_key(table.select(1, rows.HIGH), "amax")
        table = torch.cat([table, work.count(_grids(low, high, bins))], dim=1)
    return work.result(table)


def count(
    pieces: Sequence[Piece], device: torch.device, bins: int, scale: str, grids: Floats
) -> Result:
    """Each piece's counts over the grid of its key."""
    work = _Work(pieces, device, bins, scale)
    return work.result(work.count(_upload(grids[work.layout.owners], device)))


def fetch(results: Sequence[Result]) -> list[Floats]:
    """The tables of the results, with one transfer a device."""
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for position, result in enumerate(results):
        by_device[result.table.device].append(position)
    found: dict[int, Floats] = {}
    for device, positions in by_device.items():
        for stream in {results[position].stream for position in positions}:
            if stream is not None:  # a hook may have run on a side stream
                torch.cuda.current_stream(device).wait_stream(stream)
        tables = _download([results[position].table for position in positions])
        found.update(zip(positions, tables, strict=True))
    return [found[position] for position in range(len(results))]


def histogram(slots: Tensor, size: int) -> Tensor:
    """How often each of 0 to `size - 1` occurs. With a fixed range, `histc` does not sync."""
    if slots.is_cuda:  # there, deterministic mode allows only integers; elsewhere only floats work
        return torch.histc(slots, bins=size, min=0, max=size)
    return torch.histc(slots.double().add_(0.5), bins=size, min=0, max=size)


class _Work:
    """The batches of one call on one device."""

    def __init__(self, pieces: Sequence[Piece], device: torch.device, bins: int, scale: str):
        self._device, self._bins, self._scale = device, bins, scale
        self._batches = _batches(pieces, bins)
        self._heights = [len(batch) for batch in self._batches]
        self.layout = Layout.of([piece for batch in self._batches for piece in batch])
        self._owners, numels = _upload(np.array([self.layout.owners, self.layout.numels]), device)
        self._numels = numels.split(self._heights)

    def measure(self) -> Tensor:
        batches = zip(self._batches, self._numels, strict=True)
        return torch.cat([_measure(self._matrix(batch, numels)) for batch, numels in batches])

    def count(self, grids: Tensor) -> Tensor:
        batches = zip(self._batches, self._numels, grids.split(self._heights), strict=True)
        counts = [_count(self._matrix(batch, n), grid, self._bins) for batch, n, grid in batches]
        return torch.cat(counts)

    def over_key(self, column: Tensor, reduction: str) -> Tensor:
        """For each row, the reduction over all rows of the same key."""
        by_key = column.new_zeros(int(self.layout.owners.max()) + 1)
        by_key.scatter_reduce_(0, self._owners, column, reduction, include_self=False)
        return by_key.index_select(0, self._owners)

    def result(self, table: Tensor) -> Result:
        streams = table.is_cuda and torch.cuda.is_initialized()
        stream = torch.cuda.current_stream(self._device) if streams else None
        return Result(self.layout, table, stream)

    def _matrix(self, batch: list[Piece], numels: Tensor) -> Tensor:
        """A float64 copy of the batch, which the caller may overwrite."""
        width, gap = batch[0].numel, batch[0].numel - batch[-1].numel
        tensors = [piece.tensor for piece in batch]
        if gap:
            filler = tensors[0].new_zeros(gap)
            pads = {n: filler.narrow(0, 0, width - n) for n in {piece.numel for piece in batch}}
            tensors = [part for piece in batch for part in (piece.tensor, pads[piece.numel])]
            tensors = [tensor for tensor in tensors if tensor.numel()]  # empty ones slow `cat` down
        flat = _joined(tensors, len(batch) * width).to(self._device, non_blocking=True)
        matrix = _as_float64(flat, self._scale).view(len(batch), width)
        if gap:
            columns = torch.arange(width, device=self._device)
            matrix.masked_fill_(columns >= numels.unsqueeze(1), math.nan)
        return matrix


def _batches(pieces: Sequence[Piece], bins: int) -> list[list[Piece]]:
    """Pieces of one dtype and device, widest first, as many as fit in a matrix."""
    batches = []
    current: dict[tuple[torch.dtype, torch.device], list[Piece]] = {}
    parts = [part for piece in pieces for part in cut(piece, CHUNK)]
    for piece in sorted(parts, key=lambda piece: -piece.numel):
        kind = piece.tensor.dtype, piece.tensor.device
        batch = current.get(kind)
        if batch is None or (len(batch) + 1) * max(batch[0].numel, bins) > CHUNK:
            batch = current[kind] = []
            batches.append(batch)
        batch.append(piece)
    return batches


def _joined(tensors: list[Tensor], numel: int) -> Tensor:
    # `out=` keeps autocast from changing or refusing the dtype.
    return torch.cat([tensor.flatten() for tensor in tensors], out=tensors[0].new_empty(numel))


def _as_float64(copy: Tensor, scale: str) -> Tensor:
    values = copy.to(torch.complex128).abs() if copy.is_complex() else copy.double()
    return values.abs_().log10_() if scale == "log" else values


def _measure(matrix: Tensor) -> Tensor:
    posinf, neginf, zeros = (matrix.eq(value).sum(1) for value in (math.inf, -math.inf, 0.0))
    missing = matrix.isfinite().logical_not_()
    finite = matrix.size(1) - missing.sum(1)
    low = matrix.masked_fill_(missing, math.inf).amin(1)
    high = matrix.masked_fill_(missing, -math.inf).amax(1)
    gain = _gains(low, high)
    matrix.masked_fill_(missing, math.nan).mul_(gain.unsqueeze(1))
    centre = matrix.nansum(1) / finite
    shift = matrix.sub_(centre.unsqueeze(1)).nansum(1) / finite  # the rounding error of `centre`
    variance = (matrix.mul_(matrix).nansum(1) / finite - shift * shift).clamp_(min=0)
    mean = centre + shift
    moments = mean, variance.sqrt(), (finite * (mean * mean + variance)).sqrt()
    tallies = torch.stack([finite, posinf, neginf, zeros], dim=1).double()
    return torch.cat([tallies, torch.stack([low, high, *(m / gain for m in moments)], 1)], dim=1)


def _count(matrix: Tensor, grids: Tensor, bins: int) -> Tensor:
    gain, origin, factor = grids.split(1, dim=1)
    missing = matrix.isfinite().logical_not_()
    matrix.mul_(gain).sub_(origin).mul_(factor).clamp_(0, bins - 1)
    slots = matrix.masked_fill_(missing, 0).int()
    size = matrix.size(0) * bins
    slots.add_(torch.arange(0, size, bins, dtype=torch.int32, device=slots.device).unsqueeze(1))
    slots.masked_fill_(missing, -1)  # `histc` drops what is outside its range
    return histogram(slots.view(-1), size).view(-1, bins).double()


def _gains(low: Tensor, high: Tensor) -> Tensor:
    peak = torch.maximum(-low, high)
    gain = torch.ones_like(peak).masked_fill_(peak > EXTREME, 1 / GAIN)
    return gain.masked_fill_(peak < 1 / EXTREME, GAIN)


def _grids(low: Tensor, high: Tensor, bins: int) -> Tensor:
    """`rows.grids`, for ranges that are still on the device."""
    gain = _gains(low, high)
    origin = low * gain
    # `bins / tensor` would multiply by a reciprocal, and round differently from the CPU.
    factor = torch.full_like(gain, bins).div_(high * gain - origin)
    return torch.stack([gain, origin, factor.masked_fill_(high <= low, 0)], dim=1)


def _upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def _download(tables: list[Tensor]) -> list[Floats]:
    sizes = [table.numel() for table in tables]
    try:
        flat = _joined(tables, sum(sizes))
    except torch.cuda.OutOfMemoryError:
        return [table.cpu().numpy() for table in tables]
    parts = np.split(flat.cpu().numpy(), np.cumsum(sizes)[:-1])
    return [part.reshape(table.shape) for part, table in zip(parts, tables, strict=True)]
