"""`Twins`: throwaway copies of a model, for the passes that layerscope runs itself."""

import re
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from layerscope.errors import NoTwin
from layerscope.hooks.compiled import eagerly
from layerscope.hooks.handles import muted
from layerscope.hooks.names import devices_of
from layerscope.stats import is_plain
from layerscope.twin.copying import Copier
from layerscope.twin.guard import Guard
from layerscope.twin.randomness import GLOBAL_DRAWS, own_randomness

T = TypeVar("T")

Autocast = Mapping[str, torch.dtype]
"""The dtype of autocast for each type of device on which it is on."""

_IGNORE_OTHERS = ("ignore", re.compile("(?!layerscope: )"), Warning, None, 0)
_LARGEST_COPIED_BUFFER = 2**20  # running statistics are small; masks and tables do not change


class Twin:
    """A copy of a model in eval mode, which shares the weights' memory and nothing else."""

    def __init__(self, model: nn.Module, copier: Copier) -> None:
        self._copier = copier
        self.model = self.copy(model)

    def copy(self, value: T) -> T:
        """An input or a function for the twin. Where that refers to the model, it gets the twin."""
        try:
            made = self._copier.copy(value)
            self._copier.redirect_methods()
            return made
        except RecursionError:
            raise NoTwin(
                "the model or its input holds objects nested too deeply to copy."
            ) from None


@dataclass(frozen=True)
class Twins:
    """Makes twins of a model.

    >>> model = nn.BatchNorm1d(2)
    >>> with Twins(model).make() as twin:
    ...     twin.model.train()(twin.copy(torch.randn(8, 2))).shape
    torch.Size([8, 2])
    >>> model.running_mean
    tensor([0., 0.])

    Args:
        model: The live model, which is never called.
        autocast: The dtype for each type of device. None takes the autocast that is on now.
        buffers: By the name of a buffer, the values that it is to have in place of its own.
    """

    model: nn.Module
    autocast: Autocast | None = None
    buffers: Mapping[str, Tensor] = field(default_factory=dict)

    @contextmanager
    def make(self, *, frozen: bool = True) -> Iterator[Twin]:
        """A twin with the model's present weights. It may be run only inside the `with` block.

        Gradients are enabled there, also under `no_grad` or inference mode.

        Args:
            frozen: No weight of the twin needs a gradient, so that a pass keeps nothing for one.

        Raises:
            NoTwin: The twin has tried something that would reach the training run.
        """
        model = self.model
        autocast = autocast_now(model) if self.autocast is None else self.autocast
        with ExitStack() as stack:
            stack.enter_context(freeing_memory())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(muted())
            stack.enter_context(eagerly())
            # A profiled run would move the step at which TorchScript starts to fuse operations.
            stack.enter_context(torch.jit.optimized_execution(False))
            # The model has given its warnings in training. `catch_warnings` would repeat those.
            filters: Any = warnings.filters
            filters.insert(0, _IGNORE_OTHERS)
            stack.callback(filters.remove, _IGNORE_OTHERS)
            for kind in _autocast_kinds(model):
                mode = torch.autocast(kind, autocast.get(kind), kind in autocast, False)
                stack.enter_context(mode)
            copier = Copier(partial(_for_twin, self._own_buffers(), frozen), copy_modules=True)
            copier.copy(GLOBAL_DRAWS)  # for methods that name one after `from random import ...`
            twin, guard = Twin(model, copier), Guard(copier.modules)
            stack.enter_context(own_randomness(devices_of(model)))
            try:
                with guard.active():
                    yield twin
            except Exception:
                if guard.refusal is None:
                    raise
            if guard.refusal is not None:
                raise guard.refusal

    def _own_buffers(self) -> dict[int, Tensor]:
        """Copies of the small buffers, which even a kernel that torch does not see may write to."""
        return {
            id(buffer): self.buffers.get(name, buffer).detach().clone()
            for name, buffer in small_buffers(self.model).items()
        }


@contextmanager
def freeing_memory() -> Iterator[None]:
    """Empty the frames that an error has left, which hold the activations of a failed pass."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise


def small_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if not nn.parameter.is_lazy(buffer) and buffer.numel() <= _LARGEST_COPIED_BUFFER
    }


def autocast_now(model: nn.Module) -> Autocast:
    kinds = filter(torch.is_autocast_enabled, _autocast_kinds(model))
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


def _autocast_kinds(model: nn.Module) -> set[str]:
    return set(filter(torch.amp.is_autocast_available, (d.type for d in devices_of(model))))


def _for_twin(own: Mapping[int, Tensor], frozen: bool, tensor: Tensor) -> Tensor:
    """A tensor over the same memory, with no hook or gradient, and its own count of changes."""
    values = own.get(id(tensor), tensor)
    # The guard cannot see a sparse tensor's memory, and autograd refuses an inference tensor.
    values = values.detach().clone() if values.is_inference() else values.data
    if not is_plain(values):
        values = values.clone()
    if type(tensor) is nn.Parameter:
        values = nn.Parameter(values, requires_grad=False)
    elif type(values) is not type(tensor):
        values = values.as_subclass(type(tensor))
    is_frozen = frozen and isinstance(tensor, nn.Parameter)
    return values.requires_grad_(tensor.requires_grad and tensor.is_leaf and not is_frozen)
