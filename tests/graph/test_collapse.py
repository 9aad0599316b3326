"""The module-level view."""

from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from layerscope.graph import Tracer
from tests.support.graphs import Function, ResidualNet, checked, images, node, sources, steps


def trace(depth, model=None, **options):
    return checked(Tracer(depth=depth, **options).trace(model or ResidualNet(), [images()]))


def test_depth_one_shows_the_children():
    graph = trace(1)
    chain = ["image", "Conv2d", "Sequential", "mean", "Dropout", "Linear", "output"]
    assert [n.name for n in graph.nodes] == chain
    assert graph.edges == tuple(pairwise(chain))
    blocks = node(graph, "Sequential")
    assert (blocks.scope, blocks.shapes) == ("blocks", ((2, 4, 8, 8),))
    assert blocks.attributes == {"parameter_count": "304"}
    assert [layer.name for layer in graph.layers] == ["", "stem", "blocks", "drop", "head"]


def test_a_shallow_leaf_is_a_module_too():
    assert steps(trace(2))[1:4] == [
        ("Conv2d", "stem"),
        ("Block", "blocks.0"),
        ("Block", "blocks.1"),
    ]


def test_a_reused_module_is_a_node_for_each_call():
    graph = trace(3)
    assert sources(graph, "add_") == {"BatchNorm2d", "Conv2d"}
    assert sources(graph, "ReLU_1") == {"add_"}
    assert node(graph, "ReLU_1").scope == node(graph, "ReLU").scope == "blocks.0.relu"


def test_a_list_that_is_never_called_shows_its_entries():
    model = Function(
        lambda m, x: m.nets[0](x) * m.scale,
        nets=nn.ModuleList([ResidualNet()]),
        scale=nn.Parameter(torch.ones(1)),
    )
    graph = trace(1, model)
    assert sources(graph, "mul") == {"ResidualNet", "scale"}
    assert [layer.name for layer in graph.layers] == ["", "nets", "nets.0"]


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_the_backward_view_mirrors_the_modules(depth):
    graph = Tracer(depth=depth, backward=True).trace(
        ResidualNet(), [images()], loss=F.cross_entropy, target=torch.tensor([0, 1])
    )
    assert sources(checked(graph), "Loss") == {"Linear", "target"}
    assert sources(graph, "LinearBackward") == {"LossBackward"}
    assert node(graph, "LinearBackward").scope == "backward.head"


def test_a_scripted_model_has_the_same_modules():
    model = nn.Sequential(nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU()), nn.Flatten())
    for depth in (1, 2):
        scripted, eager = trace(depth, torch.jit.script(model)), trace(depth, model)
        assert (steps(scripted), scripted.edges) == (steps(eager), eager.edges)


def test_the_module_tree_keeps_to_the_depth():
    scopes = [scope for _, scope in steps(trace(1, max_operations=1))]
    assert scopes == ["", "", "stem", "blocks", "drop", "head"]
