"""`effective_receptive_field`: how much each input position matters to one unit of a layer."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, overload

import numpy as np
from numpy.typing import NDArray
from torch import nn

from layerscope import errors, options
from layerscope.pictures.receptive_field import AXIS_NAMES, draw_field
from layerscope.receptive_fields import measures
from layerscope.receptive_fields.feature_maps import Plan, plan_for
from layerscope.receptive_fields.input_gradients import GradientSums
from layerscope.receptive_fields.settings import FieldSettings
from layerscope.twin.batches import batches_of, check_data
from layerscope.twin.calls import Call, calls_for_batch, check_input_options, first_that_runs
from layerscope.twin.twins import Twins, freeing_memory

if TYPE_CHECKING:
    from typing_extensions import Unpack

PRINT_DPI = 300

_AREA_PERCENTS = (20, 30, 50, 99)
_ALL_ZERO = "the gradient is zero everywhere: the unit is dead, or behind weights that are zero"
_NOT_FINITE = "the gradient holds NaN or infinity"


@dataclass(frozen=True, eq=False)
class ReceptiveField:
    """An effective receptive field and its measures, in positions of the input.

    Attributes:
        map: The mean absolute gradient at each position, with the input's spatial shape.
        layer: The layer whose unit was differentiated; empty for the model's output.
        wrt: The layer whose output stood for the input, if any.
        position: The unit's index, if it is not the central one.
        examples: The number of examples in the mean.
        problem: Why there is no field, if so. The map and every measure are zero then.
    """

    map: NDArray[np.float64]
    layer: str = ""
    wrt: str | None = None
    position: tuple[int, ...] | None = None
    examples: int = 0
    variant: str = "absolute"
    problem: str | None = None

    @property
    def sigma(self) -> tuple[float, ...]:
        """The standard deviation of the map's mass along each axis."""
        return measures.sigma(self.map)

    @property
    def support(self) -> tuple[int, ...]:
        """The extent of the map's non-zero part along each axis."""
        return measures.support(self.map)

    def area_ratio(self, t: float) -> float:
        """The smallest centred square that holds a share `t` of the mass, over the whole area."""
        return measures.area_ratio(self.map, options.number("t", t, 0.0, 1.0))

    def measures(self) -> dict[str, float]:
        """`sigma_<axis>`, `support_<axis>` and `area_<percent>`; none if there is a `problem`."""
        if self.problem:
            return {}
        values = {f"area_{percent}": self.area_ratio(percent / 100) for percent in _AREA_PERCENTS}
        axes = AXIS_NAMES[-self.map.ndim :]
        for axis, sigma, support in zip(axes, self.sigma, self.support, strict=True):
            values |= {f"sigma_{axis}": sigma, f"support_{axis}": float(support)}
        return values

    @property
    def title(self) -> str:
        """What was differentiated, by what."""
        unit = "" if self.position is None else f" at {list(self.position)}"
        source = "" if self.wrt is None else f" with respect to {self.wrt}"
        layer = f"layer {self.layer}" if self.layer[:1].isdigit() else self.layer
        return f"Receptive field of {layer or 'the output'}{unit}{source}"

    def picture(
        self,
        *,
        colormap: str = "inferno",
        log_scale: bool = False,
        title: str | None = None,
        dpi: int = 100,
    ) -> NDArray[np.uint8]:
        """RGB pixels: a curve for one axis, a heat map for two, and central slices for three."""
        return draw_field(
            self.map,
            title=self.title if title is None else title,
            sigma=self.sigma,
            quantity="log10(1 + gradient)" if self.variant == "replknet" else "mean |gradient|",
            problem=self.problem,
            colormap=colormap,
            log_scale=log_scale,
            dpi=options.integer("dpi", dpi, 20, 1200),
        )

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        colormap: str = "inferno",
        log_scale: bool = False,
        title: str | None = None,
        dpi: int = PRINT_DPI,
    ) -> Path:
        """Write the picture to a `.png` file, or the map to a `.npy` file."""
        from layerscope.pictures.encoding import png_bytes

        file = Path(path)
        suffix = options.choice("the file's suffix", file.suffix.lower(), (".png", ".npy"))
        file.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".png":
            pixels = self.picture(colormap=colormap, log_scale=log_scale, title=title, dpi=dpi)
            file.write_bytes(png_bytes(pixels))
        else:
            with file.open("wb") as stream:
                np.save(stream, self.map)
        return file


class _Options(TypedDict, total=False):
    """The keywords of `effective_receptive_field`, so that editors see them in its overloads."""

    wrt: str | None
    position: int | Sequence[int] | None
    variant: str
    max_examples: int
    input_key: str | int | None
    input_fn: Callable[[Any], Any] | None
    input_layout: str | None
    layer_layout: str | None
    token_grid: Sequence[int] | None


@overload
def effective_receptive_field(
    model: nn.Module, batches: Any, layer: str | None = None, **settings: "Unpack[_Options]"
) -> ReceptiveField: ...
@overload
def effective_receptive_field(
    model: nn.Module, batches: Any, layer: Sequence[str], **settings: "Unpack[_Options]"
) -> dict[str, ReceptiveField]: ...
def effective_receptive_field(
    model: nn.Module,
    batches: Any,
    layer: str | Sequence[str] | None = None,
    *,
    wrt: str | None = None,
    position: int | Sequence[int] | None = None,
    variant: str = "absolute",
    max_examples: int = 64,
    input_key: str | int | None = None,
    input_fn: Callable[[Any], Any] | None = None,
    input_layout: str | None = None,
    layer_layout: str | None = None,
    token_grid: Sequence[int] | None = None,
) -> ReceptiveField | dict[str, ReceptiveField]:
    """The mean absolute input gradient of a feature map's central unit (Luo et al. 2016).

    It runs a copy of the model in eval mode, under the caller's autocast.

    >>> import torch
    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3))
    >>> effective_receptive_field(model, [torch.randn(4, 3, 16, 16)]).support
    (5, 5)

    Args:
        batches: A loader, a dataset, a list of batches, or one batch.
        layer: A module's name; by default the last feature map that has spatial extent. A list of
            names gives a dict of results.
        wrt: A module whose output takes the input's place, such as an embedding.
        position: The unit's index on the layer's grid, in place of the centre. For tokens, 0 is
            the class token and -1 the last.
        variant: "replknet" takes positive gradients of the rectified unit, and log10(1 + x).
        max_examples: The most examples to use, from the first batches.
        input_key: The input's key, index or dotted path in a batch.
        input_fn: Turns a batch into a tensor, a tuple of arguments or a dict of keyword arguments.
        input_layout: The axes of the input (or of `wrt`), such as "NHWC", where they are misread.
        layer_layout: The same for the layer.
        token_grid: The grid of patches that a layer's last tokens stand for, where it is misread.

    Raises:
        ValueError: The model has no receptive field; the message says which option may help.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_data("batches", batches)
    key = check_input_options(input_key, input_fn)
    limit = options.integer("max_examples", max_examples)
    settings = FieldSettings(
        layer=layer,
        wrt=wrt,
        position=position,
        variant=variant,
        input_layout=input_layout,
        layer_layout=layer_layout,
        token_grid=token_grid,
    )
    ways = (calls_for_batch(model, batch, key, input_fn) for batch in batches_of(batches))
    twins = Twins(model)
    fields = measure_fields(twins, make_plans(twins, ways, settings, limit), settings)
    for field in fields:
        if field.problem:
            errors.warn(f"{field.title}: not measured, since {field.problem}.")
    if layer is None or isinstance(layer, str):
        return fields[0]
    return {field.layer: field for field in fields}


def make_plans(
    twins: Twins, ways: Iterable[list[Call]], settings: FieldSettings, limit: int
) -> list[Plan]:
    """Plans for the first `limit` examples, given the ways to call the model on each batch."""
    plans: list[Plan] = []
    left = limit
    for calls in ways:
        plans.append(first_that_runs(calls, partial(plan_for, twins, settings, left)))
        left -= plans[-1].call.count
        if left <= 0:
            break
    if not plans:
        raise errors.DoesNotFit("the data holds no batch.")
    return plans


def measure_fields(
    twins: Twins, plans: Sequence[Plan], settings: FieldSettings
) -> list[ReceptiveField]:
    """The field of each planned layer under the model's present weights."""
    sums = GradientSums(twins, settings)
    with freeing_memory():
        by_plan = [sums.of(plan) for plan in plans]
    examples = sum(plan.call.count for plan in plans)
    fields = []
    for site, parts in zip(plans[0].maps, zip(*by_plan, strict=True), strict=True):
        mean = reduce(measures.add_centred, parts) / examples
        problem = None if mean.any() else _ALL_ZERO
        if not np.isfinite(mean).all():
            mean, problem = np.zeros_like(mean), _NOT_FINITE
        if settings.variant == "replknet":
            mean = np.log1p(mean) / np.log(10)
        fields.append(
            ReceptiveField(
                mean,
                site.name,
                settings.wrt,
                settings.position,
                examples,
                settings.variant,
                problem,
            )
        )
    return fields
