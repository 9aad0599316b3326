"""`StepValues`: the few numbers that are known of every step, and merging them over ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from layerscope.hooks.selection import Selection
from layerscope.readings.ranks import Largest, Sum, Tree
from layerscope.readings.window import Account
from layerscope.stats.quiet import quietly
from layerscope.stats.rows import Floats

ABSENT = -1.0


@dataclass(slots=True, eq=False)
class StepValues:
    """One step, sampled or not. What could not be measured is None.

    Attributes:
        step: The user's x-value.
        steps_done: Optimizer steps before this one.
        batch: The index in its epoch of the step's last batch, where the front end tells it.
        seconds: The host's time since the step before it ended.
        data_seconds: The part of that time that lay between batches.
        losses: Each optimizer's own, by its index, where they follow different ones.
        rate: The largest learning rate of any parameter group.
        skipped: Whether an update was left out, as a GradScaler does after an overflow.
        takes_turns: Whether optimizers follow losses of their own, as a GAN's do.
        has_frozen: Whether the model has further weights, which are frozen and were not read.
        was_clipped: Whether torch's clipping by norm has shortened the gradient, if it was called.
        clip_limit: The limit of that clipping.
        names: The parameters that the two arrays stand for, in model order.
        gradient_norms: As the optimizers got them, before torch's clipping. -1 stands for none.
        weight_norms: Before the update. -1 stands for none.
        input_norms: For each floating-point tensor of the batch, by its path.
    """

    step: int
    steps_done: int
    epoch: int = 0
    batch: int | None = None
    seconds: float = 0.0
    data_seconds: float | None = None
    loss: float | None = None
    rate: float | None = None
    loss_scale: float | None = None
    skipped: bool = False
    takes_turns: bool = False
    has_frozen: bool = False
    names: tuple[str, ...] = ()
    gradient_norms: Floats = field(default_factory=lambda: np.empty(0))
    weight_norms: Floats = field(default_factory=lambda: np.empty(0))
    input_norms: dict[str, float] = field(default_factory=dict)
    losses: dict[int, float] = field(default_factory=dict)
    was_clipped: bool | None = None
    clip_limit: float | None = None

    def by_name(self, norms: Floats) -> dict[str, float]:
        """One of the two arrays, without the parameters that have no such norm."""
        pairs = zip(self.names, norms.tolist(), strict=True)
        return {name: norm for name, norm in pairs if norm != ABSENT}

    def only(self, selection: Selection) -> "StepValues":
        """Without the norms of the parameters that are not selected."""
        kept = _picked(self.names, selection)
        gradients, weights = np.where(kept, [self.gradient_norms, self.weight_norms], ABSENT)
        return replace(self, gradient_norms=gradients, weight_norms=weights)

    def place(self) -> str:
        """Where in the data the step was, as the end of a sentence."""
        return "" if self.batch is None else f" (batch {self.batch} of epoch {self.epoch})"


def take_account(values: StepValues, account: Account) -> None:
    """Fill in what the step's window has seen."""
    values.loss, values.losses, values.loss_scale = account.loss, account.losses, account.loss_scale
    values.skipped, values.takes_turns = account.skipped, account.takes_turns
    values.was_clipped, values.clip_limit = account.was_clipped, account.limit
    rates = (rate.value for index in account.stepped for rate in account.rates[index])
    values.rate = max((rate for rate in rates if rate is not None), default=None)


@lru_cache(maxsize=4)
def _picked(names: tuple[str, ...], selection: Selection) -> list[bool]:
    picked = set(selection.pick(names))
    return [name in picked for name in names]


@quietly
def total(norms: Floats) -> float | None:
    """The norm of all tensors together."""
    present = norms[norms != ABSENT]
    return float(np.sqrt(present @ present)) if present.size else None


@quietly
def as_tree(steps: Sequence[StepValues], sharded: bool) -> Tree:
    """What the ranks have to merge. Replicas have the same norms, and shards do not."""
    tree: Tree = {}
    for values in steps:
        own = tree[values.steps_done] = {
            "ranks": Sum(1),
            "inputs": {path: Largest(norm) for path, norm in values.input_norms.items()},
        }
        if values.loss is not None:
            own["loss"] = Sum([values.loss, 1])
        own["losses"] = {index: Sum([loss, 1]) for index, loss in values.losses.items()}
        if sharded:
            norms = np.array([values.gradient_norms, values.weight_norms])
            present = norms != ABSENT
            own["norms", len(values.names)] = Sum([np.where(present, norms * norms, 0), present])
    return tree


def take_merged(values: StepValues, whole: Tree, ranks: int) -> None:
    """Put in the values of all ranks. Shards count only if all `ranks` have given theirs."""
    values.input_norms = {path: norm.value for path, norm in whole["inputs"].items()}
    if "loss" in whole:
        values.loss = float(whole["loss"].value[0] / whole["loss"].value[1])
    values.losses = {k: float(s.value[0] / s.value[1]) for k, s in whole["losses"].items()}
    if (shards := whole.get(("norms", len(values.names)))) is not None:
        squares, present = np.asarray(shards.value)
        is_whole = (present > 0) & (whole["ranks"].value == ranks)
        values.gradient_norms, values.weight_norms = np.where(is_whole, np.sqrt(squares), ABSENT)
        norm = total(values.gradient_norms)
        if values.was_clipped is None and values.clip_limit is not None and norm is not None:
            values.was_clipped = norm > values.clip_limit
