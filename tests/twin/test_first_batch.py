import pytest
import torch
from torch import nn

from layerscope.twin.first_batch import FirstBatch


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), nn.Linear(4, 2)
        self.criterion = nn.MSELoss()


class Whole(Parts):
    def forward(self, x, scale=1.0):
        return self.head(self.body(x)) * scale


def hook_count(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def test_the_first_training_call_is_kept_as_it_was_made():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2))
    capture = FirstBatch(model)
    with torch.no_grad():
        model(torch.zeros(1, 3))
    model(input=torch.full((2, 3), -1.0))
    assert hook_count(model) == 0
    model(torch.ones(3, 3))
    example = capture.take(can_run=True)
    assert example.forward is model
    assert example.args == ()
    assert example.kwargs["input"].tolist() == [[-1] * 3] * 2


def test_a_validation_call_serves_where_no_other_came():
    model = Whole()
    capture = FirstBatch(model)
    with torch.no_grad():
        model(torch.zeros(1, 3), 2.0)
    assert capture.take(can_run=False).args[1] == 2.0
    assert hook_count(model) == 0


@pytest.mark.parametrize(("can_run", "has_gap"), [(True, True), (False, True), (True, False)])
def test_forward_is_tried_only_where_a_replay_has_gaps_and_that_is_allowed(can_run, has_gap):
    model, inputs = Whole(), torch.randn(2, 3)
    capture = FirstBatch(model)
    hidden = model.body(inputs)
    expected = model.head(hidden * 1 if has_gap else hidden)
    example = capture.take(can_run=can_run)
    assert torch.equal(example.forward(*example.args), expected)
    assert (example.forward is model) == (can_run and has_gap)


def test_a_model_without_forward_is_replayed_with_or_without_its_loss():
    model, inputs, targets = Parts(), torch.randn(2, 3), torch.randn(2, 2)
    capture = FirstBatch(model)
    loss = model.criterion(model.head(model.body(inputs)), targets)
    example = capture.take(can_run=True)
    assert torch.equal(example.forward(inputs + 1), model.head(model.body(inputs + 1)))
    assert torch.equal(example.with_loss(), loss)
    assert not example.has_gaps


def test_with_no_call_seen_there_is_only_the_first_batch():
    capture = FirstBatch(Whole())
    capture.see_batch(torch.ones(2, 3))
    capture.see_batch(torch.zeros(2, 3))
    example = capture.take(can_run=True)
    assert example.forward is None
    assert torch.equal(example.batch, torch.ones(2, 3))


def test_a_twin_has_the_buffers_from_before_the_batch():
    model = nn.BatchNorm1d(1, momentum=1.0)
    capture = FirstBatch(model)
    model(torch.tensor([[1.0], [3.0]]))
    with capture.take(can_run=True).twins(model).make() as twin:
        assert (twin.model.running_mean.item(), model.running_mean.item()) == (0, 2)


@pytest.mark.parametrize("kind", [Whole, Parts])
def test_a_twin_runs_under_the_autocast_of_the_first_batch(kind):
    model, inputs = kind(), torch.randn(2, 3)
    capture = FirstBatch(model)
    with torch.autocast("cpu"):
        expected = model(inputs) if kind is Whole else model.head(model.body(inputs))
    example = capture.take(can_run=True)
    with example.twins(model).make() as twin:
        found = twin.copy(example.forward)(*example.args)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_failure_waits_for_take_and_spares_the_step(monkeypatch):
    monkeypatch.setattr("layerscope.twin.copying.MOST_OBJECTS", 10)
    model = nn.Identity()
    capture, batch = FirstBatch(model), [[index] for index in range(20)]
    assert model(batch) is batch
    with pytest.raises(ValueError, match="more than 10 Python objects"):
        capture.take(can_run=True)
