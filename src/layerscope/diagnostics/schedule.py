"""A learning rate that is gone too early."""

from layerscope.diagnostics.rule import Rule, Suspicion
from layerscope.readings.step_values import StepValues

# A share of the highest rate, and for how many times the steps before it must hold.
_VANISHED = {1e-4: 0.5, 2e-3: 3.0}


class RateVanished(Rule):
    """The planned end is not known, so the rate must stay gone for a good part of the run."""

    kind = "rate_vanished"
    explains = ("update_too_small", "updates_lost_to_rounding")
    needs_every_step = True

    def start(self) -> None:
        self._since: dict[float, StepValues] = {}

    def follow(self, values: StepValues) -> Suspicion | None:
        if values.rate is None:
            return None
        for share, factor in _VANISHED.items():
            if values.rate > share * self.run.rates.highest:
                self._since.pop(share, None)
                continue
            since = self._since.setdefault(share, values)
            gone = values.steps_done - since.steps_done
            if gone >= max(self.thresholds.patience_steps, factor * since.steps_done):
                return Suspicion("", self._describe(values.rate, gone), at=since)
        return None

    def _describe(self, rate: float, gone: int) -> str:
        if not (highest := self.run.rates.highest):
            return (
                f"the learning rate has been zero for {gone} steps. Call the scheduler's step() "
                "after the optimizer's."
            )
        return (
            f"the learning rate has fallen from {highest:.3g} to {rate:.3g}, and has been "
            f"next to nothing for {gone} steps. Check the schedule's length, and whether it counts "
            "epochs but is stepped after each batch."
        )
