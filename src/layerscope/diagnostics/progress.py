"""A loss that goes nowhere."""

import math
from statistics import median, pstdev

from layerscope.diagnostics.course import ABOVE_CHANCE, BLOCK, SAME, Span
from layerscope.diagnostics.evidence import Evidence
from layerscope.diagnostics.rule import Rule, Suspicion
from layerscope.readings.step_values import StepValues, total

_HARDLY_MOVES = 1e-4  # of a weight's size
_UNSOLVED = 0.05  # of the first loss
_FELL_BACK = 0.85
_OF_THE_LOSS = ("loss_spike", "diverging")
_MAY_STALL = ("input_scale", "unregistered_parameters", "updates_lost_to_rounding")


class NoProgress(Rule):
    """A model may stay on a plateau for a while before it finds the solution, so this waits long,
    unless the readings show a cause. Chance is an even guess, or the labels' mere frequencies."""

    kind = "no_progress"
    explains = ("update_too_small",)
    needs_every_step = True

    def start(self) -> None:
        self._course = self.run.course
        self._flat: Span | None = None
        self._steps_flat = 0
        self._earlier_rate = 0.0  # the highest up to the block before
        self._blind_samples = self._cut_samples = 0
        self._cut = (0.0, 0.0)
        self._update: float | None = None
        self._empty: StepValues | None = None

    @property
    def _hardly_moves(self) -> bool:
        return self._update is not None and self._update < _HARDLY_MOVES

    def look(self, evidence: Evidence) -> Suspicion | None:
        found = evidence.cross_entropy
        is_blind = found is not None and found.ignores_input
        self._blind_samples = self._blind_samples + 1 if is_blind else 0
        ratios = [evidence.updates[n].ratio for n in evidence.matrices() if n in evidence.updates]
        ratios = list(filter(math.isfinite, ratios))  # a weight of zeros has none
        self._update = max(median(ratios), self._update or 0.0) if ratios else self._update
        is_cut = evidence.is_cut_to_nothing and self._hardly_moves
        self._cut_samples = self._cut_samples + 1 if is_cut else 0
        self._cut = math.hypot(*evidence.gradient_norms.values()), evidence.clipped_norm or 0.0
        return None

    def follow(self, values: StepValues) -> Suspicion | None:
        """A loss may reach zero by degrees, as a hinge does, but not from one step to the next."""
        blocks, start = self._course.blocks, self._course.start
        if values.loss != 0 or total(values.gradient_norms) != 0:
            self._empty = None
        elif self._empty is None and (
            len(blocks) < 2 or blocks[-1].level > _UNSOLVED * abs(start[0]) > 0
        ):
            self._empty = values
        count = values.steps_done - self._empty.steps_done + 1 if self._empty else 0
        if self._empty is None or 2 * count < self.thresholds.patience_steps:
            return self._judge(values) if self._course.has_new_block else None
        return Suspicion(
            "loss",
            f"the loss and all gradients have been exactly zero for {count} steps"
            f"{self._empty.place()}. Check that the labels are not all ignored, as after "
            "truncation or with a wrong template, and that no mask or weight of the loss is zero.",
            at=self._empty,
        )

    def _judge(self, values: StepValues) -> Suspicion | None:
        level, rate = self._course.level, values.rate or 0.0
        is_warming = rate > self._earlier_rate > 0 and not self._has_fallen_back(level)
        self._earlier_rate = self.run.rates.highest
        flat = self._flat
        if flat is None or self._has_left(flat.level, level):
            blocks = self._course.blocks
            self._flat, self._steps_flat = Span(blocks[len(blocks) // 2].first, level), 0
        self._steps_flat += BLOCK * (not is_warming)
        has_cause = self._cut_samples >= 2 or self._has_fallen_back(level) or bool(self.run.found)
        return self._verdict(self.thresholds.patience_steps * (1 if has_cause else 6))

    def conclude(self) -> Suspicion | None:
        if self._flat is None:
            return None
        patience = self.thresholds.patience_steps
        return self._verdict(patience * (0.5 if self._has_fallen_back(self._flat.level) else 1.5))

    def _has_left(self, flat: float, level: float) -> bool:
        """To rise from chance is not to leave it."""
        noise = 1.5 * pstdev(block.level for block in self._course.blocks)
        has_moved = abs(level - flat) > max((1 - SAME) * abs(flat), min(noise, 0.15 * abs(flat)))
        return has_moved and (level < flat or not self._is_at_chance(flat))

    def _is_at_chance(self, level: float) -> bool:
        if (chance := self._course.chance) is None:
            return False
        return level > SAME * chance or (self._blind_samples >= 2 and level > chance / 4)

    def _has_fallen_back(self, level: float) -> bool:
        """A block that is low by mere noise does not count."""
        best, first = self._course.best, self._course.first_level
        if best is None or first is None:
            return False
        has_moved = best.level < 0.75 * first or level > 1.25 * first
        return has_moved and 0 <= best.level < _FELL_BACK * level

    def _verdict(self, patience: float) -> Suspicion | None:
        course, flat, best = self._course, self._flat, self._course.best
        if flat is None or best is None or self._steps_flat < patience or course.is_game:
            return None
        level, chance, climb = course.level, course.chance, course.climb
        if chance and level > ABOVE_CHANCE * chance and climb:
            return None  # that is `diverging`
        has_cause = self._cut_samples >= 2 or (self.run.looked_untrained and self._hardly_moves)
        is_sure = self._is_at_chance(level) or (has_cause and course.is_stuck)
        if not (is_sure or (course.is_stuck and chance is None)):
            return None
        if not self._is_at_chance(level):
            where = "no lower than at the start"
        elif chance is not None and level > SAME * chance:
            where = f"no better than the {chance:.3g} of an even guess"
        else:
            where = "and the model predicts the same whatever its input"
        seen = f"the loss has stayed at about {level:.3g} for {self._steps_flat} steps, {where}."
        if fell_back := self._has_fallen_back(level):
            seen += f" It had been down to {best.level:.3g} at step {best.first.step}."
        message = f"{seen} {self._cause(fell_back)}"
        onset = climb.onset if climb else flat.first
        return Suspicion("", message, is_note=not is_sure, at=onset if fell_back else None)

    def _cause(self, fell_back: bool) -> str:
        if self._cut_samples:
            return (
                f"Clipping cuts the gradient's norm from {self._cut[0]:.3g} to {self._cut[1]:.3g}, "
                "so the weights hardly move. Raise the clipping limit."
            )
        if fell_back and (climb := self._course.climb) and climb.lead.cause:
            return f"{climb.lead.sentence} Go back to a checkpoint from before that."
        if causes := [each for each in self.run.found if each.kind not in _OF_THE_LOSS]:
            return f"The likeliest cause is the {causes[0].kind} at step {causes[0].step}."
        if doubts := [each for kind, each in self.run.noted.items() if kind in _MAY_STALL]:
            return f"A possible cause is {doubts[0]}"
        rate = f"the learning rate (up to {self.run.rates.highest:.3g})"
        if self._hardly_moves:
            return f"A step moves the weights by {self._update:.1g} of their size: raise {rate}."
        if fell_back or self._blind_samples >= 2:
            return (
                f"The weights do move. Lower {rate}, warm it up, and check that inputs and labels "
                "belong together."
            )
        return f"The weights do move. Check that inputs and labels belong together, then {rate}."
