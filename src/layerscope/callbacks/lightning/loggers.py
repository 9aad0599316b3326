"""Sinks for a Trainer's loggers."""

from collections.abc import Sequence
from typing import Any

from layerscope import sinks
from layerscope.monitor.destinations import FallbackTensorBoard, run_folders
from layerscope.probes.base import Probe
from layerscope.records import Frame
from layerscope.sinks.base import Sink
from layerscope.sinks.pace import EVERY_N_STEPS, PacedSink, scalars_of


class ScalarLogger(PacedSink):
    """Any Lightning logger, for the scalars that all of them can hold.

    It is called on the training thread, like the Trainer's own logging: few loggers are safe to
    call from two threads.
    """

    holds_histograms = False
    limits_tags = True

    def __init__(self, logger: Any, every_n_steps: int) -> None:
        super().__init__(every_n_steps)
        self.logger = logger
        self.destination = id(logger)

    def flush(self) -> None:
        super().flush()
        self.logger.save()

    def _send(self, frame: Frame) -> None:
        if scalars := scalars_of(frame.records):
            axis = {} if frame.axis is None else {frame.axis.name: frame.axis.value}
            self.logger.log_metrics({**scalars, **axis}, step=frame.step)


class LoggerWandB(sinks.WandB):
    """A module that never calls `self.log` may call `wandb.log(step=epoch)`, and need each row."""

    _awaits_key = True


def sinks_for(trainer: Any, probes: Sequence[Probe]) -> list[Sink]:
    """On rank 0, where a logger's `experiment` is the real one."""
    if trainer.fast_dev_run:
        return []
    loggers = [logger for logger in trainer.loggers if not _is_a(logger, "DummyLogger")]
    pace = trainer.log_every_n_steps or EVERY_N_STEPS
    made = [_sink_for(logger, pace) for logger in loggers]
    # `trainer.log_dir` is a collective, so the loggers are asked directly.
    folder = next((str(logger.log_dir) for logger in loggers if logger.log_dir), None)
    root = str(trainer.default_root_dir)
    if made and not any(getattr(sink, "holds_histograms", True) for sink in made):
        made.append(FallbackTensorBoard(folder, root=root))
    return made + run_folders(probes, made, has_named_sinks=False, beside=folder, root=root)


def _sink_for(logger: Any, pace: int) -> Sink:
    if _is_a(logger, "TensorBoardLogger"):
        return sinks.TensorBoard(logger.experiment)
    if _is_a(logger, "WandbLogger"):
        return LoggerWandB(logger.experiment, step_key="trainer/global_step", every_n_steps=pace)
    if _is_a(logger, "MLFlowLogger"):
        from layerscope.sinks.mlflow.through_logger import MLflowThroughLogger

        return MLflowThroughLogger(logger, pace)
    return ScalarLogger(logger, pace)


def _is_a(logger: Any, class_name: str) -> bool:
    """By name, because Lightning's packages each have their own copy of a logger class."""
    return any(kind.__name__ == class_name for kind in type(logger).__mro__)
