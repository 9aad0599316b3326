"""`watch`: the front end for any training loop."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from layerscope import options
from layerscope.monitor.attachments import Subject, as_probes
from layerscope.monitor.conductor import Conductor
from layerscope.monitor.destinations import FallbackTensorBoard, as_list, as_sink, report_sinks
from layerscope.monitor.monitor import Monitor
from layerscope.monitor.outlet import destination
from layerscope.monitor.running import RUNNING
from layerscope.probes import defaults
from layerscope.probes.base import Probe
from layerscope.records import Position
from layerscope.sinks.base import Resumable, Sink


def watch(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    probes: Iterable[Probe] | Mapping[str, Probe] | Probe | None = None,
    sinks: Sequence[Sink] | Sink | None = None,
    scaler: Any = None,
    start_step: int | None = None,
) -> Monitor:
    """Watch `model` in a loop of your own.

    Example:
        >>> with layerscope.watch(model, optimizer, sinks=[sinks.TensorBoard("runs/a")]) as monitor:
        ...     for inputs, labels in loader:
        ...         loss = train_step(inputs, labels)
        ...         monitor.step(loss)
        ...     monitor.epoch()

    Args:
        optimizer: One or several. With None, a step's gradients are those of its last backward.
        probes: `defaults()` if not given.
        sinks: TensorBoard files under `runs/` if not given.
        scaler: The GradScaler, if the loop uses one.
        start_step: The first step's number: 0, or where a `RunFolder` among the sinks left off.
    """
    subject = Subject.checked(model, optimizer, scaler)
    chosen = defaults() if probes is None else as_probes(probes)
    options.optional_integer("start_step", start_step, 0)
    outputs = list(map(as_sink, as_list(FallbackTensorBoard() if sinks is None else sinks)))
    conductor = Conductor()
    if not conductor.disabled:
        outputs += report_sinks(chosen, outputs)
        _close_superseded(subject, chosen, outputs)
    conductor.add_sinks(outputs)
    conductor.attach(subject, chosen)
    position = _start(outputs if not conductor.disabled else [], start_step)
    try:
        conductor.tally.counters = dict(position.counters)
        conductor.begin(position)
        conductor.tally.count_calls(model)
        conductor.begin_batch(position.step)
    except BaseException:
        conductor.close(failed=True)
        raise
    return Monitor(conductor, plain_loop=True)


def _start(sinks: list[Sink], step: int | None) -> Position:
    stored = (sink.stored_position() for sink in sinks if isinstance(sink, Resumable))
    position = next(stored, Position())
    return position if step in (None, position.step) else Position(step or 0)


def _close_superseded(whole: Subject, probes: list[Probe], sinks: list[Sink]) -> None:
    """Close a monitor that an earlier run of the same notebook cell has left open."""

    def places(sinks: Iterable[Sink]) -> set[object]:
        return {None if isinstance(s, FallbackTensorBoard) else destination(s) for s in sinks}

    for earlier in list(RUNNING):
        attachments = earlier.attachments
        same_place = places(sinks) & places(outlet.sink for outlet in attachments.common)
        if any(
            slot.probe in probes
            or (
                same_place
                and any(
                    whole.part(probe.module).model is subject.model
                    and probe.claims(subject.model) & slot.probe.claims(subject.model)
                    for probe in probes
                )
            )
            for subject, slot in attachments.slots()
        ):
            earlier.close(failed=True)
