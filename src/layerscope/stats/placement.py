"""Where each key is reduced: on its accelerator where that works, and otherwise on the CPU."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from layerscope.errors import describe, warn
from layerscope.stats.device import Result, histogram
from layerscope.stats.values import Piece, all_pieces

Work = Callable[[list[Piece], torch.device], Result]


class Accelerators:
    """Remembers which devices can do the work, and which have been warned about."""

    def __init__(self) -> None:
        self._obstacles: dict[torch.device, str | None] = {}
        self._warned: set[torch.device] = set()

    def start(self, mapping: Mapping[Any, object], work: Work) -> tuple[list[Result], list[Piece]]:
        """Start `work` on each accelerator. Returns its results and the pieces left for the CPU."""
        groups: dict[torch.device | None, list[Piece]] = defaultdict(list)
        for pieces in all_pieces(mapping):
            groups[accelerator_of(pieces)] += pieces
        results = []
        left: list[Piece] = []
        for device, pieces in groups.items():
            if device is not None and (result := self._attempt(work, pieces, device)):
                results.append(result)
            else:
                left += pieces
        return results, left

    def _attempt(self, work: Work, pieces: list[Piece], device: torch.device) -> Result | None:
        try:
            if device not in self._obstacles:
                self._obstacles[device] = _obstacle(device)
            reason = self._obstacles[device]
            if reason is None:
                return work(pieces, device)
        except RuntimeError as error:  # no memory, or no kernel for a dtype: the next call may work
            reason = describe(error)
        if device not in self._warned:
            self._warned.add(device)
            warn(
                f"tensors on {device} are copied to the CPU to be summarized, which gives the same "
                f"result but is slower. The cause: {reason}"
            )
        return None


def accelerator_of(pieces: list[Piece]) -> torch.device | None:
    """The first accelerator that holds any of a key's values. The rest are brought to it."""
    for piece in pieces:
        if not piece.tensor.is_cpu:
            return piece.tensor.device
    return None


def _obstacle(device: torch.device) -> str | None:
    """Why a device cannot do the work, if it cannot. No result is read, since that would sync."""
    if device.type == "mps":
        return "MPS has no float64, and its histc waits for the device at every edge"
    try:
        histogram(torch.zeros(2, dtype=torch.float64, device=device).int(), 2)
    except torch.cuda.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:
        return describe(error)
    return None


ACCELERATORS = Accelerators()
