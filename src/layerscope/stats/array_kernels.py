"""The CPU kernels that need no compiler: whole-array operations on a block that fits the cache.

Both take a flat float32 or float64 array, in which piece `i` runs from `offsets[i]` to
`offsets[i + 1]`. NumPy's `reduceat` handles many small pieces in one call.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerscope.stats import rows
from layerscope.stats.quiet import quietly
from layerscope.stats.rows import Floats, Integers

Array = NDArray[Any]


@quietly
def measure(values: Array, offsets: Integers) -> Floats:
    """A row of tallies and moments for each piece."""
    starts, sizes = offsets[:-1], offsets[1:] - offsets[:-1]
    table = np.zeros((sizes.size, rows.COLUMNS))
    finite = np.isfinite(values)
    table[:, rows.FINITE] = kept = _tally(finite, starts)
    table[:, rows.ZEROS] = _tally(values == 0, starts)
    if (kept < sizes).any():
        table[:, rows.POSINF] = _tally(values == np.inf, starts)
        table[:, rows.NEGINF] = _tally(values == -np.inf, starts)
        values = _finite_only(values, finite)
    table[:, rows.LOW], table[:, rows.HIGH] = np.inf, -np.inf
    if values.size:
        table[kept > 0, rows.LOW :] = _moments(values, kept[kept > 0])
    return table


def _moments(values: Array, sizes: Integers) -> Floats:
    starts = sizes.cumsum() - sizes
    low = np.minimum.reduceat(values, starts).astype(np.float64)
    high = np.maximum.reduceat(values, starts).astype(np.float64)
    gain = rows.gains(low, high)
    work = _gained(values, gain, sizes)
    centre = np.add.reduceat(work, starts) / sizes
    work -= _for_each_value(centre, sizes)
    shift = np.add.reduceat(work, starts) / sizes  # the rounding error of `centre`
    work *= work
    mean = centre + shift
    variance = np.maximum(np.add.reduceat(work, starts) / sizes - shift * shift, 0.0)
    norm = np.sqrt(sizes * (mean * mean + variance))
    return np.array([low, high, mean / gain, np.sqrt(variance) / gain, norm / gain]).T


@quietly
def count(values: Array, offsets: Integers, grids: Floats, bins: int) -> Integers:
    """Each piece's counts over its grid."""
    finite = np.isfinite(values)
    sizes = _tally(finite, offsets[:-1])
    if sizes.sum() < values.size:
        values = _finite_only(values, finite)
    gain, origin, factor = grids.T
    work = _gained(values, gain, sizes)
    work -= _for_each_value(origin, sizes)
    work *= _for_each_value(factor, sizes)
    work.clip(0, bins - 1, out=work)
    if sizes.size == 1 and 1024 * bins <= work.size and bins <= 256:
        return _count_in_pairs(work.astype(np.uint8), bins)[None]
    slots = work.astype(np.intp)
    if sizes.size > 1:
        slots += np.repeat(np.arange(sizes.size) * bins, sizes)
    return np.bincount(slots, minlength=sizes.size * bins).reshape(-1, bins)


def _count_in_pairs(slots: Array, bins: int) -> Integers:
    """Counting is the slow step, and reading two one-byte slots as one number halves it."""
    even = slots.size - slots.size % 2
    pairs = np.bincount(slots[:even].view(np.uint16), minlength=256 * bins).reshape(bins, 256)
    return pairs.sum(1) + pairs.sum(0)[:bins] + np.bincount(slots[even:], minlength=bins)


def _finite_only(values: Array, finite: Array) -> Array:
    # Indexing copies whole runs, which is the faster way only where gaps are rare.
    rare = np.count_nonzero(finite) > 0.98 * values.size
    return values[finite] if rare else values.compress(finite)


def _tally(mask: Array, starts: Integers) -> Integers:
    if starts.size == 1:
        return np.array([np.count_nonzero(mask)], np.int64)
    return np.add.reduceat(mask, starts, dtype=np.int64)


def _gained(values: Array, gain: Floats, sizes: Integers) -> Floats:
    work = values.astype(np.float64)
    if (gain != 1).any():
        work *= _for_each_value(gain, sizes)
    return work


def _for_each_value(per_piece: Floats, sizes: Integers) -> Floats:
    return per_piece if sizes.size == 1 else np.repeat(per_piece, sizes)
