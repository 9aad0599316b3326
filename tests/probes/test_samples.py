import numpy as np
import pytest
import torch
from torch import nn

from layerscope import LayerscopeWarning, probes
from layerscope.counting.sampler import Sampler
from layerscope.errors import DoesNotFit
from layerscope.readings.target import Target
from layerscope.twin.example import Example
from tests.support import loops

SIDE = 128  # large enough that no pixel is repeated
PHOTO = torch.rand(2, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))


class Returns(nn.Module):
    def __init__(self, output=None):
        super().__init__()
        self.output = output

    def forward(self, x):
        return self.output


def shown(batch, output=None, model=None, **options):
    model = model or Returns(output)
    first = next(iter(batch.values())) if isinstance(batch, dict) else batch
    example = Example(model, (first,), batch=batch)
    records = probes.Samples(**options).see_example(Target(model), example)
    return {record.tag: record for record in records}


def first_tile(record):
    return record.pixels[:SIDE, :SIDE].astype(int)


def assert_shows(record, image):
    assert np.abs(first_tile(record) - 255 * image.movedim(0, 2).numpy()).max() <= 0.51


@pytest.mark.parametrize("front", loops.FRONTS)
def test_inputs_once_and_outputs_each_epoch(front):
    recipe = loops.cnn_recipe(epochs=2)
    sink = loops.train(front, recipe, lambda space: [space.Samples(layer="4", prefix="p")]).sink
    (name,) = (tag for tag in sink.tags() if tag.startswith("input/p/"))
    assert sink.tags() == {name, "output/p/4"}
    assert len(sink.steps(name)) == 1
    assert len({record.pixels.tobytes() for _, record in sink.records("output/p/4")}) == 3


@pytest.mark.parametrize(
    "stored",
    [
        PHOTO,
        PHOTO.movedim(1, 3),
        PHOTO * 4 - 2,
        PHOTO.double() * 255,
        PHOTO[:, :, None].expand(-1, -1, 5, -1, -1),
    ],
    ids=["plain", "channels last", "normalized", "0 to 255", "volume"],
)
def test_images_in_any_form(stored):
    record = shown(stored)["input/0"]
    assert record.pixels.shape == (SIDE, 2 * SIDE + 2, 3)
    assert_shows(record, PHOTO[0])


def test_uint8_photographs_and_an_output_on_its_targets_scale():
    grey = (PHOTO[:, 0] * 255).to(torch.uint8)
    assert_shows(shown(grey)["input/0"], grey[:1] / 255)
    batch = {"noisy": PHOTO * 9, "clean": PHOTO * 4 - 2}
    assert_shows(shown(batch, PHOTO * 2 - 2)["output/0"], PHOTO[0] / 2)


def test_logits_go_through_a_sigmoid_and_probabilities_do_not():
    logits = torch.randn(2, 1, SIDE, SIDE) * 3
    batch = {"image": PHOTO[:, :1], "mask": (logits > 0).float()}
    assert_shows(shown(batch, logits)["output/0"], logits[0].sigmoid())
    assert_shows(shown(batch, logits.sigmoid())["output/0"], logits[0].sigmoid())


@pytest.mark.parametrize("classes", [2, 3, 21])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_a_class_has_one_colour_in_mask_and_logits_and_the_ignored_is_black(classes, dtype):
    labels = (torch.arange(SIDE) % classes).expand(2, SIDE, SIDE)
    mask = labels.to(dtype, copy=True)
    mask[:, 0] = 255
    logits = nn.functional.one_hot(labels).movedim(3, 1) * 5.0 - 2
    found = shown({"image": PHOTO, "mask": mask}, {"out": logits, "loss": torch.ones(())})
    assert set(found) == {"input/image", "input/mask", "output/out"}
    truth, guess = first_tile(found["input/mask"]), first_tile(found["output/out"])
    assert not truth[0].any()
    assert np.array_equal(truth[1:], guess[1:])
    colours = np.vstack([truth[1, :classes], [0, 0, 0]])
    distances = np.linalg.norm(colours[:, None] - colours, axis=2)
    assert np.sort(distances, axis=1)[:, 1].min() > 30


def test_a_spectrogram_has_its_low_frequencies_at_the_bottom():
    power = torch.full((1, 128, 200), 1e-6)
    power[:, 0], power[:, 1] = 100.0, 1.0
    pixels = shown({"mel": power})["input/mel"].pixels.astype(int).sum(axis=2)
    assert pixels.shape == (128, 200)
    assert pixels[-1, 0] > pixels[-2, 0] > pixels[0, 0] + 200  # a linear scale hides the second


def test_waveforms_need_a_sample_rate_and_are_capped():
    wave = torch.sin(torch.arange(3000.0)).expand(2, -1) * 0.5
    with pytest.raises(DoesNotFit, match="sample_rate="):
        shown(wave, wave)
    outputs = {"clean": wave[:, None] * 8, "logits": torch.randn(2, 10)}
    found = shown(wave, outputs, sample_rate=1000, max_seconds=2)
    assert set(found) == {"input/0", "output/clean"}
    wanted = np.concatenate([wave[0, :2000], np.zeros(250), wave[1, :2000]])[:, None]
    assert found["input/0"].sample_rate == 1000
    assert np.array_equal(found["input/0"].samples, wanted)
    np.testing.assert_allclose(found["output/clean"].samples, 2 * wanted, atol=1e-4)


def test_other_entries_are_skipped_and_sizes_are_capped():
    batch = {
        "image": torch.rand(20, 3, 100, 300),
        "label": torch.zeros(20).long(),
        "input_ids": torch.zeros(20, 30).long(),
        "corners": torch.rand(20, 9, 4),
        "edges": torch.eye(20).to_sparse(),
        "path": ["a"] * 20,
    }
    found = shown(batch, torch.randn(5, 30, 50), max_examples=5, max_size=60)
    assert set(found) == {"input/image"}
    assert found["input/image"].pixels.shape == (2 * 20 + 2, 4 * 60 + 6, 3)


def test_kinds_override_the_guess():
    batch = {"image": PHOTO, "depth": PHOTO[:, :1]}
    found = shown(batch, PHOTO, kinds={"dep*": "skip", "output/0": "sigmoid"})
    assert set(found) == {"input/image", "output/0"}
    assert_shows(found["output/0"], PHOTO[0].sigmoid())
    with pytest.warns(LayerscopeWarning, match="'mask', which matches nothing.*input/depth"):
        shown(batch, kinds={"mask": "classes"})
    with pytest.warns(LayerscopeWarning, match="output/0 cannot be shown as image"):
        shown(batch, torch.ones(2, 5), kinds={"output/0": "image"})


def test_a_layer_is_read_before_a_write_in_place():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Threshold(1e9, 0.0, inplace=True))
    found = shown(PHOTO, model=model, layer=["0", "1"])
    assert set(found) == {"input/0", "output/0", "output/1", "output/model.0"}
    assert found["output/0"].pixels.shape == (2 * SIDE + 2, 2 * SIDE + 2, 3)
    assert first_tile(found["output/0"]).std(axis=(0, 1)).min() > 5
    assert first_tile(found["output/1"]).std(axis=(0, 1)).max() == 0


def striped(record):
    return np.any(
        [(record.pixels == c).all(axis=2) for c in [(255, 31, 61), (255, 255, 0)]], axis=0
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("kind", ["image", "sigmoid", "classes", "channels", "spectrogram"])
def test_values_that_are_not_finite_are_striped_counted_and_told(kind, value):
    output = PHOTO[:1, : 3 if kind in ("image", "classes") else 1].clone()
    output[..., :32] = value
    share = f"{output.numel() // 4:,} of {output.numel():,} values are NaN or infinite"
    with pytest.warns(LayerscopeWarning, match=f"in output/0 at step 0, {share}"):
        found = shown(PHOTO[:1], output, kinds={"output/0": kind})
    assert share in found["output/0"].caption
    assert (striped(found["output/0"]) == (np.arange(SIDE) < 32)).all()
    assert "NaN" not in found["input/0"].caption


def test_one_nan_logit_survives_shrinking_and_a_class_that_is_ruled_out_is_no_fault():
    logits = PHOTO[:1].clone()
    logits[:, 0] = -torch.inf
    options = {"kinds": {"output/0": "classes"}, "max_size": 32}
    assert not striped(shown(PHOTO[:1], logits, **options)["output/0"]).any()
    logits[0, 1, 5, 9] = torch.nan
    with pytest.warns(LayerscopeWarning, match="NaN or infinite"):
        record = shown(PHOTO[:1], logits, **options)["output/0"]
    assert np.argwhere(striped(record)).tolist() == [[1, 2]]


def test_nan_in_a_sound_is_a_beep():
    wave = torch.zeros(1, 8000)
    output = wave.masked_fill(torch.arange(8000) >= 4000, torch.nan)
    with pytest.warns(LayerscopeWarning, match="4,000 of 8,000 values .* beep"):
        heard = shown(wave, output, sample_rate=8000)["output/0"].samples[:, 0]
    assert not heard[:4000].any()
    assert np.abs(np.fft.rfft(heard)).argmax() == 1000


@pytest.mark.parametrize(("data", "inputs"), [(None, ["input/0"]), (PHOTO, [])])
def test_a_resumed_run_shows_its_inputs_again_only_if_they_may_differ(data, inputs):
    model, probe = nn.Identity(), probes.Samples(data=data)
    target = Target(model, sampler=Sampler(5))
    target.counts.end_epoch(1)
    assert not probe.see_example(target, Example(model, (PHOTO,)))
    target.sampler.move_to(10)
    assert [record.tag for record in probe.end_epoch(target)] == [*inputs, "output/0"]


def test_a_replay_with_gaps_gives_no_stale_outputs():
    model = nn.Identity()
    records = probes.Samples().see_example(Target(model), Example(model, (PHOTO,), has_gaps=True))
    assert [record.tag for record in records] == ["input/0"]


@pytest.mark.parametrize(
    "options",
    [
        {"kinds": ["image"]},
        {"kinds": {"x": "video"}},
        {"kinds": {"x": "audio"}},
        {"sample_rate": 0},
        {"max_size": 1},
        {"max_seconds": 0},
        {"ignore_index": "none"},
    ],
)
def test_a_wrong_option_raises_at_construction(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        probes.Samples(**options)
