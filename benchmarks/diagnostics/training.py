"""One training run with many knobs, watched by `Diagnostics`."""

import ctypes
import gc
import platform
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import layerscope
from layerscope.probes import Diagnostics

STEPS, EVERY_N_STEPS, BATCH = 200, 10, 32


@cache
def digits():
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)


def draw(size=BATCH):
    pixels, labels = digits()
    chosen = torch.randint(len(labels), (size,))
    return pixels[chosen], labels[chosen]


def cross_entropy(output, labels, step):
    return functional.cross_entropy(output.float(), labels)


@dataclass
class Run:
    """`culprits` are the layers that a finding may name; with none, any layer will do."""

    model: nn.Module
    optimizers: list = field(default_factory=list)
    schedule: Callable[[int], float] | None = None
    batch: Callable = lambda step: draw()
    loss: Callable = cross_entropy
    before_step: Callable = lambda step: None
    after_backward: Callable = lambda step: None
    accumulate: int = 1
    dtype: torch.dtype | None = None
    scaler: torch.amp.GradScaler | None = None
    clip: float | None = None
    zero_grad: bool = True
    trace: bool = False
    culprits: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.optimizers = self.optimizers or [torch.optim.Adam(self.model.parameters(), 3e-3)]
        self.rates = [(g, g["lr"]) for o in self.optimizers for g in o.param_groups]

    def step(self, step):
        scaler = self.scaler or torch.amp.GradScaler("cpu", enabled=False)
        for group, rate in self.rates if self.schedule else ():
            group["lr"] = rate * self.schedule(step)
        self.before_step(step)
        for _ in range(self.accumulate):
            inputs, labels = self.batch(step)
            with torch.autocast("cpu", self.dtype, enabled=self.dtype is not None):
                loss = self.loss(self.model(inputs), labels, step)
            scaler.scale(loss / self.accumulate).backward()
        self.after_backward(step)
        for optimizer in self.optimizers:
            if self.clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
            scaler.step(optimizer)
            if self.zero_grad:
                optimizer.zero_grad()
        scaler.update()
        return loss.detach()


def return_free_memory():
    """Else a leak would first fill what earlier runs have freed, and the process would not grow."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def diagnose(build, seed, every_n_steps=EVERY_N_STEPS, steps=STEPS):
    """The run that `build()` makes, after training, and its findings."""
    torch.manual_seed(seed)
    run = build()
    probe = Diagnostics(every_n_steps=every_n_steps, trace_non_finite=run.trace, strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", layerscope.LayerscopeWarning)
        with layerscope.watch(run.model, run.optimizers, [probe], [], run.scaler) as monitor:
            for step in range(steps):
                monitor.step(run.step(step))
    return run, probe.findings
