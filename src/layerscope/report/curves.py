"""Scalar series as the page draws them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from layerscope.report import thinning


@dataclass(frozen=True, slots=True, eq=False)
class Curve:
    """Real points of a series, and statistics of all its finite values.

    Where points were left out, `trend` has the mean of the stretch around each one that was kept.
    Smoothing starts from it, since the kept points are the extremes and would bias it.
    """

    tag: str
    x: NDArray[np.int64]
    y: NDArray[np.float64]
    trend: NDArray[np.float64] | None
    count: int
    non_finite: int
    min: float
    max: float
    median: float
    mean: float


@dataclass(frozen=True, slots=True)
class Chart:
    """Curves that share their axes. `tensor` is set for those of one parameter or module.

    In a comparison, the curves are one `tag` in each run, and bear the runs' names.
    """

    title: str
    axis: str
    section: str
    tensor: str | None
    curves: list[Curve]
    tag: str = ""


def make_curve(tag: str, x: NDArray[np.int64], y: NDArray[np.float64], points: int) -> Curve:
    """A curve of about `points` points at most."""
    finite = np.isfinite(y)
    good = y[finite]
    statistics = [np.nan] * 4
    if len(good):
        halved = np.median(good / 2)  # so that values near the largest float do not overflow
        statistics = [good.min(), good.max(), 2 * halved, (good / len(good)).sum()]
    count, trend = len(y), None
    if count > points:
        starts = thinning.bucket_starts(count, points // 2)
        kept = np.union1d(thinning.extremes(y, starts), thinning.spikes(y, starts, points // 4))
        sums = np.add.reduceat(np.where(finite, y / count, 0.0), starts)
        means = sums / np.maximum(np.add.reduceat(finite, starts, dtype=np.int64), 1) * count
        x, y, trend = x[kept], y[kept], means[np.searchsorted(starts, kept, "right") - 1]
    return Curve(tag, x.copy(), y, trend, count, count - len(good), *map(float, statistics))
