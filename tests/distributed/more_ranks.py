"""What three or four ranks do under torchrun. Each case leaves `<case>.<rank>.pt` for the tests.

The job runs on a back end of its own, "loopback", as others run on NCCL. So plain gloo can be kept
from connecting while the job's own collectives work.
"""

import os
import time
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel as DDP

import layerscope
from layerscope import probes
from layerscope.readings.ranks import group, meetings, peers
from tests.distributed.cases import fsdp2
from tests.support.fsdp2 import fully_shard
from tests.support.memory_sink import MemorySink
from tests.support.two_ranks import loss_of, network, sgd, twelve_rows

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def loopback(store, rank, size, timeout):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def train(wrap, *, counts=(4,), around=nullcontext, before_step=None, watchers=None, more=()):
    """One epoch for each of `counts`, which is this rank's number of batches in it."""
    model = wrap(network())
    optimizer, sink, error = sgd(model), MemorySink(), None
    chosen = [*probes.defaults(1), *more]
    is_watching = watchers is None or RANK in watchers
    with (
        layerscope.watch(model, optimizer, chosen, [sink]) if is_watching else nullcontext() as run
    ):
        try:
            for count in counts:
                with around(model):
                    for index, batch in enumerate(twelve_rows(count)):
                        loss = loss_of(model, batch.chunk(SIZE)[RANK])
                        loss.backward()
                        optimizer.step()
                        optimizer.zero_grad()
                        if before_step:
                            before_step(index)
                        if run:
                            run.step(loss)
        except RuntimeError as raised:
            error = str(raised)
    return {"sink": sink, "error": error}


def counted(wrap):
    """With `watch(model)` alone."""
    model, sink = wrap(network()), MemorySink()
    optimizer = sgd(model)
    with layerscope.watch(model, probes=probes.defaults(1), sinks=sink):
        for batch in twelve_rows():
            loss_of(model, batch.chunk(SIZE)[RANK]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return {"sink": sink, "error": None}


def sharded_stages():
    """Two ranks shard the first layers, and the others the rest. A copy stands in for sending."""
    net, sink = network(), MemorySink()
    groups = [dist.new_group(ranks) for ranks in ([0, 1], list(range(2, SIZE)))]
    parts = [net[:2], net[2:]]
    stage = fully_shard(parts[RANK > 1], mesh=DeviceMesh.from_group(groups[RANK > 1], "cpu"))
    optimizers = list(map(sgd, parts))
    with layerscope.watch(stage, optimizers[RANK > 1], probes.defaults(1), sink) as run:
        for batch in twelve_rows():
            loss = loss_of(lambda x: parts[1](parts[0](x)), batch)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            run.step(loss)
    return {"sink": sink, "error": None}


def wait_for(path):
    deadline = time.monotonic() + 200
    while not Path(path).exists() and time.monotonic() < deadline:
        time.sleep(0.02)


def late_once(wrap, name):
    """The last rank ends step 1 only once rank 0 has given up on it."""
    say = peers.Ranks._say_missed

    def hold_back(index):
        if RANK == SIZE - 1 and index == 1:
            wait_for(name)

    with mock.patch.object(peers.Ranks, "_say_missed", lambda r: Path(name).touch() or say(r)):
        return train(wrap, before_step=hold_back)


def stalled():
    """The last rank stands still in step 1 until the job's own timeout has ended the others."""
    own = dist.new_group(timeout=timedelta(seconds=8))

    def stall(index):
        if RANK == SIZE - 1 and index == 1:
            wait_for("timed out")
            raise RuntimeError("stalled")

    result = train(partial(DDP, process_group=own), before_step=stall)
    Path("timed out").touch()
    return result


class Slow(probes.Probe):
    """Takes far longer than the other ranks would wait, as a large model's extra passes do."""

    needs_example, every_rank = True, False

    def see_example(self, target, example):
        time.sleep(2 * peers.GRACE)


class Contrastive(torch.nn.Module):
    """Its forward pass gathers all ranks' features, as CLIP's does."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(1, 2, 3)

    def forward(self, x):
        mine = self.conv(x).flatten(1)
        everyone = [torch.empty_like(mine) for _ in range(SIZE)]
        dist.all_gather(everyone, mine.detach())
        return mine @ torch.cat(everyone).T


def contrastive():
    weights, sink = [], MemorySink()
    for is_watched in (False, True):
        torch.manual_seed(RANK)
        model = DDP(Contrastive())
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        watch = partial(layerscope.watch, model, optimizer, probes.defaults(erf=True), sink)
        with watch() if is_watched else nullcontext() as run:
            for batch in torch.randn(3, 2, 1, 6, 6):
                model(batch).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                if run:
                    run.step()
        weights.append(model.module.conv.weight.detach())
    return {"sink": sink, "weights": weights}


def without_gloo(ranks, *arguments, **options):
    names = {"GLOO_SOCKET_IFNAME": "no-such-card"} if RANK in ranks else {}
    group._on_back_end.clear()
    with mock.patch.dict(os.environ, names), mock.patch.object(group, "CONNECT_TIMEOUT", 2):
        return train(*arguments, **options)


UNEVEN = {"counts": [8 if RANK else 2, 4], "around": lambda model: model.join()}
CASES = {
    "ddp": partial(train, DDP),
    "sharded": partial(train, fsdp2),
    "sharded stages": sharded_stages,
    "sharded without gloo": partial(without_gloo, range(SIZE), fsdp2),
    "ddp without gloo on rank 1": partial(without_gloo, [1], DDP),
    "slow first step": partial(train, DDP, more=[Slow()]),
    "ddp late": partial(late_once, DDP, "ddp late"),
    "sharded late": partial(late_once, fsdp2, "sharded late"),
    "join": partial(train, DDP, **UNEVEN),
    "contrastive": contrastive,
    "stalled": stalled,
    "two watchers": partial(train, DDP, watchers=[0, 2]),
    "two watchers without gloo": partial(without_gloo, range(SIZE), DDP, watchers=[0, 2]),
    "ddp after some have watched alone": partial(train, DDP),
    "ddp counted": partial(counted, DDP),
    "sharded counted": partial(counted, fsdp2),
}

if __name__ == "__main__":
    dist.Backend.register_backend("loopback", loopback, devices=["cpu"])
    dist.init_process_group("loopback")
    verdicts, verdict = [], meetings.Meetings._verdict
    meetings.Meetings._verdict = lambda *given: verdicts.append(verdict(*given)) or verdicts[-1]
    for name, case in CASES.items():
        dist.all_reduce(torch.zeros(1))
        verdicts.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = case()
        ours = [str(w.message) for w in caught if w.category is layerscope.LayerscopeWarning]
        missed = sum(not found for found in verdicts)
        torch.save({**result, "warnings": ours, "missed": missed}, f"{name}.{RANK}.pt")
    dist.all_reduce(torch.zeros(1))
    dist.destroy_process_group()
