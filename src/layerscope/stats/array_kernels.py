"""The CPU kernels that need no compiler: whole-array operations on a block that fits the cache.

Both take a flat float32 or float64 array, in which piece `i` runs from `offsets[i]` to
`offsets[i + 1]`. NumPy's `reduceat` handles many small pieces in one call.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from layerscope.stats import rows
from layerscope.stats.quiet import quietly
from layerscope.stats.rows import Floats, Integers

Array = NDArray[Any]

_DOT = 4096  # values in one dot product: too few for BLAS to start threads


@quietly
def measure(values: Array, offsets: Integers) -> Floats:
    """A row of tallies and moments for each piece."""
    starts, sizes = offsets[:-1], offsets[1:] - offsets[:-1]
    table = np.zeros((sizes.size, rows.COLUMNS))
    table[:, rows.FINITE], table[:, rows.ZEROS] = sizes, _tally(values == 0, starts)
    ends = _ends(values, starts)
    if np.isfinite(ends).all():
        table[:, rows.LOW :] = _moments(values, sizes, *ends)
        return table
    table[:, rows.POSINF] = _tally(values == np.inf, starts)
    table[:, rows.NEGINF] = _tally(values == -np.inf, starts)
    values, sizes = _finite_only(values, starts)
    table[:, rows.FINITE], table[:, rows.LOW], table[:, rows.HIGH] = sizes, np.inf, -np.inf
    if values.size:
        kept = sizes[sizes > 0]
        table[sizes > 0, rows.LOW :] = _moments(values, kept, *_ends(values, kept.cumsum() - kept))
    return table


@quietly
def count(values: Array, offsets: Integers, grids: Floats, bins: int, inside: bool) -> Integers:
    """Each piece's counts over its grid. `inside` promises finite values within their grids."""
    starts, sizes = offsets[:-1], offsets[1:] - offsets[:-1]
    gain, origin, factor = grids.T
    reach = np.zeros(1) if inside else (_ends(values, starts) * gain - origin) * factor
    if not np.isfinite(reach).all():
        values, sizes = _finite_only(values, starts)
    work = _gained(values, gain, sizes)
    work -= _for_each_value(origin, sizes)
    work *= _for_each_value(factor, sizes)
    size = bins + 1  # the maximum lands one past the last bin, and moving it later saves a pass
    if not 0 <= reach.min() <= reach.max() < size:
        work.clip(0, bins, out=work)
    if sizes.size == 1 and size <= 256 and work.size >= 1024 * size:
        counts = _count_in_pairs(work.astype(np.uint8), size)[None]
    else:
        slots = work.astype(np.intp)
        slots += _for_each_value(np.arange(sizes.size) * size, sizes)
        counts = np.bincount(slots, minlength=sizes.size * size).reshape(-1, size)
    counts[:, -2] += counts[:, -1]
    return counts[:, :-1]


def _ends(values: Array, starts: Integers) -> Floats:
    ends = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    return np.array(ends, np.float64)


def _moments(values: Array, sizes: Integers, low: Floats, high: Floats) -> Floats:
    starts, gain = sizes.cumsum() - sizes, rows.gains(low, high)
    mean: Any = 0.0
    for attempt in range(3):
        work = _gained(values, gain, sizes)
        if attempt:
            work -= _for_each_value(mean, sizes)
        shift = np.add.reduceat(work, starts) / sizes
        squares = _sums_of_squares(work, starts)
        mean, variance = mean + shift, np.maximum(squares / sizes - shift * shift, 0.0)
        if (shift * shift <= rows.CANCELLATION * variance).all():
            break
    norm = np.sqrt(sizes * (mean * mean + variance))
    return np.array([low, high, mean / gain, np.sqrt(variance) / gain, norm / gain]).T


def _sums_of_squares(work: Floats, starts: Integers) -> Floats:
    if starts.size > 1 or work.size % _DOT:
        return np.add.reduceat(np.square(work, out=work), starts)
    return (work.reshape(-1, 1, _DOT) @ work.reshape(-1, _DOT, 1)).sum().reshape(1)


def _count_in_pairs(slots: Array, size: int) -> Integers:
    """Counting is the slow step, and reading two one-byte slots as one number halves it."""
    even = slots.size - slots.size % 2
    # Torch counts without widening them first, but would start its threads in each of ours.
    if size <= 128 and torch.get_num_threads() == 1:
        codes = torch.from_numpy(slots[:even].view(np.int16))
        pairs = torch.bincount(codes, minlength=256 * size).numpy()
    else:
        pairs = np.bincount(slots[:even].view(np.uint16), minlength=256 * size)
    pairs = pairs.reshape(size, 256)[:, :size]
    return pairs.sum(0) + pairs.sum(1) + np.bincount(slots[even:], minlength=size)


def _finite_only(values: Array, starts: Integers) -> tuple[Array, Integers]:
    finite = np.isfinite(values)
    sizes = _tally(finite, starts)
    # Indexing copies whole runs, which is the faster way only where gaps are rare.
    rare = sizes.sum() > 0.98 * values.size
    return values[finite] if rare else values.compress(finite), sizes


def _tally(mask: Array, starts: Integers) -> Integers:
    if starts.size == 1:
        return np.array([np.count_nonzero(mask)], np.int64)
    return np.add.reduceat(mask, starts, dtype=np.int64)


def _gained(values: Array, gain: Floats, sizes: Integers) -> Floats:
    work = values.astype(np.float64)
    if (gain != 1).any():
        work *= _for_each_value(gain, sizes)
    return work


def _for_each_value(per_piece: Array, sizes: Integers) -> Array:
    return per_piece if sizes.size == 1 else np.repeat(per_piece, sizes)
