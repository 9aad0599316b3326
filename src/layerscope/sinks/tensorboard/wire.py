"""The bytes of an event file: scalars, histograms, events, and the framing around them.

A sampled step holds thousands of scalars and histograms. Protobuf's classes would turn every bucket
into a Python float, whereas its wire format takes NumPy's bytes as they are. Serialized `Summary`
messages join by concatenation, so the rarer kinds are still built with those classes.
"""

import math
import struct
import time
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from layerscope.summary import Summary

# A field's first byte is its number times 8, plus 0 (integer), 1 (double), 2 (bytes) or 5 (float).
_SUMMARY_VALUE = _VALUE_TAG = b"\x0a"
_VALUE_FLOAT = b"\x15"
_VALUE_HISTOGRAM = _EVENT_SUMMARY = b"\x2a"
_HISTOGRAM_MOMENTS = struct.Struct("<" + "B8s" * 2 + "Bd" * 3)
_HISTOGRAM_LIMITS, _HISTOGRAM_COUNTS = b"\x32", b"\x3a"
_EVENT_TIME, _EVENT_STEP = b"\x09", b"\x10"
_DOUBLE = np.dtype("<f8")
_MOST_TAGS = 2**14


@lru_cache(maxsize=4096)
def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(key: bytes, payload: bytes) -> bytes:
    return key + _varint(len(payload)) + payload


@lru_cache(maxsize=_MOST_TAGS)
def _opening(tag: str, key: bytes, size: int) -> bytes:
    """A value's bytes up to its content, which are the same at every step."""
    head = _field(_VALUE_TAG, tag.encode(errors="backslashreplace")) + key
    if key == _VALUE_HISTOGRAM:
        head += _varint(size)
    return _SUMMARY_VALUE + _varint(len(head) + size) + head


def scalar(tag: str, value: float) -> bytes:
    """A serialized `Summary` of one number, as the float32 that TensorBoard stores."""
    try:
        number = struct.pack("<f", value)
    except OverflowError:
        number = struct.pack("<f", math.copysign(math.inf, value))
    return _opening(tag, _VALUE_FLOAT, 4) + number


def histogram(tag: str, summary: Summary) -> bytes:
    """A serialized `Summary` of one histogram."""
    counts, edges = summary.counts, summary.edges
    if not (counts[0] and counts[-1]):
        # With an empty outer bucket, TensorBoard's Rust loader serves edges that run backwards.
        filled = counts.nonzero()[0]
        if not len(filled):
            return b""
        counts, edges = counts[filled[0] : filled[-1] + 1], edges[filled[0] : filled[-1] + 2]
    finite = summary.finite
    total, squares = summary.mean * finite, summary.norm * summary.norm
    limits = edges.astype(_DOUBLE, copy=False).tobytes()
    length = _varint(len(limits) - 8)
    moments = _HISTOGRAM_MOMENTS.pack(
        9, limits[:8], 17, limits[-8:], 25, finite, 33, total, 41, squares
    )
    buckets = counts.astype(_DOUBLE).tobytes()
    content = b"".join(
        (moments, _HISTOGRAM_LIMITS, length, limits[8:], _HISTOGRAM_COUNTS, length, buckets)
    )
    return _opening(tag, _VALUE_HISTOGRAM, len(content)) + content


def event(step: int, summaries: bytes) -> bytes:
    """A serialized `Event` that holds concatenated summaries."""
    moment = _EVENT_TIME + struct.pack("<d", time.time()) + _EVENT_STEP + _varint(int(step) % 2**64)
    return moment + _field(_EVENT_SUMMARY, summaries)


def framed(data: bytes) -> bytes:
    """A serialized event with the length and checksums that it has in a file."""
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def _checksum(data: bytes) -> bytes:
    crc = _crc32c()(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


@cache
def _crc32c() -> Callable[[bytes], int]:
    try:
        import google_crc32c
    except ImportError:
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c

        return crc32c
    return google_crc32c.value
