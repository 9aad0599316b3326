"""Running a model so that training cannot tell."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import numpy as np
import torch
from torch import nn

from layerscope.hooks.compiled import eagerly, uncompile
from layerscope.hooks.handles import muted
from layerscope.hooks.snapshot import Snapshot


@contextmanager
def undisturbed(model: nn.Module, *, grad: bool = False) -> Iterator[None]:
    """Run `model` eagerly in eval mode, then put back its state and every RNG.

    Gradients are enabled or not as `grad` says, also under `no_grad` or inference mode. Use
    `torch.autograd.grad` inside, since `backward` would write to `.grad`.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(muted())
        stack.enter_context(eagerly())
        stack.enter_context(same_randomness(model))
        for kind in {device.type for device in devices_of(model)}:
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        stack.callback(Snapshot(model).restore)
        for module in model.modules():
            stack.enter_context(_borrowed(module))
        yield


@contextmanager
def same_randomness(model: nn.Module) -> Iterator[None]:
    """Put back Python's, NumPy's and torch's generators, on the CPU and the model's devices."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices_of(model):
            backend = getattr(torch, device.type, None)
            if backend is not None and hasattr(backend, "get_rng_state"):
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


def devices_of(model: nn.Module) -> list[torch.device]:
    """The devices of a model's tensors, in order of first use; the CPU if it has none."""
    tensors = chain(model.parameters(), model.buffers())
    return list(dict.fromkeys(tensor.device for tensor in tensors)) or [torch.device("cpu")]


@contextmanager
def _borrowed(module: nn.Module) -> Iterator[None]:
    """Put one module in eval mode, on copies of its buffers.

    The flag is set directly, because an overridden `train()` can do more, such as merging an
    adapter into its weight.
    """
    if getattr(module, "has_uninitialized_params", bool)():
        raise ValueError(
            f"{type(module).__name__} has no weights yet, and running it would create them. "
            "Run the model on a batch first."
        )
    training = module.training
    buffers = dict(module._buffers.items())
    try:
        module.training = False
        uncompile(module)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.max_norm = None  # a lookup would rescale the weight in place
        if isinstance(module, nn.parallel.DistributedDataParallel):
            vars(module)["forward"] = module.module  # its own would wait for the other ranks
        for name, buffer in buffers.items():
            if buffer is not None:
                module._buffers[name] = buffer.detach().clone()
        yield
    finally:
        module.training = training
        for name in set(module._buffers.keys()) - set(buffers):
            del module._buffers[name]
        for name, buffer in buffers.items():
            module._buffers[name] = buffer
