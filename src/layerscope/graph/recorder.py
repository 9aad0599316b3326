"""`Recorder`: turns the torch functions that a model calls into nodes and edges."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from layerscope.graph import calls
from layerscope.graph.builder import Builder, Shape, dtype_name, shape_of
from layerscope.graph.flow import Flow, base_among
from layerscope.graph.guard import WriteGuard
from layerscope.graph.tree import kind_of
from layerscope.hooks import names
from layerscope.hooks.handles import Hooks, takes_hooks
from layerscope.hooks.structure import Path, dotted, tensors_in

# These hand a tensor's values to Python, as a data-dependent branch does.
_READS = frozenset({"item", "bool", "int", "float", "index", "tolist", "numpy", "array", "equal"})


class Interrupt(BaseException):
    """Ends a trace. It is no `Exception`, so that a model's own `except` cannot swallow it."""


class TooManyOperations(Interrupt):
    """The trace has passed its limit."""


class NeedsGradients(Interrupt):
    """The model differentiates inside its own forward pass."""


@dataclass(eq=False)
class Call:
    """One run of a module: the `number`-th, counted from 1."""

    scope: str
    number: int
    is_leaf: bool
    shapes: tuple[Shape, ...] = ()
    dtypes: tuple[str, ...] = ()


class Recorder(TorchFunctionMode):
    """Records operations while `recording`. It holds names and shapes, and no activation.

    Attributes:
        stacks: For each operation's node, the module calls that it ran inside, outermost first.
        first_calls: Each module's first call.
        listeners: Called with the current calls and the tensors that have just been computed.
    """

    def __init__(self, model: nn.Module, max_operations: int, *, can_differentiate: bool) -> None:
        super().__init__()
        self.builder = Builder()
        self.stacks: dict[str, tuple[Call, ...]] = {}
        self.first_calls: dict[str, Call] = {}
        self.listeners: list[Callable[[tuple[Call, ...], list[Tensor]], None]] = []
        self._model = model
        self._modules = names.named_modules(model)
        self._max_operations = max_operations
        self._can_differentiate = can_differentiate
        self._flow = Flow()
        self._guard = WriteGuard()
        self._stack: list[Call] = []
        self._counts: dict[str, int] = {}
        self._known: dict[int, tuple[str, str, Tensor]] = {}
        self._thread = threading.get_ident()
        self._paused = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        for name, tensor in names.named_buffers(self._model).items():
            self._known[id(tensor)] = ("buffer", name, tensor)
        for name, tensor in names.named_parameters(self._model).items():
            self._known[id(tensor)] = ("parameter", name, tensor)
        with ExitStack() as stack:
            hooks = stack.enter_context(Hooks())
            for name, module in self._modules.items():
                if takes_hooks(module):
                    hooks.before(module, partial(self._enter, name))
                    hooks.after(module, partial(self._leave, name), always=True)
            stack.callback(self._guard.restore)
            stack.enter_context(self)
            yield

    def expect(self, inputs: Mapping[str, Any]) -> None:
        """Name the tensors in `inputs`, for the case that an operation uses them."""
        for path, tensor in tensors_in(inputs):
            self._known.setdefault(id(tensor), ("input", dotted(path), tensor))

    def add_inputs(self, inputs: Mapping[str, Any]) -> None:
        self.expect(inputs)
        with self._pause():
            self._sources([tensor for _, tensor in tensors_in(inputs)])

    def add_outputs(self, name: str, value: Any) -> list[tuple[str, Tensor]]:
        """Add an output node for each tensor in `value`; returns their names and tensors."""
        with self._pause():
            found = list(tensors_in(value, (name,)))
            self._announce([tensor for _, tensor in found])
            return [(self._output(path, tensor), tensor) for path, tensor in found]

    @contextmanager
    def inside(self, scope: str) -> Iterator[None]:
        """Put operations under `scope`, as if a module of that name ran them."""
        self._push(scope, is_leaf=False)
        try:
            yield
        finally:
            self._stack.pop()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        if func in (Tensor.backward, torch.autograd.backward):
            raise RuntimeError("the model calls backward(), which would change its gradients")
        if func is torch.autograd.grad and not self._can_differentiate:
            raise NeedsGradients
        with self._pause():
            return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = [tensor for _, tensor in tensors_in((args, kwargs))]
        declared = calls.declared_writes(func, args, kwargs)
        self._guard.before(func, args, declared)
        counts = [calls.write_count(tensor) for tensor in inputs]
        result = func(*args, **kwargs)

        op = calls.op_name(func)
        written = declared or [
            tensor
            for tensor, n in zip(inputs, counts, strict=True)
            if calls.write_count(tensor) != n
        ]
        if "dropout" in op and not written and inputs and result is inputs[0]:
            # In eval mode dropout returns its very input. A view lets it keep its place in the
            # graph without seeming to feed that input's other readers.
            result = result.view_as(result)
        given = {id(tensor) for tensor in inputs}
        made = [tensor for _, tensor in tensors_in(result) if id(tensor) not in given]
        if made or written or (op in _READS and inputs):
            self._record(op, inputs, made, written, calls.settings_of(args, kwargs))
        return result

    def _record(
        self,
        op: str,
        inputs: list[Tensor],
        made: list[Tensor],
        written: list[Tensor],
        settings: dict[str, str],
    ) -> None:
        if len(self.stacks) >= self._max_operations:
            raise TooManyOperations
        bases = [base_among(tensor, inputs) for tensor in made]
        only_views = bool(made) and not written and all(base is not None for base in bases)
        node = self._add(op, self._sources(inputs, read=not only_views), made or written, settings)
        for tensor, base in zip(made, bases, strict=True):
            if base is None:
                self._guard.made(tensor)
            if only_views and base is not None:
                self._flow.viewed(tensor, node, base)
            else:
                self._flow.made(tensor, node)
        for tensor in written:
            for earlier in self._flow.wrote(tensor, node):
                self.builder.connect(earlier, node)
        self._announce(made + written)

    def _add(
        self, op: str, sources: list[str], outputs: list[Tensor], settings: dict[str, str]
    ) -> str:
        if self._stack and self._stack[-1].number > 1:
            settings = {**settings, "call": str(self._stack[-1].number)}
        node = self.builder.add(
            op, sources, scope=self._scope, attributes=settings, **_described(outputs)
        )
        self.stacks[node] = tuple(self._stack)
        return node

    def _output(self, path: Path, tensor: Tensor) -> str:
        sources = self._sources([tensor])
        return self.builder.add("output", sources, name=dotted(path), **_described([tensor]))

    def _sources(self, tensors: list[Tensor], *, read: bool = True) -> list[str]:
        sources = []
        for tensor in tensors:
            sources.append(self._flow.producer(tensor) or self._introduce(tensor))
            if read:
                sources += self._flow.later_writes(tensor)
        return sources

    def _introduce(self, tensor: Tensor) -> str:
        """Add the node of a tensor that no recorded operation made."""
        if id(tensor) in self._known:
            op, name, _ = self._known[id(tensor)]
            scope = "" if op == "input" else name.rpartition(".")[0]
            frozen = op == "parameter" and not tensor.requires_grad
            facts = {"frozen": "True"} if frozen else {}
            node = self.builder.add(
                op, name=name, scope=scope, attributes=facts, **_described([tensor])
            )
        else:
            node = self._add("constant", [], [tensor], {})
        self._flow.existed(tensor, node)
        return node

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._paused or threading.get_ident() != self._thread:
            return
        with self._pause():
            if not self._stack:  # called from outside the model, so what is new here is an input
                for _, tensor in tensors_in((args, kwargs)):
                    if self._flow.producer(tensor) is None:
                        self.expect({"input": tensor})
            self._push(name, is_leaf=next(module.children(), None) is None)

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if self._paused or threading.get_ident() != self._thread or self._scope != name:
            return
        if not self._stack:  # an earlier hook of the user's raised before `_enter` ran
            return
        with self._pause():
            outputs = [tensor for _, tensor in tensors_in(output)]
            self._bridge(module, [tensor for _, tensor in tensors_in(args)], outputs)
            self._announce(outputs)
            call = self._stack.pop()
            call.shapes, call.dtypes = _described(outputs).values()

    def _bridge(self, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Stand in for code that torch cannot see, such as NumPy or a compiled extension."""
        given = {id(tensor) for tensor in inputs} | self._known.keys()
        unseen = [t for t in outputs if id(t) not in given and self._flow.producer(t) is None]
        if unseen:
            facts = {"module": kind_of(module)}
            node = self._add("opaque", self._sources(inputs), unseen, facts)
            for tensor in unseen:
                self._flow.made(tensor, node)

    def _push(self, scope: str, *, is_leaf: bool) -> None:
        self._counts[scope] = self._counts.get(scope, 0) + 1
        self._stack.append(Call(scope, self._counts[scope], is_leaf))
        self.first_calls.setdefault(scope, self._stack[-1])

    def _announce(self, tensors: list[Tensor]) -> None:
        for listener in self.listeners:
            listener(tuple(self._stack), tensors)

    @property
    def _scope(self) -> str:
        return self._stack[-1].scope if self._stack else ""

    @contextmanager
    def _pause(self) -> Iterator[None]:
        """Keep our own looks at tensors, and the inside of an operation, out of the graph."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before


def _described(tensors: list[Tensor]) -> dict[str, Any]:
    return {
        "shapes": tuple(shape_of(tensor) for tensor in tensors),
        "dtypes": tuple(dtype_name(tensor.dtype) for tensor in tensors),
    }
