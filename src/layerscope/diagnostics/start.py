"""Faults that the first batches show: in the data's scale, the logits, and the first loss."""

import math

from layerscope.diagnostics.evidence import Evidence, owner_of
from layerscope.diagnostics.readers.raw_inputs import FAR_ABOVE_ONE, RawInput
from layerscope.diagnostics.rule import Rule, Streak, Suspicion

_FAR_BELOW_ONE = 0.005  # the largest magnitude; an image that is divided by 255 twice has 0.0039
_FEWEST_STEPS = 99  # at chance level, which show that a large input does harm
_LEARNING = 0.5  # of the first loss
_HIGH, _HIGH_NATS = 1.5, 3.5  # times chance, and above it
_LARGE_GAIN = 2.0  # the norm of a unit's weights, which the usual schemes start at 1.4 or less
_ABSURD = 20.0  # times chance: more than a trained model has on labels that it gets all wrong


class InputScale(Rule):
    """A trained model may be made for such data, and a normalization layer may undo its scale."""

    kind = "input_scale"
    explains = (
        "first_loss_high",
        "exploding_gradients",
        "update_too_large",
        "dead_units",
        "saturated_units",
    )
    needs_gradients = False

    def start(self) -> None:
        self._small, self._stuck = Streak(), Streak()

    def look(self, evidence: Evidence) -> Suspicion | None:
        large = [name for name, given in evidence.inputs.items() if _is_large(given)]
        is_small = bool(evidence.inputs) and all(map(_is_small, evidence.inputs.values()))
        self._small.extend(evidence, is_small)
        self._stuck.extend(evidence, bool(large) and evidence.is_at_chance)
        if large:
            name = large[0]
            is_plain = evidence.steps_done == self.run.first_sample and _is_felt(name, evidence)
            is_plain |= self._stuck.lasted(self.thresholds.patience, _FEWEST_STEPS)
        elif self._small.lasted(self.thresholds.patience):
            name = next(iter(evidence.inputs))
            first = self.run.first_loss or 0.0
            is_plain = first > 0 and not evidence.loss_fell(first, _LEARNING)
        else:
            return None
        given = evidence.inputs[name]
        share = f" ({given.large} of its {given.features} features are that large)"
        return Suspicion(
            "input",
            f"what {name or 'the model'} is given runs from {given.least:.3g} to "
            f"{given.greatest:.3g}, with a root mean square of {given.rms:.3g}"
            f"{share * (0 < given.large < given.features)}, where the usual initial weights are "
            "made for about 1. Standardize the data, and check that images are divided by 255 "
            "exactly once.",
            is_note=not (is_plain and self.run.looked_untrained) or _is_normalized(name, evidence),
        )


def _is_large(given: RawInput) -> bool:
    """One large feature may be a time step or a count."""
    return given.large > 1 or (given.is_signal and given.large == given.features)


def _is_small(given: RawInput) -> bool:
    return 0 < max(-given.least, given.greatest) < _FAR_BELOW_ONE


def _is_felt(name: str, evidence: Evidence) -> bool:
    """Whether the scale is seen to reach an activation function, or the last layer's output."""
    peaks = evidence.peaks
    if not peaks.get(name, 0.0) >= FAR_ABOVE_ONE:
        return False
    return name in evidence.activated or peaks[_last_layer(evidence)] >= FAR_ABOVE_ONE / 3


def _is_normalized(name: str, evidence: Evidence) -> bool:
    called = list(evidence.called)
    later = called[called.index(name) + 1 :] if name in called else called
    return any(each in evidence.norm_layers for each in later)


def _last_layer(evidence: Evidence) -> str:
    """Of those with weights. A module returns after its parts, so those with parts are left out."""
    outer = set(map(owner_of, evidence.called))
    layers = [name for name in evidence.peaks if name not in outer] or list(evidence.peaks)
    return layers[-1] if layers else ""


class SoftmaxTwice(Rule):
    kind = "softmax_twice"
    explains = ("vanishing_gradients", "gradient_underflow", "update_too_small")
    needs_gradients = False

    def look(self, evidence: Evidence) -> Suspicion | None:
        found = evidence.cross_entropy
        if found is None or not (found.of_probabilities or found.form == "squashed"):
            return None
        function, loss, classes = "softmax", "cross_entropy", found.classes
        floor = f"{math.log(math.e + classes - 1) - 1:.3g}, where chance is {math.log(classes):.3g}"
        if found.is_binary:
            function, loss = "sigmoid", "binary_cross_entropy_with_logits"
            floor = "0.313 for a label of 1 and 0.693 for a label of 0"
        where, seen = found.module, "it returns probabilities"
        if not found.of_probabilities:
            where, seen = "loss", f"the output of {found.module} is turned into probabilities"
        return Suspicion(
            where,
            f"{seen}, and the loss applies a {function} to them again, as {loss} does. So the "
            f"gradients are weak, and the loss cannot fall below {floor}. Give the loss the "
            f"logits, and apply the {function} only to predict.",
        )


class FirstLossHigh(Rule):
    """Judges the mean cross-entropy, which no sum, weight or further term of the loss changes.

    A margin, as in ArcFace, lowers only the label's logit, so the loss on other labels stays low.
    """

    kind = "first_loss_high"
    needs_gradients = False

    def start(self) -> None:
        self._suspicion: Suspicion | None = None

    def look(self, evidence: Evidence) -> Suspicion | None:
        """It stands until it is reported, since a suspected cause may hold it back."""
        if not evidence.steps_done:
            self._suspicion = self._judge(evidence)
        return self._suspicion

    def _judge(self, evidence: Evidence) -> Suspicion | None:
        if (found := evidence.cross_entropy) is None:
            return None
        loss = min(found.loss, found.mislabelled)
        if loss < max(_HIGH * found.chance, found.chance + _HIGH_NATS):
            return None
        last = _last_layer(evidence)
        is_new = self.run.is_new or _is_new_and_large(last, evidence)
        return Suspicion(
            last or "model",
            f"the first cross-entropy is {'about ' * bool(found.error)}{found.loss:.3g}, where an "
            f"even guess among {found.classes:,} classes gives {found.chance:.3g}, so the model "
            "starts out sure of wrong answers. Start from smaller weights, in the last layer above "
            "all, and check the scale of the inputs. If the model is pretrained, check the labels.",
            is_note=not (is_new or loss >= _ABSURD * found.chance),
        )


def _is_new_and_large(layer: str, evidence: Evidence) -> bool:
    """A new head on a trained body. A short training may leave a bias in its initial range too."""
    name = f"{layer}.weight"
    if name not in evidence.roles or name not in evidence.weights:
        return False
    gain = evidence.weights[name].norm / math.sqrt(evidence.roles[name].shape[0])
    return gain > _LARGE_GAIN and evidence.looks_untrained(layer)
