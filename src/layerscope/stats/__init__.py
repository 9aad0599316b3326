"""Tensors in, numbers out."""

from layerscope.stats.merging import merge_moments, merge_summaries, rescaled, with_counts
from layerscope.stats.summaries import (
    Pending,
    collect,
    count_many,
    start_summaries,
    summarize,
    summarize_many,
)
from layerscope.stats.values import Values, flattened, in_memory_order

__all__ = [
    "Pending",
    "Values",
    "collect",
    "count_many",
    "flattened",
    "in_memory_order",
    "merge_moments",
    "merge_summaries",
    "rescaled",
    "start_summaries",
    "summarize",
    "summarize_many",
    "with_counts",
]
