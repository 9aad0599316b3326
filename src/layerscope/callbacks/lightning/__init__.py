"""Callbacks for `lightning.pytorch` and `pytorch_lightning`. They write to the Trainer's loggers.

>>> Trainer(callbacks=[GradientHistograms(every_n_steps=50), WeightStats()])
>>> Trainer(callbacks=defaults())
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from layerscope import probes
from layerscope.callbacks.lightning.base import ProbeCallback
from layerscope.monitor import destinations
from layerscope.probes.bundle import bundle

__all__ = [
    "ActivationStats",
    "EffectiveReceptiveField",
    "GradientHistograms",
    "MemoryUsage",
    "ModelGraph",
    "OptimizerStats",
    "ProbeCallback",
    "Report",
    "Samples",
    "WeightStats",
    "defaults",
]


@dataclass(kw_only=True, eq=False)
class ActivationStats(probes.ActivationStats, ProbeCallback):
    __doc__ = probes.ActivationStats.__doc__


@dataclass(kw_only=True, eq=False)
class EffectiveReceptiveField(probes.EffectiveReceptiveField, ProbeCallback):
    __doc__ = probes.EffectiveReceptiveField.__doc__


@dataclass(kw_only=True, eq=False)
class GradientHistograms(probes.GradientHistograms, ProbeCallback):
    __doc__ = probes.GradientHistograms.__doc__


@dataclass(kw_only=True, eq=False)
class MemoryUsage(probes.MemoryUsage, ProbeCallback):
    __doc__ = probes.MemoryUsage.__doc__


@dataclass(kw_only=True, eq=False)
class ModelGraph(probes.ModelGraph, ProbeCallback):
    __doc__ = probes.ModelGraph.__doc__


@dataclass(kw_only=True, eq=False)
class OptimizerStats(probes.OptimizerStats, ProbeCallback):
    __doc__ = probes.OptimizerStats.__doc__


@dataclass(kw_only=True, eq=False)
class Samples(probes.Samples, ProbeCallback):
    __doc__ = probes.Samples.__doc__


@dataclass(kw_only=True, eq=False)
class WeightStats(probes.WeightStats, ProbeCallback):
    __doc__ = probes.WeightStats.__doc__


@dataclass(kw_only=True, eq=False)
class Report(destinations.Report, ProbeCallback):
    __doc__ = destinations.Report.__doc__


def defaults(every_n_steps: int = 50, exclude: str | Sequence[str] = ()) -> list[Any]:
    """Gradients, weights, erf, memory, graph, activations, optimizer and diagnostics.

    `exclude` takes any of those names. A probe that does not fit the model stands down quietly.
    """
    return bundle(globals(), every_n_steps, exclude)
