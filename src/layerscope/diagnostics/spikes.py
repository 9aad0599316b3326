"""Steps in which the loss or the gradient jumps."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median

from layerscope.diagnostics.evidence import Evidence
from layerscope.diagnostics.jumps import DELAY, FAR, Jump, Jumps
from layerscope.diagnostics.leaders import RATE_JUMP, Lead, lead_of
from layerscope.diagnostics.rule import Rule, Suspicion
from layerscope.readings.step_values import StepValues

_LEAST_JUMP, _CLEAR_JUMP = 0.25, 0.5  # of the level
_NEAR = 2.0  # times the spread
_CALM_STEPS = 5  # in a row, after which a spike is over
_LONGEST_WAIT = 50  # steps
_HUGE = 30.0  # times any earlier loss
_STEADY = 0.5  # the spread of a loss that is a mean over many examples, as a share of its level
_SETTLED = 0.2  # of the first loss; a wider spread is that of single examples
_NEAR_CHANCE = 0.75
_GROWTH = 3.0
_LONGEST_BURST = 20  # steps
_SHARP_DROP = 0.3  # of the rise in the step before


@dataclass
class _Spike:
    """`steps` go from its onset on. `earlier` is the largest size of any loss before it."""

    jump: Jump
    earlier: float
    lead: Lead
    is_restart: bool
    steps: list[StepValues] = field(default_factory=list)

    @property
    def rises(self) -> list[float]:
        return [(values.loss or 0.0) - self.jump.level for values in self.steps]

    @property
    def length(self) -> int:
        """The steps until the loss was last high."""
        rises, jump = self.rises, self.jump
        limit = max(jump.spread, 0.1 * min(max(rises), abs(jump.level)))
        return max(index for index, rise in enumerate(rises, 1) if rise > limit)

    @property
    def is_clear(self) -> bool:
        """Whether noise is ruled out by its height alone."""
        return max(self.rises) > max(FAR * self.jump.spread, _CLEAR_JUMP * abs(self.jump.level))

    @property
    def burst(self) -> int:
        """The steps after which it ended all at once, as bad data does, or else 0."""
        rises = self.rises
        for count in range(1, min(len(rises) - 1, _LONGEST_BURST)):
            last, height = rises[count - 1], median(rises[:count])
            calm = min(max(0.15 * height, 1.5 * self.jump.spread), 0.4 * height)
            # The model may have begun to learn the bad data, and need a while to forget it.
            if count > 1 and rises[count] < _SHARP_DROP * last:
                calm = max(calm, 0.5 * min(last, height / 2))
            if last > 0.5 * height > 0.25 * max(rises) and max(rises[count:]) < calm:
                return count
        return 0


class LossSpike(Rule):
    """The verdict waits until the run has recovered, or has failed to.

    A change of data makes the loss jump as well: at once, with nothing before it, and with a slow
    way down. A loss that is noisy, or comes from a game or a reward, may do nearly anything.
    """

    kind = "loss_spike"
    needs_every_step = True

    def start(self) -> None:
        self._jumps = Jumps(_LEAST_JUMP, _NEAR)
        self._open: _Spike | None = None
        self._largest = self._chance = 0.0
        self._unsettled: deque[StepValues] = deque()
        self._is_erratic = False

    def look(self, evidence: Evidence) -> Suspicion | None:
        """A trained model's run may start near zero, and one hard example is no spike then."""
        self._chance = evidence.chance_loss or self._chance
        self._largest = max(self._largest, self._chance)
        return None

    def follow(self, values: StepValues) -> Suspicion | None:
        spike = self._open
        if values.loss is None:
            return None
        if not math.isfinite(values.loss):
            return self.conclude()
        self._is_erratic |= values.takes_turns or values.loss < 0
        jump = self._jumps.see(values.loss)
        if spike is None and jump is not None:
            spike = self._open = self._begin(list(self.run.recent), jump)
        elif spike is not None:
            spike.steps.append(values)
        self._unsettled.append(values)
        if len(self._unsettled) > DELAY:
            self._largest = max(self._largest, abs(self._unsettled.popleft().loss or 0.0))
        if spike is None:
            return None
        is_over = len(spike.steps) - spike.length >= _CALM_STEPS
        return self.conclude() if is_over or len(spike.steps) > _LONGEST_WAIT else None

    def conclude(self) -> Suspicion | None:
        spike, self._open = self._open, None
        if spike is None:
            return None
        peak = spike.jump.level + max(spike.rises)
        is_fault = self._is_fault(spike, peak)
        is_high = spike.is_clear and peak > 0.5 * abs(self.run.course.start[0])
        if not is_fault and (self._is_erratic or not is_high):
            return None
        onset = spike.steps[0]
        top = spike.steps[spike.rises.index(max(spike.rises))]
        reached = "" if top is onset else f" by step {top.step}"
        if spike.length < len(spike.steps):
            course = f"The run recovered: it was back at step {spike.steps[spike.length].step}."
        else:
            last = spike.steps[-1]
            course = (
                f"The run had not recovered by step {last.step}, with a loss of {last.loss:.3g}."
            )
        seen = (
            f"the loss jumped{onset.place()} from about {spike.jump.level:.3g} to {peak:.3g}"
            f"{reached}, where it had strayed by {spike.jump.spread:.2g} at most."
        )
        parts = seen, spike.lead.sentence, course, _advice(spike)
        message = " ".join(filter(None, parts))
        return Suspicion(spike.lead.where, message, is_note=not is_fault, at=onset)

    def _begin(self, recent: list[StepValues], jump: Jump) -> _Spike:
        start = len(recent) - 1
        while start > max(len(recent) - DELAY, 0):
            loss = recent[start - 1].loss
            if loss is None or not loss - jump.level > jump.spread:
                break
            start -= 1
        rates = [each.rate or 0.0 for each in recent[max(start - DELAY, 0) :]]
        lead = lead_of(recent, recent[start].steps_done, self.run.rates)
        is_restart = lead.cause != "rate" and rates[-1] > RATE_JUMP * min(rates)
        return _Spike(jump, self._largest, lead, is_restart, recent[start:])

    def _is_fault(self, spike: _Spike, peak: float) -> bool:
        rises, jump = spike.rises[: spike.length], spike.jump
        if peak > _HUGE * spike.earlier:
            return True
        if self._is_erratic or spike.is_restart:
            return False
        first, has_cause = abs(self.run.course.start[0]), bool(spike.lead.cause)
        is_steady = jump.spread < _STEADY * jump.level
        # One hard batch that leaves no trace is part of many a data set.
        alarming = _NEAR_CHANCE * self._chance or _HUGE / 3 * spike.earlier
        if spike.burst == 1 and not has_cause and peak < alarming:
            return False
        if not spike.is_clear:
            has_cause = spike.lead.cause in ("rate", "weights", "input")
            is_block = spike.burst > 2 and min(rises[: spike.burst]) > _NEAR * jump.spread
            return is_steady and (has_cause or (is_block and peak > 0.5 * first))
        has_grown = max(rises) > _GROWTH * max(rises[0], FAR * jump.spread)
        if is_steady and peak > 0.5 * first:
            return has_cause or has_grown or bool(spike.burst)
        if peak > 0.5 * spike.earlier and has_cause:
            return True
        is_bad_data = spike.burst > (jump.spread > _SETTLED * first)
        return peak > 2 * spike.earlier and (has_grown or is_bad_data)


def _advice(spike: _Spike) -> str:
    if spike.lead.cause == "rate":
        return "Check the schedule."
    if spike.lead.cause in ("", "input"):
        return "Look at that step's batch. If it is sound, clip gradients or lower the rate."
    return "Lower the learning rate, clip the gradients, or look for code that writes to weights."
