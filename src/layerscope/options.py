"""Checks for options. Each returns a plain Python value, or raises an error naming the option.

Plain values matter because Hydra hands over `ListConfig` and `DictConfig` objects.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

MAX_BINS = 512  # the most that W&B accepts


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    return value


def integer(name: str, value: object, low: int = 1, high: int | None = None) -> int:
    allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
    message = f"{name} must be an integer {allowed}, got {value!r}"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(message)
    if int(value) < low or (high is not None and int(value) > high):
        raise ValueError(message)
    return int(value)


def optional_integer(name: str, value: object, low: int = 1) -> int | None:
    return None if value is None else integer(name, value, low)


def number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    allowed = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    message = f"{name} must be a number {allowed}, got {value!r}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(message)
    if not low <= float(value) <= high:
        raise ValueError(message)
    return float(value)


def choice(name: str, value: Any, allowed: Collection[str]) -> Any:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}; got {value!r}")
    return value


def strings(name: str, value: object, allowed: Collection[str] | None = None) -> tuple[str, ...]:
    """A string, a list of strings or None, as a tuple without repeats."""
    if value is None:
        return ()
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, Iterable) or isinstance(items, Mapping):
        raise TypeError(f"{name} must be a string or a list of strings, got {value!r}")
    found = [text(f"each entry of {name}", item) for item in items]
    if allowed is not None:
        for item in found:
            choice(f"each entry of {name}", item, allowed)
    return tuple(dict.fromkeys(found))
