"""Reading a few batches from the user's data, so that a later pass over it cannot tell."""

import copy
import dataclasses
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from layerscope.errors import DoesNotFit
from layerscope.twin.randomness import stray_draws_undone

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_DATASET_BATCH_SIZE = 8


def check_data(name: str, data: object) -> None:
    """Raise unless `batches_of` can read `data`."""
    readable = isinstance(data, Iterable | Dataset) or callable(data) or _is_one_batch(data)
    if not readable or isinstance(data, str | bytes | nn.Module):
        raise TypeError(
            f"{name} must be a loader, a dataset, a list of batches, one batch, or a function "
            f"that returns one of these; got {type(data).__name__}"
        )


def batches_of(data: Any) -> Iterator[Any]:
    """The batches in `data`: the same ones each time, whatever the global generators hold."""
    batches, is_stored = _read(data), isinstance(data, tuple | list) or _is_one_batch(data)
    for seed in itertools.count():
        with nullcontext() if is_stored else stray_draws_undone(seed):
            taken = list(itertools.islice(batches, 1))
        if not taken:
            return
        yield taken.pop()


def _read(data: Any) -> Iterator[Any]:
    if callable(data) and not isinstance(data, Iterable | Dataset):
        data = data()
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size=_DATASET_BATCH_SIZE)
    if _is_one_batch(data):
        data = [data]
    elif not isinstance(data, Iterator):
        data = _own_copy(data)
    for batch in data:
        yield torch.tensor(batch) if isinstance(batch, np.ndarray) else batch


def _is_one_batch(data: object) -> bool:
    if isinstance(data, tuple | list):  # (images, labels) is a batch; (images, images) are two
        return all(isinstance(item, Tensor) for item in data) and len({t.ndim for t in data}) > 1
    if isinstance(data, Tensor | np.ndarray | Mapping):
        return True
    return dataclasses.is_dataclass(data) and not isinstance(data, Iterable | Dataset)


def _own_copy(source: Any) -> Any:
    """A shallow copy of a loader, sampler or dataset, with its own counters and generators."""
    if isinstance(source, tuple | list) or not hasattr(source, "__dict__"):
        return source
    own = copy.copy(source)
    state = vars(own)
    if isinstance(source, DataLoader):
        # Persistent workers would be reset in mid-epoch. A worker of our own keeps whatever the
        # dataset opens out of this process, as the user intended.
        state.update(persistent_workers=False, num_workers=min(source.num_workers, 1))
    for name, value in state.items():
        if isinstance(value, _GENERATORS):
            state[name] = copy.deepcopy(value)
        elif isinstance(value, DataLoader | Dataset | Sampler):
            state[name] = _own_copy(value)
        elif isinstance(value, list | deque) and _streams(source):
            state[name] = copy.copy(value)  # a queue that reading empties
        elif isinstance(value, Iterator) and _streams(source):
            raise DoesNotFit(
                f"{type(source).__name__} can be read only once, and reading it would take batches "
                "away from you. Pass a list of batches instead."
            )
    return own


def _streams(source: object) -> bool:
    return isinstance(source, Iterable) and not isinstance(source, DataLoader)
