"""Small models for graph tests, and questions to ask of a graph."""

from graphlib import TopologicalSorter

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.norm(self.relu(self.conv(x)))
        out += x
        return self.relu(out)


class ResidualNet(nn.Module):
    """Takes (n, 1, 8, 8). It has 40 + 2 × (144 + 8) + 15 = 359 parameters."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 3, padding=1)
        self.blocks = nn.Sequential(Block(), Block())
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(4, 3)

    def forward(self, image):
        return self.head(self.drop(self.blocks(self.stem(image)).mean((2, 3))))


class Function(nn.Module):
    """A model that runs `function(self, *inputs)`, with the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def images():
    return torch.randn(2, 1, 8, 8)


def checked(graph):
    """The graph, once it is known to have unique names, no loose edge and no cycle."""
    names = [node.name for node in graph.nodes]
    assert len(set(names)) == len(names)
    assert {name for edge in graph.edges for name in edge} <= set(names)
    assert len(set(graph.edges)) == len(graph.edges)
    sorter = TopologicalSorter()
    for source, consumer in graph.edges:
        sorter.add(consumer, source)
    sorter.prepare()
    return graph


def node(graph, name):
    return next(found for found in graph.nodes if found.name == name)


def steps(graph):
    """The op and scope of each node that is no weight."""
    return [(n.op, n.scope) for n in graph.nodes if n.op not in ("parameter", "buffer")]


def sources(graph, name):
    return {source for source, consumer in graph.edges if consumer == name}


def ancestors(graph, name):
    feeds = {}
    for source, consumer in graph.edges:
        feeds.setdefault(consumer, set()).add(source)
    found, pending = set(), [name]
    while pending:
        new = feeds.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found
