"""Values land on the right pixels."""

import os
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from encoding.cortex.drawing import pixels
from encoding.cortex.drawing.pixels import cached
from encoding.cortex.flatmap import flatmap, sample
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.surfaces.curvature import smooth_curvature
from encoding.cortex.surfaces.filestore import subject_folders
from encoding.cortex.surfaces.surface import Mesh
from encoding.cortex.values import place
from streams.errors import InputError
from streams.geometry import Grayordinates, Vertices, Voxels

needs_s1 = pytest.mark.skipif("S1" not in subject_folders(), reason="needs the `cortex` extra")

PYCORTEX = """
import cortex, numpy as np
given = np.load("given.npz")
views = {
    "volume": cortex.Volume(given["volume"].T, "S1", "fullhead"),
    "vertex": cortex.Vertex(given["vertex"], "S1"),
}
draw = cortex.quickflat.make_flatmap_image
np.savez("drawn.npz", **{name: draw(view, height=256)[0] for name, view in views.items()})
"""


def image(values, surface, transform=None, channels=None, height=64, **options):
    surface = open_surface(surface)
    by_pixel = sample(place(values, channels, surface, transform), surface, height, **options)
    return pixels.canvas_of(surface, height).image(by_pixel, np.nan)


def gifti(path, values, structure=None):
    meta = nib.gifti.GiftiMetaData({"AnatomicalStructurePrimary": structure} if structure else {})
    array = nib.gifti.GiftiDataArray(values.astype(np.float32))
    nib.GiftiImage(meta=meta, darrays=[array]).to_filename(path)
    return path


@needs_s1
def test_s1_agrees_with_pycortex_on_white_noise(tmp_path, settings_home):
    shutil.copytree(subject_folders()["S1"], tmp_path / "db" / "S1")
    (settings_home / "pycortex").mkdir(parents=True)
    (settings_home / "pycortex/options.cfg").write_text(f"[basic]\nfilestore = {tmp_path / 'db'}\n")
    rng = np.random.default_rng(0)
    given = {"volume": rng.normal(size=(100, 100, 31)), "vertex": rng.normal(size=304_380)}
    given["volume"][rng.random((100, 100, 31)) < 0.2] = np.nan
    np.savez(tmp_path / "given.npz", **given)
    if sys.platform != "linux":
        pytest.skip("pycortex's settings can be redirected only on Linux")
    subprocess.run([sys.executable, "-c", PYCORTEX], cwd=tmp_path, check=True, capture_output=True)
    with np.load(tmp_path / "drawn.npz") as drawn:
        for name, theirs in drawn.items():
            ours = image(given[name], "S1", "fullhead", height=256)
            both = np.isfinite(ours) & np.isfinite(theirs)
            assert np.corrcoef(ours[both], theirs[both])[0, 1] > 0.99
            assert both.sum() > 0.97 * (np.isfinite(ours) | np.isfinite(theirs)).sum()


@needs_s1
@pytest.mark.parametrize("axes", ["LAS", "RAS", "PSR"])
def test_a_marked_voxel_lands_at_its_vertex_in_the_right_hemisphere(axes):
    s1 = open_surface("S1")
    grid, flat = s1.transform("fullhead"), s1.flat().points
    vertex = np.abs(flat - [120, -40]).sum(axis=1).argmin()
    middle = sum(mesh.points[vertex] for mesh in s1.ribbon()) / 2
    voxel = nib.affines.apply_affine(grid.to_voxels, middle).round().astype(int)
    assert nib.affines.apply_affine(grid.affine, voxel)[0] > 20  # scanner x grows to the right
    volume = np.zeros(grid.shape, np.float32)
    volume[tuple(voxel)] = 1
    turn = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("LAS", axes)))
    marked = nib.Nifti1Image(volume, grid.affine).as_reoriented(turn)
    drawn = image(marked, "S1", "fullhead", height=256)
    left, right, bottom, top = pixels.canvas_of(s1, 256).bounds
    rows, columns = np.nonzero(drawn > 0)
    x, y = np.linspace(left, right, drawn.shape[1])[columns], np.linspace(top, bottom, 256)[rows]
    assert x.min() > 0
    assert np.hypot(x - flat[vertex, 0], y - flat[vertex, 1]).min() < 2


def test_interpolation_is_exact_for_a_plane(slab):
    x, y = open_surface(slab).flat().points.T
    expected = 0.3 * np.linspace(-40, 40, 128) + np.linspace(40, 0, 64)[:, None]
    drawn = image(0.3 * x + y, slab)
    assert np.isfinite(drawn[1:-1, 1:-1]).all()
    np.testing.assert_allclose(drawn[1:-1, 1:-1], expected[1:-1, 1:-1], atol=1e-3)


def test_labels_are_not_blended(slab):
    drawn = image(np.random.default_rng(0).choice([1, 3], 242), slab)
    assert set(drawn[np.isfinite(drawn)]) == {1, 3}


@pytest.mark.parametrize("period", [2 * np.pi, 360])
def test_angles_are_not_averaged_through_the_wrap(slab, period):
    rng = np.random.default_rng(0)
    for shape in (242, (44, 22, 6)):
        drawn = image(rng.choice([-0.481, 0.481], shape) * period, slab, "scan", period=period)
        assert np.nanmin(np.abs(drawn)) > 0.48 * period


def test_the_ribbon_is_averaged_without_its_missing_voxels(slab):
    volume = np.broadcast_to([9.0, 9, 1, 2, 9, 9], (44, 22, 6)).copy()
    assert image(volume, slab, "scan")[30, 30] == pytest.approx(1.5)
    volume[..., 2] = np.nan
    assert image(volume, slab, "scan")[30, 30] == pytest.approx(2)
    volume[..., 3] = np.inf
    assert np.isnan(image(volume, slab, "scan")).all()


def test_every_form_of_a_volume_gives_the_same_map(slab, tmp_path):
    affine = open_surface(slab).transform("scan").affine
    rng = np.random.default_rng(0)
    mask = rng.random((44, 22, 6)) < 0.7
    volume = np.where(mask, rng.normal(size=mask.shape), np.nan).astype(np.float32)
    ras = nib.as_closest_canonical(nib.Nifti1Image(volume[..., None], affine))
    ras.to_filename(tmp_path / "ras.nii.gz")
    flipped = Voxels(mask[::-1], ras.affine)
    expected = image(volume, slab, "scan")
    for values, channels in [
        (ras, None),
        (tmp_path / "ras.nii.gz", None),
        (np.ma.array(np.nan_to_num(volume), mask=~mask), None),
        (volume[mask], Voxels(mask, affine)),
        (volume[::-1][flipped.mask], flipped),
    ]:
        np.testing.assert_array_equal(image(values, slab, "scan", channels), expected)


def test_every_form_of_vertex_data_gives_the_same_map(slab, tmp_path):
    left, right = np.random.default_rng(0).normal(size=(2, 121)).astype(np.float32)
    left[:30] = np.nan
    masks = {"right": np.isfinite(right), "left": np.isfinite(left)}
    files = gifti(tmp_path / "l.gii", left), gifti(tmp_path / "r.gii", right, "CortexRight")
    places = {f"cortex_{side}": np.flatnonzero(mask) for side, mask in masks.items()}
    cifti = Grayordinates({"thalamus": np.zeros((1, 3), int)} | places, dict.fromkeys(places, 121))
    expected = image(np.r_[left, right], slab)
    for values, channels in [
        ({"right": right, "left": left}, None),
        (files, None),
        (np.r_[99, right, left[30:]], cifti),
        (np.r_[right, left[30:]], Vertices(masks)),
    ]:
        np.testing.assert_array_equal(image(values, slab, channels=channels), expected)
    expected[:, :64] = np.nan
    np.testing.assert_array_equal(image(files[1], slab), expected)
    with pytest.raises(InputError, match=r"l\.gii does not say which hemisphere"):
        image(files[0], slab)
    with pytest.raises(InputError, match=r"r\.gii is given as the left hemisphere"):
        image(files[::-1], slab)


def test_data_that_do_not_fit_are_refused(slab, tmp_path):
    volume, moved = np.zeros((44, 22, 6)), open_surface(slab).transform("scan").affine.copy()
    moved[0, 3] += 1
    nib.Nifti1Image(np.random.default_rng(0).random(volume.shape), moved).to_filename(
        cut := tmp_path / "cut.nii.gz"
    )
    cut.write_bytes(cut.read_bytes()[:20_000])
    for values, surface, transform, message in [
        (volume, slab, None, "need transform=: slab has scan"),
        (volume, slab, "other", "no transform 'other': slab has scan"),
        (volume.T, slab, "scan", "6 x 22 x 44 voxels against 44 x 22 x 6. Pass volume.T"),
        (nib.Nifti1Image(volume, moved), slab, "scan", "grid of slab's 'scan'.* 1 mm apart"),
        (np.zeros((*volume.shape, 2)), slab, "scan", "a single 3-D volume"),
        (cut, slab, "scan", r"cut\.nii\.gz"),
        (volume, "fsaverage5", None, "name a pycortex subject"),
        (np.zeros(100), "fsaverage5", None, r"100 values, but fsaverage5 has 10242 \+ 10242"),
        ({"left": np.zeros(5)}, slab, None, "121 left vertices"),
        ({"lh": np.zeros(121)}, slab, None, '"left" and "right"'),
        (np.zeros(242), "nobody", None, "no surface 'nobody': choose from fsaverage5"),
        (np.zeros(242), tmp_path, None, "needs surfaces/flat_lh"),
    ]:
        with pytest.raises(InputError, match=message):
            flatmap(values, surface, transform=transform, height=64)


@pytest.mark.parametrize("winding", [1, -1])
def test_curvature_has_freesurfers_sign(winding):
    template = open_surface("fsaverage5")
    white = template.ribbon()[0]
    ours = smooth_curvature(Mesh(white.points, white.faces[:, ::winding]))
    assert np.corrcoef(ours, template.curvature())[0, 1] > 0.8


def test_a_named_subject_is_found_and_nothing_is_written_or_printed(slab, settings_home, capfd):
    (settings_home / "pycortex").mkdir(parents=True)
    (settings_home / "pycortex/options.cfg").write_text(f"[basic]\nfilestore = {slab.parent}\n")

    def listing():
        return {path: path.stat().st_mtime_ns for path in settings_home.parent.rglob("*")}

    before = listing()
    flatmap(np.ones((44, 22, 6)), "slab", transform="scan", height=64).canvas.draw()
    assert listing() == before
    assert capfd.readouterr() == ("", "")


def test_s1_without_pycortex_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cortex", None)
    monkeypatch.setattr("encoding.cortex.surfaces.catalogue.subject_folders", dict)
    with pytest.raises(ModuleNotFoundError, match="S1 needs the `cortex` extra"):
        flatmap(np.zeros(3), "S1")


def test_the_least_recently_used_lookups_make_room(cache, monkeypatch):
    monkeypatch.setenv("CALCARINE_CACHE_LIMIT", "250kB")
    built = []

    def use(name, size=100_000):
        cached((name,), lambda: built.append(name) or {"values": np.zeros(size, np.uint8)})
        for path in (cache / "flatmaps").iterdir():
            os.utime(path, (path.stat().st_mtime - 10,) * 2)

    for name in "abacab":
        use(name)
    use("d", 300_000)
    assert "".join(built) == "abcbd"
    assert sum(path.stat().st_size for path in (cache / "flatmaps").iterdir()) < 250_000


def test_lookups_are_reused_mended_and_keyed_by_content(slab, cache, forget, monkeypatch):
    volume = np.random.default_rng(0).normal(size=(44, 22, 6))
    expected = image(volume, slab, "scan")
    with monkeypatch.context() as patch:
        patch.setattr(pixels, "project", None)
        forget()
        np.testing.assert_array_equal(image(volume, slab, "scan"), expected)
    for path in (cache / "flatmaps").iterdir():
        os.truncate(path, 500)
    forget()
    np.testing.assert_array_equal(image(volume, slab, "scan"), expected)
    for side in ("lh", "rh"):
        shutil.copy(slab / f"surfaces/pia_{side}.npz", slab / f"surfaces/wm_{side}.npz")
    assert image(volume, slab, "scan")[30, 30] != expected[30, 30]
