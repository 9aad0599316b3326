"""`RunPair`: all that is known of one run against the reference."""

from collections.abc import Sequence
from functools import cached_property

from layerscope.comparing.differences import Difference
from layerscope.comparing.layers import GapTable, gap_tables
from layerscope.comparing.overlap import Aligned, Overlap
from layerscope.comparing.parting import Parting, find_culprit
from layerscope.comparing.sources import ComparedRun
from layerscope.comparing.stages import StepStage, stage_of, tensor_in
from layerscope.report import tags


class RunPair:
    """Raises `ValueError` if nothing can be compared, which must not read as "no difference"."""

    def __init__(
        self, reference: ComparedRun, other: ComparedRun, tolerance: float, ignore: Sequence[str]
    ) -> None:
        self.reference, self.other, self.tolerance = reference, other, tolerance
        self.overlap = Overlap(reference, other, ignore)
        self.parting = Parting(self.overlap, tolerance)
        if not self.parting.series:
            why = self._why_apart()
            raise ValueError(f"{reference.name} and {other.name} cannot be compared: {why}")
        self.measured = self.parting.earliest[0] if self.parting.earliest else None
        self.culprit = None
        if self.measured is not None:
            self.culprit = find_culprit(self.overlap, self.measured, self.parting.agreed_at)

    @property
    def first(self) -> Difference | None:
        return self.culprit.difference if self.culprit else self.measured

    @cached_property
    def tables(self) -> list[GapTable]:
        return gap_tables(self.overlap, self.tolerance)

    @cached_property
    def leading_table(self) -> GapTable | None:
        """The statistic that differs first, and so says most about the cause."""
        differing = [table for table in self.tables if table.first_step is not None]
        return min(differing, key=lambda table: table.first_step or 0, default=None)

    @cached_property
    def layers(self) -> list[Difference]:
        """The farthest first. Among equals, as after a NaN, the first difference's tensor leads."""
        if self.first is None or (table := self.leading_table) is None:
            return []
        cause, found = tensor_in(self.first.tag), table.differing(self.other.name, self.tolerance)
        return sorted(found, key=lambda each: (-each.size, tensor_in(each.tag) != cause))

    @cached_property
    def loss(self) -> Aligned | None:
        """The training loss, at every step if both runs have that."""
        keys = [key for key in self.overlap.keys if tags.is_loss(key.tag) and not key.is_histogram]
        found = (each for each in self.overlap.aligned(keys) if len(each.steps))
        return min(
            found,
            key=lambda each: (stage_of(each.key.tag) != StepStage.LOSS, -len(each.steps)),
            default=None,
        )

    def _why_apart(self) -> str:
        runs = self.reference, self.other
        for run in runs:
            if not run.series:
                return f"{run.name} has no scalars or histograms."
        if not self.overlap.keys:
            but = ", apart from times, memory and those ignored" if self.overlap.ignored else ""
            return f"they have no tag in common{but}."
        steps = [run.snapshot.frames["step"] for run in runs]
        spans = [f"steps {each.min():,} to {each.max():,}" for each in steps]
        return f"they have no step in common. One has {spans[0]}, and the other {spans[1]}."
