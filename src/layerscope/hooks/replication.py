"""Which of a model's parameters DistributedDataParallel is to keep the same on all ranks."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from layerscope.compat.distributed import communication_hooks


def promised_by(modules: Iterable[nn.Module | None]) -> set[int]:
    """Their ids. None in a wrapper over some ranks only, or in one that takes local steps."""
    return {
        id(parameter)
        for wrapper in modules
        if isinstance(wrapper, DistributedDataParallel) and _syncs_every_step(wrapper)
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }


def _syncs_every_step(wrapper: DistributedDataParallel) -> bool:
    """Not if its last call was under `no_sync()`, which is how local SGD is written."""
    is_local = any("local" in name.lower() for name in communication_hooks(wrapper))
    is_everyone = wrapper.process_group.size() == dist.get_world_size()
    return is_everyone and wrapper.require_forward_param_sync and not is_local
