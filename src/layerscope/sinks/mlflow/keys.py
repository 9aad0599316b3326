"""Tags as the names that MLflow takes."""

import re
from functools import lru_cache

from layerscope.sinks.names import kept_apart, with_hash

_LONGEST_KEY = 250
# The rest of a picture's file name takes about 100 of the 255 bytes.
_LONGEST_IMAGE_KEY = 120


@lru_cache(maxsize=2**16)
def key_of(tag: str) -> str:
    """The name of a metric or a parameter, which the file store also uses as a relative path."""
    return _fitted(tag, re.sub(r"[^\w./ -]", "_", tag), _LONGEST_KEY)


def image_key_of(tag: str) -> str:
    return _fitted(tag, re.sub(r"[^A-Za-z0-9_./ -]", "_", tag), _LONGEST_IMAGE_KEY)


def _fitted(tag: str, allowed: str, longest: int) -> str:
    key = "/".join(part for part in allowed.split("/") if part.strip(".")) or "_"
    key = re.sub(r"^\.\.", "_.", key)
    if key != tag or len(key.encode()) > longest:
        key = key.encode()[: longest - len("-12345678")].decode(errors="ignore")
    return kept_apart(tag, key)


class FilePaths:
    """The file store keeps a metric in a file of its name, which cannot also be a folder."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()

    def fitted(self, tag: str) -> str:
        """The tag, or another name for the later one of a pair like `loss` and `loss/val`."""
        parents = {tag[:end] for end, character in enumerate(tag) if character == "/"}
        if tag in self._folders or parents & self._files:
            return with_hash(tag, tag.replace("/", "_"))
        self._files.add(tag)
        self._folders |= parents
        return tag
