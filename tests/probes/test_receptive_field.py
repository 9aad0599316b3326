import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerscope
from layerscope import LayerscopeWarning, effective_receptive_field, probes
from layerscope.errors import DoesNotFit
from layerscope.readings.target import Target
from layerscope.twin.example import Example
from tests.support import loops
from tests.support.memory_sink import MemorySink
from tests.support.twins import outside


def run(probe, model=None, data=None, epochs=1, start_step=0, last_epoch_ends=True):
    model, sink = model or loops.cnn(), MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with layerscope.watch(model, optimizer, [probe], [sink], start_step=start_step) as monitor:
        for epoch in range(epochs):
            for x, *_ in data or loops.batches_of((1, 8, 8), count=3):
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                monitor.step()
            if last_epoch_ends or epoch < epochs - 1:
                monitor.epoch()
    return sink


@pytest.mark.parametrize("front", loops.FRONTS)
def test_the_first_and_last_fields_are_those_of_the_first_and_last_weights(front):
    recipe = loops.cnn_recipe(epochs=2, accumulate=2)
    untrained, _, _, data = recipe.build()
    outcome = loops.train(front, recipe, lambda space: [space.EffectiveReceptiveField()])
    sink = outcome.sink
    assert (len(sink.steps("erf/initial")), len(sink.steps("erf/trained"))) == (1, 2)
    for index, model in ((0, untrained), (-1, outcome.model)):
        x = data[0][0].requires_grad_()
        (gradient,) = torch.autograd.grad(model.eval()[:5](x)[:, :, 4, 4].sum(), x)
        mass = gradient.abs().sum(dim=(0, 1)).double().numpy()
        for axis, name in enumerate("xy"):
            variance = np.cov(np.arange(8), aweights=mass.sum(axis), ddof=0)
            found = list(sink.scalars(f"erf/sigma_{name}").values())[index]
            assert found == pytest.approx(np.sqrt(variance), rel=1e-5)


@pytest.mark.parametrize("front", loops.FRONTS)
def test_training_gives_the_same_bits(front):
    def model():
        network = loops.cnn()
        network.insert(5, nn.BatchNorm2d(4).eval().requires_grad_(False))
        return network

    def data():
        images, labels = map(torch.cat, zip(*loops.batches_of((1, 8, 8), count=3), strict=True))
        return DataLoader(TensorDataset(images, labels), 4, shuffle=True)

    def make(space):
        return [
            space.EffectiveReceptiveField(every_n_steps=5, strict=True),
            space.Samples(data=data(), layer="4", every_n_steps=2, strict=True),
        ]

    recipe = loops.Recipe(model=model, data=data, epochs=2)
    watched = loops.train(front, recipe, make)
    assert {"erf/trained", "output/4"} <= watched.sink.tags()
    loops.assert_same_bits(watched, loops.train(front, recipe, None))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [2, 5, 8]),
        ({"every_n_epochs": 2}, [5, 8]),
        ({"every_n_steps": 4}, [3, 7, 8]),
        ({"every_n_steps": 3, "every_n_epochs": 1}, [2, 5, 8]),
    ],
)
def test_no_picture_is_repeated_for_the_same_weights(options, steps):
    sink = run(probes.EffectiveReceptiveField(**options), epochs=3)
    assert (sink.steps("erf/initial"), sink.steps("erf/trained")) == ([0], steps)
    assert sink.steps("erf/area_50") == [0, *steps]


@pytest.mark.parametrize(
    ("epoch", "steps", "expected"),
    [
        (1, 700, [2, 4, 8, 16, 32, 64, *range(114, 515, 50), 566, 623, 686, 700]),
        (300, 900, [300, 600, 900]),
        (10**9, 2500, [1000, 2000, 2500]),
    ],
)
def test_the_pace_follows_the_steps_whatever_an_epochs_length(epoch, steps, expected):
    class Paced(probes.EffectiveReceptiveField):
        def _observe(self, target, updates):
            seen.append(updates)
            return ()

    model, seen = nn.Conv1d(1, 1, 3), []
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with layerscope.watch(model, optimizer, [Paced()], []) as monitor:
        for step in range(1, steps + 1):
            model(torch.ones(1, 1, 5)).sum().backward()
            optimizer.step()
            monitor.step()
            if step % epoch == 0:
                monitor.epoch()
    assert seen == [0, *expected]


def test_a_resumed_run_leaves_the_initial_picture_and_keeps_to_the_steps():
    sink = run(probes.EffectiveReceptiveField(every_n_steps=4), epochs=2, start_step=3)
    assert (sink.steps("erf/initial"), sink.steps("erf/trained")) == ([], [3, 7, 8])


def test_tags_for_named_layers_with_a_prefix_from_a_config():
    options = OmegaConf.create({"layer": ["0", "4"], "position": [4, 4], "prefix": "g"})
    probe = pickle.loads(pickle.dumps(probes.EffectiveReceptiveField(**options)))
    sink = run(probe, last_epoch_ends=False)
    names = ["initial", "trained", "sigma_x", "sigma_y", "support_x", "support_y"]
    names += ["area_20", "area_30", "area_50", "area_99"]
    assert sink.tags() == {f"erf/g/{name}/{layer}" for name in names for layer in "04"}
    assert sink.scalars("erf/g/support_x/0") == {0: 3, 2: 3}


def test_data_gives_the_examples_and_is_read_once():
    model, batches, reads = loops.cnn(), loops.batches_of((1, 11, 11)), []
    probe = probes.EffectiveReceptiveField(data=lambda: reads.append(1) or batches, max_examples=6)
    sink = run(probe, model, epochs=2)
    wanted = effective_receptive_field(model, batches, max_examples=6)
    assert sink.scalars("erf/sigma_y")[5] == wanted.sigma[0]
    assert reads == [1]


def test_a_dead_unit_gives_a_picture_and_one_warning_but_no_numbers():
    model = loops.cnn()
    nn.init.zeros_(model[4].weight).requires_grad_(False)
    with pytest.warns(LayerscopeWarning, match="zero everywhere") as caught:
        sink = run(probes.EffectiveReceptiveField(), model)
    assert len(caught) == 1
    assert sink.tags() == {"erf/initial", "erf/trained", "layerscope/notes"}


@pytest.mark.parametrize(
    ("model", "x", "option", "passes"),
    [
        (loops.mlp, torch.ones(64, 6), "wrt=", [2]),
        (lambda: nn.Sequential(nn.Embedding(5, 4)), torch.ones(64, 9).long(), "wrt='0'", []),
    ],
)
def test_without_a_field_a_default_stands_down_cheaply_and_a_chosen_one_warns(
    model, x, option, passes
):
    network, sizes = model(), outside()
    network.register_forward_pre_hook(lambda _, args: sizes.seen.append(len(args[0])))
    sink = run(probes.EffectiveReceptiveField(is_default=True), network, [(x,)], epochs=2)
    assert sink.tags() == {"layerscope/notes"}
    assert option in sink.notes()
    assert sizes.seen == [64, *passes, 64]
    with pytest.warns(LayerscopeWarning, match=option) as caught:
        run(probes.EffectiveReceptiveField(), model(), [(x,)], epochs=2)
    assert len(caught) == 1


def test_a_sharded_model_and_an_unseen_call():
    probe = probes.EffectiveReceptiveField()
    with pytest.raises(DoesNotFit, match="split over ranks"):
        probe.start(Target(loops.cnn(), sharded=True))
    with pytest.raises(DoesNotFit, match="Pass data="):
        probe.see_example(Target(loops.cnn()), Example(None))


class Stereo(nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, 3)

    def forward(self, left, right):
        return super().forward(left) + right[..., 1:-1, 1:-1]


@pytest.mark.parametrize(
    ("options", "support"),
    [
        ({}, 3),
        ({"input_key": "right"}, 1),
        ({"input_key": 1}, 1),
        ({"input_key": "views.1"}, 1),
        ({"input_fn": lambda batch: batch["views"]}, 3),
    ],
)
def test_the_input_is_picked_from_the_call_that_was_made(options, support):
    model, views = Stereo(), (torch.ones(2, 1, 7, 7), torch.zeros(2, 1, 7, 7))
    example = Example(model, views, batch={"views": views})
    records = probes.EffectiveReceptiveField(**options).see_example(Target(model), example)
    found = {record.tag: record for record in records}
    assert found["erf/support_x"].value == support


def test_only_a_bounded_copy_is_kept_and_it_is_released():
    model, x = loops.cnn(), torch.randn(64, 1, 8, 8)
    probe, batch = probes.EffectiveReceptiveField(max_examples=3), weakref.ref(x)

    def kept():
        tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor)
        return [t.untyped_storage().nbytes() for t in tensors if t.shape == (3, 1, 8, 8)]

    before = kept()
    probe.see_example(Target(model), Example(model, (x,)))
    del x
    assert batch() is None
    assert sorted(kept()) == sorted([*before, 3 * 64 * 4])
    probe.release()
    assert sorted(kept()) == sorted(before)


@pytest.mark.parametrize(
    "options",
    [
        {"every_n_epochs": 0},
        {"every_n_steps": 0},
        {"max_examples": 0},
        {"data": "val"},
        {"data": iter([])},
        {"input_key": 1.5},
        {"colormap": "fire"},
        {"log_scale": "yes"},
        {"token_grid": [0, 2]},
        {"layer_layout": "NNC"},
    ],
)
def test_a_wrong_option_raises_at_construction(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        probes.EffectiveReceptiveField(**options)
