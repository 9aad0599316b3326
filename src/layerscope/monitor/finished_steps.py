"""`FinishedSteps`: steps on their way off the device, and from there to the probes."""

import sys
from collections import deque
from collections.abc import Sequence

import torch

from layerscope.monitor.attachments import AttachedProbe
from layerscope.probes.base import Probe
from layerscope.readings.norms import StepNorms
from layerscope.readings.ranks import Ranks, Tree
from layerscope.readings.reader import Reader
from layerscope.readings.step_values import StepValues, as_tree, take_account, take_merged
from layerscope.readings.target import Target
from layerscope.readings.window import Window
from layerscope.stats.transfer import send_queued

_MOST_WAITING = 8  # steps, on a device from which no copy can be made without a wait
_NO_LOSS = (
    "no loss was given, and backward() was not called on a single number, so there is no loss "
    "curve and no check of it. Pass the loss to monitor.step, or return it from the training step."
)


class FinishedSteps:
    """With other ranks there, the steps wait for the next exchange that is due anyway."""

    def __init__(self, target: Target, probes: Sequence[AttachedProbe], ranks: Ranks) -> None:
        self._target, self._probes, self._ranks = target, probes, ranks
        self._waiting: deque[tuple[StepValues, Window, StepNorms]] = deque()
        self._ready: list[StepValues] = []
        self._has_seen_update = False

    def add(self, values: StepValues, window: Window, norms: StepNorms) -> None:
        self._waiting.append((values, window, norms))

    def clear(self) -> None:
        self._waiting.clear()

    def conclude(self) -> Tree:
        """Wait for all steps so far, and return what the ranks must merge of them."""
        self._take(wait=True)
        return as_tree(self._ready, self._target.sharded)

    def merge(self, whole: Tree) -> None:
        ranks = self._ranks.size if self._ranks.size > 1 else self._target.world_size
        for values in self._ready:
            take_merged(values, whole[values.steps_done], ranks)

    def arrived(self, *, wait: bool, is_merged: bool = False) -> list[StepValues]:
        """The steps that are ready for the probes; with `wait`, all of them."""
        self._take(wait=wait)
        if not is_merged and self._ranks.may_have_peers:
            return []
        if not is_merged and self._target.sharded:
            self.merge(as_tree(self._ready, sharded=True))
        steps, self._ready = self._ready, []
        return steps

    def last(self, *, failed: bool) -> list[StepValues]:
        """At the run's end. After a crash, the other ranks cannot be counted on."""
        if self._ranks.may_have_peers and (self._waiting or self._ready):
            tree, peers = self.conclude(), None
            if not failed and torch.distributed.is_initialized():
                peers = self._ranks.meet("finish", scheduled=False)
            self.merge(tree if peers is None else peers.merge(tree))
            if peers is None or peers.size == 1:
                self._target.note(
                    f"From step {self._ready[0].step} on, steps/loss covers only the batches "
                    f"of rank {self._target.rank}: the ranks did not meet at the run's end."
                )
            return self.arrived(wait=True, is_merged=True)
        return self.arrived(wait=True)

    def hand_on(self, steps: Sequence[StepValues]) -> None:
        """Those that asked come last, since the others may point them to a step, or raise."""
        self._check_for_loss(steps)
        try:
            self._hand(steps, askers=False)
        finally:
            self._hand(steps, askers=True)

    def _hand(self, steps: Sequence[StepValues], *, askers: bool) -> None:
        for each in self._probes:
            listens = type(each.probe).see_steps is not Probe.see_steps
            if listens and each.probe.reads_every_step == askers:
                each.run(self._target, lambda probe: probe.see_steps(self._target, steps))

    def _check_for_loss(self, steps: Sequence[StepValues]) -> None:
        for values in () if self._has_seen_update else steps:
            if values.loss is not None or (values.gradient_norms > 0).any():
                self._has_seen_update = True
                if values.loss is None and self._target.rank == 0:
                    print(f"layerscope: {_NO_LOSS}", file=sys.stderr)
                return

    def _take(self, *, wait: bool) -> None:
        if not wait:
            send_queued(may_wait=len(self._waiting) >= _MOST_WAITING)
        while self._waiting:
            values, window, norms = self._waiting[0]
            if not (wait or (window.has_arrived and norms.has_arrived(window.gradients))):
                return
            self._waiting.popleft()
            account = window.read()
            take_account(values, account)
            norms.fill(values, window.gradients, account)
            self._ready.append(values)


class StepsToMerge(Reader):
    """Has the finished `steps` take part in a sampled step's one wait and one exchange."""

    name = "every step"
    steps: FinishedSteps

    def conclude(self) -> Tree:
        return self.steps.conclude()

    def merge(self, whole: Tree) -> None:
        self.steps.merge(whole)
