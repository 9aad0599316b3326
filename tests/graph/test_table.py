from pathlib import Path

import torch
from torch import nn

from layerscope.graph import Tracer, layer_table, trace_graph
from tests.support.graphs import Function, ResidualNet, images

GOLDEN = Path(__file__).parent / "golden" / "residual_net.txt"


def test_the_table_matches_its_golden_file():
    table = layer_table(trace_graph(ResidualNet(), images()))
    lines = GOLDEN.read_text(encoding="utf-8").splitlines()
    assert table.tag == "model/summary"
    assert [table.columns, *table.rows] == [
        tuple(cell.strip() for cell in line.split("|")) for line in lines
    ]


def test_a_module_tree_says_so_in_its_first_row():
    table = layer_table(Tracer(max_operations=1).trace(ResidualNet(), [images()]))
    assert table.rows[0][0] == "(note)"
    assert "max_operations=1" in table.rows[0][-1]
    assert table.rows[1][:4] == ("(model)", "ResidualNet", "", "359")


def test_many_outputs_and_large_counts_stay_readable():
    model = Function(lambda _, x: x.unbind(), big=nn.Linear(1000, 1000, device="meta"))
    row = layer_table(trace_graph(model, torch.ones(7, 2))).rows[0]
    assert row[2:4] == ("[2], [2], [2], [2] and 3 more", "1,001,000")
