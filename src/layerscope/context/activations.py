"""Reading modules' outputs, and their gradients, in a step's training passes."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from torch import Tensor

from layerscope import stats
from layerscope.context.ledger import Entry, Ledger, by_entry, merged, settle
from layerscope.context.reader import Reader
from layerscope.context.view import View
from layerscope.hooks.structure import Path, dotted, tensors_in
from layerscope.hooks.taps import Tap, leaves
from layerscope.records import Scale
from layerscope.summary import Summary

if TYPE_CHECKING:
    from layerscope.context.step import Step


class Activations(Reader):
    name = "activations"

    def __init__(self, step: "Step") -> None:
        super().__init__(step)
        self._readings: dict[tuple[View, bool], dict[str, Summary]] = {}
        self._wanted: dict[tuple[str, bool], dict[Scale, set[int]]] = defaultdict(dict)
        self._modules = leaves(step.target.model)
        self._tap = Tap(step.target.model, lambda: _Listener(self._wanted), step.target.root)

    def request(self, view: View, gradients: bool) -> dict[str, Summary]:
        names = view.selection.pick(self._modules)
        for name in names:
            bins = self._wanted[name, gradients].setdefault(view.scale, set())
            bins.add(view.bins)
            if len(bins) > 1:
                bins.discard(0)
        self._tap.add({name: self._modules[name] for name in names}, gradients=gradients)
        return self._readings.setdefault((view, gradients), {})

    def conclude(self) -> Any:
        self._tap.remove()
        return settle([listener.ledger for listener in self._tap.take()])

    def merge(self, parts: list[Any]) -> None:
        found = by_entry(parts)
        for (view, gradients), reading in self._readings.items():
            for label, names in view.groups(self._modules).items():
                mine = []
                for name in names:
                    bins = view.bins or min(self._wanted[name, gradients][view.scale])
                    mine += found.get(Entry((name, gradients), view.scale, bins), [])
                if mine:
                    reading[label] = merged(mine, view.bins)
                    if gradients and self.step.loss_scale:
                        factor = 1 / self.step.loss_scale
                        reading[label] = stats.rescaled(reading[label], factor, view.scale)

    def release(self) -> None:
        self._tap.remove()


class _Listener:
    def __init__(self, wanted: Any) -> None:
        self.ledger = Ledger()
        self._wanted = wanted

    def output(self, name: str, inputs: tuple[Any, ...], output: Any) -> None:
        for _, tensor in list(tensors_in(output))[:1]:
            self._add((name, False), tensor)

    def gradient(self, name: str, path: Path, gradient: Tensor) -> None:
        if dotted(path) in ("", "0"):
            self._add((name, True), gradient)

    def _add(self, what: Any, tensor: Tensor) -> None:
        for scale, all_bins in self._wanted.get(what, {}).items():
            for bins in all_bins:
                self.ledger.add(Entry(what, scale, bins), tensor)
