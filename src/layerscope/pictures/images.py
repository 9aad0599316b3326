"""Arrays of any common layout and range as pixels."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

LAYOUTS = ("HW", "HWC", "CHW", "NHW", "NCHW", "NHWC")

_COLOUR_COUNTS = (1, 3, 4)
_GAP = 2


def to_image(
    array: ArrayLike, layout: str | None = None, value_range: tuple[float, float] | None = None
) -> NDArray[np.uint8]:
    """Pixels of shape (height, width, 1, 3 or 4). Several images or channels make a grid.

    >>> to_image(np.zeros((3, 8, 6))).shape
    (8, 6, 3)

    Args:
        array: Numbers or booleans, with 2 to 4 axes and none empty. NaN is black.
        layout: One of `LAYOUTS`. By default the channels come first, unless only the last axis
            has 1, 3 or 4 entries. Any other number of channels is drawn as one grey tile each.
        value_range: The values for black and white; by default as `natural_range` says.
    """
    values = np.asarray(array)
    layout = layout or layout_of(values.shape)
    letters = "".join(letter for letter in "NC" if letter not in layout) + layout
    images = values.reshape((1,) * (4 - values.ndim) + values.shape)
    images = images.transpose([letters.index(letter) for letter in "NHWC"])
    if images.shape[3] not in _COLOUR_COUNTS:
        images = images.transpose(0, 3, 1, 2).reshape(-1, *images.shape[1:3], 1)
    return tile(to_levels(images, value_range or natural_range(values)))


def layout_of(shape: tuple[int, ...]) -> str:
    """The likeliest layout of an image, or a batch of images, with 2 to 4 axes."""
    if len(shape) == 2:
        return "HW"
    first, last = shape[-3], shape[-1]
    only_last_fits = last in _COLOUR_COUNTS and first not in _COLOUR_COUNTS
    channels_last = only_last_fits or (first, last) == (4, 3)
    return ("N" if len(shape) == 4 else "") + ("HWC" if channels_last else "CHW")


def natural_range(values: NDArray[np.generic]) -> tuple[float, float]:
    """0 to 255 for uint8, 0 to 1 for values that lie there, else the finite values' own range."""
    if values.dtype == np.uint8:
        return 0.0, 255.0
    low, high = finite_range(values)
    return (0.0, 1.0) if low >= 0 and high <= 1 else (low, high)


def finite_range(values: NDArray[np.generic]) -> tuple[float, float]:
    """0 to 1 if no value is finite."""
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)


def to_levels(values: NDArray[np.generic], value_range: tuple[float, float]) -> NDArray[np.uint8]:
    """Values as levels from 0 to 255. A range of no width gives mid-grey."""
    low, high = value_range
    # Halves keep a range as wide as float64's from overflowing.
    offsets = np.clip(values.astype(np.float64), low, high) / 2 - low / 2
    shares = offsets / (high / 2 - low / 2) if high / 2 > low / 2 else offsets + 0.5
    return np.rint(np.nan_to_num(shares) * 255).astype(np.uint8)


def tile(images: NDArray[np.uint8], columns: int | None = None) -> NDArray[np.uint8]:
    """Images of shape (n, height, width, channels) in rows, with white gaps between them."""
    count, height, width, channels = images.shape
    columns = min(count, columns or math.ceil(math.sqrt(count)))
    rows = math.ceil(count / columns)
    cells = np.full((rows * columns, height + _GAP, width + _GAP, channels), 255, np.uint8)
    cells[:count, :height, :width] = images
    sheet = cells.reshape(rows, columns, *cells.shape[1:]).swapaxes(1, 2)
    return sheet.reshape(rows * (height + _GAP), -1, channels)[:-_GAP, :-_GAP].copy()
