"""The protocol between the monitor and the places where records go."""

from typing import Protocol, runtime_checkable

from layerscope.records import Frame, Position


@runtime_checkable
class Sink(Protocol):
    """Anything with these three methods can receive a monitor's records.

    Only rank 0 calls them, so a constructor should create no file. A method may raise: the monitor
    warns once and goes on.

    >>> class Printer:
    ...     def write(self, frame):
    ...         print(frame.step, [record.tag for record in frame.records])
    ...     def flush(self): ...
    ...     def close(self): ...
    """

    def write(self, frame: Frame) -> None:
        """Store a frame's records, passing over the kinds that this sink cannot hold."""

    def flush(self) -> None:
        """Hand on everything that was written so far."""

    def close(self) -> None:
        """Flush, and release what this sink opened itself. It may be called more than once."""


@runtime_checkable
class RunAware(Protocol):
    """Further methods for a sink that follows a run's course."""

    def begin(self, position: Position) -> None:
        """Training starts, or resumes, at `position`."""

    def advance(self, position: Position) -> None:
        """Training has come to `position`: called at each epoch's end and about once a second."""

    def finish(self, position: Position) -> None:
        """Training has ended at `position`, normally or by an exception."""


@runtime_checkable
class Resumable(Protocol):
    """A sink that remembers how far its run came, so that `watch` can go on from there."""

    def stored_position(self) -> Position:
        """The last position that was stored. It must create nothing, since every rank asks."""
