"""Attaching probes to an Ignite engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from layerscope import sinks
from layerscope.callbacks.ignite.driver import Driver
from layerscope.monitor.attachments import Subject, as_probes
from layerscope.monitor.destinations import FallbackTensorBoard, as_list, as_sink, report_sinks
from layerscope.monitor.monitor import Monitor
from layerscope.monitor.outlet import Outlet
from layerscope.monitor.slots import Slot
from layerscope.probes import defaults
from layerscope.probes.base import Probe
from layerscope.sinks.base import Sink


class Handle:
    """Undoes one `attach`, by `remove()` or at the end of a `with` block."""

    def __init__(self, driver: Driver, slots: list[Slot], common: list[Outlet]) -> None:
        self._driver = driver
        self._slots = slots
        self._common = common

    @property
    def monitor(self) -> Monitor:
        return self._driver.monitor

    def remove(self) -> None:
        self._remove(None)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._remove(error)

    def _remove(self, error: BaseException | None) -> None:
        conductor = self._driver.conductor
        try:
            if all(slot in self._slots for _, slot in conductor.attachments.slots()):
                self._driver.stop_listening()
                conductor.finish(error=error)
        finally:
            conductor.remove(self._slots, self._common)


def attach(
    engine: Any,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    probes: Iterable[Probe] | Mapping[str, Probe] | Probe | None = None,
    logger: Any = None,
    scaler: Any = None,
    output_transform: Callable[[Any], Any] | None = None,
) -> Handle:
    """Watch `model` while `engine` trains it.

    Example:
        >>> attach(trainer, model, optimizer, defaults(), logger=[tb_logger, wandb_logger])

    Args:
        optimizer: One or several. With None, every iteration is a step.
        probes: `defaults()` if not given.
        logger: Ignite's `TensorboardLogger` or `WandBLogger`, a sink, or a list of them. If not
            given, the engine's other sinks, or else TensorBoard files under `runs/`.
        scaler: The GradScaler, if the training step uses one.
        output_transform: Gets the loss from `engine.state.output`. By default the output is the
            loss if it is a number, or holds it under "loss".
    """
    if not hasattr(engine, "add_event_handler"):
        raise TypeError(f"engine must be an ignite.engine.Engine, got {engine!r}")
    if output_transform is not None and not callable(output_transform):
        raise TypeError(f"output_transform must be a function or None, got {output_transform!r}")
    subject = Subject.checked(model, optimizer, scaler)
    subject.output_transform = output_transform
    chosen = defaults() if probes is None else as_probes(probes)
    if "_layerscope" not in vars(engine):
        engine._layerscope = Driver()
    driver: Driver = engine._layerscope
    conductor = driver.conductor
    if conductor.disabled:
        return Handle(driver, [], [])
    if logger is None:
        outputs = driver.monitor.sinks or [FallbackTensorBoard()]
    else:
        # Under idist, the usual pattern makes loggers on rank 0 and leaves None elsewhere.
        outputs = [_sink_for(item) for item in as_list(logger) if item is not None]
    folders = report_sinks(chosen, outputs)
    slots = conductor.attach(subject, chosen, outputs)
    common = conductor.add_sinks(folders if chosen else outputs)
    driver.listen(engine)
    return Handle(driver, slots, common)


class Attachable(Probe):
    """Inherit from a probe and from this to give it an `attach` method."""

    def attach(
        self,
        engine: Any,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        logger: Any = None,
        scaler: Any = None,
        output_transform: Callable[[Any], Any] | None = None,
    ) -> Handle:
        """Attach this one probe; see `layerscope.callbacks.ignite.attach`."""
        return attach(engine, model, optimizer, [self], logger, scaler, output_transform)


def _sink_for(logger: Any) -> Sink:
    kinds = {kind.__name__ for kind in type(logger).__mro__}
    if "TensorboardLogger" in kinds:
        return sinks.TensorBoard(logger.writer)
    if "WandBLogger" in kinds:
        return sinks.WandB(logger.run)
    try:
        return as_sink(logger)
    except TypeError:
        raise TypeError(
            "logger must be Ignite's TensorboardLogger or WandBLogger, a layerscope sink, or a "
            f"list of them; got {logger!r}"
        ) from None
