"""Fewer points for the page, chosen so that spikes and non-finite steps are still there."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def bucket_starts(length: int, buckets: int) -> NDArray[np.intp]:
    """Where each of at most `buckets` nearly equal runs of `range(length)` starts."""
    buckets = min(length, buckets)
    return np.arange(buckets) * length // max(buckets, 1)


def highest(scores: NDArray[Any], starts: NDArray[np.intp]) -> NDArray[np.intp]:
    """The index of the first highest score in each bucket. No score may be NaN."""
    peaks = np.repeat(np.maximum.reduceat(scores, starts), np.diff(starts, append=len(scores)))
    winners = np.flatnonzero(scores == peaks)
    return winners[np.searchsorted(winners, starts)]


def extremes(y: NDArray[np.float64], starts: NDArray[np.intp]) -> NDArray[np.intp]:
    """The ends of a curve, and each bucket's lowest, highest and first non-finite point."""
    finite = np.isfinite(y)
    broken = highest(~finite, starts)
    picks = [
        highest(np.where(finite, y, -np.inf), starts),
        highest(np.where(finite, -y, -np.inf), starts),
        broken[~finite[broken]],
        np.array([0, len(y) - 1]),
    ]
    return np.unique(np.concatenate(picks))


def oddness(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """How far each magnitude is from the typical one, as a factor; infinite where not finite."""
    finite = np.isfinite(values)
    sizes = np.log(np.abs(np.where(finite, values, 1.0)) + np.finfo(np.float64).tiny)
    typical = np.median(sizes[finite]) if finite.any() else 0.0
    return np.where(finite, np.abs(sizes - typical), np.inf)


def fair_share(needs: Sequence[float], budget: float) -> float:
    """The highest cap under which the capped needs sum to the budget at most."""
    for index, need in enumerate(sorted(needs)):
        share = budget / (len(needs) - index)
        if need > share:
            return share
        budget -= need
    return float("inf")
