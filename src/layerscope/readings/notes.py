"""`Notes`: what is said about one model's run, each thing once, and the guard around its work."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from layerscope import errors
from layerscope.records import NOTES_TAG, Note, Record, Status, Text


class Notes:
    """Keeps the notes until they are written.

    Attributes:
        probes_at_work: The names of the probes that a note would concern now; none stands for all.
    """

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        self.probes_at_work: Sequence[str] = ()
        self._place = f"on rank {rank}: " if world_size > 1 else ""
        self._said: set[str] = set()
        self._notes: list[Note] = []

    def add(self, message: str, key: str | None, status: Status) -> bool:
        """Returns whether it was new."""
        key = key or message
        if key in self._said:
            return False
        self._said.add(key)
        self._notes += [Note(probe, status, message) for probe in self.probes_at_work or [""]]
        return True

    def guard(self, what: str, strict: bool, probes: Sequence[str] = (), key: str = "") -> "_Work":
        """Do work for these probes. An error gives one warning, on the rank where it happens."""
        return _Work(self, what, strict, probes, key)

    def add_failure(self, key: str, message: str) -> None:
        if self.add(message, key, "failed"):
            errors.warn(self._place + message)

    def take(self) -> list[Record]:
        """The notes since the last call, as one record, since a sink shows one text a step."""
        notes, self._notes = self._notes, []
        messages = dict.fromkeys(note.message for note in notes)
        return [Text(NOTES_TAG, "\n\n".join(messages), tuple(notes))] if notes else []


@dataclass(slots=True)
class _Work:
    """Every step enters a dozen of these, so it is no generator."""

    notes: Notes
    what: str
    strict: bool
    probes: Sequence[str]
    key: str

    def __enter__(self) -> None:
        self.probes, self.notes.probes_at_work = self.notes.probes_at_work, self.probes

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        try:
            if isinstance(error, Exception):
                report = partial(self.notes.add_failure, f"{self.what} {self.key} failed")
                with errors.guarded(self.what, self.strict, report):
                    raise error
                return True
            return False
        finally:
            self.notes.probes_at_work = self.probes
