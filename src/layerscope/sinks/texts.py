"""Texts that share a tag and a step, joined so that the later one does not hide the earlier."""

from collections.abc import Iterator

from layerscope.records import Finding, Frame, HParams, Table, Text
from layerscope.texts import storable

Passage = Text | Finding | Table


class Passages:
    """Remembers what each tag said at its latest step.

    A logging service keeps one value for a tag and a step, so that value has to say it all.
    """

    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, list[Passage]]] = {}

    def gather(self, frame: Frame) -> Iterator[tuple[str, list[Passage]]]:
        """Each text tag of the frame, with all that it has said at the frame's step."""
        fresh = [record for record in frame.records if isinstance(record, Passage)]
        for record in fresh:
            x, said = self._latest.get(record.tag, (None, []))
            if x != frame.x:
                said = []
            self._latest[record.tag] = frame.x, said if record in said else [*said, record]
        for tag in dict.fromkeys(record.tag for record in fresh):
            yield tag, self._latest[tag][1]


def as_table(record: HParams) -> Table:
    """Hyperparameters and their metrics, one a row."""
    rows = {**record.values, **record.metrics}.items()
    return Table(record.tag, ("name", "value"), tuple((name, str(value)) for name, value in rows))


def plain(record: Text | Finding) -> str:
    """The words of a text or a finding."""
    return storable(record.text if isinstance(record, Text) else str(record))
