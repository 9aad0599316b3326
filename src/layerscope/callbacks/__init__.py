"""Front ends that turn a training framework's events into monitor calls.

A class taken from here, as the Hydra configs do, is the Lightning callback where Lightning is
installed, and the plain probe otherwise. Ignite's `attach` and `layerscope.watch` accept both.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any


def __getattr__(name: str) -> Any:
    if name[:1].isupper():
        if find_spec("lightning") or find_spec("pytorch_lightning"):
            home = "layerscope.callbacks.lightning"
        else:
            home = "layerscope.monitor.destinations" if name == "Report" else "layerscope.probes"
        return getattr(import_module(home), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
