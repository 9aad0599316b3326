"""Reading how far apart the units of a layer are, where they have started out equal."""

import torch
from torch import nn

from layerscope.diagnostics.readers.raw_inputs import CONVOLUTIONS
from layerscope.diagnostics.readers.row_samples import has_rows
from layerscope.hooks.names import join, named_modules
from layerscope.readings.ranks import Largest, Tree
from layerscope.readings.reader import NamedReader
from layerscope.readings.step import Step
from layerscope.readings.summary_batch import SummaryBatch
from layerscope.stats import OnDevice

_FEWEST_UNITS = 4


class EqualUnits(NamedReader[float]):
    """`found` has, after the update, the largest difference between two units in the same weight.

    Attributes:
        suspects: The names of the weights to read, which the probe sets.
    """

    name = "equal units"

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self.suspects: set[str] = set()
        self._gaps: dict[str, OnDevice] = {}

    @torch.no_grad()
    def at_end(self, batch: SummaryBatch) -> None:
        if not self.suspects or self.step.target.sharded:
            return
        parameters = self.step.parameters()
        for module_name, module in named_modules(self.step.target.model).items():
            name = join(module_name, "weight")
            if name in self.suspects and isinstance(module, (nn.Linear, *CONVOLUTIONS)):
                weight = parameters[name]
                if weight.requires_grad and has_rows(weight) and len(weight) >= _FEWEST_UNITS:
                    least, greatest = torch.aminmax(weight, dim=0)
                    self._gaps[name] = OnDevice((greatest - least).max())

    def conclude(self) -> Tree:
        return {name: Largest(float(gap)) for name, gap in self._gaps.items()}

    def merge(self, whole: Tree) -> None:
        self.found.update({name: gap.value for name, gap in whole.items()})
