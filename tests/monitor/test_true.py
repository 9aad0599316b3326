"""Each front end records what the optimizer saw, as a loop without layerscope computes it."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.loops import FRONTS, Recipe, batches_of, mlp, reference, train
from tests.support.oracle import assert_gradients, assert_summary, assert_weights, sampled

pytestmark = pytest.mark.parametrize("front", FRONTS)

FUSED = partial(torch.optim.Adam, lr=0.01, fused=True)


def bag():
    return nn.Sequential(nn.EmbeddingBag(50, 5, sparse=True), nn.Linear(5, 3))


def tokens():
    return [(inputs.abs().mul(10).long(), labels) for inputs, labels in batches_of((4,))]


def thaw(model, iteration):
    model[0].requires_grad_(2 <= iteration < 4)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.inner, self.reentrant = nn.Linear(6, 6), mlp(), reentrant

    def forward(self, x):
        return checkpoint(self.inner, self.first(x), use_reentrant=self.reentrant)


RECIPES = {
    "plain": Recipe(epochs=2),
    "short last window": Recipe(accumulate=4, epochs=3),
    "clipped": Recipe(clip=0.05, accumulate=2),
    "bf16": Recipe(bf16=True),
    "scaled": Recipe(init_scale=2.0**10, accumulate=2),
    "scaled and clipped": Recipe(init_scale=2.0**10, clip=0.05),
    "scaled and fused": Recipe(init_scale=2.0**10, optimizer=FUSED),
    "overflow": Recipe(init_scale=2.0**20, accumulate=2, epochs=3),
    "overflow and fused": Recipe(init_scale=2.0**20, optimizer=FUSED, epochs=2),
    "sparse": Recipe(model=bag, data=tokens, accumulate=2),
    "lazy": Recipe(model=lambda: nn.Sequential(nn.LazyLinear(5), nn.LazyLinear(3)), clip=0.05),
    "frozen and thawed": Recipe(before_batch=thaw, clip=0.05),
    "reentrant checkpoint": Recipe(model=lambda: Checkpointed(True), clip=0.05),
    "checkpoint": Recipe(model=lambda: Checkpointed(False), clip=0.05),
}


@pytest.mark.parametrize("case", RECIPES)
def test_gradients_weights_and_loss(front, case):
    recipe = RECIPES[case]
    expected = sampled(front, reference(recipe).truths, 2)

    def probes(p):
        return [p.GradientHistograms(every_n_steps=2), p.WeightStats(every_n_steps=2)]

    sink = train(front, recipe, probes).sink

    assert_gradients(sink, expected)
    assert_weights(sink, expected)
    losses = {frame.step: frame.loss for frame in sink.frames if frame.loss is not None}
    assert losses == pytest.approx({x: truth.loss for x, truth in expected.items()}, rel=1e-5)
    if recipe.init_scale:
        assert sink.scalars("loss_scale") == {x: truth.scale for x, truth in expected.items()}
        assert sink.scalars("step_skipped") == {x: t.skipped for x, t in expected.items()}
    if "overflow" in case:
        assert {truth.skipped for truth in expected.values()} == {True, False}


@pytest.mark.parametrize("case", ["clipped", "scaled and clipped", "scaled and fused", "overflow"])
def test_after_clipping(front, case):
    expected = sampled(front, reference(RECIPES[case]).truths, 1)
    outcome = train(
        front, RECIPES[case], lambda p: [p.GradientHistograms(every_n_steps=1, after_clipping=True)]
    )
    assert_gradients(outcome.sink, expected, "clipped")
    if "clipped" in case:
        assert max(outcome.sink.scalars("gradient_norm/total").values()) <= 0.05


def test_log_scale_undoes_the_loss_scale(front):
    x, truth = next(iter(sampled(front, reference(RECIPES["scaled"]).truths, 50).items()))
    sink = train(front, RECIPES["scaled"], lambda p: [p.GradientHistograms(scale="log")]).sink

    values = truth.gradients["0.weight"]
    assert_summary(sink.histograms("gradient_log10/0.weight")[x], np.log10(np.abs(values)), 1e-4)
    assert sink.scalars("gradient_norm/0.weight")[x] == pytest.approx(np.linalg.norm(values))
    assert "gradients/0.weight" not in sink.tags()


def test_group_depth_merges_by_module(front):
    x, truth = next(iter(sampled(front, reference(Recipe()).truths, 50).items()))
    sink = train(
        front,
        Recipe(),
        lambda p: [p.GradientHistograms(group_depth=1), p.WeightStats(group_depth=1)],
    ).sink

    def joined(arrays):
        return np.concatenate([arrays["2.weight"].ravel(), arrays["2.bias"]])

    assert {t for t in sink.tags() if t.startswith("gradients/")} == {"gradients/0", "gradients/2"}
    assert_summary(sink.histograms("gradients/2")[x], joined(truth.gradients))
    assert_summary(sink.histograms("parameters/2")[x], joined(truth.weights))
    change = np.linalg.norm(joined(truth.after) - joined(truth.weights))
    ratio = change / np.linalg.norm(joined(truth.weights))
    assert sink.scalars("update_ratio/2")[x] == pytest.approx(ratio)
