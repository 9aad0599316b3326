"""The frames that wait for a row in W&B's history."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace

from layerscope.records import NOTES_TAG, Finding, Frame, Record
from layerscope.sinks import outbox
from layerscope.sinks.pace import Mean

Lose = Callable[[int, int, Exception], None]

# W&B's uploader drops a row of more than 10 MB. As JSON, a histogram takes twice its memory.
_MOST_ROW_BYTES = 4_000_000
_NEVER_DROPPED = (Finding.tag, NOTES_TAG)


class Waiting:
    """A queue of frames that each fit into a row. It is thinned rather than grow without bound."""

    def __init__(self) -> None:
        self._frames: deque[Frame] = deque()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._frames)

    @property
    def step(self) -> int:
        """The step of the oldest frame."""
        return int(self._frames[0].step)

    def push(self, frame: Frame) -> None:
        if (size := outbox.bytes_of(frame)) > _MOST_ROW_BYTES and len(frame.records) > 1:
            half = len(frame.records) // 2
            self.push(replace(frame, records=frame.records[:half]))
            self.push(replace(frame, records=frame.records[half:]))
        elif frame.records:
            self._frames.append(frame)
            self._bytes += size

    def pop(self) -> Frame:
        self._bytes -= outbox.bytes_of(self._frames[0])
        return self._frames.popleft()

    def keep_in_bounds(self, lose: Lose) -> None:
        if self._bytes > outbox.MOST_BYTES:
            full = BufferError("Too many were waiting for your log calls, so they were thinned out")
            for step, records in self.thin(2).items():
                lose(step, records, full)

    def thin(self, one_in: int) -> Counter[int]:
        """Keep each tag's latest value, and one in so many before it. Counts each step's losses.

        A mean is not lost, but joins the next one that stays.
        """
        newest_first = [(frame, list[Record]()) for frame in reversed(self._frames)]
        seen, dropped = Counter[str](), Counter[int]()
        places: dict[str, tuple[list[Record], int]] = {}
        for frame, kept in newest_first:
            for record in frame.records:
                if seen[record.tag] % one_in == 0 or record.tag in _NEVER_DROPPED:
                    places[record.tag] = kept, len(kept)
                    kept.append(record)
                else:
                    later, index = places[record.tag]
                    if isinstance(record, Mean) and isinstance(mean := later[index], Mean):
                        later[index] = record.joined(mean)
                    else:
                        dropped[frame.step] += 1
            seen.update({record.tag for record in frame.records})
        self._frames, self._bytes = deque(), 0
        for frame, kept in reversed(newest_first):
            self.push(replace(frame, records=tuple(kept)))
        return dropped
