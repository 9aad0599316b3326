"""Reducing a layer's output to one number for each of its units, without waiting for the device."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from layerscope.stats import fused, placement
from layerscope.stats.self_check import check_count_outside
from layerscope.stats.transfer import OnDevice

_CHUNK = 2**21


def highest(output: Tensor, axis: int) -> OnDevice:
    """Each unit's highest value. Torch's own kernel takes one launch and one read for it."""
    return OnDevice(output.amax(_others(output, axis)))


def count_outside(output: Tensor, axis: int, low: float, high: float) -> OnDevice:
    """Rows that add up to each unit's number of values at or below `low`, or at or above `high`."""
    device, dtype, accelerators = output.device, output.dtype, placement.ACCELERATORS
    low, high = _held_by(dtype, low), _held_by(dtype, high)
    if accelerators.may_fuse(device) and dtype in fused.FLOATS and fused.can_read(output, device):
        variant = {(dtype, fused.inner_size(output, axis) == 1)}
        count = partial(fused.count_outside, output, axis, low, high)
        if (found := accelerators.fuse(device, check_count_outside, variant, count)) is not None:
            return OnDevice(found)
    others = _others(output, axis)
    longest = max(others, key=output.size)
    chunks = output.split(max(_CHUNK * output.size(longest) // output.numel(), 1), longest)
    first, *rest = (chunk.le(low).logical_or_(chunk.ge(high)).sum(others) for chunk in chunks)
    return OnDevice(sum(rest, first).unsqueeze(0))


def _others(output: Tensor, axis: int) -> list[int]:
    return [index for index in range(output.ndim) if index != axis % output.ndim]


def _held_by(dtype: torch.dtype, bound: float) -> float:
    """The bound as a number of that dtype, so that it means the same on every path."""
    if dtype == torch.bfloat16:  # the upper half of a float32
        bits = np.array([bound], np.float32).view(np.uint32)
        return float(((bits + 0x8000) & 0xFFFF0000).view(np.float32)[0])
    return float(np.float16(bound) if dtype == torch.float16 else np.float32(bound))
