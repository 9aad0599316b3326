"""The private names inside a `SummaryWriter`, torch's or tensorboardX's.

Reason: no public name leads to a writer's open file. The sink needs it to share a folder's one
file, to have a step on disk at once, to see a failure, and to take a half-written event out again.

Fallback: where a name is missing, `parts_behind` gives None and the writer is left untouched. The
sink then raises an error that says so.
"""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def thread_of(writer: Any) -> Any:
    """The thread that writes an open writer's events, or None."""
    events = getattr(writer.file_writer, "event_writer", None)
    return getattr(getattr(events, "_async_writer", events), "_worker", None)


def parts_behind(thread: Any) -> "TorchParts | TensorboardXParts | None":
    """The parts of the writer that a thread works for; None for any other thread.

    Neither library lists its open writers, so their threads are the way to find them.
    """
    with suppress(AttributeError, TypeError):
        match type(thread).__name__:
            case "_AsyncWriterThread":
                return TorchParts(thread)
            case "_EventLoggerThread":
                return TensorboardXParts(thread)
    return None


class TorchParts:
    """The insides of TensorBoard's own writer, which torch uses."""

    def __init__(self, thread: Any) -> None:
        self.thread = thread
        self.queue = thread._queue  # shows what is unwritten
        self._records = thread._record_writer
        self.stream = self._records._writer
        self.flush: Callable[[], None] = self._records.flush
        # TensorFlow's own file class, which is used where that is installed, has only `name`.
        self.path = os.fsdecode(getattr(self.stream, "filename", None) or self.stream.name)
        arguments = list(inspect.signature(type(self._records).write).parameters)
        if arguments != ["self", "data"] or not hasattr(self._records, "__dict__"):
            raise TypeError("the record writer's `write` cannot be replaced")

    @property
    def failure(self) -> BaseException | None:
        """What the thread has died of, as far as it tells."""
        return getattr(self.thread, "exception", None)

    @property
    def replacement(self) -> Any:
        """What any sink has passed to `replace_write` for this writer, or None."""
        return vars(self._records).get("write")

    def replace_write(self, replacement: Callable[[bytes], None]) -> None:
        """Have `replacement` write this writer's events.

        Reason: the thread and the sink write to one stream, which has no lock of its own.
        """
        self._records.write = replacement

    def replace_stream(self, stream: Any) -> None:
        """Have the writer write to, flush and close `stream`, which must have a `filename`.

        Reason: the writer's own stream appends each event, which an object store cannot do.
        """
        self.stream = self._records._writer = stream


class TensorboardXParts:
    """The insides of tensorboardX's writer. It has a lock, so nothing is replaced."""

    def __init__(self, thread: Any) -> None:
        self.thread = thread
        events = thread._record_writer
        self.lock = events._lock
        self.stream = events._py_recordio_writer._writer
        self.path: str = events._file_name
