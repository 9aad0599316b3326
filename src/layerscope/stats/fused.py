"""The Triton path: laying tensors out for the fused kernels, which read them in place.

Nothing here waits for the device. Triton is imported at the first launch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerscope.stats import rows
from layerscope.stats.rows import Floats, Integers, Layout, Reduction
from layerscope.stats.transfer import OnDevice, has_own_memory, upload
from layerscope.stats.values import Piece, in_memory_order

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DTYPES = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

_MOST_A_LANE = 2**15 - 32  # values; `measure` keeps two tallies in one int32
_GATHER_LANES = 1024


@dataclass(frozen=True)
class Tuning:
    """How work is cut up. `make gpu` sweeps these; no choice changes a count.

    Attributes:
        warps: Of 32 threads, in a program.
        measure_lanes: The 16-byte words that a program of `measure` loads at a time.
        count_step: The values that `count` loads at a time. Each step merges one histogram.
        shortest_span: The fewest values that are worth a program of their own.
        programs_a_key: Each program of `count` reads a range from all the others of its key.
        programs: For all tensors of a call, apart from the one that each needs at least.
    """

    warps: int = 8
    measure_lanes: int = 256
    count_step: int = 2048
    shortest_span: int = 2**15
    programs_a_key: int = 512
    programs: int = 8192


TUNING = {
    "cuda": Tuning(),
    # The interpreter's time goes by the number of operations, and hardly by their size.
    "cpu": Tuning(measure_lanes=2**13, count_step=2**15, shortest_span=2**18),
}


def launch(
    name: str, device: torch.device, grid: tuple[int, ...], *arguments: Any, **constants: Any
) -> None:
    launcher = import_module("layerscope.stats.triton_launch")
    launcher.launch(name, device, grid, *arguments, **constants)


def can_read(tensor: Tensor, device: torch.device) -> bool:
    """Whether the tensor's values lie side by side in the device's memory, in any order."""
    return (
        tensor.device == device
        and has_own_memory(tensor)
        and not (tensor.is_neg() or tensor.is_conj())
        and in_memory_order(tensor).is_contiguous()
        # FSDP frees the memory under tensors that keep their shape.
        and (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
        <= tensor.untyped_storage().nbytes()
        and tensor.data_ptr() > 0
    )


def summarize(pieces: Sequence[Piece], device: torch.device, bins: int, scale: str) -> Reduction:
    """Each span's tallies and moments, and each key's counts over its own range."""
    spans = Spans(pieces, device)
    height, keys = len(spans.layout.owners), len(spans.keys)
    results = torch.empty(rows.COLUMNS * height + keys * bins, dtype=torch.float64, device=device)
    spans.launch("measure", results, height, bins, scale)
    if bins:
        spans.launch("count", results, height, bins, scale)
    return _reduction(results, spans.keys, height, bins, spans.layout)


def count(
    pieces: Sequence[Piece], device: torch.device, bins: int, scale: str, ranges: Floats
) -> Reduction:
    """Each key's counts over its range. `ranges` has a row of lows and a row of highs."""
    spans = Spans(pieces, device, row_a_key=True)
    height = len(spans.keys)
    given = np.zeros(height * (rows.COLUMNS + bins))
    given[rows.LOW * height : (rows.HIGH + 1) * height] = ranges[:, spans.keys].ravel()
    results = upload(given, device)
    spans.launch("count", results, height, bins, scale)
    return _reduction(results, spans.keys, height, bins, None)


class Spans:
    """Pieces cut into one span a program, and the table from which each program learns of its own.

    A row of the table has the span's address, length and row of results, its key, the first row of
    that key and the row after its last, and its weight. The pieces of a key must follow each other.
    With `row_a_key`, the results have one row for each key, and not for each span.
    """

    def __init__(
        self, pieces: Sequence[Piece], device: torch.device, *, row_a_key: bool = False
    ) -> None:
        self._device, self._tuning = device, TUNING[device.type]
        self._table: Tensor | None = None
        self._single = (0, 0, 0)
        if len(pieces) == 1 and pieces[0].weight == 1 and not row_a_key:
            self._cut_one(pieces[0])
        else:
            self._cut_many(pieces, row_a_key)

    def launch(self, name: str, results: Tensor, height: int, bins: int, scale: str) -> None:
        """One launch for each dtype."""
        tuning, rounds = self._tuning, 1
        constants: dict[str, Any] = {"log": scale == "log", "num_warps": tuning.warps}
        if name == "measure":
            constants.update(lanes=tuning.measure_lanes)
        else:
            constants.update(step=tuning.count_step, room=room_for(bins))
            rounds = -(-bins // room_for(bins))
        for dtype, start, programs in self._launches:
            # Always of one type and alignment, since a kernel is compiled for those.
            table = results if self._table is None else self._table.narrow(0, start, programs * 7)
            arguments = results, table, *self._single, height, bins
            launch(name, self._device, (programs, rounds), *arguments, kind=dtype, **constants)

    def _cut_one(self, piece: Piece) -> None:
        """An activation's case, in which the arguments can say all and nothing is uploaded."""
        span = int(self._span_for(piece.numel, piece.numel))
        programs = -(-piece.numel // span)
        columns = np.empty((3, programs), np.int64)
        columns[0], columns[1], columns[2] = piece.owner, span, 1
        columns[1, -1] = piece.numel - (programs - 1) * span
        self.keys, self.layout = columns[0, :1], Layout(*columns)
        self._single = piece.tensor.data_ptr(), piece.numel, span
        self._launches = [(piece.tensor.dtype, 0, programs)]

    def _cut_many(self, pieces: Sequence[Piece], row_a_key: bool) -> None:
        whole = Layout.of(pieces)
        self.keys, key_of = np.unique(whole.owners, return_inverse=True)
        tensors = [piece.tensor for piece in pieces]
        addresses, sizes, kinds = np.array(
            [(t.data_ptr(), t.itemsize, DTYPES.index(t.dtype)) for t in tensors], np.int64
        ).T
        key_numels = np.bincount(key_of, whole.numels).astype(np.int64)
        spans = self._span_for(key_numels[key_of], int(whole.numels.sum()))
        piece, offsets, self.layout = whole.cut(spans)
        key = key_of[piece]
        ends = np.arange(len(self.keys) + 1)
        if not row_a_key:
            ends = np.searchsorted(key, ends)
        starts = addresses[piece] + offsets * sizes[piece]
        columns = starts, self.layout.numels, np.arange(len(piece)), key, ends[key], ends[key + 1]
        table = np.stack([*columns, self.layout.weights], axis=1)
        parts: list[Integers] = []
        self._launches = []
        for kind in np.unique(kinds).tolist():
            own = table[kinds[piece] == kind]
            self._launches.append((DTYPES[kind], sum(map(len, parts)), len(own)))
            parts.append(np.append(own, np.zeros(own.size % 2, np.int64)))  # to 16 bytes
        self._table = upload(np.concatenate(parts).view(np.float64), self._device)

    def _span_for(self, key_numel: Any, total: int) -> Any:
        """A whole number of the largest loads, for a key of this size among `total` values."""
        tuning = self._tuning
        least = max(tuning.shortest_span, total // tuning.programs)
        unit = tuning.count_step
        span = -(-np.maximum(-(-key_numel // tuning.programs_a_key), least) // unit) * unit
        return np.minimum(span, _MOST_A_LANE * tuning.measure_lanes)


def room_for(bins: int) -> int:
    """The bins, or values of a vector, that one program holds. More would not fit its registers."""
    return 64 if bins <= 64 else 512


def gather(
    tensors: Sequence[Tensor], lengths: Integers, places: Sequence[tuple[Integers, int] | None]
) -> Tensor:
    """The samples of tensors of one dtype, end to end. `places` is None where a tensor is whole."""
    device, dtype = tensors[0].device, tensors[0].dtype
    starts, shared, size = {}, [], 5 * len(tensors)
    for chosen, _ in filter(None, places):
        if id(chosen) not in starts:  # tensors of one size have the same places
            starts[id(chosen)], size = size, size + len(chosen)
            shared.append(chosen)
    runs = np.array([(starts[id(found[0])], found[1]) if found else (0, 1) for found in places])
    addresses = [tensor.data_ptr() for tensor in tensors]
    table = np.column_stack([addresses, lengths, lengths.cumsum() - lengths, runs])
    samples = torch.empty(int(lengths.sum()), dtype=dtype, device=device)
    bits = samples.view(getattr(torch, f"int{8 * dtype.itemsize}"))
    grid = len(tensors), -(-int(lengths.max()) // _GATHER_LANES)
    uploaded = upload(np.concatenate([table.ravel(), *shared]), device)
    launch("gather", device, grid, bits, uploaded, lanes=_GATHER_LANES)
    return samples


def count_outside(tensor: Tensor, axis: int, low: float, high: float) -> Tensor:
    """Rows that add up to each unit's number of values at or beyond the bounds."""
    tuning, units = TUNING[tensor.device.type], tensor.size(axis)
    inner, positions = inner_size(tensor, axis), tensor.numel() // units
    lanes = max(64, tuning.count_step // 2)
    blocks = -(-units // 64) if inner == 1 else units
    shares = min(tuning.programs_a_key // blocks, tensor.numel() // tuning.shortest_span)
    counts = torch.empty((max(shares, 1), units), dtype=torch.int32, device=tensor.device)
    arguments = counts, tensor.data_ptr(), units, inner, positions, low, high
    constants = {"kind": tensor.dtype, "units_last": inner == 1, "lanes": lanes}
    launch("count_outside", tensor.device, (blocks, len(counts)), *arguments, **constants)
    return counts


def outlier_logits(query: Tensor, key: Tensor, scale: float, is_causal: bool) -> Tensor:
    """Eight large logits of each sequence and head. The other two axes are token and width."""
    grid, width = (*query.shape[:2], 8), query.size(3)
    peaks = torch.empty(grid, dtype=torch.float32, device=query.device)
    places = [number for x in (query, key) for number in (x.data_ptr(), *x.stride()[:3], x.size(2))]
    arguments = *places, query.size(1) // key.size(1), width, float(scale), int(is_causal)
    room = room_for(width)
    constants = {"kind": query.dtype, "room": room, "rows": 2048 // room}
    launch("outlier_logits", query.device, grid, peaks, *arguments, **constants)
    return peaks


def inner_size(tensor: Tensor, axis: int) -> int:
    """How many values of one unit lie side by side in a dense tensor's memory."""
    return tensor.stride(axis) if tensor.size(axis) > 1 else tensor.numel()


def _reduction(
    results: Tensor, keys: Integers, height: int, bins: int, layout: Layout | None
) -> Reduction:
    on_device = OnDevice(results)

    def read(totals: Integers) -> list[tuple[Layout, Floats]]:
        found = on_device.numpy()
        totals[keys] += found[rows.COLUMNS * height :].view(np.int64).reshape(len(keys), bins)
        table = found[: rows.COLUMNS * height].reshape(rows.COLUMNS, height).T
        return [] if layout is None else [(layout, table)]

    return Reduction(read, on_device)
