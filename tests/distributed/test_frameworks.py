"""Lightning's and Ignite's own launchers."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from tests.support.events import read_events
from tests.support.oracle import assert_histogram
from tests.support.two_ranks import launch, truths

FSDP = pytest.param(
    "fsdp",
    marks=pytest.mark.skipif(
        version("lightning").startswith("2.2."), reason="Lightning 2.2 runs FSDP only on a GPU"
    ),
)


@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", FSDP, "idist"])
def test_rank_0_writes_the_whole_gradients(launcher, tmp_path):
    launch(tmp_path, Path(__file__).with_name("frameworks.py"), launcher)

    events = read_events(tmp_path)
    expected, net = (truths("ignite"), "") if launcher == "idist" else (truths(), "net.")
    assert events.steps("gradient_norm/total") == list(expected)
    assert events.steps("memory_fullest_rank/rss") == list(expected)
    assert len(list(tmp_path.rglob("report.html"))) == 1
    assert not (tmp_path / "runs").exists()
    for x, truth in expected.items():
        for name, values in truth.gradients.items():
            assert_histogram(*events.histograms(f"gradients/{net}{name}")[x], values, 1e-4)
            assert_histogram(*events.histograms(f"parameters/{net}{name}")[x], truth.weights[name])
            norm = events.scalars(f"gradient_norm/{net}{name}")[x]
            assert norm == pytest.approx(np.linalg.norm(values), rel=1e-4)
