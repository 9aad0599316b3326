"""What modules return and get back, read the slow way from a run with no layerscope in it."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from tests.support.loops import reference, x_of
from tests.support.oracle import assert_histogram


def array(tensor):
    return tensor.detach().double().numpy().copy()


@dataclass
class Seen:
    """One step's arrays by name, one for each call."""

    outputs: dict = field(default_factory=lambda: defaultdict(list))
    gradients: dict = field(default_factory=lambda: defaultdict(list))

    def note(self, name, tensor, scale=1.0):
        """Returns a copy to go on with, so that nothing changes `tensor` in place."""
        self.outputs[name].append(array(tensor))
        if tensor.requires_grad:
            tensor.register_hook(lambda g: self.gradients[name].append(array(g) / scale))
        return tensor.clone()


def true_steps(front, recipe):
    """By x-value, what the leaves of a model with plain outputs saw in each step."""
    batches, build = [], recipe.build

    def build_with_hooks():
        model, _, scaler, _ = built = build()

        def hook_for(name):
            def hook(module, inputs, output):
                return batches[-1].note(name, output, scaler.get_scale() if scaler else 1.0)

            return hook

        model.register_forward_pre_hook(lambda *_: batches.append(Seen()))
        for name, module in model.named_modules():
            if not list(module.children()):
                module.register_forward_hook(hook_for(name))
        return built

    recipe.build = build_with_hooks
    truths, steps, start = reference(recipe).truths, {}, 0
    del recipe.build
    for index, truth in enumerate(truths):
        step = steps[x_of(front, index, truth)] = Seen()
        for batch in batches[start : truth.iteration]:
            for mine, theirs in zip(vars(step).values(), vars(batch).values(), strict=True):
                for name, arrays in theirs.items():
                    mine[name] += arrays
        start = truth.iteration
    return steps


def joined(arrays):
    return np.concatenate([np.ravel(array(a) if torch.is_tensor(a) else a) for a in arrays])


def assert_calls(summary, arrays, rel=1e-5):
    """Moments are exact. Of several calls, a value near an edge may be in the next bin."""
    values = joined(arrays)
    finite = values[np.isfinite(values)]
    assert (summary.numel, summary.finite) == (values.size, finite.size)
    assert summary.norm == pytest.approx(np.linalg.norm(finite), rel=rel, abs=0)
    size = np.abs(finite).max()
    assert summary.mean == pytest.approx(finite.mean(), abs=rel * size)
    assert summary.std == pytest.approx(finite.std(), abs=rel * size)
    assert (summary.min, summary.max) == pytest.approx((finite.min(), finite.max()), abs=rel * size)
    near = (summary.edges[1] - summary.edges[0]) / 4 / size if len(arrays) > 1 and size else 0
    assert_histogram(summary.counts, summary.edges, values, rel + near)


def assert_step(sink, x, seen, kinds=("activations", "activation_gradients"), rel=1e-5):
    """The sink has these histograms at `x`, and no others of their kinds."""
    for kind, expected in zip(kinds, (seen.outputs, seen.gradients), strict=True):
        tags = {tag for tag in sink.tags() if tag.startswith(f"{kind}/") and x in sink.steps(tag)}
        finite = {name: a for name, a in expected.items() if np.isfinite(joined(a)).any()}
        assert tags == {f"{kind}/{name}" for name in finite}
        for name, arrays in finite.items():
            assert_calls(sink.histograms(f"{kind}/{name}")[x], arrays, rel)
