"""A point cloud as a still picture."""

import math

import numpy as np
from numpy.typing import NDArray

from layerscope.pictures.canvas import new_figure, to_pixels
from layerscope.records import Points

_MOST_POINTS = 20_000


def draw_points(record: Points) -> NDArray[np.uint8]:
    """RGB pixels of the finite points in perspective, coloured by height if they have no colours.

    A large cloud is thinned evenly.
    """
    shown = np.flatnonzero(np.isfinite(record.positions).all(axis=1))
    shown = shown[:: max(1, math.ceil(len(shown) / _MOST_POINTS))]
    x, y, z = record.positions[shown].astype(np.float64).T
    figure = new_figure(5, 4.5)
    axes = figure.add_subplot(projection="3d", xlabel="x", ylabel="y", zlabel="z")
    colours = z if record.colors is None else record.colors[shown] / 255
    area = min(20.0, max(1.0, 10_000 / max(1, len(shown))))
    axes.scatter(x, y, z, c=colours, s=area, linewidths=0, depthshade=False)
    axes.set_box_aspect((1, 1, 1), zoom=0.88)  # leaves room for the z label
    axes.set_aspect("equal", adjustable="datalim")
    axes.locator_params(nbins=4)
    return to_pixels(figure)
