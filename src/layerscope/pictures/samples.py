"""A few examples as one picture or one sound. NaN and infinity are stripes, or a beep."""

import colorsys
import math

import numpy as np
from numpy.typing import NDArray

from layerscope.pictures.images import finite_range, natural_range, tile, to_levels

_COLUMNS = 4
_SMALLEST_SIDE = 128
_DECIBELS = 80
_PAUSE_SECONDS = 0.25
_GOLDEN = (math.sqrt(5) - 1) / 2
_SHADES = ((0.75, 0.95), (0.45, 1.0), (0.9, 0.65))  # saturation and value
_BACKGROUND = (110, 110, 110)
_STRIPES = np.array([(255, 31, 61), (255, 255, 0)], np.uint8)
_STRIPE_WIDTH = 4
_BEEP_HERTZ, _BEEP_LEVEL = 1000, 0.25


def image_range(images: NDArray[np.float32]) -> tuple[float, float]:
    """The values for black and white: 0 and 1 also where noise has pushed a few outside."""
    finite = images[np.isfinite(images)]
    if finite.size:
        low, high = np.quantile(finite, [0.05, 0.95])
        if low >= -0.25 and high <= 1.25 and (finite < 0).mean() < 0.3:
            return 0.0, 1.0
    return natural_range(images)


def draw_images(
    images: NDArray[np.float32], value_range: tuple[float, float], max_size: int
) -> NDArray[np.uint8]:
    """Images of shape (n, 1 or 3, height, width)."""
    levels = to_levels(images.transpose(0, 2, 3, 1), value_range)
    return _sheet(levels, np.isfinite(images).min(axis=1), max_size)


def draw_classes(
    labels: NDArray[np.float64], ignore_index: int, max_size: int
) -> NDArray[np.uint8]:
    """Maps of shape (n, height, width). A class keeps its colour; ignored and negative is black."""
    classes, places = np.unique(np.nan_to_num(labels).astype(np.int64), return_inverse=True)
    palette = [(0, 0, 0) if c == ignore_index or c < 0 else _colour(c) for c in classes.tolist()]
    pixels = np.array(palette, np.uint8)[places.reshape(labels.shape)]
    return _sheet(pixels, np.isfinite(labels), max_size)


def draw_channels(maps: NDArray[np.float32], max_size: int) -> NDArray[np.uint8]:
    """One example's maps, of shape (channels, height, width), each over its own range."""
    levels = np.stack([to_levels(each, finite_range(each)) for each in maps])
    columns = math.ceil(math.sqrt(len(maps)))
    return _sheet(_coloured(levels, "viridis"), np.isfinite(maps), max_size, columns)


def draw_spectrograms(spectra: NDArray[np.float32], max_size: int) -> NDArray[np.uint8]:
    """Spectra of shape (n, frequency, time), low frequencies at the bottom.

    Magnitudes and powers, which are never negative and mostly far below their peak, are drawn on
    a logarithmic scale.
    """
    finite = np.isfinite(spectra)
    low, high = finite_range(spectra)
    if low >= 0 and high > 0 and (spectra[finite] < high / 20).mean() > 0.5:
        spectra = np.log10(np.maximum(spectra / high, 10 ** (-_DECIBELS / 20)))
    levels = to_levels(spectra[:, ::-1], finite_range(spectra))
    wide = spectra.shape[2] > 2 * spectra.shape[1]
    return _sheet(_coloured(levels, "magma"), finite[:, ::-1], max_size, 2 if wide else _COLUMNS)


def join_sounds(waves: NDArray[np.float32], sample_rate: int) -> NDArray[np.float32]:
    """Waveforms of shape (n, channels, frames) one after another, scaled down if they clip."""
    finite = np.isfinite(waves)
    peak = float(np.abs(waves[finite]).max(initial=1.0))
    turns = np.arange(waves.shape[2]) * min(_BEEP_HERTZ / sample_rate, 0.25)
    heard = np.where(finite, waves / peak, _BEEP_LEVEL * np.sin(2 * np.pi * turns))
    pause = round(_PAUSE_SECONDS * sample_rate)
    spaced = np.pad(heard, ((0, 0), (0, 0), (pause, 0)))
    return spaced.transpose(0, 2, 1).reshape(-1, waves.shape[1])[pause:].astype(np.float32)


def _colour(index: int) -> tuple[int, ...]:
    """Steps of the golden ratio round the hue circle keep any few classes far apart."""
    if index == 0:
        return _BACKGROUND
    shade = _SHADES[(index - 1) // 5 % len(_SHADES)]
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * _GOLDEN % 1, *shade))


def _coloured(levels: NDArray[np.uint8], colormap: str) -> NDArray[np.uint8]:
    from matplotlib import colormaps

    return np.asarray(colormaps[colormap](levels, bytes=True))[..., :3]


def _sheet(
    images: NDArray[np.uint8], finite: NDArray[np.bool_], max_size: int, columns: int = _COLUMNS
) -> NDArray[np.uint8]:
    """Viewers blur a tiny picture as they enlarge it, so its pixels are repeated here."""
    zoom = max(1, min(_SMALLEST_SIDE, max_size) // max(images.shape[1:3]))
    images = images.repeat(zoom, axis=1).repeat(zoom, axis=2)
    if not finite.all():
        finite = finite.repeat(zoom, axis=1).repeat(zoom, axis=2)
        diagonals = np.indices(finite.shape[1:]).sum(axis=0)
        images = np.where(finite[..., None], images, _STRIPES[diagonals // _STRIPE_WIDTH % 2])
    return tile(images, columns)
