"""Two gloo ranks take half a batch each, under torchrun. Rank 0 leaves `found.pt`."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from layerscope import probes
from tests.support.attention import Net, one_step, truth_of


def sharded(net):
    for block in net.blocks:
        fully_shard(block)
    return fully_shard(net)


def found_and_true(wrap):
    torch.manual_seed(0)
    net, batch = Net(), torch.randn(2, 3, 5, 8) * torch.tensor([1, 4]).view(2, 1, 1, 1)
    truth, model = truth_of(net, batch.flatten(0, 1)), wrap(net)
    sink = one_step(model, lambda: model(batch[dist.get_rank()]).sum(), probes.defaults())
    return {tag: sink.scalars(tag).get(0) for tag in truth}, truth


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = [found_and_true(wrap) for wrap in (DistributedDataParallel, sharded)]
    if dist.get_rank() == 0:
        torch.save(results, "found.pt")
    dist.destroy_process_group()
