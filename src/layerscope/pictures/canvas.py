"""Matplotlib figures that touch neither pyplot nor the user's backend."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DOTS_PER_INCH = 100


def new_figure(width_inches: float, height_inches: float) -> "Figure":
    """A white figure with constrained layout, at 100 pixels an inch."""
    # Importing matplotlib takes a third of a second, which a run without pictures need not pay.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(
        (width_inches, height_inches), dpi=_DOTS_PER_INCH, facecolor="white", layout="constrained"
    )
    FigureCanvasAgg(figure)
    return figure


def to_pixels(figure: "Figure") -> NDArray[np.uint8]:
    """Draw a figure from `new_figure` into an array of shape (height, width, 3)."""
    figure.canvas.draw()
    rgba = figure.canvas.buffer_rgba()  # type: ignore[attr-defined]
    return np.asarray(rgba)[..., :3].copy()
