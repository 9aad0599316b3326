"""A receptive field as a curve, a heat map or three central slices."""

import math
import textwrap
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from layerscope import options
from layerscope.pictures.canvas import new_figure, to_pixels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

AXIS_NAMES = ("z", "y", "x")
"""The last of these name the axes of a field with fewer than three."""

_SIZES = {1: (6.0, 3.2), 2: (4.8, 4.2), 3: (10.0, 3.8)}
_MOST_DECADES = 6
_SMALLEST_REACH = 16
_LONGEST_SQUARE_PIXELS = 3  # a map longer than this many times its height is stretched


def check_colormap(name: object) -> None:
    from matplotlib import colormaps

    if options.text("colormap", name) not in colormaps:
        raise ValueError(
            f"colormap must name a Matplotlib colour map, such as inferno or viridis; got {name!r}"
        )


def draw_field(
    field: NDArray[np.float64],
    *,
    title: str,
    sigma: tuple[float, ...],
    quantity: str,
    problem: str | None,
    colormap: str,
    log_scale: bool,
) -> NDArray[np.uint8]:
    """Draw a field relative to its peak, or the `problem` in its place."""
    check_colormap(colormap)
    width, height = _SIZES[field.ndim]
    figure = new_figure(width, height)
    heading = textwrap.fill(title, int(width * 11))
    if problem or not field.any():
        reason = textwrap.fill(f"No receptive field, since {problem or 'the map is zero'}.", 40)
        figure.suptitle(heading, fontsize=10, parse_math=False)
        figure.text(0.5, 0.5, reason, ha="center", va="center", fontsize=11)
        return to_pixels(figure)

    names = AXIS_NAMES[-field.ndim :]
    spread = ",  ".join(f"σ{n} = {_short(value)}" for n, value in zip(names, sigma, strict=True))
    figure.suptitle(f"{heading}\n{spread}", fontsize=10, parse_math=False)
    shares, offsets = _window(field / field.max())
    floor = _floor(shares) if log_scale else None
    label = f"{quantity}, share of peak"
    if field.ndim == 1:
        _curve(figure.subplots(), shares, offsets[0], floor, label, colormap)
    else:
        _heat_maps(figure, shares, offsets, floor, label, colormap)
    return to_pixels(figure)


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _window(field: NDArray[np.float64]) -> tuple[NDArray[np.float64], list[range]]:
    """The middle of a field that is mostly empty, and its offsets from the centre on each axis.

    The reach is a power of two, so that it seldom changes from one epoch to the next.
    """
    centres = [size // 2 for size in field.shape]
    lit = zip(np.nonzero(field), centres, strict=True)
    used = max(int(np.abs(places - centre).max()) for places, centre in lit)
    reach = max(_SMALLEST_REACH, 2 ** math.ceil(math.log2(used + 1)))
    if 4 * reach > max(field.shape):
        reach = max(field.shape)
    cuts = tuple(slice(max(centre - reach, 0), centre + reach + 1) for centre in centres)
    axes = zip(field.shape, centres, cuts, strict=True)
    return field[cuts], [range(-centre, size - centre)[cut] for size, centre, cut in axes]


def _floor(shares: NDArray[np.float64]) -> float:
    decades = math.ceil(-math.log10(np.quantile(shares[shares > 0], 0.01)))
    return 10.0 ** -min(max(decades, 1), _MOST_DECADES)


def _ceiling(shares: NDArray[np.float64]) -> float:
    """The top of a linear colour scale: below the peak if a few spikes would darken the rest."""
    descending = np.sort(shares, axis=None)[::-1]
    spikes = np.count_nonzero(shares) // 500
    holds_little = descending[:spikes].sum() < 0.05 * descending.sum()
    return float(descending[spikes]) if holds_little and descending[spikes] < 0.7 else 1.0


def _curve(
    axes: "Axes",
    shares: NDArray[np.float64],
    offsets: range,
    floor: float | None,
    label: str,
    colormap: str,
) -> None:
    from matplotlib import colormaps
    from matplotlib.ticker import MaxNLocator

    colour, low = colormaps[colormap](0.35), floor or 0.0
    values = np.maximum(shares, low)
    few = len(offsets) <= 80
    axes.plot(offsets, values, color=colour, linewidth=1.0, marker="." if few else "")
    axes.fill_between(offsets, low, values, color=colour, alpha=0.15, linewidth=0)
    axes.set_yscale("linear" if floor is None else "log")
    axes.set(xlabel="offset from the centre", ylim=(low, 1.05 if floor is None else 1.5))
    axes.set_ylabel(label, fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True))
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)


def _heat_maps(
    figure: "Figure",
    shares: NDArray[np.float64],
    offsets: list[range],
    floor: float | None,
    label: str,
    colormap: str,
) -> None:
    from matplotlib.colors import LogNorm, Normalize
    from matplotlib.ticker import MaxNLocator

    names = AXIS_NAMES[-shares.ndim :]
    top = _ceiling(shares) if floor is None else 1.0
    norm = Normalize(0.0, top) if floor is None else LogNorm(floor, top)
    planes = [(0, 1)] if shares.ndim == 2 else [(1, 2), (0, 2), (0, 1)]
    panels = figure.subplots(1, len(planes), squeeze=False)[0]
    for axes, (rows, columns) in zip(panels, planes, strict=True):
        plane = shares
        if shares.ndim == 3:
            across = 3 - rows - columns
            plane = shares.take(offsets[across].index(0), axis=across)
            axes.set_title(f"{names[across]} = 0", fontsize=9)
        x, y = offsets[columns], offsets[rows]
        stretched = max(plane.shape) > _LONGEST_SQUARE_PIXELS * min(plane.shape)
        image = axes.imshow(
            np.maximum(plane, floor or 0.0),
            cmap=colormap,
            norm=norm,
            extent=(x[0] - 0.5, x[-1] + 0.5, y[-1] + 0.5, y[0] - 0.5),
            origin="upper",
            aspect="auto" if stretched else "equal",
            interpolation="nearest" if max(plane.shape) <= 300 else "antialiased",
        )
        axes.set_xlabel(f"{names[columns]} offset from the centre", fontsize=9)
        axes.set_ylabel(f"{names[rows]} offset from the centre", fontsize=9)
        axes.tick_params(labelsize=8)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10], integer=True))
    # Inset axes keep the bar exactly as tall as the map beside it.
    place = panels[-1].inset_axes((1.04, 0.0, 0.05, 1.0))
    bar = figure.colorbar(image, cax=place, extend="max" if top < 1 else "neither")
    bar.set_label(label, fontsize=9)
    bar.ax.tick_params(labelsize=8)
    figure.set_layout_engine("compressed")
