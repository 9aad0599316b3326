"""What a comparison found, in the sentences that the page and the terminal share."""

import math

from layerscope.comparing.differences import Difference, gaps
from layerscope.comparing.overlap import is_occasional
from layerscope.comparing.pairs import RunPair
from layerscope.comparing.stages import StepStage, stage_of, tensor_in
from layerscope.errors import first_few
from layerscope.texts import counted

_ROUNDING = 1e-5
_VISIBLE = 0.01


def headline(pair: RunPair) -> str:
    if pair.first is None:
        where = " where they overlap" if left_out(pair) else ""
        return f"{pair.other.name} does not differ from {pair.reference.name}{where}"
    return f"{pair.other.name} leaves {pair.reference.name} at step {pair.first.step:,}"


def place(difference: Difference) -> str:
    return f"First in the {stage_of(difference.tag).name.lower().replace('_', ' ')}:"


def subject(difference: Difference) -> str:
    return tensor_in(difference.tag) or difference.tag


def evidence(pair: RunPair) -> list[str]:
    parting, measured = pair.parting, pair.measured
    within = f" within {pair.tolerance:g}" if pair.tolerance else ""
    if measured is None:
        steps = parting.all_steps
        return [
            f"All values agree{within}, in {counted(parting.series, 'tag')} and "
            f"{counted(len(steps), 'step')} from {steps[0]:,} to {steps[-1]:,}."
        ]
    ours, theirs = spelled(measured)
    values = (
        f"{ours} in {pair.reference.name} and {theirs} in {pair.other.name} ({change(measured)})"
    )
    of = f"The {measured.statistic} of " if measured.statistic else ""
    said = [f"{of}{measured.tag} is {values}."]
    if culprit := pair.culprit:
        said = [
            f"In {culprit.seen_in}, its norm went from {culprit.before:.4g} to {culprit.after:.4g} "
            f"in that step. That accounts for the gap in {measured.tag}, which is {values}."
        ]
    if (agreed := parting.agreed_at) is None:
        said.append("That is the first step that both runs recorded.")
    else:
        unseen = ", the last before it that both recorded" if agreed + 1 < measured.step else ""
        said.append(f"All values agree{within} up to step {agreed:,}{unseen}.")
    return [*said, *_breadth(pair, measured), *_causes(pair, measured), *_loss(pair)]


def _breadth(pair: RunPair, measured: Difference) -> list[str]:
    """Whether the first tensor is the only one; or if a total came first, the best lead."""
    if tensor_in(measured.tag) is None:
        if pair.culprit or not pair.layers:
            return []
        top = pair.layers[0]
        return [
            f"Single tensors are first seen to differ at step {top.step:,}, and "
            f"{top.tag} the most ({change(top)})."
        ]
    family = measured.tag.partition("/")[0] + "/"
    count, total = (
        sum(each.tag.startswith(family) and bool(tensor_in(each.tag)) for each in tagged)
        for tagged in (pair.parting.earliest, pair.overlap.keys)
    )
    verb = "differs" if count == 1 else "differ"
    return [f"At step {measured.step:,}, {count:,} of {total:,} tags under {family} {verb}."]


def _causes(pair: RunPair, measured: Difference) -> list[str]:
    """Where to look, said only if the stage before was compared in the same step."""
    stage, step, compared = stage_of(measured.tag), measured.step, pair.parting.steps
    if pair.tolerance:
        return []
    if measured.size < _ROUNDING and not pair.culprit:
        return ["So small a gap may be rounding. A tolerance, such as 1e-3, looks past that."]
    if stage in (StepStage.ACTIVATIONS, StepStage.LOSS) and step in compared[StepStage.WEIGHTS]:
        return ["The weights still agree: look at the batch, the random numbers and the model."]
    is_backward = stage in (StepStage.ACTIVATION_GRADIENTS, StepStage.GRADIENTS)
    if is_backward and step in compared[StepStage.LOSS]:
        return ["The loss still agrees: look at the backward pass, and at what is frozen."]
    return []


def _loss(pair: RunPair) -> list[str]:
    if (loss := pair.loss) is None:
        return []
    apart = loss.steps[gaps(loss.ours, loss.theirs) > max(_VISIBLE, pair.tolerance)]
    limit = f"{max(_VISIBLE, pair.tolerance) * 100:g}%"
    if not len(apart):
        return [f"The loss stays within {limit} throughout."]
    return [f"The loss is first more than {limit} apart at step {apart.min():,}."]


def spelled(difference: Difference) -> tuple[str, str]:
    """Both values, with enough digits to tell them apart."""
    ours, theirs = (math.nan if value is None else value for value in difference.values)
    digits = next((n for n in range(4, 17) if f"{ours:.{n}g}" != f"{theirs:.{n}g}"), 17)
    return f"{ours:.{digits}g}", f"{theirs:.{digits}g}"


def change(difference: Difference) -> str:
    ours, theirs = difference.values
    if ours is None or theirs is None or not math.isfinite(difference.size):
        return "not finite"
    if ours == 0:
        return "from zero"
    ratio = theirs / ours
    return f"{ratio:.3g} times" if ratio >= 2 or ratio < 0.5 else f"{(ratio - 1) * 100:+.3g}%"


def left_out(pair: RunPair) -> list[str]:
    """What only one of the two runs has, and what both have but was not compared."""
    overlap, steps, said = pair.overlap, pair.parting.all_steps, []
    runs = pair.reference, pair.other
    for run, other, spare in zip(runs, runs[::-1], pair.parting.spare, strict=True):
        before, after = [s for s in spare if s < steps[0]], [s for s in spare if s > steps[-1]]
        for beyond in filter(None, (before, after)):
            span = f"Step {min(beyond):,}"
            if len(beyond) > 1:
                span = f"Steps {min(beyond):,} to {max(beyond):,}"
            said.append(f"{span}: only in {run.name}.")
        if inside := [f"{step:,}" for step in sorted(spare) if steps[0] <= step <= steps[-1]]:
            said.append(
                f"Values at {counted(len(inside), 'step')} that only {run.name} sampled: "
                f"{first_few(inside, 4)}."
            )
        own = [k.tag for k in run.series if k not in other.series and not is_occasional(k.tag)]
        if own:
            said.append(f"{counted(len(own), 'tag')} only in {run.name}: {_by_tensor(own)}.")
    if totals := [key.tag for key in overlap.partial_totals]:
        said.append(f"{first_few(totals, 3)}: the runs have summed over different tensors.")
    return said


def ignored(pair: RunPair) -> list[str]:
    tags = [key.tag for key in pair.overlap.ignored]
    return [f"Times, memory and ignored tags: {first_few(tags, 8)}."] if tags else []


def _by_tensor(tags: list[str]) -> str:
    """Many tags by their families and tensors, so that a few words cover them."""
    tensors = list(dict.fromkeys(filter(None, map(tensor_in, tags))))
    if len(tags) <= 4 or not tensors:
        return first_few(tags, 6)
    kinds = dict.fromkeys(f"{tag.partition('/')[0]}/*" if tensor_in(tag) else tag for tag in tags)
    return f"{first_few(list(kinds), 4)}; of the tensors {first_few(tensors, 4)}"
