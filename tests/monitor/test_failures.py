"""A probe or sink that fails costs one warning, and nothing else."""

import errno
import shutil
from dataclasses import dataclass

import pytest
import torch
import wandb

import layerscope
from layerscope import LayerscopeWarning, probes, sinks
from layerscope.callbacks.lightning import ProbeCallback
from layerscope.readings.reader import Reader
from tests.support.loops import FRONTS, Recipe, assert_same_bits, mlp, train
from tests.support.memory_sink import MemorySink
from tests.support.wandb_runs import offline_run

MOMENTS = ["start", "see_example", "plan", "measure", "end_epoch", "finish", "release"]


def broken(moment, **options):
    def fail(self, *_):
        raise ZeroDivisionError("on purpose")

    members = {moment: fail, "needs_example": True}
    kind = type("Broken", (probes.StepProbe, ProbeCallback), members)
    return dataclass(kw_only=True, eq=False)(kind)(every_n_steps=1, **options)


def ours(caught):
    return [str(w.message) for w in caught if w.category is LayerscopeWarning]


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_probe_that_throws(front, moment):
    recipe = Recipe(epochs=2)
    with pytest.warns(LayerscopeWarning) as caught:
        outcome = train(
            front, recipe, lambda p: [broken(moment), p.GradientHistograms(every_n_steps=1)]
        )

    (message,) = ours(caught)
    assert "Broken failed (ZeroDivisionError: on purpose)" in message
    assert len(outcome.sink.steps("gradient_norm/total")) == 12
    assert_same_bits(outcome, train(front, recipe, None))


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("moment", ["start", "see_example", "measure"])
def test_strict_raises(front, moment):
    with pytest.raises(ZeroDivisionError):
        train(front, Recipe(), lambda p: [broken(moment, strict=True)])


def test_a_reader_that_throws_inside_backward():
    class Bad(Reader):
        def after_backward(self):
            raise OSError("on purpose")

    class Uses(probes.StepProbe):
        def plan(self, step):
            step.reader(Bad)

    with pytest.warns(LayerscopeWarning, match="on purpose") as caught:
        outcome = train(
            "watch", Recipe(), lambda p: [Uses(every_n_steps=1), p.GradientHistograms()]
        )
    assert len(ours(caught)) == 1
    assert outcome.sink.steps("gradient_norm/total") == [0]


class FullDisk(MemorySink):
    def write(self, frame):
        if 1 <= frame.step <= 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        super().write(frame)


def weights(namespace, **options):
    return [namespace.WeightStats(every_n_steps=1, **options)]


def test_a_full_disk_warns_once_and_writing_resumes():
    full, other = FullDisk(), MemorySink()
    with pytest.warns(LayerscopeWarning, match="FullDisk.*No space left") as caught:
        train("watch", Recipe(), weights, [full, other])

    assert len(ours(caught)) == 1
    assert full.steps("parameters/0.bias") == [0, 4, 5]
    assert other.steps("parameters/0.bias") == [0, 1, 2, 3, 4, 5]
    with pytest.raises(OSError, match="No space left"):
        train("watch", Recipe(), lambda p: weights(p, strict=True), [FullDisk()])


@pytest.mark.parametrize("kind", [sinks.TensorBoard, sinks.RunFolder])
def test_a_deleted_log_folder(kind):
    sink, other = kind("logs"), MemorySink()

    def delete(_, iteration):
        if iteration == 2:
            sink.flush()
            shutil.rmtree("logs")

    with pytest.warns(LayerscopeWarning, match="logs") as caught:
        train("watch", Recipe(before_batch=delete), weights, [sink, other])
    assert len(ours(caught)) == 1
    assert len(other.steps("parameters/0.bias")) == 6


def test_a_finished_wandb_run(tmp_path):
    def finish(_, iteration):
        if iteration == 2:
            wandb.finish()

    other = MemorySink()
    with offline_run(tmp_path), pytest.warns(LayerscopeWarning, match="finished") as caught:
        train("watch", Recipe(before_batch=finish), weights, [sinks.WandB(), other])
    assert len(ours(caught)) == 1
    assert len(other.steps("parameters/0.bias")) == 6


def test_a_tensor_that_cannot_be_read_spoils_no_other():
    model, sink = mlp(), MemorySink()
    model.register_buffer("nowhere", torch.empty(3, device="meta"))
    model.register_buffer("odd", torch.tensor([float("nan"), float("inf")]))
    model.register_buffer("empty", torch.empty(0))
    model.register_buffer("flags", torch.tensor([True, False]))
    with (
        pytest.warns(LayerscopeWarning, match="nowhere cannot be summarized"),
        layerscope.watch(model, probes=probes.WeightStats(buffers=True), sinks=sink) as monitor,
    ):
        monitor.step()

    assert sink.scalars("buffer_non_finite/odd") == {0: 2}
    assert sink.scalars("buffer_norm/flags") == {0: 1}
    assert "parameters/0.weight" in sink.tags()
    assert "buffers/odd" not in sink.tags()


def test_a_loss_that_is_no_number():
    with (
        pytest.warns(LayerscopeWarning, match="Reading the loss failed"),
        layerscope.watch(mlp(), probes=probes.WeightStats(), sinks=[]) as monitor,
    ):
        monitor.step({"a": 1})
