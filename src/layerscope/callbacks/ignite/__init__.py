"""Handlers for Ignite.

>>> attach(trainer, model, optimizer, logger=tb_logger)  # the defaults
>>> Samples().attach(trainer, model, optimizer, logger=tb_logger)  # one more probe
"""

from collections.abc import Mapping, Sequence
from typing import Any

from layerscope import probes
from layerscope.callbacks.ignite.attaching import Attachable, Handle, attach
from layerscope.monitor import destinations
from layerscope.probes.bundle import bundle

__all__ = [
    "ActivationStats",
    "Attachable",
    "AttentionStats",
    "Diagnostics",
    "EffectiveReceptiveField",
    "GradientHistograms",
    "Handle",
    "MemoryUsage",
    "ModelGraph",
    "OptimizerStats",
    "Report",
    "RouterStats",
    "RunInfo",
    "Samples",
    "StepRecorder",
    "WeightStats",
    "attach",
    "defaults",
]


class ActivationStats(probes.ActivationStats, Attachable):
    __doc__ = probes.ActivationStats.__doc__


class AttentionStats(probes.AttentionStats, Attachable):
    __doc__ = probes.AttentionStats.__doc__


class Diagnostics(probes.Diagnostics, Attachable):
    __doc__ = probes.Diagnostics.__doc__


class EffectiveReceptiveField(probes.EffectiveReceptiveField, Attachable):
    __doc__ = probes.EffectiveReceptiveField.__doc__


class GradientHistograms(probes.GradientHistograms, Attachable):
    __doc__ = probes.GradientHistograms.__doc__


class MemoryUsage(probes.MemoryUsage, Attachable):
    __doc__ = probes.MemoryUsage.__doc__


class ModelGraph(probes.ModelGraph, Attachable):
    __doc__ = probes.ModelGraph.__doc__


class OptimizerStats(probes.OptimizerStats, Attachable):
    __doc__ = probes.OptimizerStats.__doc__


class RouterStats(probes.RouterStats, Attachable):
    __doc__ = probes.RouterStats.__doc__


class RunInfo(probes.RunInfo, Attachable):
    __doc__ = probes.RunInfo.__doc__


class Samples(probes.Samples, Attachable):
    __doc__ = probes.Samples.__doc__


class StepRecorder(probes.StepRecorder, Attachable):
    __doc__ = probes.StepRecorder.__doc__


class WeightStats(probes.WeightStats, Attachable):
    __doc__ = probes.WeightStats.__doc__


class Report(destinations.Report, Attachable):
    __doc__ = destinations.Report.__doc__


def defaults(
    every_n_steps: int = 50,
    exclude: str | Sequence[str] = (),
    prefix: str = "",
    **options: Mapping[str, Any] | bool | None,
) -> list[Attachable]:
    return bundle(globals(), every_n_steps, exclude, prefix, options)


defaults.__doc__ = probes.defaults.__doc__
