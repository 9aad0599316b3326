"""`Checker`: puts one run's evidence to the rules, and lets one cause give one finding."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from layerscope.diagnostics.diverging import Diverging
from layerscope.diagnostics.evidence import Evidence
from layerscope.diagnostics.gradients import (
    ExplodingGradients,
    GradientUnderflow,
    VanishingGradients,
)
from layerscope.diagnostics.memory import MemoryLeak
from layerscope.diagnostics.modes import EvalMode
from layerscope.diagnostics.non_finite import NonFinite
from layerscope.diagnostics.precision import UpdatesLostToRounding
from layerscope.diagnostics.progress import NoProgress
from layerscope.diagnostics.replicas import ReplicasDiffer
from layerscope.diagnostics.rule import Rule, Suspicion
from layerscope.diagnostics.schedule import RateVanished
from layerscope.diagnostics.so_far import RunSoFar
from layerscope.diagnostics.spikes import LossSpike
from layerscope.diagnostics.start import FirstLossHigh, InputScale, SoftmaxTwice
from layerscope.diagnostics.thresholds import Thresholds
from layerscope.diagnostics.transformers import AttentionLogitsLarge, RouterCollapse
from layerscope.diagnostics.units import DeadUnits, SaturatedUnits, SymmetricUnits
from layerscope.diagnostics.updates import UpdateTooLarge, UpdateTooSmall
from layerscope.diagnostics.wiring import (
    GradientsNotZeroed,
    NoGradient,
    NotInOptimizer,
    UnregisteredParameters,
)
from layerscope.hooks.selection import Selection
from layerscope.readings.step_values import StepValues
from layerscope.records import Finding

# Causes stand before their effects.
_RULES: tuple[type[Rule], ...] = (
    NonFinite,
    ReplicasDiffer,
    UnregisteredParameters,
    NotInOptimizer,
    NoGradient,
    GradientsNotZeroed,
    EvalMode,
    InputScale,
    SoftmaxTwice,
    SymmetricUnits,
    ExplodingGradients,
    FirstLossHigh,
    UpdateTooLarge,
    AttentionLogitsLarge,
    RouterCollapse,
    DeadUnits,
    SaturatedUnits,
    GradientUnderflow,
    VanishingGradients,
    Diverging,
    LossSpike,
    RateVanished,
    UpdatesLostToRounding,
    UpdateTooSmall,
    NoProgress,
    MemoryLeak,
)
KINDS = tuple(rule.kind for rule in _RULES)
NEED_EVERY_STEP = tuple(rule.kind for rule in _RULES if rule.needs_every_step)


class Checker:
    """Reports each kind once, and holds a kind back while a cause of it is suspected or known.

    >>> checker = Checker(Thresholds())
    >>> [finding.kind for finding in checker.examine(Evidence(0, 0, loss=float("nan")))]
    ['non_finite']

    Attributes:
        onsets: For the findings so far, the `steps_done` of the step at which each began.
    """

    def __init__(
        self, thresholds: Thresholds, ignore: Collection[str] = (), exclude: Sequence[str] = ()
    ) -> None:
        self.onsets: list[int] = []
        self._run = RunSoFar()
        self._rules = {
            rule.kind: rule(thresholds, self._run) for rule in _RULES if rule.kind not in ignore
        }
        self._selection = Selection(exclude=tuple(exclude))
        self._notes: list[Finding] = []

    @property
    def is_stuck(self) -> bool:
        """Whether the loss is where it started, so that it matters what clipping leaves."""
        return NoProgress.kind in self._rules and self._run.course.is_stuck

    def take_notes(self) -> list[Finding]:
        """The mere suspicions since the last call."""
        notes, self._notes = self._notes, []
        return notes

    def examine(self, evidence: Evidence) -> list[Finding]:
        """The findings that this sampled step has made certain."""
        if self._selection.exclude:
            evidence = evidence.only(self._selection)
        evidence = replace(evidence, is_stuck=self.is_stuck)
        if evidence.sampled:
            self._run.see_sample(evidence)
        is_sound = evidence.sampled and evidence.is_sound
        rules = [
            rule
            for rule in self._rules.values()
            if is_sound
            or isinstance(rule, NonFinite)
            or (evidence.sampled and not rule.needs_gradients)
        ]
        return self._ask(rules, lambda rule: rule.look(evidence), evidence)

    def follow(self, values: StepValues, *, is_examined: bool) -> list[Finding]:
        """The same for any step. One that `is_examined` too shows more of its NaN there."""
        if self._selection.exclude:
            values = values.only(self._selection)
        self._run.see_step(values)
        rules = [
            rule
            for rule in self._rules.values()
            if rule.needs_every_step or (isinstance(rule, NonFinite) and not is_examined)
        ]
        return self._ask(rules, lambda rule: rule.follow(values), values)

    def conclude(self) -> list[Finding]:
        """The findings that were waiting for further steps."""
        if not (recent := self._run.recent):
            return []
        return self._ask(list(self._rules.values()), lambda rule: rule.conclude(), recent[-1])

    def _ask(
        self,
        rules: Iterable[Rule],
        question: Callable[[Rule], Suspicion | None],
        now: Evidence | StepValues,
    ) -> list[Finding]:
        findings, held_back = [], set[str]()
        for rule in rules:
            suspicion = question(rule) if rule.kind in self._rules else None
            if suspicion is None or rule.kind in held_back:
                continue
            if not self._selection.pick([suspicion.where]):
                continue
            onset = suspicion.at or now
            finding = Finding(rule.kind, suspicion.where, onset.step, suspicion.message)
            if suspicion.is_note:
                self._notes.append(finding)
                self._run.noted.setdefault(rule.kind, finding)
                continue
            held_back.update(rule.explains)
            if suspicion.certain:
                for kind in (rule.kind, *rule.explains):
                    self._rules.pop(kind, None)
                findings.append(finding)
                self._run.found.append(finding)
                self.onsets.append(onset.steps_done)
        return findings
