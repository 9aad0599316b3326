"""Where the schedule of a resumed run stands."""

import math
from dataclasses import dataclass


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
