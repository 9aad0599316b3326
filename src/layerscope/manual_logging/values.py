"""Checking what a user logs, and copying it into records."""

from collections.abc import Iterable
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope import options
from layerscope.pictures.images import LAYOUTS, to_image
from layerscope.records import Audio, Image, Matrix, Points

_NUMBERS = "a tensor, an array or nested lists of real numbers"


def scalar(name: str, value: Any) -> float | Tensor:
    """A float; or, where reading would wait for a device, a copy that stays there."""
    accepted = "a real number, or a tensor or array with one element"
    if isinstance(value, Tensor | np.ndarray):
        if any(size != 1 for size in value.shape):
            raise ValueError(
                f"{name!r} must be {accepted}; got shape {tuple(value.shape)}. Take its mean, or "
                "use log_histogram."
            )
        if isinstance(value, Tensor) and not (value.is_cpu or value.is_complex()):
            return value.detach().reshape(()).clone()  # the user may go on adding to it in place
        value = value.item()
    if isinstance(value, complex | np.complexfloating) or not isinstance(value, Number | np.bool_):
        raise TypeError(f"{name!r} must be {accepted}; got {_kind(value)}")
    return float(value)  # type: ignore[arg-type]


def array(name: str, value: Any) -> NDArray[Any]:
    if isinstance(value, Tensor):
        value = value.detach().to_dense()
        is_narrow = value.is_floating_point() and value.element_size() < 4  # NumPy lacks bfloat16
        value = (value.float() if is_narrow else value).numpy(force=True)
    elif isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        value = [array(name, item) for item in value]
    try:
        found = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name!r} must be {_NUMBERS}, but its rows differ in shape") from None
    if found.dtype.kind not in "biuf":
        raise TypeError(f"{name!r} must be {_NUMBERS}; got {_kind(value)}")
    return found


def distribution(name: str, value: Any) -> Tensor:
    """A tensor is left on its device, to be reduced there."""
    values = value if isinstance(value, Tensor) else torch.tensor(array(name, value).astype(float))
    if not values.numel():
        raise ValueError(
            f"{name!r} must have any shape with at least one value; got {tuple(values.shape)}"
        )
    return values


def image(name: str, value: Any, layout: str | None, value_range: Any, caption: str) -> Image:
    if hasattr(value, "getbands"):  # a Pillow image, perhaps with a palette
        value = value if value.mode in ("L", "RGB", "RGBA") else value.convert("RGBA")
        layout = "HW" if value.mode == "L" else "HWC"
    values = array(name, value)
    if layout is not None:
        options.choice("layout", layout, LAYOUTS)
    if value_range is not None:
        bounds = array("value_range", value_range)
        if bounds.shape != (2,) or not np.isfinite(bounds).all() or bounds[0] >= bounds[1]:
            raise ValueError(f"value_range must be (black, white), rising; got {value_range!r}")
        value_range = float(bounds[0]), float(bounds[1])
    if not values.size or values.ndim not in ((2, 3, 4) if layout is None else (len(layout),)):
        raise ValueError(
            f"{name!r} must be an image of 2 to 4 axes, none empty, shaped as "
            f"{layout or ', '.join(LAYOUTS)}; its shape {values.shape} does not fit"
        )
    return Image(name, to_image(values, layout, value_range), options.text("caption", caption))


def matrix(name: str, value: Any, rows: Any, columns: Any, show_values: bool) -> Matrix:
    values = array(name, value)
    if values.ndim != 2 or not values.size:
        raise ValueError(f"{name!r} must have shape (rows, columns); got shape {values.shape}")
    height, width = values.shape
    row_labels = _labels("labels", rows, height, "row")
    if columns is None and height == width:
        columns = row_labels
    return Matrix(
        name,
        values.astype(np.float64),
        row_labels,
        _labels("column_labels", columns, width, "column"),
        options.flag("show_values", show_values),
    )


def points(name: str, value: Any, colors: Any) -> Points:
    values = array(name, value)
    if values.ndim == 3 and len(values) == 1:
        values = values[0]
    if values.ndim != 2 or values.shape[1] not in (3, 6) or not values.size:
        raise ValueError(
            f"{name!r} must have shape (n, 3), or (n, 6) with RGB colours; got shape {values.shape}"
        )
    if colors is None and values.shape[1] == 6:
        colors = values[:, 3:]
    return Points(
        name,
        values[:, :3].astype(np.float32),
        None if colors is None else _colors(colors, len(values)),
    )


def audio(name: str, value: Any, sample_rate: int) -> Audio:
    given = array(name, value)
    values = given[0] if given.ndim == 3 and len(given) == 1 else given
    if values.ndim == 1:
        values = values[:, None]
    if values.ndim != 2 or min(values.shape) not in (1, 2):
        raise ValueError(
            f"{name!r} must have shape (frames,), (channels, frames) or (frames, channels), with "
            f"1 or 2 channels; got shape {given.shape}"
        )
    samples = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    if values.dtype == np.uint8:
        samples = (samples - 128) / 128
    elif values.dtype.kind == "i" and values.dtype.itemsize <= 4:
        samples /= -np.iinfo(values.dtype).min
    samples /= max(np.abs(samples).max(), 1)
    samples = samples.T if samples.shape[1] > samples.shape[0] else samples
    return Audio(name, np.ascontiguousarray(samples), options.integer("sample_rate", sample_rate))


def _labels(option: str, labels: Any, count: int, what: str) -> tuple[str, ...]:
    if labels is None:
        labels = range(count)
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise TypeError(f"{option} must be a list with a label for each {what}, got {labels!r}")
    found = tuple(map(str, labels.tolist() if isinstance(labels, Tensor) else labels))
    if len(found) != count:
        raise ValueError(f"{option} must have {count} entries, one a {what}; got {len(found)}")
    return found


def _colors(value: Any, count: int) -> NDArray[np.uint8]:
    colors = array("colors", value)
    if colors.ndim == 3 and len(colors) == 1:
        colors = colors[0]
    if colors.shape not in ((3,), (count, 3)):
        raise ValueError(f"colors must have shape ({count}, 3) or (3,); got shape {colors.shape}")
    if not ((colors >= 0) & (colors <= 255)).all():
        raise ValueError("colors must lie from 0 to 1, or from 0 to 255")
    is_share = colors.dtype.kind in "fb" and colors.max() <= 1
    levels = np.rint(colors.astype(np.float64) * (255 if is_share else 1))
    return np.broadcast_to(levels, (count, 3)).astype(np.uint8)


def _kind(value: Any) -> str:
    dtype = getattr(value, "dtype", None)
    return type(value).__name__ + ("" if dtype is None else f" of {dtype}")
