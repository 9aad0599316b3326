"""Logging rows of ours, each key with its own x-axis."""

import tempfile
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from layerscope.errors import warn
from layerscope.sinks.wandb.rows import Row, value_of

KEY_GUIDANCE = 10_000


class History:
    """Turns rows into the data of a log call, and tells W&B what to plot each key against."""

    def __init__(self, run: Any, log: Callable[..., None]) -> None:
        self._run = run
        self._log = log
        self._keys: set[str] = set()
        self._axes: dict[str, str] = {}

    def count_keys(self, row: Row) -> None:
        before = len(self._keys)
        self._keys.update(row.cells)
        if before <= KEY_GUIDANCE < len(self._keys):
            warn(
                f"more than {KEY_GUIDANCE:,} different keys go to W&B, whose pages slow down past "
                "that. Log fewer with a probe's include=, exclude=, group_depth=, stats= or "
                "histograms=False."
            )

    def log(
        self, rows: list[Row], extra: dict[str, int], theirs: Collection[str], **placement: Any
    ) -> None:
        """Log `rows` and `extra` in one call, but none of the keys in `theirs`."""
        with ExitStack() as stack:

            def scratch() -> Path:
                return Path(stack.enter_context(tempfile.TemporaryDirectory()))

            data: dict[str, Any] = dict(extra)
            for row in rows:
                for key, cell in row.cells.items():
                    if key in theirs:
                        continue
                    if self._axes.get(key) != row.axis:
                        self._define(key, row)
                    data[key] = cell if isinstance(cell, float) else value_of(cell, scratch)
                data[row.axis] = row.x
            self._log(data, **placement)

    def _define(self, key: str, row: Row) -> None:
        # Key by key: among patterns, such as Lightning's "*", W&B picks any that matches.
        if row.axis not in self._axes:
            self._run.define_metric(row.axis, hidden=True)
            self._axes[row.axis] = row.axis
        self._run.define_metric(key, step_metric=row.axis, step_sync=False)
        self._axes[key] = row.axis
