"""Reading only the norms of weights and gradients, cheaply enough to do it in every step."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from layerscope.context.batch import Batch
from layerscope.context.reader import Reader
from layerscope.context.tray import Tray
from layerscope.hooks.optimizers import held_by
from layerscope.hooks.shards import Piece

if TYPE_CHECKING:
    from layerscope.context.step import Step


class Norms(Reader):
    """L2 norms by name: `weights` before the update, `gradients` unscaled and before clipping.

    A norm is NaN or infinite if any value is.
    """

    name = "norms"

    def __init__(self, step: "Step") -> None:
        super().__init__(step)
        self.weights: dict[str, float] = {}
        self.gradients: dict[str, float] = {}
        self._tray = step.reader(Tray)
        self._weights: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        self._used: set[int] = set()
        step.watch_backward()

    def after_backward(self, batch: Batch) -> None:
        parameters = self.step.parameters().items()
        waiting = {name: p for name, p in parameters if id(p) not in self._used}
        gradients = {name: p.grad for name, p in waiting.items()}
        self._gradients.update(self._start(self.step.pieces(waiting, gradients)))

    def before_first_update(self, batch: Batch) -> None:
        self._weights = self._start(self.step.pieces(self.step.parameters()))

    def before_update(self, optimizer: Optimizer, batch: Batch) -> None:
        self._used.update(map(id, held_by(optimizer)))

    def at_end(self, batch: Batch) -> None:
        self._tray.put(*self._weights.values(), *self._gradients.values())

    def conclude(self) -> list[dict[str, float]]:
        return [
            {name: self._tray.number(norm) / scale for name, norm in norms.items()}
            for norms, scale in (
                (self._weights, 1.0),
                (self._gradients, self.step.loss_scale or 1.0),
            )
        ]

    def merge(self, parts: list[Any]) -> None:
        parts = parts if self.step.target.sharded else parts[:1]
        for index, reading in enumerate((self.weights, self.gradients)):
            for name in self.step.parameters():
                if found := [part[index][name] for part in parts if name in part[index]]:
                    reading[name] = math.sqrt(sum(norm * norm for norm in found))

    def _start(self, pieces: dict[str, Piece]) -> dict[str, Tensor]:
        return {
            name: norm_of(values)
            for name, piece in pieces.items()
            if (values := piece.values) is not None and has_norm(values)
        }


def has_norm(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided or tensor.is_sparse
    is_real_or_complex = tensor.is_floating_point() or tensor.is_complex()
    return is_plain and is_real_or_complex and tensor.element_size() > 1 and not tensor.is_meta


def norm_of(tensor: Tensor) -> Tensor:
    values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    wide = torch.promote_types(values.dtype, torch.float32)  # fp16 would overflow at 65,504
    return torch.linalg.vector_norm(values, dtype=wide)
