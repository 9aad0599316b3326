"""The loss and the backward graph."""

import torch
from torch import nn
from torch.nn import functional as F

from layerscope.graph import Tracer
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

LABELS = torch.tensor([0, 2])


def test_a_loss_function_gets_a_scope_of_its_own():
    graph = Tracer().trace(ResidualNet(), [images()], loss=F.cross_entropy, target=LABELS)
    assert node(graph, "cross_entropy").scope == "loss"
    assert sources(graph, "cross_entropy") == {"linear", "target"}
    assert sources(graph, "loss_value") == {"cross_entropy"}
    assert node(graph, "loss_value").shapes == ((),)


def test_a_loss_submodule_keeps_its_name():
    model = Function(lambda _, x: x.sin(), criterion=nn.MSELoss())
    graph = Tracer().trace(model, [torch.ones(2)], loss=model.criterion, target=torch.ones(2))
    assert node(graph, "mse_loss").scope == "criterion"


def test_the_added_scopes_give_way_to_submodules():
    model = Function(lambda m, x: m.backward(m.loss(x)), loss=nn.Linear(2, 2), backward=nn.Tanh())
    graph = Tracer(backward=True).trace(model, [torch.ones(2)], loss=torch.sum)
    assert {("sum", "loss_"), ("TanhBackward0", "backward_.backward")} <= set(steps(graph))


def test_gradients_go_to_the_parameters_that_a_real_pass_reaches():
    model = ResidualNet()
    model.unused = nn.Linear(1, 1)
    model.stem.requires_grad_(False)
    tracer = Tracer(backward=True)
    graph = checked(tracer.trace(model, [images()], loss=F.cross_entropy, target=LABELS))

    F.cross_entropy(model(images()), LABELS).backward()
    real = {f"{k}.grad": (p.grad.shape,) for k, p in model.named_parameters() if p.grad is not None}
    assert {n.name: n.shapes for n in graph.nodes if n.op == "AccumulateGrad"} == real
    assert all("loss_value" in ancestors(graph, name) for name in real)
    assert {
        ("NllLossBackward0", "backward.loss"),
        ("MeanBackward1", "backward"),
        ("ConvolutionBackward0", "backward.blocks.1.conv"),
        ("AccumulateGrad", "backward.head"),
    } <= set(steps(graph))
    assert node(graph, "MeanBackward1").shapes == ((2, 4, 8, 8),)


def test_without_a_loss_the_backward_graph_starts_at_the_outputs():
    graph = Tracer(backward=True).trace(nn.Tanh(), [torch.ones(2, requires_grad=True)])
    assert graph.edges[-2:] == (("output", "TanhBackward0"), ("TanhBackward0", "AccumulateGrad"))


def test_a_deep_backward_graph_needs_no_recursion():
    def run(m, x):
        x = m.fc(x)
        for _ in range(1500):
            x = x.sin()
        return x

    tracer = Tracer(backward=True, strict=True)
    graph = tracer.trace(Function(run, fc=nn.Linear(1, 1)), [torch.ones(1)])
    assert sum(n.op == "SinBackward0" for n in graph.nodes) == 1500


def test_each_gradient_has_its_shape_also_inside_an_operation():
    model = Function(lambda m, x: x.sin() @ m.fc.weight + m.fc(x), fc=nn.Linear(3, 3))
    graph = Tracer(backward=True).trace(model, [torch.ones(5, 3, requires_grad=True)])
    assert node(graph, "MmBackward0").shapes == ((5, 3), (3, 3))
    assert node(graph, "AddmmBackward0").shapes == ((3,), (5, 3), (3, 3))
