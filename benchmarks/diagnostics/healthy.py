"""Healthy set-ups, each of which resembles some fault. Each takes an architecture's class."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.diagnostics.models import WIDTH, Apply
from benchmarks.diagnostics.training import BATCH, STEPS, Run, draw

HEALTHY = {}


def healthy(build):
    HEALTHY[build.__name__] = build
    return build


def _pretrained(architecture):
    """Trained on the digits upside down."""

    def flipped(step):
        pixels, labels = draw()
        return pixels.flip(1), labels

    run = Run(architecture(), batch=flipped)
    for step in range(100):
        run.step(step)
    return run.model


def _trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class _Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class _Experts(nn.Module):
    """Top-1 routing with nothing to balance the load, so some experts may never be called."""

    def __init__(self, new_layer, axis):
        super().__init__()
        self.axis = axis
        self.experts = nn.ModuleList(nn.Sequential(new_layer(), nn.ReLU()) for _ in range(6))
        self.router = nn.Linear(self.experts[0][0].weight.shape[1], 6)

    def forward(self, x):
        features = x.movedim(self.axis, -1)
        weight, choice = (
            self.router(features.reshape(len(x), -1, features.shape[-1]).mean(1)).softmax(1).max(1)
        )
        added = torch.zeros_like(x)
        for index in choice.unique().tolist():
            added[choice == index] = self.experts[index](x[choice == index])
        return x + added * weight.view(-1, *[1] * (x.ndim - 1))


class _Branch(nn.Module):
    def __init__(self, layers, scale):
        super().__init__()
        self.layers, self.scale = layers, nn.Parameter(torch.tensor(scale))

    def forward(self, x):
        return x + self.scale * self.layers(x)


class _Lookup(nn.Module):
    """Each pixel's value picks a row of a table, most of whose rows are never used."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20_000, 2, sparse=True)

    def forward(self, x):
        return self.table((x * 16).long() + 300 * torch.arange(64)).mean(-1)


class _Game(Run):
    def step(self, step):
        (generator, critic), (generating, judging) = self.model.values(), self.optimizers
        real, fake = draw()[0] * 2 - 1, generator(torch.randn(BATCH, 16))
        judging.zero_grad()
        scores = critic(real)[:, 0], critic(fake.detach())[:, 0]
        (functional.softplus(-scores[0]) + functional.softplus(scores[1])).mean().backward()
        judging.step()
        generating.zero_grad()
        loss = functional.softplus(-critic(fake)[:, 0]).mean()
        loss.backward()
        generating.step()
        return loss.detach()


@healthy
def adam(architecture):
    return Run(architecture(), trace=True)


@healthy
def sgd_with_momentum_and_clipping(architecture):
    model = architecture()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4)
    return Run(model, [optimizer], clip=1.0)


@healthy
def adam_at_a_bold_rate(architecture):
    model = architecture()
    return Run(model, [torch.optim.AdamW(model.parameters(), 0.02)])


@healthy
def warm_up_and_decay_to_zero(architecture):
    def schedule(step):
        return min(step / 40, (1 + math.cos(math.pi * step / (STEPS - 1))) / 2)

    return Run(architecture(), schedule=schedule)


@healthy
def start_of_a_long_warm_up(architecture):
    model = architecture()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    return Run(model, [optimizer], schedule=lambda step: step / 100_000)


@healthy
def zero_initialized_adapters(architecture):
    model = _pretrained(architecture).requires_grad_(False)
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            parent, _, key = name.rpartition(".")
            setattr(model.get_submodule(parent), key, _Adapted(module))
    optimizer = torch.optim.AdamW(_trainable(model), 3e-3)
    return Run(model, [optimizer], schedule=lambda step: min(step / 100, 1))


@healthy
def frozen_backbone_then_unfrozen(architecture):
    model = _pretrained(architecture)
    run = Run(model, before_step=lambda step: model.requires_grad_(True) if step == 130 else None)
    model.requires_grad_(False).head.requires_grad_(True)
    return run


@healthy
def fine_tuning_at_1e_6(architecture):
    model = _pretrained(architecture)
    return Run(model, [torch.optim.AdamW(model.parameters(), 1e-6)])


@healthy
def sparse_embeddings(architecture):
    lookup, model = _Lookup(), architecture()
    sparse = torch.optim.SparseAdam(lookup.parameters(), 1e-4)
    return Run(nn.Sequential(lookup, model), [sparse, torch.optim.Adam(model.parameters(), 3e-3)])


@healthy
def mixture_of_experts(architecture):
    model = architecture()
    model.slot = _Experts(model.new_layer, 1 if isinstance(model.new_layer(), nn.Conv2d) else -1)
    return Run(model)


@healthy
def gan(architecture):
    generator = nn.Sequential(nn.Linear(16, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 64), nn.Tanh())
    model = nn.ModuleDict({"generator": generator, "critic": architecture()})
    optimizers = [torch.optim.Adam(m.parameters(), 2e-3, (0.5, 0.999)) for m in model.values()]
    return _Game(model, optimizers)


@healthy
def fp16_with_overflows(architecture):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=5)
    return Run(architecture(), dtype=torch.float16, scaler=scaler, trace=True)


@healthy
def bf16_with_accumulation(architecture):
    return Run(architecture(), dtype=torch.bfloat16, accumulate=2, batch=lambda step: draw(8))


@healthy
def residual_branches_scaled_by_1e_6(architecture):
    model = architecture()
    branches = (nn.Sequential(model.new_layer(), nn.GELU(), model.new_layer()) for _ in range(3))
    model.slot = nn.Sequential(*(_Branch(branch, 1e-6) for branch in branches))
    return Run(model)


@healthy
def memorizing_a_few_examples(architecture):
    model, (pixels, labels) = architecture(torch.tanh), draw(40)

    def batch(step):
        chosen = torch.randint(40, (8,))
        return pixels[chosen], labels[chosen]

    return Run(model, [torch.optim.Adam(model.parameters(), 0.01)], batch=batch)


@healthy
def minus_infinity_in_masked_logits(architecture):
    mask = Apply(lambda x: functional.pad(x, (0, 2), value=-math.inf))
    return Run(nn.Sequential(architecture(), mask), trace=True)
