"""DeepSpeed's engine, which does the optimizer's and the scaler's work out of torch's sight."""

import sys
from typing import Any

import torch
from torch import Tensor, nn


class DeepSpeed:
    """Stands in for a GradScaler: it tells the engine's loss scale, and when a step has ended."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    @property
    def steps(self) -> int:
        """With those that it has skipped after an overflow."""
        return self._engine.global_steps

    @property
    def has_skipped(self) -> bool:
        return not self._engine.was_step_applied()

    @property
    def is_in_backward(self) -> bool:
        """Whether the running pass is this engine's. Without the flag, each is taken for that."""
        return vars(self._engine).get("_running_engine_backward", True)

    def is_enabled(self) -> bool:
        autocast = getattr(self._engine, "torch_autocast_dtype", lambda: None)
        return self._engine.fp16_enabled() or autocast() == torch.float16

    def get_scale(self) -> Tensor | float:
        """What it makes of a loss of 1, since under ZeRO-0 it does not apply the scale it states.

        `scale` sets a flag that switches one of its checks off. Older releases have neither.
        """
        engine = self._engine
        if (flag := vars(engine).get("_manual_backward_expected")) is None:
            return engine.optimizer.loss_scale
        with torch.enable_grad():
            scaled = engine.scale(torch.ones((), device=engine.device, requires_grad=True).clone())
        engine._manual_backward_expected = flag
        return scaled.detach()


def is_engine(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def engine_of(module: nn.Module) -> DeepSpeed | None:
    """Of the engine itself, or of its model, which only the engine's hook on it leads back from."""
    hooks = module._forward_pre_hooks.values() if "deepspeed" in sys.modules else ()
    theirs = (
        each for each in hooks if getattr(each, "__module__", "") == "deepspeed.runtime.engine"
    )
    owners = (cell.cell_contents for each in theirs for cell in each.__closure__ or ())
    return next(map(DeepSpeed, filter(is_engine, (module, *owners))), None)
