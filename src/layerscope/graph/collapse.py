"""The module-level view: one node for each call of a module at a chosen depth."""

from collections.abc import Collection, Mapping

from layerscope.graph.builder import Builder
from layerscope.graph.recorder import Call
from layerscope.graph.tree import depth_of, facts_of, is_within
from layerscope.records import Graph, Layer


def collapse(
    graph: Graph,
    stacks: Mapping[str, tuple[Call, ...]],
    depth: int,
    backward_scope: str,
    backward_nodes: Collection[str],
) -> Graph:
    """Merge the operations of each module that is `depth` names deep, or that has no submodules.

    Calls are merged and not modules, so that a module used twice makes no cycle.
    """
    layers = {layer.name: layer for layer in graph.layers}
    units = {
        node: call
        for node, stack in stacks.items()
        if (call := next((c for c in stack if _is_unit(c, depth, layers)), None)) is not None
    }
    read_outside = {source for source, consumer in graph.edges if consumer not in units}
    builder = Builder()
    renamed: dict[str, str] = {}
    merged: dict[tuple[Call, bool], str] = {}
    for node in graph.nodes:
        if node.name in units:
            key = (units[node.name], node.name in backward_nodes)
            if key not in merged:
                call, is_backward = key
                inside = backward_scope if is_backward else None
                merged[key] = _add_call(builder, call, layers[call.scope], inside)
            renamed[node.name] = merged[key]
        elif node.op not in ("parameter", "buffer") or node.name in read_outside:
            renamed[node.name] = builder.add(
                node.op,
                name=node.name,
                scope=node.scope,
                shapes=node.shapes,
                dtypes=node.dtypes,
                attributes=node.attributes,
            )
    for source, consumer in graph.edges:
        if source in renamed and consumer in renamed:
            builder.connect(renamed[source], renamed[consumer])
    shown = {name for call in units.values() for name in _lineage(call.scope)}
    return builder.graph(
        layer for layer in graph.layers if is_within(layer.name, depth) or layer.name in shown
    )


def _is_unit(call: Call, depth: int, layers: Mapping[str, Layer]) -> bool:
    return call.scope in layers and (call.is_leaf or depth_of(call.scope) >= depth)


def _add_call(builder: Builder, call: Call, layer: Layer, backward_scope: str | None) -> str:
    facts = facts_of(layer) | ({"call": str(call.number)} if call.number > 1 else {})
    if backward_scope is not None:
        scope = f"{backward_scope}.{call.scope}".rstrip(".")
        return builder.add(f"{layer.kind}Backward", scope=scope, attributes=facts)
    return builder.add(
        layer.kind, scope=call.scope, shapes=call.shapes, dtypes=call.dtypes, attributes=facts
    )


def _lineage(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]
