"""Pixels and samples as the bytes of ordinary files."""

import io
import wave

import numpy as np
from numpy.typing import NDArray


def png_bytes(pixels: NDArray[np.uint8]) -> bytes:
    """A PNG file of pixels with shape (height, width, channels) and 1, 3 or 4 channels."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return file.getvalue()


def wav_bytes(samples: NDArray[np.float32], rate: int) -> bytes:
    """A 16-bit WAV file of samples with shape (frames, channels), clipped to -1..1."""
    levels = np.rint(np.clip(np.nan_to_num(samples), -1.0, 1.0) * 32767).astype(np.int16)
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setnchannels(samples.shape[1])
        sound.setsampwidth(2)
        sound.setframerate(rate)
        sound.writeframes(levels.tobytes())
    return file.getvalue()
