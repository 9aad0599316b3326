"""Copying a few evenly spaced rows of a tensor, to be studied on the host."""

import torch
from torch import Tensor

from layerscope.compat.autograd import inner_tensors
from layerscope.compat.checkpoints import outside_selective_checkpoint
from layerscope.compat.distributed import is_dtensor
from layerscope.diagnostics.readers.value_ranges import measurable
from layerscope.readings.logits import evenly
from layerscope.stats import OnDevice

_FEWEST_ROWS, _MOST_ROWS = 4, 256


def has_rows(value: object) -> bool:
    """Whether this is a whole, dense tensor of floating-point values."""
    is_whole = isinstance(value, Tensor) and not (is_dtensor(value) or inner_tensors(value))
    return is_whole and any(tensor.dim() for _, tensor in measurable(value))


def sample_rows(tensor: Tensor, axis: int, values: int) -> OnDevice:
    """A matrix of about so many values, whose columns are `axis`. The rows depend on the shape."""
    with outside_selective_checkpoint():
        part = tensor.detach().movedim(axis, -1)
        most = min(max(values // part.size(-1), _FEWEST_ROWS), _MOST_ROWS)
        for dim, size in enumerate(part.shape[:-1]):
            picked = evenly(size, most)
            part = torch.ops.aten.slice(part, dim, picked.start, picked.stop, picked.step)
            most //= part.size(dim)
        return OnDevice(part.clone(memory_format=torch.contiguous_format).view(-1, part.size(-1)))
