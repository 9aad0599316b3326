"""`ModelHooks`: a sampled step's one set of hooks, which serves all readers of modules' outputs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from layerscope.compat.autograd import untransformed
from layerscope.compat.compiler import is_compiled, is_wrapper
from layerscope.hooks.compiled import run_eagerly
from layerscope.hooks.fused import FusableLayer, fusable_layers
from layerscope.hooks.handles import Hooks, takes_hooks
from layerscope.hooks.names import unwrap
from layerscope.hooks.output_gradients import on_gradient
from layerscope.hooks.passes import Passes
from layerscope.hooks.structure import Path, tensors_in
from layerscope.hooks.subscription import L, OnGradient, Subscription

COMPILED = "torch.compile hides the calls inside compiled code"
WITHDRAWN = f"{COMPILED}; give layerscope what torch.compile returned, and add ActivationStats()"
SCRIPTED = "a TorchScript module takes no hooks"
REPLICATED = "DataParallel runs copies of the model; DistributedDataParallel does not"
FUSED = "in eval mode without gradients, a TransformerEncoderLayer runs as one fused operation"


class ModelHooks:
    """Puts one hook on each watched module and on each output, however many readers want them.

    A reader calls `subscribe`, then `watch` with the modules that it wants, and `unsubscribe`.

    Args:
        root: The outermost module around `model`, where that is a part of a larger one.
    """

    def __init__(self, model: nn.Module, root: nn.Module | None = None) -> None:
        self._model = unwrap(model)
        self._root = model if root is None else root
        self._hooks, self._hooks_in_compiled = Hooks(live=True), Hooks(live=True)
        self._active: list[Subscription[Any]] = []
        self._watchers: dict[int, list[tuple[Subscription[Any], str]]] = defaultdict(list)
        self._told_of_calls: list[Subscription[Any]] = []  # of the model's own
        self._eager: dict[int, Subscription[Any]] = {}  # by compiled module, who has asked for it
        self._fusable: dict[int, FusableLayer] = {}
        self._lifted: list[FusableLayer] = []

    def subscribe(self, new_listener: Callable[[], L]) -> Subscription[L]:
        """`new_listener` is called for each pass that may turn out to be a training pass."""
        subscription = Subscription(Passes(self._model, unwrap(self._root), new_listener))
        self._active.append(subscription)
        return subscription

    def watch(
        self,
        subscription: Subscription[Any],
        modules: Mapping[str, nn.Module],
        *,
        gradients: bool = False,
        eager: bool | None = False,
    ) -> None:
        """With no modules, it only learns where the model's calls begin and end.

        Args:
            eager: True runs compiled modules eagerly in training passes, to see into them. None
                sees into those that another subscription runs eagerly.
        """
        if not subscription.is_active:
            return
        for name, module in modules.items():
            if obstacle := self._open_way_to(module, subscription, eager):
                subscription.obstacles[name] = obstacle
            elif subscription.want(name, module, gradients):
                self._hook_output(module, subscription, name)
        if id(self._model) not in self._around.fusable and subscription not in self._told_of_calls:
            tops = self._around.compiled.get(id(self._model), [])
            can_see = not tops or (eager is not False and all(id(t) in self._eager for t in tops))
            if can_see and takes_hooks(self._model):
                self._hook_calls(subscription)

    def see(self, subscription: Subscription[Any], name: str, value: Any, gradients: bool) -> None:
        """Treat `value` as what a module called `name` has just returned."""
        self._hook_gradients(value, [subscription.see(name, (), value, gradients)])

    def unsubscribe(self, subscription: Subscription[Any]) -> None:
        """What it has heard can still be taken. The hooks go with the last subscription."""
        subscription.is_active = False
        self._active = [each for each in self._active if each.is_active]
        if subscription in self._eager.values() or not self._active:
            self._hooks_in_compiled.remove()
        if not self._active:
            self._hooks.remove()
            for state in (self._watchers, self._told_of_calls, self._eager, self._fusable):
                state.clear()
            self._lifted.clear()

    @cached_property
    def _around(self) -> "_Enclosures":
        return _Enclosures(self._root)

    def _open_way_to(
        self, module: nn.Module, subscription: Subscription[Any], eager: bool | None
    ) -> str | None:
        """Run the compiled code around a module eagerly, or return why it cannot be seen."""
        if not takes_hooks(module):
            return SCRIPTED
        if id(module) in self._around.replicated:
            return REPLICATED
        for top in self._around.compiled.get(id(module), ()):
            if eager is False or not (eager or id(top) in self._eager):
                return COMPILED
            if id(top) not in self._eager:
                self._eager[id(top)] = subscription
                whole = any(part is self._model for part in top.modules())
                counts = partial(subscription.passes.may_count, whole_model=whole)
                run_eagerly(self._hooks_in_compiled, top, counts)
        return None

    def _hooks_for(self, module: nn.Module) -> Hooks:
        return self._hooks_in_compiled if id(module) in self._around.compiled else self._hooks

    def _hook_output(self, module: nn.Module, subscription: Subscription[Any], name: str) -> None:
        watchers = self._watchers[id(module)]
        watchers.append((subscription, name))
        if len(watchers) > 1:
            return
        if (layer := self._around.fusable.get(id(module))) is not None:
            if id(layer) not in self._fusable:
                self._fusable[id(layer)] = FusableLayer(layer, partial(self._runs_fused, layer))
                self._hooks_for(layer).keep(self._fusable[id(layer)].lift)
            self._restore_lifted()
            self._fusable[id(layer)].after(module, self._returned)
        elif module is not self._model:  # the model's own output is seen as its pass ends
            self._hooks_for(module).after(module, self._returned)

    def _hook_calls(self, subscription: Subscription[Any]) -> None:
        self._told_of_calls.append(subscription)
        if len(self._told_of_calls) == 1:
            hooks = self._hooks_for(self._model)
            hooks.before(self._model, self._entered)
            hooks.before_if_compiled(self._model, self._withdraw)
            hooks.after(self._model, self._left, always=True)

    def _hook_gradients(self, output: Any, wanted: list[OnGradient | None]) -> None:
        calls = list(filter(None, wanted))
        if calls:
            calls[0].subscription.guarded(self._hook_tensors, output, calls)

    def _hook_tensors(self, output: Any, calls: list[OnGradient]) -> None:
        for path, tensor in tensors_in(output):
            # A tensor inside `vmap` or `grad` belongs to that transform, and not to the loss.
            if _can_get_gradient(tensor) and untransformed(tensor) is tensor:
                for call in calls:
                    call.expect()
                on_gradient(self._hooks, tensor, partial(_arrived, calls, path))

    def _may_count(self) -> bool:
        return any(each.passes.may_count(whole_model=False) for each in self._active)

    def _runs_fused(self, layer: nn.Module) -> None:
        self._lifted.append(self._fusable[id(layer)])
        for part in layer.modules():
            for subscription, name in self._watchers.get(id(part), ()):
                if subscription.passes.may_count(whole_model=False):
                    subscription.obstacles[name] = FUSED

    def _restore_lifted(self) -> None:
        while self._lifted:
            self._lifted.pop().restore()

    def _entered(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        for subscription in self._told_of_calls:
            subscription.enter(args, kwargs)
            if subscription.passes.inside is not None:
                self._restore_lifted()

    def _withdraw(self, *_: Any) -> None:
        """Between graphs, torch compiles a layer only if it has a hook, which changes its bits."""
        if any(each.passes.inside is not None for each in self._told_of_calls):
            for subscription in self._active:
                subscription.give_up(WITHDRAWN)
                self.unsubscribe(subscription)

    def _returned(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if self._lifted and self._may_count():
            self._restore_lifted()
        self._hook_gradients(output, self._show(module, inputs, output))

    def _left(self, model: nn.Module, inputs: Any, output: Any) -> None:
        wanted = [] if output is None else self._show(model, inputs, output)
        self._hook_gradients(output, wanted + [each.at_end() for each in self._told_of_calls])
        for subscription in self._told_of_calls:
            subscription.passes.leave()

    def _show(self, module: nn.Module, inputs: Any, output: Any) -> list[OnGradient | None]:
        return [
            subscription.see(name, inputs, output, subscription.gradients[name, id(module)])
            for subscription, name in self._watchers.get(id(module), ())
        ]


def _can_get_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and (tensor.grad_fn is not None or torch.is_grad_enabled())


def _arrived(calls: list[OnGradient], path: Path, gradient: Tensor) -> None:
    for call in calls:
        call(path, gradient)


class _Enclosures:
    """By module id, what lies around a module that keeps a plain hook from working."""

    def __init__(self, root: nn.Module) -> None:
        self.fusable = fusable_layers(root)
        self.compiled: dict[int, list[nn.Module]] = {}
        self.replicated: set[int] = set()
        for module in root.modules():
            if is_compiled(module):
                for part in module.modules():
                    # The wrapper's own hooks run outside the compiled call.
                    if part is not module or not is_wrapper(module):
                        self.compiled.setdefault(id(part), []).append(module)
            elif isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
                self.replicated.update(map(id, module.module.modules()))
