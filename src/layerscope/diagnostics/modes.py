"""Training that goes on in eval mode."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from layerscope.diagnostics.evidence import Evidence, around, enclosing, owner_of
from layerscope.diagnostics.rule import Rule, Suspicion, listed

_SAMPLES = 2  # not in a row, since each epoch may begin with `train()`


class EvalMode(Rule):
    """All that an optimizer trains must have gone into eval mode, as `model.eval()` does it.

    Frozen BatchNorm and a teacher are only parts, and a model may be in that mode from the start.
    """

    kind = "eval_mode"

    def start(self) -> None:
        self._never_trained: set[str] | None = None
        self._last_training: dict[int | None, int] = {}
        self._samples: Counter[int | None] = Counter()

    def look(self, evidence: Evidence) -> Suspicion | None:
        evaluating, never = evidence.evaluating, self._never_trained
        never = self._never_trained = set(evaluating) if never is None else never & set(evaluating)
        layers: dict[int | None, list[str]] = defaultdict(list)
        for name, role in evidence.roles.items():
            if name in evidence.gradients and (role.stepped or not evidence.has_optimizer):
                layers[role.optimizer].append(owner_of(name))
        found = []
        for optimizer, owners in layers.items():
            if not all(owner in evaluating for owner in owners):
                self._last_training[optimizer] = evidence.step
                continue
            place = around(owners)
            changed = [
                name
                for name, effect in evaluating.items()
                if effect and (not place or place in enclosing(name))
            ]
            if switched := [name for name in changed if name not in never]:
                self._samples[optimizer] += 1
                since = self._last_training.get(optimizer)
                seen = "" if since is None else f", and was in training mode at step {since}"
                message = (
                    f"it is trained in eval mode{seen}. {_effects(switched, evidence)} Call "
                    "train() after each validation."
                )
                is_certain = self._samples[optimizer] >= _SAMPLES
                found.append(Suspicion(place or "model", message, is_certain))
            elif changed:
                message = (
                    f"it is trained in eval mode from the start. {_effects(changed, evidence)} "
                    "Unless you mean that, call train() first."
                )
                # A new BatchNorm has no statistics to keep, so it does not normalize at all.
                norms = {name for name in changed if evaluating[name] == "batch statistics"}
                is_unfitted = self.run.is_new and not norms.isdisjoint(owners)
                self._samples[optimizer] += is_unfitted
                is_certain = self._samples[optimizer] >= _SAMPLES or not is_unfitted
                found.append(Suspicion(place or "model", message, is_certain, not is_unfitted))
        return max(found, key=lambda each: (not each.is_note, each.certain), default=None)


def _effects(names: Sequence[str], evidence: Evidence) -> str:
    sentences = []
    for effect, words in (("dropout", "is off"), ("batch statistics", "are not used or updated")):
        if places := [name or "model" for name in names if evidence.evaluating[name] == effect]:
            sentences.append(f"{effect.capitalize()} {words} in {listed(places)}.")
    return " ".join(sentences)
