"""Learning that a model is called to train."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from layerscope.compat.compiler import is_compiled
from layerscope.hooks.handles import Hooks, takes_hooks
from layerscope.hooks.names import wrapped_by
from layerscope.hooks.output_gradients import in_backward


def before_training_calls(
    hooks: Hooks, model: nn.Module, call: Callable[[nn.Module, Any, Any], None]
) -> None:
    """`call(module, args, kwargs)` before each call with gradients on that is no rerun.

    The hook is on the innermost wrapper whose call is not compiled.
    """

    def hook(module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and not in_backward():
            call(module, args, kwargs)

    while not is_compiled(model) and (inner := wrapped_by(model)) is not None:
        model = inner
    if takes_hooks(model):
        hooks.before(model, hook)
