"""The private names of a W&B run."""

from collections.abc import Callable
from types import ModuleType
from typing import Any


def call_before_finish(wandb: ModuleType, run: Any, callback: Callable[[], None]) -> bool:
    """Have the run call back when it finishes, while it still takes rows.

    Reason: the last rows are safe only once the user can log no more, and every way to end a run
    goes through its `_teardown_hooks`.

    Fallback: False. The last rows are then logged when the sink is closed.
    """
    try:
        module = wandb.sdk.wandb_run
        hook = module.TeardownHook(
            call=lambda *args, **kwargs: callback(), stage=module.TeardownStage.EARLY
        )
        run._teardown_hooks.append(hook)
    except (AttributeError, TypeError):
        return False
    return True


def ignores_steps(wandb: ModuleType, run: Any) -> bool:
    """Whether W&B numbers this run's rows itself: in shared mode, and while it syncs TensorBoard.

    Reason: `wandb.tensorboard.patch()` starts the syncing too, and only `wandb.patched` tells.
    """
    return bool(wandb.patched["tensorboard"]) or run.settings.mode == "shared"


def is_finished(run: Any) -> bool:
    """Whether `finish` was called.

    Reason: only `_is_finished` tells that it is time to look for the next run.

    Fallback: False. W&B then raises its own error when the next row is logged.
    """
    return getattr(run, "_is_finished", False) is True
