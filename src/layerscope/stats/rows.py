"""The row of numbers that each piece is reduced to, and how rows become summaries.

Every path does the same arithmetic, in float64. Values are first multiplied by a gain, a power of
two that is 1 except at the far ends of float64, so that no difference or square overflows or
vanishes. A value's bin is then `(value * gain - origin) * factor`, rounded down.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerscope.bulk import instances
from layerscope.stats.merging import even_edges, merge_moments
from layerscope.stats.quiet import quietly
from layerscope.stats.values import Piece
from layerscope.summary import Summary

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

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


def grids(low: Floats, high: Floats, bins: int) -> Floats:
    """Gain, origin and factor for each range. One with no width sends everything to bin 0."""
    if low.size == 1:  # a large tensor's, for which array operations are mostly overhead
        first, last = low.item(), high.item()
        if first < last and 1 / EXTREME <= max(-first, last) <= EXTREME:
            return np.array([[1.0, first, bins / (last - first)]])
    return _grids(low, high, bins)


@quietly
def _grids(low: Floats, high: Floats, bins: int) -> Floats:
    gain = gains(low, high)
    origin = low * gain
    found = np.stack([gain, origin, bins / (high * gain - origin)], axis=1)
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
    tallies, moments = np.zeros((5, len(keys)), np.int64), np.full((5, len(keys)), np.nan)
    if tables:
        layout = Layout.joined([layout for layout, _ in tables])
        its_tallies, its_moments = _fields(layout, np.concatenate([table for _, table in tables]))
        np.add.at(tallies.T, layout.owners, its_tallies.T)
        moments[:, layout.owners] = its_moments
        is_part = np.bincount(layout.owners)[layout.owners] > 1
        parts = _merged(layout.owners[is_part], its_tallies[:, is_part], its_moments[:, is_part])
        for owner, whole in parts.items():
            moments[:, owner] = whole.min, whole.max, whole.mean, whole.std, whole.norm
    low, high, bins = moments[0], moments[1], counts.shape[1]
    edges = even_edges(low[:, None], high[:, None], bins) if bins else np.empty((len(keys), 0))
    each_counts, each_edges = list(counts), list(edges)
    for owner in np.flatnonzero(~(low < high)).tolist():
        kept = int(low[owner] == high[owner])
        each_counts[owner], each_edges[owner] = counts[owner, :kept], edges[owner, : 2 * kept]
    found = instances(Summary, *tallies.tolist(), *moments.tolist(), each_counts, each_edges)
    return dict(zip(keys, found, strict=True))


def _fields(layout: Layout, table: Floats) -> tuple[Integers, Floats]:
    """Each piece's fields as in a `Summary`: from `numel` to `zeros`, and from `min` to `norm`."""
    weights = layout.weights
    finite, posinf, neginf, zeros = table[:, :LOW].T.astype(np.int64) * weights
    numel = layout.numels * weights
    # Only zeros carry a weight, and it does not change their moments. Adding 0 turns -0 into 0.
    low, high, mean, std, norm = np.where(finite > 0, table[:, LOW:].T + 0.0, np.nan)
    mean = np.minimum(np.maximum(mean, low), high)
    std = np.minimum(std, high - low)
    nan = numel - finite - posinf - neginf
    return np.array([numel, nan, posinf, neginf, zeros]), np.array([low, high, mean, std, norm])


def _merged(owners: Integers, tallies: Integers, moments: Floats) -> dict[int, Summary]:
    no_histogram = repeat(np.empty(0, np.int64)), repeat(np.empty(0))
    summaries = instances(Summary, *tallies.tolist(), *moments.tolist(), *no_histogram)
    parts = defaultdict(list)
    for owner, summary in zip(owners.tolist(), summaries, strict=True):
        parts[owner].append(summary)
    return {owner: merge_moments(its_parts) for owner, its_parts in parts.items()}
