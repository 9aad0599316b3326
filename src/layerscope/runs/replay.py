"""A stored run as frames again, in the order in which they were written."""

from collections import defaultdict
from collections.abc import Iterator

from layerscope.records import Axis, Frame, Histogram, Record, Scalar
from layerscope.runs.changes import STEP_AXIS
from layerscope.runs.packs import HISTOGRAM
from layerscope.runs.snapshot import Entry, Snapshot

_RECORDS_AT_ONCE = 50_000


def replay(snapshot: Snapshot) -> Iterator[Frame]:
    """The loss and the user's metrics come back as scalars, so that any sink stores them."""
    entries: dict[int, list[Entry]] = defaultdict(list)
    for entry in snapshot.entries:
        entries[entry.frame].append(entry)
    stride = max(1, _RECORDS_AT_ONCE // max(1, len(snapshot.series)))
    for start in range(0, len(snapshot.frames), stride):
        frames = snapshot.frames[start : start + stride]
        records: dict[int, list[Record]] = defaultdict(list)
        axes = {}
        ids = range(int(frames["id"][0]), int(frames["id"][-1]) + 1)
        for column in snapshot.columns(snapshot.series, ids):
            series = column.series
            found: list[Record]
            if series.kind == HISTOGRAM:
                found = [Histogram(series.tag, summary) for summary in column.summaries()]
            else:
                found = [Scalar(series.tag, value) for value in column.heads.tolist()]
            for frame, record in zip(column.frames["id"].tolist(), found, strict=True):
                records[frame].append(record)
                axes[frame] = series.axis
        for frame, step, epoch, x in frames[["id", "step", "epoch", "x"]].tolist():
            for entry in entries[frame]:
                records[frame] += filter(None, [snapshot.record(entry)])
                axes[frame] = entry.axis
            if held := records.pop(frame, None):
                axis = None if axes[frame] == STEP_AXIS else Axis(axes[frame], x)
                yield Frame(step, tuple(held), epoch, axis)
