"""Reading the parameters that a model keeps where torch does not see them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor, nn

from layerscope.compat.autograd import version_of
from layerscope.hooks.names import join, named_modules
from layerscope.hooks.optimizers import held_by
from layerscope.readings.ranks import Tree
from layerscope.readings.reader import NamedReader

_TORCHS_OWN = frozenset(vars(nn.Module()))
_CONTAINERS = (list, tuple, set, dict)
_DEPTH = 2
_FIRST_ITEMS = 8  # a container with no layer among these holds data, and may be very long


@dataclass(frozen=True, slots=True)
class Unregistered:
    """The trainable parameters in one container that have a gradient or an optimizer.

    Attributes:
        is_held: Whether an optimizer holds any of them all the same.
        is_evaluating: Whether their modules are in eval mode, as a fixed network for a loss is.
        changes: How often they have been changed in place.
        additions: How often their gradients have been, as by a backward pass that adds to them.
        is_bare: Whether all are plain tensors, which may be mere inputs that were kept.
    """

    container: str
    values: int
    is_held: bool
    is_evaluating: bool
    changes: int
    additions: int
    is_bare: bool = False


class LooseParameters(NamedReader[Unregistered]):
    """`found` is by the dotted name of the attribute. No tensor's values are read."""

    name = "unregistered parameters"

    def conclude(self) -> Tree:
        target, found = self.step.target, {}
        holders = [
            (join(name, key), value, items)
            for name, module in named_modules(target.model).items()
            for key, value in vars(module).items()
            if key not in _TORCHS_OWN and (isinstance(value, _CONTAINERS) or _is_loose(key, value))
            if (items := list(_layers_in(value, _DEPTH)))
        ]
        if not holders:
            return {}
        known = set(map(id, (target.model if target.root is None else target.root).parameters()))
        held = {id(p) for optimizer in target.optimizers for p in held_by(optimizer)}
        for name, container, items in holders:
            modules = [item for item in items if isinstance(item, nn.Module)]
            tensors = [item for item in items if isinstance(item, Tensor)]
            tensors += [parameter for module in modules for parameter in module.parameters()]
            lost = {
                id(p): p
                for p in tensors
                if id(p) not in known and p.requires_grad and p.is_leaf
                if p.grad is not None or id(p) in held
            }
            if lost:
                known.update(lost)
                found[name] = Unregistered(
                    "tensor" if isinstance(container, Tensor) else type(container).__name__,
                    sum(p.numel() for p in lost.values()),
                    not held.isdisjoint(lost),
                    bool(modules) and not any(module.training for module in modules),
                    sum(version_of(p) or 0 for p in lost.values()),
                    sum(version_of(p.grad) or 0 for p in lost.values() if p.grad is not None),
                    not any(isinstance(p, nn.Parameter) for p in lost.values()),
                )
        return found


def _is_loose(key: str, value: Any) -> bool:
    """Wrappers such as FSDP hide a `Parameter`, or a private tensor, on purpose."""
    return type(value) is Tensor and not key.startswith("_")


def _layers_in(value: Any, depth: int) -> Iterator[nn.Module | Tensor]:
    if isinstance(value, nn.Module | nn.Parameter):
        yield value
    elif isinstance(value, Tensor):
        # `nn.Parameter(...).to(device)` gives a plain copy, whose gradient goes to the original.
        if value.grad_fn is not None and value.grad_fn.name() == "ToCopyBackward0":
            value = getattr(value.grad_fn.next_functions[0][0], "variable", value)
        if value.requires_grad and value.is_leaf:
            yield value
    elif depth and isinstance(value, _CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        first = list(islice(items, _FIRST_ITEMS))
        if any(next(_layers_in(item, depth - 1), None) is not None for item in first):
            for item in items:
                yield from _layers_in(item, depth - 1)
