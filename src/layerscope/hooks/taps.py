"""`Tap`: modules' outputs and their gradients, from the user's training passes only."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from layerscope.hooks.compiled import compiled_names
from layerscope.hooks.handles import Hooks, takes_hooks
from layerscope.hooks.names import named_modules, unwrap
from layerscope.hooks.output_gradients import on_gradient
from layerscope.hooks.passes import Pass, Passes
from layerscope.hooks.structure import Path, tensors_in

COMPILED = "they run inside torch.compile"
SCRIPTED = "they are TorchScript modules, which take no hooks"
REPLICATED = "DataParallel runs copies of them; DistributedDataParallel does not"
FUSED = "a TransformerEncoderLayer in eval mode without gradients runs them as one fused operation"


class Listener(Protocol):
    """Hears one pass. It must reduce what it is given at once, since that may change in place."""

    def output(self, name: str, inputs: tuple[Any, ...], output: Any) -> None:
        """A module has returned. Gradients are off, and the values are not detached."""

    def gradient(self, name: str, path: Path, gradient: Tensor) -> None:
        """The gradient, with any loss scale in it, of the tensor at `path` in an output."""


L = TypeVar("L", bound=Listener)


class Tap(Generic[L]):
    """Gives each pass that may be a training pass a listener, and later tells which ones were.

    It never raises into the user's forward or backward: `take` does.

    >>> tap = Tap(model, MyListener)
    >>> tap.add(leaves(model), gradients=True)
    >>> model(inputs).sum().backward()
    >>> listeners = tap.take()
    >>> tap.remove()

    Args:
        root: The outermost module around `model`, where that is a part of a larger one.

    Attributes:
        obstacles: For each module that cannot be seen, why.
    """

    def __init__(
        self, model: nn.Module, new_listener: Callable[[], L], root: nn.Module | None = None
    ) -> None:
        self.obstacles: dict[str, str] = {}
        self._model = unwrap(model)
        self._root = model if root is None else root
        self._passes = Passes(self._model, unwrap(self._root), new_listener)
        self._hooks = Hooks(live=True)
        self._gradients: dict[str, bool] = {}
        self._error: Exception | None = None
        self._removed = False

    def add(self, modules: Mapping[str, nn.Module], *, gradients: bool = False) -> None:
        """Watch these modules too."""
        compiled = compiled_names(self._model, self._root)
        for name, module in modules.items():
            if name in compiled:
                self.obstacles[name] = COMPILED
            elif not takes_hooks(module):
                self.obstacles[name] = SCRIPTED
            elif name not in self._gradients:
                self._hooks.after(module, partial(self._returned, name))
                if not self._gradients:
                    self._hooks.before(self._model, lambda *_: self._passes.enter())
                self._gradients[name] = gradients
                if len(self._gradients) == 1:
                    self._hooks.after(self._model, self._left, always=True)
            else:
                self._gradients[name] |= gradients

    def see(self, name: str, inputs: tuple[Any, ...], output: Any, *, gradients: bool) -> None:
        """Treat `output` as what a module called `name` has just returned."""
        self._safely(self._see, name, inputs, output, gradients)

    def take(self) -> list[L]:
        """The listeners of the training passes since the last call, in order."""
        listeners = self._passes.take()
        error, self._error = self._error, None
        if error is not None:
            raise error
        return listeners

    def remove(self) -> None:
        """Stop listening. What has been heard can still be taken."""
        self._removed = True
        self._hooks.remove()

    def _returned(self, name: str, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self.see(name, inputs, output, gradients=self._gradients[name])

    def _see(self, name: str, inputs: tuple[Any, ...], output: Any, gradients: bool) -> None:
        current = self._passes.of_call(name)
        if current is None:
            return
        if not self._passes.is_rerun():
            with torch.no_grad():
                current.listener.output(name, inputs, output)
        self._await_backward(current, output, name if gradients else None)

    def _left(self, _: nn.Module, inputs: Any, output: Any) -> None:
        if (current := self._passes.inside) is not None:
            self._safely(self._await_backward, current, output, None)
        self._passes.leave()

    def _await_backward(self, current: Pass[L], output: Any, name: str | None) -> None:
        for path, tensor in tensors_in(output):
            if tensor.requires_grad and (tensor.grad_fn is not None or torch.is_grad_enabled()):
                current.reachable = True
                arrived = partial(self._safely, self._arrived, current, name, path)
                on_gradient(self._hooks, tensor, arrived)

    def _arrived(self, current: Pass[L], name: str | None, path: Path, gradient: Tensor) -> None:
        self._passes.confirm(current)
        if name is not None:
            with torch.no_grad():
                current.listener.gradient(name, path, gradient)

    def _safely(self, action: Callable[..., None], *args: Any) -> None:
        if self._error is None and not self._removed:
            try:
                action(*args)
            except Exception as error:
                self._error = error


def leaves(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that call no others, by name. A model that is one itself is called "model"."""
    found = {}
    for name, module in named_modules(model).items():
        # Attention uses its projection's weights and never calls it; parametrizations make weights.
        if "parametrizations" not in name.split(".") and (
            isinstance(module, nn.MultiheadAttention)
            or set(module._modules) <= {"parametrizations"}
        ):
            found[name or "model"] = module
    for name, module in list(found.items()):
        if isinstance(module, nn.MultiheadAttention):
            found = {key: part for key, part in found.items() if part is not module.out_proj}
    return found
