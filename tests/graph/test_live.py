"""The graph comes from the user's own pass, wherever watching that leaves its bits alone."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from layerscope import LayerscopeWarning, trace_graph
from layerscope.graph import calls, reason_of
from tests.support.graphs import Function, ResidualNet, checked, images, node, sources, steps
from tests.support.loops import FRONTS, Recipe, assert_same_bits, batches_of, reference, train
from tests.support.twins import outside


def graph_and_calls(make, shape, front="watch", **options):
    """The graph of two steps that give the plain run's bits, and the model's mode in each call."""
    modes = outside()

    def model():
        made = make()
        made.register_forward_pre_hook(lambda module, _: modes.seen.append(module.training))
        return made

    recipe = Recipe(model, lambda: batches_of(shape, 2))
    watched = train(
        front, recipe, lambda p: [p.ModelGraph(**options), p.ActivationStats(is_default=True)]
    )
    seen = list(modes.seen)
    assert_same_bits(watched, reference(recipe))
    return checked(watched.sink.records("graph")[0][1]), seen


@pytest.mark.parametrize("front", FRONTS)
def test_an_ordinary_model_needs_no_extra_pass(front):
    graph, modes = graph_and_calls(ResidualNet, (1, 8, 8), front)
    assert modes == [True, True]
    counts_batches = [("add_", f"blocks.{index}.norm") for index in (0, 1)]
    traced = trace_graph(ResidualNet(), images())
    assert [step for step in steps(graph) if step not in counts_batches] == steps(traced)
    assert node(graph, "dropout").attributes["training"] == "True"
    assert graph.layers[0].output_shapes == ((4, 3),)


def test_depth_and_the_limit_need_none_either():
    graph, modes = graph_and_calls(ResidualNet, (1, 8, 8), depth=1)
    assert (modes, steps(graph)[1]) == ([True, True], ("Conv2d", "stem"))
    with pytest.warns(LayerscopeWarning, match="max_operations=3"):
        graph, modes = graph_and_calls(ResidualNet, (1, 8, 8), max_operations=3)
    assert (modes, "max_operations" in reason_of(graph)) == ([True, True], True)


def encoder(run):
    def make():
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        return Function(
            lambda m, x: m.head(run(m.layer, x)[:, 0]), layer=layer, head=nn.Linear(8, 3)
        )

    return make


def test_attention_in_training_mode_is_recorded_live():
    graph, modes = graph_and_calls(encoder(lambda layer, x: layer(x)), (5, 8))
    assert modes == [True, True]
    assert ("multi_head_attention_forward", "layer.self_attn") in steps(graph)


def test_attention_that_may_be_fused_is_left_to_a_twin():
    frozen = torch.no_grad()(lambda layer, x: layer.eval()(x))
    graph, modes = graph_and_calls(encoder(frozen), (5, 8))
    assert modes == [True, False, True]
    assert ("linear", "layer.linear1") in steps(graph)


def around(function):
    return lambda: Function(lambda m, x: function(m.fc(x)).cos(), fc=nn.Linear(6, 3))


def test_a_scripted_function_is_seen_by_a_twin():
    gate = torch.jit.CompilationUnit("def f(x):\n  return x.sin()\n").f
    graph, modes = graph_and_calls(around(gate), (6,))
    assert (modes, sources(graph, "cos")) == ([True, False, True], {"sin"})


@pytest.mark.parametrize("breaks", [False, True])
def test_a_compiled_function_keeps_its_graphs(breaks):
    graphs = outside()

    def backend(graph, inputs):
        graphs.seen.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return lambda *args: [output + 1 for output in graph(*args)]  # as if it rounded otherwise

    def gate(x):
        x = x.sin() * x
        if breaks:
            x = x * len(x.tolist())
        return F.gelu(x).tanh()

    torch.compiler.reset()
    compiled = torch.compile(gate, backend=backend, fullgraph=not breaks)
    compiled(torch.ones(4, 3, requires_grad=True) * 1)
    plain = set(graphs.seen)
    graph, _ = graph_and_calls(around(compiled), (6,))
    assert set(graphs.seen) == plain
    assert ("linear", "fc") in steps(graph)


def test_an_argument_that_torch_drops_for_a_watcher_still_applies():
    weight = torch.tensor([1.0, 5.0, 0.0]).expand(4, 3)
    _, modes = graph_and_calls(
        around(lambda x: F.l1_loss(x, x * 0, reduction="none", weight=x.detach() * 0 + weight)),
        (6,),
    )
    assert modes[0]


def test_a_failure_of_the_recorder_does_not_reach_the_model(monkeypatch):
    working = calls.settings_of

    def fail_once(*_):
        calls.settings_of = working
        raise KeyError("ours")

    monkeypatch.setattr(calls, "settings_of", fail_once)
    graph, modes = graph_and_calls(around(torch.sin), (6,))
    assert (modes, sources(graph, "cos")) == ([True, False, True], {"sin"})


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_nothing_keeps_watching_after_the_model_has_raised(error):
    def fail(x):
        raise error

    with pytest.raises(error):
        train("watch", Recipe(around(fail)), lambda p: [p.ModelGraph()])
    assert not torch.overrides.has_torch_function((torch.ones(1),))
