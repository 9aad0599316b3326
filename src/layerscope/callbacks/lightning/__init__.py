"""Callbacks for `lightning.pytorch` and `pytorch_lightning`. They write to the Trainer's loggers.

>>> Trainer(callbacks=[GradientHistograms(every_n_steps=50), WeightStats()])
>>> Trainer(callbacks=defaults())
"""

from collections.abc import Mapping, Sequence
from typing import Any

from layerscope import probes
from layerscope.callbacks.lightning.base import ProbeCallback
from layerscope.monitor import destinations
from layerscope.probes.bundle import bundle

__all__ = [
    "ActivationStats",
    "AttentionStats",
    "Diagnostics",
    "EffectiveReceptiveField",
    "GradientHistograms",
    "MemoryUsage",
    "ModelGraph",
    "OptimizerStats",
    "ProbeCallback",
    "Report",
    "RouterStats",
    "RunInfo",
    "Samples",
    "StepRecorder",
    "WeightStats",
    "defaults",
]


class ActivationStats(probes.ActivationStats, ProbeCallback):
    __doc__ = probes.ActivationStats.__doc__


class AttentionStats(probes.AttentionStats, ProbeCallback):
    __doc__ = probes.AttentionStats.__doc__


class Diagnostics(probes.Diagnostics, ProbeCallback):
    __doc__ = probes.Diagnostics.__doc__


class EffectiveReceptiveField(probes.EffectiveReceptiveField, ProbeCallback):
    __doc__ = probes.EffectiveReceptiveField.__doc__


class GradientHistograms(probes.GradientHistograms, ProbeCallback):
    __doc__ = probes.GradientHistograms.__doc__


class MemoryUsage(probes.MemoryUsage, ProbeCallback):
    __doc__ = probes.MemoryUsage.__doc__


class ModelGraph(probes.ModelGraph, ProbeCallback):
    __doc__ = probes.ModelGraph.__doc__


class OptimizerStats(probes.OptimizerStats, ProbeCallback):
    __doc__ = probes.OptimizerStats.__doc__


class RouterStats(probes.RouterStats, ProbeCallback):
    __doc__ = probes.RouterStats.__doc__


class RunInfo(probes.RunInfo, ProbeCallback):
    __doc__ = probes.RunInfo.__doc__


class Samples(probes.Samples, ProbeCallback):
    __doc__ = probes.Samples.__doc__


class StepRecorder(probes.StepRecorder, ProbeCallback):
    __doc__ = probes.StepRecorder.__doc__


class WeightStats(probes.WeightStats, ProbeCallback):
    __doc__ = probes.WeightStats.__doc__


class Report(destinations.Report, ProbeCallback):
    __doc__ = destinations.Report.__doc__


def defaults(
    every_n_steps: int = 50,
    exclude: str | Sequence[str] = (),
    prefix: str = "",
    **options: Mapping[str, Any] | bool | None,
) -> list[Any]:
    return bundle(globals(), every_n_steps, exclude, prefix, options)


defaults.__doc__ = probes.defaults.__doc__
