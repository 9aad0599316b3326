"""Loops that edit gradients, export the model, change their optimizer or forget a call."""

import gc
import warnings

import lightning.pytorch as pl
import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers import FastaiLRFinder
from torch import nn
from torch.utils.data import DataLoader

import layerscope
from layerscope import LayerscopeWarning, probes
from layerscope.callbacks import ignite, lightning
from tests.support.logging_loops import Loop
from tests.support.loops import QUIET, batches_of, cnn, mlp
from tests.support.memory_sink import MemorySink

TOTAL = "gradient_norm/total"


def norm_of(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()


class Masking(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.norms = mlp(), []

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_after_backward(self):
        self.net[0].weight.grad.data.zero_()

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(norm_of(self))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Fetching(Masking):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


def fit(module, callbacks, **options):
    trainer, sink = (
        pl.Trainer(callbacks=callbacks, **{"logger": False, **QUIET, **options}),
        MemorySink(),
    )
    layerscope.monitor_of(trainer).add_sink(sink)
    trainer.fit(module, DataLoader(batches_of((6,)), None))
    return sink


@pytest.mark.parametrize("kind", [Masking, Fetching])
def test_lightning_reads_what_is_about_to_be_clipped(kind):
    module, callbacks = kind(), [lightning.GradientHistograms(every_n_steps=1)]
    sink = fit(module, callbacks, max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.01)
    assert len(module.norms) >= 6
    assert sink.scalars(TOTAL) == pytest.approx(dict(enumerate(module.norms)))


def test_a_lightning_metric_has_one_point_a_step(tmp_path):
    class Logging(Masking):
        def training_step(self, batch):
            loss = super().training_step(batch)
            self.log("loss", loss, on_step=True, on_epoch=True)
            return loss

    logger = pl.loggers.CSVLogger(tmp_path)
    fit(Logging(), [lightning.Report(path="run")], logger=logger, max_epochs=2, log_every_n_steps=3)
    assert [step for step, _ in layerscope.load_run("run").scalars("loss_step")] == [2, 5, 8, 11]


@pytest.mark.parametrize("after_clipping", [False, True])
def test_a_change_in_place_is_recorded(after_clipping):
    loop, probe = Loop(), probes.GradientHistograms(after_clipping=after_clipping)
    with loop.watch(probes=[probe]) as monitor:
        loop.train(loop.data[0], update=False)
        for parameter in loop.model.parameters():
            parameter.grad /= 4
        loop.optimizer.step()
        monitor.step()
    assert loop.sink.scalars(TOTAL)[0] == pytest.approx(norm_of(loop.model))


@pytest.mark.parametrize(
    "export", [lambda model, x: torch.jit.script(model), lambda model, x: torch.jit.trace(model, x)]
)
def test_torchscript_export_in_a_sampled_step(export):
    model, (x, _), sink = cnn().eval(), batches_of((1, 8, 8))[0], MemorySink()
    with layerscope.watch(model, probes=probes.defaults(1), sinks=[sink]):
        with warnings.catch_warnings():
            warnings.simplefilter("error", torch.jit.TracerWarning)
            exported = export(model, x)
        assert torch.equal(exported(x), model(x))


def test_a_forgotten_step_call_is_pointed_out():
    loop = Loop()
    with (
        pytest.warns(LayerscopeWarning, match=r"Call monitor\.step\(\)"),
        loop.watch(probes=[probes.GradientHistograms()]),
    ):
        loop.train(loop.data[0])


def test_an_optimizer_steps_in_a_split_of_any_name():
    loop = Loop()
    with loop.watch(probes=[probes.GradientHistograms(every_n_steps=1)]) as monitor:
        for batch in monitor.batches(loop.data, "pretrain"):
            loop.train(batch)
        assert len(list(monitor.batches(loop.data, "valid"))) == 4
    assert loop.sink.steps(TOTAL) == [0, 1, 2, 3]


def test_the_result_of_a_validation_is_its_mean():
    loop = Loop()
    with loop.watch(probes=[probes.RunInfo()]) as monitor:
        for value in monitor.batches([1.0, 2.0, 6.0], "valid"):
            monitor.log("error", value)
    assert "error/valid: 3" in loop.sink.records("run/results")[0][1].text


def test_a_replaced_optimizer_is_followed():
    loop = Loop()
    engine = Engine(lambda engine, batch: loop.train(batch))
    ignite.OptimizerStats(every_n_steps=4).attach(engine, loop.model, loop.optimizer, loop.sink)

    def replace():
        loop.optimizer = torch.optim.Adam(loop.model.parameters(), lr=0.25)

    engine.add_event_handler(Events.EPOCH_COMPLETED, replace)
    engine.run(loop.data, max_epochs=2)
    assert loop.sink.scalars("lr/0")[8] == 0.25
    assert "From step 5 on, an optimizer that was not given" in loop.sink.notes()


def test_each_ignite_attachment_has_its_own_loss():
    loops = Loop(), Loop()
    engine = Engine(lambda engine, batch: [loop.train(batch).item() for loop in loops])
    for index, loop in enumerate(loops):
        ignite.WeightStats().attach(
            engine, loop.model, loop.optimizer, loop.sink, None, lambda losses, i=index: losses[i]
        )
    losses = engine.run(loops[0].data[:1]).output
    assert [loop.sink.frames[0].loss for loop in loops] == losses


def test_a_new_engine_closes_what_an_interrupted_one_left_on_the_model():
    loop = Loop()

    def interrupted(engine, batch):
        raise KeyboardInterrupt

    first, second = Engine(interrupted), Engine(lambda engine, batch: loop.train(batch))
    for engine in (first, second):
        ignite.attach(engine, loop.model, loop.optimizer, logger=MemorySink())
    with pytest.raises(KeyboardInterrupt):
        first.run(loop.data)
    del first
    gc.collect()
    assert loop.model._forward_hooks
    second.run(loop.data)
    assert not loop.model._forward_hooks
    assert not loop.optimizer._optimizer_step_pre_hooks


def test_ignites_learning_rate_finder_leaves_no_records():
    loop = Loop()
    engine = create_supervised_trainer(loop.model, loop.optimizer, nn.MSELoss())
    ignite.GradientHistograms(every_n_steps=2).attach(engine, loop.model, loop.optimizer, loop.sink)
    saved = {"model": loop.model, "optimizer": loop.optimizer}
    with FastaiLRFinder().attach(engine, saved, num_iter=4, end_lr=0.2) as finding:
        finding.run(loop.data)
    engine.run(loop.data)
    assert loop.sink.steps(TOTAL) == [1, 2, 4]


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was_also_after_an_error(enabled):
    class Breaks(probes.GradientHistograms):
        def measure(self, step):
            raise ZeroDivisionError

    loop = Loop()
    (gc.enable if enabled else gc.disable)()
    try:
        with loop.watch(probes=[Breaks(strict=True)]) as monitor:
            loop.train(loop.data[0])
            assert gc.isenabled() == enabled
            with pytest.raises(ZeroDivisionError):
                monitor.step()
            assert gc.isenabled() == enabled
    finally:
        gc.enable()
