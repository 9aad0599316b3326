"""Safe file names, atomic writes, and the claiming of a numbered folder."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def safe_name(text: str) -> str:
    """One path component for any text, different for texts that differ, if only in case."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", text)[:80].strip("._-")
    if _WINDOWS_DEVICE.match(plain):
        plain = f"_{plain}"
    if plain and plain == text.lower() == text:
        return plain
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{plain or '_'}-{digest}"


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Push a file, or a folder's files, to the disk."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb+" if os.name == "nt" else "rb") as stream:
                os.fsync(stream.fileno())


def sync_names(folder: Path) -> None:
    """Push a folder's list of names to the disk, where the system can."""
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """An unused hidden path in `folder`. Whatever lies there at the end is deleted."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".partial-{uuid.uuid4().hex}"
    try:
        yield path
    finally:
        remove(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once the block has succeeded."""
    with scratch(path.parent) as temporary:
        yield temporary
        sync(temporary)
        os.replace(temporary, path)


def claim_next(parent: Path, prefix: str) -> Path:
    """Make `<parent>/<prefix>-N`, past the highest N. `mkdir` settles a race, on NFS too."""
    parent.mkdir(parents=True, exist_ok=True)
    numbered = re.compile(rf"{re.escape(prefix)}-([0-9]+)")
    taken = [int(found[1]) for name in os.listdir(parent) if (found := numbered.fullmatch(name))]
    for number in count(max(taken, default=0) + 1):
        with suppress(FileExistsError):
            (parent / f"{prefix}-{number}").mkdir()
            break
    return parent / f"{prefix}-{number}"
