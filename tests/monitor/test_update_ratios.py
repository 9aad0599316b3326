"""The update ratio covers the update alone, and misses no weight that has moved."""

import pytest
import torch
from torch import nn

import layerscope
from layerscope import probes
from tests.support.loops import batches_of, mlp
from tests.support.memory_sink import MemorySink


def ratio(weight, before):
    return ((weight.detach().double() - before).norm() / before.double().norm()).item()


def watch(model, sink, optimizer=None):
    return layerscope.watch(model, optimizer, probes.WeightStats(every_n_steps=1), sink)


@pytest.mark.parametrize("is_given", [False, True])
def test_weights_that_are_loaded_after_the_update_are_no_part_of_it(is_given):
    model, sink, expected = mlp(), MemorySink(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, sink, optimizer if is_given else None) as monitor:
        for step, (x, _) in enumerate(batches_of((6,), 3)):
            before = model[0].weight.detach().clone()
            model(x).square().mean().backward()
            optimizer.step()
            expected[step] = ratio(model[0].weight, before)
            model.load_state_dict(mlp().state_dict())
            if is_given:
                monitor.step()
    assert sink.scalars("update_ratio/0.weight") == pytest.approx(expected)


@pytest.mark.parametrize("way", ["alone", "counted", "beside an optimizer"])
def test_weights_that_a_hook_updates_in_backward(way):
    model, sink, expected, losses = mlp(), MemorySink(), {}, {}

    def update(parameter):
        parameter.data -= 0.1 * parameter.grad
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    optimizer = torch.optim.SGD(model.parameters(), 0.01) if "optimizer" in way else None
    with watch(model, sink, optimizer) as monitor:
        for step, (x, _) in enumerate(batches_of((6,), 3)):
            before, loss = model[0].weight.detach().clone(), model(x).square().mean()
            loss.backward()
            expected[step], losses[step] = ratio(model[0].weight, before), loss.item()
            if optimizer:
                optimizer.step()
            if way != "alone":
                monitor.step()
    assert sink.scalars("update_ratio/0.weight") == pytest.approx(expected)
    assert {frame.step: frame.loss for frame in sink.frames if frame.loss} == losses


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(100_000, 16))

    def forward(self, rows):
        return self.weight[rows]


@pytest.mark.parametrize(
    ("make", "decay", "rows"),
    [
        (lambda: nn.Embedding(100_000, 16, sparse=True), 0.0, 32),
        (lambda: nn.Embedding(100_000, 16), 0.0, 32),
        (lambda: nn.Embedding(100_000, 16), 1e-4, 32),
        (lambda: nn.Embedding(100_000, 16), 0.0, 60_000),
        (Table, 0.0, 32),
    ],
)
def test_a_large_embedding(make, decay, rows):
    torch.manual_seed(0)
    model, sink, expected = nn.Sequential(make(), nn.Linear(16, 1)), MemorySink(), {}
    optimizer = torch.optim.SGD(model.parameters(), 1.0, weight_decay=decay)
    with watch(model, sink):
        for step in range(2):
            before = model[0].weight.detach().clone()
            model(torch.randint(100_000, (rows,)).repeat(2)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            expected[step] = ratio(model[0].weight, before)
    assert sink.scalars("update_ratio/0.weight") == pytest.approx(expected, rel=0.03)
