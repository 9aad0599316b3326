"""A sink as the monitor holds it: written to by rank 0 only, and unable to stop training."""

import os
from collections.abc import Hashable
from typing import Any

from layerscope.errors import warn
from layerscope.monitor.guard import guarded
from layerscope.records import Frame, Position
from layerscope.sinks.base import RunAware, Sink


def destination(sink: Sink) -> Hashable:
    """Equal for two sinks that write to the same place."""
    return getattr(sink, "destination", None) or id(sink)


def is_disabled() -> bool:
    return os.environ.get("LAYERSCOPE_DISABLE", "").lower() not in ("", "0", "false", "no")


class Outlet:
    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.strict = False
        self._follows_run = isinstance(sink, RunAware)
        self._has_warned = False

    def write(self, frame: Frame) -> None:
        self.call("write", frame)

    def tell(self, event: str, position: Position) -> None:
        """Pass on `begin`, `advance` or `finish` to a sink that follows the run."""
        if self._follows_run:
            self.call(event, position)

    def offer(self, method: str, *args: Any) -> None:
        """Call a method that only some sinks have."""
        if hasattr(self.sink, method):
            self.call(method, *args)

    def call(self, method: str, *args: Any) -> None:
        with guarded(f"The {type(self.sink).__name__} sink", self.strict, self._warn):
            getattr(self.sink, method)(*args)

    def _warn(self, message: str) -> None:
        # The sink is still called afterwards: a full disk may be cleared.
        if not self._has_warned:
            self._has_warned = True
            warn(message)
