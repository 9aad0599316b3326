"""Exchanging small values between ranks, in a way that can neither hang nor disturb training.

The ranks find each other through the job's key-value store, so a monitor that exists on some ranks
only (`if rank == 0: attach(...)`) works. They then talk over a gloo group of their own, with a
timeout, so that nothing here is ever matched with one of the user's collectives.
"""

import json
import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from layerscope.errors import describe

TIMEOUT = 60.0
"""Seconds to wait for a rank that is known to have a monitor."""
GRACE = 3.0
"""Seconds to wait for a rank that may never come."""

_runs_started: Counter[str] = Counter()


def rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), 1


class Alone:
    """A rank that exchanges with nobody."""

    size = 1

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, in rank order."""
        return [value]

    def sum(self, counts: NDArray[np.int64]) -> NDArray[np.int64]:
        return counts


class Ranks(Alone):
    """The ranks that watch the model called `name`. After any failure, each goes on alone.

    `periods` are the sampling periods of this rank's probes. From the first exchange on, they are
    those of all ranks, which gives a schedule that no failing or disabled probe can change.
    """

    def __init__(self, name: str, periods: Collection[int], warn: Callable[[str], None]) -> None:
        self.periods = set(periods)
        self._warn = warn
        self._rank, self._world_size = rank_and_world_size()
        self._group: Any = None
        self._store: Any = None
        self._connected = self._world_size == 1
        if not self._connected:
            _runs_started[name] += 1
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._try(self._register, f"layerscope/{attempt}/{name}/{_runs_started[name]}")

    @property
    def may_have_peers(self) -> bool:
        return not self._connected or self._group is not None

    def gather(self, value: Any) -> list[Any]:
        if not self._connected:
            self._connected = True
            self._try(self._connect)
        return (self._group is not None and self._try(self._gather, value)) or [value]

    def sum(self, counts: NDArray[np.int64]) -> NDArray[np.int64]:
        total = torch.from_numpy(counts.copy())
        if self._group is not None and counts.size:
            self._try(lambda: self._group.allreduce([total]).wait())
        return total.numpy()

    def all_come_to(self, occasion: str) -> bool:
        """Whether every rank has come to an exchange that is not on the schedule."""
        if self._group is None:
            return False
        members = self._try(self._meet, occasion, lambda present: False) or ()
        return len(members) == self._world_size

    def close(self) -> None:
        self._group, self._connected, self.size = None, True, 1

    def _try(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except Exception as error:
            self.close()
            self._warn(
                f"rank {self._rank} lost touch with the other ranks and goes on alone "
                f"({describe(error)})."
            )
            return None

    def _register(self, prefix: str) -> None:
        # torch offers the job's store under no public name. Without it, `_try` goes on alone.
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        self._store.add("registered", 1)

    def _connect(self) -> None:
        members = self._meet("start", lambda present: present < self._store.add("registered", 0))
        if self._rank in members and len(members) > 1:
            self.size = len(members)
            self._group = dist.ProcessGroupGloo(
                dist.PrefixStore("gloo", self._store),
                members.index(self._rank),
                self.size,
                timedelta(seconds=TIMEOUT),
            )
            self.periods = set().union(*self._gather(self.periods))

    def _meet(self, occasion: str, more_are_due: Callable[[int], bool]) -> list[int]:
        """The ranks that arrive in time. Whoever stops waiting first decides for all."""
        store = dist.PrefixStore(occasion, self._store)
        store.set(f"here/{self._rank}", "")
        store.add("count", 1)
        started = time.monotonic()
        while (present := store.add("count", 0)) < self._world_size:
            patience = TIMEOUT if more_are_due(present) else GRACE
            if store.check(["members"]) or time.monotonic() - started > patience:
                break
            time.sleep(0.01)
        members = [
            rank
            for rank in range(self._world_size)
            if present == self._world_size or store.check([f"here/{rank}"])
        ]
        return json.loads(store.compare_set("members", "", json.dumps(members)))

    def _gather(self, value: Any) -> list[Any]:
        # Pickle, as in torch's own object collectives: the bytes come from this job's ranks.
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = [int(size[0]) for size in self._all_gather(np.array([data.size]))]
        parts = self._all_gather(np.pad(data, (0, max(sizes) - data.size)))
        return [pickle.loads(part[:size].data) for part, size in zip(parts, sizes, strict=True)]

    def _all_gather(self, mine: NDArray[Any]) -> list[NDArray[Any]]:
        parts = [np.empty_like(mine) for _ in range(self.size)]
        self._group.allgather([list(map(torch.from_numpy, parts))], [torch.from_numpy(mine)]).wait()
        return parts
