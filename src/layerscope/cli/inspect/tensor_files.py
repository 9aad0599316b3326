"""Reading files of tensors, without running any code that they name."""

import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerscope.errors import describe, require

_LFS_POINTER = b"version https://git-lfs"


class Unread:
    """Stands in for an object of a class that `weights_only=True` does not allow."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainDict:
    """Stands in for a subclass of dict, since torch fills only plain ones."""

    def __new__(cls, *args: object) -> Any:
        return {}


def is_read(value: Any) -> bool:
    """Whether nothing inside `value` was left unread."""
    if isinstance(value, Mapping | list | tuple):
        return all(map(is_read, value.values() if isinstance(value, Mapping) else value))
    return not (isinstance(value, Unread) or value is Unread or value is _PlainDict)


def read(option: str, path: Path) -> Any:
    """What `torch.save`, safetensors or NumPy wrote, with tensors on the CPU."""
    if path.is_dir():
        raise IsADirectoryError(f"{option}: {path} is a folder. Name a file in it.")
    if not path.is_file():
        raise FileNotFoundError(f"{option}: there is no file {path}")
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if not start or start == _LFS_POINTER:
        what = "only a Git LFS pointer: run git lfs pull" if start else "empty"
        raise ValueError(f"{option}: {path} is {what}")
    try:
        if path.name.endswith(".index.json"):
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            return {k: v for shard in shards for k, v in read(option, path.parent / shard).items()}
        if path.suffix == ".safetensors" or start[8:10] == b'{"':
            require("safetensors", "inspect")
            from safetensors.torch import load_file

            return load_file(path)
        if path.suffix in (".npy", ".npz"):
            return _numpy(path)
        return _pickled(path)
    except (ImportError, OSError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{option}: cannot read {path}: {_cause(error, start)}") from error


def _numpy(path: Path) -> Any:
    content = np.load(path, allow_pickle=False)
    if isinstance(content, np.ndarray):
        return torch.from_numpy(content)
    with content:
        return {key: torch.from_numpy(a) for key, a in content.items() if a.dtype.kind in "biufc"}


def _pickled(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                if not hasattr(torch.jit, "load"):
                    raise ValueError(
                        "it is a TorchScript archive, which this torch cannot load. Save its "
                        "state_dict() with torch 2.13 or earlier."
                    )
                raise ValueError(
                    "it is a TorchScript archive. Leave --weights out, and pass --model "
                    f"torch.jit:load --config f={path}"
                )
    # Torch makes inert objects of whatever it would refuse, such as a config's class.
    refused = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
    dicts = ("defaultdict", "AttributeDict")
    stand_ins: Any = [(_PlainDict if name.endswith(dicts) else Unread, name) for name in refused]
    with torch.serialization.safe_globals(stand_ins):
        # Mapping the file keeps a checkpoint's optimizer state out of memory.
        return torch.load(str(path), map_location="cpu", weights_only=True, mmap=is_zip)


def _cause(error: Exception, start: bytes) -> str:
    """Torch's own message is long, and advises `weights_only=False`, which is not on offer."""
    if isinstance(error, ValueError):
        return str(error)
    if start.startswith(pickle.PROTO) and "not in the zipfile format" in str(error):
        return (
            "it is a plain pickle or in torch's old format, which this torch does not load with "
            "weights_only=True. If you trust it, load it yourself and torch.save it again."
        )
    refused = re.search(r"GLOBAL ([\w.]+)|\.Unread\b", str(error))
    if isinstance(error, pickle.UnpicklingError) and refused:
        return (
            f"it holds {refused[1] or 'an object'}, which weights_only=True does not load. Save "
            "the tensors alone, as with torch.save(model.state_dict(), path)."
        )
    detail = "" if isinstance(error, pickle.UnpicklingError) else describe(error).split(". ")[0]
    return "it is damaged, or not from torch.save, safetensors or NumPy" + (
        f" ({detail})" if detail else ""
    )
