"""A field takes about a training step's memory, and gives it back at once if it fails."""

import gc
import tempfile
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from layerscope import effective_receptive_field
from layerscope.receptive_fields import feature_maps
from tests.support.twins import outside

DEPTH = 24


class Deep(nn.Module):
    """Counts how many of its layers' outputs are in memory at once, in a twin too."""

    outputs, counts = outside(), outside()

    def __init__(self, kind, error=None):
        super().__init__()
        self.kind, self.error = kind, error
        self.layers = nn.ModuleList(nn.Conv2d(2, 2, 3, padding=1) for _ in range(DEPTH))
        self.requires_grad_(kind != "frozen").to(memory_format=torch.channels_last)
        self.outputs.seen.clear()
        self.counts.seen.clear()

    def block(self, start, x):
        for layer in self.layers[start : start + 4]:
            x = x + layer(x).tanh()
            self.outputs.seen.append(weakref.ref(x.untyped_storage()))
            self.counts.seen.append(alive())
        return x

    def forward(self, x):
        for start in range(0, DEPTH, 4):
            if self.kind == "checkpointed" and self.training:
                x = checkpoint(self.block, start, x, use_reentrant=False)
            else:
                x = self.block(start, x)
            if self.error and start == 16 and len(self.counts.seen) > self.error[1]:
                raise self.error[0]("on purpose")
        return x


def alive():
    return sum(output() is not None for output in Deep.outputs.seen)


@pytest.fixture
def files(monkeypatch):
    """No pass is so small that it would fit anyway. Gives the temporary files that are opened."""
    monkeypatch.setattr(feature_maps, "_FEW_ELEMENTS", 0)
    opened, original = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: opened.append(original()) or opened[-1])
    return opened


@pytest.mark.parametrize("kind", ["frozen", "checkpointed", "plain"])
def test_a_pass_holds_no_more_than_a_training_step_and_gives_the_true_field(kind, files):
    model, x = Deep(kind), torch.randn(1, 2, 96, 96)
    model(x)
    in_training = max(Deep.counts.seen)
    field = effective_receptive_field(model, x)
    assert max(Deep.counts.seen) <= in_training + 1
    assert [file.closed for file in files] == ([] if kind == "plain" else [True])

    (gradient,) = torch.autograd.grad(model.eval()(x.requires_grad_())[..., 48, 48].sum(), x)
    expected = gradient.abs().mean((0, 1)).numpy()
    np.testing.assert_allclose(field.map, expected, atol=1e-5 * expected.max())


def test_a_frozen_models_batch_goes_through_in_parts_with_no_file(files):
    model, sizes = Deep("frozen"), outside()
    model.register_forward_pre_hook(lambda _, args: sizes.seen.append(len(args[0])))
    effective_receptive_field(model, torch.randn(64, 2, 8, 8), max_examples=4)
    assert (sizes.seen, files) == ([3, 2, 2], [])


def test_the_disk_is_not_filled(files, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10_000))
    with pytest.raises(ValueError, match=r"free space.*Pass data="):
        effective_receptive_field(Deep("frozen"), torch.randn(1, 2, 16, 16))
    assert [file.closed for file in files] == [True]


@pytest.mark.parametrize("layers_before", [0, DEPTH], ids=["in the trial", "in the measurement"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyError])
def test_a_failed_pass_is_freed_even_while_its_error_is_held(error, layers_before):
    model = Deep("plain", (error, layers_before))
    gc.disable()
    try:
        with pytest.raises((error, ValueError), match="on purpose") as caught:
            effective_receptive_field(model, torch.randn(4, 2, 8, 8))
        assert (alive(), caught.value.__traceback__ is None) == (0, False)
    finally:
        gc.enable()
    assert len(Deep.outputs.seen) > layers_before
