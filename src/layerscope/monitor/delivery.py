"""Getting records, and the run's position, to the outlets that this rank writes to."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from layerscope.monitor.outlet import Outlet
from layerscope.monitor.slots import Slot
from layerscope.records import Frame, Position, Record
from layerscope.sinks.base import Resumable

_ADVANCE_SECONDS = 1.0


class Run(Protocol):
    @property
    def position(self) -> Position: ...

    def outlets(self) -> list[Outlet]: ...


class Delivery:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._advanced = 0.0
        self._has_written = False

    def write(self, frame: Frame) -> None:
        """Hand a frame to every outlet."""
        self._has_written = True
        for outlet in self._run.outlets():
            outlet.write(frame)

    def route(self, slots: Iterable[Slot], common: Sequence[Outlet], shared: Frame) -> None:
        """Empty each slot into its own outlets and the common ones, which all get `shared` too."""
        self._has_written = True
        routed: dict[Outlet, list[Record]] = {outlet: [] for outlet in common}
        for slot in slots:
            records, slot.records = slot.records, []
            for outlet in dict.fromkeys([*common, *slot.outlets]):
                routed.setdefault(outlet, []).extend(records)
        in_use = self._run.outlets()
        for outlet, records in routed.items():
            if outlet in in_use and (records or shared.records or shared.loss is not None):
                outlet.write(replace(shared, records=(*records, *shared.records)))

    def keep_up(self) -> None:
        """A resume supersedes records past the stored position, so that must keep up with them."""
        if (now := time.monotonic()) - self._advanced > _ADVANCE_SECONDS or self._has_written:
            self._advanced, self._has_written = now, False
            self.tell("advance")

    def tell(self, event: str, *, but: Sequence[Outlet] = ()) -> None:
        for outlet in self._run.outlets():
            if outlet not in but:
                outlet.tell(event, self._run.position)

    def call(self, method: str) -> None:
        for outlet in self._run.outlets():
            outlet.call(method)

    def stored_positions(self) -> Iterator[Position]:
        sinks = (outlet.sink for outlet in self._run.outlets())
        return (sink.stored_position() for sink in sinks if isinstance(sink, Resumable))
