"""Running a model so that it can be differentiated with respect to its input alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from layerscope.hooks.handles import is_muted
from layerscope.hooks.sandbox import undisturbed
from layerscope.hooks.structure import Path, map_tensors


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Like `undisturbed`, with gradients on and the weights frozen.

    With frozen weights less is kept for the backward pass, and a tensor requires a gradient only
    if it depends on the one that was marked with `marked`.
    """
    with undisturbed(model, grad=True), _without_reentrant_checkpoints(), ExitStack() as stack:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.is_inference():  # autograd refuses to keep it for the backward pass
                    stack.callback(setattr, module, name, weight)
                    setattr(module, name, nn.Parameter(weight.clone(), requires_grad=False))
                elif weight.requires_grad and weight.is_leaf:
                    stack.callback(weight.requires_grad_, True)
                    weight.requires_grad_(False)
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            # cuDNN's recurrent layers have no backward pass in eval mode.
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


def marked(value: Any, path: Path, dtype: torch.dtype | None = None) -> tuple[Any, Tensor]:
    """`value` with the tensor at `path` made to depend on a new leaf, and that leaf."""
    leaves = []

    def mark(at: Path, tensor: Tensor) -> Tensor:
        if at != path:
            return tensor
        leaves.append(tensor.detach().to(dtype=dtype).requires_grad_())
        return leaves[0].clone()  # the next layer may work in place, which a leaf forbids

    return map_tensors(mark, value), leaves[0]


@contextmanager
def _without_reentrant_checkpoints() -> Iterator[None]:
    """Make `checkpoint(f, ..., use_reentrant=True)` a plain call of `f`, for our passes only.

    It hides the layers inside from autograd and refuses `torch.autograd.grad`, and torch has no
    switch for it. Should torch stop going through `apply`, its own error explains the failure.
    """
    original = CheckpointFunction.apply
    own = vars(CheckpointFunction).get("apply")

    def apply(function: Callable[..., Any], keep_rng: bool, *args: Any) -> Any:
        return function(*args) if is_muted() else original(function, keep_rng, *args)

    CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign]
    try:
        yield
    finally:
        if own is None:
            del CheckpointFunction.apply
        else:
            CheckpointFunction.apply = own  # type: ignore[method-assign]
