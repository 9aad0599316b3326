"""What is measured. A probe knows no training framework and no sink."""

from collections.abc import Mapping, Sequence
from typing import Any

from layerscope.errors import DoesNotFit
from layerscope.hooks.selection import Selection
from layerscope.probes.activations import ActivationStats
from layerscope.probes.base import Probe, StepProbe
from layerscope.probes.bundle import bundle
from layerscope.probes.diagnostics import Diagnostics
from layerscope.probes.gradients import GradientHistograms
from layerscope.probes.graph import ModelGraph
from layerscope.probes.memory import MemoryUsage
from layerscope.probes.optimizer import OptimizerStats
from layerscope.probes.receptive_field import EffectiveReceptiveField
from layerscope.probes.run_info import RunInfo
from layerscope.probes.samples import Samples
from layerscope.probes.steps import StepRecorder
from layerscope.probes.transformers import AttentionStats, RouterStats
from layerscope.probes.weights import WeightStats
from layerscope.readings.step import Step
from layerscope.readings.step_values import StepValues
from layerscope.readings.target import Target
from layerscope.readings.updates import Update
from layerscope.readings.view import View
from layerscope.twin.example import Example
from layerscope.twin.twins import Twin, Twins

__all__ = [
    "ActivationStats",
    "AttentionStats",
    "Diagnostics",
    "DoesNotFit",
    "EffectiveReceptiveField",
    "Example",
    "GradientHistograms",
    "MemoryUsage",
    "ModelGraph",
    "OptimizerStats",
    "Probe",
    "RouterStats",
    "RunInfo",
    "Samples",
    "Selection",
    "Step",
    "StepProbe",
    "StepRecorder",
    "StepValues",
    "Target",
    "Twin",
    "Twins",
    "Update",
    "View",
    "WeightStats",
    "defaults",
]


def defaults(
    every_n_steps: int = 50,
    exclude: str | Sequence[str] = (),
    prefix: str = "",
    **options: Mapping[str, Any] | bool | None,
) -> list[Probe]:
    """The probes that are on by default. None of them runs the model.

    They are gradients, weights, memory, graph, activations, attention, routers, optimizer,
    diagnostics and steps. A probe that does not fit the model stands down quietly. One that would
    write the same tags as a probe of your own gives way to it.

    Args:
        exclude: The names of probes to leave out.
        prefix: Goes into every probe's tags, to tell two models apart.
        options: A probe's options under its name, as in `gradients={"bins": 32}`. True or options
            add erf (the receptive field), samples or run_info, and False leaves a probe out.
    """
    return bundle(globals(), every_n_steps, exclude, prefix, options)
