"""`Service`: what the sinks for W&B and MLflow have in common."""

from layerscope.records import Frame, Position
from layerscope.sinks.outbox import Outbox
from layerscope.sinks.pace import PacedSink


class Service(PacedSink):
    """A paced sink whose `_send` puts frames into an outbox."""

    def __init__(self, every_n_steps: int, outbox: Outbox) -> None:
        super().__init__(every_n_steps)
        self._outbox = outbox

    def write(self, frame: Frame) -> None:
        """Queue a frame's records. If earlier ones were lost, raise the cause."""
        if self._is_training:
            self._outbox.stay_ready()
        super().write(frame)
        self._outbox.raise_failure()

    def flush(self) -> None:
        """Queue all that waits. Outside a run, also wait until it is sent, for 30 s at most."""
        super().flush()
        if not self._is_training:
            self._outbox.wait()

    def close(self) -> None:
        """Flush, and leave the run open. A `RecordsLost` counts what has never arrived."""
        try:
            super().close()
        finally:
            self._outbox.settle()

    def finish(self, position: Position) -> None:
        """Training has ended: flush. A `RecordsLost` counts what has never arrived."""
        super().finish(position)
        self._outbox.settle(more_may_follow=True)
