"""`Outbox`: a bounded queue and a thread, so that training never waits for a network."""

import atexit
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

from layerscope.errors import RecordsLost, warn
from layerscope.records import Artifact, Frame, Histogram, Scalar
from layerscope.runs.losses import Losses
from layerscope.sinks.names import copy_into

Send = Callable[[list[Frame]], None]

MOST_BYTES = 64 * 2**20
PATIENCE_SECONDS = 30.0  # for all that is left at the end, and a second more for each MB of files
FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 60.0
_IDLE_SECONDS = 10.0  # then the thread ends, unless a run is open
_TRIES = 5  # then the frames behind get their turn
_MOST_JOINED = 1000  # scalars

FIRST_AT_EXIT: list[Callable[[], None]] = []
"""They end the runs that are still open, whose last records must come before a service's exit."""

_outboxes: "WeakSet[Outbox]" = WeakSet()


def bytes_of(frame: Frame) -> int:
    """About the memory that a frame takes. A file counts so that only a few can wait."""
    size = 200
    for record in frame.records:
        if isinstance(record, Scalar):
            size += 200
        elif isinstance(record, Histogram):
            size += 400 + record.summary.counts.nbytes + record.summary.edges.nbytes
        elif isinstance(record, Artifact):
            size += MOST_BYTES // 64
        else:
            values = (getattr(record, name) for name in record.__dataclass_fields__)
            size += sum(getattr(value, "nbytes", None) or len(str(value)) for value in values)
    return size


@dataclass(frozen=True, slots=True)
class _Parcel:
    send: Send
    frame: Frame
    size: int
    copies: "tempfile.TemporaryDirectory[str] | None"  # of its artifacts; deleted with the parcel
    file_bytes: int


class Outbox:
    """Calls `send` with the frames that were put in, in order, on another thread.

    Args:
        place: Where they go, for messages.
        may_pass: Whether an error is worth another try. The pauses between tries double.
    """

    def __init__(self, place: str, may_pass: Callable[[Exception], bool]) -> None:
        self._place, self._may_pass = place, may_pass
        self._changed = threading.Condition()
        self._parcels: deque[_Parcel] = deque()  # with those that are being sent
        self._bytes = 0
        self._thread: threading.Thread | None = None
        self._stays = False
        self._is_stalled = False
        self._is_awaited = threading.Event()  # it ends a pause
        self._failure: Exception | None = None
        self._losses = Losses()
        _outboxes.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Outbox, (self._place, self._may_pass)

    def stay_ready(self) -> None:
        """Keep the thread until `settle`: Python may refuse to start one while it exits."""
        with self._changed:
            self._stays = True
            self._start()

    def put(self, send: Send, frame: Frame) -> None:
        """Queue a frame, or count it as lost if the queue is full. Artifacts are copied now."""
        if self._bytes > MOST_BYTES:
            full = BufferError(f"More than {MOST_BYTES // 2**20} MiB were waiting to be sent")
            self.lose(frame.step, len(frame.records), full)
            return
        copies, file_bytes, records = None, 0, list(frame.records)
        for index, record in enumerate(records):
            if isinstance(record, Artifact):
                copies = copies or tempfile.TemporaryDirectory(prefix="layerscope-")
                folder = Path(copies.name, str(index))
                records[index] = replace(record, path=copy_into(folder, record.path))
                file_bytes += sum(file.stat().st_size for file in folder.rglob("*"))
        frame = replace(frame, records=tuple(records))
        with self._changed:
            self._start()
            self._parcels.append(_Parcel(send, frame, bytes_of(frame), copies, file_bytes))
            self._bytes += self._parcels[-1].size
            self._changed.notify_all()

    def lose(self, step: int, records: int, cause: Exception) -> None:
        """Count records that will never arrive."""
        with self._changed:
            self._failure = cause
            self._losses.add(step, records, cause)

    def raise_failure(self) -> None:
        """Raise the cause of the latest loss, once."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def wait(self) -> None:
        """Wait for the queue, within a limit. Once that has passed, only a success renews it."""
        with self._changed:
            if self._parcels and not self._is_stalled:
                self._is_awaited.set()
                limit = PATIENCE_SECONDS + sum(each.file_bytes for each in self._parcels) / 1e6
                self._is_stalled = not self._changed.wait_for(lambda: not self._parcels, limit)

    def settle(self, *, more_may_follow: bool = False) -> None:
        """Wait, give up what is left then, and raise a `RecordsLost` that counts all losses."""
        self.wait()
        with self._changed:
            if self._parcels or not more_may_follow:
                self._thread = None
            late = TimeoutError(f"They were not sent within {PATIENCE_SECONDS:g} s of the end")
            self._take_out(len(self._parcels), late)
            losses, self._losses, self._failure, self._stays = self._losses, Losses(), None, False
        if message := losses.message(self._place):
            raise RecordsLost(message)

    def _start(self) -> None:
        if self._thread is None or not self._thread.is_alive():  # as after a fork
            # A daemon, since a request that hangs must not keep the process from exiting.
            self._thread = threading.Thread(target=self._work, name="layerscope-send", daemon=True)
            self._thread.start()

    def _work(self) -> None:
        thread, pause, tries = threading.current_thread(), FIRST_PAUSE_SECONDS, 1
        while parcels := self._next(thread):
            if self._try(parcels, thread, is_last_try=tries % _TRIES == 0):
                pause, tries = FIRST_PAUSE_SECONDS, 1
            else:
                was_cut_short = self._is_awaited.wait(pause)
                self._is_awaited.clear()
                pause = FIRST_PAUSE_SECONDS if was_cut_short else 2 * pause
                pause, tries = min(pause, _LONGEST_PAUSE_SECONDS), tries + 1

    def _try(self, parcels: list[_Parcel], thread: threading.Thread, is_last_try: bool) -> bool:
        """Send them. False if the service seems to be down."""
        failure = None
        try:
            parcels[0].send([parcel.frame for parcel in parcels])
        except Exception as error:
            failure = error
        is_down = failure is not None and self._may_pass(failure)
        with self._changed:
            self._is_stalled &= is_down
            if self._thread is thread and (is_last_try or not is_down):  # else they are counted
                self._take_out(len(parcels), failure)
        return not is_down

    def _next(self, thread: threading.Thread) -> list[_Parcel]:
        """The first parcel, with those behind it if all are scalars that can share a request."""
        with self._changed:
            while self._thread is thread and not self._parcels:
                is_idle = not self._changed.wait(_IDLE_SECONDS)
                if is_idle and self._thread is thread and not (self._parcels or self._stays):
                    self._thread = None
            if self._thread is not thread:
                return []
            joined: list[_Parcel] = []
            room = _MOST_JOINED
            for parcel in self._parcels:
                room -= len(parcel.frame.records) or 1
                has_others = not all(isinstance(each, Scalar) for each in parcel.frame.records)
                if room < 0 or has_others or parcel.send != self._parcels[0].send:
                    break
                joined.append(parcel)
            return joined or [self._parcels[0]]

    def _take_out(self, count: int, failure: Exception | None) -> None:
        for parcel in [self._parcels.popleft() for _ in range(count)]:
            self._bytes -= parcel.size
            if parcel.copies is not None:
                parcel.copies.cleanup()
            if failure is not None:
                self.lose(parcel.frame.step, len(parcel.frame.records), failure)
        self._changed.notify_all()


@atexit.register
def send_what_is_left() -> None:
    """Python exits. Its exit handlers run in no useful order, so any of ours may call this."""
    for close in FIRST_AT_EXIT:
        close()
    for outbox in list(_outboxes):
        try:
            outbox.settle()
        except RecordsLost as lost:
            warn(str(lost))
