"""`Counts`: where a run stands."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from layerscope.counting.examples import examples_in
from layerscope.hooks.handles import Hooks, takes_hooks
from layerscope.records import Position


class Counts:
    """A run's steps, epochs, batches and examples. The monitor's events keep them up to date.

    Attributes:
        step: The current value of the user's x-axis.
        last_step: The x-value of the last step that ended.
        next_step: The x-value at which a resumed run would go on.
        done: The steps done before the run's start, plus the batches since.
        epoch: Epochs finished.
        between_epochs: Whether an epoch has ended, and no other is known to have begun.
        counters: Plain data, stored by a run folder. `batches` and `examples` are for training,
            `<split>_batches` for the other splits. `estimated` lists the counts of which a part
            had to be guessed, and `scopes` says which use of a tag has kept the plain name.
    """

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        self.rank, self.world_size = rank, world_size
        self.is_running = self.between_epochs = False
        self.step = self.last_step = self.next_step = self.done = self.epoch = 0
        self.counters: dict[str, Any] = {}
        self._wants_examples = False
        self._first_of_split = 0
        self._unseen_steps = 0
        self._step_had_batch = False
        self._model: nn.Module | None = None
        self._hooks = Hooks(live=True)

    @property
    def position(self) -> Position:
        return Position(self.next_step, self.epoch, dict(self.counters))

    def set_ranks(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size

    def start(self, position: Position, stored: Iterable[Position], done: int) -> None:
        """Go on from `position`. Counters that it lacks come from this run or a stored one.

        A framework's checkpoint knows only the number of batches, so that has to match.
        """
        self.is_running, self.between_epochs, self.epoch = True, False, position.epoch
        self.step = self.last_step = self.next_step = position.step
        self.done, done = done, position.counters.get("batches", 0)
        known = [self.counters, *(each.counters for each in (stored if done else ()))]
        fitting = [counters for counters in known if counters.get("batches", 0) == done]
        self.counters = {**(fitting[0] if fitting else {}), **position.counters}
        # Where a split's count is lost, starting high keeps new points off the earlier curve.
        self._first_of_split = 0 if fitting else done
        self._unseen_steps = 0 if "batches" in self.counters else position.step

    def stop(self) -> None:
        self.is_running = False
        self.count_calls(None)

    def move_to(self, step: int, epoch: int) -> None:
        self.between_epochs &= epoch == self.epoch
        self.last_step = self.last_step if step == self.step else step
        self.step, self.next_step, self.epoch = step, step, epoch

    def begin_epoch(self) -> None:
        self.between_epochs = False

    def end_epoch(self, epochs: int) -> None:
        self.epoch, self.between_epochs = epochs, True

    def begin_batch(self, step: int) -> None:
        self.step = step

    def reset(self) -> None:
        self.counters = {key: self.counters[key] for key in ("scopes",) if key in self.counters}
        self._first_of_split = self._unseen_steps = 0

    def count_examples(self) -> None:
        """Look into batches from now on."""
        self._wants_examples = True
        self.count_calls(self._model)

    def count_calls(self, model: nn.Module | None) -> None:
        """Take a model's training calls for batches, in a loop that shows none; None ends it."""
        self._hooks.remove()
        self._model = model
        if model is not None and self._wants_examples and takes_hooks(model):
            self._hooks.before(model, self._called)

    def see_batch(self, batch: Any) -> None:
        """A front end shows a training batch, so the model's calls need not be counted."""
        self.count_calls(None)
        self.between_epochs = False
        self._add_batch(batch)

    def end_batch(self, ends_step: bool | None) -> None:
        self.done, self.between_epochs = self.done + 1, False
        if ends_step is not False:
            self.end_step()

    def end_step(self) -> None:
        self.last_step, self.next_step = self.step, self.step + 1
        # After a step whose batches nobody saw, the counts are unknown until one is seen.
        if not self._step_had_batch:
            self._unseen_steps += 1 + self.counters.pop("batches", 0)
            self.counters.pop("examples", None)
        self._step_had_batch = False

    def _add_batch(self, batch: Any) -> None:
        """A training batch begins, and one as large on each other rank."""
        counters, size = self.counters, None
        self._step_had_batch = True
        if self._unseen_steps:
            counters["batches"] = counters.get("batches", 0) + self._unseen_steps
            counters["estimated"], self._unseen_steps = ["batches", "examples"], 0
            counters.pop("examples", None)
        done = counters.get("batches", 0)
        counters["batches"] = done + 1
        if self._wants_examples:
            with suppress(Exception):  # such as a nested tensor, which has no shape
                size = examples_in(batch)
        if size is None:
            counters.pop("examples", None)
            return
        if done and "examples" not in counters:
            counters["examples"] = done * size * self.world_size
            counters["estimated"] = sorted({*counters.get("estimated", ()), "examples"})
        counters["examples"] = counters.get("examples", 0) + size * self.world_size

    def add_batch_of(self, split: str) -> None:
        key = f"{split}_batches"
        self.counters[key] = self.counters.get(key, self._first_of_split) + 1

    def batch_of(self, split: str) -> int | None:
        """The number of a split's latest batch, from 0."""
        count = self.counters.get(f"{split}_batches")
        return None if count is None else count - 1

    def _called(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module.training and torch.is_grad_enabled():
            self._add_batch((*args, *kwargs.values()))
