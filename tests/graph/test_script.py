"""TorchScript graphs and executor states, from the real compiler."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from layerscope.graph import Tracer, executor_graph, reason_of, script_graph, trace_graph
from tests.support.graphs import (
    Function,
    ResidualNet,
    ancestors,
    checked,
    images,
    node,
    sources,
    steps,
)

CELL = "def f(a, b):\n  return torch.tanh(a * b + a) * b\n"


def compiled(source=CELL):
    return torch.jit.CompilationUnit(source).f


def run(function, *inputs, times=5):
    for _ in range(times):
        output = function(*inputs)
        if output.requires_grad:
            output.sum().backward()
    return function


@contextmanager
def switched(*settings):
    """torch's private switches, each as its name, the value for the test and the default."""
    for name, value, _ in settings:
        getattr(torch._C, name)(value)
    try:
        yield
    finally:
        for name, _, default in settings:
            getattr(torch._C, name)(default)


def fusing():
    return switched(
        ("_jit_override_can_fuse_on_cpu", True, torch._C._jit_can_fuse_on_cpu()),
        ("_jit_set_te_must_use_llvm_cpu", False, torch._C._jit_get_te_must_use_llvm_cpu()),
    )


def legacy_executor():
    return switched(
        ("_jit_set_profiling_executor", False, True), ("_jit_set_profiling_mode", False, True)
    )


def test_a_scripted_module_is_nested_by_module():
    model = torch.jit.script(ResidualNet())
    graph = checked(script_graph(model))
    assert [scope for op, scope in steps(graph) if op == "conv2d"] == [
        "stem",
        "blocks.0.conv",
        "blocks.1.conv",
    ]
    assert ancestors(graph, "output") >= {"image", *dict(model.named_parameters())}
    assert [op for op, scope in steps(graph) if not scope] == ["input", "mean", "output"]
    assert node(graph, "head.weight").shapes == ((3, 4),)
    assert node(graph, "blocks.0.norm.running_var").op == "buffer"
    assert (graph.layers[0].kind, graph.layers[0].parameter_count) == ("ResidualNet", 359)
    assert trace_graph(model, images()) == graph


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2))

    def forward(self, x):
        if x.sum() > 0:
            x = self.left(x)
        if self.training:
            x = self.right(x).sin()
        return x


def test_operations_inside_branches_keep_their_modules():
    graph = checked(script_graph(torch.jit.script(nn.Sequential(nn.Sequential(Gated())))))
    expected = {("linear", "0.0.left"), ("batch_norm", "0.0.right.0"), ("sin", "0.0")}
    assert expected <= set(steps(graph))
    assert {n.scope for n in graph.nodes} == {"", "0.0", "0.0.left", "0.0.right.0"}
    assert {n.scope for n in graph.nodes if n.op == "RaiseException"} == {"0.0.right.0"}


def test_a_traced_module_has_shapes():
    graph = checked(script_graph(torch.jit.trace(ResidualNet().eval(), images())))
    assert (node(graph, "linear").scope, node(graph, "linear").shapes) == ("head", ((2, 3),))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_saved_and_a_frozen_module_show_no_weights():
    model = nn.Sequential(nn.Linear(2, 2), nn.LSTM(2, 2)).eval()
    for parameter in model.parameters():
        nn.init.constant_(parameter, 7654.0)
    torch.jit.trace(model, torch.ones(3, 2)).save("model.pt")
    for script in (torch.jit.load("model.pt"), torch.jit.freeze(torch.jit.load("model.pt"))):
        graph = checked(script_graph(script))
        assert {"linear", "lstm"} <= {n.op for n in graph.nodes}
        assert "7654" not in repr(graph)


def test_both_branches_and_a_loop_are_there():
    source = (
        "def f(x, n: int):\n"
        "  y = x.sin() if bool(x.sum() > 0) else x.cos()\n"
        "  for i in range(n):\n"
        "    y = y.exp()\n"
        "  return y\n"
    )
    graph = checked(script_graph(compiled(source)))
    assert sources(graph, "If") == {"Bool", "sin", "cos"}
    assert [node(graph, name).attributes["block"] for name in ("sin", "cos", "exp")] == [
        "if",
        "else",
        "loop",
    ]
    assert sources(graph, "exp") == {"If"}
    assert sources(graph, "Loop") == {"n", "If", "exp"}


def test_writes_and_appends_keep_their_edges():
    source = (
        "def f(x, z):\n"
        "  y = torch.zeros(2, 2)\n"
        "  y[:, 0] = x\n"
        "  parts = [y]\n"
        "  parts.append(z)\n"
        "  return torch.cat(parts)\n"
    )
    assert ancestors(checked(script_graph(compiled(source))), "output") >= {"x", "z"}


def test_the_limit_holds_for_a_scripted_model():
    graph = Tracer(max_operations=3).trace(torch.jit.script(ResidualNet()))
    assert "max_operations=3" in reason_of(graph)


def test_a_scripted_model_with_a_loss_is_run():
    model = torch.jit.script(ResidualNet())
    graph = Tracer(backward=True, strict=True).trace(model, [images()], loss=torch.sum)
    assert ancestors(checked(graph), "stem.weight.grad") >= {"input", "convolution", "sum"}
    assert model.training


def test_a_fusion_group_is_inlined_and_the_plan_has_its_input_types():
    with fusing():
        function = run(compiled(), torch.ones(3, 4), torch.ones(3, 4))
    graph = checked(executor_graph(function))
    inside = [op for op, scope in steps(graph) if scope == "plan_0.TensorExprGroup_0"]
    assert inside == ["mul", "add", "tanh", "mul"]
    assert ancestors(graph, "output") >= {"a", "b", "tanh"}
    assert node(graph, "a").attributes["type"].startswith("Float(3, 4")
    assert node(graph, "tanh").shapes == ((3, 4),)
    assert executor_graph(function.get_debug_state()) == graph


def test_gradient_graphs_and_nested_executors():
    x = torch.ones(3, 4, requires_grad=True)
    with fusing():
        graph = checked(executor_graph(run(compiled(), x, x)))
    assert {
        ("tanh", "plan_0.DifferentiableGraph_0"),
        ("tanh", "plan_0.executor_0.plan_0.TensorExprGroup_0"),
        ("output", "plan_0.gradient_0.plan_0"),
    } <= set(steps(graph))


def test_a_gradient_graph_without_a_plan_is_named():
    x = torch.ones(3, 4, requires_grad=True)
    with fusing():
        graph = executor_graph(run(compiled(), x, x, times=2))
    assert "backward pass" in node(graph, "no_plan").attributes["reason"]


def test_several_plans_and_the_fallback():
    with legacy_executor():
        function = compiled()
        run(function, *torch.ones(2, 3, 4, requires_grad=True), times=1)
        run(function, *torch.ones(2, 3, dtype=torch.float64), times=1)
        with torch.jit.optimized_execution(False):
            run(function, *torch.ones(2, 3), times=1)
        graph = checked(executor_graph(function))
    inputs = {n.scope: (n.shapes, n.dtypes) for n in graph.nodes if n.op == "input"}
    assert {inputs["plan_0"], inputs["plan_1"]} == {
        (((-1, -1),), ("float32",)),
        (((-1,),), ("float64",)),
    }
    assert {("tanh", "fallback"), ("tanh", "original")} <= set(steps(graph))
    assert any(op == "mul" and ".gradient_0." in scope for op, scope in steps(graph))


def test_the_scripted_parts_of_a_model():
    used, idle = (torch.jit.script(nn.Sequential(kind(2))) for kind in (nn.LayerNorm, nn.PReLU))
    model = run(Function(lambda m, x: m.used(x), used=used, idle=idle), torch.ones(2))
    found = steps(checked(executor_graph(model)))
    assert ("no_plan", "idle") in found
    assert ("input", "used.plan_0") in found


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: script_graph(nn.Tanh()), TypeError, "got Tanh.*trace_graph"),
        (lambda: executor_graph("model.pt"), TypeError, "got str"),
        (lambda: executor_graph(nn.Tanh()), ValueError, "Tanh holds no TorchScript"),
        (lambda: executor_graph(compiled()), ValueError, "has run twice"),
    ],
)
def test_wrong_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
