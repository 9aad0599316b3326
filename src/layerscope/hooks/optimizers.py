"""Learning that an optimizer is about to update, and what a GradScaler did."""

from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from layerscope.compat.amp import scale_of
from layerscope.compat.compiler import outside_graphs
from layerscope.hooks.handles import Hooks, muted
from layerscope.stats import Number, number

_GLOBAL_HOOKS: dict[RemovableHandle, WeakMethod[Any]] = {}


def as_optimizers(value: object) -> tuple[Optimizer, ...]:
    """None, an optimizer or a list of them, without the wrappers of Lightning and Accelerate."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    found = []
    for item in items:
        while isinstance(inner := getattr(item, "optimizer", None), Optimizer):
            item = inner
        if not isinstance(item, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, a list of them or None, got {item!r}"
            )
        found.append(item)
    return tuple(dict.fromkeys(found))


def held_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def steps_taken(optimizer: Optimizer) -> int:
    """The updates that its state has counted. Plain SGD counts none."""
    tables = [
        table
        for each in with_inner(optimizer)
        for table in (*each.param_groups, *getattr(each, "state", {}).values())
    ]
    counts = (table.get("step") for table in tables if isinstance(table, dict))
    return max((int(n) for n in counts if isinstance(n, int | float | torch.Tensor)), default=0)


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer and those that it wraps, such as the one inside `ZeroRedundancyOptimizer`."""
    found = [optimizer]
    for each in found:
        found += [v for v in vars(each).values() if isinstance(v, Optimizer) and v not in found]
    return found


def before_any_step(hooks: Hooks, method: Callable[[Optimizer], None]) -> None:
    """Until `hooks` are removed, call a method when any optimizer of the process is called."""
    _on_any_step(hooks, method, register_optimizer_step_pre_hook)


def after_any_step(hooks: Hooks, method: Callable[[Optimizer], None]) -> None:
    _on_any_step(hooks, method, register_optimizer_step_post_hook)


def _on_any_step(
    hooks: Hooks, method: Callable[[Optimizer], None], register: Callable[[Any], Any]
) -> None:
    """torch keeps these hooks for good, so they must not keep a forgotten model alive."""
    reference = WeakMethod(method)

    @outside_graphs
    def notify(optimizer: Optimizer) -> None:
        if (call := reference()) is not None:
            call(optimizer)

    def hook(optimizer: Optimizer, *_: Any) -> None:
        notify(optimizer)

    def remove_if(is_over: bool, handle: RemovableHandle) -> None:
        if is_over:
            handle.remove()
            del _GLOBAL_HOOKS[handle]

    for earlier, its_method in list(_GLOBAL_HOOKS.items()):
        remove_if(its_method() is None, earlier)
    handle = register(hook)
    _GLOBAL_HOOKS[handle] = reference
    # The garbage collector may have interrupted torch's walk over these hooks. So the hook of a
    # monitor that it closes stays, and does nothing, until the next one is added.
    hooks.keep(lambda: remove_if(reference() is not None, handle))


def around_update(
    hooks: Hooks,
    optimizer: Optimizer,
    before: Callable[[Optimizer], None],
    after: Callable[[Optimizer], None],
) -> RemovableHandle:
    """Until `hooks` are removed, call `before` when its gradients are final and unused.

    With a closure, as in Lightning and LBFGS, that is after the closure's first evaluation. The
    later ones are trials inside the update, and layerscope is deaf to them. Returns the handle of
    the hook before the update.
    """
    # A compiled `optimizer.step` would otherwise trace into the probes.
    notify, conclude = torch.compiler.disable(before), torch.compiler.disable(after)

    def hook(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": then_notify(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], then_notify(args[1]), *args[2:]), kwargs
        notify(optimizer)
        return None

    def then_notify(closure: Callable[..., Any]) -> Callable[..., Any]:
        first = True

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            nonlocal first
            if not first:
                with muted():
                    return closure(*args, **kwargs)
            loss, first = closure(*args, **kwargs), False
            notify(optimizer)
            return loss

        return evaluate

    handle = optimizer.register_step_pre_hook(hook)
    hooks.keep(handle.remove)
    hooks.keep(optimizer.register_step_post_hook(lambda *_: conclude(optimizer)).remove)
    return handle


def loss_scale(scaler: Any) -> Number | None:
    """The current scale, or None without an active scaler."""
    return number(scale_of(scaler)) if scaler is not None and scaler.is_enabled() else None


def remaining_scale(optimizer: Optimizer) -> Number:
    """The factor still in the gradients as `optimizer` steps: a fused one unscales by itself."""
    scale = getattr(optimizer, "grad_scale", None)
    return 1.0 if scale is None else number(scale)


def overflow(optimizer: Optimizer) -> Number:
    """Not 0 if a fused optimizer has been told to skip its update. Others are not called at all."""
    found = getattr(optimizer, "found_inf", None)
    return 0.0 if found is None else number(found)
