import numpy as np
import pytest

from layerscope.pictures.canvas import new_figure, to_pixels
from layerscope.pictures.encoding import wav_bytes
from layerscope.pictures.matrix import draw_matrix
from layerscope.pictures.points import draw_points
from layerscope.records import Matrix, Points
from tests.support.events import decode_wav

DARK_BLUE, DARK_RED, GREY = (8, 48, 107), (103, 0, 31), (153, 153, 153)


def centre_of(pixels, colour, at_least=1000):
    places = np.argwhere((pixels == colour).all(axis=2))
    assert len(places) >= at_least
    return np.median(places, axis=0)


def drawn(values, show_values=False):
    values = np.array(values, np.float64)
    rows, columns = (tuple(f"$a^{i}^$" for i in range(size)) for size in values.shape)
    return draw_matrix(Matrix("m", values, rows, columns, show_values))


def test_a_blank_figure():
    np.testing.assert_array_equal(to_pixels(new_figure(2, 1)), np.full((100, 200, 3), 255))


def test_cells_stand_in_their_rows_and_columns():
    pixels = drawn([[0, 9], [np.nan, 0]])
    (high_y, high_x), (nan_y, nan_x) = centre_of(pixels, DARK_BLUE), centre_of(pixels, GREY)
    assert high_y < nan_y
    assert high_x > nan_x


def test_both_signs_get_a_diverging_scale():
    centre_of(drawn([[-1, 2]]), DARK_RED)


@pytest.mark.parametrize("values", [[[1]], [[np.nan, np.inf]], [[-1e308, 1e308]]])
def test_values_are_written_whatever_they_are(values):
    assert not np.array_equal(drawn(values, show_values=True), drawn(values))


def test_a_large_matrix_stays_small():
    assert max(drawn(np.eye(1000), show_values=True).shape) < 1200


def test_points_keep_their_colours_and_height():
    positions = np.array([[0, 0, 1], [0, 0, 0], [np.nan, 0, 0]], np.float32)
    colors = np.array([[255, 0, 0], [0, 0, 255], [0, 255, 0]], np.uint8)
    pixels = draw_points(Points("p", positions, colors))
    assert centre_of(pixels, colors[0], 5)[0] < centre_of(pixels, colors[1], 5)[0]
    assert not (pixels == colors[2]).all(axis=2).any()


def test_no_points():
    assert draw_points(Points("p", np.zeros((0, 3), np.float32))).shape == (450, 500, 3)


def test_sound_is_clipped():
    samples, _ = decode_wav(wav_bytes(np.array([[2], [-np.inf], [np.nan]], np.float32), 8000))
    assert samples.tolist() == [[1], [-1], [0]]
