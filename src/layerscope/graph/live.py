"""Recording the graph from the user's own forward pass, so that no extra pass is needed."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerscope.compat import compiler
from layerscope.graph.calls import named_inputs
from layerscope.graph.recorder import Recorder
from layerscope.hooks.compiled import compiled_names
from layerscope.hooks.handles import Hooks, takes_hooks
from layerscope.hooks.names import named_modules, unwrap

# In eval mode these run as one fused operation, unless they are watched. That rounds differently.
_FUSED_IN_EVAL_MODE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class LiveRecording:
    """Watches the model's first call with gradients on, where watching cannot change its bits.

    A step may go round the model's `forward`, as Lightning's often does. A call of a submodule that
    holds all trainable weights then serves.

    It only looks at the functions that the model calls, and never raises into that call.

    Attributes:
        recorder: Has the graph, once a whole call has been recorded.
    """

    def __init__(self, model: nn.Module, root: nn.Module | None, max_operations: int) -> None:
        self.recorder: Recorder | None = None
        self._model = unwrap(model)
        self._max_operations = max_operations
        self._hooks = Hooks(live=True)
        self._running: Recorder | None = None
        self._exits = ExitStack()
        self._depth = 0
        if not compiled_names(model, root) and all(map(_is_plain, model.modules())):
            for name, entry in _entries(self._model).items():
                self._hooks.before_if_compiled(entry, self.stop)
                self._hooks.before(entry, partial(self._enter, name))
                self._hooks.after(entry, self._leave, always=True)

    @property
    def is_whole(self) -> bool:
        """False if a tensor came from code that cannot be watched, such as a compiled function."""
        modules = named_modules(self._model).values()
        held = {id(v) for module in modules for v in vars(module).values() if isinstance(v, Tensor)}
        recorder = self.recorder
        return recorder is not None and (recorder.passed_limit or recorder.constants <= held)

    def stop(self, *_: Any) -> None:
        self._running = None
        self._hooks.remove()
        self._exits.close()

    def _enter(self, name: str, model: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth > 1 or not torch.is_grad_enabled():
            return
        recorder = self._running = Recorder(self._model, self._max_operations, is_live=True)
        try:
            for module in filter(
                lambda each: isinstance(each, _FUSED_IN_EVAL_MODE), model.modules()
            ):
                self._hooks.before(module, self._before_attention)
            self._before_attention(model)
            if self._running:
                self._exits.enter_context(recorder.recording(begun=name))
                recorder.add_inputs(named_inputs(model, args, kwargs))
                recorder.scopes.push(name, is_leaf=next(model.children(), None) is None)
        except Exception:  # the probe does without, and says so
            self.stop()

    def _before_attention(self, module: nn.Module, *_: Any) -> None:
        if isinstance(module, _FUSED_IN_EVAL_MODE) and not module.training:
            self.stop()

    def _leave(self, model: nn.Module, args: Any, output: Any) -> None:
        self._depth -= 1
        if self._depth or (recorder := self._running) is None:
            return
        try:
            if output is not None and not recorder.has_failed:
                recorder.scopes.pop(output)
                recorder.add_outputs("output", output)
                self.recorder = recorder
        except Exception:
            self.recorder = None
        finally:
            self.stop()


def _entries(model: nn.Module) -> dict[str, nn.Module]:
    """The model, and those of its submodules that hold all of its trainable weights."""

    def trainable(module: nn.Module) -> int:
        return sum(weight.requires_grad for weight in module.parameters())

    modules, total = named_modules(model), trainable(model)
    return {"": model} | {
        name: module
        for name, module in modules.items()
        if total and trainable(module) == total and not isinstance(module, _FUSED_IN_EVAL_MODE)
    }


def _is_plain(module: nn.Module) -> bool:
    is_replicated = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
    return takes_hooks(module) and not (is_replicated or compiler.compiled_methods(module))
