"""Recognizing compiled code, and running it eagerly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import nn

from layerscope.hooks.handles import Hooks, compiler_is_loaded
from layerscope.hooks.names import named_modules


def is_compiled(module: nn.Module) -> bool:
    """Whether this very module's calls go through `torch.compile`.

    torch has no public test. The three forms are the wrapper from `torch.compile(module)`,
    `module.compile()`, and a compiled function stored as `forward`, which is what Lightning does.
    A form that is missed shows later, as hooks that never fire.
    """
    state = vars(module)
    return (
        "_orig_mod" in module._modules
        or state.get("_compiled_call_impl") is not None
        or hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable")
    )


def compiled_names(model: nn.Module, root: nn.Module | None = None) -> set[str]:
    """The names of `model`'s modules that run inside compiled code, `root`'s included."""
    tops = filter(is_compiled, (model if root is None else root).modules())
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
    usual = "forward" if "_orig_mod" in top._modules else "_compiled_call_impl"
    for attribute in compiled_methods(top) or [usual]:
        hooks.around(top, attribute, call)


def compiled_methods(module: nn.Module) -> list[str]:
    """The attributes that hold compiled functions. Lightning compiles `training_step` too."""
    return [
        attribute
        for attribute, value in vars(module).items()
        if isinstance(value, FunctionType) and "_torchdynamo_orig_callable" in vars(value)
    ]


@contextmanager
def eagerly() -> Iterator[None]:
    """Run compiled code as plain Python, leaving its caches alone, where torch can."""
    possible = compiler_is_loaded() and can_run_eagerly()
    with torch.compiler.set_stance("force_eager") if possible else nullcontext():
        yield


def can_run_eagerly() -> bool:
    """Whether this is torch 2.6 or later."""
    return hasattr(torch.compiler, "set_stance")


def uncompile(module: nn.Module) -> None:
    """Where `eagerly` can do nothing, put the plain functions back. The caller undoes it."""
    for attribute in () if can_run_eagerly() else compiled_methods(module):
        vars(module)[attribute] = getattr(module, attribute)._torchdynamo_orig_callable


def while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """Have the compiler run `function` once, as it traces, and leave nothing of it in the graph.

    This is all that `torch.compiler.assume_constant_result` does, after it has loaded the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function
