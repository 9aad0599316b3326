"""Choosing a project's source files, and packing them into a zip file."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from layerscope import masking

MOST_FILE_BYTES = 2 * 2**20
MOST_BYTES = 50 * 2**20

# A wildcard never takes these, nor what lies in folders of these names.
_PRIVATE = (
    *(".*", "*.env", "*.env.*", "*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "_netrc"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "kaggle.json", "secrets", "credentials"),
    *("secret.*", "*secrets.*", "*credentials.*", "*passwords.*", "*api_key.*", "*api_keys.*"),
)
# Models have tokens too, so under these names it takes code, unless that spells out a secret.
_SUSPECT = (
    *("*secret*", "*credential*", "*password*", "*api_key*", "*apikey*", "service?account*"),
    *("token", "token.*", "*_token", "*_token.*"),
)
_CODE = ("*.py", "*.pyi", "*.pyx", "*.c", "*.cc", "*.cpp", "*.cu", "*.cuh", "*.h", "*.hpp", "*.rs")
_FOREIGN_FOLDERS = (
    *("__pycache__", "node_modules", "site-packages", "wandb"),
    *(".git", ".hg", ".svn", ".*cache", ".ipynb_checkpoints"),
)
_FOREIGN_MARKS = ("pyvenv.cfg", "conda-meta", "records.sqlite", "*tfevents*")  # environments, logs


def find_sources(
    root: Path, include: Sequence[str], exclude: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The matching files to keep, and the files and folders held back, relative to `root`.

    A pattern with no wildcard may name any file.
    """
    named = {
        str(path)
        for path in map(PurePosixPath, include)
        if not path.is_absolute() and ".." not in path.parts and (root / path).is_file()
    }
    kept, held_back = [], set()
    for path in named | {path for path in _walk(root, exclude) if _matches(path, include)}:
        if _matches(path, exclude):
            continue
        if path not in named and (private := _private_part(root, path)):
            held_back.add(private)
        else:
            kept.append(path)
    return sorted(kept), sorted(held_back)


def pack(root: Path, paths: Sequence[str], archive: Path) -> list[str]:
    """Write the zip file, and return the paths left out for their size or as unreadable."""
    left_out, room = [], MOST_BYTES
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
        for path in paths:
            with suppress(OSError, UnicodeError):
                if (size := (root / path).stat().st_size) <= min(MOST_FILE_BYTES, room):
                    packed.write(root / path, path)
                    room -= size
                    continue
            left_out.append(path)
    return left_out


def _walk(root: Path, exclude: Sequence[str]) -> Iterator[str]:
    for folder, folders, names in os.walk(root):
        here = Path(folder)
        place = PurePosixPath(here.relative_to(root).as_posix())
        is_foreign = any(_is_any(name, _FOREIGN_MARKS) for name in (*folders, *names))
        if here != root and (is_foreign or _matches(str(place), exclude)):
            folders.clear()
            continue
        folders[:] = [
            name
            for name in folders
            if not _is_any(name, _FOREIGN_FOLDERS) or os.path.isfile(here / name / "__init__.py")
        ]
        yield from (str(place / name) for name in names if os.path.isfile(here / name))


def _private_part(root: Path, path: str) -> str | None:
    """The file, or the folder around it, that a wildcard must not take."""
    parts = path.split("/")
    for depth, part in enumerate(parts, 1):
        if _is_any(part, _PRIVATE):
            return "/".join(parts[:depth]) + "/" * (depth < len(parts))
    if (root / path).is_symlink():  # it may lead out of the project
        return path
    if not any(_is_any(part, _SUSPECT) for part in parts):
        return None
    return None if _is_any(parts[-1], _CODE) and not _spells_a_secret(root / path) else path


def _spells_a_secret(file: Path) -> bool:
    try:
        with file.open(encoding="utf-8", errors="replace") as source:
            return masking.is_in_code(source.read(MOST_FILE_BYTES))
    except OSError:  # `pack` names the unreadable files
        return False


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
