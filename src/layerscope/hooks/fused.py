"""Hooks inside torch's encoder layer, which must not take it off its fused path.

In eval mode without gradients the layer runs as one fused operation, unless it or a module in it
has a hook. The two paths round differently.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from layerscope.hooks.handles import Hooks


class FusableLayer:
    """The hooks in one layer. They lift themselves before a call that may be fused."""

    def __init__(
        self, layer: nn.TransformerEncoderLayer, lifted: Callable[["FusableLayer"], None]
    ) -> None:
        self.layer = layer
        self._lifted = lifted
        self._hooks = Hooks(live=True)
        self._wanted: list[Callable[[Hooks], None]] = []

    def add(self, hook_up: Callable[[Hooks], None]) -> None:
        """`hook_up` puts hooks into the layer, and is called again whenever they are restored."""
        self._wanted.append(hook_up)
        self.restore()

    def restore(self) -> None:
        self.lift()
        self._hooks.before(self.layer, self._before)
        for hook_up in self._wanted:
            hook_up(self._hooks)

    def lift(self) -> None:
        self._hooks.remove()

    def _before(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer.training or not layer.self_attn.batch_first or torch.is_autocast_enabled():
            return
        tensors = (*args[:1], kwargs.get("src"), *layer.parameters())
        needs_gradient = any(isinstance(one, Tensor) and one.requires_grad for one in tensors)
        if not (torch.is_grad_enabled() and needs_gradient):
            self.lift()
            self._lifted(self)
