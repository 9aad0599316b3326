"""Layers whose units stay dead, saturated or equal."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import ClassVar

from layerscope.diagnostics.evidence import Evidence, owner_of
from layerscope.diagnostics.rule import Rule, Streak, Suspicion, likewise
from layerscope.readings.units import SHARE_OF_VALUES, UnitStates

_FEWEST_VALUES = 64  # for each unit; an expert may see only a few inputs in a batch
_SOLVED = 0.1  # of the first loss
_TOGETHER = 0.1  # of one update; rounding alone parts equal units by a little


@dataclass
class _Stuck:
    """A layer's units over all the samples of a streak."""

    states: UnitStates
    streak: Streak = field(default_factory=Streak)


class _FlatUnits(Rule):
    saturates: ClassVar[bool]
    fewest_units: ClassVar[int]
    """A single gate may well stay shut, and a toy's few units may all work as switches."""

    def start(self) -> None:
        self._layers: dict[str, _Stuck] = {}

    def look(self, evidence: Evidence) -> Suspicion | None:
        names = [
            name
            for name, (link, states) in evidence.units.items()
            if (link.function.bounds is not None) == self.saturates
            and self.applies(name, evidence)
            and self._is_stuck(name, states, evidence)
        ]
        if not names:
            return None
        name = names[0]  # the layers after it get a constant input, so they follow
        stuck = self._layers[name]
        return Suspicion(
            name,
            self.describe(stuck, evidence.units[name][0].function.name, likewise(names, name)),
            stuck.streak.lasted(self.thresholds.patience) and stuck.states.values >= _FEWEST_VALUES,
        )

    def limit(self) -> float:
        raise NotImplementedError

    def describe(self, stuck: _Stuck, function: str, others: str) -> str:
        raise NotImplementedError

    def applies(self, name: str, evidence: Evidence) -> bool:
        return True

    def share(self, name: str, states: UnitStates) -> float:
        """How much of the layer is stuck."""
        return float(states.stuck.mean())

    def _is_stuck(self, name: str, states: UnitStates, evidence: Evidence) -> bool:
        stuck = self._layers.pop(name, None)
        if len(states.shares) < self.fewest_units:
            return False
        if stuck is not None and len(stuck.states.shares) == len(states.shares):
            stuck.states = stuck.states.joined(states)
        else:
            stuck = None
        if stuck is None or self.share(name, stuck.states) < self.limit():
            stuck = _Stuck(states)
        if self.share(name, stuck.states) < self.limit():
            return False
        self._layers[name] = stuck
        return stuck.streak.extend(evidence)


class DeadUnits(_FlatUnits):
    kind = "dead_units"
    explains = ("vanishing_gradients", "gradient_underflow", "update_too_small")
    saturates = False
    fewest_units = 4

    def limit(self) -> float:
        return self.thresholds.dead_share

    def describe(self, stuck: _Stuck, function: str, others: str) -> str:
        return (
            f"{_count(stuck)} never turned the {function} after it on, in "
            f"{stuck.streak.samples} sampled steps ({stuck.states.values:,} values each), so they "
            f"pass back little or no gradient.{others} Lower the learning rate, check the layer's "
            "initial weights and bias, or use LeakyReLU."
        )


class SaturatedUnits(_FlatUnits):
    kind = "saturated_units"
    explains = DeadUnits.explains
    saturates = True
    fewest_units = 8

    def start(self) -> None:
        super().start()
        self._born: set[str] | None = None
        self._optimizers: dict[str | None, set[int | None]] = {}

    def look(self, evidence: Evidence) -> Suspicion | None:
        if self._born is None and evidence.units:  # the first sample only finds the layers
            is_early = evidence.steps_done < self.thresholds.patience_steps
            layers = evidence.units.items() if is_early and self.run.is_new else ()
            self._born = {name for name, (_, each) in layers if each.shares.mean() >= self.limit()}
        self._optimizers = defaultdict(set)
        for key, role in evidence.roles.items():
            self._optimizers[owner_of(key)].add(role.optimizer)
        return super().look(evidence)

    def limit(self) -> float:
        return self.thresholds.saturated_share

    def share(self, name: str, states: UnitStates) -> float:
        """Initial weights that are too large saturate most values, though each unit has others."""
        return max(super().share(name, states), states.shares.mean() * (name in (self._born or ())))

    def applies(self, name: str, evidence: Evidence) -> bool:
        """Not to a layer that saturates only once the task is solved, as the model grows sure.

        Nor to a generator's last layer, which feeds another model and may draw pure black.
        """
        if name not in self._layers and evidence.loss_fell(self.run.first_loss, _SOLVED):
            return False
        following = evidence.units[name][0].next_layer
        return len(self._optimizers[name] | self._optimizers[following]) == 1

    def describe(self, stuck: _Stuck, function: str, others: str) -> str:
        return (
            f"it drove the {function} after it to the ends of its range for "
            f"{stuck.states.shares.mean():.0%} of its values over {stuck.streak.samples} sampled "
            f"steps; {_count(stuck)} were there for {SHARE_OF_VALUES['saturated']:.0%} or more of "
            f"theirs.{others} Normalize the layer's input, or start from smaller weights."
        )


class SymmetricUnits(Rule):
    """A layer that starts at zero is fine if its units then part, or if it only waits its turn."""

    kind = "symmetric_units"
    explains = (*DeadUnits.explains, "dead_units", "saturated_units", "exploding_gradients")

    def look(self, evidence: Evidence) -> Suspicion | None:
        gaps, norms = evidence.unit_gaps, evidence.gradient_norms
        names = [
            name
            for name, gap in gaps.items()
            if (update := evidence.updates.get(name)) and update.change and norms.get(name)
            if gap <= _TOGETHER * update.change / update.numel**0.5
        ]
        if not any(norms.get(name) for name in evidence.matrices()):  # zeros block all gradients
            names = [name for name, gap in gaps.items() if not gap and name in norms]
        if not self.streak.extend(evidence, bool(names)):
            return None
        names = evidence.by_depth(names)
        layers = [owner_of(name) or "model" for name in names]
        patience, steps = self.thresholds.patience, self.thresholds.patience_steps // 5
        return Suspicion(
            layers[0],
            f"its {evidence.roles[names[0]].shape[0]:,} units started with equal weights and still "
            f"have them at this step, so they all compute the same.{likewise(layers, layers[0])} "
            "Start from random weights, and not from a constant.",
            self.streak.lasted(patience - 1, steps),
        )


def _count(stuck: _Stuck) -> str:
    return f"{stuck.states.stuck.sum():,} of its {len(stuck.states.shares):,} units"
