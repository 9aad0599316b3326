"""The plain kernels for one piece of any length: array operations on a strip at a time.

All operations on a strip find it in the L2 cache, and share one small scratch array.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerscope.stats import rows
from layerscope.stats.rows import Floats, Integers

Array = NDArray[Any]

STRIP = 1 << 16  # values
_STRIPS_A_COUNT = 16
_DOT = 4096  # values in one dot product: too few for BLAS to start threads
_ONES = np.ones(_DOT)
_LINE = 64  # bytes


def measure(values: Array) -> Floats:
    """The piece's row of tallies and moments."""
    scratch = _scratch(values.size)
    finite = posinf = neginf = zeros = 0
    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    for strip in _strips(values):
        first, last = float(strip.min()), float(strip.max())
        if not (math.isfinite(first) and math.isfinite(last)):
            posinf += int(np.count_nonzero(strip == math.inf))
            neginf += int(np.count_nonzero(strip == -math.inf))
            strip = kept(strip, np.isfinite(strip))
            first, last = float(strip.min(initial=low)), float(strip.max(initial=high))
        finite += strip.size
        low, high = min(low, first), max(high, last)
        if first <= 0 <= last:
            zeros += int(np.count_nonzero(strip == 0))
        sums = _sums(strip, scratch, 1.0, 0.0)
        total, squares = total + sums[0], squares + sums[1]
    if not finite:
        return np.array([finite, posinf, neginf, zeros, low, high, 0, 0, 0])
    gain = float(rows.gains(np.array(low), np.array(high)))
    mean = variance = 0.0
    for attempt in range(3):
        if attempt or gain != 1:
            strips = _strips(values, finite_only=finite < values.size)
            total, squares = np.sum([_sums(strip, scratch, gain, mean) for strip in strips], 0)
        shift = total / finite
        mean, variance = mean + shift, max(squares / finite - shift * shift, 0.0)
        if shift * shift <= rows.CANCELLATION * variance:
            break
    moments = np.array([mean, math.sqrt(variance), math.sqrt(finite * (mean * mean + variance))])
    return np.array([finite, posinf, neginf, zeros, low, high, *moments / gain])


def count(values: Array, grid: Floats, bins: int, inside: bool) -> Integers:
    """The piece's counts. `inside` promises finite values within the grid."""
    gain, origin, factor = grid.tolist()
    scratch = _scratch(values.size)
    size = bins + 1  # the maximum lands one past the last bin, and moving it later saves a pass
    counts = np.zeros(size, np.int64)
    is_narrow = size <= 256 and values.size >= STRIP
    batch = STRIP * (_STRIPS_A_COUNT if is_narrow else 1)
    slots = np.empty(min(batch, values.size), np.uint8 if is_narrow else np.intp)
    for start in range(0, values.size, batch):
        filled = 0
        for strip in _strips(values[start : start + batch], finite_only=not inside):
            places = _moved(strip, scratch, gain, origin)
            places *= factor
            if not inside:
                places.clip(0, bins, out=places)
            np.copyto(slots[filled : filled + places.size], places, "unsafe")
            filled += places.size
        found = _count_bytes(slots[:filled]) if is_narrow else np.bincount(slots[:filled])
        counts[: found.size] += found[:size]
    counts[-2] += counts[-1]
    return counts[:-1]


def kept(values: Array, mask: Array) -> Array:
    """`values[mask]`. Indexing copies whole runs, which is faster only where gaps are rare."""
    rare = np.count_nonzero(mask) > 0.98 * values.size
    return values[mask] if rare else values.compress(mask)


def _strips(values: Array, *, finite_only: bool = False) -> Iterator[Array]:
    for start in range(0, values.size, STRIP):
        strip = values[start : start + STRIP]
        if strip.dtype == np.uint16:
            strip = np.left_shift(strip, 16, dtype=np.uint32).view(np.float32)
        if finite_only and not (finite := np.isfinite(strip)).all():
            strip = kept(strip, finite)
        yield strip


def _scratch(values: int) -> Floats:
    """Room for a strip in whole dot products, on the start of a cache line."""
    size = -(-min(values, STRIP) // _DOT) * _DOT
    room = np.empty(size + _LINE // 8)
    return room[-room.ctypes.data % _LINE // 8 :][:size]


def _moved(strip: Array, scratch: Floats, gain: float, origin: float) -> Floats:
    work = scratch[: strip.size]
    np.copyto(work, strip)
    if gain != 1:
        work *= gain
    if origin:
        work -= origin
    return work


def _sums(strip: Array, scratch: Floats, gain: float, centre: float) -> tuple[float, float]:
    _moved(strip, scratch, gain, centre)
    padding = -strip.size % _DOT
    work = scratch[: strip.size + padding]
    if padding:
        work[strip.size :] = 0
    lines = work.reshape(-1, 1, _DOT)
    return float((lines @ _ONES).sum()), float((lines @ work.reshape(-1, _DOT, 1)).sum())


def _count_bytes(slots: Array) -> Integers:
    """As pixels: unlike NumPy, Pillow needs no wider copy, and has counters for each channel."""
    from PIL import Image

    whole = slots.size // 4 * 4
    picture = Image.frombuffer("RGBA", (whole // 4, 1), slots[:whole], "raw", "RGBA", 0, 1)
    channels = np.array(picture.histogram(), np.int64).reshape(4, 256)
    return channels.sum(0) + np.bincount(slots[whole:], minlength=256)
