"""Seeing every torch operation that the current thread runs."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


@contextmanager
def intercepted(handler: Handler) -> Iterator[None]:
    """Have `handler(function, args, kwargs)` run each operation.

    It gets the functions that Python code calls, under the names that their author wrote, and also
    the kernels below them. Only the kernels show what TorchScript and C++ code do.
    """
    with _Functions(handler), _kernels(handler):
        yield


class _Functions(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _room_for(func):
            return self._handler(func, args, kwargs or {})


def _room_for(function: Any) -> AbstractContextManager[Any]:
    """In torch 2.4, `cond` and its kin refuse to run under a dispatch mode that they do not know.

    Each is one node, so the kernels inside it need not be seen.
    """
    dispatch = sys.modules.get("torch.utils._python_dispatch")
    if dispatch is None or hasattr(dispatch.TorchDispatchMode, "supports_higher_order_operators"):
        return nullcontext()
    is_higher_order = isinstance(function, torch._ops.HigherOrderOperator)
    return dispatch._disable_current_modes() if is_higher_order else nullcontext()


def _kernels(handler: Handler) -> AbstractContextManager[Any]:
    """torch documents dispatch modes but keeps their base class in a private module.

    Without it, what TorchScript computes enters the graph as a constant.
    """
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError:
        return nullcontext()

    class Kernels(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handler(func, args, kwargs or {})

    return Kernels()
