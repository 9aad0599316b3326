"""Learning rates that are far off for a layer."""

import math
from dataclasses import dataclass, field

from layerscope.diagnostics.evidence import Evidence
from layerscope.diagnostics.rule import Rule, Streak, Suspicion, likewise

_TOO_SMALL_TO_START = 3e-4  # enough for fine-tuning, but it takes no new model away from chance
_BLOWN_UP = 5.0
_SETTLING_STEPS = 9  # what a large step has done shows only later
_PAID_OFF = 0.5  # of the loss


@dataclass(frozen=True, slots=True)
class _LargeStep:
    """For each matrix that a step changed by much: the change over its size, and that size."""

    step: int
    steps_done: int
    loss: float | None
    ratios: dict[str, float]
    sizes: dict[str, float]


class UpdateTooLarge(Rule):
    """One large step is common at the start. It must recur, or have blown the weight up.

    The last layer has to grow until the outputs reach the targets, however far off those are. So it
    is blamed only for steps that stay large, and where it leads, a falling loss excuses the rest.
    """

    kind = "update_too_large"
    explains = (
        "exploding_gradients",
        "vanishing_gradients",
        "dead_units",
        "saturated_units",
        "update_too_small",
    )

    def start(self) -> None:
        self._open: _LargeStep | None = None
        self._last_layer = Streak()

    def look(self, evidence: Evidence) -> Suspicion | None:
        earlier = self._open
        if earlier is None or evidence.steps_done - earlier.steps_done >= _SETTLING_STEPS:
            self._open = self._large_step(evidence)
            last = evidence.by_depth(evidence.matrices())[-1:]
            self._last_layer.extend(evidence, bool(self._open and self._open.ratios.keys() & last))
            if earlier is not None and (names := self._confirmed(earlier, evidence, last)):
                return _too_large(earlier, evidence, names)
        return Suspicion("", "", certain=False) if self._open else None

    def _large_step(self, evidence: Evidence) -> _LargeStep | None:
        ratios, sizes = {}, {}
        for name in evidence.matrices():
            if (update := evidence.updates.get(name)) is not None:
                # A weight that starts at or near zero is measured against the norm that PyTorch
                # gives such a layer: its values have a variance of 1 / (3 fan_in).
                size = max(update.weight, math.sqrt(evidence.roles[name].shape[0] / 3))
                if update.change >= self.thresholds.max_update_ratio * size:
                    ratios[name], sizes[name] = update.change / size, size
        if not ratios:
            return None
        return _LargeStep(evidence.step, evidence.steps_done, evidence.loss, ratios, sizes)

    def _confirmed(self, earlier: _LargeStep, evidence: Evidence, last: list[str]) -> list[str]:
        names = [
            name
            for name, size in earlier.sizes.items()
            if (update := evidence.updates.get(name))
            and (
                update.change >= self.thresholds.max_update_ratio * size
                or update.weight >= _BLOWN_UP * size
            )
        ]
        is_excused = earlier.ratios.keys() & last and evidence.loss_fell(earlier.loss, _PAID_OFF)
        has_hidden_layer = any(name not in last for name in names)
        stays_large = self._last_layer.lasted(self.thresholds.patience)
        if stays_large or (has_hidden_layer and not is_excused):
            return sorted(names, key=lambda name: -earlier.ratios[name])
        return []


def _too_large(earlier: _LargeStep, evidence: Evidence, names: list[str]) -> Suspicion:
    name = names[0]
    growth = evidence.updates[name].weight / earlier.sizes[name]
    return Suspicion(
        name,
        f"step {earlier.step} changed it by {earlier.ratios[name]:.2g} times its own size, where "
        f"0.001 to 0.01 is usual, and it is now {growth:,.1f} times as large."
        f"{likewise(names, name)} Lower the learning rate{_rate(evidence, name)}, or warm it up.",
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

    def start(self) -> None:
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
        found, limit = None, thresholds.min_update_ratio
        largest = max((ratio for each in members.values() for ratio in each.values()), default=0.0)
        if self.run.is_new and evidence.is_at_chance and largest < _TOO_SMALL_TO_START:
            limit = max(limit, _TOO_SMALL_TO_START)
        for key, ratios in members.items():
            name = max(ratios, key=lambda name: ratios[name])
            group, rate = self._groups.setdefault(key, _Group()), evidence.roles[name].lr
            is_warming = rate is not None and group.rate is not None and rate > group.rate
            group.rate, group.largest = rate, max(group.largest, ratios[name])
            is_stalled = group.largest < limit and not (is_warming or evidence.is_cut_to_nothing)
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
