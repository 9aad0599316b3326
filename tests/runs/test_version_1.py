"""tests/data/run-v1 was written in format version 1. It must never be regenerated."""

import math
import shutil
from pathlib import Path

import pytest

from layerscope import load_run
from layerscope import records as r
from layerscope.cli import main
from layerscope.sinks import RunFolder
from tests.support.run_folders import one_of_each, scalars


@pytest.fixture(autouse=True)
def _copy():
    shutil.copytree(Path(__file__).parents[1] / "data/run-v1", "run")


def test_it_is_read():
    run = load_run("run")
    assert run.position == r.Position(3, 1, {"examples": 24})
    assert run.scalars("loss") == [(0, 2.0), (1, 1.0), (2, 0.25)]
    assert load_run("run", attempt=1).scalars("loss")[-1] == (2, 0.5)
    assert run.scalars("loss/valid") == [(0, 0.75)]
    assert run.scalars("gradient_norm/fc.weight")[1] == (1, math.inf)
    step, summary = run.histograms("gradients/fc.weight")[0]
    assert (step, summary.counts.tolist(), summary.edges.tolist()) == (0, [2, 1], [0, 2, 4])
    assert (summary.numel, summary.nan, summary.zeros, summary.norm) == (4, 1, 1, math.sqrt(17))
    assert run.findings() == [r.Finding("dead_units", "plain", 3, "plain")]
    for record in one_of_each():
        assert type(run.records(record.tag)[0][1]) is type(record)
    assert RunFolder("run").load("notes") == "first"


def test_it_is_resumed_reported_and_exported():
    sink = RunFolder("run", report=False)
    sink.begin(sink.stored_position())
    sink.write(scalars(3, {"gradient_norm/fc.weight": 7.0}))
    sink.close()
    assert [step for step, _ in load_run("run").scalars("gradient_norm/fc.weight")] == [0, 1, 2, 3]
    assert main(["report", "run"]) == main(["export", "run", "--to", "csv"]) == 0
