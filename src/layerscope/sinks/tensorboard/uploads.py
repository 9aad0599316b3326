"""An event file at a URL. An object store cannot append: each write replaces the whole object."""

import atexit
import threading
from contextlib import suppress
from typing import Any

PART_BYTES = 16 * 2**20


class Uploads:
    """Stands in for a writer's stream, and goes on from its file in numbered parts.

    Each flush uploads the last part again, whole. The parts bound that work, and the memory.
    """

    def __init__(self, original: Any, filename: str) -> None:
        self.filename = filename
        self._original = original
        self._lock = threading.RLock()  # the writer's thread writes, and any thread may flush
        self._number = 1
        self._part = bytearray()
        self._uploaded = 0
        original.flush()
        atexit.register(self.flush)  # few programs close their writer

    @property
    def closed(self) -> bool:
        return self._original.closed

    def write(self, data: bytes) -> None:
        with self._lock:
            self._part += data
            if len(self._part) >= PART_BYTES or self.closed:
                with suppress(Exception):  # the part stays, and the next `flush` raises this
                    self.flush()
                    self._number, self._part, self._uploaded = self._number + 1, bytearray(), 0

    def flush(self) -> None:
        from tensorboard.compat import tf

        with self._lock:
            if len(self._part) > self._uploaded:
                with tf.io.gfile.GFile(f"{self.filename}.{self._number:06}", "wb") as file:
                    file.write(bytes(self._part))
                self._uploaded = len(self._part)

    def close(self) -> None:
        atexit.unregister(self.flush)
        self.flush()
        self._original.close()
