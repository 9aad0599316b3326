"""The options of a receptive field, checked once for the function and the probe."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from layerscope import options
from layerscope.receptive_fields.layouts import check_letters

VARIANTS = ("absolute", "replknet")


class FieldSettings:
    """See `effective_receptive_field`. No `layers` stands for the last feature map."""

    def __init__(
        self,
        *,
        layer: object,
        wrt: object,
        position: object,
        variant: object,
        input_layout: object,
        layer_layout: object,
        token_grid: object,
    ) -> None:
        self.layers = options.strings("layer", layer)
        self.wrt = None if wrt is None else options.text("wrt", wrt)
        self.position = _integers("position", position, low=-(2**31))
        self.variant = options.choice("variant", variant, VARIANTS)
        self.input_layout = check_letters("input_layout", input_layout)
        self.layer_layout = check_letters("layer_layout", layer_layout)
        self.token_grid = _integers("token_grid", token_grid, low=1)


def _integers(name: str, value: Any, low: int) -> tuple[int, ...] | None:
    if value is None:
        return None
    items = list(value) if isinstance(value, Iterable) else [value]
    if not 1 <= len(items) <= 3 or not all(isinstance(item, Integral) for item in items):
        raise TypeError(f"{name} must be an integer or a list of one to three, got {value!r}")
    return tuple(options.integer(name, item, low) for item in items)
