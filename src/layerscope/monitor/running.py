"""The runs that are under way in this process, which are closed when it exits."""

import atexit
import sys
from typing import TYPE_CHECKING
from weakref import WeakSet

if TYPE_CHECKING:
    from layerscope.monitor.conductor import Conductor

RUNNING: "WeakSet[Conductor]" = WeakSet()


@atexit.register
def _close_what_still_runs() -> None:
    """Ignite has no safe event for a crash, and `watch` may be used without `with`."""
    for conductor in list(RUNNING):
        conductor.close(failed=True, error=getattr(sys, "last_value", None))
