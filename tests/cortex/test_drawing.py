"""What the figure shows."""

import io
import itertools
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from encoding.cortex.drawing.colours import choose_scale
from encoding.cortex.drawing.labels import Labels
from encoding.cortex.drawing.pixels import canvas_of
from encoding.cortex.drawing.regions import regions_of
from encoding.cortex.flatmap import flatmap
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.surfaces.filestore import subject_folders
from streams.errors import InputError
from streams.geometry import Vertices


def picture(values, surface, **options):
    return np.asarray(flatmap(values, surface, height=64, **options).axes[0].images[0].get_array())


def halves(left, right, count=121):
    return np.repeat([left, right], count)


def test_nan_shows_the_curvature_and_values_their_colour():
    drawn = picture(halves(np.nan, 1.0, 10242), "fsaverage5", cmap="viridis", vmin=0, vmax=1)
    left, right = (side[side[..., 3] == 255] for side in np.split(drawn, [72], axis=1))
    assert (left[:, 0] == left[:, 2]).all()
    assert (left[:, 0].min(), left[:, 0].max()) == (140, 190)
    assert (right == colormaps["viridis"](1.0, bytes=True)).all()
    assert drawn[0, 0, 3] == 0


def test_threshold_and_alpha(slab):
    def colours(values, **options):
        return picture(values, slab, cmap="bwr", vmax=1, **options)[30, [30, 90], :3].astype(int)

    grey = colours(halves(np.nan, np.nan))[0]
    np.testing.assert_array_equal(colours(halves(-1, 0.2), threshold=0.5), [[0, 0, 255], grey])
    np.testing.assert_array_equal(
        colours(halves(-1, 1), vmin=0, threshold=0.5), [grey, [255, 0, 0]]
    )
    half = (grey + np.array([255, 0, 0])) / 2
    np.testing.assert_allclose(colours(halves(1, 1), alpha=0.5), [half, half], atol=1)
    np.testing.assert_allclose(colours(halves(1, 1), alpha=halves(0, 0.5)), [grey, half], atol=1)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (np.r_[np.linspace(-1, 2, 999), 1e9], {}, ("RdBu_r", -2, 2)),
        (np.linspace(-1, 2, 999), {"vmax": 3}, ("RdBu_r", -3, 3)),
        (np.linspace(10, 12, 999), {}, ("viridis", 10, 12)),
        (np.linspace(-0.2, 0.6, 999), {"accuracy": True}, ("inferno", 0, 0.6)),
        (np.r_[np.zeros(9999), 5], {}, ("viridis", 0, 5)),
        (np.array([True, False]), {}, ("viridis", 0, 1)),
        (np.array([-100, 100] * 200, np.int8), {}, ("RdBu_r", -100, 100)),
        (np.array([3, 3 + 1e-12]), {}, ("viridis", 0, 3)),
        (np.zeros(5), {}, ("viridis", 0, 1)),
        (np.full(5, np.nan), {}, ("viridis", 0, 1)),
        (np.array([-1.0, 2]), {"cyclic": True}, ("twilight", -np.pi, np.pi)),
        (np.array([10.0, 200]), {"cmap": "hsv"}, ("hsv", 0, 360)),
    ],
)
def test_default_scales(values, options, expected):
    unset = {"cmap": None, "vmin": None, "vmax": None, "cyclic": None, "accuracy": False}
    scale = choose_scale(values, **unset | options)
    assert scale.cmap.name == expected[0]
    assert (scale.vmin, scale.vmax) == pytest.approx(expected[1:], abs=0.02)


def test_a_cyclic_scale_wraps(slab):
    drawn = picture(halves(-100.5, 259.5), slab, cmap="hsv", vmin=0, vmax=360)
    assert tuple(drawn[30, 30]) == tuple(drawn[30, 90]) == colormaps["hsv"](259.5 / 360, bytes=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vmin": 2, "vmax": 1}, r"vmin \(2\) must be below vmax \(1\)"),
        ({"cmap": "nice"}, "no colour map 'nice'"),
        ({"alpha": 2}, "alpha must lie between 0 and 1"),
        ({"alpha": np.nan}, "alpha must lie between 0 and 1"),
        ({"cmap": ["red", "blue"]}, "no colour map"),
        ({"threshold": "95%"}, "threshold must be one number"),
        ({"vmin": (0, 1)}, "vmin must be one number"),
        ({"vmin": 0, "vmax": 1e-50}, "cannot be told apart"),
        ({"height": 0}, "height must be 64 to"),
        ({"cyclic": True, "threshold": 1}, "angles have no threshold"),
        ({"rois": ["V9"]}, "slab has no outline of 'V9'; it has moved, top"),
    ],
)
def test_bad_settings_are_refused(slab, options, message):
    with pytest.raises(InputError, match=message):
        flatmap(np.ones(242), slab, **{"height": 64} | options)


def test_scores_get_a_labelled_bar_off_the_cortex(slab):
    channels = Vertices({"left": np.ones(121, bool)})
    figure = flatmap(SimpleNamespace(r=np.linspace(-0.1, 0.5, 121), channels=channels), slab)
    figure.canvas.draw()
    (ax,) = figure.axes
    (bar,) = ax.child_axes
    assert bar.get_xlabel() == "held-out r"
    assert bar.get_xlim() == pytest.approx((0, 0.5), abs=0.01)
    assert 0 <= bar.get_tightbbox().y0 < bar.get_tightbbox().y1 < ax.bbox.y0


def test_the_png_holds_the_map_pixel_for_pixel(slab, tmp_path):
    figure = flatmap(np.random.default_rng(0).random(242), slab, rois=False, height=200)
    figure.savefig(tmp_path / "map.png")
    (ax,) = figure.axes
    drawn, (left, _, _, top) = np.asarray(ax.images[0].get_array()), ax.bbox.extents.round()
    with Image.open(tmp_path / "map.png") as png:
        saved = np.asarray(png)[png.height - int(top) :, int(left) :][:200, :400]
    np.testing.assert_array_equal(saved[drawn[..., 3] > 0], drawn[drawn[..., 3] > 0])


def test_text_stays_text_in_every_format_and_pyplot_is_left_alone(slab):
    before = plt.get_fignums()
    figure = flatmap(np.ones(242), slab, title=r"$\oops_{$", label="$5 to $10", height=256)
    assert plt.get_fignums() == before
    assert figure._repr_png_().startswith(b"\x89PNG")
    figure.savefig(io.BytesIO(), format="pdf")
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    assert ">$5 to $10<" in svg.getvalue()


def test_drawing_on_given_axes_leaves_the_others_alone(slab):
    figure = Figure()
    first, second = figure.subfigures(2, 1)[0].subplots(1, 2)
    assert flatmap(np.ones(242), slab, ax=second, height=64) is figure
    second.set_xlim(-5, 5)
    figure.savefig(io.BytesIO())
    assert second.get_tightbbox().x0 > first.bbox.x1
    assert (len(first.images), len(second.images)) == (0, 1)


def test_outlines_are_placed_and_clipped(slab):
    surface = open_surface(slab)
    square, moved = regions_of(surface, canvas_of(surface, 256), True)
    assert square.name == "top $left$"
    np.testing.assert_allclose(
        [square.outline.min(axis=0), square.outline.max(axis=0)], [[-35, 25], [-25, 35]]
    )
    np.testing.assert_allclose(square.places[0], [-30, 30], atol=0.5)
    np.testing.assert_allclose(np.nanmin(moved.outline, axis=0), [10, 10])
    np.testing.assert_allclose(np.nanmax(moved.outline, axis=0), [40, 20], atol=0.3)


@pytest.mark.skipif("S1" not in subject_folders(), reason="needs the `cortex` extra")
@pytest.mark.parametrize(("inches", "least"), [(10, 52), (3, 20)])
def test_s1_names_never_collide(inches, least):
    figure = flatmap(np.zeros((100, 100, 31)), "S1", transform="fullhead", height=256)
    figure.set_size_inches(inches, inches * 0.6)
    figure.set_dpi(150)
    figure.canvas.draw()
    (labels,) = figure.findobj(Labels)
    boxes = [text.get_window_extent() for text in labels.texts if text.get_visible()]
    assert len(boxes) >= least
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
