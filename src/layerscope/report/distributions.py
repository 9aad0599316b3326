"""A tensor's histograms over time, as the page draws them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from layerscope.report import tags, thinning
from layerscope.runs.snapshot import Column

_BYTES_BESIDE_BINS = 24
_MOST_STEPS = 400


@dataclass(frozen=True, slots=True, eq=False)
class Distribution:
    """Some of a series' `count` histograms, each over its own range from `min` to `max`.

    `levels` has a row of bins for each: 255 × the square root of the count over the row's highest
    count, and never 0 for a bin that holds a value.
    """

    tag: str
    tensor: str
    axis: str
    count: int
    x: NDArray[np.int64]
    min: NDArray[np.float64]
    max: NDArray[np.float64]
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    non_finite: NDArray[np.int64]
    levels: NDArray[np.uint8]


def make_distribution(column: Column, budget_bytes: float) -> Distribution:
    """Keeps the first and last histograms, and a telling one of each stretch between them."""
    heads = column.heads
    non_finite = heads["nan"] + heads["posinf"] + heads["neginf"]
    roomy = budget_bytes >= min(len(heads), 100) * (64 + _BYTES_BESIDE_BINS)
    bins = max(1, min(int(heads["bins"].max()), 64 if roomy else 32))
    while bins % 2 == 0 and bins > max(16, heads["numel"].max() / 8):
        bins //= 2  # a small tensor in many bins looks like noise
    steps = int(min(max(budget_bytes / (bins + _BYTES_BESIDE_BINS), 8), _MOST_STEPS))
    reach = np.where(non_finite, np.inf, np.maximum(-heads["min"], heads["max"]))
    picks = thinning.telling(reach, thinning.bucket_starts(len(heads), steps))
    kept = np.unique([0, *picks, len(heads) - 1])

    counts = np.array([_rebin(c, bins) for c in column.values.take(column.rows[kept]).counts or ()])
    levels = np.rint(255 * np.sqrt(counts / np.maximum(counts.max(axis=1, keepdims=True), 1e-9)))
    series = column.series
    return Distribution(
        tag=series.tag,
        tensor=tags.tensor_of(series.tag) or series.tag,
        axis=series.axis,
        count=len(heads),
        x=column.x[kept],
        min=heads["min"][kept],
        max=heads["max"][kept],
        mean=heads["mean"][kept],
        std=heads["std"][kept],
        non_finite=non_finite[kept],
        levels=np.maximum(levels, counts > 0).astype(np.uint8),
    )


def _rebin(counts: NDArray[np.int64], bins: int) -> NDArray[np.float64]:
    """Spread counts over another number of even bins on the same range."""
    if len(counts) == bins:
        return counts.astype(np.float64)
    below = np.concatenate([[0.0], np.cumsum(counts, dtype=np.float64)])
    places = np.arange(bins + 1) * (len(counts) / bins)
    return np.diff(np.interp(places, np.arange(len(below)), below))
