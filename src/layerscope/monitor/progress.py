"""Progress lines: where a plain loop stands, and the means of what it has logged lately."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from layerscope.monitor.conductor import Conductor

_MOST_MEANS = 12


class Progress:
    """Gathers scalars from one line to the next."""

    def __init__(self, conductor: Conductor, started: float) -> None:
        self._conductor = conductor
        self._started = started
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

    @contextmanager
    def listening(self) -> Iterator[None]:
        journal = self._conductor.journal
        journal.drain()
        journal.listeners.append(self._take)
        try:
            yield
        finally:
            journal.listeners.remove(self._take)

    def means(self) -> dict[str, float]:
        self._conductor.journal.drain()
        return {tag: total / self._counts[tag] for tag, total in self._sums.items()}

    def show(self, *where: str) -> None:
        """Print a line, and add it to the log file of each sink that keeps one."""
        conductor = self._conductor
        if conductor.disabled or conductor.rank != 0:
            return
        elapsed = timedelta(seconds=round(time.monotonic() - self._started))
        means = [f"{tag} {mean:.4g}" for tag, mean in self.means().items()]
        if len(means) > _MOST_MEANS:
            means[_MOST_MEANS:] = [f"and {len(means) - _MOST_MEANS} more"]
        self._sums.clear()
        self._counts.clear()
        line = " | ".join([*where, f"step {conductor.step}", str(elapsed), *means])
        print(line, flush=True)
        for outlet in conductor.outlets():
            outlet.offer("append_log", line)

    def _take(self, tag: str, value: float) -> None:
        self._sums[tag] += value
        self._counts[tag] += 1
