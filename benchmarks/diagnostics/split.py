"""The two halves of the evaluation. Thresholds are set on one, and figures come from the other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.diagnostics.faults import FAULTS
from benchmarks.diagnostics.healthy import HEALTHY
from benchmarks.diagnostics.models import ARCHITECTURES
from benchmarks.diagnostics.training import Run
from layerscope import Finding

HALVES = ("tuning", "held-out")
SEEDS = {"tuning": (0, 1, 2), "held-out": (3, 4, 5)}


@dataclass(frozen=True)
class Case:
    """`kind` is the finding that is due, and None for a healthy run."""

    name: str
    architecture: str
    kind: str | None
    build: Callable[[], Run]

    def is_named_by(self, finding: Finding, run: Run) -> bool:
        where = f"{finding.where}."
        is_in_place = not run.culprits or any(where.startswith(f"{c}.") for c in run.culprits)
        return finding.kind == self.kind and is_in_place


def cases(half: str) -> Iterator[Case]:
    """Set-ups and architectures form a chessboard, and each half is one of its colours."""
    set_ups = [*FAULTS.items(), *((name, (None, build)) for name, build in HEALTHY.items())]
    for row, (name, (kind, build)) in enumerate(set_ups):
        for column, (architecture, model) in enumerate(ARCHITECTURES.items()):
            if HALVES[(row + column) % 2] == half:
                yield Case(name, architecture, kind, partial(build, model))
