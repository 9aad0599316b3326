"""`Reader`: one kind of reading that is taken in the course of a sampled step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch.optim import Optimizer

from layerscope.readings.ranks import Tree
from layerscope.readings.summary_batch import SummaryBatch
from layerscope.readings.tap import GradientRead

if TYPE_CHECKING:
    from layerscope.readings.step import Step

T = TypeVar("T")


class Reader:
    """Made by `step.reader(cls)`, once a step, and shared by all probes that ask for it.

    The step calls the methods in the order in which they stand here. A reader never talks to other
    ranks itself: it adds tensors to a batch, or returns a value from `conclude`. One that raises
    is dropped for the rest of the step, with a warning.
    """

    name = "readings"
    """What the warning calls it."""
    spans_stages = False
    """Whether it merges over all stages of a pipeline, and not only over the ranks of its own."""

    def __init__(self, step: "Step") -> None:
        self.step = step

    def see_batch(self, batch: Any) -> None:
        """A framework is about to train on its `batch`. A plain loop shows none."""

    def before_backward(self) -> None:
        """A backward pass begins, and none of this step has reached the model so far."""

    def after_backward(self) -> None:
        """A backward pass that has reached the model has ended."""

    def before_first_update(self, batch: SummaryBatch) -> None:
        """The weights are still those that the step's forward pass used. Called exactly once."""

    def read_gradients(self, readings: Sequence[GradientRead], batch: SummaryBatch) -> None:
        """The `GradientTap` has these to be read now."""

    def before_update(self, optimizer: Optimizer) -> None:
        """`optimizer` is about to use its gradients, for the first time in this step."""

    def after_update(self, optimizers: Sequence[Optimizer]) -> None:
        """They have stepped, and nothing else has touched the weights since."""

    def at_end(self, batch: SummaryBatch) -> None:
        """The step is over. This is the last chance to start work on a device."""

    def conclude(self) -> Tree:
        """Read this rank's results, and return them in the form in which `ranks.tables` merges.

        Nothing may be read from a device before, so that one wait serves the whole step.
        """
        return {}

    def merge(self, whole: Tree) -> None:
        """Fill the readings from what `conclude` returned, merged over the ranks."""

    def release(self) -> None:
        """Drop hooks and tensors. Also called for a step that never ended."""


class NamedReader(Reader, Generic[T]):
    """A reader whose result, `found`, is by the name of a module or a parameter."""

    def __init__(self, step: "Step") -> None:
        super().__init__(step)
        self.found: dict[str, T] = {}

    def merge(self, whole: Tree) -> None:
        self.found.update(whole)
