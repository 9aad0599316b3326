"""Choosing a project's source files, and packing them into a zip file."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

MOST_FILE_BYTES = 2 * 2**20
MOST_BYTES = 50 * 2**20

# A wildcard never takes these, nor what lies in folders of these names.
_PRIVATE = (
    *(".*", "*.env", "*.env.*", "*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "_netrc"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "*secret*", "*credential*", "*password*"),
    *("token", "token.*", "*_token.*", "*api_key*", "*apikey*", "kaggle.json", "service?account*"),
)
_FOREIGN_FOLDERS = ("__pycache__", "node_modules", "site-packages", "wandb")
_FOREIGN_MARKS = ("pyvenv.cfg", "conda-meta", "records.sqlite", "*tfevents*")  # environments, logs


def find_sources(root: Path, include: Sequence[str], exclude: Sequence[str]) -> list[str]:
    """The matching files, relative to `root`. A pattern with no wildcard may name any file."""
    found = {path for path in _walk(root, exclude) if _matches(path, include)}
    for pattern in include:
        path = PurePosixPath(pattern)
        if not path.is_absolute() and ".." not in path.parts and (root / path).is_file():
            found.add(str(path))
    return sorted(path for path in found if not _matches(path, exclude))


def pack(root: Path, paths: Sequence[str], archive: Path) -> list[str]:
    """Write the zip file, and return the paths left out for their size or as unreadable."""
    left_out, room = [], MOST_BYTES
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
        for path in paths:
            try:
                if (size := (root / path).stat().st_size) <= min(MOST_FILE_BYTES, room):
                    packed.write(root / path, path)
                    room -= size
                    continue
            except (OSError, UnicodeError):
                pass
            left_out.append(path)
    return left_out


def _walk(root: Path, exclude: Sequence[str]) -> Iterator[str]:
    """Links are passed over, since they may lead out of the project."""
    for folder, folders, names in os.walk(root):
        here = Path(folder)
        place = PurePosixPath(here.relative_to(root).as_posix())
        is_foreign = any(_is_any(name, _FOREIGN_MARKS) for name in (*folders, *names))
        if here != root and (is_foreign or _matches(str(place), exclude)):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not _is_any(name, _PRIVATE + _FOREIGN_FOLDERS)]
        for name in names:
            file = here / name
            if not _is_any(name, _PRIVATE) and file.is_file() and not file.is_symlink():
                yield str(place / name)


def _is_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def _matches(path: str, patterns: Sequence[str]) -> bool:
    """A pattern without a slash is for any one part of the path; a folder stands for its files."""
    for given in patterns:
        pattern = given.removeprefix("./").rstrip("/").replace("**/", "*")
        if "/" not in pattern:
            if any(fnmatchcase(part, pattern) for part in path.split("/")):
                return True
        elif fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*"):
            return True
    return False
