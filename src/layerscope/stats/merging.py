"""Arithmetic on finished summaries: merging, attaching counts, and changing the unit."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layerscope import options
from layerscope.stats.quiet import quietly
from layerscope.stats.values import SCALES
from layerscope.summary import Summary


@quietly
def even_edges(low: ArrayLike, high: ArrayLike, bins: int) -> NDArray[np.float64]:
    """`bins + 1` edges that never run backwards; for columns of ends, a row of edges for each."""
    low, high = np.atleast_1d(low), np.atleast_1d(high)
    shrink = np.where(np.isinf(high - low), 0.5, 1.0)
    first, last = low * shrink, high * shrink
    edges = np.minimum(first + np.arange(bins + 1) / bins * (last - first), last) / shrink
    edges[..., :1], edges[..., -1:] = low, high
    return edges


def with_counts(summary: Summary, counts: ArrayLike) -> Summary:
    """The summary with a histogram: `counts` over even bins from its `min` to its `max`."""
    counts = np.array(counts, dtype=np.int64)
    if not summary.finite or not counts.size:
        return replace(summary, counts=np.empty(0, np.int64), edges=np.empty(0))
    if summary.min == summary.max:
        counts = counts.sum(keepdims=True)
    return replace(summary, counts=counts, edges=even_edges(summary.min, summary.max, counts.size))


def merge_moments(summaries: Iterable[Summary]) -> Summary:
    """The tallies and moments of several parts taken together, with no histogram."""
    parts = list(summaries)
    filled = [part for part in parts if part.finite]
    low = high = mean = std = norm = math.nan
    if filled:
        low, high = min(part.min for part in filled), max(part.max for part in filled)
        norm = math.hypot(*(part.norm for part in filled))
        total = sum(part.finite for part in filled)
        shares = [part.finite / total for part in filled]
        # Distances from one part's mean keep a small spread on a large mean; hypot cannot overflow.
        shrink = 0.25 if high - low > 1e307 else 1.0
        base = max(filled, key=lambda part: part.finite).mean * shrink
        offsets = [part.mean * shrink - base for part in filled]
        shift = math.fsum(share * offset for share, offset in zip(shares, offsets, strict=True))
        mean = min(max((base + shift) / shrink, low), high)
        spreads = (
            math.sqrt(share) * math.hypot(part.std * shrink, offset - shift)
            for share, part, offset in zip(shares, filled, offsets, strict=True)
        )
        std = math.hypot(*spreads) / shrink
    return Summary(
        numel=sum(part.numel for part in parts),
        nan=sum(part.nan for part in parts),
        posinf=sum(part.posinf for part in parts),
        neginf=sum(part.neginf for part in parts),
        zeros=sum(part.zeros for part in parts),
        min=low,
        max=high,
        mean=mean,
        std=std,
        norm=norm,
        counts=np.empty(0, np.int64),
        edges=np.empty(0),
    )


def merge_summaries(summaries: Iterable[Summary], bins: int) -> Summary:
    """Merge parts that were counted over different edges.

    Tallies and moments are exact, and so is the total of the counts. Each of a part's bins is
    shared out among the new bins that it overlaps, so give the parts more bins than `bins`. The
    result has no histogram if `bins` is 0 or a part has none.
    """
    parts = list(summaries)
    merged = merge_moments(parts)
    filled = [part for part in parts if part.finite]
    if not bins or not all(part.counts.size for part in filled):
        return merged
    counts = np.zeros(bins, np.int64)
    for part in filled:
        counts += _rebinned(part, merged.min, merged.max, bins)
    return with_counts(merged, counts)


def _rebinned(part: Summary, low: float, high: float, bins: int) -> NDArray[np.int64]:
    if (part.min, part.max) == (low, high) and part.counts.size % bins == 0:
        return part.counts.reshape(bins, -1).sum(axis=1)
    shrink = 0.5 if math.isinf(high - low) else 1.0
    width = high * shrink - low * shrink or 1.0
    first, last = ((end * shrink - low * shrink) / width * bins for end in (part.min, part.max))
    if first == last:
        counts = np.zeros(bins, np.int64)
        counts[min(int(first), bins - 1)] = part.finite
        return counts
    # Rounding the running total, and not each bin, is what keeps the sum.
    running = np.concatenate([[0], np.cumsum(part.counts)])
    edges = np.arange(bins + 1)
    below = np.interp(edges, np.linspace(first, last, running.size), running)
    # The part's min and max are values that are known, so they keep their own bins.
    between = (first < edges) & (edges <= last) & (edges < bins)
    below[between] = below[between].clip(1, part.finite - 1)
    return np.diff(np.rint(below).astype(np.int64))


@quietly
def rescaled(summary: Summary, factor: float, scale: str = "linear") -> Summary:
    """The summary of the same values times a positive `factor`.

    The tallies are kept as they are, so on the log scale `zeros` still counts what was 1 or -1.
    """
    options.choice("scale", scale, SCALES)
    if not 0 < factor < math.inf:
        raise ValueError(f"factor must be positive and finite, got {factor!r}")
    if scale == "linear":
        return replace(
            summary,
            min=summary.min * factor,
            max=summary.max * factor,
            mean=summary.mean * factor,
            std=summary.std * factor,
            norm=summary.norm * factor,
            edges=summary.edges * factor,
        )
    shift = math.log10(factor)
    return replace(
        summary,
        min=summary.min + shift,
        max=summary.max + shift,
        mean=summary.mean + shift,
        norm=math.sqrt(summary.finite) * math.hypot(summary.mean + shift, summary.std),
        edges=summary.edges + shift,
    )
