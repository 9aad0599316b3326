"""`Tap`: modules' outputs and their gradients, from the user's training passes only."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from layerscope.hooks.compiled import can_run_eagerly, is_compiled, run_eagerly
from layerscope.hooks.fused import FusableLayer, fusable_layers
from layerscope.hooks.handles import Hooks, takes_hooks
from layerscope.hooks.names import named_modules, unwrap
from layerscope.hooks.output_gradients import on_gradient
from layerscope.hooks.passes import Pass, Passes
from layerscope.hooks.structure import Path, tensors_in

COMPILED = "torch.compile hides the calls inside compiled code"
NEEDS_STANCE = "running compiled code eagerly needs torch 2.6"
WITHDRAWN = f"{COMPILED}; give layerscope what torch.compile returned, and add ActivationStats()"
SCRIPTED = "a TorchScript module takes no hooks"
REPLICATED = "DataParallel runs copies of the model; DistributedDataParallel does not"
FUSED = "in eval mode without gradients, a TransformerEncoderLayer runs as one fused operation"

_PARAMETERS = (nn.ParameterList, nn.ParameterDict)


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
        self._gradients: dict[tuple[str, int], bool] = {}
        self._own_names: list[str] = []
        self._around: _Surroundings | None = None
        self._framed = False
        self._eager: set[int] = set()
        self._layers: dict[int, FusableLayer] = {}
        self._lifted: list[FusableLayer] = []
        self._error: Exception | None = None
        self._removed = False

    def add(
        self, modules: Mapping[str, nn.Module], *, gradients: bool = False, eager: bool = False
    ) -> None:
        """Watch these modules too. With `eager`, training passes run their compiled code eagerly.

        With no modules, it only learns where the model's calls begin and end, which helps `see`.
        """
        if self._removed:
            return
        around = self._around = self._around or _Surroundings(self._root)
        for name, module in modules.items():
            tops = around.compiled.get(id(module), [])
            if not takes_hooks(module):
                self.obstacles[name] = SCRIPTED
            elif id(module) in around.replicated:
                self.obstacles[name] = REPLICATED
            elif not eager and any(id(top) not in self._eager for top in tops):
                self.obstacles[name] = COMPILED
            elif tops and not can_run_eagerly():
                self.obstacles[name] = NEEDS_STANCE
            else:
                self.obstacles.pop(name, None)
                for top in tops:
                    self._run_eagerly(top)
                self._watch(name, module, gradients, around.fusable.get(id(module)))
        tops = around.compiled.get(id(self._model), [])
        if all(id(top) in self._eager for top in tops) and id(self._model) not in around.fusable:
            self._frame()

    def follow(self, other: "Tap[Any]") -> None:
        """From now on, also see into the compiled modules that `other` runs eagerly."""
        self._eager |= other._eager

    def see(self, name: str, inputs: tuple[Any, ...], output: Any, *, gradients: bool) -> None:
        """Treat `output` as what a module called `name` has just returned."""
        self._safely(self._see, name, inputs, output, gradients)

    def certain(self) -> list[L]:
        """The listeners that `take` will return whatever else happens, in order."""
        return self._passes.certain()

    def take(self) -> list[L]:
        """The listeners of the training passes since the last call, in order."""
        self._restore()
        listeners = self._passes.take()
        error, self._error = self._error, None
        if error is not None:
            raise error
        return listeners

    def remove(self) -> None:
        """Stop listening. What has been heard can still be taken."""
        self._removed = True
        self._lifted.clear()
        self._hooks.remove()

    def _watch(self, name: str, module: nn.Module, gradients: bool, layer: Any) -> None:
        key = name, id(module)
        is_new = key not in self._gradients
        self._gradients[key] = gradients or self._gradients.get(key, False)
        if not is_new:
            return
        if layer is not None:
            if id(layer) not in self._layers:
                self._layers[id(layer)] = FusableLayer(layer, partial(self._fused, layer))
                self._hooks.keep(self._layers[id(layer)].lift)
            self._restore()
            self._layers[id(layer)].after(module, partial(self._returned, name))
        elif module is self._model:
            self._own_names.append(name)  # its output must be seen before its pass is closed
        else:
            self._hooks.after(module, partial(self._returned, name))

    def _frame(self) -> None:
        if not self._framed and takes_hooks(self._model):
            self._framed = True
            self._hooks.before(self._model, self._entered)
            self._hooks.before_if_compiled(self._model, self._withdraw)
            self._hooks.after(self._model, self._left, always=True)

    def _run_eagerly(self, top: nn.Module) -> None:
        if id(top) not in self._eager:
            self._eager.add(id(top))
            whole = any(part is self._model for part in top.modules())
            run_eagerly(self._hooks, top, partial(self._passes.may_count, whole_model=whole))

    def _fused(self, layer: nn.Module) -> None:
        self._lifted.append(self._layers[id(layer)])
        if self._passes.may_count(whole_model=False):
            inside = {id(part) for part in layer.modules()}
            self.obstacles.update({name: FUSED for name, key in self._gradients if key in inside})

    def _restore(self) -> None:
        while self._lifted:
            self._lifted.pop().restore()

    def _entered(self, *_: Any) -> None:
        self._passes.enter()
        if self._passes.inside is not None:
            self._restore()

    def _withdraw(self, *_: Any) -> None:
        """Between graphs, torch compiles a layer only if it has a hook, which changes its bits."""
        if self._passes.inside is not None:
            self.obstacles.update({name: WITHDRAWN for name, _ in self._gradients})
            self.remove()
            self._passes.leave()
            self._passes.take()

    def _returned(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if self._lifted and self._passes.may_count(whole_model=False):
            self._restore()
        self.see(name, inputs, output, gradients=self._gradients[name, id(module)])

    def _left(self, module: nn.Module, inputs: Any, output: Any) -> None:
        for name in self._own_names if output is not None else ():
            self._returned(name, module, inputs, output)
        if (current := self._passes.inside) is not None:
            self._safely(self._await_backward, current, output, None)
        self._passes.leave()

    def _see(self, name: str, inputs: tuple[Any, ...], output: Any, gradients: bool) -> None:
        current = self._passes.of_call(name)
        if current is None:
            return
        if not self._passes.is_rerun():
            with torch.no_grad():
                current.listener.output(name, inputs, output)
        self._await_backward(current, output, name if gradients else None)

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


class _Surroundings:
    """By module id, what lies around a module that keeps a plain hook from working."""

    def __init__(self, root: nn.Module) -> None:
        self.fusable = fusable_layers(root)
        self.compiled: dict[int, list[nn.Module]] = {}
        self.replicated: set[int] = set()
        for module in root.modules():
            if is_compiled(module):
                for part in module.modules():
                    # The wrapper's own hooks run outside the compiled call.
                    if part is not module or "_orig_mod" not in module._modules:
                        self.compiled.setdefault(id(part), []).append(module)
            elif isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
                self.replicated.update(map(id, module.module.modules()))


def called_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that may be called on a batch. The model is one only if it has no others."""
    modules = named_modules(model)
    # Attention uses its projection's weights and never calls it; parametrizations make weights.
    unused = {id(m.out_proj) for m in modules.values() if isinstance(m, nn.MultiheadAttention)}
    found = {
        name: module
        for name, module in modules.items()
        if name
        and id(module) not in unused
        and not isinstance(module, (nn.ModuleList, nn.ModuleDict, *_PARAMETERS))
        and "parametrizations" not in name.split(".")
    }
    return found or {"model": modules[""]}


def leaves(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that call no others, by name. A model that is one itself is called "model"."""
    return {name: module for name, module in called_modules(model).items() if is_leaf(module)}


def is_leaf(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or all(
        key == "parametrizations" or child is None or isinstance(child, _PARAMETERS)
        for key, child in module._modules.items()
    )
