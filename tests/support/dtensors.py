"""DTensor and FSDP2, under one name on every version of torch that layerscope supports."""

import pytest
import torch
import torch.distributed.fsdp

if torch.__version__ >= "2.5":
    from torch.distributed import tensor as _tensors
else:
    from torch.distributed import _tensor as _tensors

DTensor, Replicate, Shard = _tensors.DTensor, _tensors.Replicate, _tensors.Shard
distribute_module, distribute_tensor = _tensors.distribute_module, _tensors.distribute_tensor

HAS_FSDP2 = torch.__version__ >= "2.6"
needs_fsdp2 = pytest.mark.skipif(not HAS_FSDP2, reason="FSDP2 needs a GPU before torch 2.6")


def fully_shard(module, **options):
    return torch.distributed.fsdp.fully_shard(module, **options)
