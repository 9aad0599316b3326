"""A graph's layers as a table."""

from collections.abc import Sequence

from layerscope.errors import first_few
from layerscope.graph.builder import Shape
from layerscope.graph.tree import reason_of
from layerscope.records import Graph, Layer, Table

# Descriptions stay in the graph: a further wide column makes TensorBoard break words in all others.
_COLUMNS = ("Layer", "Type", "Output", "Parameters", "Own parameters")
_SHAPES_SHOWN = 4


def layer_table(graph: Graph, tag: str = "model/summary") -> Table:
    """A row for each module, the whole model first.

    >>> import torch
    >>> from layerscope.graph import trace_graph
    >>> layer_table(trace_graph(torch.nn.Linear(3, 2), torch.ones(5, 3))).rows[0]
    ('(model)', 'Linear', '[5, 2]', '8', 'weight [2, 3], bias [2]')
    """
    rows = [_row(layer) for layer in graph.layers]
    if (reason := reason_of(graph)) is not None:
        rows.insert(0, ("(note)", "", "", "", f"Module tree only: {reason}"))
    return Table(tag, _COLUMNS, tuple(rows))


def _row(layer: Layer) -> tuple[str, ...]:
    return (
        layer.name or "(model)",
        layer.kind,
        _shapes(layer.output_shapes),
        f"{layer.parameter_count:,}",
        ", ".join(f"{name} {_shapes([shape])}" for name, shape in layer.parameters),
    )


def _shapes(shapes: Sequence[Shape]) -> str:
    return first_few([str(list(shape)).replace("-1", "?") for shape in shapes], _SHAPES_SHOWN)
