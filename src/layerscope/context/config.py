"""A config of any common kind as flat, plain values, with its secrets masked."""

import dataclasses
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

Value = bool | int | float | str

MASK = "***"
_DEEPEST = 16
_LONGEST_TEXT = 2000
_SHORTEST_SECRET = 6  # a shorter one would also match inside innocent values

_ALWAYS_SECRET = re.compile(
    r"pass(word|wd|phrase)|secret|credential|(api|access|private)_?key|authorization|webhook"
    r"|(^|_)(pwd|pw|auth|cookies?|dsn|bearer)(_|$)|(^|(db|user|smtp|mail|proxy)_)pass$"
)
# In a model's config, these two words are as often about vocabularies and dictionaries.
_MAYBE_SECRET = re.compile(r"(token|(^|_)key)$")
_INNOCENT = re.compile(
    r"(^|_)(pad|bos|eos|unk|sep|cls|class|mask|blank|start|end|stop|special|image|per)_token$"
    r"|(^|_)(input|output|target|label|image|text|mask|metric|loss|monitor|sort|step|data)_key$"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_PAIR = re.compile(
    r"""(?<![\w-])([\w-]+)(['"]?(?:=|:\s))('[^']*'|"[^"]*"|(?:Bearer )?[^\s&;,)]+)"""
)


def flatten(option: str, config: Any) -> dict[str, Value]:
    """Each value under its dotted key. Whatever is no number or flag becomes text.

    >>> flatten("config", {"optimizer": {"lr": 0.1}, "api_key": "abc"})
    {'optimizer.lr': 0.1, 'api_key': '***'}
    """
    if isinstance(config, Sequence) or _fields(config) is None:
        raise TypeError(
            f"{option} must be a mapping, a dataclass, a Namespace or a DictConfig; "
            f"got {type(config).__name__}"
        )
    leaves = list(_leaves(config, ()))
    secrets = {str(value) for path, value in leaves if _is_secret(path, value)}
    found: dict[str, Value] = {}
    for path, value in leaves:
        plain = MASK if _is_secret(path, value) else _plain(value)
        found[".".join(path)] = _scrubbed(plain, secrets) if isinstance(plain, str) else plain
    return found


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    fields = _fields(value) if len(path) < _DEEPEST else None
    if not fields:
        yield from [(path, value)] if path else []
        return
    for key, item in fields.items():
        yield from _leaves(item, (*path, str(key)))


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """A container's entries; None for anything else, and for a list of plain values."""
    if type(value).__name__ in ("DictConfig", "ListConfig"):
        value = _omegaconf_entries(value)
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, list | tuple) and any(_is_container(item) for item in value):
        return dict(enumerate(value))
    return None


def _is_container(value: Any) -> bool:
    return not isinstance(value, list | tuple) and _fields(value) is not None


def _omegaconf_entries(config: Any) -> Any:
    """Interpolations are resolved, except for those that read the environment or a secret."""
    from omegaconf import OmegaConf

    entries: Any = OmegaConf.to_container(config, resolve=False)
    for key in list(entries) if isinstance(entries, dict) else range(len(entries)):
        raw = entries[key]
        names = re.findall(r"\$\{([^}]*)", raw) if isinstance(raw, str) else []
        if not any("env:" in name or _is_secret(tuple(name.split(".")), raw) for name in names):
            with suppress(Exception):  # a missing value or a broken reference is shown as written
                entries[key] = config[key]
    return entries


def _is_secret(path: tuple[str, ...], value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return False
    keys = [re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", key).lower().strip("_") for key in path]
    if any(_ALWAYS_SECRET.search(key) for key in keys):
        return True
    is_suspect = _MAYBE_SECRET.search(keys[-1]) and not _INNOCENT.search(keys[-1])
    return bool(is_suspect) and not isinstance(value, int | float)


def _plain(value: Any) -> Value:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic | np.ndarray | Tensor):
        value = value.tolist() if np.prod(value.shape) <= 64 else f"array{tuple(value.shape)}"
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, nn.Module):
        return type(value).__name__
    if type(value).__name__ == "ListConfig":
        value = _omegaconf_entries(value)
    if isinstance(value, list | tuple):
        # In a command line, a secret follows its option.
        before = ["", *(item if isinstance(item, str) else "" for item in value)]
        hidden = [key.startswith("-") and _is_secret((key,), "") for key in before]
        value = [MASK if hide else item for hide, item in zip(hidden, value, strict=False)]
    return getattr(value, "__qualname__", None) or str(value)


def _scrubbed(text: str, secrets: set[str]) -> str:
    """Without known secrets, a URL's login, or the values in pairs such as `token=...`."""
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    text = _URL_LOGIN.sub(MASK, text)
    text = _PAIR.sub(_masked_pair, text)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."


def _masked_pair(pair: re.Match[str]) -> str:
    key, sign, value = pair.groups()
    return key + sign + (MASK if _is_secret((key,), value) else _PAIR.sub(_masked_pair, value))
