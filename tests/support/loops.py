"""One training recipe, run through each front end, and through a loop with no layerscope in it."""

import copy
import logging
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import lightning.pytorch as pl
import numpy as np
import torch
from ignite.engine import Engine
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import layerscope
from layerscope import probes as plain_probes
from layerscope.callbacks import ignite as ignite_probes
from layerscope.callbacks import lightning as lightning_probes
from tests.support.memory_sink import MemorySink

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

FRONTS = ("watch", "ignite", "lightning")
PROBES = {"watch": plain_probes, "ignite": ignite_probes, "lightning": lightning_probes}
QUIET = {
    "accelerator": "cpu",
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def every_probe(namespace, every_n_steps):
    """Gradients and weights first."""
    return [
        *namespace.defaults(every_n_steps, erf=True),
        namespace.Samples(is_default=True),
        namespace.RunInfo(),
    ]


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout(0.2),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )


def batches_of(shape, count=6, size=4):
    generator = torch.Generator().manual_seed(1)
    return [
        (
            torch.randn(size, *shape, generator=generator),
            torch.randint(3, (size,), generator=generator),
        )
        for _ in range(count)
    ]


@dataclass
class Recipe:
    """A window ends after `accumulate` batches and at the end of an epoch, as in Lightning."""

    model: Callable = mlp
    data: Callable = lambda: batches_of((6,))
    optimizer: Callable = lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
    epochs: int = 1
    accumulate: int = 1
    clip: float | None = None
    bf16: bool = False
    init_scale: float | None = None
    before_batch: Callable = lambda model, index: None

    def build(self):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        model = self.model()
        scaler = self.init_scale and torch.amp.GradScaler("cpu", init_scale=self.init_scale)
        return model, self.optimizer(model.parameters()), scaler, self.data()

    def loss(self, model, batch):
        dtype = torch.bfloat16 if self.bf16 else torch.float16
        enabled = self.bf16 or bool(self.init_scale)
        with torch.autocast("cpu", dtype, enabled, cache_enabled=False):  # as Lightning has it
            return nn.functional.cross_entropy(model(batch[0]).float(), batch[1])


def cnn_recipe(**options):
    return Recipe(model=cnn, data=lambda: batches_of((1, 8, 8)), **options)


@dataclass
class Truth:
    """One optimizer step, as float64 arrays by name."""

    iteration: int
    loss: float
    scale: float | None
    weights: dict
    gradients: dict
    clipped: dict = field(default_factory=dict)
    after: dict = field(default_factory=dict)
    skipped: bool = False


@dataclass
class Outcome:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    sink: MemorySink | None = None
    monitor: object = None
    truths: list = field(default_factory=list)

    def __post_init__(self):
        self.state = {
            "model": copy.deepcopy(self.model.state_dict()),
            "optimizer": copy.deepcopy(self.optimizer.state_dict()["state"]),
            "torch": torch.get_rng_state(),
            "numpy": torch.from_numpy(np.random.get_state()[1].astype(np.int64)),
            "numpy position": np.random.get_state()[2],
            "python": torch.tensor(random.getstate()[1]),
            "training": [module.training for module in self.model.modules()],
        }


def assert_same_bits(first, second):
    torch.testing.assert_close(first.state, second.state, rtol=0, atol=0, equal_nan=True)


def arrays(model, of=lambda parameter: parameter):
    found = {name: of(parameter) for name, parameter in model.named_parameters()}
    return {
        k: v.detach().to_dense().double().numpy().copy() for k, v in found.items() if v is not None
    }


def x_of(front, index, truth):
    """The x-value of the `index`-th optimizer step."""
    return truth.iteration if front == "ignite" else index


def _with_last(data):
    iterator = iter(data)
    batch, index = next(iterator, None), 0
    while batch is not None:
        following = next(iterator, None)
        yield index, batch, following is None
        batch, index = following, index + 1


class _Stepper:
    """The recipe's training step. It ends with `zero_grad()`, as many do."""

    def __init__(self, recipe, model, optimizer, scaler, truths=None):
        self.recipe, self.model, self.optimizer, self.truths = recipe, model, optimizer, truths
        self.scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.iteration, self.losses = 0, []

    def __call__(self, index, batch, is_last):
        """Returns the window's mean loss at its end, and None before."""
        recipe, model, scaler = self.recipe, self.model, self.scaler
        recipe.before_batch(model, self.iteration)
        self.iteration += 1
        self.loss = recipe.loss(model, batch)
        scaler.scale(self.loss / recipe.accumulate).backward()
        self.loss = self.loss.detach()
        self.losses.append(self.loss.item())
        if (index + 1) % recipe.accumulate and not is_last:
            return None
        mean, self.losses, scale = float(np.mean(self.losses)), [], scaler.get_scale()
        if self.truths is not None:
            gradients = {k: v / scale for k, v in arrays(model, lambda p: p.grad).items()}
            shown = scale if scaler.is_enabled() else None
            self.truths.append(Truth(self.iteration, mean, shown, arrays(model), gradients))
            self.truths[-1].clipped = gradients
        if recipe.clip:
            scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
            if self.truths is not None:
                self.truths[-1].clipped = arrays(model, lambda p: p.grad)
        scaler.step(self.optimizer)
        scaler.update()
        self.optimizer.zero_grad()
        if self.truths is not None:
            self.truths[-1].after = arrays(model)
            self.truths[-1].skipped = scaler.get_scale() < scale
        return mean


def reference(recipe):
    """Train with no layerscope, and keep every step's tensors."""
    model, optimizer, scaler, data = recipe.build()
    truths = []
    _loop(recipe, _Stepper(recipe, model, optimizer, scaler, truths), data, None)
    return Outcome(model, optimizer, truths=truths)


def _loop(recipe, stepper, data, monitor):
    for _ in range(recipe.epochs):
        for item in _with_last(data):
            if (loss := stepper(*item)) is not None and monitor:
                monitor.step(loss)
        if monitor:
            monitor.epoch()


class Module(pl.LightningModule):
    """Holds the recipe's model as `net`, and has no `forward`."""

    def __init__(self, recipe, model, optimizer):
        super().__init__()
        self.net = model
        self.recipe, self.made_optimizer, self.iteration = recipe, [optimizer], 0

    def training_step(self, batch, index):
        self.recipe.before_batch(self.net, self.iteration)
        self.iteration += 1
        return self.recipe.loss(self.net, batch)

    def configure_optimizers(self):
        return self.made_optimizer[0]

    def configure_gradient_clipping(self, optimizer, *_, **__):
        if self.recipe.clip:
            if self.recipe.init_scale and optimizer.defaults.get("fused"):  # not yet unscaled
                self.trainer.precision_plugin.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.net.parameters(), self.recipe.clip)


def train(front, recipe, make_probes, logger=None, **trainer_options):
    """Train through a front end with `make_probes(namespace)`; None trains without layerscope.

    Records go to `logger`, which suits the front end, or else to `Outcome.sink`.
    """
    model, optimizer, scaler, data = recipe.build()
    probes = make_probes(PROBES[front]) if make_probes else []
    sink, monitor = MemorySink(), None
    stepper = _Stepper(recipe, model, optimizer, scaler)
    if front == "lightning":
        for probe in probes:
            probe.module = probe.module or "net"
        trainer = pl.Trainer(
            max_epochs=recipe.epochs,
            accumulate_grad_batches=recipe.accumulate,
            plugins=[MixedPrecision("16-mixed", "cpu", scaler)] if scaler else None,
            callbacks=probes,
            logger=logger or False,
            **QUIET,
            **trainer_options,
        )
        if probes:
            monitor = layerscope.monitor_of(trainer)
            monitor.add_sink(sink)
        loader = data
        if isinstance(data, list):  # with a generator of its own, a loader leaves the RNG alone
            loader = torch.utils.data.DataLoader(data, None, generator=torch.Generator())
        trainer.fit(Module(recipe, model, optimizer), loader)
    elif front == "ignite":

        def step(engine, item):
            stepper(*item)
            return stepper.loss

        engine = Engine(step)
        with ExitStack() as stack:
            if probes:
                handle = ignite_probes.attach(
                    engine, model, optimizer, probes, logger or sink, scaler
                )
                monitor = stack.enter_context(handle).monitor
            engine.run(_Epochs(data), max_epochs=recipe.epochs)
    elif probes:
        with layerscope.watch(model, optimizer, probes, logger or [sink], scaler) as monitor:
            _loop(recipe, stepper, data, monitor)
    else:
        _loop(recipe, stepper, data, None)
    return Outcome(model, optimizer, sink, monitor)


class _Epochs:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return _with_last(self.data)
