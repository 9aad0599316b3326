"""Graph records as a `GraphDef`, nested by module."""

import re
import time
from collections.abc import Iterable

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.node_def_pb2 import NodeDef

from layerscope.records import Graph, Layer, Node
from layerscope.texts import storable

_PRODUCER_VERSION = 22


def graph_event(graphs: Iterable[Graph], version: int) -> bytes:
    """A serialized event with the graphs side by side, each in a box named by its prefix.

    Of two graphs at one step TensorBoard's loaders show different ones, so `version` is the step.
    """
    definition = GraphDef()
    definition.versions.producer = _PRODUCER_VERSION
    taken: set[str] = set()
    for graph in graphs:
        _add_graph(definition, graph, taken)
    event = Event(wall_time=time.time(), step=version, graph_def=definition.SerializeToString())
    return event.SerializeToString()


def _add_graph(definition: GraphDef, graph: Graph, taken: set[str]) -> None:
    layers = {layer.name: layer for layer in graph.layers}

    def add(node: Node) -> NodeDef:
        label = node.name.removeprefix(f"{node.scope}/").removeprefix(f"{node.scope}.")
        name = _unique("/".join([*_boxes(graph.prefix, node.scope, layers), _part(label)]), taken)
        added = definition.node.add(name=name, op=storable(node.op))
        _describe_node(added, node)
        if node.scope in layers:
            _describe_layer(added, layers[node.scope])
        return added

    added = {node.name: add(node) for node in graph.nodes}
    for producer, consumer in graph.edges:
        added[consumer].input.append(added[producer].name)

    # A box has no attributes, so a module that ran no operation itself gets a node to hold them.
    scopes = {node.scope for node in graph.nodes}
    for layer in graph.layers:
        if layer.name not in scopes:
            add(Node(layer.kind, layer.kind, layer.name, layer.output_shapes))


def _boxes(prefix: str, scope: str, layers: dict[str, Layer]) -> list[str]:
    boxes = [_part(prefix)] if prefix else []
    steps = scope.split(".") if scope else []
    for depth, step in enumerate(steps, 1):
        layer = layers.get(".".join(steps[:depth]))
        boxes.append(_part(f"{step}[{layer.kind}]" if layer and step.isdigit() else step))
    return boxes


def _part(text: str) -> str:
    """One level of a name. "/", ":" and "^" have a meaning there, and markup must not get in."""
    return re.sub(r"[^\w.\[\]-]", "_", text) or "_"


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _describe_node(target: NodeDef, node: Node) -> None:
    for shape in node.shapes:
        dimensions = target.attr["_output_shapes"].list.shape.add().dim
        for size in shape:
            dimensions.add(size=size)
    _set(target, {"dtype": ", ".join(node.dtypes), **node.attributes})


def _describe_layer(target: NodeDef, layer: Layer) -> None:
    facts = {
        "module": layer.name,
        "module type": layer.kind,
        "module description": layer.description,
        "module parameter count": f"{layer.parameter_count:,}",
    }
    _set(target, facts | {f"parameter {name}": str(list(size)) for name, size in layer.parameters})


def _set(target: NodeDef, attributes: dict[str, str]) -> None:
    for name, value in attributes.items():
        if value:
            target.attr[storable(name)].s = storable(value).encode()
