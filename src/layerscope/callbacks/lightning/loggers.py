"""Sinks for a Trainer's loggers."""

from collections.abc import Sequence
from typing import Any

from layerscope import sinks
from layerscope.monitor.destinations import FallbackTensorBoard, run_folders
from layerscope.probes.base import Probe
from layerscope.records import Frame, Scalar
from layerscope.sinks.base import Sink


class ScalarLogger:
    """Any Lightning logger, for the scalars that all of them can hold."""

    holds_histograms = False
    limits_tags = True

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self.destination = id(logger)

    def write(self, frame: Frame) -> None:
        scalars = {r.tag: r.value for r in frame.records if isinstance(r, Scalar)}
        if scalars:
            axis = {} if frame.axis is None else {frame.axis.name: frame.axis.value}
            self.logger.log_metrics({**scalars, **axis}, step=frame.step)

    def flush(self) -> None:
        self.logger.save()

    def close(self) -> None:
        """The Trainer finalizes its own loggers."""


def sinks_for(trainer: Any, probes: Sequence[Probe]) -> list[Sink]:
    """On rank 0, where a logger's `experiment` is the real one."""
    if trainer.fast_dev_run:
        return []
    loggers = [logger for logger in trainer.loggers if not _is_a(logger, "DummyLogger")]
    made = [_sink_for(logger) for logger in loggers]
    # `trainer.log_dir` is a collective, so the loggers are asked directly.
    folder = next((str(logger.log_dir) for logger in loggers if logger.log_dir), None)
    root = str(trainer.default_root_dir)
    if made and not any(getattr(sink, "holds_histograms", True) for sink in made):
        made.append(FallbackTensorBoard(folder, root=root))
    return made + run_folders(probes, made, has_named_sinks=False, beside=folder, root=root)


def _sink_for(logger: Any) -> Sink:
    if _is_a(logger, "TensorBoardLogger"):
        return sinks.TensorBoard(logger.experiment)
    if _is_a(logger, "WandbLogger"):
        return sinks.WandB(logger.experiment, step_key="trainer/global_step")
    if _is_a(logger, "MLFlowLogger"):
        from layerscope.sinks.mlflow.through_logger import MLflowThroughLogger

        return MLflowThroughLogger(logger)
    return ScalarLogger(logger)


def _is_a(logger: Any, class_name: str) -> bool:
    """By name, because Lightning's packages each have their own copy of a logger class."""
    return any(kind.__name__ == class_name for kind in type(logger).__mro__)
