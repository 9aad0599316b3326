"""Faults to plant. Each takes an architecture's class, and gives a run that knows its culprits."""

import math

import torch
from torch import nn

from benchmarks.diagnostics.models import Apply
from benchmarks.diagnostics.training import Run, cross_entropy, draw, return_free_memory

BAD_STEP = 73  # not a sampled step
SPIKE_STEP = 129  # a sampled one: a spike between samples is not seen
FAULTS = {}


def fault(kind):
    def register(plant):
        FAULTS[plant.__name__] = kind, plant
        return plant

    return register


def _from_bad_step(model, function):
    """Puts `function` in the slot once the bad step has come."""
    model.slot = Apply(lambda x: x * 1)

    def before_step(step):
        if step == BAD_STEP:
            model.slot.function = function

    return before_step


def _tower(model, activation, gain=None):
    layers = [model.new_layer() for _ in range(10)]
    for layer in layers if gain else ():
        nn.init.kaiming_normal_(layer.weight)
        layer.weight.data *= gain
    model.slot = nn.Sequential(*(part for layer in layers for part in (layer, activation())))
    return Run(model, culprits=[model.first, "slot"])


def _with_rate(model, rate):
    own = list(model.get_submodule(model.hidden).parameters())
    rest = [p for p in model.parameters() if all(p is not other for other in own)]
    optimizer = torch.optim.Adam([{"params": rest}, {"params": own, "lr": rate}], 3e-3)
    return Run(model, [optimizer], culprits=[model.hidden])


@fault("non_finite")
def nan_in_one_batch(architecture):
    def batch(step):
        pixels, labels = draw()
        if step == BAD_STEP:
            pixels[3, 5] = math.nan
        return pixels, labels

    return Run(architecture(), batch=batch, trace=True, culprits=["input"])


@fault("non_finite")
def log_of_zero(architecture):
    model = architecture()
    before_step = _from_bad_step(model, lambda x: x.relu().log())
    return Run(model, before_step=before_step, trace=True, culprits=["slot"])


@fault("non_finite")
def sqrt_of_zero_in_backward(architecture):
    model = architecture()
    before_step = _from_bad_step(model, lambda x: x + (x - x.detach()).square().sqrt())
    return Run(model, before_step=before_step, trace=True, culprits=["slot"])


@fault("non_finite")
def corrupted_weight(architecture):
    model = architecture()

    def before_step(step):
        if step == BAD_STEP:
            next(model.get_submodule(model.hidden).parameters()).data.view(-1)[0] = math.nan

    return Run(model, before_step=before_step, trace=True, culprits=[model.hidden])


@fault("non_finite")
def all_targets_ignored(architecture):
    def loss(output, labels, step):
        return cross_entropy(output, labels * 0 - 100 if step == BAD_STEP else labels, step)

    return Run(architecture(), loss=loss, trace=True, culprits=["loss"])


@fault("non_finite")
def collapsing_loss_scale(architecture):
    run = sqrt_of_zero_in_backward(architecture)
    run.dtype, run.scaler, run.trace = torch.float16, torch.amp.GradScaler("cpu"), False
    return run


@fault("dead_units")
def negative_bias(architecture):
    model = architecture()
    model.get_submodule(model.gated).bias.data.fill_(-8)
    return Run(model, culprits=[model.gated])


@fault("saturated_units")
def large_weights_before_tanh(architecture):
    model = architecture(torch.tanh)
    model.get_submodule(model.gated).weight.data *= 100
    return Run(model, culprits=[model.gated])


@fault("vanishing_gradients")
def ten_sigmoid_layers(architecture):
    return _tower(architecture(), nn.Sigmoid)


@fault("exploding_gradients")
def ten_sine_layers_with_large_weights(architecture):
    """With ReLU the outputs would grow too, and a normalization after them would undo it all."""
    return _tower(architecture(), lambda: Apply(torch.sin), gain=3.0)


@fault("exploding_gradients")
def outlier_in_the_loss(architecture):
    def loss(output, labels, step):
        return cross_entropy(output, labels, step) * (1000 if step == SPIKE_STEP else 1)

    def find_leader(step):
        if step == SPIKE_STEP:
            name, _ = max(run.model.named_parameters(), key=lambda item: item[1].grad.norm())
            run.culprits.append(name.rpartition(".")[0])

    run = Run(architecture(), loss=loss, after_backward=find_leader)
    return run


@fault("not_in_optimizer")
def head_replaced_after_the_optimizer(architecture):
    run = Run(architecture(), culprits=["head"])
    run.model.head = nn.Linear(run.model.head.in_features, 10)
    return run


@fault("no_gradient")
def detached_branch(architecture):
    model = architecture()
    model.slot = Apply(torch.Tensor.detach)
    return Run(model, culprits=[model.before_slot])


@fault("gradients_not_zeroed")
def no_zero_grad(architecture):
    return Run(architecture(), zero_grad=False)


@fault("update_too_large")
def one_rate_of_1(architecture):
    return _with_rate(architecture(), 1.0)


@fault("update_too_large")
def adam_at_0_3(architecture):
    model = architecture()
    return Run(model, [torch.optim.Adam(model.parameters(), 0.3)])


@fault("update_too_small")
def one_rate_of_1e_9(architecture):
    return _with_rate(architecture(), 1e-9)


@fault("update_too_small")
def sgd_at_1e_7(architecture):
    model = architecture()
    return Run(model, [torch.optim.SGD(model.parameters(), 1e-7)])


@fault("gradient_underflow")
def fp16_without_a_scaler(architecture):
    def loss(output, labels, step):  # as if it were the mean over three million tokens
        return cross_entropy(output, labels, step) * 1e-5

    return Run(architecture(), loss=loss, dtype=torch.float16)


@fault("memory_leak")
def a_megabyte_kept_each_step(architecture):
    return_free_memory()
    kept = []

    def loss(output, labels, step):
        kept.append(output.detach().repeat(1, 800))
        return cross_entropy(output, labels, step)

    return Run(architecture(), loss=loss, culprits=["process"])
