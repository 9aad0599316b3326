"""`Notes`: what is said about one model's run, each thing once, and the guard around its work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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

    @contextmanager
    def guard(
        self, what: str, strict: bool, probes: Sequence[str] = (), key: str = ""
    ) -> Iterator[None]:
        """Do work for these probes. An error gives one warning, on the rank where it happens."""

        def report(message: str) -> None:
            if self.add(message, f"{what} {key} failed", "failed"):
                errors.warn(self._place + message)

        outer, self.probes_at_work = self.probes_at_work, probes
        try:
            yield
        except Exception:  # not around the work, which every step enters a dozen times
            with errors.guarded(what, strict, report):
                raise
        finally:
            self.probes_at_work = outer

    def take(self) -> list[Record]:
        """The notes since the last call, as one record, since a sink shows one text a step."""
        notes, self._notes = self._notes, []
        messages = dict.fromkeys(note.message for note in notes)
        return [Text(NOTES_TAG, "\n\n".join(messages), tuple(notes))] if notes else []
