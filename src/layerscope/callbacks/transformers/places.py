"""Sinks for the places that a Trainer's `report_to` names."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from layerscope import sinks
from layerscope.compat.frameworks import trial_folder
from layerscope.monitor.destinations import FallbackRunFolder, Report, run_folder
from layerscope.probes import Probe
from layerscope.records import Frame, Scalar
from layerscope.sinks.base import Sink


class ScalarIntegration:
    """Any other of Hugging Face's reporting callbacks, for the scalars that all of them take."""

    limits_tags = True

    def __init__(self, callback: Any, trainer: Any) -> None:
        self._callback, self._trainer = callback, trainer

    def write(self, frame: Frame) -> None:
        scalars = {r.tag: r.value for r in frame.records if isinstance(r, Scalar)}
        if scalars and frame.axis is None:
            trainer = self._trainer
            state = replace(trainer.state, global_step=frame.step)
            self._callback.on_log(
                trainer.args, state, trainer.control, logs=scalars, model=trainer.model
            )

    def flush(self) -> None:
        """The callback sends its values by itself."""

    def close(self) -> None:
        """The Trainer ends its own callbacks."""


def sinks_for(trainer: Any, args: Any, state: Any, probes: Sequence[Probe]) -> list[Sink]:
    """The Trainer's reporting callbacks come first, so they have started their runs by now."""
    if not state.is_world_process_zero:
        return []
    callbacks = [] if trainer is None else trainer.callback_handler.callbacks
    made = [sink for each in callbacks if (sink := _sink_for(each, trainer)) is not None]
    reports = [probe for probe in probes if isinstance(probe, Report)]
    if not reports or any(report.enabled and report.path is None for report in reports):
        made.append(run_folder(FallbackRunFolder, _folder_for(trainer, args), None, "."))
    return made


def _folder_for(trainer: Any, args: Any) -> str:
    """`push_to_hub` uploads all of `output_dir` except for the names that start with "_".

    A trial of a hyperparameter search gets a folder in there, named like that of its checkpoints.
    """
    trial = "." if trainer is None else os.path.relpath(trial_folder(trainer), args.output_dir)
    return os.path.join(args.output_dir, "_layerscope", trial)


def _sink_for(callback: Any, trainer: Any) -> Sink | None:
    kinds = [kind.__name__ for kind in type(callback).__mro__ if _is_integration(kind)]
    if "TensorBoardCallback" in kinds:
        return None if callback.tb_writer is None else sinks.TensorBoard(callback.tb_writer)
    if "WandbCallback" in kinds:
        return sinks.WandB(step_key="train/global_step")
    if "MLflowCallback" in kinds:
        return sinks.MLflow()
    return ScalarIntegration(callback, trainer) if kinds else None


def _is_integration(kind: type) -> bool:
    return kind.__module__.startswith("transformers.integrations")
