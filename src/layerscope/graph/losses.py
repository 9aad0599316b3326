"""Finding the loss function that an option names, and the part of a batch that it needs."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch import nn

from layerscope import errors
from layerscope.graph.calls import positional_names
from layerscope.hooks.names import unwrap

_USUAL_NAMES = ("criterion", "loss", "loss_fn")
_USUAL_KEYS = ("target", "targets", "label", "labels", "y")


def find_loss(name: str, model: nn.Module | None = None) -> Callable[..., Any]:
    """A submodule or method of `model`, or else an import path. A class is called to make one."""
    try:
        found = attrgetter(name)(None if model is None else unwrap(model))
    except AttributeError:
        try:
            found = pkgutil.resolve_name(name)
        except (AttributeError, ImportError, ValueError) as error:
            raise ValueError(
                f"loss={name!r} is neither an attribute of the model nor an import path such as "
                f"'torch.nn.functional.cross_entropy' ({errors.describe(error)})"
            ) from error
    if not callable(found):
        raise TypeError(f"loss={name!r} names a {type(found).__name__}, which cannot be called")
    return found() if isinstance(found, type) else found


def own_loss(model: nn.Module) -> nn.Module:
    """The one child of `model` that is a loss, going by its name or its class's."""
    found = {
        name: child
        for name, child in unwrap(model).named_children()
        if (type(child).__name__.endswith("Loss") or name in _USUAL_NAMES)
    }
    if len(found) != 1:
        held = f"several loss modules ({', '.join(found)})" if found else "no loss module"
        example = next(iter(found), "torch.nn.functional.cross_entropy")
        raise ValueError(f"the model holds {held}. Name the loss, as in loss={example!r}")
    return found.popitem()[1]


def find_target(loss: Callable[..., Any], batch: Any, key: str | int | None) -> Any:
    """The second argument for `loss`, or None if it takes the output alone."""
    parameters = positional_names(loss)
    if len(parameters) == 1:
        return None
    if batch is None:
        raise ValueError("the loss needs a target, and this training loop shows no batch")
    if key is not None:
        return _entry(batch, key)
    if parameters[1:2] == ["batch"]:
        return batch
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[1]
    for usual in _USUAL_KEYS:
        if usual in batch if isinstance(batch, Mapping) else hasattr(batch, usual):
            return _entry(batch, usual)
    raise ValueError(f"it is unclear where the target is in {_outline(batch)}; set target_key")


def _entry(batch: Any, key: str | int) -> Any:
    entry = batch
    try:
        for part in key.split(".") if isinstance(key, str) else [key]:
            if isinstance(entry, Sequence) and str(part).removeprefix("-").isdigit():
                entry = entry[int(part)]
            else:
                entry = entry[part] if isinstance(entry, Mapping) else getattr(entry, str(part))
    except (AttributeError, LookupError) as error:
        raise ValueError(f"target_key={key!r} is not in {_outline(batch)}") from error
    return entry


def _outline(batch: Any) -> str:
    if isinstance(batch, Mapping):
        return f"a batch with the keys {', '.join(map(str, batch))}"
    if isinstance(batch, Sequence):
        return f"a batch of {len(batch)} entries"
    return f"a batch of type {type(batch).__name__}"
