"""The uses of a W&B run's private attributes. W&B has no public way to watch one run.

Each function says when it cannot do its job. Rows then wait for the sink's next `flush`.
"""

from collections.abc import Callable
from typing import Any


def intercept_log(run: Any, replacement: Callable[..., None]) -> Callable[..., None] | None:
    """Route this run's log calls to `replacement`, and return the function that it must call.

    `wandb.log` is bound to `run.log` once and for all, but that looks up `_log` on every call.
    """
    original = getattr(run, "_log", None)
    if not callable(original):
        return None
    run._log = replacement
    return original


def call_before_finish(run: Any, callback: Callable[[], None]) -> bool:
    """Have `run.finish()` call back while the run still takes rows."""
    try:
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        run._teardown_hooks.append(TeardownHook(callback, TeardownStage.EARLY))
    except (ImportError, AttributeError):
        return False
    return True


def is_finished(run: Any) -> bool:
    """Whether `finish` was called. Where that is unknown, the next `log` raises by itself."""
    return getattr(run, "_is_finished", False) is True
