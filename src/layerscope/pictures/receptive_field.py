"""A receptive field as a curve, a heat map or three central slices."""

import math
import textwrap
from itertools import accumulate, chain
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

_PLANES = {2: [(0, 1)], 3: [(1, 2), (0, 2), (0, 1)]}  # the axes that run down and across
_HEIGHTS = {1: 2.4, 2: 3.0, 3: 2.4}  # of a panel, in inches like the next line
_LEFT, _BOTTOM, _LINE, _MARGIN, _BAR_ROOM = 0.75, 0.55, 0.18, 0.2, 1.0
_MOST_DECADES = 6
_SMALLEST_REACH = 16
_MOST_STRETCH = 2  # a map with sides further apart than this gets pixels that are not square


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
    dpi: int,
) -> NDArray[np.uint8]:
    """Draw a field relative to its peak, or the `problem` in its place."""
    check_colormap(colormap)
    if problem or not field.any():
        reason = textwrap.fill(f"Nothing to show, since {problem or 'the map is zero'}.", 34)
        figure, (axes,) = _panels([1.0], _HEIGHTS[2], title, "", _BAR_ROOM)
        axes.set(xticks=[], yticks=[], facecolor="0.95")
        axes.text(0.5, 0.5, reason, ha="center", va="center", fontsize=10)
        figure.set_dpi(dpi)
        return to_pixels(figure)

    names = AXIS_NAMES[-field.ndim :]
    spread = ",  ".join(f"σ{n} = {_short(value)}" for n, value in zip(names, sigma, strict=True))
    shares, offsets = _window(field / field.max())
    floor = _floor(shares) if log_scale else None
    label = f"{quantity}, share of peak"
    if field.ndim == 1:
        figure, (axes,) = _panels([2.2], _HEIGHTS[1], title, spread, _MARGIN)
        _curve(axes, shares, offsets[0], floor, label, colormap)
    else:
        widths = [shares.shape[across] / shares.shape[down] for down, across in _PLANES[field.ndim]]
        widths = [min(max(width, 1 / _MOST_STRETCH), _MOST_STRETCH) for width in widths]
        figure, panels = _panels(widths, _HEIGHTS[field.ndim], title, spread, _BAR_ROOM)
        _heat_maps(figure, panels, shares, offsets, floor, label, colormap)
    figure.set_dpi(dpi)
    return to_pixels(figure)


def _panels(
    widths: list[float], height: float, title: str, subtitle: str, room: float
) -> tuple["Figure", list["Axes"]]:
    """A row of panels, with widths as multiples of `height`, and `room` inches on their right.

    They are placed by hand: Matplotlib's layout engine would double the time for each picture.
    """
    lefts = list(accumulate((_LEFT + width * height for width in widths), initial=_LEFT))
    total = lefts.pop() - _LEFT + room
    wrapped = (textwrap.wrap(line, int(total * 11)) for line in title.splitlines())
    lines = [*chain.from_iterable(wrapped), subtitle]
    tall = _BOTTOM + height + _LINE * (len(lines) + (len(widths) > 1)) + _MARGIN
    figure = new_figure(total, tall)
    figure.set_layout_engine("none")
    heading = "\n".join(lines)
    figure.text(0.5, 1 - 0.1 / tall, heading, ha="center", va="top", size=10, parse_math=False)
    panels = [
        figure.add_axes((left / total, _BOTTOM / tall, width * height / total, height / tall))
        for left, width in zip(lefts, widths, strict=True)
    ]
    for axes in panels:
        axes.tick_params(labelsize=8)
    return figure, panels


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
    """The bottom of a logarithmic scale: a power of ten below all but the faintest values."""
    faint = max(float(np.quantile(shares, 0.01)), 10.0**-_MOST_DECADES)
    return 10.0 ** min(math.floor(math.log10(faint)), -1)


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
    axes.set_ylim(low, 1.05 if floor is None else 1.5)
    axes.set_xlabel("offset from the centre", fontsize=9)
    axes.set_ylabel(label, fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=8, steps=[1, 2, 5, 10], integer=True))
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)


def _heat_maps(
    figure: "Figure",
    panels: list["Axes"],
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
    for axes, (rows, columns) in zip(panels, _PLANES[shares.ndim], strict=True):
        plane = shares
        if shares.ndim == 3:
            across = 3 - rows - columns
            plane = np.moveaxis(shares, across, 0)[offsets[across].index(0)]
            axes.set_title(f"{names[across]} = 0", fontsize=9)
        x, y = offsets[columns], offsets[rows]
        image = axes.imshow(
            np.maximum(plane, floor or 0.0),
            cmap=colormap,
            norm=norm,
            extent=(x[0] - 0.5, x[-1] + 0.5, y[-1] + 0.5, y[0] - 0.5),
            origin="upper",
            aspect="auto",
            interpolation="nearest" if max(plane.shape) <= 300 else "antialiased",
        )
        axes.set_xlabel(f"{names[columns]} offset from the centre", fontsize=9)
        axes.set_ylabel(f"{names[rows]} offset from the centre", fontsize=9)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10], integer=True))
    box, inch = panels[-1].get_position(), 1 / figure.get_figwidth()
    place = figure.add_axes((box.x1 + 0.12 * inch, box.y0, 0.15 * inch, box.height))
    bar = figure.colorbar(image, cax=place, extend="max" if top < 1 else "neither")
    bar.set_label(label, fontsize=9)
    bar.ax.tick_params(labelsize=8)
