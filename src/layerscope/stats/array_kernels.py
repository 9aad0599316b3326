"""The CPU kernels that need no compiler.

Both take a flat array as `loading` makes it, in which piece `i` runs from `offsets[i]` to
`offsets[i + 1]`. NumPy's `reduceat` handles many small pieces in one call; `strips` a single one.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerscope.stats import rows, strips
from layerscope.stats.quiet import quietly
from layerscope.stats.rows import Floats, Integers

Array = NDArray[Any]


@quietly
def measure(values: Array, offsets: Integers) -> Floats:
    """A row of tallies and moments for each piece."""
    if offsets.size == 2:
        return strips.measure(values)[None]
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
    if offsets.size == 2:
        return strips.count(values, grids[0], bins, inside)[None]
    starts, sizes = offsets[:-1], offsets[1:] - offsets[:-1]
    gain, origin, factor = grids.T
    reach = np.zeros(1) if inside else (_ends(values, starts) * gain - origin) * factor
    if not np.isfinite(reach).all():
        values, sizes = _finite_only(values, starts)
    work = _gained(values, gain, sizes)
    work -= np.repeat(origin, sizes)
    work *= np.repeat(factor, sizes)
    size = bins + 1  # the maximum lands one past the last bin, and moving it later saves a pass
    if not 0 <= reach.min() <= reach.max() < size:
        work.clip(0, bins, out=work)
    slots = work.astype(np.intp)
    slots += np.repeat(np.arange(sizes.size) * size, sizes)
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
            work -= np.repeat(mean, sizes)
        shift = np.add.reduceat(work, starts) / sizes
        squares = np.add.reduceat(np.square(work, out=work), starts)
        mean, variance = mean + shift, np.maximum(squares / sizes - shift * shift, 0.0)
        if (shift * shift <= rows.CANCELLATION * variance).all():
            break
    norm = np.sqrt(sizes * (mean * mean + variance))
    return np.array([low, high, mean / gain, np.sqrt(variance) / gain, norm / gain]).T


def _finite_only(values: Array, starts: Integers) -> tuple[Array, Integers]:
    finite = np.isfinite(values)
    return strips.kept(values, finite), _tally(finite, starts)


def _tally(mask: Array, starts: Integers) -> Integers:
    return np.add.reduceat(mask, starts, dtype=np.int64)


def _gained(values: Array, gain: Floats, sizes: Integers) -> Floats:
    work = values.astype(np.float64)
    if (gain != 1).any():
        work *= np.repeat(gain, sizes)
    return work
