"""Running a model once to get its graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from layerscope import errors, options
from layerscope.graph.backward import Backward
from layerscope.graph.builder import shortened
from layerscope.graph.calls import named_inputs
from layerscope.graph.collapse import collapse, stacks_by_scope
from layerscope.graph.recorder import Interrupt, Recorder
from layerscope.graph.script import script_graph
from layerscope.graph.tree import layers_of, module_tree, reason_of
from layerscope.hooks import names
from layerscope.hooks.sandbox import undisturbed
from layerscope.hooks.structure import map_tensors
from layerscope.records import Graph

MAX_OPERATIONS = 100_000


def trace_graph(model: nn.Module, /, *args: Any, **kwargs: Any) -> Graph:
    """The operations that `model(*args, **kwargs)` runs, nested by module.

    The model runs once, in eval mode, and is left as it was. If it cannot be traced, the result is
    its module tree and a warning says why. `Tracer` offers the options.

    >>> graph = trace_graph(nn.Sequential(nn.Linear(3, 2), nn.ReLU()), torch.ones(5, 3))
    >>> [(node.op, node.scope) for node in graph.nodes if node.op != "parameter"]
    [('input', ''), ('linear', '0'), ('relu', '1'), ('output', '')]
    """
    graph = Tracer().trace(model, args, kwargs)
    if (reason := reason_of(graph)) is not None:
        errors.warn(f"The graph shows only the module tree: {reason}")
    return graph


@dataclass(frozen=True, kw_only=True)
class Tracer:
    """`trace_graph` with options.

    Args:
        depth: Show each module that is this many names deep as one node. None shows operations.
        backward: Add the backward graph, from the loss if there is one and else from the outputs.
        max_operations: Give the module tree for a model that runs more operations than this.
        strict: Raise the model's error, instead of giving the module tree.

    >>> model = nn.Sequential(nn.Linear(3, 2), nn.ReLU())
    >>> [node.op for node in Tracer(depth=1).trace(model, [torch.ones(5, 3)]).nodes]
    ['input', 'Linear', 'ReLU', 'output']
    """

    depth: int | None = None
    backward: bool = False
    max_operations: int = MAX_OPERATIONS
    strict: bool = False

    def __post_init__(self) -> None:
        options.optional_integer("depth", self.depth)
        options.flag("backward", self.backward)
        options.integer("max_operations", self.max_operations)
        options.flag("strict", self.strict)

    def trace(
        self,
        model: nn.Module,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        forward: Callable[..., Any] | None = None,
        loss: Callable[..., Any] | None = None,
        target: Any = None,
    ) -> Graph:
        """Trace `model(*args, **kwargs)`. For a module tree, `reason_of(graph)` says why.

        Args:
            forward: Call this in the model's place, such as its `encode` method.
            loss: Also trace `loss(output, target)`, or `loss(output)` if `target` is None.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple or list of inputs, got {type(args).__name__}")
        for name, value in (("forward", forward), ("loss", loss)):
            if value is not None and not callable(value):
                raise TypeError(f"{name} must be callable, got {value!r}")
        root = names.unwrap(model)  # DDP's own forward would talk to the other ranks
        forward = root if forward is None or forward is model else forward
        is_plain = forward is root and loss is None and not self.backward
        job = _Job(model, forward, tuple(args), dict(kwargs or {}), loss, target)
        try:
            if isinstance(root, ScriptModule) and is_plain:
                return self._read(root)
            return self._run(job, differentiate=False)
        except Exception as error:
            if self.strict:
                raise
            reason = f"tracing failed with {shortened(errors.describe(error))}"
        return module_tree(model, reason, self.depth)

    def _read(self, module: ScriptModule) -> Graph:
        graph = script_graph(module)
        if len(graph.nodes) > self.max_operations:
            return self._too_large(module)
        return graph if self.depth is None else collapse(graph, stacks_by_scope(graph), self.depth)

    def _run(self, job: "_Job", *, differentiate: bool) -> Graph:
        model = job.model
        recorder = Recorder(model, self.max_operations, can_differentiate=differentiate)
        backward_scope = _free_scope(model, "backward")
        backward_nodes: set[str] = set()
        try:
            with job.sandbox(grad=self.backward or differentiate, save=differentiate):
                if self.backward:
                    backward = Backward(recorder, names.named_parameters(model), backward_scope)
                    backward_nodes = backward.add(job.run(recorder))
                else:
                    job.run(recorder)
        except (Interrupt, RuntimeError):  # TorchScript turns an interrupt into a RuntimeError
            if not (recorder.passed_limit or recorder.needs_gradients):
                raise
        if recorder.passed_limit:
            return self._too_large(model)
        if recorder.needs_gradients:
            return self._run(job, differentiate=True)
        outputs = {name: call.shapes for name, call in recorder.scopes.first_calls.items()}
        graph = recorder.builder.graph(layers_of(model, outputs))
        if self.depth is None:
            return graph
        return collapse(graph, recorder.stacks, self.depth, backward_scope, backward_nodes)

    def _too_large(self, model: nn.Module) -> Graph:
        reason = f"the model has more operations than max_operations={self.max_operations}"
        return module_tree(model, reason, self.depth)


@dataclass(frozen=True)
class _Job:
    model: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Callable[..., Any] | None
    target: Any

    @contextmanager
    def sandbox(self, *, grad: bool, save: bool) -> Iterator[None]:
        """Without `save`, autograd builds its graph and keeps no activation for it."""
        with ExitStack() as stack:
            for part in (self.model, self.loss):
                if isinstance(part, nn.Module):
                    stack.enter_context(undisturbed(part, grad=grad))
            # A profiled run would move the step at which TorchScript starts to fuse operations.
            stack.enter_context(torch.jit.optimized_execution(False))
            if grad and not save:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_drop, _drop))
            yield

    def run(self, recorder: Recorder) -> list[tuple[str, Tensor]]:
        """Returns the last results, with their nodes."""
        args, kwargs, target = _copied((self.args, self.kwargs, self.target))
        with recorder.recording():
            recorder.add_inputs(named_inputs(self.forward, args, kwargs))
            output = self.forward(*args, **kwargs)
            results = recorder.add_outputs("output", output)
            if self.loss is None:
                return results
            recorder.expect({"target": target})
            loss = self.loss
            if not any(loss is module for module in self.model.modules()):
                loss = partial(recorder.scopes.run, _free_scope(self.model, "loss"), loss)
            value = loss(output) if target is None else loss(output, target)
            return recorder.add_outputs("loss_value", value)


def _copied(value: Any) -> Any:
    """Copies for the model to write to. A tensor that is passed twice stays one tensor."""
    copies: dict[int, Tensor] = {}

    def copy(_: Any, tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return map_tensors(copy, value)


def _free_scope(model: nn.Module, name: str) -> str:
    """`name`, changed if need be so that it is no submodule's."""
    taken = dict(names.unwrap(model).named_children())
    while name in taken:
        name += "_"
    return name


def _drop(_: Any) -> Any:
    return None
