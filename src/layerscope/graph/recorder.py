"""`Recorder`: turns the torch functions that a model calls into nodes and edges."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from layerscope.compat import compiler, dispatch
from layerscope.compat.autograd import untransformed, version_of
from layerscope.graph import calls
from layerscope.graph.builder import Builder, dtype_name, shape_of
from layerscope.graph.flow import Flow, base_among
from layerscope.graph.scopes import ModuleCall, Scopes
from layerscope.hooks import names
from layerscope.hooks.handles import Hooks, is_in_hook
from layerscope.hooks.structure import dotted, tensors_in

_COPIES = frozenset({"detach", "clone"})
_EXPORTS = frozenset({"numpy", "array", "tolist"})
_IMPORTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
# These return no tensor but hand its values to Python, as a data-dependent branch does.
_READS = _EXPORTS | {"item", "bool", "int", "float", "index", "equal", "allclose"}


class Interrupt(BaseException):
    """Ends a trace. It is no `Exception`, so that a model's own `except` cannot swallow it."""


class Recorder:
    """Records operations while `recording`. It holds names and shapes, and no activation.

    Args:
        is_live: The pass is the user's own. The recorder then changes nothing, and never raises.
        can_differentiate: Whether gradients are on, for a model that calls `autograd.grad`.

    Attributes:
        constants: The ids of the tensors that neither the model's inputs nor its operations gave.
        has_failed: Whether recording a live pass has gone wrong.
        stacks: For each operation's node, the module calls that it ran inside, outermost first.
        listeners: Called with the current calls and the tensors that have just been computed.
        passed_limit: Whether the trace was interrupted for running too many operations.
        needs_gradients: Whether it was interrupted because the model differentiates by itself.
    """

    def __init__(
        self,
        model: nn.Module,
        max_operations: int,
        *,
        is_live: bool = False,
        can_differentiate: bool = True,
    ) -> None:
        self.constants: set[int] = set()
        self.has_failed = False
        self._is_live = is_live
        self.builder = Builder()
        self.scopes = Scopes(self._see_outermost_call, self._see_return)
        self.stacks: dict[str, tuple[ModuleCall, ...]] = {}
        self.listeners: list[Callable[[tuple[ModuleCall, ...], list[Tensor]], None]] = []
        self.passed_limit = False
        self.needs_gradients = False
        self._model = model
        self._max_operations = max_operations
        self._can_differentiate = can_differentiate
        self._flow = Flow()
        self._named: dict[int, tuple[str, str, Tensor]] = {}  # id -> op, name, the tensor itself
        self._paused = False

    @contextmanager
    def recording(self, begun: str = "") -> Iterator[None]:
        """In a live pass, `begun` names the module whose call has begun already."""
        modules = names.named_modules(self._model)
        self._name("parameter", names.named_parameters(self._model))
        self._name("buffer", names.named_buffers(self._model))
        with ExitStack() as stack:
            stack.callback(self._named.clear)
            stack.callback(self.listeners.clear)
            if self._is_live:
                del modules[begun]
                compiler.never_compile(
                    dispatch.FunctionMode.__torch_function__, Recorder._see_live, is_in_hook
                )
            else:  # torch picks other kernels while these are watched, so only a twin's are
                stack.enter_context(dispatch.kernel_mode(self._see))
            self.scopes.follow(modules, stack.enter_context(Hooks(live=self._is_live)))
            stack.enter_context(
                dispatch.FunctionMode(self._see_live if self._is_live else self._see)
            )
            yield

    def expect(self, inputs: Mapping[str, Any]) -> None:
        """Name the tensors in `inputs`, for the case that an operation uses them."""
        found = {dotted(path): tensor for path, tensor in tensors_in(inputs)}
        self._name("input", {k: t for k, t in found.items() if self._flow.producer(t) is None})

    def add_inputs(self, inputs: Mapping[str, Any]) -> None:
        self.expect(inputs)
        with self._pause():
            self._sources(_tensors(inputs))

    def add_outputs(self, name: str, value: Any) -> list[tuple[str, Tensor]]:
        """Add an output node for each tensor in `value`; returns their names and tensors."""
        added = []
        with self._pause():
            for path, tensor in tensors_in(value, (name,)):
                sources = self._sources([tensor])
                node = self.builder.add("output", sources, name=dotted(path), **_types([tensor]))
                added.append((node, tensor))
        return added

    def _see(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._paused:
            return function(*args, **kwargs)
        if function is torch.autograd.grad and not self._can_differentiate:
            self.needs_gradients = True
            raise Interrupt
        with self._pause():
            inputs = _tensors((args, kwargs))
            versions = list(map(version_of, inputs))
            result = function(*args, **kwargs)
            if "dropout" in calls.op_name(function) and inputs and result is inputs[0]:
                # In eval mode dropout returns its very input. A view lets it keep its place in the
                # graph without seeming to feed that input's other readers.
                in_place = calls.declared_writes(function, args, kwargs)
                result = result if in_place else result.view_as(result)
            self._note(function, args, kwargs, versions, result)
            return result

    def _see_live(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_over = self.has_failed or self.passed_limit
        if self._paused or is_over or is_in_hook() or compiler.is_between_graphs():
            return function(*args, **kwargs)
        versions = []
        with self._never_raising():
            versions = list(map(version_of, _tensors((args, kwargs))))
        result = function(*args, **kwargs)
        with self._never_raising():
            self._note(function, args, kwargs, versions, result)
        return result

    def _note(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        versions: list[int | None],
        result: Any,
    ) -> None:
        """Add a call that has returned. `versions` are those that its tensors had before it."""
        op, inputs = calls.op_name(function), _tensors((args, kwargs))
        if op in _COPIES and not self.scopes.stack and self._is_stranger(inputs[0]):
            return  # the caller copies an input, so the copy is the input
        # A custom operator's name does not tell what it writes to.
        changed = [t for t, old in zip(inputs, versions, strict=False) if version_of(t) != old]
        written = _tensors(calls.declared_writes(function, args, kwargs)) or changed
        given = {id(tensor) for tensor in inputs}
        made = [tensor for tensor in _tensors(result) if id(tensor) not in given]
        if made or written or (op in _READS and inputs and not isinstance(result, Tensor)):
            self._record(op, inputs, made, written, calls.settings_of(args, kwargs))

    def _record(
        self,
        op: str,
        inputs: list[Tensor],
        made: list[Tensor],
        written: list[Tensor],
        settings: dict[str, str],
    ) -> None:
        if len(self.stacks) >= self._max_operations:
            self.passed_limit = True
            raise Interrupt
        bases = [base_among(tensor, inputs) for tensor in made]
        only_views = bool(made) and not written and all(base is not None for base in bases)
        node = self._add(op, self._sources(inputs, read=not only_views), made or written, settings)
        for tensor, base in zip(made, bases, strict=True):
            if only_views and base is not None:
                self._flow.viewed(tensor, node, base)
            else:
                self._flow.made(tensor, node)
        for tensor in written:
            for earlier in self._flow.wrote(tensor, node):
                self.builder.connect(earlier, node)
        self._announce(made + written)

    def _add(
        self, op: str, sources: list[str], outputs: list[Tensor], facts: dict[str, str]
    ) -> str:
        call = self.scopes.current
        if call.number > 1:
            facts = {**facts, "call": str(call.number)}
        if op == "constant" or op in _IMPORTS:
            # What happens in NumPy cannot be seen, so assume that what left comes back.
            sources, call.exports = sources + call.exports, []
        node = self.builder.add(op, sources, scope=call.scope, attributes=facts, **_types(outputs))
        self.stacks[node] = self.scopes.stack
        if op in _EXPORTS:
            call.exports.append(node)
        return node

    def _sources(self, tensors: list[Tensor], *, read: bool = True) -> list[str]:
        sources = []
        for tensor in tensors:
            sources.append(self._flow.producer(tensor) or self._introduce(tensor))
            if read:
                sources += self._flow.later_writes(tensor)
        return sources

    def _introduce(self, tensor: Tensor) -> str:
        """Add the node of a tensor that no recorded operation made."""
        if id(tensor) in self._named:
            op, name, _ = self._named[id(tensor)]
            scope = "" if op == "input" else name.rpartition(".")[0]
            facts = {"frozen": "True"} if op == "parameter" and not tensor.requires_grad else {}
            node = self.builder.add(
                op, name=name, scope=scope, attributes=facts, **_types([tensor])
            )
        else:
            node = self._add("constant", [], [tensor], {})
            self.constants.add(id(tensor) if tensor.grad_fn is None else 0)
        self._flow.existed(tensor, node)
        return node

    def _is_stranger(self, tensor: Tensor) -> bool:
        return self._flow.producer(tensor) is None and id(tensor) not in self._named

    def _name(self, op: str, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._named.setdefault(id(tensor), (op, name, tensor))

    def _see_outermost_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.expect(calls.named_inputs(module, args, kwargs))

    def _see_return(self, output: Any) -> None:
        with self._never_raising() if self._is_live else self._pause():
            tensors, call = _tensors(output), self.scopes.current
            call.shapes, call.dtypes = _types(tensors).values()
            self._announce(tensors)

    def _announce(self, tensors: list[Tensor]) -> None:
        for listener in self.listeners:
            listener(self.scopes.stack, tensors)

    @contextmanager
    def _never_raising(self) -> Iterator[None]:
        try:
            with self._pause():
                yield
        except Interrupt:
            pass
        except Exception:
            self.has_failed = True

    @contextmanager
    def _pause(self) -> Iterator[None]:
        """Keep our own looks at tensors, and the inside of an operation, out of the graph."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before


def _tensors(value: Any) -> list[Tensor]:
    """The tensors in `value`, without the wrappers that `vmap` and `grad` put around them."""
    return [untransformed(tensor) for _, tensor in tensors_in(value)]


def _types(tensors: list[Tensor]) -> dict[str, Any]:
    return {
        "shapes": tuple(shape_of(tensor) for tensor in tensors),
        "dtypes": tuple(dtype_name(tensor.dtype) for tensor in tensors),
    }
