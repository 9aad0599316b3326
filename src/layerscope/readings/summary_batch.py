"""Summarizing all that the probes want at one moment: each tensor once, whole across ranks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerscope import stats
from layerscope.bulk import tuples
from layerscope.errors import describe
from layerscope.hooks.shards import Shard
from layerscope.readings.ranks import Alone, Pooled, Sum
from layerscope.readings.target import Target
from layerscope.readings.view import View
from layerscope.records import Scale
from layerscope.summary import Summary

Later = Callable[[], dict[str, Summary]]

_MOST_SUMMAND_VALUES = 2**22


class _Request(NamedTuple):
    """Names a summary in the same way on every rank."""

    source: Hashable
    label: str
    grouping: Hashable
    scale: Scale
    bins: int


class SummaryBatch:
    """Collects requests with `add`; `run` then reads the tensors and lets go of them.

    Where the model is sharded, `run` makes the same three exchanges whatever was added, also when
    nothing was or a tensor failed, so the ranks cannot fall out of step.
    """

    def __init__(self, target: Target, peers: Alone) -> None:
        self._target = target
        self._peers = peers
        self._jobs: dict[_Request, list[Shard]] = {}
        self._served_by: dict[_Request, _Request] = {}
        self._pending: list[Any] = []
        self._merged: dict[_Request, Summary] = {}

    def add(self, source: Hashable, view: View, pieces: Mapping[str, Shard]) -> Later:
        """Ask for summaries of `pieces`, which are the same for the same `source`."""
        source = source, self._target.stage.first
        grouping = view.group_depth and (view.selection, view.group_depth)
        groups = view.groups(pieces)
        fields = zip(
            repeat(source), groups, repeat(grouping), repeat(view.scale), repeat(view.bins)
        )
        labels, wanted = list(groups), tuples(_Request, fields)
        members = ([*map(pieces.__getitem__, names)] for names in groups.values())
        self._jobs.update(zip(wanted, members, strict=True))

        def later() -> dict[str, Summary]:
            jobs = wanted
            if served_by := self._served_by:
                jobs = [served_by.get(job, job) for job in jobs]
            found = zip(labels, map(self._results.get, jobs), strict=True)
            return {label: summary for label, summary in found if summary and summary.numel}

        return later

    def run(self) -> None:
        jobs, self._jobs = self._jobs, {}
        if plain := [job for job in jobs if not job.bins]:
            histograms = {job[:-1]: job for job in jobs if job.bins}
            self._served_by = {job: histograms[job[:-1]] for job in plain if job[:-1] in histograms}
            for job in self._served_by:
                del jobs[job]
        if self._target.sharded:
            with torch.no_grad():
                self._run_sharded(jobs)
        elif jobs:
            tensors = dict(zip(jobs, map(_tensors, jobs.values()), strict=True))
            with torch.no_grad():
                self._pending = self._each_kind(tensors, stats.start_summaries)

    @cached_property
    def _results(self) -> dict[_Request, Summary]:
        pending, self._pending = self._pending, []
        return self._merged or _joined(stats.collect(pending))

    def _each_kind(
        self, tensors: Mapping[_Request, Any], work: Callable[[Any, int, Scale], Any]
    ) -> list[Any]:
        """Do `work` in as few calls as can be, without letting one tensor spoil the others."""
        kinds: dict[tuple[int, Scale], dict[_Request, Any]] = defaultdict(dict)
        for job, values in tensors.items():
            kinds[job.bins, job.scale][job] = values
        results = []
        for kind, together in kinds.items():
            try:
                results.append(work(together, *kind))
            except Exception:
                for job, values in together.items():
                    try:
                        results.append(work({job: values}, *kind))
                    except Exception as error:
                        self._target.warn(
                            f"{job.label} cannot be summarized and is left out "
                            f"({describe(error).replace(repr(job), 'it')}).",
                            key=f"summary {type(error)}",
                        )
        return results

    def _run_sharded(self, jobs: dict[_Request, list[Shard]]) -> None:
        peers, target = self._peers, self._target
        if peers.size == target.world_size:
            merged = self._merged_shards(self._with_pending_sums(jobs))
            self._merged = merged if peers.size == target.world_size else {}
        if lost := [job.label for job in jobs if job not in self._merged]:
            say = target.note if peers.cause else target.warn
            cause = peers.cause or (
                "some rank did not read its shards. Use the same probes on every rank, and call "
                "sample_next() on all of them or none"
            )
            say(
                f"{lost[0]} and other sharded tensors were not measured at step {target.step}, "
                f"because {cause}.",
                key=f"shards missing {peers.cause}",
                status="partial",
            )

    def _merged_shards(self, tensors: dict[_Request, Any]) -> dict[_Request, Summary]:
        """First the moments and ranges of all ranks, and then their counts over those ranges."""
        started = self._each_kind(
            tensors, lambda values, _, scale: stats.start_summaries(values, 0, scale)
        )
        own = _joined(stats.collect(started))
        moments = self._peers.merge(
            {job: {"summary": Pooled(summary), "ranks": Sum(1)} for job, summary in own.items()}
        )
        whole = {
            job: found["summary"].value
            for job, found in moments.items()
            if job in own and found["ranks"].value == self._target.stage.size
        }

        def count(values: Any, bins: int, scale: Scale) -> Any:
            return stats.count_many(values, whole, bins, scale)

        counted = {job: tensors[job] for job, found in whole.items() if job.bins and found.finite}
        mine = _joined(self._each_kind(counted, count))
        totals = self._peers.merge({job: Sum(mine.get(job, np.zeros(job.bins))) for job in counted})
        for job in counted:
            summary, counts = whole.pop(job), totals[job].value
            if counts.sum() == summary.finite:
                whole[job] = stats.with_counts(summary, counts)
        return whole

    def _with_pending_sums(self, jobs: dict[_Request, list[Shard]]) -> dict[_Request, Any]:
        """Each job's local tensors, with `Partial` DTensors summed over their ranks.

        The histogram of a sum does not follow from those of its terms, so these are the only
        values that travel. They are small as a rule: the gradients of replicated norms and biases.
        """
        terms: dict[Hashable, stats.OnDevice] = {}
        room = _MOST_SUMMAND_VALUES
        for job, pieces in jobs.items():
            for index, piece in enumerate(pieces):
                if piece.summand is not None and piece.summand.numel() <= room:
                    room -= piece.summand.numel()
                    terms[job, index, piece.summand_of] = stats.OnDevice(_as_real(piece.summand))
        sums = self._peers.merge({key: Sum(term.numpy()) for key, term in terms.items()})
        tensors = {}
        for job, pieces in jobs.items():
            keys = [(job, index, piece.summand_of) for index, piece in enumerate(pieces)]
            if any(key[2] is not None and key not in terms for key in keys):
                self._target.warn(
                    f"{job.label} is a large sum that is still pending over ranks (a Partial "
                    "DTensor), and is not measured.",
                    key="large partial",
                )
                continue
            tensors[job] = _tensors(
                [
                    piece
                    if piece.summand is None or piece.values is None
                    else Shard(_like(piece.summand, sums[key].value))
                    for piece, key in zip(pieces, keys, strict=True)
                ]
            )
        return tensors


def _as_real(term: Tensor) -> Tensor:
    return (torch.view_as_real(term) if term.is_complex() else term).detach().clone()


def _like(term: Tensor, total: Any) -> Tensor:
    """The sum as the optimizer will get it, rounded to the terms' dtype."""
    values = torch.from_numpy(np.array(total, np.float64))
    return (torch.view_as_complex(values) if term.is_complex() else values).to(term.dtype)


def _tensors(pieces: Sequence[Shard]) -> Any:
    if len(pieces) == 1 and (only := pieces[0].values) is not None:
        return only
    return [piece.values for piece in pieces if piece.values is not None]


def _joined(parts: Iterable[Mapping[Any, Any]]) -> dict[Any, Any]:
    joined: dict[Any, Any] = {}
    for part in parts:
        joined.update(part)
    return joined
