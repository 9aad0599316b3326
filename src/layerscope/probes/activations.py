"""Histograms and spreads of what modules return, and of the gradients that come back."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import nn

from layerscope import options
from layerscope.context.step import Step
from layerscope.context.target import Target
from layerscope.errors import DoesNotFit
from layerscope.hooks.compiled import compiled_names
from layerscope.hooks.taps import leaves
from layerscope.probes.tensors import Reading, TensorProbe
from layerscope.records import Record


@dataclass(kw_only=True, eq=False)
class ActivationStats(TensorProbe):
    """Each leaf module's output, and its gradient, over a step's training passes."""

    stats: str | Sequence[str] = ("std",)
    gradients: bool = True

    kind = "activations"

    def __post_init__(self) -> None:
        super().__post_init__()
        options.flag("gradients", self.gradients)

    def claims(self, model: nn.Module) -> set[str]:
        return self.tags_for(leaves(model), "activations", "activation")

    def start(self, target: Target) -> Iterable[Record]:
        if compiled_names(target.model, target.root):
            raise DoesNotFit("The model is compiled.")
        self.fit_to(target, leaves(target.model))
        return ()

    def plan(self, step: Step) -> None:
        self._outputs = self.ask(step.activations)
        self._gradients = (
            self.ask(partial(step.activations, gradients=True))
            if self.gradients
            else Reading({}, {})
        )

    def measure(self, step: Step) -> Iterator[Record]:
        yield from self.records(self._outputs, "activations", "activation")
        yield from self.records(self._gradients, "activation_gradients", "activation_gradient")
