"""Scalars as a matplotlib figure that touches neither pyplot nor the user's backend."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from layerscope import options
from layerscope.runs.selection import scalar_columns
from layerscope.runs.snapshot import Snapshot
from layerscope.texts import printable

_DISTINCT_COLOURS = 10
_MOST_LABELS, _LONGEST_LABEL = 16, 48
_FEW_POINTS = 30
_WIDE_RANGE = 100  # the largest value over the smallest, from which the scale is logarithmic
DRAWABLE = 1e100  # matplotlib's scales overflow well before the largest float
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


class NotebookFigure(Figure):
    """A notebook shows a plain `Figure` only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def draw(snapshot: Snapshot, tags: str | Sequence[str], axis: str, log: bool | None) -> Figure:
    columns = scalar_columns(snapshot, tags, axis)
    if not columns:
        raise ValueError(f"The run {snapshot.folder} has no scalars to plot")
    figure = NotebookFigure((8.5, 4.2), dpi=100, facecolor="white", layout="constrained")
    FigureCanvasAgg(figure)
    axes = figure.add_subplot()
    curves = {column.series.tag: (column.along(axis), column.heads) for column in columns}
    draw_curves(axes, curves, None if log is None else options.flag("log", log))
    title = ", ".join(curves if len(curves) == 1 else options.strings("tags", tags))
    label_axes(axes, title, axis)
    return figure


def label_axes(axes: Axes, title: str, axis: str) -> None:
    axes.set_title(printable(title, 60), loc="left", **_AS_TEXT)
    axes.set_xlabel(printable(axis, 60), **_AS_TEXT)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def draw_curves(
    axes: Axes, curves: Mapping[str, tuple[NDArray[Any], NDArray[Any]]], log: bool | None
) -> None:
    """The x and y of each tag. With `log=None`, their range decides on the scale."""
    colours = colormaps["tab10"](range(len(curves)))
    if len(curves) > _DISTINCT_COLOURS:  # a ramp, in which depth can be read
        colours = colormaps["viridis"](np.linspace(0, 0.92, len(curves)))
    lines, broken = [], []
    for (tag, (x, y)), colour in zip(curves.items(), colours, strict=True):
        finite = np.isfinite(y)
        broken.append(x[~finite])
        y = np.where(finite, y.clip(-DRAWABLE, DRAWABLE), np.nan)
        marker = "." if finite.sum() <= _FEW_POINTS else ""
        lines += axes.plot(x, y, color=colour, marker=marker, lw=1.2, label=tag)
    if _is_wide(lines) if log is None else log:
        axes.set_yscale("log")
    if len(steps := np.unique(np.concatenate(broken))):
        top = axes.get_xaxis_transform()
        axes.plot(steps, np.ones(len(steps)), "rv", transform=top, clip_on=False)
        axes.set_title("red: not finite", loc="right", color="red", fontsize="small")
    axes.grid(alpha=0.25)
    if len(lines) > 1:
        _add_legend(axes, lines, list(curves))


def _is_wide(lines: list[Line2D]) -> bool:
    values = np.concatenate([line.get_ydata() for line in lines])
    values = values[np.isfinite(values)]
    return bool(len(values) and 0 < values.min() < values.max() / _WIDE_RANGE)


def _add_legend(axes: Axes, lines: list[Line2D], tags: list[str]) -> None:
    shown = np.linspace(0, len(lines) - 1, min(len(lines), _MOST_LABELS)).round().astype(int)
    legend = axes.legend(
        [lines[index] for index in shown],
        ["-"] * len(shown),  # set below, since matplotlib drops a label that starts with "_"
        title=f"{len(shown)} of {len(lines)} curves" if len(shown) < len(lines) else None,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        fontsize="small",
        frameon=False,
    )
    labels = _telling_parts(tags)
    for text, index in zip(legend.get_texts(), shown, strict=True):
        text.set(text=printable(labels[index], _LONGEST_LABEL), **_AS_TEXT)


def _telling_parts(tags: list[str]) -> list[str]:
    """Without the family if all share it, and in long names without any part that all have."""
    if len({tag.partition("/")[0] for tag in tags}) == 1:
        tags = [tag.partition("/")[2] or tag for tag in tags]
    if max(map(len, tags)) <= _LONGEST_LABEL:
        return tags
    names = [tag.split(".") for tag in tags]
    dotted = [set(parts) for parts in names if len(parts) > 1]
    shared = set.intersection(*dotted) if dotted else set()
    return [
        ".".join(p for p in parts if p not in shared or p.isdigit()) or parts[-1] for parts in names
    ]
