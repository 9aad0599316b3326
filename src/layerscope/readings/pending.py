"""Summaries of tensors that come one by one, kept in bounded memory and merged at the end."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from layerscope import stats
from layerscope.compat.autograd import version_of
from layerscope.readings.ranks import Pooled
from layerscope.records import Scale
from layerscope.summary import Summary

_FINER = 8  # parts are merged by re-binning, which finer bins make nearly exact
_MOST_PARTS = 32  # of one entry; then they become one


class SummaryKey(NamedTuple):
    """Names a summary in the same way on every rank. `bins` is what the result will have."""

    what: Any
    scale: Scale
    bins: int


class PendingSummary:
    """The summary of one tensor, or of earlier parts together. It may not be known yet."""

    def __init__(self, source: "stats.Pending | list[PendingSummary]", bins: int) -> None:
        self.source: stats.Pending | list[PendingSummary] | Summary = source
        self.bins = bins

    def summary(self) -> Summary:
        """Once this part has been merged into another, it has no histogram."""
        if not isinstance(self.source, Summary):
            _resolve([self])
        assert isinstance(self.source, Summary)
        return self.source


class PendingSummaries:
    """Reduces each tensor when it is added, and waits for no device before `settle`.

    Which parts are merged depends only on their order, and not on when their results arrive.
    """

    def __init__(self) -> None:
        self.parts: dict[SummaryKey, list[PendingSummary]] = defaultdict(list)
        # Not known yet; each stands after those it is made of.
        self.open: deque[PendingSummary] = deque()

    def add(self, entry: SummaryKey, values: stats.Values) -> PendingSummary:
        bins = entry.bins * _FINER
        part = PendingSummary(stats.start_summaries({entry: values}, bins, entry.scale), bins)
        self.open.append(part)
        if self._extend(entry, [part]):
            self._take_arrived()
        return part

    def absorb(self, other: "PendingSummaries") -> None:
        """Move all that `other` has into this one."""
        self.open += other.open
        for entry, parts in other.parts.items():
            self._extend(entry, parts)
        other.parts.clear()
        other.open.clear()
        self._take_arrived()

    def _extend(self, entry: SummaryKey, parts: list[PendingSummary]) -> bool:
        """Returns whether the entry's parts have now become one."""
        self.parts[entry] += parts
        if is_full := len(self.parts[entry]) > _MOST_PARTS:
            self.parts[entry] = [PendingSummary(self.parts[entry], entry.bins * _FINER)]
            self.open += self.parts[entry]
        return is_full

    def _take_arrived(self) -> None:
        arrived = []
        while self.open and getattr(self.open[0].source, "has_arrived", True):
            arrived.append(self.open.popleft())
        _resolve(arrived)


def settle(all_pending: list[PendingSummaries]) -> dict[SummaryKey, Pooled]:
    """One summary an entry, still with fine bins."""
    _resolve([part for pending in all_pending for part in pending.open])
    found: dict[SummaryKey, list[Summary]] = defaultdict(list)
    for pending in all_pending:
        for entry, parts in pending.parts.items():
            found[entry] += filter(
                lambda summary: summary.numel, map(PendingSummary.summary, parts)
            )
    return {
        entry: Pooled(_merged(summaries, entry.bins * _FINER), entry.bins * _FINER)
        for entry, summaries in found.items()
        if summaries
    }


def _resolve(parts: list[PendingSummary]) -> None:
    pendings = {part: part.source for part in parts if isinstance(part.source, stats.Pending)}
    for part, found in zip(pendings, stats.collect(list(pendings.values())), strict=True):
        (part.source,) = found.values()
    for part in parts:
        if isinstance(members := part.source, list):
            part.source = _merged([member.summary() for member in members], part.bins)
            for member in members:  # `LatestSummary` may have handed it out, for its moments
                member.source = stats.merge_moments([member.summary()])


def _merged(summaries: list[Summary], bins: int) -> Summary:
    return summaries[0] if len(summaries) == 1 else stats.merge_summaries(summaries, bins)


class LatestSummary:
    """The tensor that was summarized last, so that the next hook need not read it again."""

    def __init__(self) -> None:
        self._known: tuple[weakref.ref[Any], tuple[Any, ...], PendingSummary] | None = None

    def note(self, tensor: Tensor, part: PendingSummary) -> None:
        if (view := _view(tensor)) is not None:
            self._known = weakref.ref(tensor.untyped_storage()), view, part

    def summary_of(self, tensor: Tensor) -> Callable[[], Summary] | None:
        """A function that gives the tensor's moments, if its present values are that tensor's."""
        if self._known is None or (view := _view(tensor)) is None:
            return None
        storage, known_view, part = self._known
        is_same = view == known_view and storage() is tensor.untyped_storage()
        return part.summary if is_same else None


def _view(tensor: Tensor) -> tuple[Any, ...] | None:
    """Which of its storage's values a tensor has, and how often they have been changed in place."""
    if not stats.is_plain(tensor) or (version := version_of(tensor)) is None:
        return None
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), version
