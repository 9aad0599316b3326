"""Whom a rank exchanges with in a step: all that watch the same model, or nobody.

The ranks find each other through the job's key-value store, so a monitor that exists on some ranks
only (`if rank == 0: attach(...)`) works. Where one is late, as under `ddp.join()` or when it has
stalled, the others give the exchange up and go on.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch.distributed as dist

from layerscope.compat.distributed import job_store
from layerscope.errors import describe
from layerscope.readings.ranks import group, tables
from layerscope.readings.ranks.meetings import Meetings
from layerscope.readings.ranks.tables import Tree
from layerscope.readings.target import Target

PATIENCE = 1.0
"""Seconds to wait for a late rank. Where a step takes longer, as long as a step."""
GRACE = 3.0
"""The same for the first time, when a rank may not even have made its monitor."""
MOST_MISSES = 3
"""Sampled steps in a row that ranks may miss before they pause, for twice as many each time."""
_LONGEST_PAUSE = 16  # sampled steps. Ranks whose step counts have parted never meet again.
_GAP_SECONDS, _GAP_STEPS = 1.0, 4  # the most between two meetings, where every step is read
_LATE = "another rank did not come in time"

_runs_started: Counter[str] = Counter()


def rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), 1


class Alone:
    """A rank that exchanges with nobody.

    Attributes:
        cause: Why, if that is a failure which the user has been told of.
    """

    size = 1

    def __init__(self, cause: str | None = None) -> None:
        self.cause = cause

    def merge(self, tree: Tree) -> Tree:
        """The values of all ranks as one tree; see `tables`."""
        return tree


class Ranks(Alone):
    """The ranks that watch the model called `name`. After an error, each goes on alone.

    `periods` are the sampling periods of this rank's probes. From the first exchange on, they are
    those of all ranks, which gives a schedule that no failing or disabled probe can change.
    `tries_again` is true in the second step, if the ranks have missed each other in the first.
    """

    def __init__(self, name: str, periods: Collection[int], target: Target) -> None:
        super().__init__()
        self.periods = set(periods)
        self._name, self._target = name, target
        self._world_size = 1
        self._store: Any = None
        self._meetings: Meetings | None = None
        self._group: group.Group | None = None
        self._opened = time.monotonic()
        self._last_duration = group.TIMEOUT
        self._steps = self._misses = self._pause = self._agreements = 0
        self._next_meeting: int | None = None
        self._moments: Counter[str] = Counter()
        self._missed: Alone | None = None
        self._was_scheduled = self.tries_again = False
        self.join()

    def join(self) -> bool:
        """Returns whether the job has turned out to have several ranks, only now."""
        if self._world_size > 1:
            return False
        self._rank, self._world_size = rank_and_world_size()
        if self._world_size > 1:
            self._try(self._register, self._name)
        return self._world_size > 1

    @property
    def may_have_peers(self) -> bool:
        return self._meetings is not None

    @property
    def expects_peers(self) -> bool:
        """False also for as long as the ranks keep missing each other."""
        return self.may_have_peers and self._misses < MOST_MISSES

    def excused(self) -> AbstractContextManager[None]:
        """For slow work before the first exchange that only this rank does."""
        return nullcontext() if self._meetings is None else self._meetings.excused()

    def meet(self, moment: str, *, scheduled: bool) -> Alone:
        """Whom to exchange with, until the user's code runs again.

        Args:
            scheduled: Whether every rank is certain to sample this step.
        """
        if self._meetings is None or self._missed is not None:
            return self._missed or self
        self._was_scheduled |= scheduled
        self._moments[moment] += 1
        occasion = f"{self._steps}/{self._target.steps_done}/{moment}/{self._moments[moment]}"
        patience = max(PATIENCE, min(time.monotonic() - self._opened, self._last_duration))
        if self._pause:
            self._missed = Alone(_LATE)
        elif self._try(self._all_come, occasion, min(patience, group.TIMEOUT)) is False:
            self._missed = Alone(self._say_missed() if scheduled else None)
            self._next_meeting = None
        return self._missed or self

    def meet_if_due(self) -> Alone | None:
        """Between scheduled steps. After a miss, none is due until the ranks have met in one."""
        if self._next_meeting is None or self._target.steps_done < self._next_meeting:
            return None
        peers = self.meet(f"steps {self._agreements}", scheduled=False)
        return peers if peers.size > 1 else None

    def agree(self, stop: bool) -> bool:
        """End a meeting by setting the next one. Returns whether any rank wishes to `stop`."""
        assert self._group is not None
        # An exchange over NCCL waits for the device, so there it is no more frequent than it must.
        most = np.inf if self._group.waits_for_device else _GAP_STEPS
        seconds = time.monotonic() - self._opened
        mine = np.array([stop, self._target.state.reads_every_step, seconds])
        if (whole := self._try(self._group.all_reduce, np.maximum, mine)) is None:
            return stop
        gap = int(np.clip(_GAP_SECONDS / whole[2], 1, most))
        self._next_meeting = self._target.steps_done + gap if whole[1] else None
        self._agreements += 1
        return bool(whole[0])

    def end_step(self) -> None:
        """Every step ends with this, sampled or not."""
        now = time.monotonic()
        self._opened, self._last_duration = now, now - self._opened
        self.tries_again = not self._steps and self._missed is not None
        self._steps += self._was_scheduled
        if self._was_scheduled and self._pause:
            self._pause -= 1
        elif self._was_scheduled:
            self._misses = 0 if self._missed is None else self._misses + 1
            if self._misses >= MOST_MISSES:
                self._pause = min(2 ** (self._misses - MOST_MISSES), _LONGEST_PAUSE)
                self._target.note(
                    f"After step {self._target.step}, records cover only the batches of rank "
                    f"{self._rank} until the ranks meet again. They have missed each other in "
                    f"{MOST_MISSES} sampled steps in a row, and now try less often.",
                    key="ranks apart",
                    status="partial",
                )
        self._missed, self._was_scheduled = None, False
        self._moments.clear()

    def merge(self, tree: Tree) -> Tree:
        merged = None if self._group is None else self._try(tables.merge, self._group, tree)
        return tree if merged is None else merged

    def close(self) -> None:
        if self._meetings is not None:
            with suppress(RuntimeError):  # the store is gone
                self._store.set("over", "")
        self._group, self._meetings, self.size = None, None, 1

    def _try(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except Exception as error:
            self.close()
            self.cause = f"rank {self._rank} lost touch with the other ranks"
            lost = " Sharded tensors are no longer measured." * self._target.sharded
            self._target.warn(f"{self.cause} and goes on alone ({describe(error)}).{lost}")
            return None

    def _say_missed(self) -> str:
        result = "Sharded tensors are not measured"
        if self._target.stage.count > 1:
            result = "The other stages and the totals are left out"
        elif not self._target.sharded:
            result = f"Activations and the loss cover only the batches of rank {self._rank}"
        self._target.warn(
            f"At step {self._target.step} {_LATE}, so rank {self._rank} goes on alone. {result} in "
            "such a step. That is to be expected where ranks have different numbers of batches.",
            key="rank late",
        )
        return _LATE

    def _register(self, name: str) -> None:
        """Join this model's next run, passing over those that other ranks have had alone."""
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        while self._store is None or self._store.check(["over"]):
            _runs_started[name] += 1
            prefix = f"layerscope/{attempt}/{name}/{_runs_started[name]}"
            self._store = dist.PrefixStore(prefix, job_store())
        self._meetings = Meetings(self._store, self._rank, self._world_size)

    def _all_come(self, occasion: str, patience: float) -> bool:
        meetings = self._meetings
        assert meetings is not None
        if self._group is not None:
            return meetings.all_come(occasion, self.size, patience, tidy=self._group.rank == 0)
        members = meetings.roll_call(occasion, max(patience, GRACE))
        if members is None:
            return False
        if self._rank in members and len(members) > 1:
            self._group, self.size = self._connect(meetings, members), len(members)
            self.periods = set(tables.merge(self._group, dict.fromkeys(self.periods)))
        else:
            self.close()
        return True

    def _connect(self, meetings: Meetings, members: list[int]) -> group.Group:
        """Gloo if it connects on all ranks. On many NCCL clusters it cannot."""
        is_everyone = len(members) == self._world_size
        if not (is_everyone and group.has_one_on_back_end()):
            store, cause = dist.PrefixStore("gloo", self._store), "it failed on another rank"
            try:
                over_gloo = group.over_gloo(store, members.index(self._rank), len(members))
            except Exception as error:
                store.add("failures", 1)
                cause = describe(error)
            if not meetings.all_come("connected", len(members), group.TIMEOUT, tidy=False):
                raise ConnectionError("a rank did not finish connecting")
            if not store.add("failures", 0):
                return over_gloo
            if not is_everyone:
                raise ConnectionError(
                    f"gloo cannot connect, as {cause}. Set GLOO_SOCKET_IFNAME, or attach "
                    "layerscope on every rank so that it can use the job's own back end"
                )
        return group.on_back_end([p.device for p in self._target.model.parameters()])
