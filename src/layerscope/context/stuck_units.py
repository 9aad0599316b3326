"""Counting the units of a module's output that are dead or saturated in a step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_MARGIN = 0.025  # of a bounded activation's range, at each end: tanh beyond 0.95
_NEEDED = {"dead": 1.0, "saturated": 0.9}  # the share of a unit's values that must be stuck
_CHUNK = 2**21


class Units(NamedTuple):
    """One module's units. A module that is used at several widths has a set for each."""

    name: str
    kind: str
    axis: int | None
    width: int


Counts = dict[Units, tuple[NDArray[Any], int]]


class UnitTally:
    """For each unit, how many of how many observations found it stuck. It stays on the device."""

    def __init__(self) -> None:
        self.found: dict[Units, tuple[Tensor, int]] = {}

    def add(self, name: str, kind: str, axis: int | None, layer: "Layer", output: Tensor) -> None:
        """Outputs with no unit axis, and those that cannot saturate, are left out."""
        plain = output.layout is torch.strided and not output.is_nested
        if not (plain and output.is_floating_point() and output.dim() > 1 and output.numel()):
            return
        if hasattr(output, "device_mesh") or (axis or 0) not in range(-output.dim(), output.dim()):
            return
        values = output.detach().movedim(layer.axis_of(output) if axis is None else axis, -1)
        others = tuple(range(values.dim() - 1))
        if kind == "dead":
            stuck, seen = (values.amax(others) <= 0).long(), 1
        elif layer.flat_beyond is None:
            return
        else:
            low, high = layer.flat_beyond
            chunks = values.split(max(_CHUNK * len(values) // values.numel(), 1))
            stuck = torch.stack([((c <= low) | (c >= high)).sum(others) for c in chunks]).sum(0)
            seen = values.numel() // values.size(-1)
        self._count(Units(name, kind, axis, values.size(-1)), stuck, seen)

    def absorb(self, other: "UnitTally") -> None:
        """Move all that `other` has into this one."""
        found, other.found = other.found, {}
        for units, (stuck, seen) in found.items():
            self._count(units, stuck, seen)

    def _count(self, units: Units, stuck: Tensor, seen: int) -> None:
        earlier, seen_earlier = self.found.get(units, (stuck.new_zeros(()), 0))
        self.found[units] = stuck + earlier.to(stuck.device), seen + seen_earlier


class Layer(NamedTuple):
    """What a module's type, and the last layer with weights before it, say of its units."""

    axis: int | None
    width: int | None
    flat_beyond: tuple[float, float] | None

    def axis_of(self, output: Tensor) -> int:
        if self.axis is not None and output.size(self.axis) == self.width:
            return self.axis
        return 1 if output.dim() > 3 else -1


def layers_of(modules: Mapping[str, nn.Module]) -> dict[str, Layer]:
    """`modules` are in the order of their definition."""
    layers = {}
    axis = width = None
    for name, module in modules.items():
        for attribute, its_axis in _WIDTHS.items():
            if isinstance(found := vars(module).get(attribute), int):
                axis, width = its_axis, found
                break
        layers[name] = Layer(axis, width, _flat_beyond(module))
    return layers


_WIDTHS = {
    "out_channels": 1,
    "num_features": 1,
    "num_channels": 1,
    "out_features": -1,
    "embedding_dim": -1,
}


def _flat_beyond(module: nn.Module) -> tuple[float, float] | None:
    if isinstance(module, nn.Hardtanh):
        low, high = module.min_val, module.max_val
    elif isinstance(module, nn.Tanh | nn.Softsign):
        low, high = -1.0, 1.0
    elif isinstance(module, nn.Sigmoid | nn.Hardsigmoid):
        low, high = 0.0, 1.0
    else:
        return None
    margin = _MARGIN * (high - low)
    # A ReLU6 at zero is off, which is not saturated.
    return -math.inf if isinstance(module, nn.ReLU6) else low + margin, high - margin


def fetch(tallies: Iterable[UnitTally]) -> list[Counts]:
    """The tallies in narrow integers, with one transfer a device."""
    by_device: dict[torch.device, list[tuple[Units, Tensor, int]]] = defaultdict(list)
    for tally in tallies:
        for units, (stuck, seen) in tally.found.items():
            by_device[stuck.device].append((units, stuck, seen))
    counts: list[Counts] = []
    for items in by_device.values():
        flat = torch.cat([stuck for _, stuck, _ in items]).cpu()
        parts = flat.split([units.width for units, _, _ in items])
        for (units, _, seen), part in zip(items, parts, strict=True):
            counts.append({units: (part.numpy().astype(np.min_scalar_type(seen)), seen)})
    return counts


def stuck_and_all(parts: Iterable[Counts]) -> dict[tuple[str, str, int | None], NDArray[np.int64]]:
    """By module, kind and axis: the number of stuck units, and of all units, over all `parts`."""
    whole: Counts = {}
    for part in parts:
        for units, (stuck, seen) in part.items():
            earlier, seen_earlier = whole.get(units, (0, 0))
            whole[units] = stuck.astype(np.int64) + earlier, seen + seen_earlier
    totals: dict[tuple[str, str, int | None], Any] = defaultdict(int)
    for units, (stuck, seen) in whole.items():
        count = np.count_nonzero(stuck >= _NEEDED[units.kind] * seen)
        totals[units[:3]] += np.array([count, units.width])
    return dict(totals)
