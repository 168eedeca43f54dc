"""Maps of two and three values."""

from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib import colormaps

from encoding.cortex.drawing.composites import RGB, Bivariate
from encoding.cortex.flatmap import flatmap
from streams.errors import InputError
from streams.geometry import Vertices


def halves(left, right, dtype=float):
    return np.repeat([left, right], 121).astype(dtype)


def colours(values, surface, **options):
    """The colour in the middle of each hemisphere."""
    image = flatmap(values, surface, height=64, **options).axes[0].images[0].get_array()
    return np.asarray(image)[30, [30, 90], :3].astype(int)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (RGB(halves(0.5, 0), halves(0.25, 0), halves(0, 1)), [[128, 64, 0], [0, 0, 255]]),
        (RGB(*(halves(v, 1, np.uint8) for v in (10, 200, 255))), [[10, 200, 255], [1, 1, 1]]),
        (RGB(*((np.full(121, v, np.uint8),) * 2 for v in (10, 20, 200))), [[10, 20, 200]] * 2),
        (RGB(*[halves(-5, 1)] * 3, vmin=-2, vmax=(1, 2, 4)), [[0, 0, 0], [255, 191, 127]]),
        (RGB(halves(-3, 3), halves(20, 10), halves(0, 7)), [[0, 255, 0], [255, 0, 255]]),
        (Bivariate(halves(1, 0), halves(0, 1)), [[255, 128, 0], [0, 127, 255]]),
        (Bivariate(halves(1, 0), halves(9, 0)), [[255, 255, 255], [0, 0, 0]]),
        (
            Bivariate(halves(0, 1), halves(1, 0), cmap=np.eye(4)[:, :3].reshape(2, 2, 3)),
            [[255, 0, 0], [0, 0, 0]],
        ),
    ],
)
def test_colours(slab, values, expected):
    np.testing.assert_allclose(colours(values, slab), expected, atol=1)


def test_parts_may_differ_in_form_and_one_gap_is_transparent(slab):
    grey = colours(halves(np.nan, np.nan), slab)[0]
    values = RGB(np.ones((44, 22, 6)), {"left": np.ones(121)}, np.zeros(242))
    np.testing.assert_array_equal(colours(values, slab, transform="scan"), [[255, 255, 0], grey])


def test_with_a_colour_map_the_second_value_is_opacity(slab):
    grey = colours(halves(np.nan, np.nan), slab)[0]
    values = Bivariate(halves(450, 90), halves(1, 0), cmap="hsv")
    expected = [colormaps["hsv"](0.25, bytes=True)[:3], grey]
    np.testing.assert_allclose(colours(values, slab), expected, atol=7)


def test_two_models_scores_share_their_limits_in_a_legend_off_the_cortex(slab):
    channels = Vertices({"left": np.ones(121, bool)})
    good, poor = (SimpleNamespace(r=np.full(121, r), channels=channels) for r in (0.6, 0.2))
    figure = flatmap(Bivariate(good, poor, labels=("$a", "b")), slab, height=256)
    figure.canvas.draw()
    (square,) = figure.axes[0].child_axes
    assert square.get_xlim() == square.get_ylim() == (0, 0.6)
    assert (square.get_xlabel(), square.get_ylabel()) == ("$a", "b")
    assert 0 <= square.get_tightbbox().y0 < square.bbox.y1 < figure.axes[0].bbox.y0


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (RGB(*np.ones((3, 242)), vmax=(1, 2)), {}, "vmax has 2 entries for 3 maps"),
        (RGB(*np.ones((3, 242))), {"cmap": "hot"}, "leave out cmap"),
        (RGB(*np.ones((3, 242))), {"threshold": 0.5}, "no threshold"),
        (Bivariate(*np.ones((2, 242)), cmap=np.ones((4, 4))), {}, "3 or 4"),
    ],
)
def test_bad_settings_are_refused(slab, values, options, message):
    with pytest.raises(InputError, match=message):
        flatmap(values, slab, height=64, **options)
