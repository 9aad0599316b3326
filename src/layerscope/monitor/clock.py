"""`Clock`: one step's time on the host, and the part of it that lay between batches."""

import time


class Clock:
    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._batch_ended: float | None = self._start
        self._gaps: list[float | None] = []

    def batch_begins(self) -> None:
        ended, self._batch_ended = self._batch_ended, None
        self._gaps.append(None if ended is None else time.perf_counter() - ended)

    def batch_ends(self) -> None:
        self._batch_ended = time.perf_counter()

    def read(self) -> tuple[float, float | None]:
        """The second is None unless both ends of each batch were seen."""
        gaps = [gap for gap in self._gaps if gap is not None]
        is_known = bool(gaps) and len(gaps) == len(self._gaps)
        return time.perf_counter() - self._start, sum(gaps) if is_known else None
