"""Sinks for the places that a Trainer's `report_to` names."""

import math
import os
import sys
from collections.abc import Sequence
from typing import Any

from layerscope import sinks
from layerscope.compat.frameworks import trial_folder
from layerscope.monitor.destinations import FallbackRunFolder, Report, run_folder
from layerscope.probes import Probe
from layerscope.records import Frame, Position
from layerscope.sinks.base import Sink
from layerscope.sinks.pace import EVERY_N_STEPS, PacedSink, scalars_of


class ScalarIntegration(PacedSink):
    """Any other of Hugging Face's reporting callbacks, for the scalars that all of them take.

    DVCLive and others count the calls of `on_log` as their step, so we make none. Our scalars are
    added to the Trainer's own calls, for this callback alone: each tag's latest value, or its mean.
    """

    limits_tags = True

    def __init__(self, callback: Any) -> None:
        super().__init__(sys.maxsize)
        self._callback = callback
        self._scalars: dict[str, float] = {}

    def begin(self, position: Position) -> None:
        self._is_training = True
        if "on_log" not in vars(self._callback):
            self._callback.on_log = self._on_log

    def flush(self) -> None:
        """Values can go only with the Trainer's next log. After training there is none."""
        if not self._is_training and vars(self._callback).get("on_log") == self._on_log:
            del self._callback.on_log

    def _send(self, frame: Frame) -> None:
        if frame.axis is None:
            self._scalars |= scalars_of(frame.records)

    def _on_log(self, args: Any, state: Any, control: Any, logs: Any, **parts: Any) -> Any:
        super().flush()
        logs, self._scalars = self._scalars | logs, {}
        callback = self._callback
        return type(callback).on_log(callback, args, state, control, logs=logs, **parts)


def sinks_for(trainer: Any, args: Any, state: Any, probes: Sequence[Probe]) -> list[Sink]:
    """The Trainer's reporting callbacks come first, so they have started their runs by now."""
    if not state.is_world_process_zero:
        return []
    callbacks = [] if trainer is None else trainer.callback_handler.callbacks
    pace = _steps_between_logs(args, state)
    made = [sink for each in callbacks if (sink := _sink_for(each, pace)) is not None]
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


def _steps_between_logs(args: Any, state: Any) -> int:
    if args.logging_strategy == "epoch":
        return math.ceil(state.max_steps / max(state.num_train_epochs, 1)) or 1
    return int(state.logging_steps) or EVERY_N_STEPS


def _sink_for(callback: Any, pace: int) -> Sink | None:
    kinds = [kind.__name__ for kind in type(callback).__mro__ if _is_integration(kind)]
    if "TensorBoardCallback" in kinds:
        return None if callback.tb_writer is None else sinks.TensorBoard(callback.tb_writer)
    if "WandbCallback" in kinds:
        return sinks.WandB(step_key="train/global_step", every_n_steps=pace)
    if "MLflowCallback" in kinds:
        return sinks.MLflow(every_n_steps=pace)
    return ScalarIntegration(callback) if kinds else None


def _is_integration(kind: type) -> bool:
    return kind.__module__.startswith("transformers.integrations")
