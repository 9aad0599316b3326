"""Summaries of tensors."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from layerscope import options
from layerscope.stats.merging import merge_moments, with_counts
from layerscope.stats.values import Values, leaves
from layerscope.summary import Summary

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Pending:
    """Summaries that were started, for `collect`."""

    done: dict[Any, Summary]


def _blocks(key: object, values: Values, scale: str) -> Iterator[torch.Tensor]:
    for leaf in leaves(key, values):
        for block in leaf.to_dense().reshape(-1).split(1 << 18):
            block = block.cpu()
            block = block.to(torch.complex128).abs() if block.is_complex() else block.double()
            yield block.abs().log10() if scale == "log" else block


def _moments(block: torch.Tensor) -> Summary:
    x = block[block.isfinite()]
    tallies = (block.isnan(), block.isposinf(), block.isneginf(), block == 0)
    moments = [math.nan] * 5
    if x.numel():
        moments = [float(m) for m in (x.min(), x.max(), x.mean(), x.std(correction=0), x.norm())]
    fields: list[Any] = [block.numel(), *(int(t.sum()) for t in tallies), *moments]
    fields += [np.empty(0, np.int64), np.empty(0)]
    return Summary(*fields)


def count_many(
    mapping: Mapping[K, Values], ranges: Mapping[K, Summary], bins: int, scale: str = "linear"
) -> dict[K, NDArray[np.int64]]:
    """Count each key's finite values in even bins from the `min` to the `max` of its range."""
    found = {}
    for key, values in mapping.items():
        found[key] = np.zeros(bins, np.int64)
        low, high = ranges[key].min, ranges[key].max
        for block in _blocks(key, values, scale) if bins and ranges[key].finite else ():
            at = (block[block.isfinite()] - low) / (high - low or 1.0) * bins
            found[key] += at.clamp(0, bins - 1).long().bincount(minlength=bins).numpy()
    return found


def start_summaries(mapping: Mapping[K, Values], bins: int, scale: str = "linear") -> Pending:
    """Start to summarize; the tensors may be overwritten as soon as this returns."""
    ranges = {
        key: merge_moments(map(_moments, _blocks(key, values, scale)))
        for key, values in mapping.items()
    }
    counts = count_many(mapping, ranges, bins, scale)
    return Pending({key: with_counts(ranges[key], counts[key]) for key in mapping})


def collect(pendings: Sequence[Pending]) -> list[dict[Any, Summary]]:
    """The summaries of each pending."""
    return [pending.done for pending in pendings]


def summarize_many(mapping: Mapping[K, Values], bins: int = 64) -> dict[K, Summary]:
    """A `Summary` for each key."""
    bins = options.integer("bins", bins, 1, options.MAX_BINS)
    return collect([start_summaries(mapping, bins)])[0]


def summarize(tensor: Values, bins: int = 64) -> Summary:
    """The `Summary` of a tensor."""
    return summarize_many({"tensor": tensor}, bins)["tensor"]
