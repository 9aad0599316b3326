"""The Lightning side of every callback: it passes the Trainer's events to one shared driver."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from layerscope.callbacks.lightning.driver import Driver
from layerscope.errors import missing_extra
from layerscope.probes.base import Probe


def _callback_classes() -> tuple[type, ...]:
    """The two packages have distinct `Callback` classes, and a Trainer accepts only its own."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ModuleNotFoundError):
            found.append(import_module(package).Callback)
    if not found:
        raise missing_extra("lightning", "lightning")
    return tuple(found)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:

    class _Callback(*_callback_classes()):
        pass


class ProbeCallback(Probe, _Callback):
    """Inherit from a probe and from this to make it a Lightning callback.

    >>> class MyCallback(MyProbe, ProbeCallback): ...
    """

    @staticmethod
    def driver_of(trainer: Any) -> Driver:
        if "_layerscope" not in vars(trainer):
            trainer._layerscope = Driver()
        return trainer._layerscope

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if driver := self._leads(trainer):
            driver.set_up(trainer, _ours(trainer))

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self.driver_of(trainer).conductor.journal.muted = True

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        self.driver_of(trainer).conductor.journal.muted = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if driver := self._leads(trainer):
            driver.begin(trainer, pl_module, _ours(trainer))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if driver := self._leads(trainer):
            driver.take_metrics(trainer)
            driver.conductor.between_epochs = False

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if driver := self._leads(trainer):
            driver.begin_batch(trainer, pl_module, batch, batch_idx)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if driver := self._leads(trainer):
            driver.before_clipping(optimizer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if driver := self._leads(trainer):
            driver.end_batch(trainer, pl_module, outputs)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if driver := self._leads(trainer):
            driver.take_metrics(trainer)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self.on_validation_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if driver := self._leads(trainer):
            driver.end_epoch(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if driver := self._leads(trainer):
            driver.take_metrics(trainer)
            driver.conductor.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if driver := self._leads(trainer):
            driver.conductor.close(error=exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if driver := self._leads(trainer):
            driver.conductor.close()

    def _leads(self, trainer: Any) -> Driver | None:
        """The driver, for the first of our callbacks only: it must hear each event once."""
        for callback in trainer.callbacks:
            if isinstance(callback, ProbeCallback):
                return self.driver_of(trainer) if callback is self else None
        return None


def _ours(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ProbeCallback)]
