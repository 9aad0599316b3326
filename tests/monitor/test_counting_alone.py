"""`watch(model)` finds the optimizers and counts their steps, unless the loop counts them."""

import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import layerscope
from layerscope import LayerscopeWarning, probes
from layerscope.monitor.own_count import TRIAL_STEPS
from tests.support import loops
from tests.support.events import read_events
from tests.support.loops import Outcome, Recipe, arrays, assert_same_bits, batches_of, mlp
from tests.support.memory_sink import MemorySink
from tests.support.oracle import assert_gradients, assert_summary, assert_weights, sampled
from tests.support.wandb_runs import offline_run, read_run

TOTAL = "gradient_norm/total"


def alone(recipe, chosen, wrap=lambda model: model):
    model, optimizer, scaler, data = recipe.build()
    sink, model = MemorySink(), wrap(model)
    with layerscope.watch(model, probes=chosen, sinks=sink):
        loops._loop(recipe, loops._Stepper(recipe, model, optimizer, scaler), data, None)
    return Outcome(model, optimizer, sink)


def update(model, optimizer, x):
    """Returns the gradients, which are then clipped and cleared."""
    model(x).square().mean().backward()
    gradients = arrays(model, lambda p: p.grad)
    nn.utils.clip_grad_norm_(model.parameters(), 1e-2)
    optimizer.step()
    optimizer.zero_grad()
    return gradients


class Parts(nn.ModuleDict):
    """Its `forward` is called directly, so no hook sees the model's calls."""

    def __init__(self):
        super().__init__({"net": mlp()})

    def __call__(self, x):
        return self["net"](x)


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 2, "clip": 0.01}, {"model": Parts, "clip": 0.01}], ids=str
)
def test_the_numbers_are_those_of_a_loop_without_layerscope(options, every):
    recipe = Recipe(epochs=2, **options)
    watched, plain = alone(recipe, probes.defaults(every)), loops.reference(recipe)
    truths = sampled("watch", plain.truths, every)

    assert_same_bits(watched, plain)
    assert_gradients(watched.sink, truths)
    assert_weights(watched.sink, truths)
    assert watched.sink.scalars("lr/0") == dict.fromkeys(truths, 0.1)
    first = next(tag for tag in sorted(watched.sink.tags()) if tag.startswith("activations/"))
    assert watched.sink.steps(first) == list(truths)
    assert "Not checked: not_in" not in watched.sink.records("diagnostics")[-1][1].text


def test_a_compiled_model():
    recipe = Recipe(clip=0.01)
    wrap = lambda model: torch.compile(model, backend="eager")  # noqa: E731
    sink = alone(recipe, probes.defaults(2), wrap).sink
    assert_gradients(sink, sampled("watch", loops.reference(recipe).truths, 2))


def test_a_compiled_optimizer():
    def optimizer(parameters):
        made = torch.optim.SGD(parameters, lr=0.1)
        made.step = torch.compile(made.step, backend="eager")
        return made

    recipe = Recipe(optimizer=optimizer)
    watched, plain = alone(recipe, probes.defaults(2)), loops.reference(recipe)
    assert_same_bits(watched, plain)
    assert_gradients(watched.sink, sampled("watch", plain.truths, 2))


def test_overflows_before_the_scaler_is_known_leave_no_trace():
    recipe = Recipe(init_scale=2.0**20, epochs=3)
    sink, truths = alone(recipe, probes.defaults(1)).sink, loops.reference(recipe).truths
    skipped = next(index for index, truth in enumerate(truths) if not truth.skipped)

    assert skipped > 1
    assert_gradients(sink, dict(enumerate(truths[skipped + 1 :], 1)))


def test_two_optimizers_in_a_row_make_one_step():
    model, sink = mlp(), MemorySink()
    optimizers = [torch.optim.SGD(model[at].parameters(), lr) for at, lr in ((0, 0.1), (2, 0.2))]
    with layerscope.watch(model, probes=probes.defaults(1), sinks=sink):
        for x, _ in batches_of((6,), 3):
            model.zero_grad()
            model(x).sum().backward()
            for optimizer in optimizers:
                optimizer.step()

    assert sink.scalars("lr/1.0") == {0: 0.2, 1: 0.2, 2: 0.2}
    assert sink.steps("update_ratio/0.weight") == sink.steps("update_ratio/2.weight") == [0, 1, 2]


def test_weights_that_are_updated_by_hand():
    model, sink, norms = mlp(), MemorySink(), []
    with layerscope.watch(model, probes=probes.GradientHistograms(every_n_steps=1), sinks=sink):
        for x, _ in batches_of((6,), 3):
            model.zero_grad()
            model(x).square().sum().backward()
            norms.append(model[0].weight.grad.norm().item())
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.01 * parameter.grad
    assert sink.scalars("gradient_norm/0.weight") == pytest.approx(dict(enumerate(norms)))


def test_a_loop_whose_updates_cannot_be_seen_is_told():
    model = mlp()
    with (
        pytest.warns(LayerscopeWarning, match=r"Call monitor\.step\(\) after each update"),
        layerscope.watch(model, sinks=[]),
    ):
        model(torch.ones(1, 6)).sum().backward()


@pytest.mark.parametrize(
    "pack", [lambda loss: {"loss": loss}, lambda loss: (loss, None), lambda x: x]
)
def test_the_loss_comes_from_the_output(pack):
    class WithLoss(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x).square().mean()
            return pack(self.last)

    model, sink, losses = WithLoss(6, 1), MemorySink(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with layerscope.watch(model, probes=probes.WeightStats(every_n_steps=1), sinks=sink):
        for index, (x, _) in enumerate(batches_of((6,), 4)):
            model(x)
            model.last.backward()
            losses.append(model.last.item())
            with torch.no_grad():
                model(x * 100)
            if index % 2:
                optimizer.step()
    found = [frame.loss for frame in sink.frames if frame.loss is not None]
    assert found == pytest.approx(np.reshape(losses, (2, 2)).mean(axis=1))


@pytest.mark.parametrize("make", [mlp, Parts])
@pytest.mark.parametrize("updates", [1, 2, 5])
def test_a_loop_that_counts_gets_one_step_for_each_call(make, updates):
    model, sink, expected = make(), MemorySink(), []
    optimizer, name = torch.optim.SGD(model.parameters(), lr=0.1), next(iter(arrays(model)))
    with layerscope.watch(model, probes=probes.defaults(1), sinks=sink) as monitor:
        for step in range(3):
            before = arrays(model)[name]
            for x, _ in batches_of((6,), updates):
                gradient = update(model, optimizer, x)[name]
            monitor.log("mine", step)
            monitor.step(step + 0.5)
            expected.append((before, gradient, arrays(model)[name]))
        assert monitor.current_step == 3

    assert sink.scalars("mine") == {0: 0, 1: 1, 2: 2}
    assert [frame.loss for frame in sink.frames if frame.loss] == [0.5, 1.5, 2.5]
    assert sink.steps(TOTAL) == [0, 1, 2]
    assert sink.steps("graph") == [0]
    for step, (before, gradient, after) in enumerate(expected):
        assert_summary(sink.histograms(f"parameters/{name}")[step], before)
        assert_summary(sink.histograms(f"gradients/{name}")[step], gradient)
        ratio = np.linalg.norm(after - before) / np.linalg.norm(before)
        assert sink.scalars(f"update_ratio/{name}")[step] == pytest.approx(ratio, rel=1e-4)


def test_a_first_call_after_the_trial_warns_and_counts_from_there():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    chosen, folder = probes.WeightStats(every_n_steps=1), layerscope.sinks.RunFolder("run", False)
    with layerscope.watch(model, probes=chosen, sinks=folder) as monitor:
        for step in range(3):
            for x, _ in batches_of((6,), TRIAL_STEPS + 3):
                update(model, optimizer, x)
            with nullcontext() if step else pytest.warns(LayerscopeWarning, match="Your loop"):
                monitor.step()
    assert [x for x, _ in layerscope.load_run("run").scalars("update_ratio/0.bias")] == [0, 1, 2]


def test_a_validation_that_lacks_no_grad_is_no_part_of_the_loss():
    class Scorer(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    model, sink, losses = Scorer(6, 1), MemorySink(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with layerscope.watch(model, sinks=[sink]):
        for x, _ in batches_of((6,), 5):
            model.eval()(100 * x)
            losses.append(model.train()(x))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert list(sink.scalars("steps/loss").values()) == [loss.item() for loss in losses]


def test_an_unsampled_step_has_hooks_only_on_the_model_itself():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with layerscope.watch(model, probes=probes.defaults(exclude="steps"), sinks=[]):
        for x, _ in batches_of((6,), TRIAL_STEPS + 2):
            update(model, optimizer, x)
        assert not any(layer._forward_hooks for layer in model)
        assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    assert not model._forward_hooks
    assert not optimizer._optimizer_step_pre_hooks


def test_the_active_wandb_run_gets_all_steps_although_nothing_is_closed(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with offline_run(tmp_path / "wandb") as run:
        layerscope.watch(model, probes=probes.defaults(2))
        for x, _ in batches_of((6,), 4):
            update(model, optimizer, x)
            run.log({"mine": 1})
    assert list(read_run(tmp_path / "wandb").scalars(TOTAL)) == [0, 1, 3]


def test_one_line_in_a_script(tmp_path):
    script = """
import torch, layerscope
model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Conv2d(2, 1, 3))
layerscope.watch(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(100):
    optimizer.zero_grad()
    model(torch.randn(2, 1, 9, 9)).square().mean().backward()
    optimizer.step()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    (folder,) = (tmp_path / "runs").iterdir()

    (line,) = done.stderr.splitlines()
    assert folder.name in line
    assert read_events(folder).steps(TOTAL) == [0, 49, 99]
    assert "graph" in layerscope.load_run(folder / "layerscope").tags()
    page = (folder / "layerscope/report.html").read_text("utf-8")
    assert "The checks were not complete" in page  # this model returns no loss
    assert "the loss is not known" in page
