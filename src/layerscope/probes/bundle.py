"""The probes that are on by default."""

from collections.abc import Mapping, Sequence
from typing import Any

from layerscope import options
from layerscope.probes.base import Probe, StepProbe

CLASSES = {
    "gradients": "GradientHistograms",
    "weights": "WeightStats",
    "memory": "MemoryUsage",
    "graph": "ModelGraph",
    "activations": "ActivationStats",
    "attention": "AttentionStats",
    "routers": "RouterStats",
    "optimizer": "OptimizerStats",
    "diagnostics": "Diagnostics",
    "steps": "StepRecorder",
    "erf": "EffectiveReceptiveField",
    "samples": "Samples",
    "run_info": "RunInfo",
}
_ON_REQUEST = ("erf", "samples", "run_info")

Setting = Mapping[str, Any] | bool | None


def bundle(
    classes: Mapping[str, Any],
    every_n_steps: int,
    exclude: str | Sequence[str],
    prefix: str,
    settings: Mapping[str, Setting],
) -> list[Any]:
    """The default probes and those that `settings` add, made from one front end's `classes`."""
    options.integer("every_n_steps", every_n_steps)
    left_out = options.strings("exclude", exclude, CLASSES)
    for name, given in settings.items():
        if name not in CLASSES:
            known = ", ".join(CLASSES)
            raise TypeError(f"defaults() has no probe called {name!r}. Its probes are {known}.")
        if not isinstance(given, Mapping | bool | None):
            raise TypeError(
                f"{name} must be a mapping of that probe's options, True or False, got {given!r}"
            )
        if given and name in left_out:
            raise ValueError(f"{name} has options, but is also in exclude")
    made: list[Probe] = []
    for name, class_name in CLASSES.items():
        given = settings.get(name)
        if name in left_out or given is False or (given is None and name in _ON_REQUEST):
            continue
        kind = classes[class_name]
        common: dict[str, Any] = {"is_default": True, "prefix": prefix}
        if issubclass(kind, StepProbe):
            common["every_n_steps"] = every_n_steps
        made.append(kind(**{**common, **(given if isinstance(given, Mapping) else {})}))
    return made
