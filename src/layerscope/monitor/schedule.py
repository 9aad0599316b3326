"""Which steps are sampled."""

import math
from dataclasses import dataclass


def is_sampled(steps_done: int, period: int) -> bool:
    """True for the first step, then the n-th, the 2n-th and so on."""
    return steps_done == 0 or (steps_done + 1) % period == 0


@dataclass(frozen=True)
class BatchCount:
    """Where a resumed run stands, in a framework that counts batches and not optimizer steps."""

    batches: int
    per_epoch: int | None = None

    def steps(self, window: int) -> int:
        """The optimizer steps so far, if one takes `window` batches."""
        if self.batches % window == 0 or not self.per_epoch:
            return math.ceil(self.batches / window)
        # The run resumes between windows, so they must start afresh with each epoch.
        epochs, rest = divmod(self.batches, self.per_epoch)
        return epochs * math.ceil(self.per_epoch / window) + math.ceil(rest / window)
