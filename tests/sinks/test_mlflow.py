"""What the MLflow sink stores, in which run, and from which front end."""

import math
import pickle
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest
from ignite.handlers import MLflowLogger
from lightning.pytorch.loggers import MLFlowLogger
from mlflow.store.tracking.file_store import FileStore

from layerscope.callbacks.ignite import attaching
from layerscope.callbacks.lightning import loggers
from layerscope.pictures.matrix import draw_matrix
from layerscope.records import (
    Artifact,
    Audio,
    Axis,
    Finding,
    Frame,
    HParams,
    Image,
    Matrix,
    Points,
    Scalar,
    Table,
    Text,
)
from layerscope.sinks import MLflow
from tests.support.events import decode_wav
from tests.support.frames import AWKWARD_TEXT, sampled, small_graph
from tests.support.loops import cnn_recipe, train
from tests.support.mlflow_runs import Run, local_store

ODD_TAGS = ["a@1", "a#1", "a1", "a_1", "a:1", "größe", "λ", "π", "", ".", "..", "./..a", "../up"]
ODD_TAGS += ["/root", "b//c", "b/c", "b/c/", "a\0", "a\n", "x" * 300, "x" * 301, "é" * 200]


@pytest.fixture(autouse=True)
def uri(tmp_path):
    with local_store(tmp_path / "store") as uri:
        yield uri


def written(*frames):
    with mlflow.start_run() as run:
        sink = MLflow()
        for frame in frames:
            sink.write(frame)
        sink.close()
        assert mlflow.active_run().info.run_id == run.info.run_id
    return Run(run.info.run_id)


def new_run(uri=None):
    return mlflow.MlflowClient(uri).create_run("0").info.run_id


@pytest.mark.parametrize("name", ["run_id", "tracking_uri"])
def test_a_wrong_argument_is_named(name):
    with pytest.raises(TypeError, match=f"{name} must be"):
        MLflow(**{name: 3})


def test_a_missing_package_gives_the_install_command(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "mlflow", None)
        with pytest.raises(ModuleNotFoundError, match=r"layerscope\[mlflow\]"):
            MLflow()


def test_no_run_is_ever_started():
    sink = MLflow()
    with pytest.raises(RuntimeError, match=r"call mlflow\.start_run"):
        sink.write(sampled(0))
    sink.close()
    assert mlflow.active_run() is None
    assert not list(Path().iterdir())


def test_the_sink_follows_the_active_run_and_keeps_the_last_for_the_report():
    sink, runs = MLflow(), []
    for step in range(2):
        with mlflow.start_run() as run:
            sink.write(sampled(step))
            runs.append(run.info.run_id)
    assert sink.destination == MLflow(runs[1]).destination != MLflow(runs[0]).destination
    Path("report.html").write_text("page")
    sink.store_report(Path("report.html"))
    sink.close()
    assert sink.run_id is None
    assert [Run(run).scalars("norm") for run in runs] == [{0: 0.5}, {1: 1.5}]
    assert (Run(runs[1]).files / "layerscope/report.html").read_text() == "page"


def test_a_named_run_in_another_store_survives_pickling():
    other = Path("other").absolute().as_uri()
    sink = MLflow(new_run(other), tracking_uri=other)
    with mlflow.start_run() as active:
        sink.write(sampled(0))
        copy = pickle.loads(pickle.dumps(sink))
        sink.close()
        copy.write(sampled(1))
        copy.close()
    assert Run(sink.run_id, other).scalars("norm") == {0: 0.5, 1: 1.5}
    assert Run(sink.run_id, other).status == "RUNNING"
    assert not Run(active.info.run_id).metrics


def test_scalars():
    values = Scalar("nan", math.nan), Scalar("inf", -math.inf), Scalar("größe/a.b", 0.1)
    stored = written(
        Frame(3, (*values, small_graph()), loss=1.0, metrics={"theirs": 2.0}),
        Frame(9, (Scalar("valid", 2.0),), axis=Axis("epoch", 1)),
        sampled(4),
    )
    assert set(stored.metrics) == {"nan", "inf", "größe/a.b", "valid", "norm"}
    assert math.isnan(stored.scalars("nan")[3])
    assert stored.scalars("inf") == {3: -math.inf}
    assert stored.scalars("größe/a.b") == {3: 0.1}
    assert stored.scalars("valid") == {1: 2.0}


def test_scalars_go_in_as_few_batches_as_mlflow_allows(monkeypatch):
    sizes, log_batch = [], FileStore.log_batch

    def counted(store, run_id, metrics, params, tags):
        sizes.append(len(metrics))
        log_batch(store, run_id, metrics, params, tags)

    monkeypatch.setattr(FileStore, "log_batch", counted)
    stored = written(Frame(0, tuple(Scalar(f"s/{i}", i) for i in range(1001))))
    assert (sizes, len(stored.metrics)) == ([1000, 1], 1001)


def test_odd_tags_stay_apart_and_inside_the_run():
    records = [HParams({tag: i for i, tag in enumerate(ODD_TAGS)})]
    for i, tag in enumerate(ODD_TAGS):
        records += [Scalar(tag, i), Image(tag, np.full((1, 1, 1), i, np.uint8)), Text(tag, str(i))]
    stored, numbers = written(Frame(0, tuple(records))), list(range(len(ODD_TAGS)))
    assert sorted(stored.metrics.values()) == sorted(map(int, stored.params.values())) == numbers
    assert sorted(pixels.item() for pixels in stored.images().values()) == numbers
    texts = {file.read_text() for file in stored.files.glob("layerscope/texts/*/0.txt")}
    assert texts > set(map(str, numbers))
    assert stored.metrics["a1"] == ODD_TAGS.index("a1")


@pytest.mark.parametrize("order", [1, -1])
def test_the_file_store_keeps_a_tag_that_is_also_a_folder(order):
    records = (Scalar("steps/loss", 1.0), Scalar("steps/loss/0", 2.0))[::order]
    stored = written(Frame(0, records), Frame(1, records))
    assert stored.scalars(records[0].tag) == dict.fromkeys([0, 1], records[0].value)
    (other,) = set(stored.metrics) - {records[0].tag}
    assert stored.scalars(other) == dict.fromkeys([0, 1], records[1].value)


def test_pictures_and_sounds():
    random = np.random.default_rng(0)
    pixels = {c: random.integers(0, 256, (5, 7, c), dtype=np.uint8) for c in (1, 3, 4)}
    matrix = Matrix("matrix", np.eye(2), ("a", "b"), ("a", "b"))
    sound = random.uniform(-1, 1, (50, 2)).astype(np.float32)
    records = [Image(f"image/{c}", each) for c, each in pixels.items()]
    records += [matrix, Points("points", np.eye(3, dtype=np.float32)), Audio("sound", sound, 8000)]
    stored = written(Frame(3, tuple(records)))
    images = stored.images()
    for channels, each in pixels.items():
        np.testing.assert_array_equal(images[f"image/{channels}", 3], each)
    np.testing.assert_array_equal(images["matrix", 3], draw_matrix(matrix))
    assert images["points", 3].shape == (450, 500, 3)
    samples, _ = decode_wav((stored.files / "layerscope/audio/sound/3.wav").read_bytes())
    np.testing.assert_allclose(samples, sound, atol=2e-5)


def test_texts_of_one_step_do_not_hide_each_other():
    with mlflow.start_run() as run:
        first, second = MLflow(), MLflow()
        first.write(Frame(3, (Text("text", AWKWARD_TEXT), Finding("dead", "fc", 3, "one"))))
        first.flush()
        second.write(Frame(3, (Finding("dead", "head", 3, "two"),)))
        second.write(Frame(4, (Table("text", ("a", "b"), (("1", "2"),)),)))
        second.close()
    stored = Run(run.info.run_id)
    assert stored.texts("text") == {3: AWKWARD_TEXT, 4: "a\tb\n1\t2"}
    assert stored.texts("diagnostics") == {
        3: "dead in fc at step 3: one\n\ndead in head at step 3: two"
    }


def test_a_changed_hyperparameter_costs_no_other():
    stored = written(
        Frame(0, (HParams({"lr": 0.1, "long": "x" * 7000}),)),
        Frame(9, (HParams({"lr": 0.2, "amp": True}, {"accuracy": 0.5}),)),
    )
    assert stored.params == {"lr": "0.1", "long": "x" * 6000, "amp": "True"}
    assert stored.scalars("accuracy") == {9: 0.5}
    assert stored.texts("hparams")[9] == "name\tvalue\nlr\t0.2\namp\tTrue\naccuracy\t0.5"


def test_artifacts_are_copied_inside_the_run():
    Path("data/deep").mkdir(parents=True)
    Path("data/deep/a.txt").write_text("a")
    records = Artifact("../../up", Path("data")), Artifact("one", Path("data/deep/a.txt"))
    folder = written(Frame(4, records)).files / "layerscope/artifacts"
    assert [file.read_text() for file in folder.glob("up-*/4/data/deep/a.txt")] == ["a"]
    assert (folder / "one/4/a.txt").read_text() == "a"


def assert_has_the_training(stored, prefix=""):
    """Every front end takes the same steps, and samples three of them."""
    truth = train("watch", cnn_recipe(), lambda p: p.defaults(3)).sink
    norms = list(stored.scalars(f"{prefix}gradient_norm/total").values())
    assert norms == pytest.approx(list(truth.scalars("gradient_norm/total").values()))
    assert len(norms) == 3
    assert any(key.startswith("erf/") for key, _ in stored.images())


def test_from_watch():
    with mlflow.start_run() as run:
        train("watch", cnn_recipe(), lambda p: p.defaults(3, erf=True), MLflow())
        assert Run(run.info.run_id).status == "RUNNING"
    assert_has_the_training(Run(run.info.run_id))


def test_from_ignite():
    other = Path("other").absolute().as_uri()
    with MLflowLogger(other) as logger:
        train("ignite", cnn_recipe(), lambda p: p.defaults(3, erf=True), logger)
        assert Run(logger.active_run.info.run_id).status == "RUNNING"
    assert_has_the_training(Run(logger.active_run.info.run_id, other))


def test_an_ignite_logger_keeps_its_own_run():
    with MLflowLogger() as logger, mlflow.start_run(nested=True):
        assert attaching._sink_for(logger).run_id == logger.active_run.info.run_id


def test_from_lightning(uri):
    other = Path("other").absolute().as_uri()
    logger = MLFlowLogger(tracking_uri=other, prefix="fit")
    run_id = logger.run_id
    mlflow.set_tracking_uri(uri)
    train("lightning", cnn_recipe(), lambda p: p.defaults(3, erf=True), logger)
    assert mlflow.active_run() is None
    assert_has_the_training(Run(run_id, other), prefix="fit-")


def test_lightnings_names_and_steps_stay_unless_two_tags_would_share_one(uri):
    logger = MLFlowLogger(tracking_uri=uri)
    sink = loggers._sink_for(logger, 50)
    sink.write(Frame(9, (Scalar("top@5", -1.0),), axis=Axis("epoch", 1)))
    sink.flush()
    stored = Run(logger.run_id)
    assert (stored.scalars("top5"), stored.scalars("epoch")) == ({9: -1.0}, {9: 1.0})
    for step in (10, 11):
        sink.write(Frame(step, tuple(Scalar(tag, 10 + i) for i, tag in enumerate(ODD_TAGS))))
    sink.close()
    metrics = Run(logger.run_id).metrics
    assert sorted(metrics.values()) == [-1, 1, *range(10, 10 + len(ODD_TAGS))]
    assert metrics["a1"] == 10 + ODD_TAGS.index("a1")
