"""The last steps' per-layer norms, as a table for whoever studies a non-finite value."""

from collections.abc import Mapping, Sequence

from layerscope.diagnostics.evidence import Evidence
from layerscope.records import Table


def norms_table(tag: str, recent: Sequence[Evidence]) -> Table:
    """One column a step, oldest first. A cell is empty where there was no such value."""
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
