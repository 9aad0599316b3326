"""`FollowedOptimizers`: the optimizers that really update a model, as they come and go."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from layerscope.hooks.handles import Hooks, is_muted
from layerscope.hooks.optimizers import around_update, before_any_step, held_by, with_inner


class UpdateListener(Protocol):
    def optimizers_changed(self, optimizers: tuple[Optimizer, ...]) -> None: ...

    def has_updated(self, optimizer: Optimizer) -> bool: ...

    def before_update(self, optimizer: Optimizer) -> None: ...

    def after_update(self, optimizer: Optimizer) -> None: ...


class FollowedOptimizers:
    """Starts with the given ones, and takes on any other that steps one of the `parameters`.

    A new one takes the place of those that hold its parameters and have not stepped in this step.
    That also finds the optimizer inside a wrapper that calls no hooks, such as Opacus's. One that
    comes back after it has been replaced is followed as well, since the two take turns.

    Args:
        takes_any: False follows none but the given ones.

    Attributes:
        has_wrapper: Whether one was given that calls no hooks, and so may go on after the update.
    """

    def __init__(
        self,
        given: Sequence[Optimizer],
        parameters: Callable[[], Iterable[Tensor]],
        listener: UpdateListener,
        takes_any: bool,
    ) -> None:
        self.has_wrapper = False
        self._handles: dict[Optimizer, Any] = {}
        self._parameters, self._listener = parameters, listener
        self._hooks = {optimizer: self._hook(optimizer) for optimizer in given}
        self._unrelated: WeakSet[Optimizer] = WeakSet()
        self._replaced: WeakSet[Optimizer] = WeakSet()
        self._search = Hooks()
        if takes_any:
            before_any_step(self._search, self.meet)

    def meet(self, optimizer: Optimizer) -> None:
        """Some optimizer of this process is about to step."""
        if (handle := self._handles.get(optimizer)) and (table := handle.hooks_dict_ref()):
            table.move_to_end(handle.id)  # a hook that the user has added since may edit gradients
        if optimizer in self._hooks or optimizer in self._unrelated or is_muted():
            return
        held = set(map(id, held_by(optimizer)))
        sharing = [each for each in self._hooks if not held.isdisjoint(map(id, held_by(each)))]
        stepped = list(filter(self._listener.has_updated, sharing))
        is_inner = any(optimizer in with_inner(each) for each in stepped)
        if is_inner or (not sharing and held.isdisjoint(map(id, self._parameters()))):
            self._unrelated.add(optimizer)
            return
        has_come_back = optimizer in self._replaced
        idle = [each for each in sharing if each not in stepped and not has_come_back]
        order = list(self._hooks)
        order.insert(order.index(idle[0]) if idle else len(order), optimizer)
        for each in idle:
            self._replaced.add(each)
            self._hooks.pop(each).remove()
        self._hooks[optimizer] = self._hook(optimizer)
        self._hooks = {each: self._hooks[each] for each in order if each not in idle}
        self._listener.optimizers_changed(tuple(self._hooks))

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._search.remove()

    def _hook(self, optimizer: Optimizer) -> Hooks:
        hooks, listener = Hooks(), self._listener
        try:
            calls = listener.before_update, listener.after_update
            self._handles[optimizer] = around_update(hooks, optimizer, *calls)
            hooks.keep(partial(self._handles.pop, optimizer))
        except AttributeError:  # it has skipped `Optimizer.__init__`
            self.has_wrapper = True
        return hooks
