"""Fewer and fuller frames, for a logger in which each call costs a row or a request."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from layerscope import options
from layerscope.records import Artifact, Frame, Position, Record, Scalar

EVERY_N_STEPS = 50


@dataclass(frozen=True, slots=True)
class Mean(Scalar):
    """A scalar's mean over some steps, with its extremes. All three are NaN if one step was."""

    low: float
    high: float
    steps: int = 1

    def joined(self, other: "Mean") -> "Mean":
        steps = self.steps + other.steps
        mean = (self.value * self.steps + other.value * other.steps) / steps
        low = other.low if other.low < self.low or other.low != other.low else self.low
        high = other.high if other.high > self.high or other.high != other.high else self.high
        return Mean(self.tag, mean, low, high, steps)


def scalars_of(records: Iterable[Record]) -> dict[str, float]:
    """By tag. The extremes of a mean are under `<tag>_min` and `<tag>_max`."""
    scalars = {}
    for record in records:
        if isinstance(record, Scalar):
            scalars[record.tag] = float(record.value)
        if isinstance(record, Mean) and record.steps > 1:
            scalars[f"{record.tag}_min"], scalars[f"{record.tag}_max"] = record.low, record.high
    return scalars


class PacedSink:
    """The base of a sink whose `_send` gets one frame for a step, and only for some steps.

    The scalars that come at every step are sent as their `Mean`, once in `every_n_steps` steps.
    During a run, the other records of a step wait until that step is over.
    """

    def __init__(self, every_n_steps: int) -> None:
        self._period = options.integer("every_n_steps", every_n_steps, 1)
        self._is_training = False
        self._routine_tags: set[str] = set()
        self._steps_seen = 0
        self._latest: Frame | None = None  # the last routine one
        self._means: dict[str, Mean] = {}
        self._held: Frame | None = None

    def write(self, frame: Frame) -> None:
        """Take a frame's records. They are sent when their step is over."""
        if not frame.records:
            return
        self._send_before(frame.step)
        # A step that stands out is not marked as routine, but it belongs in the mean and extremes.
        if frame.is_routine or all(record.tag in self._routine_tags for record in frame.records):
            self._average(frame)
        else:
            self._hold(frame)
            if not self._is_training or any(isinstance(each, Artifact) for each in frame.records):
                self._send_held()

    def flush(self) -> None:
        """Send all that waits, with the means of the steps so far."""
        self._hold_means()
        self._send_held()

    def close(self) -> None:
        """Flush. The logger's run stays open."""
        self._is_training = False
        self.flush()

    def begin(self, position: Position) -> None:
        """Training starts, and the periods are counted from here."""
        self._is_training = True
        self.flush()
        self._steps_seen, self._latest = 0, None

    def advance(self, position: Position) -> None:
        """Send the steps that are over."""
        self._send_before(position.step)

    def finish(self, position: Position) -> None:
        """Training has ended: flush."""
        self._is_training = False
        self.flush()

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not send what waits here a second time."""
        return vars(self) | {"_is_training": False, "_means": {}, "_held": None}

    def _send(self, frame: Frame) -> None:
        raise NotImplementedError

    def _average(self, frame: Frame) -> None:
        # Each model of a run brings a frame of its own for the same step.
        self._steps_seen += self._latest is None or self._latest.step != frame.step
        self._latest = frame
        for tag, value in scalars_of(frame.records).items():
            new = Mean(tag, value, value, value)
            self._means[tag] = self._means[tag].joined(new) if tag in self._means else new
            self._routine_tags.add(tag)

    def _send_before(self, step: int) -> None:
        if self._latest and self._latest.step < step and not self._steps_seen % self._period:
            self._hold_means()
        if self._held and self._held.step < step:
            self._send_held()

    def _hold_means(self) -> None:
        means, self._means = tuple(self._means.values()), {}
        if means and self._latest:
            self._hold(replace(self._latest, records=means))

    def _hold(self, frame: Frame) -> None:
        if (held := self._held) and (held.step, held.axis) == (frame.step, frame.axis):
            tags = {record.tag for record in frame.records}
            if not any(record.tag in tags for record in held.records):
                frame, self._held = replace(held, records=held.records + frame.records), None
        self._send_held()
        self._held = frame

    def _send_held(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self._send(held)
