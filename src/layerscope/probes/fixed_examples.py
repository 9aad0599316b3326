"""The base of probes that run a twin of the model, on the same examples each time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from layerscope import options
from layerscope.errors import DoesNotFit
from layerscope.probes.base import Probe
from layerscope.readings.step import Step
from layerscope.readings.target import Target
from layerscope.records import Record
from layerscope.twin.batches import batches_of, check_data
from layerscope.twin.calls import Call, call_for_example, calls_for_batch, check_input_options
from layerscope.twin.example import Example
from layerscope.twin.twins import Twins

_USUAL_GAP, _LONG_EPOCH = 50, 1000  # in steps


@dataclass(kw_only=True, eq=False)
class FixedExamplesProbe(Probe):
    """Runs at the start, as training goes on and at the end, but once for one state of the weights.

    With neither `every_n_` option, it runs after an epoch or a thousandth step, but only if enough
    steps have passed: 2, 4, 8 and so on up to 50, and later a tenth of the training so far.

    Args:
        every_n_epochs: Run after every n-th epoch.
        every_n_steps: Run after every n-th optimizer step.
        data: A loader, a dataset, a list of batches, one batch, or a function that returns one of
            these. By default the first batch that the model receives.
        max_examples: The most examples to keep, on the CPU.
        input_key: The input's key, index or dotted path in a batch.
        input_fn: Turns a batch into a tensor, a tuple of arguments or a dict of keyword arguments.
    """

    every_n_epochs: int | None = None
    every_n_steps: int | None = None
    data: Any = None
    max_examples: int = 16
    input_key: str | int | None = None
    input_fn: Callable[[Any], Any] | None = None

    needs_example: ClassVar[bool] = True
    every_rank: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.every_n_epochs = options.optional_integer("every_n_epochs", self.every_n_epochs)
        self.every_n_steps = options.optional_integer("every_n_steps", self.every_n_steps)
        self.max_examples = options.integer("max_examples", self.max_examples)
        self._input_key = check_input_options(self.input_key, self.input_fn)
        if self.data is not None:
            check_data("data", self.data)
        if isinstance(self.data, Iterator):
            raise TypeError(
                "data is an iterator, and reading it would take batches away from you. Pass the "
                "loader itself, or a list of batches."
            )
        self._ran_after: int | None = None
        self.release()

    @property
    def period(self) -> int | None:
        return self.every_n_steps or (None if self.every_n_epochs else _LONG_EPOCH)

    def start(self, target: Target) -> Iterable[Record]:
        self.release()
        if target.sharded:
            raise DoesNotFit(
                "the weights are split over ranks, so one rank cannot run the model. Use "
                "`layerscope inspect` on a checkpoint instead."
            )
        return ()

    def see_example(self, target: Target, example: Example) -> Iterable[Record]:
        self._twins = example.twins(target.model)
        self._keep(target, example)
        self._ran_after = target.steps_done
        records = self._observe(target, 0) if target.steps_done == 0 else ()
        self._twins = Twins(target.model, example.autocast)  # with the present buffers from now on
        return records

    def measure(self, step: Step) -> Iterable[Record]:
        # The first step is always sampled, but its place on the x-axis holds the initial values.
        done = step.target.steps_done
        is_due = done and (self.every_n_steps or self._has_waited(done + 1))
        return self._observe_if_changed(step.target, done + 1) if is_due else ()

    def end_epoch(self, target: Target) -> Iterable[Record]:
        if self.every_n_epochs:
            is_due = target.epoch % self.every_n_epochs == 0
        else:
            is_due = not self.every_n_steps and self._has_waited(target.steps_done)
        return self._observe_if_changed(target, target.steps_done) if is_due else ()

    def finish(self, target: Target) -> Iterable[Record]:
        return self._observe_if_changed(target, target.steps_done)

    def release(self) -> None:
        self._ran_after = None
        vars(self).pop("_twins", None)

    def _keep(self, target: Target, example: Example) -> None:
        """Copy the examples from `_batches`."""
        raise NotImplementedError

    def _observe(self, target: Target, updates: int) -> Iterable[Record]:
        """Run a twin on the kept examples. The model has had `updates` optimizer steps."""
        raise NotImplementedError

    def _has_waited(self, updates: int) -> bool:
        """A model changes fastest at the start, so the gaps begin small and double."""
        last = self._ran_after or 0
        return updates - last >= max(2, min(last, _USUAL_GAP), last / 10)

    def _observe_if_changed(self, target: Target, updates: int) -> Iterable[Record]:
        if self._ran_after in (None, updates):
            return ()
        self._ran_after = updates
        return self._observe(target, updates)

    def _batches(self, target: Target, example: Example) -> Iterator[tuple[Any, list[Call]]]:
        """Each batch, if it is known, with the ways to call the model on it."""
        forward = target.model if example.forward is None else example.forward
        if self.data is not None:
            batches: Iterable[Any] = batches_of(self.data)
        elif self.input_fn is None and (call := call_for_example(example, self._input_key)):
            yield example.batch, [call]
            return
        elif example.batch is not None:
            batches = [example.batch]
        elif example.forward is not None:
            given = example.kwargs or example.args
            batches = [example.args[0] if len(example.args) == 1 else given]
        else:
            raise DoesNotFit(
                "no call of the model could be seen, as inside a compiled function. Pass data= "
                "with a loader or a batch."
            )
        for batch in batches:
            yield batch, calls_for_batch(forward, batch, self._input_key, self.input_fn)
