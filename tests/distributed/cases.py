"""What two gloo ranks do under torchrun. Each case leaves `<case>.<rank>.pt` for the tests."""

import os
import warnings
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import layerscope
from layerscope import probes
from layerscope.readings.ranks import group
from tests.distributed.activation_cases import on_each_rank
from tests.support.fsdp2 import fully_shard
from tests.support.memory_sink import MemorySink
from tests.support.two_ranks import WINDOW, batches, loss_of, network, sgd

RANK = int(os.environ["RANK"])


def fsdp2(model, **options):
    for index in (0, 2):
        fully_shard(model[index], **options)
    return fully_shard(model, **options)


def fsdp1(model, **options):
    options = {"use_orig_params": True, **options}
    model[0] = FullyShardedDataParallel(model[0], device_id=torch.device("cpu"), **options)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def tensor_parallel(model):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def partial_gradients(model):
    """Replicated weights on a sharded batch, whose gradients are sums that are still pending."""
    return distribute_module(
        model,
        init_device_mesh("cpu", (2,)),
        input_fn=lambda _, x, mesh: (distribute_tensor(x[0], mesh, [Shard(0)]),),
        output_fn=lambda _, y, mesh: y.redistribute(mesh, [Replicate()]).to_local(),
    )


def replicated_fsdp2(model):
    return fsdp2(model, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copy", "shard")))


def standard():
    return [
        *probes.defaults(2, exclude="optimizer"),
        probes.OptimizerStats(every_n_steps=2, states=True),
        probes.GradientHistograms(every_n_steps=2, group_depth=1, scale="log", prefix="grouped"),
    ]


class Breaks(probes.GradientHistograms):
    def plan(self, step):
        if RANK == 1:
            raise ZeroDivisionError("on purpose")
        super().plan(step)


class Stops(probes.StepProbe):
    def measure(self, step):
        if RANK == 1 and step.target.step == 1:
            step.target.stop()


def train(wrap, make_probes=standard, *, whole_batch=False, watching=True, each_step=None):
    model = wrap(network())
    optimizer, sink, steps = sgd(model), MemorySink(), 0
    ballast = torch.ones(RANK * 2**25)
    watch = layerscope.watch(model, optimizer, make_probes(), [sink]) if watching else nullcontext()
    with watch as monitor:
        losses = []
        for index, batch in enumerate(batches(None if whole_batch else RANK)):
            is_last = (index + 1) % WINDOW == 0
            skips_sync = not is_last and isinstance(model, DistributedDataParallel)
            with model.no_sync() if skips_sync else nullcontext():
                losses.append(loss_of(model, batch) / WINDOW)
                losses[-1].backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
                steps += 1
                if monitor:
                    monitor.step(sum(losses[-WINDOW:]))
                    if each_step:
                        each_step(monitor)
                    if monitor.should_stop:
                        break
    del ballast
    weights = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    return {"sink": sink, "steps": steps, "weights": [w.detach().clone() for w in weights]}


def exchanges():
    """Collectives of a run for a shallow and a deep model, and the most bytes that one carries."""
    sizes, counts = [], []
    run = group.Group._run
    group.Group._run = lambda *arguments: sizes.append(arguments[2].nbytes) or run(*arguments)
    for depth in (1, 8):
        wide = [nn.Linear(1, 512), *(nn.Linear(512, 512) for _ in range(depth)), nn.Linear(512, 1)]
        train(
            lambda model, wide=wide: fully_shard(nn.Sequential(model, *wide)),
            lambda: [probes.GradientHistograms(), probes.WeightStats()],
        )
        counts.append(len(sizes) - sum(counts))
    group.Group._run = run
    return {"counts": counts, "largest": max(sizes)}


def gradients(**options):
    return [probes.GradientHistograms(every_n_steps=2, **options), probes.MemoryUsage()]


def sample_next_on(chosen):
    return lambda monitor: RANK in chosen and monitor.current_step == 2 and monitor.sample_next()


def close_on_rank_1(monitor):
    if RANK == 1 and monitor.current_step == 1:
        monitor.close()


DDP = DistributedDataParallel
WRAPPERS = {
    "ddp": DDP,
    "ddp with bucket views": partial(DDP, gradient_as_bucket_view=True),
    "fsdp2": fsdp2,
    "fsdp2 replicated": replicated_fsdp2,
    "fsdp1": fsdp1,
    "fsdp1 without sharding": partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD),
}
CASES = {
    **{name: partial(train, wrap) for name, wrap in WRAPPERS.items()},
    **{
        f"{name} unwatched": partial(train, wrap, watching=False) for name, wrap in WRAPPERS.items()
    },
    "tensor parallel": partial(train, tensor_parallel, whole_batch=True),
    "partial gradients": partial(train, partial_gradients, whole_batch=True),
    "flat parameters": partial(train, partial(fsdp1, use_orig_params=False), gradients),
    "exchanges": exchanges,
    "activations": partial(on_each_rank, RANK),
    "probe fails on rank 1": partial(
        train, fsdp2, lambda: [Breaks(every_n_steps=2), probes.WeightStats(every_n_steps=2)]
    ),
    "probe off on rank 1": partial(train, fsdp2, partial(gradients, enabled=RANK == 0)),
    "sample_next on both": partial(train, fsdp2, gradients, each_step=sample_next_on({0, 1})),
    "sample_next on rank 0": partial(train, fsdp2, gradients, each_step=sample_next_on({0})),
    "ddp sample_next on rank 0": partial(train, DDP, gradients, each_step=sample_next_on({0})),
    "closed on rank 1": partial(train, DDP, gradients, each_step=close_on_rank_1),
    "stop on rank 1": partial(train, DDP, lambda: [Stops(every_n_steps=1)]),
    "only rank 0 watches": partial(train, DDP, gradients, watching=RANK == 0),
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, case in CASES.items():
        dist.barrier()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = case()
        ours = [str(w.message) for w in caught if w.category is layerscope.LayerscopeWarning]
        torch.save({**result, "warnings": ours}, f"{name}.{RANK}.pt")
    dist.destroy_process_group()
