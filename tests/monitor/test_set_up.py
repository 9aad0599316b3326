"""The defaults' options and files, two monitors side by side, and the ways in which a run ends."""

import subprocess
import sys
import warnings
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from ignite.engine import create_supervised_trainer
from torch import nn
from torch.utils.data import DataLoader

import layerscope
from layerscope import LayerscopeWarning, probes, sinks
from layerscope.callbacks import ignite, lightning
from tests.support.loops import FRONTS, PROBES, QUIET, Module, Recipe, batches_of, mlp, train
from tests.support.memory_sink import MemorySink


def step(model, monitor, scale=1.0):
    model.zero_grad()
    (loss := model(torch.full((2, 6), scale)).square().sum()).backward()
    monitor.step(loss)
    return loss.item(), model[0].weight.grad.norm().item()


@pytest.mark.parametrize("front", FRONTS)
def test_defaults_take_a_prefix_and_each_probes_options(front):
    options = {"gradients": {"bins": 5, "every_n_steps": 2}, "erf": None}
    sink = train(front, Recipe(), lambda p: p.defaults(prefix="critic", **options)).sink

    drawn = sink.histograms("gradients/critic/0.weight")
    assert [len(summary.counts) for summary in drawn.values()] == [5] * 4
    assert len(sink.steps("parameters/critic/0.weight")) == 1
    assert all("critic" in tag for tag in sink.tags() - {"layerscope/notes"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient": {}}, "no probe called 'gradient'. Its probes are gradients, "),
        ({"gradients": 32}, "gradients must be a mapping"),
        ({"gradients": {"bin": 32}}, "'bin'"),
        ({"gradients": {"bins": 0}}, "bins must be"),
        ({"erf": {"strict": True}, "exclude": "erf"}, "erf has options, but is also in exclude"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        probes.defaults(**options)


@pytest.mark.parametrize("own_first", [False, True])
@pytest.mark.parametrize("front", FRONTS)
def test_a_probe_of_ones_own_replaces_the_default(front, own_first):
    def chosen(namespace):
        both = [*namespace.defaults(1), namespace.GradientHistograms(bins=5, include="0")]
        return both[::-1] if own_first else both

    sink = train(front, Recipe(), chosen).sink
    assert [len(s.counts) for s in sink.histograms("gradients/0.weight").values()] == [5]
    assert "gradients/2.weight" not in sink.tags()
    assert len(sink.steps("parameters/2.weight")) == 6


def engine_with(attach):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    engine = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())
    attach(engine, model, optimizer)
    engine.run(batches_of((6,)))


@pytest.mark.parametrize("order", [1, -1])
def test_also_when_ignite_gets_them_one_after_the_other(order):
    sink, both = MemorySink(), [ignite.defaults(1), ignite.GradientHistograms(bins=5)][::order]
    engine_with(lambda *parts: [ignite.attach(*parts, chosen, sink) for chosen in both])
    assert [len(s.counts) for s in sink.histograms("gradients/0.weight").values()] == [5]


def fit(callbacks, **options):
    model, optimizer, _, data = Recipe().build()
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, **QUIET, **options)
    trainer.fit(Module(Recipe(), model, optimizer), DataLoader(data, None))


def watch(chosen=None, outputs=None):
    model = mlp()
    with layerscope.watch(model, None, chosen, outputs) as monitor:
        step(model, monitor)


WITH_A_REPORT = {
    "lightning": lambda: fit(lightning.defaults()),
    "csv logger": lambda: fit(lightning.defaults(), logger=pl.loggers.CSVLogger("logs")),
    "logger=False": lambda: fit(lightning.defaults(), logger=False),
    "ignite": lambda: engine_with(ignite.attach),
    "watch": watch,
}
WITHOUT = {
    "fast_dev_run": lambda: fit(lightning.defaults(), fast_dev_run=True),
    "switched off": lambda: fit([*lightning.defaults(), lightning.Report(enabled=False)]),
    "own probes": lambda: watch(probes.WeightStats()),
    "own sink": lambda: watch(outputs=sinks.TensorBoard("board")),
}


@pytest.mark.parametrize("way", WITH_A_REPORT)
def test_the_defaults_with_no_sink_give_a_report_and_one_line(way, tmp_path, capsys):
    WITH_A_REPORT[way]()
    (report,) = tmp_path.rglob("report.html")
    (line,) = [each for each in capsys.readouterr().err.splitlines() if "layerscope:" in each]
    assert report.parents[1].name in line
    assert "report.html" in line
    assert layerscope.load_run(report.parent).scalars("loss")


@pytest.mark.parametrize("way", WITHOUT)
def test_who_gets_no_run_folder(way, tmp_path):
    WITHOUT[way]()
    assert not list(tmp_path.rglob("records.sqlite"))


def test_a_report_beside_the_defaults_is_the_only_one(tmp_path):
    fit([*lightning.defaults(), lightning.Report(path="mine")])
    assert list(tmp_path.rglob("report.html")) == [tmp_path / "mine/report.html"]


def test_a_remote_root_leaves_the_report_on_the_disk(tmp_path):
    fit([lightning.WeightStats(), lightning.Report()], default_root_dir="memory://a", logger=False)
    assert list(tmp_path.rglob("report.html")) == [tmp_path / "runs/default/run-1/report.html"]


def test_two_watches_that_would_share_a_tag_are_refused():
    sink = MemorySink()
    with (
        layerscope.watch(mlp(), None, probes.WeightStats(), sink),
        pytest.raises(ValueError, match=r"Another watch writes .* prefix"),
    ):
        layerscope.watch(mlp(), None, probes.WeightStats(), sink)


def test_a_second_models_defaults_get_a_prefix_and_its_loss_too():
    models, folder = [mlp(), mlp()], sinks.RunFolder("run", False)
    first = layerscope.watch(models[0], sinks=folder)
    with pytest.warns(LayerscopeWarning, match="the prefix 'Sequential'"):
        second = layerscope.watch(models[1], sinks=folder)
    with first, second:
        expected = {"": step(models[0], first), "/Sequential": step(models[1], second, 9.0)}

    stored = layerscope.load_run("run")
    for prefix, (loss, norm) in expected.items():
        assert stored.scalars(f"loss{prefix}") == [(0, pytest.approx(loss))]
        assert stored.scalars(f"gradient_norm{prefix}/0.weight") == [(0, pytest.approx(norm))]


def test_a_monitor_left_over_from_another_model_is_closed():
    sink, model = MemorySink(), mlp()
    earlier = layerscope.watch(model, None, probes.WeightStats(), sink)
    step(model, earlier)
    with pytest.warns(LayerscopeWarning, match="is now closed"):
        layerscope.watch(mlp(), None, probes.WeightStats(), sink).close()
    assert not earlier.is_running


def test_going_on_in_a_used_folder_is_said_and_a_new_model_warns(capsys):
    def one_step(model, **options):
        folder = sinks.RunFolder("run", False)
        with layerscope.watch(model, None, probes.WeightStats(), folder, **options) as monitor:
            step(model, monitor)

    one_step(model := mlp())
    one_step(model)
    assert "goes on from its step 1" in capsys.readouterr().err
    with pytest.warns(LayerscopeWarning, match="goes on from its step 2"):
        one_step(mlp())
    one_step(mlp(), start_step=3)


def test_each_run_of_a_process_gives_its_own_warnings():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(3):
            watch(probes.WeightStats(include="nothing"), [])
    assert len([each for each in shown if each.category is LayerscopeWarning]) == 3


def test_the_report_module_is_an_attribute():
    code = "import layerscope; layerscope.report.write_report"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    ("error", "is_crash"),
    [
        (SystemExit(0), False),
        (KeyboardInterrupt(), False),
        (SystemExit(3), True),
        (OSError(), True),
    ],
    ids=repr,
)
def test_a_stop_on_purpose_is_no_crash(front, error, is_crash, monkeypatch):
    def before_batch(model, index):
        if index == 3:
            raise error

    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning ignores Ctrl-C from then on
    chosen = lambda p: [*p.defaults(1), getattr(p, "Report", PROBES["ignite"].Report)(path="run")]  # noqa: E731
    is_swallowed = front == "lightning" and isinstance(error, KeyboardInterrupt)
    is_swallowed &= version("lightning").startswith("2.2.")
    with nullcontext() if is_swallowed else pytest.raises((type(error), SystemExit)):
        train(front, Recipe(before_batch=before_batch), chosen)
    page = Path("run/report.html").read_text("utf-8")
    assert ("Training ended early" in page) == is_crash
    assert ("Training was stopped at step" in page) != is_crash
