"""The probes that are on by default."""

from collections.abc import Mapping, Sequence
from typing import Any

from layerscope import options
from layerscope.probes.base import Probe, StepProbe

DEFAULT_CLASSES = {
    "gradients": "GradientHistograms",
    "weights": "WeightStats",
    "erf": "EffectiveReceptiveField",
    "memory": "MemoryUsage",
    "graph": "ModelGraph",
    "activations": "ActivationStats",
    "optimizer": "OptimizerStats",
    "diagnostics": "Diagnostics",
}


def bundle(
    classes: Mapping[str, Any], every_n_steps: int, exclude: str | Sequence[str]
) -> list[Any]:
    """The default probes, made from one front end's `classes`."""
    options.integer("every_n_steps", every_n_steps)
    left_out = options.strings("exclude", exclude, DEFAULT_CLASSES)
    made: list[Probe] = []
    for name, class_name in DEFAULT_CLASSES.items():
        if name not in left_out:
            kind = classes[class_name]
            sampling = {"every_n_steps": every_n_steps} if issubclass(kind, StepProbe) else {}
            made.append(kind(is_default=True, **sampling))
    return made
