"""One step of ActivationStats and `track` on each rank, for `cases.py`."""

import warnings

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import layerscope
from layerscope import probes
from tests.support.memory_sink import MemorySink
from tests.support.two_ranks import batches, network


def summed(model, batch):
    """A sum, so that an example's gradient is the same on any number of ranks."""
    return layerscope.track("output", model(batch)).square().sum()


def watched(model, batch, **options):
    sink, chosen = MemorySink(), probes.ActivationStats(**options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with layerscope.watch(model, probes=chosen, sinks=sink) as monitor:
            summed(model, batch).backward()
            monitor.step()
    return sink, [str(w.message) for w in caught if w.category is layerscope.LayerscopeWarning]


class Routed(nn.Module):
    """Each rank's input wakes one unit of three, and only rank 1 uses the expert."""

    def __init__(self):
        super().__init__()
        self.scale, self.relu, self.expert = nn.Parameter(torch.ones(3)), nn.ReLU(), nn.Identity()

    def forward(self, x):
        hidden = self.relu(x * self.scale)
        return self.expert(hidden) if x[0, 1] else hidden


def on_each_rank(rank):
    mesh, whole = init_device_mesh("cpu", (2,)), batches()[0]

    def spread(placement, shard_weight=None):
        return distribute_module(
            network(),
            mesh,
            shard_weight,
            input_fn=lambda _, x, mesh: (distribute_tensor(x[0], mesh, [placement]),),
        )

    def split_sum(name, module, mesh):
        if name == "2":
            module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(1)]))

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return {
        "ddp": watched(DistributedDataParallel(network()), batches(rank)[0]),
        "sharded": watched(spread(Shard(0)), whole),
        "replicated": watched(spread(Replicate()), whole),
        "partial": watched(spread(Replicate(), split_sum), whole),
        "tensor parallel": watched(parallelize_module(network(), mesh, plan), whole),
        "routed": watched(DistributedDataParallel(Routed()), torch.eye(3)[[rank]], stats="dead"),
    }
