"""Drawing random numbers without touching the generators that training draws from.

Seeding those and restoring them afterwards would not do, since a loader's thread may draw from them
in between. So this thread is given other generators.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from layerscope.compat import dispatch
from layerscope.hooks.structure import tensors_in

_KINDS = {random: random.Random, np.random: np.random.RandomState}
_own: ContextVar[dict[ModuleType, Any] | None] = ContextVar("layerscope_generators", default=None)
_uses_elsewhere: Counter[ModuleType] = Counter()

GLOBAL_DRAWS = [getattr(m, name) for m in _KINDS for name in m.__all__ if hasattr(_KINDS[m], name)]
"""The functions, such as `random.uniform`, that draw from Python's or NumPy's global generator."""


class _Redirecting(ModuleType):
    """For a while, the class of `random` and `numpy.random`. Other threads see no change."""

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(_KINDS[self], name):
            if (own := _own.get()) is not None:
                return getattr(own[self], name)
            _uses_elsewhere[self] += 1
        return super().__getattribute__(name)


@contextmanager
def own_randomness(devices: Sequence[torch.device] = (), seed: int = 0) -> Iterator[None]:
    """Inside, this thread draws from new generators that start from `seed`."""
    with ExitStack() as stack:
        stack.callback(_own.reset, _own.set({m: kind(seed) for m, kind in _KINDS.items()}))
        for module in _KINDS:
            stack.callback(setattr, module, "__class__", type(module))
            module.__class__ = _Redirecting
        generator_on = cache(lambda device: torch.Generator(device).manual_seed(seed))
        stack.enter_context(dispatch.kernel_mode(partial(_draw, generator_on)))
        stack.callback(_undo_seeding, torch.get_rng_state())
        for device in devices:  # an accelerator's dropout and attention take no generator
            backend = getattr(torch, device.type, None)
            if device.type == "cuda":
                # Setting this generator's state would make cuDNN seed its dropout again, which
                # changes training. Swapping the state for another one does not.
                generator = torch.cuda.default_generators[device.index]
                stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
                generator.graphsafe_set_state(generator_on(device))
            elif backend is not None and hasattr(backend, "get_rng_state"):
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextmanager
def stray_draws_undone(seed: int) -> Iterator[None]:
    """`own_randomness` for a dataset, whose `from random import choice` gets round that.

    Such draws are taken back, unless another thread has drawn in between.
    """
    accessors: dict[ModuleType, Any] = {
        random: (random.getstate, random.setstate),
        np.random: (np.random.get_state, np.random.set_state),
    }
    with own_randomness(seed=seed):
        uses, states = _uses_elsewhere.copy(), {m: get() for m, (get, _) in accessors.items()}
        try:
            yield
        finally:
            for module, (_, restore) in accessors.items():
                if _uses_elsewhere[module] == uses[module]:
                    restore(states[module])


def _draw(generator_on: Callable[..., Any], kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_random = torch.Tag.nondeterministic_seeded in getattr(kernel, "tags", ())
    if not is_random or any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
        return kernel(*args, **kwargs)
    given = (tensor.device for _, tensor in tensors_in(args))
    device = kwargs.get("device") or next(given, torch.device("cpu"))
    if device.type != "meta" and (overload := dispatch.with_generator(kernel)):
        return overload(*args, **kwargs | {"generator": generator_on(device)})
    # In older releases `rand_like` has no such overload. The CPU's attention never draws.
    with torch.random.fork_rng([], enabled=device.type == "cpu" and "attention" not in str(kernel)):
        return kernel(*args, **kwargs)


def _undo_seeding(before: torch.Tensor) -> None:
    """`torch.manual_seed` passes no kernel. It shows as a generator that nothing has drawn from."""
    now, fresh = torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed())
    if not now.equal(before) and now.equal(fresh.get_state()):
        torch.set_rng_state(before)
