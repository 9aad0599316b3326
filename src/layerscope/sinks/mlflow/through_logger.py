"""The MLflow sink for Lightning's `MLFlowLogger`."""

import re
from collections.abc import Mapping
from typing import Any

from layerscope.records import Frame
from layerscope.sinks.mlflow.keys import key_of
from layerscope.sinks.mlflow.run import RunWriter
from layerscope.sinks.mlflow.sink import MLflow
from layerscope.sinks.names import with_hash
from layerscope.sinks.outbox import Send

_DROPPED_BY_LOGGER = re.compile(r"[^A-Za-z0-9_./ -]")


class MLflowThroughLogger(MLflow):
    """Scalars go through the logger, and so have the prefix, names and steps of the user's own."""

    def __init__(self, logger: Any, every_n_steps: int) -> None:
        uri = logger.experiment.tracking_uri
        super().__init__(logger.run_id, tracking_uri=uri, every_n_steps=every_n_steps)
        self._logger = logger
        self._keys: dict[str, str] = {}
        self._taken: set[str] = set()

    def _scalar_store(self, run: RunWriter) -> Send:
        # A new function each time, so that the outbox joins no frames: a call takes one step.
        return lambda frames: self._log(run.scalars_of(frames[0]), frames[0])

    def _log(self, scalars: Mapping[str, float], frame: Frame) -> None:
        new = [tag for tag in scalars if tag not in self._keys]
        for tag in sorted(new, key=lambda tag: bool(_DROPPED_BY_LOGGER.search(tag))):
            self._name(tag)
        metrics = {self._keys[tag]: value for tag, value in scalars.items()}
        if frame.axis is not None:
            metrics[key_of(frame.axis.name)] = frame.axis.value
        self._logger.log_metrics(metrics, step=frame.step)

    def _name(self, tag: str) -> None:
        """The logger's name for the tag, unless MLflow refuses that or another tag has it."""
        key = _DROPPED_BY_LOGGER.sub("", tag)
        if key in self._taken or key != key_of(key):
            key = key_of(with_hash(tag, key.rstrip("/")))
        self._keys[tag] = key
        self._taken.add(key)
