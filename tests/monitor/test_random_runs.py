"""Both promises, on seeded random draws of model, front end, precision, window and probes."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.loops import (
    FRONTS,
    Recipe,
    assert_same_bits,
    batches_of,
    cnn,
    every_probe,
    mlp,
    reference,
    train,
)
from tests.support.oracle import assert_gradients, assert_weights, sampled


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(4, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(20, 3))


def tied():
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 6), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    return model


MODELS = [(mlp, (6,)), (cnn, (1, 8, 8)), (Recurrent, (5, 4)), (transformer, (5, 4)), (tied, (6,))]
PRECISIONS = [{}, {"bf16": True}, {"init_scale": 2.0**8}, {"init_scale": 2.0**19}]
OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    partial(torch.optim.AdamW, lr=0.001),
    partial(torch.optim.Adam, lr=0.001, fused=True),
]


# Findings, and probes that do not fit the drawn model, are not what is tested. Failures are.
@pytest.mark.filterwarnings(r"ignore:(?!.* failed \():layerscope.errors.LayerscopeWarning")
@pytest.mark.parametrize("seed", range(30))
def test_true_and_harmless(seed):
    draw = random.Random(seed)
    front, every = draw.choice(FRONTS), draw.randint(1, 3)
    model, shape = draw.choice(MODELS)
    recipe = Recipe(
        model,
        partial(batches_of, shape, draw.randint(4, 7)),
        draw.choice(OPTIMIZERS),
        epochs=draw.randint(1, 2),
        accumulate=draw.randint(1, 3),
        clip=draw.choice([None, 0.1]),
        **draw.choice(PRECISIONS),
    )

    after_clipping = seed % 4 == 0

    def probes(namespace):
        gradients, weights, *others = every_probe(namespace, every)
        gradients.after_clipping = after_clipping
        (steps,) = (each for each in others if each.kind == "steps")
        others.remove(steps)
        return [gradients, weights, steps, *draw.sample(others, draw.randint(0, len(others)))]

    watched, plain = train(front, recipe, probes), reference(recipe)

    assert_same_bits(watched, plain)
    truths = sampled(front, plain.truths, every)
    if not after_clipping:
        assert_gradients(watched.sink, truths)
    totals, norms = map(watched.sink.scalars, ("gradient_norm/total", "steps/gradient_norm"))
    updates = {x: each for x, each in sampled(front, plain.truths, 1).items() if not each.skipped}
    assert list(norms) == list(updates)
    for x, truth in updates.items():
        given = (truth.clipped if after_clipping else truth.gradients).values()
        assert norms[x] == pytest.approx(np.sqrt(sum(np.sum(each**2) for each in given)), rel=1e-5)
        if x in truths:
            assert totals[x] == pytest.approx(norms[x], rel=1e-6)
    assert_weights(watched.sink, truths)
