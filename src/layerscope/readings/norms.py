"""Reading every step's norms, without ever waiting for the device."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from layerscope.compat.autograd import untransformed
from layerscope.hooks.shards import Sharding, local
from layerscope.hooks.structure import dotted, tensors_in
from layerscope.readings.parameters import Parameters
from layerscope.readings.step_values import ABSENT, StepValues, total
from layerscope.readings.tap import Given, GradientRead, StepGradients
from layerscope.readings.target import Target
from layerscope.readings.window import Account
from layerscope.stats.norms import PendingNorms, has_norm
from layerscope.stats.quiet import quietly
from layerscope.stats.rows import Floats

_MOST_INPUTS = 64  # tensors of one batch
_PENDING_SUMS = (
    "Gradient norms are known only of sampled steps: the gradients are sums that are still "
    "pending over the ranks."
)


@dataclass(frozen=True, slots=True, eq=False)
class _Part:
    """Some of the norms that one launch computes."""

    names: Sequence[str]
    norms: PendingNorms
    start: int = 0

    def read(self) -> dict[str, float]:
        return dict(zip(self.names, self.norms.read()[self.start :].tolist(), strict=False))


@dataclass(eq=False)
class Trained:
    """What the steps of one run share.

    Attributes:
        names: Of all parameters, as one object for the many steps that are kept.
        seen: Those that have been seen with `requires_grad`, which a GAN switches.
    """

    names: tuple[str, ...] = ()
    seen: set[str] = field(default_factory=set)


class StepNorms:
    """One step's norms: of its inputs, its trained weights, and each reading of its gradients."""

    def __init__(
        self, target: Target, sharding: Sharding, trained: Trained, *, after_clipping: bool
    ) -> None:
        self._target, self._sharding, self._trained = target, sharding, trained
        self._after_clipping = after_clipping
        self._inputs: list[_Part] = []
        self._weights: list[_Part] = []
        self._weighed: set[str] = set()
        self._names: tuple[str, ...] = ()

    def see_inputs(self, batch: Any, devices: Collection[torch.device]) -> bool:
        """Returns whether any of the batch's tensors is on one of the model's devices."""
        found = islice(tensors_in(batch), _MOST_INPUTS)
        near = {dotted(path): local(t) for path, t in found if t.device in devices}
        if wanted := {path: t for path, t in near.items() if _is_plain_input(t)}:
            self._inputs.append(_Part(list(wanted), PendingNorms(list(wanted.values()))))
        return bool(near)

    def read(self, parameters: Parameters, readings: Sequence[GradientRead] = ()) -> None:
        """These gradients, and in the same launches the weights that have not been read yet."""
        tensors, seen = parameters.with_norms, self._trained.seen
        wanted = [each for each in readings if self._after_clipping in each.serves]
        gradients = [
            {n: g for n, p in each.parameters.items() if n in tensors and (g := p.grad) is not None}
            for each in (wanted if parameters.has_gradients else ())
        ]
        if not self._names and len(seen) < len(tensors):
            seen.update(name for name, each in tensors.items() if each.requires_grad)
        seen.update(*gradients)
        weights = {name: tensors[name] for name in seen - self._weighed if name in tensors}
        self._weighed.update(weights)
        if not self._names:
            if (names := tuple(tensors)) != self._trained.names:
                self._trained.names = names
                seen.intersection_update(names)
            self._names = self._trained.names
        groups = [self._shares(tensors, each) for each in (weights, *gradients)]
        if not any(groups):
            return
        norms, start = PendingNorms([each for group in groups for each in group.values()]), 0
        for reading, group in zip((None, *wanted), groups, strict=False):
            part, start = _Part(list(group), norms, start), start + len(group)
            if reading is not None:
                reading.results[StepNorms] = part
            elif group:
                self._weights.append(part)

    def has_arrived(self, gradients: StepGradients) -> bool:
        """Whether `fill` would not wait."""
        read = (each.results.get(StepNorms) for each in gradients.readings())
        return all(p.norms.has_arrived for p in (*self._inputs, *self._weights, *read) if p)

    @quietly
    def fill(self, values: StepValues, gradients: StepGradients, account: Account) -> None:
        def norm(given: Given) -> float:
            return total(self._unscaled(given, account)) or 0.0

        given = gradients.counted(self._after_clipping, account, norm)
        weights = {name: each for part in self._weights for name, each in part.read().items()}
        values.names, values.has_frozen = self._names, len(self._trained.seen) < len(self._names)
        values.gradient_norms = self._unscaled(given, account)
        values.weight_norms = self._in_order(weights)
        for part in self._inputs:
            for path, each in part.read().items():
                earlier = values.input_norms.get(path, 0.0)
                values.input_norms[path] = earlier if math.isnan(earlier) else max(each, earlier)

    def _unscaled(self, given: Given, account: Account) -> Floats:
        found: dict[str, float] = {}
        for reading in set(given.values()):
            if (part := reading.results.get(StepNorms)) is not None:
                scale, pairs = reading.divisor(account), part.read().items()
                found.update({n: norm / scale for n, norm in pairs if given.get(n) is reading})
        return self._in_order(found)

    def _in_order(self, norms: Mapping[str, float]) -> Floats:
        return np.array([norms.get(name, ABSENT) for name in self._names])

    def _shares(
        self, tensors: Mapping[str, Tensor], values: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        if not self._target.sharded:
            return values
        shards = self._sharding.pieces([tensors[name] for name in values], values.values())
        if any(shard.summand is not None for shard in shards):
            self._target.note(_PENDING_SUMS, status="partial")
            return {}
        pairs = zip(values, shards, strict=True)
        return {name: shard.values for name, shard in pairs if shard.values is not None}


def _is_plain_input(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not is_lazy(tensor)
    return is_dense and has_norm(tensor) and untransformed(tensor) is tensor
