"""Checking a kernel's indices before it runs. On CUDA, one out of range would end the process."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_ALONG_AXIS = ("index_select", "index_add", "index_copy", "index_reduce", "gather", "scatter")


def check_indices(kernel: Any, args: Sequence[Any]) -> None:
    """Raise `IndexError`, as the CPU's kernels do."""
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
