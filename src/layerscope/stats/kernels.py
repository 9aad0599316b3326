"""The choice between the compiled CPU kernels and the plain ones."""

import functools
import os
import sys
import threading
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from layerscope.errors import describe, warn
from layerscope.stats import array_kernels


class Kernels:
    """Runs Numba's kernels where they work. Numba is imported on first use."""

    def __init__(self) -> None:
        self._broken = False
        self._lock = threading.Lock()

    @functools.cached_property
    def _installed(self) -> bool:
        return sys.modules.get("numba") is not None or find_spec("numba") is not None

    @functools.cached_property
    def _compiled(self) -> ModuleType:
        return import_module("layerscope.stats.numba_kernels")

    @property
    def fast(self) -> bool:
        """Whether Numba is in use."""
        return os.environ.get("LAYERSCOPE_FAST") != "0" and not self._broken and self._installed

    def run(self, name: str, *args: Any) -> Any:
        """Call `measure` or `count`."""
        if self.fast:
            try:
                return getattr(self._compiled, name)(*args)
            except Exception as error:  # each dtype compiles on its first call, so any may fail
                self._give_up(error)
        return getattr(array_kernels, name)(*args)

    def _give_up(self, error: Exception) -> None:
        with self._lock:
            first, self._broken = not self._broken, True
        if first:
            warn(
                f"Numba does not work here ({describe(error)}). Summaries are the same without "
                "it, but slower. Set LAYERSCOPE_FAST=0 to stop trying it."
            )


KERNELS = Kernels()
