"""Rows that wait for a place in W&B's history: first in memory, then in temporary files."""

import marshal
import tempfile
import time
from collections import deque
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from layerscope.sinks.wandb.rows import MOST_ROW_BYTES, Row

MOST_MEMORY_BYTES = 16 * 2**20
MOST_BYTES = 2**30
_MOST_ROWS = 100_000  # each takes some memory, wherever its cells are


@dataclass(frozen=True, slots=True)
class _Entry:
    row: Row  # without its cells
    cells: bytes | Path
    size: int
    arrival: float


class Backlog:
    """A queue of rows, which is thinned out rather than grow without bound."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._in_memory = 0
        self._total = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._numbers = count()

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def step(self) -> int:
        """The step of the oldest row."""
        return self._entries[0].row.step

    @property
    def seconds_waited(self) -> float:
        """How long the oldest row has waited."""
        return time.monotonic() - self._entries[0].arrival

    @property
    def is_full(self) -> bool:
        return self._total > MOST_BYTES or len(self._entries) > _MOST_ROWS

    def push(self, row: Row) -> None:
        data = marshal.dumps(row.cells)
        cells: bytes | Path = data
        if self._in_memory + len(data) <= MOST_MEMORY_BYTES:
            self._in_memory += len(data)
        else:
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="layerscope-wandb-")
            cells = Path(self._folder.name, str(next(self._numbers)))
            cells.write_bytes(data)
        self._total += len(data)
        self._entries.append(_Entry(replace(row, cells={}), cells, len(data), time.monotonic()))

    def pop(self) -> list[Row]:
        """The oldest row, with those of the same step that fit into one W&B row with it."""
        rows = [self._take(self._entries.popleft())]
        places, size = {rows[0].axis: rows[0].x}, rows[0].size
        while self._entries:
            row = self._entries[0].row
            size += row.size
            agrees = row.step == rows[0].step and places.setdefault(row.axis, row.x) == row.x
            if not agrees or size > MOST_ROW_BYTES:
                break
            rows.append(self._take(self._entries.popleft()))
        return rows

    def thin(self) -> None:
        """Drop every second step, so that what is left still spans the run."""
        entries, self._entries = self._entries, deque()
        keep, step = False, None
        for entry in entries:
            if entry.row.step != step:
                keep, step = not keep, entry.row.step
            if keep:
                self._entries.append(entry)
            else:
                self._forget(entry)

    def _take(self, entry: _Entry) -> Row:
        try:
            data = entry.cells if isinstance(entry.cells, bytes) else entry.cells.read_bytes()
        finally:
            self._forget(entry)
        return replace(entry.row, cells=marshal.loads(data))

    def _forget(self, entry: _Entry) -> None:
        self._total -= entry.size
        if isinstance(entry.cells, bytes):
            self._in_memory -= entry.size
        else:
            entry.cells.unlink(missing_ok=True)
        if not self._total and self._folder is not None:
            self._folder.cleanup()
            self._folder = None
