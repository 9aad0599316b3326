"""Turning a Trainer's events into calls on its one conductor."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from layerscope.callbacks.lightning.loggers import sinks_for
from layerscope.hooks.optimizers import as_optimizers, held_by
from layerscope.monitor.attachments import Subject
from layerscope.monitor.conductor import Conductor
from layerscope.monitor.destinations import Report
from layerscope.monitor.monitor import Monitor
from layerscope.monitor.outlet import Outlet
from layerscope.monitor.schedule import BatchCount
from layerscope.records import Frame, Position


class Driver:
    def __init__(self) -> None:
        self.conductor = Conductor()
        self.conductor.journal.postpone()
        self.monitor = Monitor(self.conductor)
        self._loggers: list[Any] | None = None
        self._outlets: list[Outlet] = []
        self._global_step = 0
        self._is_starting = False
        self._wants_metrics = False
        self._metrics_seen: dict[str, Any] = {}
        self._latest_points: dict[str, tuple[int, str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """`ddp_spawn` pickles the Trainer, and each process then starts afresh."""
        return Driver, ()

    def set_up(self, trainer: Any, callbacks: list[Any]) -> None:
        conductor = self.conductor
        conductor.journal.muted = False  # a sanity check may have ended in an exception
        conductor.rank, conductor.world_size = trainer.global_rank, trainer.world_size
        reports = [c for c in callbacks if isinstance(c, Report) and c.enabled]
        self._wants_metrics = not conductor.disabled and (
            bool(reports) or any(callback.kind == "run" for callback in callbacks)
        )
        loggers = [*trainer.loggers, *reports]
        if loggers != self._loggers and not conductor.disabled:
            self._loggers = loggers
            conductor.remove([], self._outlets)
            if trainer.is_global_zero:
                self._outlets = conductor.add_sinks(sinks_for(trainer, reports))
        if trainer.state.fn == "fit":  # a checkpoint may yet move the step
            conductor.journal.postpone()
        else:
            conductor.journal.catch_up()

    def begin(self, trainer: Any, pl_module: Any, callbacks: list[Any]) -> None:
        conductor = self.conductor
        conductor.finish(failed=True)
        self.set_up(trainer, callbacks)  # for callbacks that were added after `setup`
        conductor.attachments.subjects.clear()
        conductor.attach(_subject(trainer, pl_module), callbacks)
        # In manual optimization the user has clipped by the time that Lightning's hook comes.
        conductor.announces_clipping = bool(pl_module.automatic_optimization)
        conductor.config = dict(pl_module.hparams)
        conductor.move_to(logger_step(trainer), trainer.current_epoch)
        self._is_starting = True

    def _start_run(self, trainer: Any, pl_module: Any) -> None:
        """At the first batch: after a resume, Lightning settles its counts only by then."""
        self._is_starting = False
        conductor, step = self.conductor, logger_step(trainer)
        # In manual optimization Lightning counts batches, and knows nothing of accumulation.
        per_epoch = trainer.num_training_batches
        resumed = BatchCount(step, int(per_epoch) if math.isfinite(per_epoch) else None)
        conductor.begin(
            Position(step, trainer.current_epoch, {"batches": _batches_done(trainer, step)}),
            None if pl_module.automatic_optimization else resumed,
        )

    def begin_batch(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._is_starting:
            self._start_run(trainer, pl_module)
        self._global_step = trainer.global_step
        accumulating = pl_module.automatic_optimization and not (
            (batch_idx + 1) % trainer.accumulate_grad_batches == 0
            or batch_idx + 1 == trainer.num_training_batches
            or trainer.is_last_batch
        )
        self.conductor.tally.add_batch(batch)
        self.conductor.begin_batch(logger_step(trainer), batch, accumulating=accumulating)

    def before_clipping(self, optimizer: Any) -> None:
        if self.conductor.announces_clipping:
            self.conductor.before_clipping(optimizer)

    def end_batch(self, trainer: Any, pl_module: Any, outputs: Any) -> None:
        def loss(subject: Subject) -> Any:
            value = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            if value is None or not pl_module.automatic_optimization:
                return value
            return value * trainer.accumulate_grad_batches

        conductor = self.conductor
        has_stepped = trainer.global_step != self._global_step
        ends_step = has_stepped if pl_module.automatic_optimization else None
        conductor.end_batch(loss, ends_step=ends_step)
        if conductor.should_stop:
            trainer.should_stop = True
        if ends_step is not False and (conductor.step + 1) % max(trainer.log_every_n_steps, 1) == 0:
            self.take_metrics(trainer)

    def end_epoch(self, trainer: Any) -> None:
        self.conductor.end_epoch(trainer.current_epoch + 1)

    def take_metrics(self, trainer: Any) -> None:
        """Pass on what the user has logged since the last time, for the run folder."""
        if not self._wants_metrics or trainer.sanity_checking:
            return
        conductor, fresh = self.conductor, {}
        step = conductor.last_step if conductor.running else max(logger_step(trainer) - 1, 0)
        for name, value in trainer.logged_metrics.items():
            # Lightning keeps old values in this dict; a newly logged one is a new object.
            if self._metrics_seen.get(name) is not value and name not in ("epoch", "step"):
                self._metrics_seen[name] = value
                if not isinstance(value, Tensor) or value.numel() == 1:
                    point = step, repr(float(value))  # as text, so that NaN equals itself
                    if self._latest_points.get(name) != point:
                        self._latest_points[name], fresh[name] = point, float(value)
        if fresh:
            conductor.metrics.update(fresh)
            conductor.write(Frame(step, (), conductor.epoch, metrics=fresh))


def logger_step(trainer: Any) -> int:
    """The x-axis of Lightning's loggers. The public `global_step` counts each optimizer's steps."""
    loop = getattr(trainer.fit_loop, "epoch_loop", None)
    return int(getattr(loop, "_batches_that_stepped", trainer.global_step))


def _batches_done(trainer: Any, step: int) -> int:
    """Training batches over all epochs, for which the Trainer has no public name."""
    try:
        return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)
    except AttributeError:
        return step * trainer.accumulate_grad_batches


def _subject(trainer: Any, pl_module: nn.Module) -> Subject:
    real = [o for o in trainer.optimizers if isinstance(getattr(o, "optimizer", o), Optimizer)]
    return Subject(
        pl_module,
        tuple(filter(held_by, as_optimizers(real))),  # a module without one gets an empty stand-in
        getattr(trainer.precision_plugin, "scaler", None),
        root=trainer.strategy.model,
    )
