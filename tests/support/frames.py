"""Frames for testing sinks, with summaries that NumPy made."""

import numpy as np

from layerscope.records import Frame, Graph, Histogram, Layer, Node, Scalar
from layerscope.summary import Summary

AWKWARD_TEXT = "__init__ *a* `b` ``` | [c](d) \\ </script><b>e</b> &amp; $x$\n  # two\n- ü"


def summary_of(values, bins=8):
    values = np.asarray(values, np.float64)
    counts, edges = np.histogram(values, bins)
    moments = values.min(), values.max(), values.mean(), values.std(), np.linalg.norm(values)
    zeros = int((values == 0).sum())
    return Summary(values.size, 0, 0, 0, zeros, *map(float, moments), counts, edges)


def sampled(step, epoch=0):
    """A frame whose scalar `norm` and histogram `weights` give away its step."""
    records = Scalar("norm", step + 0.5), Histogram("weights", summary_of([step, step + 8]))
    return Frame(step, records, epoch)


def small_graph(prefix=""):
    nodes = (
        Node("x", "input", "", ((-1, 4),), ("float32",)),
        Node("body.0.linear", "linear", "body.0", ((-1, 3),), ("float32",)),
        Node("act.relu", "relu", "act", ((-1, 3),), ("float32",), {"inplace": "True"}),
    )
    parameters = ("weight", (3, 4)), ("bias", (3,))
    layers = (
        Layer("", "Net", parameter_count=15),
        Layer("body", "Sequential", parameter_count=15, output_shapes=((-1, 3),)),
        Layer("body.0", "Linear", "in_features=4, out_features=3", parameters, 15, ((-1, 3),)),
        Layer("act", "ReLU"),
    )
    return Graph(nodes, (("x", "body.0.linear"), ("body.0.linear", "act.relu")), layers, prefix)
