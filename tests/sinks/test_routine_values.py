"""Every step's numbers reach a logger as their mean and extremes, at the trainer's own pace."""

import csv
import math
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import mlflow
import numpy as np
import pytest
import torch
import wandb
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger
from torch.utils.data import DataLoader
from transformers import TrainerCallback

import layerscope
from layerscope import sinks
from layerscope.callbacks import lightning
from layerscope.callbacks.transformers import LayerscopeCallback
from layerscope.records import Frame, Position, Scalar
from layerscope.sinks.pace import Mean
from tests.callbacks.test_transformers import plain_loop, trainer_of
from tests.support import mlflow_runs
from tests.support.loops import QUIET
from tests.support.wandb_runs import offline_run, read_run

STEPS = 1020
LOSSES = [{73: 1e6, 711: -5.0}.get(step, 1 / (step + 1)) for step in range(STEPS)]
pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def feed(sink, after_step=lambda step: None, late=0):
    """As the monitor does: a sampled step brings all routine values that are still `late`."""
    sink.begin(Position())
    done = 0
    for step in range(STEPS):
        is_sampled = step % 50 == 49
        while done <= step - (0 if is_sampled or step == STEPS - 1 else late):
            for tag in ("steps/loss", "critic/steps/loss"):  # the spike stands out
                sink.write(Frame(done, (Scalar(tag, LOSSES[done]),), is_routine=done != 73))
            done += 1
        if is_sampled:
            sink.write(Frame(step, (Scalar("sampled", step),)))
        sink.advance(Position(step + 1))
        after_step(step)
    sink.close()


def assert_means_and_extremes(scalars, values, tag="steps/loss", first=0):
    """Each point sums up the steps since the one before, and the last one is the last step."""
    ends = [x - first + 1 for x in scalars(tag)]
    assert ends[-1] == len(values)
    parts = np.split(np.array(values), ends[:-1])
    for suffix, function in [("", np.mean), ("_min", np.min), ("_max", np.max)]:
        assert list(scalars(tag + suffix).values()) == pytest.approx([*map(function, parts)], 1e-5)


def every(period, log):
    return lambda run, step: log(run, step) if step % period == period - 1 else None


USERS = {
    "silent": lambda run, step: None,
    "every tenth, with step=": every(10, lambda run, step: run.log({"own": step}, step=step)),
    "every tenth": every(10, lambda run, step: run.log({"own": step})),
    "by epoch": every(200, lambda run, step: run.log({"own": step}, step=step // 200)),
}


@pytest.mark.parametrize(("user", "late"), [*((user, 3) for user in USERS), ("every tenth", 0)])
def test_wandb_keeps_the_extremes_whatever_the_user_logs(user, late):
    with offline_run("alone") as run:
        for step in range(STEPS):
            USERS[user](run, step)
    with offline_run("shared") as run:
        sink = sinks.WandB(run, every_n_steps=10 if user == "by epoch" else 50)
        feed(sink, lambda step: (sink._outbox.wait(), USERS[user](run, step)), late)
    found, alone = read_run("shared"), read_run("alone")

    assert found.scalars("own") == alone.scalars("own")
    for tag in ("steps/loss", "critic/steps/loss"):
        assert_means_and_extremes(found.scalars, LOSSES, tag)
    assert all(x == value for x, value in found.scalars("sampled").items())
    if user == "by epoch":
        assert len(found.scalars("steps/loss")) < STEPS / 10  # some were joined
    else:
        assert list(found.scalars("steps/loss")) == [*range(49, STEPS, 50), STEPS - 1]
        assert list(found.scalars("sampled")) == list(range(49, STEPS, 50))


def test_mlflow_gets_one_point_for_fifty_steps():
    with mlflow_runs.local_store("store"), mlflow.start_run() as active:
        feed(sinks.MLflow(), late=3)
        found = mlflow_runs.Run(active.info.run_id)
        assert_means_and_extremes(found.scalars, LOSSES)
        assert list(found.scalars("steps/loss")) == [*range(49, STEPS, 50), STEPS - 1]


@pytest.mark.parametrize("values", [(1.0, math.nan, 2.0), (math.nan, 1.0)])
def test_one_nan_shows_in_the_mean_and_both_extremes(values):
    first, *others = (Mean("a", value, value, value) for value in values)
    for other in others:
        first = first.joined(other)
    assert np.isnan([first.value, first.low, first.high]).all()


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses = torch.nn.Linear(4, 1), []

    def training_step(self, batch):
        loss = (self.net(batch) - batch[:, :1]).square().mean()
        self.losses.append(loss.item())
        self.log("own", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_lightnings_loggers_get_them_at_its_own_pace():
    module, table = Regression(), CSVLogger("logs")
    with offline_run("run") as run, mlflow_runs.local_store("store") as uri:
        tracker = MLFlowLogger(tracking_uri=uri)
        pl.Trainer(
            callbacks=lightning.defaults(),
            logger=[WandbLogger(experiment=run), table, tracker],
            log_every_n_steps=25,
            max_epochs=1,
            **QUIET,
        ).fit(module, DataLoader(torch.randn(100, 64, 4), None))
        in_mlflow = mlflow_runs.Run(tracker.run_id)
        assert run.step > 8  # its own rows have not waited for the run's end
    with Path(table.log_dir, "metrics.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))

    def in_table(tag):
        return {int(row["step"]): float(row[tag]) for row in rows if row[tag]}

    in_wandb = read_run("run")
    for scalars in (in_wandb.scalars, in_table, in_mlflow.scalars):
        assert list(scalars("steps/loss")) == [24, 49, 74, 99]
        assert_means_and_extremes(scalars, module.losses)
    assert [row["trainer/global_step"] for row in in_wandb.rows if "own" in row] == [24, 49, 74, 99]
    assert max(len(rows), len(in_wandb.rows)) <= 12


def test_a_tracker_that_counts_its_calls_gets_no_more_of_them():
    class Tracker(TrainerCallback):
        __module__ = "transformers.integrations.integration_utils"

        def __init__(self):
            self.calls = {}

        def on_log(self, args, state, control, logs=None, **_):
            self.calls[len(self.calls), state.global_step] = logs

    bare, watched = Tracker(), Tracker()
    trainer_of(bare, logging_steps=2).train()
    trainer = trainer_of(watched, LayerscopeCallback(), logging_steps=2)
    trainer.train()

    def scalars(tag):
        return {step: logs[tag] for (_, step), logs in watched.calls.items() if tag in logs}

    assert list(watched.calls) == list(bare.calls)
    assert scalars("loss") == {step: bare.calls[i, step]["loss"] for i, step in [(0, 2), (1, 4)]}
    assert_means_and_extremes(scalars, [truth.loss for truth in plain_loop().values()], first=1)
    assert not any("steps/loss" in entry for entry in trainer.state.log_history)
    assert list(vars(watched)) == ["calls"]


def test_the_trainers_wandb_rows_come_at_its_own_pace():
    with offline_run("run"):
        trainer_of(LayerscopeCallback(), logging_steps=2, report_to=["wandb"]).train()
    losses = [truth.loss for truth in plain_loop().values()]
    assert list(read_run("run").scalars("steps/loss")) == [2, 4]
    assert_means_and_extremes(read_run("run").scalars, losses, first=1)


def steps_of(monitor, model, count):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(count):
        optimizer.zero_grad()
        (loss := model(torch.ones(2, 4)).square().mean()).backward()
        optimizer.step()
        monitor.step(loss)
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("is_named", [False, True])
def test_a_wandb_run_that_starts_after_watch_is_picked_up(is_named):
    model = torch.nn.Linear(4, 1)
    with (
        layerscope.watch(model, sinks=sinks.WandB() if is_named else None) as monitor,
        offline_run("run"),  # it also finishes first
    ):
        losses = steps_of(monitor, model, 60)
        if is_named:
            monitor.close()
    stored = read_run("run")
    assert_means_and_extremes(stored.scalars, losses)
    assert list(stored.scalars("gradient_norm/total")) == [0, 49]
    assert stored.texts("diagnostics")


def test_a_late_wandb_run_does_not_get_two_models_under_one_tag(capsys):
    models = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
    with layerscope.watch(models[0]) as first, layerscope.watch(models[1]) as second:
        assert wandb.run is None
        with offline_run("run"):
            losses = steps_of(first, models[0], 3)
            steps_of(second, models[1], 5)
    assert_means_and_extremes(read_run("run").scalars, losses)
    assert "another model's values" in capsys.readouterr().err


def test_a_script_that_closes_nothing_gets_its_last_step_into_wandb(monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # the child must start and end its own
    code = """if True:
        import torch, layerscope
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        layerscope.watch(model)
        import wandb
        wandb.init(dir=".")
        for step in range(60):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "LayerscopeWarning" not in done.stderr
    assert list(read_run(".").scalars("steps/gradient_norm")) == [49, 59]
