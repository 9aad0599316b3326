"""The events of a training run, which a front end reports and the monitor acts on."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from layerscope.compat.needed import what_is_missing
from layerscope.counting.counts import Counts
from layerscope.counting.schedule import BatchCount
from layerscope.errors import warn
from layerscope.manual_logging.queue import LogQueue
from layerscope.monitor.attachments import (
    AttachedModel,
    AttachedProbe,
    Attachment,
    Attachments,
    as_probes,
)
from layerscope.monitor.destinations import as_list, as_sink, limits_tags, run_folders
from layerscope.monitor.probe_runner import ProbeRunner
from layerscope.monitor.routing import GuardedSink, Router
from layerscope.monitor.running import RUNNING, ending
from layerscope.probes import defaults
from layerscope.probes.base import Probe
from layerscope.readings.ranks import rank_and_world_size
from layerscope.readings.target import Target
from layerscope.readings.tracked import Tracking
from layerscope.records import Finding, Frame, Position, Record, Scalar
from layerscope.sinks import RunFolder
from layerscope.stats import is_capturing, placement

_UNSEEN: Any = ...


class Events:
    """The part of `Monitor` that a front end calls: `attach`, and then the `on_` methods.

    Attributes:
        is_disabled: Whether nothing gets attached, because `LAYERSCOPE_DISABLE` is set or a library
            lacks something that layerscope needs.
        attachments: The attached models, probes and sinks.
    """

    def __init__(self) -> None:
        switch = os.environ.get("LAYERSCOPE_DISABLE", "").lower()
        self.is_disabled = switch not in ("", "0", "false", "no")
        if not self.is_disabled and (missing := what_is_missing()):
            self.is_disabled = True
            warn(
                f"{missing} layerscope cannot work without that, so training goes on and nothing "
                "is recorded. Upgrade layerscope, or install an earlier release of that library."
            )
        if not self.is_disabled:
            placement.chosen_path()  # a wrong name raises now, and not as a warning in each step
        self._counts = Counts(*rank_and_world_size())
        self.attachments = Attachments()
        self._router = Router(self._counts, self.attachments.sinks)
        self._metrics: dict[str, float] = {}
        self._queue = LogQueue(self._router.write, self._metrics)
        self._tracking = Tracking()
        self._findings: list[Finding] = []
        self._runners: dict[AttachedModel, ProbeRunner] = {}
        self._ranks: tuple[int, int] | None = None
        self._about_run: dict[str, Any] = {}
        self._resumed: BatchCount | None = None
        self._seeks_optimizers = False

    @property
    def is_running(self) -> bool:
        """True from `on_start` to `on_finish`."""
        return self._counts.is_running

    @property
    def should_stop(self) -> bool:
        """Whether a probe has asked for training to end. All ranks get the same answer."""
        return any(runner.stop_agreed for runner in self._runners.values())

    def attach(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        probes: Iterable[Probe] | Mapping[str, Probe] | Probe | None = None,
        sinks: Any = None,
        *,
        scaler: Any = None,
        root: nn.Module | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        share_sinks: bool = True,
        has_named_sinks: bool = True,
    ) -> Attachment:
        """Watch a model, before a run or during one. `detach` undoes it.

        Args:
            probes: `defaults()` if not given.
            sinks: One or a list. A `Report` among the probes then adds its run folder.
            root: The wrapper, such as DDP, that the framework has put around `model`.
            output_transform: Gets this model's loss from the `output` of `on_batch_end`.
            share_sinks: False keeps other probes from writing to `sinks`.
            has_named_sinks: False if the user has not chosen `sinks`. The default probes then get
                a run folder as well.
        """
        whole = AttachedModel.checked(model, optimizer, scaler, root, output_transform)
        chosen = defaults() if probes is None else as_probes(probes)
        given = [] if sinks is None else list(map(as_sink, as_list(sinks)))
        if self.is_disabled:
            return Attachment()
        own, shared = ([], given) if share_sinks or not chosen else (given, [])
        if sinks is not None:
            others = [*given, *(each.sink for each in self.attachments.shared)]
            shared = shared + run_folders(chosen, others, has_named_sinks=has_named_sinks)
        replaced, chosen = self.attachments.sort_out(whole, chosen, given)
        self.detach(Attachment(replaced))
        known = self._router.sinks()
        added = self.attachments.add(whole, chosen, own, shared)
        if any(probe.enabled and probe.counts_examples for probe in chosen):
            self._counts.count_examples()
        self._begin_added(known)
        return added

    def detach(self, attachment: Attachment) -> None:
        """Take probes and sinks away, and close the sinks that nothing writes to any more."""
        self._queue.drain()
        before = self._router.sinks()
        self.attachments.shared[:] = [
            s for s in self.attachments.shared if s not in attachment.sinks
        ]
        for model in list(self.attachments.models):
            runner = self._runners.get(model)
            gone = [each for each in model.probes if each in attachment.probes]
            if runner is not None and gone:
                self._write(runner, self._counts.step)
                runner.forget(gone)
            model.probes[:] = [each for each in model.probes if each not in gone]
            # With other ranks there, the runner stays, since they count on it for exchanges.
            if gone and not model.probes and (runner is None or self._counts.world_size == 1):
                self.attachments.models.remove(model)
                if runner is not None:
                    self._runners.pop(model).release()
        for sink in before:
            if sink not in self._router.sinks():
                self._router.tell("finish", [sink] if self.is_running else [])
                sink.call("close")

    def on_setup(self, *, will_train: bool = True, ranks: tuple[int, int] | None = None) -> None:
        """The framework prepares to train, or to evaluate. A run that a crash has left is ended.

        Args:
            will_train: Hold back what the user logs until `on_start` tells the step.
            ranks: This process's rank and the number of ranks, if torch does not know them.
        """
        self.on_finish(failed=True)
        self._ranks = ranks
        self._counts.rank, self._counts.world_size = ranks or rank_and_world_size()
        if will_train:
            self._queue.postpone()
        else:
            self._queue.catch_up()

    def on_start(
        self,
        position: Position,
        *,
        config: Mapping[str, Any] | None = None,
        announces_gradients: bool = False,
        batches_per_epoch: float | None = None,
        scaler: Any = None,
        steps_done: int | None = None,
    ) -> None:
        """Training starts, or resumes, at `position`.

        Args:
            config: The run's hyperparameters.
            announces_gradients: Whether `on_gradients_ready` will be called.
            batches_per_epoch: For a framework that counts batches and not optimizer steps. Give
                `position.counters["batches"]` too, and infinity if the epoch's length is unknown.
            scaler: The framework's GradScaler, for the models that were attached without one.
            steps_done: For a framework whose first step is not number 0: the steps done so far.
        """
        self.on_finish(failed=True)
        counts, self._findings = self._counts, []
        counts.rank, counts.world_size = self._ranks or rank_and_world_size()
        counts.start(position, self._router.stored_positions())
        RUNNING.add(self)
        self._about_run = {"config": config or {}, "announces_clipping": announces_gradients}
        for model in self.attachments.models:
            model.scaler = model.scaler or scaler
        self._resumed = None
        counts.done = position.step if steps_done is None else steps_done
        if batches_per_epoch is not None:
            self._resumed = BatchCount(position.counters["batches"], batches_per_epoch)
            counts.done = self._resumed.batches
        self._begin_added([])
        counts.count_calls(next((each.whole for each in self.attachments.models), None))
        self._queue.catch_up()

    def on_epoch_start(self) -> None:
        """From now on, a value that is logged for "the epoch" belongs to the new one."""
        self._counts.between_epochs = False

    def on_batch_start(
        self,
        step: int,
        batch: Any = _UNSEEN,
        *,
        accumulating: bool = False,
        index: int | None = None,
    ) -> None:
        """A batch is about to be trained on. It opens a step, unless one is open.

        Args:
            step: The x-value that the step's records get.
            batch: The batch, if the framework shows it.
            accumulating: Whether more batches are known to come before the optimizer steps.
            index: The batch's number in its epoch, from 0, for findings to name.
        """
        if is_capturing():  # a batch that goes into a CUDA graph does not run, and does not count
            return
        self._counts.step = step
        if batch is not _UNSEEN:
            self._counts.see_batch(batch)
        for runner in self._runners.values():
            runner.begin_batch(step, None if batch is _UNSEEN else batch, accumulating, index)

    def on_gradients_ready(self, optimizer: Optimizer) -> None:
        """The optimizer's gradients are whole, and the framework is about to clip them."""
        if self._about_run.get("announces_clipping") and not is_capturing():
            for runner in self._runners.values():
                runner.before_clipping(optimizer)

    def on_batch_end(
        self, loss: Any = None, *, ends_step: bool | None = None, output: Any = None
    ) -> None:
        """The batch is done, and so is the optimizer's step if one was due.

        Args:
            loss: A number or a tensor; or a function for it, which is called only if needed.
            ends_step: By default, each model's step ends if its optimizer has stepped.
            output: What the training step returned, for a model with an `output_transform`.
        """
        if is_capturing():
            return
        self._counts.end_batch(ends_step)
        if ends_step is not False:
            self._queue.step_ended()
        for model, runner in self._runners.items():
            if runner.is_open:
                self._show_counts(runner.target)
                transform = model.output_transform
                runner.end_batch(loss if transform is None else lambda f=transform: f(output))
                if runner.window_is_over if ends_step is None else ends_step:
                    self._end_step(runner)
        self._router.keep_up()

    def on_epoch_end(self, epochs: int) -> None:
        """This many epochs are now finished."""
        self._queue.drain()
        for runner in self._runners.values():
            runner.target.epoch = epochs
            self._between_steps(runner, "end_epoch")
            runner.steps.restart_clock()
        self._counts.epoch, self._counts.between_epochs = epochs, True
        self._router.tell("advance")

    def on_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """The user has logged these through the framework. With a step, a run folder plots them."""
        self._metrics.update(metrics)
        if metrics and step is not None:
            self._router.write(Frame(step, (), self._counts.epoch, metrics=metrics))

    def on_finish(self, error: BaseException | None = None, *, failed: bool = False) -> None:
        """Training has ended: remove all hooks, and flush. The monitor may start another run.

        Args:
            error: The exception that has ended it.
            failed: It has ended badly, but the exception is not known.
        """
        counts, failed = self._counts, failed or error is not None
        if not failed:
            self._queue.catch_up()
        if not self.is_running:
            return
        counts.is_running = False
        counts.count_calls(None)
        RUNNING.discard(self)
        runners, self._runners = list(self._runners.values()), {}
        with ExitStack() as stack:
            stack.callback(self.flush)
            stack.callback(self._hand_on_report)
            stack.callback(self._router.tell, "finish")
            for runner in runners:
                stack.callback(runner.release)
            self._queue.drain()
            if not failed and counts.step == counts.next_step > 0:
                self._router.call("keep_step", counts.step)  # what was logged after the last step
            for runner in runners:
                if failed:
                    message, status = ending(counts.step, error)
                    runner.target.note(message, status=status)
                else:
                    runner.warn_of_missed_steps()
                self._between_steps(runner, "crash" if failed else "finish")

    def flush(self) -> None:
        """Have every sink hand on what it holds."""
        self._queue.drain()
        if self.is_running:
            self._router.tell("advance")
        self._router.call("flush")

    def close(self, error: BaseException | None = None) -> None:
        """End the run, which `error` may have ended, and close what the sinks opened themselves."""
        try:
            self._queue.catch_up()
            self.on_finish(error)
        finally:
            self._router.call("close")

    def on_exit(self, error: BaseException | None) -> None:
        """Python exits, and the framework has not reported the run's end."""
        try:
            self.on_finish(error, failed=True)
        finally:
            self.close()

    def _hand_on_report(self) -> None:
        folders = (each.sink for each in self._router.sinks() if isinstance(each.sink, RunFolder))
        reports = (folder.path / "report.html" for folder in folders)
        if (report := next(filter(Path.is_file, reports), None)) is not None:
            self._router.call("store_report", report)

    def _begin_added(self, known: list[GuardedSink]) -> None:
        """In a run, start the probes that have not been started, and the sinks not yet `known`."""
        if not self.is_running:
            return
        counts = self._counts
        self._router.tell("begin", [sink for sink in self._router.sinks() if sink not in known])
        for model in self.attachments.models:
            if model not in self._runners:
                target = Target(
                    *(model.model, model.optimizers, model.scaler, model.root),
                    step=counts.step,
                    steps_done=counts.done,
                    epoch=counts.epoch,
                    metrics=self._metrics,
                    rank=counts.rank,
                    world_size=counts.world_size,
                    seeks_optimizers=self._seeks_optimizers and not model.optimizers,
                    **self._about_run,
                )
                resumed = self._resumed and BatchCount(counts.done, self._resumed.per_epoch)
                runner = ProbeRunner(target, model, resumed, self, self._tracking)
                self._runners[model] = runner
            self._runners[model].start_new_probes()

    def _show_counts(self, target: Target) -> None:
        counters = self._counts.counters
        target.batches, target.examples = counters.get("batches"), counters.get("examples")
        target.estimated = counters.get("estimated", ())

    def _end_step(self, runner: ProbeRunner) -> None:
        loss = None
        if runner.target.seeks_optimizers:  # these stay, whatever becomes of the step
            self._write(runner, self._counts.step)
        try:
            loss = runner.end_step()
        finally:  # a finding that raises is written first
            self._write(runner, self._counts.step, loss, of_step=True)
            runner.steps.restart_clock()

    def _between_steps(self, runner: ProbeRunner, moment: str) -> None:
        """Call a method of each probe, whose records belong to the last step that ended."""
        target, counts = runner.target, self._counts
        target.step = counts.last_step
        self._show_counts(target)
        try:
            if moment != "end_epoch":
                runner.steps.finish(failed=moment == "crash")
            if moment == "finish" or (moment == "end_epoch" and runner.has_stepped):
                for attached in runner.probes:
                    attached.run(target, lambda probe: getattr(probe, moment)(target))
        finally:
            target.step = counts.step
            self._write(runner, counts.last_step)

    def _write(
        self, runner: ProbeRunner, step: int, loss: float | None = None, *, of_step: bool = False
    ) -> None:
        for attached in runner.probes:
            frames, attached.frames = attached.frames, []
            for frame in frames:
                routed = self._routed(attached, list(frame.records))
                self._router.route(routed, replace(frame, records=()), of_step=of_step)
        shared = runner.take_shared_records()
        if loss is None and not shared and not any(each.records for each in runner.probes):
            return
        routed = {sink: list[Record]() for sink in self.attachments.shared}
        for attached in runner.probes:
            records, attached.records = attached.records, []
            self._findings += [record for record in records if type(record) is Finding]
            for sink, own in self._routed(attached, records).items():
                routed.setdefault(sink, []).extend(own)
        if loss is not None and runner.attached.loss_tag is not None:
            shared, loss = [*shared, Scalar(runner.attached.loss_tag, loss)], None
        frame = Frame(step, tuple(shared), self._counts.epoch, loss=loss)
        self._router.route(routed, frame, of_step=of_step)

    def _routed(
        self, attached: AttachedProbe, records: list[Record]
    ) -> dict[GuardedSink, list[Record]]:
        sinks = [*self.attachments.shared, *attached.sinks]
        thinned = attached.probe.thinned
        return {sink: thinned(records) if limits_tags(sink.sink) else records for sink in sinks}
