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

from layerscope.summary import Summary

# A field's first byte is its number times 8, plus 0 (integer), 1 (double), 2 (bytes) or 5 (float).
_SUMMARY_VALUE = _VALUE_TAG = b"\x0a"
_VALUE_FLOAT = b"\x15"
_VALUE_HISTOGRAM = _EVENT_SUMMARY = b"\x2a"
_HISTOGRAM_MOMENTS = struct.Struct("<" + "Bd" * 5)
_HISTOGRAM_LIMITS, _HISTOGRAM_COUNTS = b"\x32", b"\x3a"
_EVENT_TIME, _EVENT_STEP = b"\x09", b"\x10"


@lru_cache(maxsize=4096)
def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(key: bytes, payload: bytes) -> bytes:
    return key + _varint(len(payload)) + payload


def _value(tag: str, content: bytes) -> bytes:
    name = _field(_VALUE_TAG, tag.encode(errors="backslashreplace"))
    return _field(_SUMMARY_VALUE, name + content)


def scalar(tag: str, value: float) -> bytes:
    """A serialized `Summary` of one number, as the float32 that TensorBoard stores."""
    try:
        number = struct.pack("<f", value)
    except OverflowError:
        number = struct.pack("<f", math.copysign(math.inf, value))
    return _value(tag, _VALUE_FLOAT + number)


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
    content = (
        _HISTOGRAM_MOMENTS.pack(9, edges[0], 17, edges[-1], 25, finite, 33, total, 41, squares)
        + _field(_HISTOGRAM_LIMITS, edges[1:].astype("<f8", copy=False).tobytes())
        + _field(_HISTOGRAM_COUNTS, counts.astype("<f8").tobytes())
    )
    return _value(tag, _field(_VALUE_HISTOGRAM, content))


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
