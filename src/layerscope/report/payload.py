"""The page's data as JSON that is safe inside a script element. `page/data.js` reads it."""

import base64
import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def to_json(value: object) -> str:
    """With every `<` escaped, no text of the user's can end the element or open a comment."""
    return json.dumps(_plain(value), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, np.ndarray):
        narrow = _narrow(value)
        return f"{narrow.dtype.str[1:]}:{base64.b64encode(narrow.tobytes()).decode()}"
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return value


def _narrow(array: NDArray[Any]) -> NDArray[Any]:
    """The smallest type that JavaScript has which keeps whole numbers, or seven digits."""
    if array.dtype.kind in "iu":
        fits = array.min(initial=0) >= 0 and array.max(initial=0) < 2**32
        width = np.min_scalar_type(int(array.max(initial=0))).itemsize
        return array.astype(f"<u{width}" if fits else "<f8")
    sizes = np.abs(array[np.isfinite(array) & (array != 0)])
    single = np.finfo(np.float32)
    fits = sizes.min(initial=1) >= single.tiny and sizes.max(initial=1) <= single.max
    return array.astype("<f4" if fits else "<f8")
