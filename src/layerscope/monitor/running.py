"""The monitors whose runs are under way in this process, and how those runs end."""

import atexit
import sys
from typing import Any
from weakref import WeakSet

from layerscope.errors import describe
from layerscope.records import Status
from layerscope.sinks.outbox import FIRST_AT_EXIT

RUNNING: "WeakSet[Any]" = WeakSet()
DROPPED: list[Any] = []
"""Those that the garbage collector has found at a moment when they could not be closed."""
_LONGEST_CAUSE = 300


def ending(step: int, error: BaseException | None) -> tuple[str, Status]:
    """The note for a run that has not come to its end: stopped on purpose, or crashed."""
    if error is None:
        return f"Training was left at step {step}, and layerscope saw no exception.", "stopped"
    if isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not error.code):
        return f"Training was stopped at step {step}, by {type(error).__name__}.", "stopped"
    cause = describe(error)[:_LONGEST_CAUSE]
    return f"Training ended early at step {step}, with {cause}", "crashed"


def close_dropped() -> None:
    while DROPPED:
        DROPPED.pop().close()


@atexit.register
def _close_what_still_runs() -> None:
    """Not every framework has an event for a crash, and `watch` may be used without `with`."""
    close_dropped()
    for monitor in list(RUNNING):
        monitor.on_exit(getattr(sys, "last_value", None))


FIRST_AT_EXIT.append(_close_what_still_runs)
