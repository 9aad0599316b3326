"""What `nn.Module` and its wrappers keep under private names."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

WRAPPED_AS = ("_forward_module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
"""Where Fabric, `torch.compile`, FSDP and the checkpoint wrapper keep the user's module.

If a name changes, it shows as one more part in the names of that module's tensors.
"""
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOK_TABLES = ("_backward_pre_hooks", "_backward_hooks")
EXTRA_STATE = "_extra_state"
"""The last part of the key under which a state dict has what `get_extra_state` returned."""

_OUR_HOOK_TABLES = (
    *FORWARD_HOOK_TABLES,
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Like this and the next two, torch's public iterators are several times slower."""
    return module._modules


def own_parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._buffers


def has_forward(module: nn.Module) -> bool:
    """False if it has only the `forward` of torch's or Lightning's base class, which raises."""
    name = getattr(module.forward, "__qualname__", "")
    return name not in ("_forward_unimplemented", "LightningModule.forward")


def copy_versions(source: Any, target: Any) -> None:
    """Give a state dict the module versions of another. Without them, torch assumes old ones."""
    target._metadata = getattr(source, "_metadata", None)


def running_module() -> nn.Module | None:
    """The innermost module whose call is running in this thread, found by that call's frame.

    torch keeps no such record.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    found = None if frame is None else frame.f_locals.get("self")
    return found if isinstance(found, nn.Module) else None


def conceal_hook(module: nn.Module, handle: RemovableHandle) -> list[Callable[[], object]]:
    """Hide a module's new hook from copies and from the compiler. Returns the calls that undo it.

    torch copies and pickles hooks with their module. And compiled code is guarded on the keys of
    the hooks that it has met, while torch never gives out a key twice: each sampled step would
    cost a compile, until torch gives up and runs the model eagerly, with other bits. So the hook
    gets a negative key, which is the same each time.
    """
    tables = [getattr(module, name) for name in _OUR_HOOK_TABLES]
    tables = [table for table in tables if isinstance(table, OrderedDict) and handle.id in table]
    undo: list[Callable[[], object]] = [handle.remove]
    key = next(key for key in count(-1, -1) if not any(key in table for table in tables))
    for table in tables:
        table[key] = table.pop(handle.id)
        vars(table).update(
            __reduce_ex__=partial(_reduced, table),
            values=partial(_values, table),
            items=partial(_items, table),
        )
        undo.append(partial(_remove, table, key))
    return undo


def concealed_pre_hooks(module: nn.Module) -> list[Any]:
    """layerscope's own hooks before a module's call."""
    return [hook for key, hook in module._forward_pre_hooks.items() if key < 0]


def _visible(table: Any) -> list[tuple[int, Any]]:
    return [(key, hook) for key, hook in table.items() if key >= 0]


def _reduced(table: Any, protocol: int) -> tuple[Any, ...]:
    """pickle and copy look this up on the instance, so the table can stay the same object."""
    return OrderedDict, (), None, None, iter(_visible(table))


def _values(table: Any) -> list[Any]:
    """TorchScript compiles the hooks that it finds here. A module's call reads `items`."""
    return [hook for _, hook in _visible(table)]


def _items(table: Any) -> list[tuple[int, Any]]:
    """A copy, since after an error in `forward` torch calls the hooks while it walks the table.

    A hook that added or removed one would replace the user's error with "OrderedDict mutated".
    """
    return list(OrderedDict.items(table))


def _remove(table: Any, key: int) -> None:
    table.pop(key, None)
    if len(_visible(table)) == len(table):
        vars(table).clear()
