"""Edges through views and in-place writes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layerscope.graph import trace_graph
from tests.support.graphs import Function, ancestors, checked, sources


def trace(function, *inputs):
    return checked(trace_graph(Function(lambda _, *args: function(*args)), *inputs))


@torch.library.custom_op("layerscope_tests::fill_from", mutates_args=["target"])
def fill_from(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(source)


def assign(x, y):
    y[:, 0] = x[:, 0]


def add_in_place(x, y):
    y[:, 0] += x[:, 0]


WRITES = {
    "assignment": assign,
    "augmented": add_in_place,
    "view": lambda x, y: y[:, 0].copy_(x[:, 0]),
    "data": lambda x, y: y.data.add_(x),
    "out": lambda x, y: torch.sin(x[0], out=y[1]),
    "foreach": lambda x, y: torch._foreach_add_([y], [x]),
    "custom": lambda x, y: fill_from(x[0], y[0]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_reaches_the_tensor_and_its_older_views(write):
    def run(x):
        y = torch.zeros(2, 2)
        view, before = y.view(-1), y.cos()
        write(x, y)
        return y, view.view(1, 4).exp(), before

    graph = trace(run, torch.ones(2, 2))
    assert ["input" in ancestors(graph, f"output.{i}") for i in range(3)] == [True, True, False]


def test_torchs_own_writes_are_seen_without_the_private_counter(monkeypatch):
    """A tensor that was made in inference mode has none."""
    monkeypatch.setattr("layerscope.graph.recorder.version_of", lambda tensor: None)

    def run(x):
        y = torch.zeros(2, 2)
        y[0].copy_(x)
        return y

    assert "input" in ancestors(trace(run, torch.ones(2)), "output")


def test_a_write_to_one_gate_does_not_feed_the_other():
    def run(x):
        left, right = x.sin().chunk(2, dim=1)
        left.relu_()
        return right.tanh()

    assert sources(trace(run, torch.ones(3, 4)), "tanh") == {"chunk"}


def test_a_long_loop_of_writes_keeps_every_one_with_few_edges():
    def run(x):
        y = torch.empty(200)
        for i in range(200):
            y[i].copy_(x.sum())
        return y

    graph = trace(run, torch.ones(2))
    assert sum(name.startswith("sum") for name in ancestors(graph, "output")) == 200
    assert len(graph.edges) < 6 * 200


def test_a_new_tensor_at_a_freed_address_has_no_past():
    def run(x):
        for _ in range(20):
            torch.zeros(2)[:1].add_(x)
        return torch.ones(2).cos()

    assert ancestors(trace(run, torch.ones(1)), "output") == {"ones", "cos"}


SLICES = st.builds(slice, st.integers(0, 3), st.integers(1, 5), st.integers(1, 3))
REGIONS = st.tuples(SLICES, SLICES)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(written=REGIONS, read=REGIONS, transposed=st.booleans())
def test_an_edge_exists_exactly_where_the_values_change(written, read, transposed):
    def run(x):
        y = torch.zeros(5, 5)
        view = (y.T if transposed else y)[read]
        y[written].add_(x)
        return view.sum()

    changed = bool(run(torch.tensor(1.0)))
    assert ("input" in ancestors(trace(run, torch.tensor(1.0)), "output")) == changed
