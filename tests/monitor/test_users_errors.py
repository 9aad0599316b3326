"""Under the defaults, a program with errors, threads and class state runs as it would alone."""

import random
import threading
from contextlib import nullcontext

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import transformers
from ignite.engine import Engine
from torch import nn
from torch.utils.data import DataLoader

import layerscope
from layerscope import probes
from layerscope.callbacks import ignite, lightning
from layerscope.callbacks.transformers import LayerscopeCallback
from tests.support.loops import QUIET
from tests.support.memory_sink import MemorySink

POINTS = ("forward", "loss", "backward", "clipping", "update")
FRONTS = ("alone", "counted", "ignite", "lightning", "transformers")
STEPS = 5


class Program:
    """It raises at each of `errors`, a set of (batch, point), and `catches` that or not."""

    def __init__(self, errors, catches):
        self.errors, self.catches, self.batch = errors, catches, -1
        self.raised, self.seen, self.drawn = [], [], []
        program = self

        class Counting(nn.Conv2d):
            calls = 0

            def forward(self, x):
                Counting.calls += 1
                program.draw_on_another_thread()
                program.reach("forward")
                return super().forward(x) * (1 + Counting.calls / 10)

            def extra_repr(self):
                return str(torch.rand(1))

        class Failing(torch.optim.Adam):
            def step(self, closure=None):
                loss = closure and closure()
                program.reach("update")
                super().step()
                return loss

        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        self.model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Dropout(0.2), Counting(2, 2, 3))
        self.optimizer = Failing(self.model.parameters(), 0.01)

    def draw_on_another_thread(self):
        loader = threading.Thread(
            target=lambda: self.drawn.append((np.random.random(), random.random()))
        )
        loader.start()
        loader.join()

    def reach(self, point):
        if (self.batch, point) in self.errors:
            self.raised.append(torch.OutOfMemoryError(point))
            raise self.raised[-1]

    def loss(self):
        self.batch += 1
        output = self.model(torch.randn(2, 1, 6, 6))
        output.register_hook(lambda _: self.reach("backward"))
        self.reach("loss")
        return output.square().mean()

    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.reach("clipping")

    def step(self):
        try:
            self.loss().backward()
            self.clip()
            self.optimizer.step()
        except torch.OutOfMemoryError as error:
            if not self.catches:
                raise
            self.seen.append(error)
        self.optimizer.zero_grad()

    def run(self, front, sink):
        try:
            getattr(self, f"_{front}")(sink)
        except torch.OutOfMemoryError as error:
            self.seen.append(error)
        assert self.seen == self.raised
        states = torch.get_rng_state().tolist(), np.random.random(), random.random()
        weights = [each.tolist() for each in self.model.parameters()]
        return list(map(str, self.seen)), self.drawn, states, weights

    def _alone(self, sink, optimizer=None):
        chosen = probes.defaults(2)
        with (
            layerscope.watch(self.model, optimizer, chosen, sink) if sink else nullcontext() as run
        ):
            for _ in range(STEPS):
                self.step()
                if run and optimizer:
                    run.step()

    def _counted(self, sink):
        self._alone(sink, self.optimizer)

    def _ignite(self, sink):
        engine = Engine(lambda *_: self.step())
        if sink:
            ignite.attach(engine, self.model, self.optimizer, probes.defaults(2), sink)
        engine.run(range(STEPS))

    def _lightning(self, sink):
        program = self

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = program.model

            def training_step(self, batch):
                return program.loss()

            def configure_gradient_clipping(self, *_, **__):
                program.clip()

            def configure_optimizers(self):
                return program.optimizer

        callbacks = lightning.defaults(2) if sink else []
        trainer = pl.Trainer(callbacks=callbacks, logger=False, max_epochs=1, **QUIET)
        if sink:
            layerscope.monitor_of(trainer).add_sink(sink)
        trainer.fit(Module(), DataLoader(range(STEPS)))

    def _transformers(self, sink):
        program = self

        class Trainer(transformers.Trainer):
            def compute_loss(self, *_, **__):
                return program.loss()

        class Clipping(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                program.clip()

        options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        Trainer(
            self.model,
            transformers.TrainingArguments(
                "out", max_steps=STEPS, remove_unused_columns=False, **options
            ),
            train_dataset=[{"x": 0}] * 8 * STEPS,
            optimizers=(self.optimizer, None),
            callbacks=[Clipping(), *[LayerscopeCallback(probes.defaults(2), sink)] * bool(sink)],
        ).train()


def assert_as_alone(front, errors, catches):
    sink = MemorySink()
    assert Program(errors, catches).run(front, sink) == Program(errors, catches).run(front, None)
    assert " failed (" not in sink.notes()


# A loop whose first update fails is told that there was none. Failures of ours stay errors.
QUIETLY = pytest.mark.filterwarnings(r"ignore:(?!.* failed \():layerscope.errors.LayerscopeWarning")


@QUIETLY
@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("batch", [0, 2, 3], ids=["first", "not sampled", "sampled"])
def test_an_error_arrives_as_itself(front, point, batch):
    assert_as_alone(front, {(batch, point)}, catches=False)


@QUIETLY
@pytest.mark.parametrize("seed", range(24))
def test_a_loop_that_catches_errors_at_random_points(seed):
    draw = random.Random(seed)
    errors = {(draw.randrange(STEPS), draw.choice(POINTS)) for _ in range(draw.randint(0, 4))}
    assert_as_alone(FRONTS[seed % 3], errors, catches=True)
