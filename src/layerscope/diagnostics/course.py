"""Following the level of the loss over many steps."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from layerscope.diagnostics.evidence import Evidence
from layerscope.diagnostics.leaders import Lead, Rates, lead_of
from layerscope.readings.step_values import StepValues

BLOCK = 10  # steps
BLOCKS = 5  # for which a loss must stay up, and whose median is its level
ABOVE_CHANCE = 1.5
SAME = 0.97  # of a level; a loss that stays above this has not fallen
_RISE, _DWARFS = 0.15, 3.0


class Span(NamedTuple):
    first: StepValues
    level: float


class _Climb(NamedTuple):
    """The loss has left the level `base`, and has not been back below `calm`."""

    onset: StepValues
    base: float
    calm: float
    lead: Lead


class Course:
    """Goes by the medians of blocks of steps, which neither noise nor a spike can move.

    Attributes:
        start: The first two losses.
        first_level: That of the first block.
        has_new_block: Whether the latest step has completed one.
        is_game: Whether the loss is that of players who work against each other, as in a GAN.
    """

    def __init__(self) -> None:
        self.blocks: deque[Span] = deque(maxlen=BLOCKS)
        self.best: Span | None = None
        self.start: list[float] = []
        self.first_level: float | None = None
        self.has_new_block = self.is_game = False
        self.climb: _Climb | None = None
        self._chances: list[float] = []  # the least and the greatest
        self._steps: list[StepValues] = []

    @property
    def level(self) -> float:
        return median(block.level for block in self.blocks)

    @property
    def is_stuck(self) -> bool:
        """Whether the loss is still where it started."""
        if (first := self.first_level) is None or self.is_game:
            return False
        margin = 0.1 * abs(first)
        return self.level > first - margin and min(self.start) < first + 3 * margin

    @property
    def chance(self) -> float | None:
        """Unknown unless the samples agree: a sum over a varying number of tokens has none."""
        known = self._chances
        return known[1] if len(known) == 2 and known[0] > SAME * known[1] else None

    def see_sample(self, evidence: Evidence) -> None:
        if (found := evidence.cross_entropy) is not None:
            self._chances += [evidence.chance_loss] if evidence.chance_loss else []
            self._chances = sorted(self._chances)[:: max(len(self._chances) - 1, 1)]
            # A discriminator is called on real and on made-up data, and belongs at chance.
            self.is_game |= found.is_binary and found.multiples[1] != 1

    def see_step(self, recent: Sequence[StepValues], rates: Rates) -> None:
        """The step is the last of `recent`."""
        values, self.has_new_block = recent[-1], False
        if values.loss is None or not math.isfinite(values.loss):
            return
        self.is_game |= values.takes_turns
        self.start += [values.loss] * (len(self.start) < 2)
        self._steps.append(values)
        if len(self._steps) < BLOCK:
            return
        block = Span(self._steps[0], median(each.loss or 0.0 for each in self._steps))
        self._steps, self.has_new_block = [], True
        self._note_climb(block, list(recent), rates)
        self.blocks.append(block)
        if self.best is None or block.level < self.best.level:
            self.best = block
        if self.first_level is None:
            self.first_level = block.level

    def _note_climb(self, block: Span, steps: list[StepValues], rates: Rates) -> None:
        """A sudden climb shows against the latest blocks, and a slow one against the best."""
        start, climb = max(self.start), self.climb
        if climb is not None and block.level <= climb.calm:
            climb = self.climb = None
        levels = [each.level for each in self.blocks] or [start]
        latest = median(levels)
        # An earlier climb gives way to a new one once it has come to rest, or is dwarfed by it.
        if climb:
            is_at_rest = climb.calm < min(levels) > max(levels) - _RISE * abs(latest)
            is_dwarfed = block.level - climb.base > _DWARFS * (max(levels) - climb.base)
            if not (is_at_rest or (is_dwarfed and not climb.lead.cause)):
                return
        lowest = min(self.best.level if self.best else start, start)
        for base, share in [(latest, _RISE), (lowest, 2 * _RISE)][: 1 if climb else 2]:
            calm = base + share * max(abs(base), start - base)
            if block.level > calm:
                noise = max((each.loss or 0.0 for each in steps[: -2 * BLOCK]), default=start)
                high = max(calm, min(base + 0.25 * (block.level - base), noise + 2 * abs(noise)))
                onset = _first_above(steps[-2 * BLOCK :], high)
                lead = lead_of(steps, onset.steps_done, rates)
                self.climb = _Climb(onset, base, calm, lead)
                return


def _first_above(steps: list[StepValues], level: float) -> StepValues:
    """The step that best parts those below the level from those above it."""
    above = [1 if (each.loss or 0.0) > level else -1 for each in steps]
    return steps[max(range(len(steps)), key=lambda index: (sum(above[index:]), index))]
