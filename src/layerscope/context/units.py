"""Reading which of a layer's units sit on the flat part of the activation function after it."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from layerscope.context.batch import Batch
from layerscope.context.reader import Reader
from layerscope.context.tray import Tray
from layerscope.hooks.extremes import measurable
from layerscope.hooks.nonlinearities import RELU, Nonlinearity, Successors, unit_axis
from layerscope.hooks.structure import Path
from layerscope.hooks.taps import Tap, leaves

if TYPE_CHECKING:
    from layerscope.context.step import Step

_MOST_VALUES = 2**20  # of one output, for the share that is saturated


@dataclass(frozen=True, slots=True)
class Link:
    """The function after a layer, and the next layer that its result reaches, where known."""

    function: Nonlinearity
    next_layer: str | None = None


@dataclass(frozen=True, slots=True, eq=False)
class UnitStates:
    """`flat` has a share of the `values` of each unit. For a gate it is 1 only if all are off."""

    link: Link
    flat: NDArray[np.floating]
    values: int

    def joined(self, other: "UnitStates | None") -> "UnitStates":
        if other is None or len(other.flat) != len(self.flat):
            return self
        values = self.values + other.values
        flat = (self.flat * self.values + other.flat * other.values) / values
        return replace(self, flat=flat, values=values)


class Units(Reader):
    """What follows a layer shows only after it has run, so one step's `links` serve the next.

    Attributes:
        links: Those known so far, which the probe sets, and in the end this step's as well.
        found: The states of the layers that were linked before this step.
    """

    name = "units"

    def __init__(self, step: "Step") -> None:
        super().__init__(step)
        self.links: dict[str, Link] = {}
        self.found: dict[str, UnitStates] = {}
        self._tray = step.reader(Tray)
        self._passes: list[_Listener] = []
        modules = {
            name: module
            for name, module in leaves(step.target.model).items()
            if isinstance(module, nn.ReLU) or next(module.parameters(), None) is not None
        }
        target = step.target
        self._tap = Tap(target.model, lambda: _Listener(modules, self.links), target.root)
        self._tap.add(modules)

    def at_end(self, batch: Batch) -> None:
        self._tap.remove()
        self._passes = self._tap.take()
        self._tray.put(*(flat for heard in self._passes for _, flat, _ in heard.readings))

    def conclude(self) -> tuple[dict[str, Link], dict[str, UnitStates]]:
        links: dict[str, Link] = {}
        found: dict[str, UnitStates] = {}
        for heard in self._passes:
            links.update(heard.links)
            for name, flat, values in heard.readings:
                shares = self._tray.vector(flat).astype(np.float64)
                found[name] = UnitStates(self.links[name], shares, values).joined(found.get(name))
        return links, found

    def merge(self, parts: list[Any]) -> None:
        for links, found in parts:
            self.links.update(links)
            for name, states in found.items():
                self.found[name] = states.joined(self.found.get(name))

    def release(self) -> None:
        self._tap.remove()
        self._passes = []


class _Listener:
    def __init__(self, modules: Mapping[str, nn.Module], known: Mapping[str, Link]) -> None:
        self.links: dict[str, Link] = {}
        self.readings: list[tuple[str, Tensor, int]] = []
        self._modules, self._known = modules, known
        self._successors = Successors()
        self._latest: tuple[str, weakref.ref[Tensor]] | None = None

    def output(self, name: str, inputs: tuple[Any, ...], output: Any) -> None:
        module, given = self._modules[name], [tensor for _, tensor in measurable(inputs)]
        if isinstance(module, nn.ReLU):
            # Done in place on a view, as after Linear on a sequence, it has no node of its own.
            if self._latest is not None and given and self._latest[1]() is given[0]:
                self.links.setdefault(self._latest[0], Link(RELU))
            return
        for layer, function in self._successors.before(given):
            self.links[layer] = Link(function, name)
        is_plain = type(output) is Tensor and bool(measurable(output))
        if is_plain and output.ndim > 1 and output.requires_grad:
            self._successors.mark(name, output)
            self._latest = name, weakref.ref(output)
            if name in self._known:
                flat = _flat(output.detach(), unit_axis(module, output), self._known[name].function)
                self.readings.append((name, *flat))

    def gradient(self, name: str, path: Path, gradient: Tensor) -> None:
        """Not asked for."""


def _flat(output: Tensor, axis: int, function: Nonlinearity) -> tuple[Tensor, int]:
    others = [index for index in range(output.ndim) if index != axis]
    if not function.saturates:
        flat = (output.amax(others) <= function.bound).float()
    else:
        for index in others:
            kept = max(1, output.shape[index] * _MOST_VALUES // output.numel())
            output = output.narrow(index, 0, min(kept, output.shape[index]))
        flat = (output.abs() > function.bound).to(torch.float32).mean(others)
    return flat, output.numel() // output.shape[axis]
