"""Learning rates that are far off for a layer."""

import math
from dataclasses import dataclass, field

from layerscope.diagnostics.evidence import Evidence
from layerscope.diagnostics.rule import Rule, Streak, Suspicion, likewise
from layerscope.diagnostics.thresholds import Thresholds

_BLOWN_UP = 5.0


class UpdateTooLarge(Rule):
    """One large step is common at the start. It must recur, or have blown the weight up."""

    kind = "update_too_large"
    explains = (
        "exploding_gradients",
        "vanishing_gradients",
        "dead_units",
        "saturated_units",
        "update_too_small",
    )

    def __init__(self, thresholds: Thresholds) -> None:
        super().__init__(thresholds)
        self._before: dict[str, tuple[float, float, int]] = {}

    def look(self, evidence: Evidence) -> Suspicion | None:
        limit = self.thresholds.max_update_ratio
        before, self._before = self._before, {}
        confirmed = {}
        for name in evidence.matrices():
            if (update := evidence.updates.get(name)) is None:
                continue
            # A weight that starts at or near zero is measured against the norm that PyTorch
            # gives such a layer: its values have a variance of 1 / (3 fan_in).
            size = max(update.weight, math.sqrt(evidence.roles[name].shape[0] / 3))
            if update.change >= limit * size:
                self._before[name] = (update.change / size, size, evidence.step)
            if name in before:
                earlier = before[name][1]
                if update.change >= limit * earlier or update.weight >= _BLOWN_UP * earlier:
                    confirmed[name] = update.weight / earlier
        if not confirmed:
            return Suspicion("", "", certain=False) if self._before else None
        names = sorted(confirmed, key=lambda name: -before[name][0])
        name = names[0]
        ratio, _, step = before[name]
        return Suspicion(
            name,
            f"step {step} changed it by {ratio:.2g} times its own size, where 0.001 to 0.01 is "
            f"usual, and it has since grown {confirmed[name]:.2g}-fold.{likewise(names, name)} "
            f"Lower the learning rate{_rate(evidence, name)}, or warm it up.",
        )


@dataclass
class _Group:
    streak: Streak = field(default_factory=Streak)
    rate: float | None = None
    largest: float = 0.0


class UpdateTooSmall(Rule):
    """Judges a parameter group by its liveliest matrix over the whole run.

    A group that has once moved has converged or decayed, and one whose rate rises is warming up.
    """

    kind = "update_too_small"

    def __init__(self, thresholds: Thresholds) -> None:
        super().__init__(thresholds)
        self._groups: dict[tuple[int | None, int], _Group] = {}

    def look(self, evidence: Evidence) -> Suspicion | None:
        thresholds = self.thresholds
        members: dict[tuple[int | None, int], dict[str, float]] = {}
        for name in evidence.matrices():
            role = evidence.roles[name]
            update, gradient = evidence.updates.get(name), evidence.gradients.get(name)
            if role.stepped and role.lr != 0 and update and gradient and gradient.norm:
                # A batch moves only the rows of an embedding that it looks up.
                reached = math.sqrt(1 - gradient.zeros / gradient.numel)
                ratio = update.ratio / reached if update.weight else math.inf
                members.setdefault((role.optimizer, role.group), {})[name] = ratio
        found = None
        for key, ratios in members.items():
            name = max(ratios, key=lambda name: ratios[name])
            group, rate = self._groups.setdefault(key, _Group()), evidence.roles[name].lr
            is_warming = rate is not None and group.rate is not None and rate > group.rate
            group.rate, group.largest = rate, max(group.largest, ratios[name])
            is_stalled = group.largest < thresholds.min_update_ratio and not is_warming
            group.streak.extend(evidence, is_stalled)
            if group.streak.lasted(thresholds.patience, thresholds.patience_steps - 1):
                found = found or Suspicion(
                    name,
                    f"in {group.streak.steps} steps, no sampled step changed it by more than "
                    f"{group.largest:.1g} of its size, where 0.001 is usual."
                    f"{likewise(list(ratios), name)} Raise the learning rate"
                    f"{_rate(evidence, name)}.",
                )
        return found


def _rate(evidence: Evidence, name: str) -> str:
    rate = evidence.roles[name].lr
    return "" if rate is None else f" (now {rate:.3g})"
