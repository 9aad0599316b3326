"""Summaries of the gradients that an optimizer is given: accumulated, reduced and unscaled."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from layerscope import stats
from layerscope.readings.ranks import Sum, Tree
from layerscope.readings.reader import Reader
from layerscope.readings.summary_batch import SummaryBatch
from layerscope.readings.tap import Given, GradientRead
from layerscope.readings.view import View
from layerscope.readings.window import Outcome
from layerscope.stats.norms import true_norm
from layerscope.stats.quiet import quietly
from layerscope.summary import Summary

if TYPE_CHECKING:
    from layerscope.readings.step import Step

_FINER = 8  # for a group that is read in several parts, which are merged by re-binning
_ROUNDING = 1e-4  # of the norm
_OWN = (
    "At step {}, the ranks' gradients still differ when the optimizer gets them, as when it "
    "averages them itself. So the recorded gradients and their norms are rank 0's own, and not the "
    "ranks' average, whose norm may be far smaller."
)

Request = tuple[View, bool]


class Gradients(Reader):
    """Summarizes each reading of the `GradientTap`, and keeps those that count.

    Attributes:
        are_partial: Whether the step has ended while they were still being accumulated.
    """

    name = "gradients"

    def __init__(self, step: "Step") -> None:
        super().__init__(step)
        self._totals: dict[int, float] = {}
        self.are_partial = False
        self._requests: dict[Request, dict[str, Summary]] = {}

    def request(self, view: View, after_clipping: bool) -> dict[str, Summary]:
        return self._requests.setdefault((view, after_clipping), {})

    def total_of(self, summaries: Mapping[str, Summary]) -> float | None:
        """The norm of what `request` has returned, without the gradients that no optimizer got."""
        return self._totals.get(id(summaries))

    def read_gradients(self, readings: Sequence[GradientRead], batch: SummaryBatch) -> None:
        for index, reading in enumerate(readings):
            if views := dict.fromkeys(v for v, after in self._requests if after in reading.serves):
                parameters = reading.parameters
                pieces = self.step.pieces(parameters, {n: p.grad for n, p in parameters.items()})
                for view in views:
                    asked = self._finer_if_split(view, parameters)
                    reading.results[view] = batch.add(("gradients", index), asked, pieces)

    @quietly
    def conclude(self) -> Tree:
        """Returns what shows whether replicas have the same gradients: a norm, and a direction."""
        marks: Tree = {}
        step, read = self.step, self.step.gradient_readings
        for (view, after_clipping), found in self._requests.items():
            given = read.counted(after_clipping, step.account, partial(self._norm, view))
            counted = self._summaries(view, given)
            if counted:
                self._totals[id(found)] = norm = _total(counted.values())
                each = counted.values()
                along = sum(s.mean * s.numel for s in each) / math.sqrt(sum(s.numel for s in each))
                marks[view, after_clipping] = Sum(np.array([norm, along]) ** [[0], [1], [2]])
            if unused := read.unused[after_clipping]:
                both = {**self._summaries(view, unused), **counted}
                counted = {k: both[k] for k in view.groups(step.parameters()) if k in both}
            found.update(counted)
        has_waited = step.account.outcome is Outcome.NOT_UPDATED and read.are_kept
        self.are_partial = has_waited and not self._totals
        return marks

    @quietly
    def merge(self, whole: Tree) -> None:
        for ranks, sums, squares in (each.value for each in whole.values()):
            if (squares - sums**2 / ranks > _ROUNDING**2 * squares[0]).any():
                self.step.target.warn(_OWN.format(self.step.target.step), key="own gradients")

    def _norm(self, view: View, given: Given) -> float:
        return _total(self._summaries(view, given).values())

    def _summaries(self, view: View, given: Given) -> dict[str, Summary]:
        found = {reading: self._unscaled(reading, view) for reading in set(given.values())}
        groups = view.groups(self.step.parameters())
        if view.group_depth is None:
            pairs = ((name, found[given[name]].get(name)) for name in groups if name in given)
            return {name: summary for name, summary in pairs if summary is not None}
        summaries = {}
        for label, names in groups.items():
            readings = dict.fromkeys(given[name] for name in names if name in given)
            # In the step in which an optimizer is found, a reading may hold more than its share.
            if all(given.get(n) is r for r in readings for n in names if n in r.parameters):
                parts = [found[each][label] for each in readings if label in found[each]]
                if len(parts) == 1 and len(parts[0].counts) <= view.bins:
                    summaries[label] = parts[0]
                elif parts:
                    summaries[label] = stats.merge_summaries(parts, view.bins)
        return summaries

    def _unscaled(self, reading: GradientRead, view: View) -> dict[str, Summary]:
        summaries, scale = reading.results.get(view, dict)(), reading.divisor(self.step.account)
        if scale == 1.0:
            return summaries
        return {label: stats.rescaled(s, 1 / scale, view.scale) for label, s in summaries.items()}

    def _finer_if_split(self, view: View, names: Iterable[str]) -> View:
        if view.group_depth is None:
            return view
        parameters, read = self.step.parameters().items(), set(names)
        others = view.groups(n for n, p in parameters if p.requires_grad and n not in read)
        is_split = not others.keys().isdisjoint(view.groups(read))
        return replace(view, bins=view.bins * _FINER) if is_split else view


def _total(summaries: Iterable[Summary]) -> float:
    norms = list(map(true_norm, summaries))
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
