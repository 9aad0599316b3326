"""Taking back what a traced model writes to tensors that are older than the trace."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from layerscope.graph.flow import storage_of


class WriteGuard:
    """Copies a tensor's memory just before the first write, so a model that writes none costs none.

    Some models clamp, initialize or average their own parameters during the forward pass.
    """

    def __init__(self) -> None:
        self._safe = WeakIdKeyDictionary()  # storages that the trace made, or that have a copy
        self._undo: list[Callable[[], object]] = []

    def made(self, tensor: Tensor) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._safe[storage] = True

    def before(self, function: Any, args: Sequence[Any], targets: list[Tensor]) -> None:
        """`function` is about to run on `args`, and to write to `targets`."""
        if function == Tensor.data.__set__ and storage_of(args[0]) not in self._safe:  # type: ignore[attr-defined]
            self._undo.append(partial(setattr, args[0], "data", args[0].data))
        for tensor in targets:
            storage = storage_of(tensor)
            if storage is not None and storage not in self._safe and not tensor.is_meta:
                self._safe[storage] = True
                self._undo.append(partial(storage.copy_, storage.clone()))

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()
