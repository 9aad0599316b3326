"""FSDP2 that averages the gradients on gloo, in every supported release of torch."""

import torch
from torch.distributed import fsdp


def fully_shard(module, **options):
    """In torch 2.8, gloo sums where FSDP2 asks for an average. FSDP2 can divide by itself."""
    fsdp.fully_shard(module, **options)
    if torch.__version__ < "2.9":
        module.set_force_sum_reduction_for_comms(True)
    return module
