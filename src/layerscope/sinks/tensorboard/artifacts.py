"""Copies of artifacts in a log folder, since TensorBoard has no store for them."""

import shutil
from pathlib import Path

from layerscope.records import Artifact
from layerscope.runs.files import safe_name
from layerscope.sinks.names import copy_into


def store(record: Artifact, logdir: str, step: int) -> str:
    """Copy a file or a folder to `artifacts/<tag>/<step>/`, and return its path in `logdir`."""
    place = f"artifacts/{safe_name(record.tag)}/{step}"
    if "://" not in logdir:
        return f"{place}/{copy_into(Path(logdir, place), record.path).name}"
    import fsspec

    source = record.path  # the outbox's copy
    for file in filter(Path.is_file, [source, *source.rglob("*")]):
        target = f"{logdir}/{place}/{file.relative_to(source.parent).as_posix()}"
        with file.open("rb") as original, fsspec.open(target, "wb") as copy:
            shutil.copyfileobj(original, copy)
    return f"{place}/{source.name}"
