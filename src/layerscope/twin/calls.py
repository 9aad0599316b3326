"""Finding a model's input in a batch, and the way to call the model on it."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from layerscope.errors import DoesNotFit, NoTwin, describe
from layerscope.hooks.names import devices_of, unwrap
from layerscope.hooks.selection import some_names
from layerscope.hooks.structure import Path, dotted, map_tensors, tensors_in
from layerscope.twin.example import Example
from layerscope.twin.twins import freeing_memory

T = TypeVar("T")

_INPUT_WORDS = {"x", "input", "inputs", "image", "images", "img", "pixel", "audio", "waveform"}
_OTHER_WORDS = {"y", "label", "labels", "target", "targets", "mask", "masks", "gt", "decoder"}


class Misuse(DoesNotFit):
    """The model ran, but the measurement does not fit it: no other way to call it would help."""


@dataclass(frozen=True)
class Call:
    """`forward(*args, **kwargs)`, where `key` is the main input's path in `(args, kwargs)`.

    Attributes:
        was_made: The user's step made this very call, so the dtypes are right as they are.
        on_cpu: Tensors that the step left on the CPU, such as the lengths of packed sequences.
        divisible: False for a model that runs on the whole batch only.
    """

    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    key: Path
    batch_axis: int = 0
    was_made: bool = False
    on_cpu: frozenset[Path] = frozenset()
    divisible: bool = True

    @property
    def input(self) -> Tensor:
        return dict(tensors_in((self.args, self.kwargs)))[self.key]

    @property
    def count(self) -> int:
        """The number of examples."""
        return self.input.shape[self.batch_axis]

    @property
    def can_be_cut(self) -> bool:
        """Whether some of the examples are sure to make a valid input.

        Other arguments may point to examples by their index, as a graph's edges, mixup's partners
        and a detector's boxes do. So each must be a plain value, or have a part for each example.
        Integers must go with the main input's positions, as a mask or token types do.
        """
        main, count = self.input, self.count

        def is_safe(tensor: Tensor) -> bool:
            if tensor is main or tensor.ndim == 0:
                return True
            if tensor.is_floating_point() or tensor.dtype == torch.bool:
                return _axis_of_examples(tensor, count, self.batch_axis) is not None
            return tensor.ndim > 1 and tensor.shape[:2] == main.shape[:2]

        values = (*self.args, *self.kwargs.values())
        are_known = all(
            isinstance(v, int | float | str | None) or any(tensors_in(v)) for v in values
        )
        return self.divisible and are_known and all(is_safe(t) for _, t in tensors_in(values))

    def named_inputs(self) -> Any:
        """The arguments as a batch: the only one itself, else a dict by position and keyword."""
        if len(self.args) == 1 and not self.kwargs:
            return self.args[0]
        return dict(enumerate(self.args)) | dict(self.kwargs)

    def part(self, start: int, stop: int) -> "Call":
        """The same call on some of the examples, or on all unless it `can_be_cut`."""
        count = self.count

        def cut(_: Path, tensor: Tensor) -> Tensor:
            axis = _axis_of_examples(tensor, count, self.batch_axis)
            return tensor if axis is None else tensor.narrow(axis, start, min(stop, count) - start)

        return self.map(cut) if self.can_be_cut else self

    def kept(self, limit: int) -> "Call":
        """The first examples, as CPU copies that share nothing with the batch."""
        return self.part(0, limit).map(lambda _, tensor: tensor.detach().to("cpu", copy=True))

    def moved_to(self, model: nn.Module) -> "Call":
        """Copies that the model may overwrite, on its device and in its precision."""
        device = devices_of(model)[0]
        dtype = None if self.was_made else precision_of(model)

        def move(path: Path, tensor: Tensor) -> Tensor:
            place = "cpu" if path in self.on_cpu else device
            wanted = dtype if tensor.is_floating_point() else None
            return tensor.detach().to(device=place, dtype=wanted, copy=True)

        return self.map(move)

    def map(self, change: Callable[[Path, Tensor], Tensor]) -> "Call":
        args, kwargs = map_tensors(change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)


def precision_of(model: nn.Module) -> torch.dtype | None:
    """The dtype of the first floating-point weight."""
    return next((w.dtype for w in model.parameters() if w.is_floating_point()), None)


def check_input_options(input_key: object, input_fn: object) -> str | None:
    """Check both options, and return the key as a dotted path."""
    if input_fn is not None and not callable(input_fn):
        raise TypeError(f"input_fn must be a function of a batch, got {input_fn!r}")
    if isinstance(input_key, bool) or not isinstance(input_key, str | int | None):
        raise TypeError(f"input_key must be a key, an index or a dotted path, got {input_key!r}")
    return None if input_key is None else str(input_key)


def _axis_of_examples(tensor: Tensor, count: int, batch_axis: int) -> int | None:
    axes = (batch_axis, 0, 1) if tensor.ndim == 3 else (batch_axis, 0)  # 1: an RNN's state
    fitting = (axis for axis in axes if axis < tensor.ndim and tensor.shape[axis] == count)
    return next(fitting, None) if tensor.layout == torch.strided else None


def calls_for_batch(
    forward: Callable[..., Any],
    batch: Any,
    input_key: str | None = None,
    input_fn: Callable[[Any], Any] | None = None,
) -> list[Call]:
    """The ways in which `forward` may take a loader's batch, the likeliest first."""
    forward = _unwrapped(forward)
    ways: list[tuple[tuple[Any, ...], Mapping[str, Any]]]
    if input_fn is not None:
        given = input_fn(batch)
        ways = [((given,), {})]
        if isinstance(given, tuple | list | Mapping):
            ways.insert(0, ((), dict(given)) if isinstance(given, Mapping) else (tuple(given), {}))
        main = _main_input(dict(tensors_in(given)), input_key, strict=False)
    else:
        found, spread = dict(tensors_in(batch)), _spread(forward, batch)
        # The names of the forward's parameters settle which entries are inputs.
        asked = {id(tensor) for _, kwargs in spread for _, tensor in tensors_in(kwargs)}
        named = {path: tensor for path, tensor in found.items() if id(tensor) in asked}
        settled = input_key is None and any(tensor.ndim > 1 for tensor in named.values())
        main = _main_input(named if settled else found, input_key, strict=not settled)
        ways = [*spread, ((main,), {}), ((batch,), {})]
    calls = [
        Call(forward, args, kwargs, path)
        for args, kwargs in ways[: 1 if isinstance(batch, Tensor) and not input_fn else None]
        for path, tensor in tensors_in((args, kwargs))
        if tensor is main
    ]
    return calls or [Call(forward, (main,), {}, (0, 0))]


def call_for_example(example: Example, input_key: str | None = None) -> Call | None:
    """The call that the user's step made; None if none was seen, or it lacks `input_key`."""
    if example.forward is None:
        return None
    forward = _unwrapped(example.forward)
    found = dict(tensors_in((example.args, example.kwargs)))
    names = [parameter.name for parameter in parameters_of(forward)]
    named = {
        (names[path[1]], *path[2:]) if path[0] == 0 and path[1] < len(names) else path[1:]: tensor
        for path, tensor in found.items()
    }
    if input_key is not None:
        named |= {path[1:]: tensor for path, tensor in found.items()}
        if example.batch is not None and not any(_answers_to(path, input_key) for path in named):
            wanted = _main_input(dict(tensors_in(example.batch)), input_key, strict=False)
            same = [tensor for tensor in found.values() if _equal(tensor, wanted)]
            if not same:
                return None
            named = {(input_key,): same[0]}
    main = _main_input(named, input_key, strict=False)
    key = next(path for path, tensor in found.items() if tensor is main)
    on_cpu = frozenset(path for path, t in found.items() if t.is_cpu and not main.is_cpu)
    return Call(forward, example.args, dict(example.kwargs), key, was_made=True, on_cpu=on_cpu)


def first_that_runs(calls: Sequence[Call], attempt: Callable[[Call], T]) -> T:
    """The result of `attempt` on the first call that the model accepts."""
    failures: dict[int, Exception] = {}
    for index, call in enumerate(calls):
        for way in (call, replace(call, divisible=False))[: 1 + call.can_be_cut]:
            try:
                with freeing_memory():
                    return attempt(way)
            except Exception as error:
                if isinstance(error, Misuse | NoTwin) or is_out_of_memory(error):
                    raise
                failures[index] = error
    tried, cause = calls[0], failures[0]
    raise DoesNotFit(
        f"the model does not run on an input of shape {tuple(tried.input.shape)} "
        f"({describe(cause)}). Pass input_key= to name the input in a batch, or input_fn= to "
        "turn a batch into the model's arguments."
    ) from cause


def is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator raises a plain `RuntimeError`."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error)


def _main_input(tensors: Mapping[Path, Tensor], input_key: str | None, strict: bool) -> Tensor:
    """The tensor that `input_key` names, or the likeliest; `strict` refuses a tie of named ones."""
    keys = some_names([dotted(path) for path in tensors])
    if input_key is not None:
        matches = [path for path in tensors if _answers_to(path, input_key)]
        if not matches:
            raise DoesNotFit(f"input_key={input_key!r} names no tensor in the batch. {keys}")
        tensors = {path: tensors[path] for path in [min(matches, key=len)]}
    scores = {path: _score(path, t) for path, t in tensors.items() if _holds_examples(t)}
    if not scores:
        raise DoesNotFit(
            "the batch holds no tensor of examples. Pass input_fn= to turn a batch into the "
            "model's arguments."
        )
    best = [path for path, score in scores.items() if score == max(scores.values())]
    if strict and len(best) > 1 and all(isinstance(path[-1], str) for path in best):
        raise DoesNotFit(
            f"the input could be any of {', '.join(map(dotted, best))}. Pass "
            f"input_key={dotted(best[0])!r} or another of them, or input_fn=."
        )
    return tensors[best[0]]


def _holds_examples(tensor: Tensor) -> bool:
    return bool(tensor.ndim and tensor.numel()) and not (
        tensor.is_nested and tensor.layout == torch.strided
    )


def _score(path: Path, tensor: Tensor) -> tuple[int, ...]:
    words = set(dotted(path).lower().replace(".", "_").split("_"))
    return (
        tensor.ndim > 1,
        not words & _OTHER_WORDS,
        tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.uint8,
        tensor.ndim > 2,
        bool(words & _INPUT_WORDS),
    )


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first, second.to(first))


def _answers_to(path: Path, key: str) -> bool:
    return f".{dotted(path)}".endswith(f".{key}")


def _spread(forward: Callable[..., Any], batch: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """The batch's entries as separate arguments, where the signature asks for that."""
    parameters = parameters_of(forward)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, Mapping):
        batch = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    if isinstance(batch, Mapping):
        kwargs = {each.name: batch[each.name] for each in parameters if each.name in batch}
        return [((), kwargs)] if kwargs else []
    required = sum(parameter.default is parameter.empty for parameter in parameters)
    if isinstance(batch, tuple | list) and 1 < required <= len(batch):
        return [(tuple(batch[:required]), {})]
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Mapping | tuple | list):
        return [*_spread(forward, batch[0]), ((batch[0],), {})]  # (inputs, targets)
    return []


def parameters_of(forward: Callable[..., Any]) -> list[inspect.Parameter]:
    """The named parameters of a function or of a module's `forward`, as far as they are known."""
    try:
        signature = inspect.signature(getattr(forward, "forward", forward))
    except (TypeError, ValueError):  # TorchScript and built-in functions have none
        return []
    open_ended = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [each for each in signature.parameters.values() if each.kind not in open_ended]


def _unwrapped(forward: Callable[..., Any]) -> Callable[..., Any]:
    return unwrap(forward) if isinstance(forward, nn.Module) else forward
