"""Tracing a model into nodes and edges."""

from layerscope.graph.script import executor_graph, script_graph
from layerscope.graph.table import layer_table
from layerscope.graph.tracing import Tracer, trace_graph
from layerscope.graph.tree import reason_of

__all__ = ["Tracer", "executor_graph", "layer_table", "reason_of", "script_graph", "trace_graph"]
