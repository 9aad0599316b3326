"""`Step`: one sampled step, from which probes ask for readings."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from layerscope.hooks.model_hooks import ModelHooks
from layerscope.hooks.names import named_parameters
from layerscope.hooks.optimizers import loss_scale, overflow
from layerscope.hooks.output_gradients import in_backward
from layerscope.hooks.quantized import quantized_weights
from layerscope.hooks.shards import Shard, Sharding, obstacle
from layerscope.readings.activations import Activations
from layerscope.readings.gradients import Gradients
from layerscope.readings.pending import LatestSummary
from layerscope.readings.ranks import Alone, Largest, Sum, Tree
from layerscope.readings.reader import Reader
from layerscope.readings.summary_batch import SummaryBatch
from layerscope.readings.target import Target
from layerscope.readings.updates import Update, Updates
from layerscope.readings.view import View
from layerscope.readings.weights import Weights
from layerscope.stats import Number
from layerscope.summary import Summary

R = TypeVar("R", bound=Reader)


class Step:
    """A probe asks for readings in `plan`, and finds them filled in `measure`.

    What several probes ask for is computed once. Readings are in model order, and leave out what
    does not exist, such as the gradient of a frozen parameter.

    >>> from layerscope.records import Scalar
    >>> def plan(self, step):
    ...     self.gradients = step.gradients(View())
    >>> def measure(self, step):
    ...     yield Scalar("largest_gradient", max(s.abs_max for s in self.gradients.values()))

    Attributes:
        loss: The mean loss of the window's batches and of all ranks, where the user gave one.
        loss_scale: The GradScaler's scale in this step, or None without a scaler.
        skipped: Whether an update was left out, as a GradScaler does after an overflow.
        idle: The optimizers that did not step, although no scaler is known to have kept them.
    """

    def __init__(
        self,
        target: Target,
        sharding: Sharding,
        meet: Callable[[str], Alone],
        strict: bool,
        watch_backward: Callable[[], None],
    ) -> None:
        self.target = target
        self.loss: float | None = None
        self.loss_scale: float | None = None
        self.skipped = False
        self.idle: list[Optimizer] = []
        self.watch_backward = watch_backward
        self._sharding = sharding
        self._meet = meet
        self._peers = Alone()
        self._scale: Number | None = None
        self._overflows: list[Number] = []
        self._guard = partial(target.guard, strict=strict)
        self._asked: set[Hashable] = set()
        self._askers: dict[type[Reader], dict[str, None]] = defaultdict(dict)
        self._has_ended = False
        self._readers: dict[type[Reader], Reader] = {}
        self._failed: set[type[Reader]] = set()
        self._parameters: dict[str, Tensor] | None = None
        self._list_is_fresh = False
        self._weights_read = False
        self._updated: set[Optimizer] = set()
        # Shards are merged after each backward pass, whether or not this rank's probes ask.
        if target.sharded or target.scaler is not None or not target.optimizers:
            watch_backward()

    @cached_property
    def hooks(self) -> ModelHooks:
        """The one set of hooks on the model's modules, for the readers that want their outputs."""
        return ModelHooks(self.target.model, self.target.root)

    @cached_property
    def latest(self) -> LatestSummary:
        return LatestSummary()

    @cached_property
    def quantized(self) -> dict[str, None]:
        """The names of the weights that are left out, since they hold codes and not values."""
        return dict.fromkeys(quantized_weights(self.target.model))

    @property
    def is_scaled(self) -> bool:
        """Whether there is a `loss_scale`, which is itself not known before the step's end."""
        return self._scale is not None

    def gradients(self, view: View, *, after_clipping: bool = False) -> Mapping[str, Summary]:
        """The window's accumulated, unscaled gradients, as backward left them or as clipped."""
        return self._request(Gradients, view, after_clipping)

    def weights(self, view: View, *, buffers: bool = False) -> Mapping[str, Summary]:
        """The parameters, or else the buffers, before the update."""
        return self._request(Weights, view, buffers)

    def updates(self, view: View) -> Mapping[str, Update]:
        """How far each trainable parameter moved. Empty for a skipped step."""
        return self._request(Updates, View(view.selection, group_depth=view.group_depth))

    def activations(self, view: View, *, gradients: bool = False) -> Mapping[str, Summary]:
        """Modules' outputs in the step's training passes, or else their unscaled gradients."""
        return self._request(Activations, view, gradients)

    def reader(self, kind: type[R]) -> R:
        """This step's one reader of a kind."""
        self._askers[kind].update(dict.fromkeys(self.target.probes_at_work))
        if kind not in self._readers:
            if self._has_ended:
                self._warn_of_late_request(kind)
            self._readers[kind] = kind(self)
        return cast(R, self._readers[kind])

    def parameters(self) -> dict[str, Tensor]:
        """The model's parameters by name, without lazy ones that have no values yet."""
        if self._parameters is None:
            found = named_parameters(self.target.model).items()
            self._parameters = {name: tensor for name, tensor in found if not is_lazy(tensor)}
        return self._parameters

    def pieces(
        self, tensors: Mapping[str, Tensor], companions: Mapping[str, Tensor | None] | None = None
    ) -> dict[str, Shard]:
        """This rank's shares of `tensors`, or of their gradients or other `companions`."""
        readable = {}
        for name, tensor in tensors.items():
            if reason := obstacle(tensor, gradient=companions is not None):
                what = "Weights" if companions is None else "Gradients"
                self.target.warn(f"{what} cannot be measured: {reason}.")
            elif not (is_lazy(tensor) or (companions is None and name in self.quantized)):
                readable[name] = tensor
        values = readable.values() if companions is None else map(companions.get, readable)
        return dict(zip(readable, self._sharding.pieces(readable.values(), values), strict=True))

    def see_batch(self, batch: Any) -> None:
        self._each_reader(lambda reader: reader.see_batch(batch))

    def after_backward(self) -> None:
        optimizers = self.target.optimizers
        if optimizers and self._updated.issuperset(optimizers):
            return  # a later evaluation of LBFGS's closure
        self._note_scale()
        self._list_is_fresh = self._weights_read
        self._moment("after_backward", weights=not optimizers)

    def before_closure(self) -> None:
        """An optimizer is called with a closure. SAM moves the weights before it evaluates that."""
        target = self.target
        # A framework's closure is the whole training step, and a lazy module has no weights yet.
        if self._weights_read or target.announces_clipping or target.sharded:
            return
        if not any(map(is_lazy, target.model.parameters())):
            self._moment("before_closure", weights=True)

    def before_clipping(self, optimizer: Optimizer) -> None:
        if optimizer not in self._updated:
            self._note_scale()
            self._moment("before_clipping", optimizer, weights=False)

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._updated:
            return
        self._updated.add(optimizer)
        self.hooks.keep_passes()
        if self._updated.issuperset(self.target.optimizers) and not in_backward():
            self.hooks.stop_listening()  # later passes, as those of LBFGS, run on other weights
        self._note_scale()
        self._overflows.append(overflow(optimizer))
        self._moment("before_update", optimizer, weights=True)

    def end(self, losses: Sequence[Number]) -> None:
        """Fill the readings. `losses` are those of the window's batches."""
        target, self._has_ended = self.target, True
        self.hooks.stop_listening()
        self.skipped = bool(target.optimizers) and not self._updated
        next_scale = loss_scale(target.scaler) if self.is_scaled else None
        self._moment("at_end", weights=True)
        if not target.sharded:
            self._peers = self._meet("at_end")
        mine: Tree = {}
        with self._guard("Reading the loss and its scale"):
            overflowed = any(map(float, self._overflows))
            if self._scale is not None:
                self.loss_scale = float(self._scale)
                overflowed |= float(next_scale or 0.0) < self.loss_scale
            self.skipped |= overflowed
            if not overflowed:
                self.idle = [each for each in target.optimizers if each not in self._updated]
            if losses:
                mine["loss"] = Sum([sum(map(float, losses)) / len(losses), 1])
        self._each_reader(lambda reader: mine.update({_key(reader): reader.conclude()}))
        whole = self._peers.merge(mine)
        if "loss" in whole:
            total, ranks = whole["loss"].value
            self.loss = float(total / ranks)
        self._each_reader(lambda reader: reader.merge(whole[_key(reader)]))

    def any_rank(self, flag: bool) -> bool | None:
        """Whether `flag` is true on some rank, or None if the ranks have not met in this step.

        Every rank must ask, so probes do not.
        """
        if self._peers.size == 1:
            return None
        return bool(self._peers.merge({"flag": Largest(flag)})["flag"].value)

    def release(self) -> None:
        self.hooks.stop_listening()
        readers, self._readers, self._parameters = self._readers, {}, None
        for reader in readers.values():
            reader.release()

    def _request(self, kind: Any, *arguments: Hashable) -> Any:
        if self._has_ended and (kind, *arguments) not in self._asked:
            self._warn_of_late_request(kind)
            return {}
        self._asked.add((kind, *arguments))
        return self.reader(kind).request(*arguments)

    def _warn_of_late_request(self, kind: type[Reader]) -> None:
        asker = " and ".join(self.target.probes_at_work)
        self.target.warn(
            f"The probe {asker} asks for {kind.name} in measure(), when the step is over, so that "
            "reading is empty. Ask for it in plan(), with the same View, and keep the result."
        )

    def _note_scale(self) -> None:
        if self._scale is None:
            self._scale = loss_scale(self.target.scaler)

    def _moment(self, name: str, *arguments: Any, weights: bool) -> None:
        """Call the method `name` of each reader, and start the summaries that they ask for."""
        if self.target.sharded:
            self._peers = self._meet(name)
        if self.target.sharded or not self._list_is_fresh:
            self._parameters = None  # FSDP swaps parameters, and lazy modules make theirs
            self._list_is_fresh = True
        batch = SummaryBatch(self.target, self._peers)
        if weights and not self._weights_read:
            self._weights_read = True
            self._each_reader(lambda reader: reader.before_first_update(batch))
        self._each_reader(lambda reader: getattr(reader, name)(*arguments, batch))
        with self._guard("Summarizing tensors"):
            batch.run()

    def _each_reader(self, call: Callable[[Reader], None]) -> None:
        for kind, reader in list(self._readers.items()):
            if kind not in self._failed:
                self._failed.add(kind)
                with self._guard(f"Reading {reader.name}", probes=list(self._askers[kind])):
                    call(reader)
                    self._failed.remove(kind)


def _key(reader: Reader) -> str:
    return type(reader).__qualname__
