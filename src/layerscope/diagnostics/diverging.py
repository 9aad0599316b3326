"""A loss that climbs, and stays up."""

from layerscope.diagnostics.course import ABOVE_CHANCE, BLOCK, BLOCKS
from layerscope.diagnostics.evidence import Evidence
from layerscope.diagnostics.rule import Rule, Suspicion
from layerscope.readings.step_values import StepValues

_ABOVE_START, _WORTH_A_NOTE = 100.0, 5.0
_STAYS = 0.75  # of the first rise
_LEARNT, _PAST = 0.75, 1.05  # times chance


class Diverging(Rule):
    """A cross-entropy has no business far above chance. Another loss may well grow, as a value
    function's does, so it must grow by far more. A smaller climb may come from other data, and
    counts only if the rate or the weights leapt before it."""

    kind = "diverging"
    needs_every_step = True

    def look(self, evidence: Evidence) -> Suspicion | None:
        found = evidence.cross_entropy
        if not (found and found.form == "reversed" and found.loss > _WORTH_A_NOTE * found.chance):
            return None
        if not found.explains(-(evidence.loss or 0.0)):  # else it is one term, as in DPO
            return None
        return Suspicion(
            "loss",
            f"the cross-entropy has climbed to {found.loss:.3g}, where chance is "
            f"{found.chance:.3g}, because its gradient has the wrong sign. Minimize the "
            "loss, and not its negative.",
        )

    def follow(self, values: StepValues) -> Suspicion | None:
        return self._verdict(BLOCKS) if self.run.course.has_new_block else None

    def conclude(self) -> Suspicion | None:
        return self._verdict(2)

    def _is_past_chance(self, levels: list[float]) -> bool:
        """Whether a loss that had been well below chance is now clearly above it."""
        chance, best = self.run.course.chance, self.run.course.best
        if chance is None or best is None or len(levels) < BLOCKS:
            return False
        return best.level < _LEARNT * chance and min(levels) > _PAST * chance

    def _verdict(self, count: int) -> Suspicion | None:
        course = self.run.course
        levels, climb = [block.level for block in course.blocks][-count:], course.climb
        if len(levels) < count or climb is None or course.best is None or min(levels) <= climb.calm:
            return None
        start = max(map(abs, course.start))
        if course.chance is not None and not course.is_game:
            limit = ABOVE_CHANCE * max(course.chance, start)
        else:
            limit = _ABOVE_START * max(start, abs(course.best.level) * (min(course.start) < 0))
        is_caused = climb.lead.cause in ("rate", "weights") and not course.is_game
        stays = levels[-1] - climb.base > _STAYS * (levels[0] - climb.base)
        is_sudden = (climb.onset.loss or 0.0) - climb.base > 0.5 * (levels[0] - climb.base)
        # Other data would make it jump, and then fall.
        has_unlearnt = not (is_sudden or course.is_game) and self._is_past_chance(levels)
        is_sure = min(levels) > limit or (is_caused and stays and course.best.level > 0)
        is_sure |= has_unlearnt
        is_recovering = levels[-1] < 0.5 * max(levels) and levels[-1] < 10 * limit
        if is_recovering or not (is_sure or min(levels) > _WORTH_A_NOTE * start > 0):
            return None
        onset = climb.onset
        chance = "" if course.chance is None else f", where chance is {course.chance:.3g}"
        rate = "" if not onset.rate else f" (it was {onset.rate:.3g} then)"
        advice = (
            f"Lower the learning rate{rate}, warm it up or clip the gradients, and check the sign "
            "of the loss and any code that writes to weights."
        )
        if is_sudden and climb.lead.cause in ("", "input"):
            advice = (
                "Neither the rate nor the weights leapt before it, so look at the data and the "
                "labels from that step on."
            )
        parts = (
            f"the loss {'jumped' if is_sudden else 'began to climb'}{onset.place()}, from "
            f"{climb.base:.3g} to {levels[-1]:.3g}{chance}, and has stayed up for "
            f"{count * BLOCK} steps.",
            climb.lead.sentence,
            advice,
        )
        message = " ".join(filter(None, parts))
        return Suspicion(climb.lead.where, message, is_note=not is_sure, at=onset)
