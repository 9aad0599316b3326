"""Tracing a model into nodes and edges."""

from layerscope.graph.table import layer_table
from layerscope.graph.tracing import Tracer, trace_graph
from layerscope.graph.tree import reason_of

__all__ = ["Tracer", "layer_table", "reason_of", "trace_graph"]
