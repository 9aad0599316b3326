"""The steps around a fault as tables. A cell is empty where there was no such value."""

from collections.abc import Mapping, Sequence

import numpy as np

from layerscope.diagnostics.evidence import Evidence
from layerscope.diagnostics.leaders import gradient_growth
from layerscope.readings.step_values import StepValues, total
from layerscope.records import Table

_TENSORS = 6


def steps_table(tag: str, steps: Sequence[StepValues], fault: int) -> Table:
    """A row for each step, with the gradient norms of the tensors that grew most.

    It is for the services that cannot hold a curve of each tensor.
    """
    order = np.argsort(-gradient_growth(steps, fault), kind="stable")[:_TENSORS]
    leaders = [steps[-1].names[index] for index in order if index < len(steps[-1].names)]
    rows = []
    for values in steps:
        norms = values.by_name(values.gradient_norms)
        numbers = [values.loss, values.rate, total(values.gradient_norms), *map(norms.get, leaders)]
        mark = " (fault)" * (values.steps_done == fault)
        cells = ("" if each is None else f"{each:.4g}" for each in numbers)
        batch = "" if values.batch is None else str(values.batch)
        rows.append((f"{values.step}{mark}", batch, *cells))
    return Table(tag, ("step", "batch", "loss", "lr", "gradient norm", *leaders), tuple(rows))


def norms_table(tag: str, recent: Sequence[Evidence]) -> Table:
    """The last steps' norms, oldest first, for whoever studies a non-finite value."""
    losses = [{} if step.loss is None else {"": step.loss} for step in recent]
    parts: dict[str, Sequence[Mapping[str, float]]] = {
        "loss": losses,
        "largest output": [step.peaks for step in recent],
        "gradient norm": [step.gradient_norms for step in recent],
        "weight norm": [step.weight_norms for step in recent],
    }
    rows = (
        (what, name, *(f"{step[name]:.4g}" if name in step else "" for step in steps))
        for what, steps in parts.items()
        for name in dict.fromkeys(name for step in steps for name in step)
    )
    return Table(tag, ("what", "of", *(f"step {step.step}" for step in recent)), tuple(rows))
