"""Learning that a backward pass has ended, before the user can clip or zero its gradients."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerscope.hooks.handles import Hooks, is_muted


def after_backward(hooks: Hooks, parameters: Iterable[Tensor], call: Callable[[], None]) -> None:
    """Until `hooks` are removed, `call()` at the end of each backward pass into `parameters`.

    It comes after DDP and FSDP have reduced the gradients, and once for a pass with reentrant
    checkpoints in it.
    """
    if not _engine_is_known():
        return  # gradients are then read when the optimizer steps
    watcher = _Watcher(call)
    notice = watcher.notice
    tables: list[dict[Any, Any]] = []
    hooks.keep(lambda: [table.pop(watcher, None) for table in tables])
    with torch._C.DisableTorchFunctionSubclass():  # so that lazy parameters are served too
        for parameter in parameters:
            # From its first hook on, a tensor has a table of them. Writing to it spares the
            # handle, which is most of the cost.
            table = getattr(parameter, "_post_accumulate_grad_hooks", None)
            if isinstance(table, dict):
                table[watcher] = notice
                tables.append(table)
            elif parameter.is_leaf and not parameter.is_inference():
                _on_accumulation(hooks, parameter, notice)


def _on_accumulation(hooks: Hooks, parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
    if parameter.requires_grad:
        hooks.keep(Tensor.register_post_accumulate_grad_hook(parameter, hook).remove)
    elif parameter.is_floating_point() or parameter.is_complex():
        # A frozen parameter refuses a hook, yet a GAN unfreezes half of its own in mid-step.
        _on_accumulation(hooks, parameter.requires_grad_(True), hook)
        parameter.requires_grad_(False)


def _engine_is_known() -> bool:
    """torch has no public end-of-backward hook, so `_Watcher` uses the engine as DDP does."""
    return (
        hasattr(torch.autograd.Variable._execution_engine, "queue_callback")
        and hasattr(torch._C, "_current_graph_task_id")
        and hasattr(torch._C, "_current_autograd_node")
    )


class _Watcher:
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call
        self._passes: set[int] = set()
        self._queue = torch.autograd.Variable._execution_engine.queue_callback

    def notice(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        current = torch._C._current_graph_task_id()
        if current not in self._passes and current != -1 and not is_muted():
            self._passes.add(current)
            # Queued twice over, it runs after the callbacks that DDP and FSDP queue later.
            self._queue(partial(self._queue, self._ended))

    def _ended(self) -> None:
        checkpoint = torch._C._current_autograd_node()
        if checkpoint is None:
            self._call()
        else:  # an inner pass: wait for the one around it
            checkpoint.register_hook(self.notice)
