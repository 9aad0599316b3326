"""The bytes of an event file: scalars, histograms, events, and the framing around them.

A sampled step holds thousands of scalars and histograms. Protobuf's classes would turn every bucket
into a Python float, whereas its wire format takes NumPy's bytes as they are. Serialized `Summary`
messages join by concatenation, so the rarer kinds are still built with those classes.
"""

import math
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerscope.records import Histogram
from layerscope.summary import Summary

# A field's first byte is its number times 8, plus 0 (integer), 1 (double), 2 (bytes) or 5 (float).
_SUMMARY_VALUE = _VALUE_TAG = b"\x0a"
_VALUE_FLOAT = b"\x15"
_VALUE_HISTOGRAM = _EVENT_SUMMARY = b"\x2a"
_HISTOGRAM_MOMENTS = b"\x09", b"\x11", b"\x19", b"\x21", b"\x29"  # min, max, count, sum, squares
_HISTOGRAM_BUCKETS = b"\x32", b"\x3a"  # upper limits, counts
_EVENT_TIME, _EVENT_STEP = b"\x09", b"\x10"
_DOUBLE = np.dtype("<f8")
_FLOAT = struct.Struct("<f")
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
        number = _FLOAT.pack(value)
    except OverflowError:
        number = _FLOAT.pack(math.copysign(math.inf, value))
    return _opening(tag, _VALUE_FLOAT, 4) + number


def histograms(records: Iterable[Histogram]) -> list[bytes]:
    """Parts that join to a serialized `Summary`. Histograms of one size are encoded together."""
    by_size = defaultdict(list)
    for record in records:
        by_size[len(record.summary.counts)].append(record)
    return [part for size, alike in by_size.items() if size for part in _histograms(alike, size)]


def _histograms(records: list[Histogram], bins: int) -> list[bytes]:
    summaries = [record.summary for record in records]
    counts = np.concatenate([summary.counts for summary in summaries]).reshape(-1, bins)
    edges = np.concatenate([summary.edges for summary in summaries]).reshape(-1, bins + 1)
    if not counts[:, [0, -1]].all():
        # With an empty outer bucket, TensorBoard's Rust loader serves edges that run backwards.
        return histograms(Histogram(record.tag, _trimmed(record.summary)) for record in records)
    finite = [summary.finite for summary in summaries]
    totals = [summary.mean * size for summary, size in zip(summaries, finite, strict=True)]
    moments = np.array([finite, totals, [summary.norm * summary.norm for summary in summaries]])
    keys = (*_HISTOGRAM_MOMENTS, *(key + _varint(8 * bins) for key in _HISTOGRAM_BUCKETS))
    fields = edges[:, 0], edges[:, -1], *moments, edges[:, 1:], counts
    contents = _table(keys, fields)
    size = len(contents[0])
    parts = [b""] * (2 * len(records))
    parts[::2] = [_opening(record.tag, _VALUE_HISTOGRAM, size) for record in records]
    parts[1::2] = contents
    return parts


def _table(keys: Sequence[bytes], fields: Sequence[NDArray[Any]]) -> list[bytes]:
    """For each row, every field's key followed by its doubles."""
    kinds: list[Any] = []
    for key, field in zip(keys, fields, strict=True):
        kinds += [("", f"V{len(key)}"), ("", _DOUBLE, field.shape[1:])]
    table = np.empty(len(fields[0]), kinds)
    for index, value in enumerate(chain(*zip(keys, fields, strict=True))):
        table[f"f{index}"] = value
    return table.view(f"V{table.itemsize}").tolist()


def _trimmed(summary: Summary) -> Summary:
    filled = summary.counts.nonzero()[0]
    start, stop = (filled[0], filled[-1] + 1) if len(filled) else (0, 0)
    counts, edges = summary.counts[start:stop], summary.edges[start : stop + 1]
    return replace(summary, counts=counts, edges=edges)


def event(step: int, summaries: Sequence[bytes]) -> bytes:
    """A serialized `Event` that holds the concatenated summaries."""
    moment = _EVENT_TIME + struct.pack("<d", time.time()) + _EVENT_STEP + _varint(int(step) % 2**64)
    return b"".join([moment, _EVENT_SUMMARY, _varint(sum(map(len, summaries))), *summaries])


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
