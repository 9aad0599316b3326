"""`Writer`: a queue of changes that a timer commits, so that training never waits for a reader."""

import os
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path

from layerscope.runs import files, items, schema
from layerscope.runs.changes import Change, SeriesNumbers, Transaction

FLUSH_SECONDS = 2.0
PATIENCE_SECONDS = 5.0  # how long `flush` and `close` wait for a reader's lock

# In records. Past the first, a fast producer commits by itself. Past the second, the disk has been
# failing for a long time, and keeping more would put the training's memory at risk.
_COMMIT_AT = 50_000
_REFUSE_AT = 500_000


class Writer:
    """Commits changes in order, several to a transaction. A failed commit keeps them queued."""

    def __init__(self, folder: Path) -> None:
        if schema.exists(folder):
            schema.check(folder, thorough=True)
        else:
            schema.create(folder)
        self.process = os.getpid()
        self._folder = folder
        self._numbers = SeriesNumbers()
        self._queue: list[tuple[Change, int]] = []
        self._queued_records = 0
        self._timer: threading.Timer | None = None
        self._failure: Exception | None = None
        self._queue_lock = threading.Lock()
        self._commit_lock = threading.Lock()

    def submit(self, change: Change, records: int = 1) -> None:
        """Queue a change. If the last commit failed, raise its error as well."""
        failure = self._failure
        broken = failure is not None and not isinstance(failure, schema.Busy)
        if not (broken and self._queued_records > _REFUSE_AT):
            with self._queue_lock:
                self._queue.append((change, records))
                self._queued_records += records
        if not self._arm():
            self.close()
        elif broken:
            raise schema.RunFolderError(f"Cannot write to {self._folder}: {failure}") from failure
        elif self._queued_records > _COMMIT_AT and failure is None:
            with suppress(schema.Busy):
                self._commit(wait=0.1)

    def flush(self) -> None:
        """Commit now. Raises `Busy` if a reader stays in the way; the timer then keeps trying."""
        self._commit(PATIENCE_SECONDS)

    def close(self) -> None:
        """Commit whatever a reader does, and stop the timer. More changes may follow."""
        with self._queue_lock:
            timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()
            if timer is not threading.current_thread():
                timer.join()
        try:
            self.flush()
        except schema.Busy:
            with self._commit_lock:
                self._leave_readers_behind()
            self.flush()

    def _arm(self) -> bool:
        """See that a commit is due. Returns False at the interpreter's exit, where none can be."""
        if not threading.main_thread().is_alive():
            return False
        with self._queue_lock:
            if self._timer is None and self._queue:
                # Not a daemon: a script that never closes its sink still gets its last records.
                self._timer = threading.Timer(FLUSH_SECONDS, self._on_timer)
                self._timer.name, self._timer.daemon = "layerscope-run-folder", False
                self._timer.start()
        return True

    def _on_timer(self) -> None:
        with suppress(Exception):  # kept in `_failure`, for the training thread to raise
            self._commit(wait=1.0)
        with self._queue_lock:
            if self._timer is not threading.current_thread():
                return
            self._timer = None
        if not self._arm():
            self.close()

    def _commit(self, wait: float) -> None:
        with self._commit_lock:
            with self._queue_lock:
                batch = list(self._queue)
            if not batch:
                return
            obsolete: list[str] = []
            # The cache is dropped unless the commit succeeds, as it may hold rolled-back numbers.
            numbers, self._numbers = self._numbers, SeriesNumbers()
            try:
                with schema.connect(self._folder, wait) as db:
                    db.execute("BEGIN EXCLUSIVE")
                    numbers.refresh(db)
                    for change, _ in batch:
                        change(Transaction(db, numbers, obsolete))
                    try:
                        db.execute("COMMIT")
                    except KeyboardInterrupt:
                        if not db.in_transaction:  # Ctrl-C came during the wait for the disk
                            self._dequeue(len(batch))
                        raise
            except Exception as error:
                self._failure = error
                raise
            self._dequeue(len(batch))
            self._numbers, self._failure = numbers, None
        for file in obsolete:
            with suppress(OSError):  # Windows keeps a file that a viewer has open
                files.remove(items.locate(self._folder, file))

    def _dequeue(self, count: int) -> None:
        with self._queue_lock:
            self._queued_records -= sum(records for _, records in self._queue[:count])
            del self._queue[:count]

    def _leave_readers_behind(self) -> None:
        """Put a copy in the file's place, so that a reader that never lets go keeps the old one."""
        with schema.connect(self._folder, PATIENCE_SECONDS) as db:
            # Only readers are in the way if this succeeds, and it keeps other writers out.
            db.execute("BEGIN IMMEDIATE")
            with (
                files.replacing(self._folder / schema.DATABASE) as temporary,
                schema.connect(self._folder) as source,
                closing(sqlite3.connect(temporary)) as copy,
            ):
                source.backup(copy)
