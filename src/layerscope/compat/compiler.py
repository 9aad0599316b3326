"""Recognizing `torch.compile`'s work, for which torch has no public test.

A compiled module that is not recognized shows later, as hooks that never fire.
"""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn

from layerscope.compat.modules import children

COMPILED_CALL = "_compiled_call_impl"
"""Where `module.compile()` keeps the compiled call. Copies of a module leave it out."""
_ORIGINAL = "_torchdynamo_orig_callable"


def is_loaded() -> bool:
    """If not, nothing is compiled, and most of `torch.compiler` would take seconds to load it."""
    return "torch._dynamo" in sys.modules


def is_wrapper(module: nn.Module) -> bool:
    """Whether this is what `torch.compile(module)` returns."""
    return "_orig_mod" in children(module)


def is_compiled(module: nn.Module) -> bool:
    """Whether this very module's calls are compiled: by a wrapper, in place, or as `forward`."""
    return (
        is_wrapper(module)
        or vars(module).get(COMPILED_CALL) is not None
        or hasattr(getattr(module, "forward", None), _ORIGINAL)
    )


def compiled_methods(module: nn.Module) -> list[str]:
    """The attributes that hold compiled functions. Lightning compiles `training_step` too."""
    return [
        attribute
        for attribute, value in vars(module).items()
        if isinstance(value, FunctionType) and _ORIGINAL in vars(value)
    ]


def uncompiled(function: FunctionType) -> Any:
    """The callable that a compiled function was made from. None for any other function."""
    is_the_compilers = function.__globals__.get("__name__", "").startswith("torch._dynamo")
    return vars(function).get(_ORIGINAL) if is_the_compilers else None


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """A module's call with its hooks, which is what `module.compile()` compiles."""
    return module._call_impl


def is_between_graphs() -> bool:
    """Whether a compiled function is running this as plain Python."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def never_compile(*functions: Callable[..., Any], callees: bool = False) -> None:
    """Keep the compiler from taking these, when it meets them between two graphs, for its own.

    The public `torch.compiler.disable` would break a graph that meets one inside it, and takes
    seconds to load the compiler. With `callees`, what they call is not compiled either.
    """
    frames = torch._C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees else usual)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, strategy)


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, in the form that loads the compiler only at the first call."""
    return torch._disable_dynamo(function)


def while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """Have the compiler run `function` once, as it traces, and leave nothing of it in the graph.

    This is all that `torch.compiler.assume_constant_result` does, after it has loaded the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function
