"""`track` and `untrack`, for tensors and modules."""

import copy
import gc
import pickle
import weakref
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerscope
from layerscope import LayerscopeWarning, probes, track, untrack
from tests.support.activations import Seen, assert_step, true_steps
from tests.support.loops import FRONTS, Recipe, assert_same_bits, batches_of, mlp, train
from tests.support.memory_sink import MemorySink

KINDS = ("tracked", "tracked_gradients")


@pytest.fixture(autouse=True, scope="module")
def _no_other_monitor_is_open():
    """One that an earlier test has dropped unclosed tracks tensors until it is collected."""
    gc.collect()


@pytest.fixture(autouse=True)
def _no_marks_are_left():
    """A marked module that no monitor watches counts for all, for as long as it lives."""
    yield
    for name in ("module", "tensor", "loss"):
        untrack(name)


def clock(namespace=probes, period=1):
    """`track` is sampled when some probe is."""
    return [namespace.OptimizerStats(every_n_steps=period)]


@contextmanager
def watching(model, period=1):
    sink, optimizer = MemorySink(), torch.optim.SGD(model.parameters(), lr=0.0)
    with layerscope.watch(model, optimizer, clock(period=period), sink) as monitor:

        def step():
            optimizer.step()
            monitor.step()

        yield monitor, sink, step


def tracked_tags(sink):
    return {tag for tag in sink.tags() if tag.startswith("tracked")}


class Net(nn.Module):
    """The oracle finds the tensor as the output of `tensor`, which `track` never sees."""

    def __init__(self, marks=True, reentrant=None, **options):
        super().__init__()
        self.mark = partial(track, **options) if marks else lambda name, x: x
        self.stem, self.tensor, self.head = nn.Linear(6, 6), nn.Identity(), nn.Linear(6, 3)
        self.module = self.mark("module", nn.Linear(6, 6))
        self.reentrant = reentrant

    def block(self, x):
        return self.mark("tensor", self.tensor(self.module(x).relu_() * 2)).mul_(0.5)

    def forward(self, x):
        hidden = self.stem(x)
        for _ in range(2):
            if self.reentrant is None:
                hidden = self.block(hidden)
            else:
                hidden = checkpoint(self.block, hidden, use_reentrant=self.reentrant)
        return self.head(hidden.mean(1))


def recipe(model=Net, **options):
    return Recipe(model, lambda: batches_of((2, 6)), accumulate=2, **options)


def truth(front, **options):
    steps = true_steps(front, recipe(partial(Net, marks=False), **options))
    for seen in steps.values():
        for found in seen.outputs, seen.gradients:
            del found["stem"], found["head"]
    return steps


@pytest.mark.parametrize("init_scale", [None, 512.0])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("front", FRONTS)
def test_values_and_unscaled_gradients_are_true(front, reentrant, init_scale):
    marked = recipe(partial(Net, reentrant=reentrant), init_scale=init_scale)
    watched = train(front, marked, clock)
    for x, seen in truth(front, init_scale=init_scale).items():
        assert_step(watched.sink, x, seen, KINDS)
    assert watched.monitor.tracked == {}
    assert watched.sink.notes() == ""
    plain = recipe(partial(Net, False, reentrant), init_scale=init_scale)
    assert_same_bits(train(front, plain, None), watched)


@pytest.mark.parametrize("direction", ["forward", "backward", "all"])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("front", FRONTS)
def test_direction_and_keep(front, reentrant, direction):
    model = partial(Net, reentrant=reentrant, direction=direction, keep=True)
    watched = train(front, recipe(model, init_scale=512.0), clock)
    x, seen = truth(front, init_scale=512.0).popitem()
    outputs = seen.outputs if direction != "backward" else {}
    gradients = seen.gradients if direction != "forward" else {}
    assert_step(watched.sink, x, Seen(outputs, gradients), KINDS)

    assert set(watched.monitor.tracked) == {"module", "tensor"}
    for name, kept in watched.monitor.tracked.items():
        # Of a pass's two calls, the gradient of the last comes first.
        for tensor, found, index in (kept.value, outputs, -1), (kept.gradient, gradients, -2):
            if found:
                assert not tensor.requires_grad
                np.testing.assert_array_equal(tensor.double().numpy(), found[name][index])
            else:
                assert tensor is None


@pytest.mark.parametrize("how", ["eval no_grad", "eval", "no_grad", "train"])
@pytest.mark.parametrize("front", FRONTS)
def test_validation_does_not_mix_in(front, how):
    def validate(model, _):
        with torch.set_grad_enabled("no_grad" not in how):
            model.train("eval" not in how)(torch.full((7, 2, 6), 100.0))
        model.train()

    sink = train(front, recipe(before_batch=validate), clock).sink
    for x, seen in truth(front).items():
        assert_step(sink, x, seen, KINDS)


@pytest.mark.parametrize("how", ["eval no_grad", "eval", "no_grad"])
def test_validation_does_not_mix_in_where_only_tensors_are_tracked(how):
    model, x = Net(), torch.randn(4, 2, 6)
    untrack("module")
    with watching(model) as (_, sink, step):
        for _ in range(2):
            with torch.set_grad_enabled("no_grad" not in how):
                model.train("eval" not in how)(x[:1])
            model.train()(x).sum().backward()
            step()
    assert [s.numel for s in sink.histograms("tracked/tensor").values()] == [2 * x.numel()] * 2


def test_tensors_of_the_loop_itself():
    model, x = nn.Linear(2, 1, bias=False), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    with watching(model) as (_, sink, step):
        assert track("input", x) is x
        track("weight", model.weight)
        loss = track("total", model(x).sum())
        (3 * loss).backward()
        with torch.no_grad():
            track("labels", torch.tensor([1, 5]))
        step()
    outputs = {"input": [x], "weight": [model.weight], "total": [loss], "labels": [[1.0, 5.0]]}
    assert_step(sink, 0, Seen(outputs, {"weight": [[12.0, 18.0]], "total": [[3.0]]}), KINDS)
    assert sink.scalars("tracked_mean/input") == {0: 2.5}
    assert sink.scalars("tracked_gradient_std/weight") == {0: 3.0}
    assert not model.weight._backward_hooks


def test_only_sampled_steps_look_at_a_tensor():
    model, hooked = nn.Linear(2, 1), []
    track("tensor", model.weight)  # with no monitor
    with watching(model, period=3) as (_, sink, step):
        for _ in range(6):
            hooked.append(bool(track("tensor", model.weight)._backward_hooks))
            step()
    assert sink.steps("tracked/tensor") == [0, 2, 5]
    assert hooked == [True, False, True, False, False, True]


def test_no_probe_is_needed():
    model, sink = Net(), MemorySink()
    with layerscope.watch(model, probes=[], sinks=sink) as monitor:
        model(torch.randn(4, 2, 6)).sum().backward()
        monitor.step()
    assert {"tracked/module", "tracked_gradients/tensor"} <= sink.tags()


def test_a_module_with_a_structured_output_and_a_loss_outside_the_model():
    model, x = nn.ModuleDict({"rnn": track("module", nn.GRU(6, 5))}), torch.randn(3, 2, 6)
    criterion = track("loss", nn.MSELoss())
    with watching(model) as (_, sink, step):
        output, hidden = model["rnn"](x)
        (loss := criterion(output, torch.zeros_like(output))).backward()
        step()
    outputs = {"module": [output], "module/1": [hidden], "loss": [loss]}
    assert_step(sink, 0, Seen(outputs, {"module": [output / 15], "loss": [[1.0]]}), KINDS)


def test_marking_and_untracking_in_mid_run():
    model, x = mlp(), torch.randn(4, 6)
    with watching(model) as (monitor, sink, step):
        for index in range(5):
            if index in (1, 4):
                assert track("module", model[1], keep=True) is model[1]
            model(x).sum().backward()
            if index == 2:
                assert "module" in monitor.tracked
                untrack("module")
                assert monitor.tracked == {}
            step()
    assert sink.steps("tracked/module") == sink.steps("tracked_gradients/module") == [1, 4]


def test_marking_twice_counts_once_and_the_new_options_hold_from_the_next_step():
    model = mlp()
    track("module", model[0])
    with watching(model) as (_, sink, step):
        for _ in range(2):
            track("module", model[0], "forward")
            model(torch.randn(4, 6)).sum().backward()
            step()
    assert [summary.numel for summary in sink.histograms("tracked/module").values()] == [32, 32]
    assert sink.steps("tracked_gradients/module") == [0]


@pytest.mark.parametrize("name", ["module", "tensor"])
def test_each_monitor_sees_its_own_model(name):
    def made(width):
        class Own(nn.Linear):
            def forward(self, x):
                return track("tensor", super().forward(x))

        return nn.Sequential(track("module", Own(2, width)))

    models = [made(3), made(5)]
    with watching(models[0]) as first, watching(models[1]) as second:
        for model in models:
            model(torch.ones(1, 2)).sum().backward()
        first[2](), second[2]()
    assert [one[1].histograms(f"tracked/{name}")[0].numel for one in (first, second)] == [3, 5]


def test_a_model_whose_monitor_starts_later_is_not_taken_for_a_loss():
    other = nn.Sequential(track("module", nn.Linear(2, 3)))
    with watching(mlp()) as (_, sink, step), watching(other):
        other(torch.ones(1, 2)).sum().backward()
        step()
    assert not tracked_tags(sink)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_marked_module_logs_nothing(duplicate):
    model = nn.Sequential(track("module", nn.Linear(2, 3)))
    with watching(model) as (_, sink, step):
        track("tensor", model[0].weight)
        twin = duplicate(model)
        twin(torch.ones(9, 2)).sum().backward()
        model(torch.ones(1, 2)).sum().backward()
        step()
    assert sink.histograms("tracked/module")[0].numel == 3
    assert sink.histograms("tracked_gradients/tensor")[0].numel == 6


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_whose_forward_tracks_a_tensor_logs_nothing(duplicate):
    model, x = Net(), torch.randn(4, 2, 6)
    with watching(model) as (_, sink, step):
        for _ in range(2):
            teacher = duplicate(model)
            with torch.no_grad():
                teacher(x[:1])
            teacher.requires_grad_(False)(x[:1])
            teacher.requires_grad_(True)(x[:1]).sum().backward()
            model(x).sum().backward()
            step()
    assert [s.numel for s in sink.histograms("tracked/tensor").values()] == [2 * x.numel()] * 2


def test_layerscopes_own_runs_of_the_model_are_not_tracked():
    sink = train("watch", recipe(), lambda p: p.defaults(1, erf=True)).sink
    assert "model/summary" in sink.tags()
    for x, seen in truth("watch").items():
        assert_step(sink, x, seen, KINDS)


@pytest.mark.parametrize("keep", [False, True])
def test_neither_a_tensor_nor_a_module_is_held(keep):
    model = nn.Linear(2, 2)
    module = weakref.ref(track("module", nn.ReLU()))
    with watching(model) as (monitor, _, step):
        output = track("tensor", model(torch.ones(1, 2)), keep=keep)
        output.sum().backward()
        alive = [module, weakref.ref(output), weakref.ref(output.untyped_storage())]
        del output
        assert [ref() for ref in alive] == [None] * 3
        step()
    assert list(monitor.tracked) == ["tensor"] * keep


def test_a_long_window_keeps_few_copies():
    model, x = nn.Sequential(track("module", nn.Linear(2, 977), keep=True)), torch.ones(1, 2)
    with watching(model) as (_, sink, step):
        for _ in range(40):
            model(x).sum().backward()
        assert sum(type(t) is torch.Tensor and t.numel() == 977 for t in gc.get_objects()) <= 5
        step()
    assert sink.histograms("tracked/module")[0].numel == 40 * 977


def test_a_module_that_cannot_be_seen_is_reported():
    model = nn.ModuleDict({"used": nn.Linear(2, 2), "spare": track("loss", nn.ReLU())})
    model["scripted"] = track("module", torch.jit.script(nn.Tanh()))
    with watching(model) as (_, sink, step):
        model["scripted"](model["used"](torch.ones(1, 2))).sum().backward()
        with pytest.warns(LayerscopeWarning, match="'module' is not measured.*TorchScript"):
            step()
    assert "no training call of 'loss'" in sink.notes()
    assert not tracked_tags(sink)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (("", torch.ones(1)), "name"),
        ((torch.ones(1), "swapped"), "name"),
        (("a", [1.0]), "x must be a tensor"),
        (("a", torch.ones(1), "both"), "direction"),
        (("a", nn.ReLU(), "all", "yes"), "keep"),
    ],
)
def test_a_wrong_argument_is_named(arguments, named):
    with pytest.raises((TypeError, ValueError), match=named):
        track(*arguments)
