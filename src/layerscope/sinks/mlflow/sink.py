"""`MLflow`: records into an MLflow run that the user has started."""

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from layerscope import options
from layerscope.errors import require
from layerscope.records import Artifact, Frame, Graph, Histogram, HParams, Scalar
from layerscope.sinks.outbox import Outbox, Send
from layerscope.sinks.pace import EVERY_N_STEPS
from layerscope.sinks.service import Service

if TYPE_CHECKING:
    from layerscope.sinks.mlflow.run import RunWriter

# A run has one file for a text's tag and step, so its sinks must pool theirs.
_runs: "WeakValueDictionary[tuple[str, str], RunWriter]" = WeakValueDictionary()


class MLflow(Service):
    """Writes to the run `run_id`, or else to the active run. It never starts or ends one.

    MLflow has no place for histograms and graphs. Add a `RunFolder` to see those: its report is
    then stored with the run.

    Args:
        tracking_uri: The server or store that has the run. By default, MLflow's current one.
        every_n_steps: The numbers of every step go as their mean and extremes over so many steps.

    >>> for_watch = [sinks.MLflow(), sinks.RunFolder()]
    """

    holds_histograms = False

    def __init__(
        self,
        run_id: str | None = None,
        *,
        tracking_uri: str | None = None,
        every_n_steps: int = EVERY_N_STEPS,
    ) -> None:
        require("mlflow", "mlflow")
        super().__init__(every_n_steps, Outbox("MLflow", _may_pass))
        self._given = None if run_id is None else options.text("run_id", run_id)
        self._uri = None if tracking_uri is None else options.text("tracking_uri", tracking_uri)
        self._run: RunWriter | None = None
        self._last_step = 0

    @property
    def run_id(self) -> str | None:
        """The given run, or the active one, or else the last that was written to before `close`."""
        if self._given is not None:
            return self._given
        if (active := require("mlflow", "mlflow").active_run()) is not None:
            return active.info.run_id
        return None if self._run is None else self._run.id

    @property
    def destination(self) -> Hashable:
        """Equal for two sinks that write to the same run."""
        return "mlflow", self.run_id

    def write(self, frame: Frame) -> None:
        """Queue the frame's records. If earlier ones were lost, raise the cause."""
        if frame.records:
            self._opened()
            self._last_step = frame.step
            super().write(frame)

    def store_report(self, path: Path) -> None:
        """Keep a run folder's report among the run's artifacts, in the folder `layerscope`."""
        report = Frame(self._last_step, (Artifact("report", Path(path)),))
        self._outbox.put(self._opened().store_report, report)

    def close(self) -> None:
        """Flush. The run stays open, and a later `write` looks for the active run anew."""
        try:
            super().close()
        finally:
            self._run = None

    def __repr__(self) -> str:
        return f"MLflow({self.run_id or ''})"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_run": None}

    def _send(self, frame: Frame) -> None:
        assert self._run is not None
        scalars = [each for each in frame.records if isinstance(each, Scalar)]
        others = [r for r in frame.records if not isinstance(r, Scalar | Histogram | Graph)]
        for record in others:
            if isinstance(record, HParams):
                scalars += [Scalar(tag, value) for tag, value in record.metrics.items()]
        if scalars:
            self._outbox.put(self._scalar_store(self._run), replace(frame, records=tuple(scalars)))
        if others:
            self._outbox.put(self._run.store_others, replace(frame, records=tuple(others)))

    def _scalar_store(self, run: "RunWriter") -> Send:
        return run.store_scalars

    def _opened(self) -> "RunWriter":
        if (run_id := self.run_id) is None:
            raise RuntimeError(
                "No MLflow run is active: call mlflow.start_run() before training, or name the "
                "run, as in sinks.MLflow(run_id)"
            )
        if self._run is None or self._run.id != run_id:
            from layerscope.sinks.mlflow.run import RunWriter

            self.flush()  # what waits belongs to the run before
            place = self._uri or require("mlflow", "mlflow").get_tracking_uri(), run_id
            self._run = _runs.setdefault(place, RunWriter(*place))
        return self._run


def _may_pass(error: Exception) -> bool:
    """MLflow gives the status 500 also to a server that it cannot reach."""
    status = getattr(error, "get_http_status_code", lambda: 0)()
    return status == 429 or status >= 500 or isinstance(error, ConnectionError | TimeoutError)
