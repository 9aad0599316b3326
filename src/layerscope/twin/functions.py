"""Copying a function with the variables that it uses, which `copy.deepcopy` never does."""

import dis
import sys
import sysconfig
from collections.abc import Callable
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from layerscope.compat import compiler

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def copy_function(
    function: FunctionType, copy: Callable[[Any], Any], copies: dict[int, Any], *, is_hook: bool
) -> Any:
    """With its own copies of its variables, so that what it collects stays there.

    An installed library's global variables stay shared, except for those of its hooks. A function
    with no state stays itself, since code may compare it, as in `act is F.relu`.

    Args:
        copies: The copies that have been made so far, by the id of the original.
    """
    code, space = function.__code__, function.__globals__
    if (original := compiler.uncompiled(function)) is not None:
        return copy(original)
    if _is_ours(function) and hasattr(function, "__wrapped__"):  # see `Hooks.around`
        return copy(function.__wrapped__)
    names = _global_names(function) if is_hook or not _is_installed(function) else []
    if not is_hook and _is_installed(function) and _is_importable(function):
        return function
    cells = function.__closure__ or ()
    new_cells = [cell for cell in cells if id(cell) not in copies]
    copies.update({id(cell): CellType() for cell in new_cells})
    own_space = copies.setdefault(id(space), dict(space)) if names else space
    own_cells = tuple(copies[id(cell)] for cell in cells)
    made = copies[id(function)] = FunctionType(code, own_space, closure=own_cells)
    for cell in new_cells:
        if cell != CellType():  # it has a value
            copies[id(cell)].cell_contents = copy(cell.cell_contents)
    own_space.update({name: copy(space[name]) for name in names})
    made.__defaults__, made.__kwdefaults__ = copy((function.__defaults__, function.__kwdefaults__))
    rebinds = any(each.opname == "STORE_GLOBAL" for each in _global_uses(code))
    has_state = cells or rebinds or made.__defaults__ is not function.__defaults__
    if not has_state and all(own_space[name] is space[name] for name in names):
        return function
    vars(made).update(copy(vars(function)))
    return made


def methods_using(kind: type, copies: dict[int, Any]) -> dict[str, FunctionType]:
    """The methods of a user's class that name a copied global variable, made to use the copy.

    Otherwise `self.mode is FULL` would be false in a twin, and `forward` would not find what a
    hook has left in a global dict. Other global variables stay shared.
    """
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    found = {}
    for name, method in members.items():
        if isinstance(method, FunctionType) and not _is_installed(method):
            space = method.__globals__
            own = {key: copies.get(id(space[key]), space[key]) for key in _global_names(method)}
            if any(value is not space[key] for key, value in own.items()):
                found[name] = FunctionType(
                    method.__code__, space | own, name, method.__defaults__, method.__closure__
                )
                found[name].__kwdefaults__ = method.__kwdefaults__
    return found


def _is_ours(function: FunctionType) -> bool:
    return function.__globals__.get("__name__", "").startswith("layerscope.")


def _is_installed(function: FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_INSTALLED) or _is_ours(function)


def _is_importable(function: FunctionType) -> bool:
    return getattr(sys.modules.get(function.__module__), function.__name__, None) is function


def _global_names(function: FunctionType) -> list[str]:
    used = (each.argval for each in _global_uses(function.__code__))
    return [name for name in dict.fromkeys(used) if name in function.__globals__]


@lru_cache(maxsize=1024)
def _global_uses(code: CodeType) -> list[dis.Instruction]:
    """Also those of the functions and comprehensions that are defined inside."""
    found = [each for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found += _global_uses(inner)
    return found
