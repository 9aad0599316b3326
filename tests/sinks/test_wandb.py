"""What the W&B sink stores, and how it fails."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import wandb

from layerscope.errors import LayerscopeWarning, RecordsLost
from layerscope.records import (
    Artifact,
    Frame,
    Histogram,
    HParams,
    Image,
    Points,
    Position,
    Scalar,
    Table,
)
from layerscope.sinks import WandB
from layerscope.sinks.wandb import history
from tests.support.frames import sampled, small_graph, summary_of
from tests.support.wandb_runs import offline_run, read_run


def written(*records):
    with offline_run("run"):
        sink = WandB()
        sink.write(Frame(0, records))
        sink.close()
    return read_run("run")


@pytest.mark.parametrize(
    ("name", "wrong"), [("run", "project"), ("run", wandb), ("step_key", 3), ("counter", "epoch")]
)
def test_a_wrong_argument_is_named(name, wrong):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        WandB(**{name: wrong})


def test_a_missing_package_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ModuleNotFoundError, match=r"layerscope\[wandb\]"):
        WandB()


def test_no_run_is_ever_started():
    sink = WandB()
    with pytest.raises(RuntimeError, match=r"call wandb\.init"):
        sink.write(sampled(0))
    sink.close()
    assert wandb.run is None
    assert not list(Path().iterdir())


def test_a_finished_run_is_named_and_the_next_is_found_after_a_close():
    sink = WandB()
    with offline_run("first") as run:
        sink.write(sampled(0))
        assert sink.run is run
        assert sink.destination == WandB(run).destination
        destination = sink.destination
    with pytest.raises(RuntimeError, match=f"{run.id} has finished"):
        sink.write(sampled(1))
    sink.close()
    with offline_run("second"):
        sink.write(sampled(2))
        assert sink.destination == pickle.loads(pickle.dumps(sink)).destination != destination
    assert read_run("first").scalars("norm") == {0: 0.5}
    assert read_run("second").scalars("norm") == {2: 2.5}


def test_a_deleted_folder_is_named():
    with offline_run("run") as run:
        sink = WandB()
        sink.write(sampled(0))
        shutil.rmtree(run.dir)
        with pytest.raises(FileNotFoundError, match="was deleted"):
            sink.write(sampled(1))


def test_a_spawned_process_leaves_nothing_waiting():
    code = """if True:
        from layerscope.records import Frame, Scalar
        sink.write(Frame(0, (Scalar("norm", 0.5),)))
        sink.write(Frame(9, (Scalar("norm", 9.5),)))
        sink.run.log({"loss": 1.0})
        sink.close()
    """
    with offline_run("run") as run:
        run.log({"loss": 2.0})
        spawn = multiprocessing.get_context("spawn")
        child = spawn.Process(target=exec, args=(code, {"sink": WandB(run)}))
        child.start()
        child.join()
    assert read_run("run").scalars("norm") == {0: 0.5, 9: 9.5}
    assert read_run("run").scalars("loss") == {0: 2.0, 1: 1.0}


def test_a_disabled_run_takes_everything_and_stores_nothing():
    """In a process of its own, because some releases of W&B pass the mode on to later runs."""
    code = """if True:
        import warnings, numpy as np, wandb
        from layerscope import LayerscopeWarning, records, sinks
        from tests.support.frames import small_graph
        warnings.simplefilter("error", LayerscopeWarning)
        with wandb.init(mode="disabled"):
            sink, image = sinks.WandB(), records.Image("i", np.zeros((2, 2, 3), np.uint8))
            sink.write(records.Frame(0, (small_graph(), image)))
            sink.close()
    """
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert not list(Path().rglob("*.json"))


def test_what_wandb_refuses_is_counted(monkeypatch):
    def refuse(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(history, "values_of", refuse)
    with offline_run("run") as run:
        sink = WandB()
        sink.write(sampled(0))
        sink.flush()
        with pytest.raises(OSError, match="No space left"):
            sink.write(sampled(1))
        with pytest.raises(RecordsLost, match=r"2 records were lost, of step 0.*No space left"):
            sink.close()
        run.log({"loss": 1.0}, commit=False)
        with pytest.warns(LayerscopeWarning, match=r"2 records were lost, of step 1.*No space"):
            run.finish()
    assert read_run("run").scalars("loss") == {0: 1.0}


def test_training_does_not_wait_for_wandb(monkeypatch):
    is_up, log = threading.Event(), wandb.sdk.wandb_run.Run.log

    def stuck(*args, **kwargs):
        assert threading.current_thread() is not threading.main_thread()
        is_up.wait()
        log(*args, **kwargs)

    monkeypatch.setattr(wandb.sdk.wandb_run.Run, "log", stuck)
    with offline_run("run"):
        sink = WandB(counter="free")
        sink.begin(Position())
        for step in range(5):
            sink.write(sampled(step))
            sink.flush()
        is_up.set()
        sink.close()
    assert list(read_run("run").scalars("norm")) == [0, 1, 2, 3, 4]


def test_waiting_rows_survive_an_exception_and_no_finish(monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # the child must start and end its own
    code = """if True:
        import wandb
        from layerscope import records, sinks
        run, sink = wandb.init(dir=".", mode="offline"), sinks.WandB()
        for step in range(3):
            sink.write(records.Frame(step, (records.Scalar("norm", step + 0.5),)))
        run.log({"loss": 1.0}, step=0)
        raise KeyboardInterrupt
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "KeyboardInterrupt" in result.stderr
    stored = read_run(".")
    assert stored.scalars("norm") == {0: 0.5, 1: 1.5, 2: 2.5}
    assert stored.scalars("loss") == {0: 1.0}


def test_what_is_kept_outside_the_history():
    Path("data").mkdir()
    Path("data/a.txt").write_text("a")
    stored = written(
        small_graph(),
        small_graph("critic"),
        HParams({"lr": 0.1}),
        HParams({"lr": 0.2, "amp": True}, {"accuracy": 0.5}),
        Artifact("../a b", Path("data")),
        Artifact("file", Path("data/a.txt")),
    )
    assert stored.graph() == stored.graph("critic")
    assert stored.graph()["edges"] == [["x", "body.0.linear"], ["body.0.linear", "act.relu"]]
    (linear,) = [node for node in stored.graph()["nodes"] if node["name"] == "body.0"]
    assert linear["class_name"] == "Linear(in_features=4, out_features=3)"
    assert linear["parameters"] == [["weight", [3, 4]], ["bias", [3]]]
    assert (linear["output_shape"], linear["num_parameters"]) == ([[-1, 3]], [15])
    assert (stored.config["lr"], stored.config["amp"]) == (0.2, True)
    assert stored.summary["accuracy"] == 0.5
    assert [[c.path for c in a.manifest.contents] for a in stored.artifacts] == [["a.txt"]] * 2


def test_a_table_is_one_of_wandbs_own():
    stored = written(Table("t", ("a", "b"), (("1", "2"),)))
    assert list(stored.values("t", "table-file")) == [0]


def test_points():
    positions = np.array([[0, 1, 2], [np.nan, 0, 0]], np.float32)
    stored = written(Points("a", positions), Points("b", positions, np.full((2, 3), 9, np.uint8)))
    assert stored.points("a")[0].tolist() == [[0, 1, 2]]
    assert stored.points("b")[0].tolist() == [[0, 1, 2, 9, 9, 9]]


def test_odd_keys_stay_apart_and_inside_the_run():
    tags = ["x" * 300, "x" * 301, "é" * 200, "../../../up", "/root", "a\\b:c*", "a\0", "", "_step"]
    pixels = np.zeros((2, 2, 3), np.uint8)
    records = [Image(tag, pixels) for tag in tags]
    records += [Table(f"{tag} ", ("a",), (("b",),)) for tag in tags]
    stored = written(*records, Scalar("a*b", 1.5), Scalar("_runtime", 2.5))
    (row,) = stored.rows
    paths = [value["path"] for value in row.values() if isinstance(value, dict)]
    assert len(set(paths)) == len(records)
    for path in paths:
        assert (stored.files / path).resolve(strict=True).is_relative_to(stored.files / "media")
    assert {1.5, 2.5} <= {row[key] for key in stored.tags() if isinstance(row[key], float)}


def test_ten_thousand_tensors_are_split_into_rows_and_warned_of_once():
    summary = summary_of(np.random.default_rng(0).normal(size=10**5) * 1e-7, 64)
    tags = [f"gradients/{i}" for i in range(10_001)]
    with offline_run("run"):
        sink = WandB()
        with pytest.warns(LayerscopeWarning, match="10,000 different keys.*include=") as caught:
            sink.write(Frame(5, tuple(Histogram(tag, summary) for tag in tags)))
        sink.write(sampled(6))
    stored = read_run("run")
    assert len(caught) == 1
    assert sum(stored.row_bytes) > 15e6
    assert max(stored.row_bytes) < 8e6
    assert all(list(stored.histograms(tag)) == [5] for tag in tags)
