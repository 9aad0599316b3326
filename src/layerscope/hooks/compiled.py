"""Recognizing compiled code, and running it eagerly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from layerscope.compat import compiler
from layerscope.hooks.handles import Hooks
from layerscope.hooks.names import named_modules


def compiled_names(model: nn.Module, root: nn.Module | None = None) -> set[str]:
    """The names of `model`'s modules that run inside compiled code, `root`'s included."""
    tops = filter(compiler.is_compiled, (model if root is None else root).modules())
    inside = {id(part) for top in tops for part in top.modules()}
    return {name for name, module in named_modules(model).items() if id(module) in inside}


def run_eagerly(hooks: Hooks, top: nn.Module, when: Callable[[], bool]) -> None:
    """Until `hooks` are removed, run a compiled module's calls eagerly if `when()` says so.

    The compiler's stance, which is global, is changed only for the length of each such call.
    """

    def call(compiled: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with eagerly() if when() else nullcontext():
            return compiled(*args, **kwargs)

    # A `forward` compiled in the class is stored nowhere.
    usual = "forward" if compiler.is_wrapper(top) else compiler.COMPILED_CALL
    for attribute in compiler.compiled_methods(top) or [usual]:
        hooks.around(top, attribute, call)


@contextmanager
def eagerly() -> Iterator[None]:
    """Run compiled code as plain Python, leaving its caches alone."""
    with torch.compiler.set_stance("force_eager") if compiler.is_loaded() else nullcontext():
        yield
