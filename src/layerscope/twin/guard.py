"""Standing between a twin and torch, so that nothing that it does reaches the training run."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from layerscope.compat import dispatch
from layerscope.errors import NoTwin
from layerscope.hooks.handles import is_muted
from layerscope.hooks.structure import map_tensors, storage_of, tensors_in

_BACKWARD_HOOKS = (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)
_EXPORTS = (Tensor.numpy, Tensor.__array__, Tensor.tolist)  # they pass no kernel
_ALONG_AXIS = ("index_select", "index_add", "index_copy", "index_reduce", "gather", "scatter")


class Guard:
    """The twin writes only to memory that its own operations have made.

    Before it writes to any other, such as a weight's, that memory is copied, and the twin's
    operations use the copy from then on. A collective, or a call of the live model, is refused.

    Args:
        live_modules: The ids of the modules that the twin is a copy of.

    Attributes:
        refusal: Why the twin has been stopped, even if the model has caught that exception.
    """

    def __init__(self, live_modules: Collection[int]) -> None:
        self.refusal: NoTwin | None = None
        self._live_modules = live_modules
        self._own = WeakIdKeyDictionary()  # storage -> True
        self._copies = WeakIdKeyDictionary()  # storage -> its copy

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._before_module),
            dispatch.kernel_mode(self._run_kernel, inside_subclasses=True),
            dispatch.FunctionMode(self._run_function),
        ):
            yield

    def _before_module(self, module: nn.Module, _: Any) -> None:
        if id(module) in self._live_modules and is_muted():
            self._refuse(
                f"the model reaches its own {type(module).__name__} through a class attribute or "
                "another global state, so a copy of it would run the live module."
            )

    def _run_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is Tensor.backward or function is torch.autograd.backward:
            self._refuse("the model calls backward(), which could change your gradients.")
        if function in _BACKWARD_HOOKS or function is Tensor.retain_grad:
            return RemovableHandle(OrderedDict())
        if function == Tensor.requires_grad.__set__ and args[0].requires_grad == args[1]:  # type: ignore[attr-defined]
            return None  # torch refuses this for the input of a receptive field, which is no leaf
        if function is torch.autograd.grad:
            kwargs = {**kwargs, "retain_graph": True}  # a receptive field needs the graph later
        elif function in _EXPORTS and self._shared_among([args[0]]):
            args = (args[0].clone(), *args[1:])
        return function(*args, **kwargs)

    def _run_kernel(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if dispatch.is_collective(kernel):
            self._refuse(
                "the model exchanges tensors with other ranks in its forward pass "
                f"({str(kernel).split('.')[1].strip('_')}), which one rank must not do alone. Use "
                "`layerscope inspect` on a checkpoint, or watch a part of the model with module=."
            )
        written = _tensors(dispatch.written_arguments(kernel, args, kwargs))
        shared = self._shared_among(written)
        if torch.Tag.inplace_view in getattr(kernel, "tags", ()):  # it changes no value
            if shared and "resize" in str(kernel):
                self._refuse("the model resizes a weight in its forward pass.")
            return kernel(*args, **kwargs)
        if getattr(kernel, "is_view", False):
            return kernel(*args, **kwargs)
        for storage in shared:
            if storage not in self._copies:
                self._copies[storage] = storage.clone()
        originals: dict[int, Tensor] = {}
        if self._copies:
            args, kwargs = map_tensors(lambda _, t: self._redirect(t, originals), (args, kwargs))
        _check_indices(kernel, args)
        result = kernel(*args, **kwargs)
        given = [storage_of(tensor) for tensor in _tensors((args, kwargs))]
        for made in map(storage_of, _tensors(result)):
            if made is not None and not any(made is other for other in given):
                self._own[made] = True
        if originals and written:  # an in-place operation returns the tensor that it was given
            return map_tensors(lambda _, tensor: originals.get(id(tensor), tensor), result)
        return result

    def _shared_among(self, tensors: list[Tensor]) -> list[UntypedStorage]:
        return [s for s in map(storage_of, tensors) if s is not None and s not in self._own]

    def _redirect(self, tensor: Tensor, originals: dict[int, Tensor]) -> Tensor:
        storage = storage_of(tensor)
        copy: UntypedStorage | None = None if storage is None else self._copies.get(storage)
        if copy is None:
            return tensor
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        moved = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(copy, *place)
        originals[id(moved)] = tensor
        return moved

    def _refuse(self, reason: str) -> NoReturn:
        self.refusal = NoTwin(reason)
        raise self.refusal


def _check_indices(kernel: Any, args: Sequence[Any]) -> None:
    """Raise `IndexError`, as the CPU's kernels do. On CUDA, a bad index would end the process."""
    if getattr(kernel, "namespace", "") != "aten":
        return
    name = kernel.overloadpacket.__name__.strip("_")
    for index, low, size in _ranges(name, args):
        if not index.is_meta and ((index < low) | (index >= size)).any():
            raise IndexError(f"an index is out of range for the size {size} in {name}")


def _ranges(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices, with its least valid value and the size of what it indexes."""
    if name.startswith(_ALONG_AXIS) and args[0].ndim:
        yield args[2], 0, args[0].shape[args[1]]
    elif name in ("embedding", "embedding_bag", "embedding_bag_forward_only", "embedding_renorm"):
        yield args[1], 0, len(args[0])
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield args[1][args[1] != args[4]], 0, args[0].shape[min(args[0].ndim - 1, 1)]
    elif name in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel()
    elif name in ("index", "index_put", "index_put_impl"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.ndim if is_mask else 1


def _tensors(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in tensors_in(value)]
