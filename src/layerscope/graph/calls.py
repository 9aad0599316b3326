"""Reading one call: its name, its inputs and settings, and what it writes to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from layerscope.graph.builder import dtype_name, shortened
from layerscope.hooks.structure import tensors_in
from layerscope.twin.calls import parameters_of

_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or")
) | {"__ixor__", "__ilshift__", "__irshift__", "__setitem__"}
_CHANGE_NO_VALUE = frozenset({"requires_grad_", "detach_", "share_memory_"})
_LONGEST_LIST = 8


def op_name(function: Any) -> str:
    """`conv2d`, `add_` or `getitem`; for a property such as `x.T`, its name."""
    name = getattr(function, "__name__", None) or getattr(function, "name", None)
    if name in ("__get__", "__set__"):
        name = getattr(function.__self__, "__name__", name)
    name = str(name or type(function).__name__).partition(".")[0]
    return name[2:-2] if name.startswith("__") and name.endswith("__") else name


def positional_names(function: Callable[..., Any]) -> list[str]:
    """The names of a function's or a module's positional parameters, as far as they are known."""
    return [each.name for each in parameters_of(function) if each.kind is not each.KEYWORD_ONLY]


def named_inputs(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments under the names that the signature gives them."""
    declared = positional_names(function)
    spare = (f"input_{i}" if i else "input" for i in range(len(declared), len(args)))
    return {**dict(zip([*declared, *spare], args, strict=False)), **kwargs}


def declared_writes(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call is about to change, going by torch's naming conventions."""
    name = getattr(function, "__name__", "").partition(".")[0]
    in_place = name.endswith("_") and not name.endswith("__") and name not in _CHANGE_NO_VALUE
    targets = [kwargs.get("out")]
    if in_place or name in _IN_PLACE_OPERATORS or kwargs.get("inplace"):
        targets.append(args[0] if args else next(iter(kwargs.values()), None))
    return [tensor for _, tensor in tensors_in(targets)]


def settings_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """A call's small, plain arguments, such as a stride or an axis. Never a tensor's values."""
    named = {key: _plain(value) for key, value in kwargs.items() if value is not None}
    settings = {key: shortened(text) for key, text in named.items() if text != "_"}
    positional = [_plain(value) for value in args]
    if any(text not in ("_", "None") for text in positional):
        settings["arguments"] = shortened(", ".join(positional))
    return settings


def _plain(value: Any) -> str:
    """A short value as source text, and `_` for anything else."""
    if value is None or isinstance(value, bool | int | float | complex | str):
        return repr(value)
    if value is Ellipsis:
        return "..."
    if isinstance(value, torch.dtype | torch.device):
        return dtype_name(value)
    if isinstance(value, slice):
        parts = ("" if p is None else _plain(p) for p in (value.start, value.stop, value.step))
        return ":".join(parts).removesuffix(":")
    if isinstance(value, tuple | list) and len(value) <= _LONGEST_LIST:
        items = [_plain(item) for item in value]
        return "_" if set(items) == {"_"} else f"({', '.join(items)})"
    return "_"
