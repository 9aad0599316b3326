"""A labelled matrix as a heat map."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from layerscope.pictures.canvas import new_figure, to_pixels
from layerscope.records import Matrix
from layerscope.texts import printable

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.image import AxesImage

_MOST_LABELS = 40  # on one axis; also the most cells a side whose values stay legible
_LONGEST_LABEL = 24
_DRAWABLE = 1e300  # matplotlib's colour scale overflows beyond it


def draw_matrix(record: Matrix) -> NDArray[np.uint8]:
    """RGB pixels of the matrix: blue, or blue to red where signs differ; non-finite cells grey."""
    from matplotlib import colormaps

    rows, columns = record.values.shape
    with_values = record.show_values and max(rows, columns) <= _MOST_LABELS
    cell = 0.5 if with_values else 0.22
    figure = new_figure(
        1.4 + _side(columns, cell) + _margin(record.row_labels),
        0.5 + _side(rows, 0.8 * cell) + _margin(record.column_labels),
    )
    axes = figure.add_subplot()

    values = np.ma.masked_array(
        record.values.clip(-_DRAWABLE, _DRAWABLE), ~np.isfinite(record.values)
    )
    low, high = (values.min(), values.max()) if values.count() else (0.0, 1.0)
    colours = "Blues"
    if low < 0 < high:
        colours, high = "RdBu_r", max(high, -low)
        low = -high
    image = axes.imshow(
        values,
        cmap=colormaps[colours].with_extremes(bad="0.6"),
        vmin=low,
        vmax=high,
        aspect="auto",
        interpolation="nearest",
    )
    figure.colorbar(image, ax=axes)
    _label(axes.yaxis, record.row_labels, rotation=0)
    upright = all(len(label) <= 2 for label in record.column_labels)
    _label(axes.xaxis, record.column_labels, rotation=0 if upright else 90)
    if with_values:
        _write_values(image, record.values)
    return to_pixels(figure)


def _side(cells: int, inches_a_cell: float) -> float:
    return max(2.5, min(cells, _MOST_LABELS) * inches_a_cell)


def _margin(labels: Sequence[str]) -> float:
    return 0.09 * min(max(map(len, labels), default=0), _LONGEST_LABEL)


def _label(axis: "Axis", labels: Sequence[str], rotation: int) -> None:
    if not labels:
        return
    places = range(0, len(labels), math.ceil(len(labels) / _MOST_LABELS))
    shown = [printable(" ".join(labels[place].split()), _LONGEST_LABEL) for place in places]
    # A label is the user's text: "$" must not start a formula.
    axis.set_ticks(places, shown, rotation=rotation, parse_math=False, usetex=False)


def _write_values(image: "AxesImage", values: NDArray[np.float64]) -> None:
    cells = np.asarray(image.to_rgba(image.get_array()))  # type: ignore[arg-type]
    dark = cells[..., :3] @ (0.3, 0.59, 0.11) < 0.5
    for (row, column), value in np.ndenumerate(values):
        whole = abs(value) < 1e6 and value == int(value)
        image.axes.text(
            column,
            row,
            f"{value:.0f}" if whole else f"{value:.3g}",
            color="white" if dark[row, column] else "black",
            fontsize=8,
            ha="center",
            va="center",
            in_layout=False,
        )
