"""NaN and infinity, and where they began.

A non-finite value is a fault only once it reaches the loss, a gradient or a weight. That leaves out
attention masks, and missing values that a model masks by itself.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from layerscope.diagnostics.evidence import Evidence, enclosing
from layerscope.diagnostics.leaders import Rates, lead_of
from layerscope.diagnostics.readers.non_finite import NonFiniteOutput, NonFinitePath
from layerscope.diagnostics.rule import Rule, Streak, Suspicion
from layerscope.readings.step_values import StepValues

_SKIPS = 30  # a GradScaler halves its scale at each, so it needs far fewer to find one
_LONGEST_WAIT = 10  # steps, for a sampled one that may show the layer
_TRACE = "run again with Diagnostics(trace_non_finite=True)"
_FORWARD = (
    "Look there for a division by zero, a log or square root of zero or less, an exp that "
    "overflows, or a row that is masked throughout."
)
_DATA = "Check the data, and its normalization for a division by zero."
_LOSS = (
    "Look for NaN in the targets, a log of zero, or a mean over no element, as when every target "
    "is ignored."
)
_BACKWARD = (
    "Look for a sqrt, norm, pow or acos at the edge of its range, or a torch.where over NaN."
)


class NonFinite(Rule):
    """A step that is not sampled shows norms only, which cannot place a NaN in the forward pass.

    The verdict on such a step waits for the next sampled one, which may show more.
    """

    kind = "non_finite"
    explains = ("loss_spike", "no_progress")

    def start(self) -> None:
        self._routine: set[tuple[str, str]] = set()  # what was non-finite to no effect
        self._were_finite: set[str] = set()
        self._masks: set[str] = set()
        self._overflows = Streak()
        self._last_clean: Evidence | StepValues | None = None
        self._sample = Evidence(0, 0)
        self._unplaced: Suspicion | None = None

    def look(self, evidence: Evidence) -> Suspicion | None:
        self._sample = Evidence(0, 0, has_optimizer=evidence.has_optimizer, called=evidence.called)
        return self._placed(evidence)

    def follow(self, values: StepValues) -> Suspicion | None:
        if self._unplaced is not None and self._unplaced.at is not None:
            is_late = values.steps_done - self._unplaced.at.steps_done > _LONGEST_WAIT
            return self.conclude() if is_late else None
        inputs = {(path, _what(values.input_norms[path])) for path in _spoilt(values.input_norms)}
        is_finite = np.isfinite([values.gradient_norms, values.weight_norms]).all()
        if is_finite and math.isfinite(values.loss or 0.0):
            self._overflows, self._last_clean = Streak(), values
            self._routine |= inputs
            return None
        evidence = replace(
            self._sample,
            step=values.step,
            steps_done=values.steps_done,
            sampled=False,
            loss=values.loss,
            loss_scale=values.loss_scale,
            skipped=values.skipped,
            weight_norms=values.by_name(values.weight_norms),
            gradient_norms=values.by_name(values.gradient_norms),
        )
        if (found := self._judge(evidence)) is None:
            self._routine |= set() if self._overflows.samples else inputs
            return None
        is_in_weight = found.where in _spoilt(evidence.weight_norms)
        if not is_in_weight and (new := sorted(inputs - self._routine)):
            path, what = new[0]
            seen = f"the batch's tensor {path} holds {what}{_at(values, f'input {path}')}"
            return Suspicion("input", f"{seen} before the model has touched it. {_DATA}")
        spoilt = _spoilt(evidence.gradient_norms)
        is_partly_finite = 0 < len(spoilt) < len(evidence.gradient_norms)
        if is_in_weight or (is_partly_finite and math.isfinite(values.loss or 0.0)):
            ranks = values.spoilt_on.get("weights" if is_in_weight else "gradients")
            seen = f" It shows{ranks}." * bool(ranks)
            return replace(found, message=f"{found.message}{seen}{_in_batch(values)}")
        self._unplaced = _unplaced(self.run.recent, self.run.rates, self._context(evidence))
        return self.conclude() if values.spoilt_on else None  # ranks sample no further step

    def conclude(self) -> Suspicion | None:
        found, self._unplaced = self._unplaced, None
        return found

    def _placed(self, evidence: Evidence) -> Suspicion | None:
        """A frozen weight cannot have caught it, and a skipped step cannot have spread it."""
        first = self.conclude()
        if first is None or first.at is None:
            return self._judge(evidence)
        weights = [name for name in _spoilt(evidence.weight_norms) if name not in self._masks]
        trained = first.at.by_name(first.at.weight_norms)
        if frozen := evidence.by_depth(name for name in weights if name not in trained):
            message = (
                f"this frozen weight holds {_what(evidence.weight_norms[frozen[0]])}. Look for "
                f"code that writes to it.{_in_batch(first.at)}"
            )
            return Suspicion(frozen[0], message, at=first.at)
        if weights or (again := self._judge(evidence)) is None:
            return first
        message = f"it came again in step {evidence.step}, which was traced: {again.message}"
        return Suspicion(again.where, message, at=first.at)

    def _judge(self, evidence: Evidence) -> Suspicion | None:
        weights, gradients = _spoilt(evidence.weight_norms), _spoilt(evidence.gradient_norms)
        has_bad_loss = evidence.loss is not None and not math.isfinite(evidence.loss)
        has_nan_weight = any(
            math.isnan(evidence.weight_norms[name]) or name in self._were_finite for name in weights
        )
        self._overflows.extend(evidence, bool(gradients))
        if not (gradients or has_bad_loss or has_nan_weight):
            self._masks.update(weights)
            self._were_finite |= evidence.weight_norms.keys() - self._masks
            for path in evidence.non_finite:
                self._routine.update(path.batch.items())
                self._routine.update((call.module, call.made) for call in path.forward)
            self._last_clean = Evidence(evidence.step, evidence.steps_done)
            return None
        weights = [
            n for n in weights if n not in self._masks or math.isnan(evidence.weight_norms[n])
        ]
        if weights and (has_nan_weight or not gradients or self._is_fault(evidence)):
            return self._in_weights(evidence, weights)
        # Without a loss to go by, an output that is NaN shows that no loss scale is to blame.
        has_bad_output = evidence.loss is None and any(
            path.ends_badly and path.forward[-1].made != "-inf" for path in evidence.non_finite
        )
        if has_bad_loss or has_bad_output:
            found = (self._in_forward(evidence, path) for path in evidence.non_finite)
            return next(filter(None, found), None) or _in_loss(evidence, self.run.recent)
        return (
            _in_backward(evidence, gradients, self._context(evidence))
            if self._is_fault(evidence)
            else None
        )

    def _is_fault(self, evidence: Evidence) -> bool:
        """Whether non-finite gradients are more than a GradScaler's routine overflow."""
        if evidence.loss is not None and not math.isfinite(evidence.loss):
            return True
        if evidence.loss_scale is not None:
            return evidence.loss_scale < self.thresholds.min_loss_scale
        if evidence.skipped or not evidence.has_optimizer:  # there may be a scaler that we lack
            return self._overflows.lasted(self.thresholds.patience, _SKIPS)
        return True

    def _context(self, evidence: Evidence) -> str:
        if evidence.loss_scale is not None:
            return f"the loss scale has collapsed to {evidence.loss_scale:.3g}: "
        if evidence.skipped:
            return f"gradients have not been finite for {self._overflows.steps} steps: "
        return ""

    def _in_weights(self, evidence: Evidence, names: list[str]) -> Suspicion:
        name, clean = evidence.by_depth(names)[0], self._last_clean
        seen = f"this weight holds {_what(evidence.weight_norms[name])}"
        others = ""
        if len(names) > 1:
            total = len(evidence.weight_norms)
            others = f" In all, {len(names)} of the model's {total} parameter tensors are affected."
        if clean is None:
            advice = " from the start. Check its initialization, or the checkpoint that it is from"
        elif clean.steps_done == evidence.steps_done - 1:
            advice = (
                f", though all was finite in step {clean.step}. Look at the optimizer (an eps that "
                "fp16 rounds to 0, a huge learning rate) and at code that writes to the weight"
            )
        else:
            advice = (
                f". All was finite in step {clean.step}, so it began between the samples: "
                f"{_TRACE} to get the step and the module"
            )
        return Suspicion(name, f"{seen}{advice}.{others}")

    def _in_forward(self, evidence: Evidence, path: NonFinitePath) -> Suspicion | None:
        result = _on(path) + ("" if evidence.loss is None else f", and the loss is {evidence.loss}")
        batch = dict(item for item in path.batch.items() if item not in self._routine)
        calls = [call for call in path.forward if (call.module, call.made) not in self._routine]
        first = next((call for call in calls if call.made != "-inf"), None)
        if first is None and not path.ends_badly:
            calls = []  # masks only
        cause = _maker(calls if first is None else calls[: calls.index(first) + 1])
        spoilt = [path for path, what in batch.items() if what != "-inf" or (calls and not cause)]
        if spoilt:
            return Suspicion(
                "input",
                f"{spoilt[0]} holds {batch[spoilt[0]]} before the model has touched it{result}. "
                + _DATA,
            )
        # A module's own code may have made the value between the calls of two of its parts.
        if cause := cause or next((call for call in calls if first and _holds(call, first)), None):
            half = " Its output is fp16, which ends at 65,504: try bfloat16." * cause.is_half
            return Suspicion(
                cause.module or "model",
                f"its input was finite, but its output holds {cause.made}{result}. "
                f"{_FORWARD}{half}",
            )
        if first is None:
            return None
        return Suspicion(
            first.module or "model",
            f"code outside the modules gave it an input with {first.given}{result}. {_FORWARD}",
        )


def _maker(calls: list[NonFiniteOutput]) -> NonFiniteOutput | None:
    """The call that made what the last one returns: itself, or the source of a -inf given to it."""
    if not calls or calls[-1].given not in ("", "-inf"):
        return None
    found = None
    for call in reversed(calls):
        if found is not None and not (_holds(found, call) and call.made == found.made):
            break
        if not call.given:
            found = call
    return found


def _holds(outer: NonFiniteOutput, inner: NonFiniteOutput) -> bool:
    """Whether `outer` had a finite input, and `inner` is a part of it."""
    return not outer.given and outer.module in ("", *enclosing(inner.module)[:-1])


def _on(path: NonFinitePath) -> str:
    return "" if path.rank is None else f" on rank {path.rank}"


def _at(values: StepValues, what: str) -> str:
    return values.spoilt_on.get(what, "") + values.place()


def _in_loss(evidence: Evidence, recent: Sequence[StepValues]) -> Suspicion:
    ranks = (each.spoilt_on.get("loss", "") for each in recent if each.step == evidence.step)
    seen = f"the loss is {evidence.loss}{next(ranks, '')}"
    if not evidence.called:
        return Suspicion(
            "model",
            f"{seen}, and hooks do not see into this model. Check the batch, "
            "or run without torch.compile or TorchScript to get the module.",
        )
    outputs = "" if evidence.non_finite else ", though the model's outputs are finite"
    return Suspicion("loss", f"{seen}{outputs}. {_LOSS}")


def _unplaced(recent: Sequence[StepValues], rates: Rates, context: str) -> Suspicion:
    """All that is known where the loss, or every gradient, is not finite."""
    values = recent[-1]
    before = "the trained weights" if values.has_frozen else "the weights"
    before += " and the batch" * bool(values.input_norms)
    if values.by_name(values.gradient_norms) and np.isfinite(values.gradient_norms).all():
        seen = f"the loss is {values.loss}{_at(values, 'loss')}, though the gradients are finite."
        return Suspicion("loss", f"{seen} {_LOSS}", at=values)
    if values.loss is None:
        where, seen = "", "gradients are not finite"
        source = "the forward pass, the loss or the backward pass"
    elif math.isfinite(values.loss):
        where, seen = "loss", f"the loss is {values.loss:.3g}, but no gradient is finite"
        source = "the backward pass of the loss, or of what follows the last weights"
    else:
        where, seen = "loss", f"the loss is {values.loss}"
        source = "the targets, the forward pass or the loss"
    seen += _at(values, "gradients" if math.isfinite(values.loss or 0.0) else "loss")
    lead = lead_of(list(recent)[:-1], values.steps_done, rates)
    return Suspicion(
        where,
        f"{context}{seen}, though {before} were finite, so it came from {source}. "
        f"{f'{lead.sentence} ' * bool(lead.cause)}The step was not sampled, so the layer is not "
        f"known: {_TRACE} to get it.",
        at=values,
    )


def _in_batch(values: StepValues) -> str:
    return (
        "" if values.batch is None else f" That was batch {values.batch} of epoch {values.epoch}."
    )


def _what(norm: float) -> str:
    return "NaN" if math.isnan(norm) else "infinity"


def _in_backward(evidence: Evidence, names: list[str], context: str) -> Suspicion:
    count = f"{len(names)} of the {len(evidence.gradient_norms)} gradients are not finite"
    path = next((path for path in evidence.non_finite if path.backward is not None), None)
    if path is None or path.backward is None:
        where, seen = evidence.by_depth(names)[-1], "its gradient is the first that is not finite"
    else:
        where = path.backward
        seen = f"its backward pass turned a finite gradient into NaN or infinity{_on(path)}"
    return Suspicion(where, f"{context}{seen}, and {count}. {_BACKWARD}")


def _spoilt(norms: Mapping[str, float]) -> list[str]:
    return [name for name, norm in norms.items() if not math.isfinite(norm)]
