"""Reading how much memory the process, the model and each CUDA or MPS device hold."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from layerscope.compat.autograd import inner_tensors, sparse_parts
from layerscope.compat.distributed import is_partitioned
from layerscope.hooks.optimizers import with_inner
from layerscope.hooks.shards import local
from layerscope.hooks.structure import tensors_in
from layerscope.readings.ranks import Largest, Sum, Tree
from layerscope.readings.reader import Reader
from layerscope.readings.step import Step
from layerscope.readings.summary_batch import SummaryBatch

_CUDA_COUNTERS = {
    "cuda_alloc": ("allocated_bytes", "current"),
    "cuda_alloc_max": ("allocated_bytes", "peak"),
    "cuda_reserved": ("reserved_bytes", "current"),
    "cuda_reserved_max": ("reserved_bytes", "peak"),
}


class Memory(Reader):
    """Bytes by name, such as `rss` or `cuda_alloc/1`. It only reads counters, and resets none.

    Attributes:
        own: This rank's figures.
        fullest: The largest of each figure over the ranks; empty with a single rank.
    """

    name = "memory use"
    spans_stages = True

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self.own: dict[str, int] = {}
        self.fullest: dict[str, int] = {}
        self._gradients: dict[str, int] = {}

    def after_backward(self) -> None:
        for name, parameter in self.step.parameters().items():
            if parameter.grad is not None:
                self._gradients[name] = _bytes([parameter.grad])

    def before_update(self, optimizer: Optimizer) -> None:
        self.after_backward()

    def at_end(self, batch: SummaryBatch) -> None:
        if not self._gradients:
            self.after_backward()

    def conclude(self) -> Tree:
        self.own = self.figures()
        return {"ranks": Sum(1), "bytes": {name: Largest(n) for name, n in self.own.items()}}

    def merge(self, whole: Tree) -> None:
        if whole["ranks"].value > 1:
            self.fullest = {name: int(size.value) for name, size in whole["bytes"].items()}

    def figures(self) -> dict[str, int]:
        parameters = self.step.parameters().values()
        found = {"rss": process_memory().rss}
        if not any(map(is_partitioned, parameters)):
            found["parameters"] = _bytes(parameters)
        if self._gradients and not self.step.target.deepspeed:
            found["gradients"] = sum(self._gradients.values())
        if optimizers := self.step.target.optimizers:
            states = [list(each.state.values()) for o in optimizers for each in with_inner(o)]
            found["optimizer"] = _bytes({id(t): t for _, t in tensors_in(states)}.values())
        devices = [parameter.device for parameter in parameters]
        return {**found, **_cuda_figures(devices), **_mps_figures(devices)}


def process_memory() -> Any:
    import psutil  # here, so that the other probes run on a bare machine that lacks it

    return psutil.Process().memory_info()


def _bytes(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in map(local, tensors):
        if parts := inner_tensors(tensor):
            total += _bytes(parts)
        elif tensor.layout == torch.strided:
            total += tensor.numel() * tensor.element_size()
        elif tensor.is_sparse:
            total += _bytes(sparse_parts(tensor))
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            total += _bytes([tensor.crow_indices(), tensor.col_indices(), tensor.values()])
        else:
            total += _bytes([tensor.ccol_indices(), tensor.row_indices(), tensor.values()])
    return total


def _cuda_figures(devices: Iterable[torch.device]) -> dict[str, int]:
    """The model's own device has the plain names, and any other in use has its index appended."""
    if not torch.cuda.is_initialized():
        return {}
    indices = (device.index for device in devices if device.type == "cuda")
    main = next(indices, torch.cuda.current_device())
    figures = {}
    for index in dict.fromkeys([main, *range(torch.cuda.device_count())]):
        counters = torch.cuda.memory_stats_as_nested_dict(index)
        if counters and counters["reserved_bytes"]["all"]["peak"]:
            for name, (kind, moment) in _CUDA_COUNTERS.items():
                figures[name if index == main else f"{name}/{index}"] = counters[kind]["all"][
                    moment
                ]
    return figures


def _mps_figures(devices: Iterable[torch.device]) -> dict[str, int]:
    """What tensors hold, and what the driver has given the process. MPS keeps no peaks."""
    if not any(device.type == "mps" for device in devices):
        return {}
    return {
        "mps_alloc": torch.mps.current_allocated_memory(),
        "mps_reserved": torch.mps.driver_allocated_memory(),
    }
