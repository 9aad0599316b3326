"""Making do with the packages that a bare GPU machine has."""

from importlib.util import find_spec
from types import ModuleType
from typing import Any

from layerscope import probes

_NEEDS = {"memory": "psutil", "diagnostics": "psutil"}


def left_out() -> list[str]:
    """The default probes that lack a package here."""
    return [name for name, package in _NEEDS.items() if not find_spec(package)]


def runnable_defaults(every_n_steps: int, namespace: ModuleType = probes) -> list[Any]:
    return namespace.defaults(every_n_steps, exclude=left_out())
