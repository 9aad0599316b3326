"""Collecting small results on their devices, to fetch them all in one transfer."""

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope.context.reader import Reader

if TYPE_CHECKING:
    from layerscope.context.step import Step


class Tray(Reader):
    """Shared by readers: they `put` until the step's end, and read in `conclude`."""

    name = "results from the device"

    def __init__(self, step: "Step") -> None:
        super().__init__(step)
        self._results: dict[int, Tensor] = {}
        self._fetched: dict[int, NDArray[np.floating]] = {}

    def put(self, *results: Tensor) -> None:
        """Add scalars or short vectors."""
        self._results.update((id(result), result) for result in results)

    def vector(self, result: Tensor) -> NDArray[np.floating]:
        if id(result) not in self._fetched:
            self._fetch()
        return self._fetched[id(result)]

    def number(self, result: Tensor) -> float:
        return float(self.vector(result)[0])

    def release(self) -> None:
        self._results.clear()

    def _fetch(self) -> None:
        by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for key, result in self._results.items():
            by_device[result.device][key] = result.reshape(-1)
        for results in by_device.values():
            # NumPy has no bfloat16, and autocast refuses to join it with float16.
            wide = [r if r.element_size() > 2 else r.float() for r in results.values()]
            joined, start = torch.cat(wide).cpu().numpy(), 0
            for key, result in results.items():
                self._fetched[key] = joined[start : start + result.numel()]
                start += result.numel()
