"""`Samples`: what goes into a model and what comes out, as pictures and sounds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from layerscope import options
from layerscope.errors import DoesNotFit
from layerscope.hooks.handles import Hooks
from layerscope.hooks.names import join
from layerscope.hooks.selection import some_names
from layerscope.hooks.structure import dotted, tensors_in
from layerscope.pictures import samples as drawing
from layerscope.probes import sample_kinds
from layerscope.probes.base import opaque
from layerscope.probes.fixed_examples import FixedExamplesProbe
from layerscope.probes.sample_kinds import Seen
from layerscope.readings.target import Target
from layerscope.receptive_fields.feature_maps import layers_named
from layerscope.records import Audio, Image, Record
from layerscope.twin.calls import Call, first_that_runs
from layerscope.twin.example import Example

_CAPTIONS = {
    "image": "black at {:.3g}, white at {:.3g}",
    "sigmoid": "logits through a sigmoid",
    "classes": "a colour for each class",
    "channels": "the first example's first channels, each over its own range",
    "spectrogram": "the last axis runs across",
}


@opaque
@dataclass(kw_only=True, eq=False)
class Samples(FixedExamplesProbe):
    """One fixed batch as `input/<key>`, and the model's outputs for it as `output/<key>`.

    Images, class maps, spectrograms and waveforms are recognized, and other entries are skipped.
    NaN and infinity are drawn as red and yellow stripes, or played as a beep, with one warning.

    >>> probe = Samples(layer="encoder.conv1", kinds={"depth": "image"})

    Args:
        layer: One or more modules whose outputs are shown too, as `output/<layer>`.
        kinds: Overrides the guess for the keys or tags that match a glob, with "image", "sigmoid",
            "classes", "channels", "spectrogram", "audio" or "skip".
        sample_rate: Frames a second. Without it, no entry is taken for a waveform.
        ignore_index: The class that is drawn in black.
        max_size: The longest side of one example's picture; twice this for a spectrogram's time.
        max_seconds: The most that is kept of each waveform.
    """

    max_examples: int = 8
    layer: str | Sequence[str] | None = None
    kinds: Mapping[str, str] | None = None
    sample_rate: int | None = None
    ignore_index: int = 255
    max_size: int = 256
    max_seconds: float = 5.0

    kind: ClassVar[str] = "samples"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.layer = self._layers = options.strings("layer", self.layer)
        self.sample_rate = options.optional_integer("sample_rate", self.sample_rate)
        self.ignore_index = options.integer("ignore_index", self.ignore_index, low=-(2**63))
        self.max_size = options.integer("max_size", self.max_size, low=8)
        self.max_seconds = options.number("max_seconds", self.max_seconds, 0.01, 3600)
        if not isinstance(self.kinds, Mapping | None):
            raise TypeError(f"kinds must map keys to kinds, got {self.kinds!r}")
        self.kinds = self._overrides = {
            str(key): options.choice(f"kinds[{key!r}]", kind, sample_kinds.KINDS)
            for key, kind in (self.kinds or {}).items()
        }
        if "audio" in self._overrides.values() and self.sample_rate is None:
            raise ValueError("kinds asks for audio, which needs sample_rate")

    def release(self) -> None:
        super().release()
        self._call: Call | None = None
        self._unwritten: list[Record] = []
        self._seen: list[Seen] = []
        self._guesses: dict[str, str] = {}
        self._broken: set[str] = set()

    def _keep(self, target: Target, example: Example) -> None:
        batch, calls = next(self._batches(target, example), (None, []))
        if not calls:
            raise DoesNotFit("the data holds no batch.")
        layers_named(target.model, "layer", self._layers)
        batch = calls[0].named_inputs() if batch is None else batch
        inputs = self._inputs(target, batch, calls[0].count)

        def attempt(call: Call) -> list[Record]:
            self._call = call.kept(self.max_examples)
            return self._outputs(target)

        # A replay with gaps feeds later layers with old values, so its outputs would be stale.
        outputs = [] if example.has_gaps else first_that_runs(calls, attempt)
        keys = some_names([*self._guesses])
        if not inputs and not outputs:
            raise DoesNotFit(
                "no input or output looks like an image or a spectrogram. Pass sample_rate= for "
                f"waveforms, or kinds= to say what an entry is. {keys}"
            )
        for glob in self._overrides:
            if not any(_matches(name, glob) for name in self._guesses):
                self.tell(target, f"kinds has the key {glob!r}, which matches nothing. {keys}")
        if not outputs:  # a classifier need not run again
            self._call = None
        if target.steps_done == 0:
            self._unwritten = inputs + outputs
        elif self.data is None:  # a resumed run starts from another batch
            self._unwritten = inputs

    def _observe(self, target: Target, updates: int) -> Iterable[Record]:
        records, self._unwritten = self._unwritten, []
        return records + self._outputs(target) if updates else records

    def _inputs(self, target: Target, batch: Any, count: int) -> list[Record]:
        records = []
        for key, tensor in self._entries(batch, count):
            name = f"input/{key or 0}"
            self._guesses[name] = sample_kinds.guess_input(key, tensor, self.sample_rate)
            records += self._show(target, name, tensor)
        return records

    def _outputs(self, target: Target) -> list[Record]:
        if self._call is None:
            return []
        count = self._call.count
        shown: dict[str, list[Record]] = {}
        ran: set[str] = set()

        def show(layer: str, _module: nn.Module | None, _args: Any, output: Any) -> None:
            for key, tensor in self._entries(output, count):
                name = f"output/{join(layer, key) or 0}"
                if not layer and name in shown:  # as with a layer "0" and a bare output
                    name = f"output/model.{key or 0}"
                if name not in self._guesses:  # so that a picture keeps its meaning over the run
                    self._guesses[name] = (
                        sample_kinds.guess_layer(tensor)
                        if layer
                        else sample_kinds.guess_output(key, tensor, self.sample_rate, self._seen)
                    )
                shown[name] = self._show(target, name, tensor)
                if layer and shown[name]:
                    ran.add(layer)

        with self._twins.make() as twin, Hooks() as hooks:
            for layer, module in layers_named(twin.model, "layer", self._layers).items():
                hooks.after(module, partial(show, layer))
            show("", None, None, twin.copy(self._call).moved_to(twin.model).run())
        for layer in self._layers:
            if layer and layer not in ran:
                self.tell(target, f"layer={layer!r} did not run, or returned nothing to draw.")
        return [record for records in shown.values() for record in records]

    def _show(self, target: Target, name: str, tensor: Tensor) -> list[Record]:
        chosen = (kind for glob, kind in self._overrides.items() if _matches(name, glob))
        kind = next(chosen, self._guesses[name])
        if kind == "skip":
            return []
        side, _, key = name.partition("/")
        try:
            record = self._record(self.tag(side, key), kind, tensor, is_input=side == "input")
        except ValueError as error:
            self.tell(target, f"{name} cannot be shown as {kind}: {error}.")
            return []
        if count := sample_kinds.count_non_finite(kind, tensor):
            share = f"{count:,} of {tensor.numel():,} values are NaN or infinite"
            mark = "played as a beep" if kind == "audio" else "drawn as red and yellow stripes"
            if name not in self._broken:
                self._broken.add(name)
                self.tell(target, f"in {name} at step {target.step}, {share}. They are {mark}.")
            if isinstance(record, Image):
                record = replace(record, caption=f"{record.caption}; {share} (striped)")
        return [record]

    def _record(self, tag: str, kind: str, tensor: Tensor, is_input: bool) -> Record:
        if kind == "audio":
            assert self.sample_rate is not None
            waves = sample_kinds.reduced_sounds(
                tensor, int(self.max_seconds * self.sample_rate) or 1
            )
            return Audio(tag, drawing.join_sounds(waves, self.sample_rate), self.sample_rate)
        values = sample_kinds.reduced_maps(kind, tensor, self.max_size)
        shape = tuple(sample_kinds.as_maps(tensor).shape[1:])
        span = (0.0, 1.0)
        if kind == "image":
            # An output is drawn on its target's scale, so that a wrong brightness shows.
            spans = [seen.value_range for seen in self._seen if seen.shape == shape]
            span = (spans[-1] if spans and not is_input else None) or drawing.image_range(values)
        if is_input:
            usable = span if kind == "image" and tensor.dtype != torch.uint8 else None
            self._seen.append(Seen(kind, shape, sample_kinds.is_binary(tensor), usable))
        if kind == "classes":
            pixels = drawing.draw_classes(values, self.ignore_index, self.max_size)
        elif kind == "channels":
            pixels = drawing.draw_channels(values, self.max_size)
        elif kind == "spectrogram":
            pixels = drawing.draw_spectrograms(values, self.max_size)
        else:
            pixels = drawing.draw_images(values, span, self.max_size)
        return Image(tag, pixels, f"{tuple(tensor.shape[1:])}: {_CAPTIONS[kind].format(*span)}")

    def _entries(self, value: Any, count: int) -> Iterator[tuple[str, Tensor]]:
        """The first examples of each dense tensor that holds `count`, under its dotted key."""
        for path, tensor in tensors_in(value):
            dense = tensor.layout == torch.strided and not tensor.is_nested
            if dense and tensor.numel() and tensor.shape[:1] == (count,):
                yield dotted(path), tensor[: self.max_examples].detach()


def _matches(name: str, glob: str) -> bool:
    return fnmatchcase(name, glob) or fnmatchcase(name.partition("/")[2], glob)
