"""The CPU kernels of the `fast` extra. Importing this module imports Numba.

Both take a flat float32 or float64 array, in which piece `i` runs from `offsets[i]` to
`offsets[i + 1]`. The inner loops have no branches, so that LLVM vectorizes them. None uses
`parallel=True`: Numba's threading layer can change torch's thread count and break `fork`.

Numba's cache on disk watches only this file: after changing a constant in `rows`, touch it.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from layerscope.stats.rows import (
    CANCELLATION,
    COLUMNS,
    EXTREME,
    FINITE,
    GAIN,
    HIGH,
    LOW,
    MEAN,
    NEGINF,
    NORM,
    POSINF,
    STD,
    ZEROS,
    Floats,
    Integers,
)

if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise ImportError("NUMBA_DISABLE_JIT is set, so the kernels would run as plain Python")

Array = NDArray[Any]

_RUN = 256  # values that go through one loop and then the next, while they are in the L1 cache
_LANES = 8  # copies of the counters, so that a run of equal values does not wait on one address
_AHEAD = 2048  # values
_LINE = 16  # float32 values in a cache line
_PAIR_LANES = 4
_MOST_PAIR_BINS = 64  # the counters for pairs must stay near the L1 cache
_FEWEST_FOR_PAIRS = 1 << 16  # values, which pay for adding those counters up


def _kernel(function: Callable[..., Any]) -> Any:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder for the cache can be written
        return numba.njit(**options)(function)


@numba.njit(fastmath={"reassoc"})
def _add(total: float, term: float) -> float:
    """The only arithmetic that the compiler may reorder, which it must to vectorize a sum."""
    return total + term


@intrinsic
def _prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to load `array[index]`, which may lie past the end.

    The processor's own prefetcher stalls whenever a kernel turns from reading to counting.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        flags = [cgutils.int32_t(flag) for flag in (0, 2, 1)]  # for reading, into L2, as data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(flag.type for flag in flags)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *flags])

    return numba.void(array, numba.intp), generate


@_kernel
def _scan(values: Array, bits: Array, infinity: Any, top: Any) -> tuple[Any, ...]:
    """One pass for the range (as ordered bits), two tallies, and the sums about zero.

    Integer `min` and `max` vectorize where those of floats do not. Ordered as integers, the codes
    that are not finite lie at both ends, so a shift by their number wraps them out of the way.
    """
    narrow = bits.dtype.type  # Numba widens integers to 64 bits, which would halve the lanes
    gap = narrow(top - infinity + 1)
    low, high = top, narrow(~top)
    finite = zeros = narrow(0)
    total = squares = 0.0
    for start in range(0, values.size, _RUN):
        codes, run = bits[start : start + _RUN], values[start : start + _RUN]
        for i in range(codes.size):
            magnitude = narrow(codes[i] & top)
            ordered = narrow(~magnitude) if codes[i] < 0 else magnitude
            low, high = min(low, narrow(ordered - gap)), max(high, narrow(ordered + gap))
            finite = narrow(finite + (magnitude < infinity))
            zeros = narrow(zeros + (magnitude == 0))
        for i in range(run.size):
            term = np.float64(run[i])
            total, squares = _add(total, term), _add(squares, term * term)
    return narrow(low + gap), narrow(high - gap), finite, zeros, total, squares


@_kernel
def _measure(
    values: Array, bits: Array, offsets: Integers, table: Floats, ends: Array, end_bits: Array
) -> None:
    """`ends` and `end_bits` are two views of a scratch array that starts as `[inf, -0.0]`."""
    infinity, top = end_bits[0], bits.dtype.type(~end_bits[1])
    for piece in range(offsets.size - 1):
        start, stop, row = offsets[piece], offsets[piece + 1], table[piece]
        part = values[start:stop]
        first, last, finite, zeros, total, squares = _scan(part, bits[start:stop], infinity, top)
        row[FINITE], row[ZEROS], row[LOW], row[HIGH] = finite, zeros, math.inf, -math.inf
        if finite < part.size:
            posinf = neginf = 0
            for i in range(part.size):
                posinf += part[i] == math.inf
                neginf += part[i] == -math.inf
            row[POSINF], row[NEGINF] = posinf, neginf
        if finite == 0:
            continue
        end_bits[0] = first ^ top if first < 0 else first
        end_bits[1] = last ^ top if last < 0 else last
        low, high = np.float64(ends[0]), np.float64(ends[1])
        peak = -low if -low > high else high
        gain = 1 / GAIN if peak > EXTREME else GAIN if 0 < peak < 1 / EXTREME else 1.0
        mean = variance = 0.0
        for attempt in range(3):
            if attempt or gain != 1 or finite < part.size:
                total = squares = 0.0
                for i in range(part.size):
                    value = np.float64(part[i])
                    term = value * gain - mean if abs(value) < math.inf else 0.0
                    total, squares = _add(total, term), _add(squares, term * term)
            shift = total / finite
            mean, variance = mean + shift, squares / finite - shift * shift
            if shift * shift <= CANCELLATION * variance:
                break
        variance = variance if variance > 0 else 0.0
        row[LOW], row[HIGH], row[MEAN] = low, high, mean / gain
        row[STD] = math.sqrt(variance) / gain
        row[NORM] = math.sqrt(finite * (mean * mean + variance)) / gain


@_kernel
def _count(
    values: Array, offsets: Integers, grids: Floats, counts: Integers, lanes: Array, slots: Array
) -> None:
    bins = counts.shape[1]
    last, spare = float(bins - 1), float(bins)
    for piece in range(offsets.size - 1):
        gain, origin, factor = grids[piece, 0], grids[piece, 1], grids[piece, 2]
        part = values[offsets[piece] : offsets[piece + 1]]
        for start in range(0, part.size, _RUN):
            run = part[start : start + _RUN]
            for i in range(run.size):
                value = np.float64(run[i])
                place = (value * gain - origin) * factor
                place = place if place > 0.0 else 0.0
                place = place if place < last else last
                place += value * 0.0  # NaN unless the value is finite, which picks the spare bin
                slots[i] = np.int32(place if place < spare else spare)
            rounds = (run.size + _LANES - 1) // _LANES
            for i in range(run.size, rounds * _LANES):
                slots[i] = bins
            for i in range(rounds):
                for lane in range(_LANES):  # unsigned, so that no negative index is looked for
                    slot = np.uint64(slots[np.uint64(i * _LANES + lane)] * _LANES + lane)
                    lanes[slot] += np.uint32(1)
        for i in range(bins):
            total = 0
            for lane in range(_LANES):
                slot = np.uint64(i * _LANES + lane)
                total += lanes[slot]
                lanes[slot] = 0
            counts[piece, i] = total


@_kernel
def _count_in_pairs(
    values: Array, origin: float, factor: float, counts: Integers, pairs: Array, slots: Array
) -> None:
    """For whole runs of values in the grid. One increment, the slow step, counts two of them."""
    bins, half = counts.size, _RUN // 2
    last, width = np.uint32(bins - 1), np.uint32(bins)
    for start in range(0, values.size, _RUN):
        front, back = values[start : start + half], values[start + half : start + _RUN]
        for i in range(half):
            # Unsigned, so that a value that changes under us cannot lead outside `pairs`.
            x = min(np.uint32(np.int32((np.float64(front[i]) - origin) * factor)), last)
            y = min(np.uint32(np.int32((np.float64(back[i]) - origin) * factor)), last)
            slots[i] = np.uint32(x * width + y)
        for i in range(half // 8):
            _prefetch(values, start + _AHEAD + i * _LINE)  # type: ignore[call-arg]
            for j in range(8):
                slot = np.uint64(slots[np.uint64(i * 8 + j)] * _PAIR_LANES + j % _PAIR_LANES)
                pairs[slot] += np.uint32(1)
    for first in range(bins):
        for second in range(bins):
            total = 0
            for lane in range(_PAIR_LANES):
                total += pairs[np.uint64((first * bins + second) * _PAIR_LANES + lane)]
            counts[first] += total
            counts[second] += total


def measure(values: Array, offsets: Integers) -> Floats:
    """A row of tallies and moments for each piece."""
    bits = values.view(np.int32 if values.itemsize == 4 else np.int64)
    ends = np.array([math.inf, -0.0], values.dtype)
    table = np.zeros((offsets.size - 1, COLUMNS))
    _measure(values, bits, offsets, table, ends, ends.view(bits.dtype))
    return table


def count(values: Array, offsets: Integers, grids: Floats, bins: int, inside: bool) -> Integers:
    """Each piece's counts over its grid. `inside` promises finite values within their grids."""
    counts = np.empty((offsets.size - 1, bins), np.int64)
    lanes, slots = np.zeros((bins + 1) * _LANES, np.uint32), np.empty(_RUN, np.uint32)
    gain, origin, factor = grids[0].tolist()
    paired = 0
    if inside and len(counts) == 1 and gain == 1 and bins <= _MOST_PAIR_BINS:
        paired = values.size // _RUN * _RUN if values.size >= _FEWEST_FOR_PAIRS else 0
    rest = np.maximum(offsets, paired)
    _count(values, rest, np.ascontiguousarray(grids), counts, lanes, slots)
    if paired:
        pairs = np.zeros(bins * bins * _PAIR_LANES, np.uint32)
        _count_in_pairs(values[:paired], origin, factor, counts[0], pairs, slots)
    return counts
