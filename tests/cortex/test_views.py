"""Significance, regions, zooms, inflated views, panels and movies."""

from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from matplotlib import colormaps
from typer.testing import CliRunner

from calcarine.cli.flatmap import commands
from calcarine.jobs.results import finish, write_maps
from calcarine.reports.assessment import Assessment
from encoding.cortex.atlases import Atlas
from encoding.cortex.drawing.composites import RGB
from encoding.cortex.drawing.pixels import canvas_of
from encoding.cortex.drawing.regions import regions_of
from encoding.cortex.drawing.views import View
from encoding.cortex.flatmap import flatmap, sample
from encoding.cortex.movie import flatmap_movie
from encoding.cortex.panels import flatmap_panels
from encoding.cortex.summaries import roi_table
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.values import Placed
from encoding.statistics.permutation import Significance
from streams.errors import InputError
from streams.geometry import Vertices, Voxels
from streams.io.brain.maps import write_stream
from streams.io.tables.table import read_table
from streams.io.video.frames import read_video
from streams.stream import Stream

BOTH = Vertices({side: np.ones(121, bool) for side in ("left", "right")})
RED = np.array([255, 0, 0])


def pixels_of(ax):
    return np.asarray(ax.images[0].get_array()).astype(int)


def significance(q, channels=BOTH):
    return Significance(np.ones(len(q)), q, q, channels, 1000, 1.0)


def voxels_of(slab):
    """All the voxels of the slab's scan, and the x of each."""
    affine = open_surface(slab).transform("scan").affine
    voxels = Voxels(np.ones((44, 22, 6), bool), affine)
    return voxels, 43.0 - 2 * voxels.describe()["i"]


def test_significance_hides_or_fades(slab):
    def colours(values=1.0, **options):
        figure = flatmap(
            np.full(242, values), slab, cmap="bwr", vmin=-1, vmax=1, height=64, **options
        )
        return pixels_of(figure.axes[0])[30, [30, 90], :3]

    grey, test = colours(np.nan)[0], significance(np.repeat([0.01, 0.1], 121))
    np.testing.assert_array_equal(colours(significance=test), [RED, grey])
    np.testing.assert_array_equal(colours(significance=test.q, fdr=0.2), [RED, RED])
    faded = grey + 0.5 * (1 / 2) ** 2 * (RED - grey)
    np.testing.assert_allclose(colours(alpha=test, fdr=0.01), [RED, faded], atol=1)


def test_a_pixel_is_significant_only_if_half_its_ribbon_is(slab):
    q = np.ones((44, 22, 6))
    q[:22, :, 1], q[22:, :, 2] = 0, 0  # below the right ribbon, and half of the left
    options = {"transform": "scan", "cmap": "bwr", "vmin": -1, "vmax": 1, "height": 64}
    drawn = pixels_of(flatmap(np.ones(q.shape), slab, significance=q, **options).axes[0])
    assert (drawn[30, [30, 90], :3] == RED).all(axis=1).tolist() == [True, False]


def test_masks_of_vertices_and_voxels_are_outlined_where_they_end(slab):
    surface, (voxels, voxel_x) = open_surface(slab), voxels_of(slab)
    x, y = surface.flat().points.T
    masks = {"disc": np.hypot(x + 20, y - 20) < 10, "band": voxel_x > 20}
    atlas = Atlas(masks, surface, voxels, "scan")
    disc, band = regions_of(surface, canvas_of(surface, 128), True, atlas)
    radii = np.hypot(*(disc.outline - [-20, 20]).T)
    assert 8.5 < np.nanmin(radii) < np.nanmax(radii) < 11
    np.testing.assert_allclose(disc.places[0], [-20, 20], atol=1)
    assert disc.area == pytest.approx(np.pi * 100, rel=0.1)
    np.testing.assert_allclose(band.outline[np.isfinite(band.outline[:, 0]), 0], 20, atol=0.3)


def test_a_zoom_is_drawn_afresh_around_its_region(slab):
    x = open_surface(slab).flat().points[:, 0]
    (ax,) = flatmap(x + 0.5, slab, zoom="top $left$", height=100).axes
    assert np.mean(ax.get_xlim()) == pytest.approx(-30, abs=0.1)
    assert np.mean(ax.get_ylim()) == pytest.approx(30, abs=0.1)
    assert np.ptp(ax.get_xlim()) < 30
    assert len(pixels_of(ax)) == 100
    view = View(window=(-10, 10, 10, 20))
    drawn = sample(Placed(x + 0.5), open_surface(slab), 64, view=view).reshape(64, 128)
    np.testing.assert_allclose(drawn - 0.5, np.tile(np.linspace(-10, 10, 128), (64, 1)), atol=1e-3)
    assert flatmap(x, slab, hemisphere="right", height=64).axes[0].get_xlim()[0] > -1


@pytest.mark.parametrize(
    ("angle", "side", "towards", "right", "up"),
    [
        ("lateral", "left", "-x", "-y", "+z"),
        ("lateral", "right", "+x", "+y", "+z"),
        ("medial", "left", "+x", "+y", "+z"),
        ("ventral", "right", "-z", "-x", "+y"),
        ("dorsal", "left", "+z", "+x", "+y"),
        ("posterior", "right", "-y", "+x", "+z"),
    ],
)
def test_inflated_views_show_the_near_side_unmirrored(angle, side, towards, right, up):
    surface, view = open_surface("fsaverage5"), View((angle,), side)
    left, other = surface.inflated()
    points = left.joined(other).points

    def along(direction):
        values = points[:, "xyz".index(direction[1])] * int(direction[0] + "1")
        return values, sample(Placed(values), surface, 64, view=view)

    rows, columns = np.nonzero(canvas_of(surface, 64, view).mask)
    assert np.corrcoef(along(right)[1], columns)[0, 1] > 0.999
    assert np.corrcoef(along(up)[1], rows)[0, 1] < -0.999
    depths, seen = along(towards)
    assert seen.mean() > depths.reshape(2, -1)[int(side == "right")].mean() + 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": "side"}, "view is flat, or"),
        ({"view": None}, "view is flat, or"),
        ({"significance": 0.05}, "pass 0.05 as fdr="),
        ({"view": "lateral"}, "no inflated surface"),
        ({"hemisphere": "lh"}, '"left" or "right"'),
        ({"zoom": (5, 1, 0, 1)}, "zoom is one or more names"),
        ({"zoom": (500, 600, 0, 100)}, "no cortex is in view"),
        ({"zoom": "V9"}, "no outline of 'V9'"),
        ({"atlas": np.linspace(0, 1, 242)}, "whole numbers"),
        ({"atlas": "aparc"}, "no atlas file 'aparc'"),
        ({"rois": {"A": np.ones(5)}}, "the mask of 'A'"),
        ({"significance": np.ones(242, bool)}, "flags as alpha="),
        ({"significance": np.full(242, 3.0)}, "q-value must lie between"),
        ({"significance": np.ones(242), "fdr": 5}, "fdr must lie between"),
    ],
)
def test_bad_settings_are_refused(slab, options, message):
    with pytest.raises(InputError, match=message):
        flatmap(np.ones(242), slab, height=64, **options)


def test_a_table_counts_each_voxel_of_a_region_once(slab):
    voxels, x = voxels_of(slab)
    # Off by a quarter of a voxel, so that no vertex lies on a border between two.
    voxels = Voxels(voxels.mask, voxels.affine + np.outer([0.5, 0.5, 0, 0], [0, 0, 0, 1]))
    scores = SimpleNamespace(r=x, channels=voxels)
    # Vertices at x = -32 and -28, and y = 28 and 32, each with two voxels of ribbon.
    table = roi_table(
        scores, slab, transform="scanner", significance=significance(1.0 * (x > -30), voxels)
    )
    assert list(table.index) == ["top $left$", "moved"]
    row = table.loc["top $left$"]
    assert (row["count"], row["significant"]) == (8, 4)
    assert row["mean"] == pytest.approx(-30, abs=1)
    strip = {"strip": (np.abs(x) > 30) * 1.0}
    sides = roi_table(scores, slab, transform="scanner", rois=strip, by_hemisphere=True)["median"]
    assert sides["strip", "left"] < -30 < 30 < sides["strip", "right"]


def test_masks_of_the_channels_need_no_surface(slab):
    voxels, x = voxels_of(slab)
    mask = nib.as_closest_canonical(nib.Nifti1Image(voxels.unmask(x > 40), voxels.affine))
    table = roi_table(x, channels=voxels, rois={"file": mask, "flags": x == 1, "none": x > 99})
    assert table["count"].tolist() == [2 * 132, 132, 0]
    np.testing.assert_array_equal(table["mean"], [42, 1, np.nan])
    sides = roi_table(x, channels=voxels, rois={"left": x < 0, "right": x > 0})
    assert sides["mean"].to_dict() == {"left": -22, "right": 22}
    assert list(roi_table(x, rois=["b"], atlas={"a": x > 0, "b": x < 0}).index) == ["b"]


@pytest.mark.parametrize("where", [{}, {"transform": "scanner"}])
def test_volumes_give_one_table_in_any_axis_order(slab, where):
    voxels, x = voxels_of(slab)
    where = where and where | {"surface": slab}

    def image(values):
        return nib.Nifti1Image(voxels.unmask(values), voxels.affine)

    ras = nib.as_closest_canonical
    q, labels = ras(image(1.0 * (x < 43))), ras(image((x > 40) + 2.0 * (x == -1)))
    table = roi_table(image(x), atlas=labels, significance=q, **where)
    assert table[["count", "mean", "significant"]].to_dict("split")["data"] == [
        [2 * 132, 42, 132],
        [132, -1, 0],
    ]


def test_a_finer_mask_holds_the_voxels_at_its_places_on_their_own_sides(slab):
    voxels, x = voxels_of(slab)
    # Voxels of 1 mm from x = -6 to 2, and far above and below the ribbon.
    mask = nib.Nifti1Image(np.ones((9, 50, 20)), nib.affines.from_matvec(np.eye(3), [-6, -4, -6]))
    options = {"channels": voxels, "transform": "scanner", "rois": {"box": mask}}
    assert roi_table(x, slab, **options).loc["box", "count"] == 4 * 132
    mask = nib.Nifti1Image(voxels.unmask(np.isin(x, [-9, -7, 7])), voxels.affine)
    sides = roi_table(x, slab, by_hemisphere=True, **options | {"rois": {"box": mask}})
    assert (sides["count"].tolist(), sides["mean"].tolist()) == ([2 * 132, 132], [-8, 7])


def test_a_table_averages_angles_on_the_circle():
    angles, rois = np.array([350.0, 30, 170, 20]), {"a": np.array([1, 1, 0, 0])}
    table = roi_table(angles, rois=rois, cyclic=True)
    assert list(table.columns) == ["count", "mean", "std"]
    assert table.loc["a"].tolist() == pytest.approx([2, 10, 20.2], abs=0.05)
    orientations = roi_table(angles, rois={"b": 1 - rois["a"]}, cyclic=True, vmin=0, vmax=180)
    assert orientations.loc["b", "mean"] == pytest.approx(5)


def test_regions_of_a_label_map_are_picked_by_number(slab):
    x = open_surface(slab).flat().points[:, 0]
    labels = np.digitize(x, [-30, -10, 10, 30])
    assert list(roi_table(x, atlas=labels, rois=3).index) == ["3"]
    for zoom, middle in ((labels.max() - 1, 20), ([1, 2], -10)):
        (ax,) = flatmap(x, slab, atlas=labels, zoom=zoom, height=64).axes
        assert np.mean(ax.get_xlim()) == pytest.approx(middle, abs=1)


def test_panels_share_one_scale_and_legend_unless_told_not_to(slab):
    maps = {"$a": np.full(242, 2.0), "b": np.full(242, 4.0), "c": np.full(242, 3.0)}
    figure = flatmap_panels(maps, slab, columns=2, height=64, rois=False)
    figure.canvas.draw()
    assert [ax.get_title() for ax in figure.axes] == list(maps)
    expected = colormaps["viridis"]([0.0, 1.0, 0.499], bytes=True)
    np.testing.assert_array_equal([pixels_of(ax)[30, 30] for ax in figure.axes], expected)
    (bar,) = (child for ax in figure.axes for child in ax.child_axes)
    assert 0 <= bar.get_tightbbox().y0 < bar.bbox.y1 < min(ax.bbox.y0 for ax in figure.axes)
    apart = flatmap_panels(list(maps.values())[:2], slab, shared=False, height=64, rois=False)
    assert [ax.child_axes[0].get_xlim()[1] for ax in apart.axes] == [2, 4]
    colours = [RGB(*[values] * 3) for values in maps.values()]
    greys = flatmap_panels(colours, slab, height=64, rois=False, colorbar=False)
    assert [pixels_of(ax)[30, 30, 0] for ax in greys.axes] == [0, 255, 127]


def test_a_movie_shows_each_sample_as_a_flatmap_would(slab, tmp_path):
    voxels, x = voxels_of(slab)
    series = np.float32(np.linspace(-1, 1, 5)[:, None] * x)
    stream = Stream.from_array(series, rate=0.5, channels=voxels).rechunk(2)
    options = {"transform": "scan", "vmin": -40, "vmax": 40, "height": 128}
    flatmap_movie(stream, tmp_path / "a.mp4", slab, clock=False, **options)
    movie = read_video(tmp_path / "a.mp4")
    assert (len(movie), movie.rate) == (5, 0.5)
    for at in (0, 3):
        figure = flatmap(series[at], slab, channels=voxels, **options)
        figure.canvas.draw()
        still = np.asarray(figure.canvas.buffer_rgba())[..., :3].astype(int)
        assert np.abs(np.asarray(movie)[at] - still).mean() < 2.5
    with pytest.raises(FileExistsError):
        flatmap_movie(stream, tmp_path / "a.mp4", slab, **options)


def test_a_movie_can_standardise_raw_values(slab, tmp_path):
    raw = np.random.default_rng(0).uniform(1e3, 1e4, 242) + np.array([[-1.0], [1], [-1], [1]])
    stream = Stream.from_array(raw, rate=10)
    flatmap_movie(stream, tmp_path / "z.mp4", slab, standardise=True, cmap="bwr", height=64)
    with pytest.raises(InputError, match="angles cannot be standardised"):
        flatmap_movie(stream, tmp_path / "angles.mp4", slab, standardise=True, cmap="hsv")
    frames = np.asarray(read_video(tmp_path / "z.mp4"))
    np.testing.assert_allclose(frames[:2, 45, 30], [RED[::-1], RED], atol=8)


def test_the_command_draws_a_fit_a_file_or_a_series_and_overwrites_nothing(slab, tmp_path):
    def run(source, out, *options):
        arguments = [source, "--out", tmp_path / out, "--surface", slab, "--height", 64, *options]
        return CliRunner().invoke(commands, list(map(str, arguments)))

    (fit := tmp_path / "fit").mkdir()
    maps = {"r": np.repeat([0.5, 0.1], 121), "q": np.repeat([0.0, 1.0], 121)}
    write_maps(fit, Assessment(maps=maps), BOTH, None)
    finish(fit, {})
    assert run(fit, "r.svg", "--fdr", 0.05, "--table", tmp_path / "r.tsv").exit_code == 0
    table = read_table(tmp_path / "r.tsv")
    np.testing.assert_allclose(table.numbers(table.column("mean")), [0.5, 0.1])
    assert table.numbers(table.column("significant")).tolist() == [4, 0]
    drawn = (tmp_path / "r.svg").read_bytes()
    assert b"held-out r" in drawn
    assert "--overwrite" in run(fit, "r.svg").output
    assert "has no map 'p', but q, r" in run(fit, "r.svg", "--map", "p", "--overwrite").output
    assert (tmp_path / "r.svg").read_bytes() == drawn
    assert run(fit, "both.png", "--map", "r", "--map", "q").exit_code == 0
    assert run(fit / "r_hemi-R.func.gii", "right.pdf", "--zoom", "moved").exit_code == 0
    assert (tmp_path / "right.pdf").read_bytes().startswith(b"%PDF")
    voxels, x = voxels_of(slab)
    series = Stream.from_array(np.outer([1, 2, 3], x), rate=0.5, channels=voxels)
    write_stream(tmp_path / "bold.nii", series)
    assert run(tmp_path / "bold.nii", "a.mp4", "--transform", "scan", "--rate", 8).exit_code == 0
    assert read_video(tmp_path / "a.mp4").rate == 8
