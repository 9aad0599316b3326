"""The run folder's format, for writing and reading."""

from layerscope.runs.run import Run, load_run
from layerscope.runs.schema import RunFolderError

__all__ = ["Run", "RunFolderError", "load_run"]
