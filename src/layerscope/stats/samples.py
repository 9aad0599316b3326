"""Copying a fixed sample of each of many tensors, to compare it with a later one."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from layerscope.stats import fused, placement
from layerscope.stats.rows import Integers
from layerscope.stats.self_check import check_gather
from layerscope.stats.transfer import OnDevice, upload
from layerscope.stats.values import flattened, in_memory_order

_LONGEST_RUN = 16  # neighbouring values in a sample: one cache line of float32
_VALUES_A_PLACE = 1024
_FEWEST_PLACES = 1024


@torch.no_grad()
def sample(tensors: Sequence[Tensor], limit: int) -> OnDevice:
    """At most `limit` values of each tensor, end to end. All have one device and one dtype.

    The positions depend only on a tensor's size, and `limit` is a power of two.
    """
    device, dtype, accelerators = tensors[0].device, tensors[0].dtype, placement.ACCELERATORS
    numels = list(map(Tensor.numel, tensors))
    if (
        accelerators.may_fuse(device)
        and dtype in fused.FLOATS
        and all(fused.can_read(tensor, device) for tensor in tensors)
    ):
        places = [_places(numel, limit) if numel > limit else None for numel in numels]
        gather = partial(fused.gather, tensors, np.minimum(numels, limit), places)
        if (found := accelerators.fuse(device, check_gather, {(dtype,)}, gather)) is not None:
            return OnDevice(found)
    uploaded: dict[int, Tensor] = {}
    parts = [
        in_memory_order(tensor) if numel <= limit else _spread_sample(tensor, limit, uploaded)
        for tensor, numel in zip(tensors, numels, strict=True)
    ]
    return OnDevice(torch.cat(flattened(parts)))


def positions(numel: int, limit: int) -> Integers:
    """Where in its memory a tensor of more than `limit` values is sampled."""
    places, run = _places(numel, limit)
    return (places[:, None] * run + np.arange(run)).ravel()


def _spread_sample(tensor: Tensor, size: int, uploaded: dict[int, Tensor]) -> Tensor:
    # Going by the order in memory saves a copy of a channels-last or transposed weight.
    ordered, numel = in_memory_order(tensor), tensor.numel()
    places, run = _places(numel, size)
    if numel not in uploaded:
        uploaded[numel] = upload(places, tensor.device)
    if ordered.is_contiguous():
        runs = ordered.as_strided((numel // run, run), (run, 1))
        return runs.index_select(0, uploaded[numel]).view(-1)
    where = uploaded[numel].unsqueeze(1) * run + torch.arange(run, device=tensor.device)
    return ordered.take(where).view(-1)


@lru_cache(maxsize=64)
def _places(numel: int, size: int) -> tuple[Integers, int]:
    """A run at a random place in each of many equal stretches: even strides would hit one column.

    Each place costs a cache miss, so a smaller tensor has fewer places and longer runs. Returns the
    places, counted in runs, and a run's length.
    """
    run = _LONGEST_RUN
    while run > 1 and (numel > _VALUES_A_PLACE * size // run or size // run < _FEWEST_PLACES):
        run //= 2
    places = size // run
    bounds = np.arange(places + 1, dtype=np.int64) * (numel // run) // places
    return np.random.default_rng(0).integers(bounds[:-1], bounds[1:]), run
