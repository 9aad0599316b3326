import numpy as np
import pytest

from layerscope.manual_logging import values
from layerscope.pictures.images import to_image

HWC = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
CHW = HWC.transpose(2, 0, 1)


@pytest.mark.parametrize("array", [HWC, CHW, HWC / 255, CHW[None] / 255, HWC[None]])
def test_every_layout_gives_the_same_pixels(array):
    assert np.array_equal(to_image(array), HWC)


@pytest.mark.parametrize(
    ("row", "levels"),
    [
        ([0.2, 0.4], [51, 102]),
        ([-2.0, 0.0, 8.0], [0, 51, 255]),
        ([False, True], [0, 255]),
        ([7, 7], [128, 128]),
        ([np.nan, -np.inf, np.inf, 0.2], [0, 0, 255, 51]),
        ([-1.7e308, 1.7e308], [0, 255]),
        ([np.nan], [0]),
    ],
)
def test_ranges(row, levels):
    assert to_image([row])[0, :, 0].tolist() == levels


def test_a_given_range_and_layout():
    pixels = to_image(np.full((3, 5, 4), 2.0), "HWC", value_range=(0, 10))
    assert pixels.shape == (3, 5, 4)
    assert (pixels == 51).all()


def test_batches_and_many_channels_make_a_grid():
    sheet = to_image(np.stack([CHW, CHW // 2, CHW // 3]))
    assert sheet.shape == (12, 16, 3)
    assert np.array_equal(sheet[:5, 9:], HWC // 2)
    assert np.array_equal(sheet[7:, :7], HWC // 3)
    channels = np.arange(6, dtype=np.uint8).reshape(6, 1, 1) * np.ones((5, 7), np.uint8)
    assert to_image(channels)[::7, ::9, 0].tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("array", "layout", "message"),
    [
        (np.zeros(4), None, "2 to 4 axes"),
        (np.zeros((0, 4)), None, "none empty"),
        ([["a"]], None, "real numbers"),
        (HWC, "WHC", "layout must be one of"),
        (HWC, "HW", "does not fit"),
    ],
)
def test_bad_images(array, layout, message):
    with pytest.raises((TypeError, ValueError), match=message):
        values.image("picture", array, layout, None, "")
