"""Readings follow the optimizer that really updates each parameter."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD

import layerscope
from layerscope import probes
from tests.support.loops import Truth, arrays, batches_of, mlp
from tests.support.memory_sink import MemorySink
from tests.support.oracle import assert_gradients, assert_weights


def each_step():
    kinds = probes.GradientHistograms, probes.WeightStats, probes.OptimizerStats
    return [kind(every_n_steps=1) for kind in kinds]


def run(model, given, update, steps=4, chosen=None):
    """`update(step, backward)` does the optimizers' work. Returns the sink and what was true."""
    sink, truths = MemorySink(), {}
    with layerscope.watch(model, given, chosen or each_step(), sink) as monitor:
        for step, (x, _) in enumerate(batches_of((6,), steps)):
            truth = truths[step] = Truth(step, 0.0, None, arrays(model), {})

            def backward(x=x, truth=truth):
                model.zero_grad()
                model(x).square().mean().backward()
                truth.gradients = arrays(model, lambda p: p.grad)

            update(step, backward)
            truth.after = arrays(model)
            monitor.step()
    return sink, truths


def assert_true(sink, truths):
    assert_gradients(sink, truths)
    assert_weights(sink, truths, rel=1e-4)


def test_a_replaced_optimizer_hands_on_its_tag_and_is_let_go():
    model = mlp()
    optimizers = [SGD(model.parameters(), 0.1)]
    first, sink = weakref.ref(optimizers[0]), MemorySink()
    with layerscope.watch(model, optimizers[0], each_step(), sink) as monitor:
        for step, (x, _) in enumerate(batches_of((6,), 4)):
            if step == 2:
                optimizers[0] = SGD(model.parameters(), 0.01)
            model(x).sum().backward()
            optimizers[0].step()
            monitor.step()
        gc.collect()
        assert first() is None
    assert sink.scalars("lr/0") == {0: 0.1, 1: 0.1, 2: 0.01, 3: 0.01}


def test_an_added_optimizer_gets_a_tag_of_its_own():
    model = mlp()
    body, head = SGD(model[0].parameters(), 0.1), SGD(model[2].parameters(), 0.2)

    def update(step, backward):
        backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-2)
        for optimizer in (body, head)[: 1 + (step > 1)]:
            optimizer.step()

    sink, truths = run(model, body, update)
    assert_weights(sink, truths, rel=1e-4)
    for step, truth in truths.items():
        norms = {name: np.linalg.norm(each) for name, each in truth.gradients.items()}
        used = [norm for name, norm in norms.items() if step > 1 or name.startswith("0.")]
        for name, norm in {**norms, "total": np.linalg.norm(used)}.items():
            assert sink.scalars(f"gradient_norm/{name}")[step] == pytest.approx(norm)
    assert (sink.steps("lr/0"), sink.scalars("lr/1.0")) == ([0, 1, 2, 3], {2: 0.2, 3: 0.2})


@pytest.mark.parametrize("given", [1, 2])
@pytest.mark.parametrize("take_turns", [False, True])
def test_two_optimizers_share_weights(given, take_turns):
    model = mlp()
    optimizers = [SGD(model.parameters(), 0.1), SGD(model.parameters(), 0.01)]

    def update(step, backward):
        backward()
        for optimizer in [optimizers[step % 2]] if take_turns else optimizers:
            optimizer.step()

    assert_true(*run(model, optimizers[:given], update))


def test_another_models_optimizer_is_no_concern():
    model = mlp()
    mine, other = SGD(model.parameters(), 0.1), SGD(mlp().parameters(), 0.2)
    sink, _ = run(model, mine, lambda _, backward: (backward(), other.step(), mine.step()))
    assert {tag for tag in sink.tags() if tag.startswith("lr/")} == {"lr/0"}


class Lookahead(torch.optim.Optimizer):
    """As most are written: without `Optimizer.__init__`, and so without hooks."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state
        self.slow = [p.detach().clone() for p in inner.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for fast, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
            fast.copy_(slow.lerp_(fast, 0.5))


class Sam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.base = SGD(self.param_groups, 0.1)

    @torch.no_grad()
    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        starts = [p.clone() for p in parameters]
        for p in parameters:
            p += 0.5 * p.grad
        with torch.enable_grad():
            closure()
        for p, start in zip(parameters, starts, strict=True):
            p.copy_(start)
        self.base.step()


def test_lookahead():
    model = mlp()
    optimizer = Lookahead(SGD(model.parameters(), 0.1))
    sink, truths = run(model, optimizer, lambda _, backward: (backward(), optimizer.step()))
    assert_true(sink, truths)
    assert sink.scalars("lr/0") == dict.fromkeys(range(4), 0.1)


def test_sam_moves_from_where_the_weights_stood():
    model = mlp()
    optimizer = Sam(model.parameters())
    sink, truths = run(model, optimizer, lambda _, backward: (backward(), optimizer.step(backward)))
    assert_true(sink, truths)
    assert {tag for tag in sink.tags() if tag.startswith("lr/")} == {"lr/0"}


def test_opacus():
    opacus = pytest.importorskip("opacus")
    model = mlp()
    wrapped, sink, norms = opacus.GradSampleModule(model), MemorySink(), {}
    private = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": 4}
    optimizer = opacus.optimizers.DPOptimizer(SGD(model.parameters(), 0.1), **private)
    with layerscope.watch(model, optimizer, probes.defaults(1), sink) as monitor:
        for step, (x, _) in enumerate(batches_of((6,), 2)):
            optimizer.zero_grad()
            wrapped(x).square().mean().backward()
            optimizer.step()
            norms[step] = model[0].weight.grad.norm().item()
            monitor.step()
    assert sink.scalars("gradient_norm/0.weight") == pytest.approx(norms)


@pytest.mark.parametrize("mode", ["given", "found", "counted"])
def test_optimizers_that_step_inside_backward(mode):
    model, twin, sink, truths = mlp(), mlp(), MemorySink(), {}
    twin.load_state_dict(model.state_dict())
    optimizers = {p: SGD([p], 0.1) for p in model.parameters()}

    def step_now(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step_now)
    given = list(optimizers.values()) if mode == "given" else None
    with layerscope.watch(model, given, probes.defaults(1), sink) as monitor:
        for step, (x, _) in enumerate(batches_of((6,), 3)):
            for each in (model, twin):
                each.zero_grad()
                each(x).square().mean().backward()
            truths[step] = Truth(step, 0.0, None, arrays(twin), arrays(twin, lambda p: p.grad))
            SGD(twin.parameters(), 0.1).step()
            truths[step].after = arrays(twin)
            if mode != "counted":
                monitor.step()
    assert_true(sink, truths)
    assert sink.steps("activation_gradients/0") == [0, 1, 2]


@pytest.mark.parametrize("rows", [10, 3000])
def test_a_resized_weight_has_no_ratio_and_the_others_keep_theirs(rows):
    model, sink = nn.Sequential(nn.Embedding(rows, 8), nn.Linear(8, 1)), MemorySink()
    optimizer, before = SGD(model.parameters(), 0.1), arrays(model)["1.weight"]
    with layerscope.watch(model, optimizer, probes.WeightStats(), sink) as monitor:
        model(torch.arange(rows)).square().mean().backward()
        model[0].weight.data, model[0].weight.grad = torch.randn(rows + 8, 8), None
        optimizer.step()
        monitor.step()
    ratio = np.linalg.norm(arrays(model)["1.weight"] - before) / np.linalg.norm(before)
    assert sink.scalars("update_ratio/1.weight") == {0: pytest.approx(ratio, rel=1e-4)}
    assert "update_ratio/0.weight" not in sink.tags()
    assert "0.weight changed its size" in sink.notes()


@pytest.mark.parametrize(
    ("keys", "rate"),
    [({"d": 0.5, "growth_rate": 2.0}, 0.05), ({"scheduled_lr": 0.03}, 0.03), ({"d": 7.0}, 0.1)],
    ids=["Prodigy", "schedule-free", "Adafactor's threshold"],
)
def test_optimizers_that_set_their_own_rate(keys, rate):
    model = mlp()
    optimizer = SGD([{"params": model.parameters(), **keys}], 0.1)
    update = lambda _, backward: (backward(), optimizer.step())  # noqa: E731
    sink, _ = run(model, optimizer, update, 1, [probes.OptimizerStats(), probes.StepRecorder()])
    assert sink.scalars("lr/0") == sink.scalars("steps/lr") == {0: pytest.approx(rate)}


def test_an_optimizer_that_keeps_no_rate_is_noted():
    model = mlp()
    optimizer = pytest.importorskip("transformers.optimization").Adafactor(model.parameters())
    sink, _ = run(model, optimizer, lambda _, backward: (backward(), optimizer.step()), steps=1)
    assert "has no lr" in sink.notes()


def test_a_wrapped_optimizers_state_counts_as_memory():
    model = mlp()
    optimizer = Sam(model.parameters())
    optimizer.base = SGD(optimizer.param_groups, 0.1, momentum=0.9)
    optimizer.base.param_groups[0]["momentum"] = 0.9
    update = lambda _, backward: (backward(), optimizer.step(backward))  # noqa: E731
    sink, _ = run(model, optimizer, update, steps=1, chosen=[probes.MemoryUsage()])
    assert sink.scalars("memory/optimizer") == {0: sum(p.nbytes for p in model.parameters())}


def test_a_zero_redundancy_optimizer_has_true_updates_and_memory(one_rank):
    model = mlp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), SGD, lr=0.1, momentum=0.9)
    update = lambda _, backward: (backward(), optimizer.step())  # noqa: E731
    chosen = [*each_step(), probes.MemoryUsage(every_n_steps=1)]
    sink, truths = run(model, optimizer, update, chosen=chosen)
    assert_true(sink, truths)
    momentum = sum(p.nbytes for p in model.parameters())
    assert sink.scalars("memory/optimizer") == dict.fromkeys(truths, momentum)


@pytest.mark.parametrize(("turn", "extra"), [(0, [10, 20, 30]), (2, [12, 22, 32]), (4, [])])
def test_an_optimizer_that_steps_every_fifth_time_is_sampled_as_often(turn, extra):
    model = mlp()
    often, seldom = SGD(model[0].parameters(), 0.01), SGD(model[2].parameters(), 0.01)

    def update(step, backward):
        backward()
        for optimizer in (often, seldom)[: 1 + (step % 5 == turn)]:
            optimizer.step()

    chosen = [probes.GradientHistograms(every_n_steps=10)]
    sink, truths = run(model, [often, seldom], update, 35, chosen)
    assert sink.steps("gradients/0.bias") == sorted([0, 9, 19, 29, *extra])
    found = sink.scalars("gradient_norm/2.bias")
    assert list(found) == [step for step in sink.steps("gradients/0.bias") if step % 5 == turn]
    assert found == pytest.approx({x: np.linalg.norm(truths[x].gradients["2.bias"]) for x in found})


def test_an_optimizer_that_has_retired_is_not_waited_for():
    model = mlp()
    early, late = SGD(model[0].parameters(), 0.01), SGD(model[2].parameters(), 0.01)
    update = lambda step, backward: (backward(), (early if step < 5 else late).step())  # noqa: E731
    sink, _ = run(model, [early, late], update, 70, [probes.WeightStats(every_n_steps=20)])
    assert sink.steps("parameters/0.bias") == [0, 19, 39, 59]


def test_a_call_after_each_micro_batch_records_only_whole_gradients():
    model, sink, whole = mlp(), MemorySink(), {}
    optimizer = SGD(model.parameters(), 0.1)
    with layerscope.watch(model, optimizer, probes.defaults(10), sink) as monitor:
        for index, (x, _) in enumerate(batches_of((6,), 24)):
            model(x).square().mean().backward()
            if index % 4 == 3:
                whole[index] = model[0].weight.grad.norm().item()
                optimizer.step()
                optimizer.zero_grad()
            monitor.step()
    assert sink.scalars("gradient_norm/0.weight") == pytest.approx(
        {x: whole[x] for x in (3, 11, 19)}
    )
    assert "step_skipped" not in sink.tags()
    assert "part of a longer accumulation" in sink.notes()
