"""Keeping what autograd saves for a backward pass out of memory."""

import shutil
import tempfile
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from layerscope.hooks.structure import storage_of
from layerscope.twin.calls import Misuse


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """While it is entered, saved activations go to `file`. With none they come back as zeros.

    Attributes:
        elements: How many values have been saved.
    """

    def __init__(self, model: nn.Module, file: IO[bytes] | None = None) -> None:
        super().__init__(self._pack, self._unpack)
        self.elements = 0
        self._file = file
        self._staying = {None, *map(storage_of, model.parameters())}  # None: as a sparse tensor's

    def _pack(self, tensor: Tensor) -> Any:
        tensor = tensor.detach()
        if type(tensor) is not Tensor or storage_of(tensor) in self._staying:
            return tensor
        self.elements += tensor.numel()
        place = 0
        if self._file is not None:
            place = self._file.seek(0, 2)
            if shutil.disk_usage(tempfile.gettempdir()).free < place + 2 * tensor.nbytes:
                raise Misuse(
                    "one pass needs more memory than a training step, and more than half of the "
                    "free space for temporary files. Pass data= with fewer or smaller examples."
                )
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
            self._file.write(values.view(-1).view(torch.uint8).numpy().data)
        return place, torch.empty_like(tensor, device="meta"), tensor.device

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        place, form, device = packed
        tensor = torch.zeros_like(form, device=device)
        if self._file is not None and tensor.numel():
            self._file.seek(place)
            stored = torch.from_numpy(np.fromfile(self._file, np.uint8, tensor.nbytes))
            tensor.copy_(stored.view(tensor.dtype).view(tensor.shape))
        return tensor
