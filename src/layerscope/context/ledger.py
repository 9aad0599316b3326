"""Summaries of tensors that come one by one, kept in bounded memory and merged at the end."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from layerscope import stats
from layerscope.records import Scale
from layerscope.summary import Summary

_FINER = 8  # parts are merged by re-binning, which finer bins make nearly exact
_MOST_PENDING = 32  # of one entry; then all entries are folded, with one wait for the device


class Entry(NamedTuple):
    """Names a summary in the same way on every rank. `bins` is what the result will have."""

    what: Any
    scale: Scale
    bins: int


class Ledger:
    """Reduces each tensor when it is added, and reads the devices once, in `settle`."""

    def __init__(self) -> None:
        self.pending: dict[Entry, list[stats.Pending]] = defaultdict(list)
        self.folded: dict[Entry, Summary] = {}

    def add(self, entry: Entry, values: stats.Values) -> None:
        pending = self.pending[entry]
        pending.append(stats.start_summaries({entry: values}, entry.bins * _FINER, entry.scale))
        if len(pending) > _MOST_PENDING:
            self._fold()

    def absorb(self, other: "Ledger") -> None:
        """Move all that `other` has into this one."""
        for entry, pending in other.pending.items():
            self.pending[entry] += pending
        if other.folded or any(len(self.pending[e]) > _MOST_PENDING for e in other.pending):
            self._fold(other.folded)
        other.pending.clear()
        other.folded = {}

    def _fold(self, *more: Mapping[Entry, Summary]) -> None:
        pending = [one for some in self.pending.values() for one in some]
        self.folded = _joined([*stats.collect(pending), self.folded, *more])
        self.pending.clear()


def settle(ledgers: list[Ledger]) -> dict[Entry, Summary]:
    """One summary an entry, still with fine bins, and small enough to send to other ranks."""
    pending = [one for ledger in ledgers for some in ledger.pending.values() for one in some]
    parts = [*stats.collect(pending), *(ledger.folded for ledger in ledgers)]
    settled = {}
    for entry, whole in _joined(parts).items():
        narrow = np.min_scalar_type(whole.counts.max(initial=0))
        settled[entry] = replace(whole, counts=whole.counts.astype(narrow), edges=np.empty(0))
    return settled


def by_entry(parts: Iterable[Mapping[Entry, Summary]]) -> dict[Entry, list[Summary]]:
    found: dict[Entry, list[Summary]] = defaultdict(list)
    for part in parts:
        for entry, summary in part.items():
            if summary.numel:
                found[entry].append(summary)
    return dict(found)


def _joined(parts: Iterable[Mapping[Entry, Summary]]) -> dict[Entry, Summary]:
    return {
        entry: found[0] if len(found) == 1 else merged(found, entry.bins * _FINER)
        for entry, found in by_entry(parts).items()
    }


def merged(parts: list[Summary], bins: int) -> Summary:
    """Parts as one summary. For a single part, the counts are exact."""
    wide = [replace(part, counts=part.counts.astype(np.int64)) for part in parts]
    return stats.merge_summaries(wide, bins)
