"""What is attached to a monitor: models, their probes, and the sinks that these write to."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from layerscope.hooks.names import named_modules, unwrap
from layerscope.hooks.optimizers import as_optimizers, held_by
from layerscope.hooks.selection import some_names
from layerscope.monitor.outlet import Outlet, destination
from layerscope.monitor.slots import Slot
from layerscope.probes.base import Probe
from layerscope.sinks.base import Sink


@dataclass(eq=False)
class Subject:
    """A model with what trains it. Probes attached to the same subject share their readings."""

    model: nn.Module
    optimizers: tuple[Optimizer, ...] = ()
    scaler: Any = None
    root: nn.Module | None = None
    output_transform: Callable[[Any], Any] | None = None
    slots: list[Slot] = field(default_factory=list)

    @classmethod
    def checked(cls, model: object, optimizer: object, scaler: object) -> "Subject":
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {model!r}")
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise TypeError(f"scaler must be a torch.amp.GradScaler or None, got {scaler!r}")
        return cls(model, as_optimizers(optimizer), scaler)

    def part(self, name: str | None) -> "Subject":
        """A submodule, with its own wrapper if it has one, and the optimizers that train it."""
        if not name:
            return self
        module = self.model
        for key in name.split("."):
            children = dict(unwrap(module).named_children())
            if key not in children:
                raise ValueError(
                    f"module={name!r} is not a submodule of {type(unwrap(self.model)).__name__}. "
                    + some_names(named_modules(self.model))
                )
            module = children[key]
        own = {id(parameter) for parameter in module.parameters()}
        relevant = tuple(o for o in self.optimizers if any(id(p) in own for p in held_by(o)))
        root = self.model if self.root is None else self.root
        return Subject(
            module, relevant or self.optimizers, self.scaler, root, self.output_transform
        )


def as_probes(value: object) -> list[Probe]:
    """A probe, a list of them, or a mapping to them as Hydra makes it."""
    items: Any = value.values() if isinstance(value, Mapping) else value
    if isinstance(items, str) or not isinstance(items, Iterable):
        items = [items]
    probes = [item for item in items if item is not None]
    for item in probes:
        if not isinstance(item, Probe):
            hint = f" Did you mean {item.__name__}()?" if isinstance(item, type) else ""
            raise TypeError(
                f"probes must be probes, such as GradientHistograms(), got {item!r}.{hint}"
            )
    return probes


class Attachments:
    """Keeps subjects and outlets, and sees to it that no tag is written to one place twice."""

    def __init__(self) -> None:
        self.subjects: list[Subject] = []
        self.common: list[Outlet] = []
        """The outlets that every probe writes to."""

    def slots(self) -> list[tuple[Subject, Slot]]:
        return [(subject, slot) for subject in self.subjects for slot in subject.slots]

    def outlets(self) -> list[Outlet]:
        own = (outlet for _, slot in self.slots() for outlet in slot.outlets)
        return list(dict.fromkeys([*self.common, *own]))

    def outlet_for(self, sink: Sink) -> Outlet:
        place = destination(sink)
        return next((o for o in self.outlets() if destination(o.sink) == place), Outlet(sink))

    def same_as(self, subject: Subject) -> Subject:
        """The attached subject with the same model and optimizers, or else `subject` itself."""
        for known in self.subjects:
            if known.model is subject.model and known.optimizers == subject.optimizers:
                known.scaler = known.scaler or subject.scaler
                known.output_transform = subject.output_transform or known.output_transform
                return known
        return subject

    def add(self, subject: Subject, probe: Probe, sinks: Iterable[Sink]) -> Subject:
        """Give `probe` a slot, the last one of the subject that is returned."""
        subject = self.same_as(subject)
        if subject not in self.subjects:
            self.subjects.append(subject)
        slot = Slot(probe, [])
        subject.slots.append(slot)
        for sink in sinks:
            slot.outlets.append(self.outlet_for(sink))
        for outlet in (*slot.outlets, *self.common):
            outlet.strict |= probe.strict
        return subject

    def superseded(
        self, whole: Subject, probes: Sequence[Probe], sinks: Sequence[Sink]
    ) -> list[Slot]:
        """The slots that new probes replace. Raises if they clash with one that cannot be.

        A slot that has been through a run gives way, which is what running a notebook cell again
        calls for.
        """
        places = self._places(sinks)
        taken: list[tuple[Probe, set[str], Slot | None]] = [
            (slot.probe, slot.probe.claims(subject.model), slot)
            for subject, slot in self.slots()
            if slot.probe.enabled and places & self._places(o.sink for o in slot.outlets)
        ]
        replaced = []
        for probe in probes:
            for _, slot in self.slots():
                if slot.probe is probe:
                    if not slot.has_run:
                        raise ValueError(_in_use(probe))
                    replaced.append(slot)
            if probes.count(probe) > 1:
                raise ValueError(_in_use(probe))
            model = whole.part(probe.module).model
            tags = probe.claims(model) if probe.enabled and places else set()
            for other, other_tags, other_slot in taken:
                if not (shared := tags & other_tags):
                    continue
                if other_slot is None or not other_slot.has_run:
                    raise ValueError(
                        f"{type(other).__name__} and {type(probe).__name__} would both write "
                        f"{min(shared)!r} to the same sink. Give one of them a prefix=."
                    )
                replaced.append(other_slot)
            taken.append((probe, tags, None))
        return replaced

    def _places(self, sinks: Iterable[Sink]) -> set[Hashable]:
        return {*map(destination, sinks), *(destination(outlet.sink) for outlet in self.common)}


def _in_use(probe: Probe) -> str:
    return (
        f"This {type(probe).__name__} is attached already. Make one for each model; for several "
        "loggers, pass them as a list."
    )
