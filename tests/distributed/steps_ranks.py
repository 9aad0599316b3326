"""Two gloo ranks take half of each batch, under torchrun. Rank 0 leaves `found.pt`."""

import math
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

import layerscope
from layerscope import probes
from layerscope.readings.ranks import tables
from tests.support.fsdp2 import fully_shard
from tests.support.memory_sink import MemorySink
from tests.support.two_ranks import batches, loss_of, network, sgd

TAGS = ("steps/loss", "steps/gradient_norm", "steps/weight_norm")


def fsdp1(net):
    return FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)


def train(wrap, bad_step=None):
    model, sink, merging = wrap(network()), MemorySink(), set()
    optimizer, merge = sgd(model), tables.merge
    chosen = [probes.StepRecorder(every_n_steps=5), probes.Diagnostics(every_n_steps=5)]

    def noting(*arguments):
        merging.add(monitor.current_step)
        return merge(*arguments)

    with (
        mock.patch.object(tables, "merge", noting),
        layerscope.watch(model, optimizer, chosen, sink) as monitor,
    ):
        for step, batch in enumerate(batches(dist.get_rank())):
            is_bad = step == bad_step and dist.get_rank() == 1
            loss = loss_of(model, batch * (math.nan if is_bad else 1))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.step(loss)
    findings = [(each.kind, each.where, each.step) for each in monitor.findings]
    return {tag: sink.scalars(tag) for tag in TAGS}, sorted(merging), findings


if __name__ == "__main__":
    dist.init_process_group("gloo")
    wraps = [DistributedDataParallel, fsdp1, fully_shard]
    warnings.simplefilter("error", layerscope.LayerscopeWarning)
    sound = [train(wrap) for wrap in wraps]
    warnings.simplefilter("ignore", layerscope.LayerscopeWarning)
    sick = [train(wrap, bad_step=bad)[2] for wrap in wraps for bad in (2, 6)]
    if dist.get_rank() == 0:
        torch.save((sound, sick), "found.pt")
    dist.destroy_process_group()
