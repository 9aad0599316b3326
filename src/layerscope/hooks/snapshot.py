"""Taking back what a forward pass does to Python objects and to tensors."""

import random
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import suppress
from functools import cache, partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerscope.hooks.structure import tensors_in

MOST_COPIED_BYTES = 2**25
_DEPTH = 5
_LONGEST_SEARCHED = 1_000  # the entries of a longer container are data, such as a vocabulary
_LONGEST_KEPT = 100_000
_SHARED_BY_THREADS = (threading.Thread, type(threading.Lock()), type(threading.RLock()))
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Snapshot:
    """The state that a model's forward pass can reach, except its buffers.

    What the model owns is put back whole: attributes, containers, random generators, and helper
    objects of the user's own classes. What only its hooks reach belongs to the rest of the program,
    so there a container is put back only if the pass has left a tensor in it.

    Tensors are copied from the smallest up, within `MOST_COPIED_BYTES`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._undo: list[Callable[[], object]] = []
        self._tensors: list[Tensor] = []
        modules = list(model.modules())
        self._seen = {id(each) for module in modules for each in (module, module._buffers)}
        self._is_owned = True
        for module in modules:
            self._visit(vars(module), _DEPTH)
        self._is_owned = False
        for module in modules:
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                self._visit_hook(hook, _DEPTH)
        room = MOST_COPIED_BYTES
        for tensor in sorted(self._tensors, key=lambda tensor: tensor.nbytes):
            room -= tensor.nbytes
            values = tensor.detach().clone() if room >= 0 else None
            self._undo.append(partial(_restore_tensor, tensor, tensor.data, values))

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _visit(self, value: Any, depth: int) -> None:
        if value is None or isinstance(value, str | int | float) or id(value) in self._seen:
            return
        if isinstance(value, FunctionType | MethodType | partial):
            if not self._is_owned:
                self._visit_hook(value, depth)
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if _is_plain(value):
                self._tensors.append(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._visit_container(value, depth)
        elif undo := _generator_undo(value):
            self._undo.append(undo)
        elif isinstance(value, np.ndarray):
            if self._is_owned and value.flags.writeable and value.size <= _LONGEST_KEPT:
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, nn.Module | SimpleNamespace) or _is_the_users(
            type(value).__module__
        ):
            self._visit_attributes(value, depth)

    def _visit_all(self, values: Iterable[Any], depth: int) -> None:
        for value in list(values) if depth > 0 else ():
            self._visit(value, depth - 1)

    def _visit_attributes(self, owner: Any, depth: int) -> None:
        state = getattr(owner, "__dict__", None)
        if isinstance(state, dict) and not any(
            isinstance(value, _SHARED_BY_THREADS) for value in list(state.values())
        ):
            self._visit(state, depth)

    def _visit_container(self, container: Any, depth: int) -> None:
        if len(container) > _LONGEST_KEPT:
            return
        entries = _entries(container)
        if not isinstance(container, tuple):
            self._undo.append(partial(_restore_container, container, entries, self._is_owned))
        if len(entries) <= _LONGEST_SEARCHED:
            self._visit_all((value for _, value in entries), depth)

    def _visit_hook(self, hook: Any, depth: int) -> None:
        if id(hook) in self._seen and isinstance(hook, FunctionType):
            return
        if isinstance(hook, partial):
            self._visit_all([hook.func, *hook.args, *hook.keywords.values()], depth)
        elif isinstance(hook, MethodType):
            self._visit_attributes(hook.__self__, depth)
            self._visit_all([hook.__func__], depth)
        elif isinstance(hook, FunctionType):
            self._seen.add(id(hook))
            self._visit_variables(hook, depth)
        elif not type(hook).__module__.startswith("layerscope."):
            self._visit_attributes(hook, depth)

    def _visit_variables(self, function: FunctionType, depth: int) -> None:
        space = function.__globals__
        values = list(function.__defaults__ or ())
        for name in function.__code__.co_names:
            if name in space and not isinstance(space[name], type | FunctionType):
                values.append(space[name])
                self._undo.append(partial(_restore_global, space, name, space[name]))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                values.append(cell.cell_contents)
                self._undo.append(partial(_restore_cell, cell, values[-1]))
        self._visit_all(values, depth)


@cache
def _is_the_users(module: str) -> bool:
    """A library's objects, such as a Trainer or a logger, may be changed by its threads."""
    if module.partition(".")[0] in ("layerscope", "builtins"):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (file is not None and not file.startswith(_INSTALLED))


def _generator_undo(value: Any) -> Callable[[], object] | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    return None


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    is_shared = tensor.is_cpu and tensor.is_shared()  # other processes may be training it
    return not (is_shared or tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _restore_tensor(tensor: Tensor, storage: Tensor, values: Tensor | None) -> None:
    """Through `.data`, so that a graph that has saved the tensor sees no change."""
    with suppress(RuntimeError):  # what cannot be compared or written has not been written either
        if not tensor.is_set_to(storage):
            tensor.data = storage
        if values is not None and not torch.equal(storage, values):
            storage.copy_(values)


def _entries(container: Any) -> list[tuple[Any, Any]]:
    items = container.items() if isinstance(container, dict) else ((None, v) for v in container)
    return list(items)


def _restore_container(container: Any, entries: list[tuple[Any, Any]], is_owned: bool) -> None:
    now = _entries(container)
    if [(id(k), id(v)) for k, v in now] == [(id(k), id(v)) for k, v in entries]:
        return
    known = {id(value) for _, value in entries}
    if not (is_owned or any(_has_tensor(value) for _, value in now if id(value) not in known)):
        return
    container.clear()
    if isinstance(container, MutableMapping):
        for key, value in entries:
            container[key] = value
    else:
        add = container.update if isinstance(container, set) else container.extend
        add(value for _, value in entries)


def _restore_global(space: dict[str, Any], name: str, value: Any) -> None:
    if space.get(name) is not value and _has_tensor(space.get(name)):
        space[name] = value


def _restore_cell(cell: CellType, value: Any) -> None:
    if cell.cell_contents is not value and _has_tensor(cell.cell_contents):
        cell.cell_contents = value


def _has_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or any(True for _ in tensors_in(value))
