"""The row of numbers that each piece is reduced to, and how rows become summaries.

Every path does the same arithmetic, in float64. Values are first multiplied by a gain, a power of
two that is 1 except at the far ends of float64, so that no difference or square overflows or
vanishes. A value's bin is then `(value * gain - origin) * factor`, rounded down.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerscope.stats.merging import even_edges, merge_moments
from layerscope.stats.quiet import quietly
from layerscope.stats.values import Piece
from layerscope.summary import Summary

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
# The fields of a `Summary`, from `numel` to `norm`.
Fields = tuple[int, int, int, int, int, float, float, float, float, float]

# With no finite value, LOW is +inf, HIGH is -inf, and the columns after them mean nothing.
FINITE, POSINF, NEGINF, ZEROS, LOW, HIGH, MEAN, STD, NORM = range(9)
COLUMNS = 9

EXTREME = 2.0**300
GAIN = 2.0**600
# A variance from sums about some centre loses digits when the mean is far from that centre. Past
# this many variances, the CPU kernels sum again about the mean.
CANCELLATION = 16


def gains(low: Floats, high: Floats) -> Floats:
    """The gain for each range."""
    peak = np.maximum(-low, high)
    return np.where(peak > EXTREME, 1 / GAIN, np.where(peak < 1 / EXTREME, GAIN, 1.0))


@quietly
def grids(low: Floats, high: Floats, bins: int) -> Floats:
    """Gain, origin and factor for each range. One with no width sends everything to bin 0."""
    gain = gains(low, high)
    origin = low * gain
    found = np.array([gain, origin, bins / (high * gain - origin)]).T
    found[~(high > low)] = 1.0, 0.0, 0.0
    return found


@dataclass(frozen=True, slots=True)
class Layout:
    """Whose each row is. Unlike the pieces, it keeps no tensor alive."""

    owners: Integers
    numels: Integers
    weights: Integers

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Layout":
        owners, _, numels, weights = zip(*pieces, strict=True)
        return cls(*np.array([owners, numels, weights], np.int64))

    @classmethod
    def joined(cls, layouts: Sequence["Layout"]) -> "Layout":
        if len(layouts) == 1:
            return layouts[0]
        columns = zip(*((one.owners, one.numels, one.weights) for one in layouts), strict=True)
        return cls(*map(np.concatenate, columns))

    def add_counts(self, totals: Integers, counts: NDArray[Any]) -> None:
        """Add each row's counts to the totals of its key."""
        weighted = counts.astype(np.int64, copy=False) * self.weights[:, None]
        for owner, row in zip(self.owners.tolist(), weighted, strict=True):
            totals[owner] += row


@quietly
def assemble(
    keys: Sequence[Hashable], tables: Sequence[tuple[Layout, Floats]], counts: Integers
) -> dict[Any, Summary]:
    """Each key's summary, from the rows of its pieces and its counts."""
    parts: list[list[Fields]] = [[] for _ in keys]
    for layout, table in tables:
        for owner, fields in zip(layout.owners.tolist(), _fields(layout, table), strict=True):
            parts[owner].append(fields)
    merged = [part[0] if len(part) == 1 else _merged(part) for part in parts]
    bins = counts.shape[1]
    ends = np.array([fields[5:7] for fields in merged]).reshape(-1, 2)
    edges = even_edges(ends[:, :1], ends[:, 1:], bins) if bins else np.empty((len(keys), 0))
    found = {}
    for key, fields, its_counts, its_edges in zip(keys, merged, counts, edges, strict=True):
        low, high = fields[5:7]
        if not low < high:
            kept = int(low == high)
            its_counts, its_edges = its_counts[:kept], its_edges[: 2 * kept]
        found[key] = Summary(*fields, its_counts, its_edges)
    return found


def _fields(layout: Layout, table: Floats) -> list[Fields]:
    weights = layout.weights
    finite, posinf, neginf, zeros = table[:, :LOW].T.astype(np.int64) * weights
    numel = layout.numels * weights
    # Only zeros carry a weight, and it does not change their moments. Adding 0 turns -0 into 0.
    low, high, mean, std, norm = np.where(finite > 0, table[:, LOW:].T + 0.0, np.nan)
    mean = np.minimum(np.maximum(mean, low), high)
    std = np.minimum(std, high - low)
    nan = numel - finite - posinf - neginf
    columns = numel, nan, posinf, neginf, zeros, low, high, mean, std, norm
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _merged(parts: list[Fields]) -> Fields:
    counts, edges = np.empty(0, np.int64), np.empty(0)
    whole = merge_moments(Summary(*fields, counts, edges) for fields in parts)
    tallies = whole.numel, whole.nan, whole.posinf, whole.neginf, whole.zeros
    return (*tallies, whole.min, whole.max, whole.mean, whole.std, whole.norm)
