"""Which passes count, where the loop drops a batch or throws its gradients away."""

from contextlib import suppress

import pytest
import torch
from torch import nn

import layerscope
from layerscope import probes
from layerscope.hooks.handles import Hooks
from layerscope.hooks.model_hooks import ModelHooks
from layerscope.hooks.subscription import Listener
from tests.support.memory_sink import MemorySink

STYLES = ["root", "parts", "frozen root", "frozen parts"]
FAULTS = ["head", "between", "loss", "backward"]
ERRORS = [(style, fault) for style in STYLES for fault in FAULTS]
ERRORS.remove(("frozen parts", "between"))  # just like a frozen backbone called on two views


class Head(nn.Linear):
    fault = None

    def forward(self, x):
        if self.fault == "head":
            raise torch.OutOfMemoryError
        return super().forward(x)


class Net(nn.Module):
    """Its layers pass their input on, so each value tells which batch it is from."""

    def __init__(self, style):
        super().__init__()
        self.style = style
        self.body, self.head = nn.Linear(1, 1, bias=False), Head(1, 1, bias=False)
        for parameter in self.parameters():
            nn.init.ones_(parameter)

    def forward(self, x):
        with torch.set_grad_enabled("frozen" not in self.style):
            x = self.body(x)
        if self.head.fault == "between":
            raise torch.OutOfMemoryError
        return self.head(x)

    def loss(self, batch, fault=None):
        self.head.fault, x = fault, torch.full((2, 1), float(batch))
        output = self(x) if "root" in self.style else self.forward(x)
        if fault == "loss":
            raise torch.OutOfMemoryError
        if fault == "backward":
            self.head.weight.register_hook(self._fail)
        return output.sum()

    def _fail(self, gradient):
        if self.head.fault == "backward":
            raise torch.OutOfMemoryError


class Heard(Listener):
    def __init__(self):
        self.calls = []

    def output(self, name, inputs, output):
        self.calls.append((name, int(output[0])))

    def absorb(self, later):
        self.calls += later.calls


class Loop:
    """Tells the hooks what a monitor would. One reader puts its passes together, and one not."""

    def __init__(self, style):
        self.model = Net(style)
        self.hooks = ModelHooks(self.model)
        self.readers = self.hooks.subscribe(Heard), self.hooks.subscribe(Heard, Heard.absorb)
        for reader in self.readers:
            self.hooks.watch(reader, dict(self.model.named_children()))

    def backward(self, loss, **options):
        try:
            loss.backward(**options)
        except torch.OutOfMemoryError:
            self.hooks.passes.backward_ended()
            self.hooks.passes.drop()
            raise
        self.hooks.passes.backward_ended()

    def train(self, *batches, fault=None):
        for batch in batches:
            with suppress(torch.OutOfMemoryError):
                self.backward(self.model.loss(batch, fault))

    def assert_counted(self, *batches):
        self.hooks.stop_listening()
        expected = [(name, batch) for name in ("body", "head") for batch in batches]
        for reader in self.readers:
            assert sorted(call for heard in reader.take() for call in heard.calls) == expected


@pytest.mark.parametrize(("style", "fault"), ERRORS)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_batch_that_raised_does_not_count(style, fault, place):
    loop = Loop(style)
    for batch in range(3):
        loop.train(batch, fault=fault if batch == place else None)
        loop.hooks.passes.keep()
    loop.assert_counted(*sorted({0, 1, 2} - {place}))


@pytest.mark.parametrize("style", STYLES)
def test_thrown_away_gradients_take_their_passes_along_but_not_the_next(style):
    loop = Loop(style)
    loop.train(1, 2, 3)
    loop.hooks.passes.keep()
    loop.train(4, 5, 6)
    loss = loop.model.loss(7)
    loop.hooks.passes.drop()
    loop.backward(loss)
    loop.train(8, 9)
    loop.hooks.passes.keep()
    loop.hooks.passes.drop()
    loop.assert_counted(1, 2, 3, 7, 8, 9)


@pytest.mark.parametrize("style", STYLES)
def test_a_dropped_pass_counts_if_another_backward_pass_reaches_it(style):
    loop = Loop(style)
    loss = loop.model.loss(1)
    loop.backward(loss, retain_graph=True)
    loop.hooks.passes.drop()
    loop.backward(loss)
    loop.assert_counted(1)


@pytest.mark.parametrize("style", STYLES)
def test_a_pass_before_a_dropped_backward_pass_does_not_count(style):
    loop = Loop(style)
    loop.model.loss(1)
    loop.backward(torch.ones((), requires_grad=True))
    loop.hooks.passes.drop()
    loop.assert_counted()


@pytest.mark.parametrize("style", STYLES)
def test_what_follows_the_last_update_can_be_left_to_the_next_step(style):
    loop = Loop(style)
    loop.train(1, 2)
    loop.hooks.passes.keep()
    loop.train(3, 4)
    loss = loop.model.loss(5)
    loop.hooks.end_at_last_update()
    loop.backward(loss)
    loop.assert_counted(1, 2)


@pytest.mark.parametrize("style", STYLES)
def test_several_passes_may_share_one_backward_pass(style):
    loop = Loop(style)
    loop.backward(sum(loop.model.loss(batch) for batch in range(4)))
    loop.assert_counted(0, 1, 2, 3)


@pytest.mark.parametrize("style", STYLES)
def test_the_latest_pass_counts_in_a_step_that_skipped_its_backward_pass(style):
    loop = Loop(style)
    loop.model.loss(1)
    loop.model.loss(2)
    loop.assert_counted(2)


@pytest.mark.parametrize("style", STYLES)
def test_nothing_is_heard_and_no_hook_is_left_after_the_stop(style):
    loop = Loop(style)
    loop.train(1)
    loop.hooks.stop_listening()
    loop.hooks.watch(loop.hooks.subscribe(Heard), {"body": loop.model.body})
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in loop.model.modules())
    loop.train(2)
    loop.assert_counted(1)


def test_the_calls_of_a_recurrent_cell_stay_one_pass():
    model = Net("parts")
    hooks = ModelHooks(model)
    reader = hooks.subscribe(Heard)
    hooks.watch(reader, {"body": model.body})
    for batch in (1, 2):  # the first is given up
        state = torch.full((2, 1), float(batch))
        for _ in range(5):
            state = model.body(state)
    state.sum().backward()
    assert [heard.calls for heard in reader.take()] == [[("body", 2)] * 5]


def test_a_reader_that_fails_leaves_the_others_their_gradients():
    class Failing(Listener):
        def output(self, name, inputs, output):
            raise ValueError("a reader's own fault")

    class Gradients(Listener):
        def gradient(self, name, path, gradient):
            self.found = gradient.tolist()

    model = Net("root")
    hooks = ModelHooks(model)
    failing, working = hooks.subscribe(Failing), hooks.subscribe(Gradients)
    hooks.watch(failing, {"head": model.head})
    hooks.watch(working, {"head": model.head}, gradients=True)
    model.loss(1).backward()
    assert [heard.found for heard in working.take()] == [[[1.0], [1.0]]]
    with pytest.raises(ValueError, match="own fault"):
        failing.take()


@pytest.mark.parametrize(("style", "fault"), ERRORS)
def test_the_defaults_leave_an_error_as_it_is_and_its_batch_out(style, fault):
    model, sink = Net(style), MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with layerscope.watch(model, optimizer, sinks=sink) as monitor:
        with pytest.raises(torch.OutOfMemoryError):
            model.loss(1000, fault).backward()
        optimizer.zero_grad()
        loss = model.loss(3)
        loss.backward()
        optimizer.step()
        monitor.step(loss)
    assert sink.scalars("activation_std/body") == {0: 0.0}


def test_the_loop_can_track_a_tensor_after_its_update():
    model, sink = Net("root"), MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    with layerscope.watch(model, optimizer, [probes.ActivationStats()], sink) as monitor:
        model.loss(1).backward()
        optimizer.step()
        layerscope.track("weight", model.head.weight)
        monitor.step()
    assert sink.scalars("tracked_mean/weight") == {0: 0.5}


@pytest.mark.parametrize("change", ["add", "remove"])
def test_hooks_may_come_and_go_while_torch_handles_an_error(change):
    head, hooks = Head(1, 1), Hooks()
    head.fault, called = "head", []
    add = lambda *_: hooks.after(head, print)  # noqa: E731
    hooks.after(head, add if change == "add" else lambda *_: hooks.remove(), always=True)
    head.register_forward_hook(lambda *_: called.append("the user's"), always_call=True)
    with pytest.raises(torch.OutOfMemoryError):
        head(torch.ones(1))
    assert called == ["the user's"]
