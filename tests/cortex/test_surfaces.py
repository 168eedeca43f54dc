"""Surfaces from FreeSurfer and GIFTI files, and volumes placed on them."""

import subprocess
import sys
from importlib.util import find_spec

import nibabel as nib
import numpy as np
import pytest
from nibabel.freesurfer import io as freesurfer

from encoding.cortex.drawing.pixels import ribbon_sampler
from encoding.cortex.flatmap import flatmap, sample
from encoding.cortex.summaries import roi_table
from encoding.cortex.surfaces import meshfiles
from encoding.cortex.surfaces.catalogue import open_surface, read_surface
from encoding.cortex.surfaces.surface import Mesh
from encoding.cortex.values import place
from streams.errors import InputError

COUNT = 10242
CENTRE = np.array([5.0, -20, 12])
GRID = np.array([[4.0, 0, 0, -100], [0, 4, 0, -150], [0, 0, 4, -70], [0, 0, 0, 1]])


@pytest.fixture(scope="module")
def template():
    return open_surface("fsaverage5")


@pytest.fixture(scope="module")
def bert(template, tmp_path_factory):
    """fsaverage5 as a FreeSurfer subject that was scanned off centre, with askew patches."""
    folder = tmp_path_factory.mktemp("subjects") / "bert"
    (folder / "surf").mkdir(parents=True)
    (folder / "label").mkdir()
    volume = {"head": [2, 0, 20], "valid": "1  # volume info valid", "filename": "orig.mgz"}
    volume |= {"volume": [256] * 3, "voxelsize": [1] * 3, "cras": CENTRE}
    volume |= {"xras": [-1, 0, 0], "yras": [0, 0, -1], "zras": [0, 1, 0]}
    for at, prefix in enumerate(("lh", "rh")):
        for kind in ("white", "pial", "inflated"):
            mesh = template.meshes(kind)[at]
            path = folder / f"surf/{prefix}.{kind}"
            freesurfer.write_geometry(path, mesh.points, mesh.faces, "", volume)
        curvature = template.curvature().reshape(2, -1)[at]
        freesurfer.write_morph_data(folder / f"surf/{prefix}.curv", curvature)
        flat = template.meshes("flat")[at]
        for name, kept in (("full", flat.used), ("occip", flat.used & (mesh.points[:, 1] < -60))):
            records = np.zeros(kept.sum(), [("vertex", ">i4"), ("point", ">f4", 3)])
            records["vertex"] = np.flatnonzero(kept) + 1
            records["vertex"][::9] *= -1
            records["point"][:, :2] = flat.points[kept, 1::-1]  # mirrored, and on its side
            header = np.array([-1, len(records)], ">i4").tobytes()
            (folder / f"surf/{prefix}.{name}.flat.patch.3d").write_bytes(header + records.tobytes())
        labels = np.digitize(template.meshes("white")[at].points[:, 1], [-60, 20])
        table = np.array([[1, 2, 3, 0], [25, 5, 25, 0], [7, 8, 9, 0]])
        names = ["back", "unknown", "front"]
        freesurfer.write_annot(folder / f"label/{prefix}.aparc.annot", labels, table, names)
    return folder


def write_mesh(path, mesh, shift=0.0, space=0, **meta):
    points = nib.gifti.GiftiDataArray(np.float32(mesh.points + shift), "pointset", meta=meta)
    points.coordsys.dataspace = space
    faces = nib.gifti.GiftiDataArray(mesh.faces, "triangle")
    nib.GiftiImage(darrays=[points, faces]).to_filename(path)
    return path


def found_at(surface, transform, affine=GRID):
    """Where each vertex is in a volume's millimetres, as found by sampling its coordinates."""
    axes = nib.affines.apply_affine(affine, np.indices((52, 62, 44)).T).T
    maps = [place(nib.Nifti1Image(axis, affine), None, surface, transform) for axis in axes]
    return np.stack([ribbon_sampler(surface, m.transform)(m.values) for m in maps], axis=1)


def offset(found, template):
    white, pial = template.ribbon()
    return (found - (white.points + pial.points) / 2).mean(axis=0)


def test_a_freesurfer_subject_is_moved_to_the_scanners_coordinates(bert, template):
    np.testing.assert_allclose(
        offset(found_at(open_surface(bert), "scanner"), template), CENTRE, atol=0.1
    )


def test_an_affine_leads_from_the_volume_to_the_anatomy(bert, template):
    moved = nib.affines.from_matvec(np.eye(3), [3, 0, -2])
    found = found_at(open_surface(bert), moved)
    np.testing.assert_allclose(offset(found, template), CENTRE - [3, 0, -2], atol=0.1)


def test_mni_volumes_go_onto_the_template_in_any_axis_order(template):
    found = found_at(template, "mni")
    np.testing.assert_allclose(offset(found, template), [0.4, 1.5, 1.3], atol=0.15)
    np.testing.assert_allclose(offset(found_at(template, np.eye(4)), template), 0, atol=0.1)
    las = GRID @ nib.affines.from_matvec(np.diag([-1, 1, 1]), [51, 0, 0])
    np.testing.assert_allclose(found_at(template, "mni", las), found, atol=0.2)


def test_patches_are_set_upright_and_the_largest_is_taken(bert, template, monkeypatch):
    monkeypatch.setenv("SUBJECTS_DIR", str(bert.parent))
    subject = open_surface("bert")
    ours, shipped = subject.flat(), template.flat()
    np.testing.assert_array_equal(ours.used, shipped.used)
    for half in np.split(np.arange(2 * COUNT), 2):
        a, b = (mesh.points[half[ours.used[half]]] @ [1, 1j] for mesh in (ours, shipped))
        assert np.corrcoef(a, b)[0, 1].real > 0.9
    assert ours.points[:COUNT, 0].max() < 0 < ours.points[COUNT:, 0].min()
    assert np.corrcoef(subject.curvature(), template.curvature())[0, 1] > 0.9


def test_annotations_and_labels_give_regions(bert, template, tmp_path):
    y = template.ribbon()[0].points[:, 1]
    table = roi_table(y, bert)
    assert list(table.index) == ["back", "front"]
    assert list(table["count"]) == [(y < -60).sum(), (y >= 20).sum()]
    assert table.loc["back", "mean"] == pytest.approx(y[y < -60].mean())
    (label := tmp_path / "rh.spot.label").write_text("#!ascii\n2\n7 0 0 0 0\n9 0 0 0 0\n")
    spot = roi_table(np.arange(2 * COUNT), bert, rois={"spot": label})
    assert spot.loc["spot", "mean"] == COUNT + 8
    curv = place((bert / "surf/lh.curv", bert / "surf/rh.curv"), None, template, None)
    np.testing.assert_array_equal(curv.values, template.curvature())


@pytest.fixture(scope="module")
def hcp(template, tmp_path_factory):
    """A folder named as the Human Connectome Project does, with its sign of curvature."""
    folder = tmp_path_factory.mktemp("fsaverage_LR32k")
    for at, side in enumerate("LR"):
        for name, kind in {
            "flat": "flat",
            "midthickness": "white",
            "inflated": "inflated",
            "very_inflated": "pial",
        }.items():
            write_mesh(folder / f"S.{side}.{name}.32k.surf.gii", template.meshes(kind)[at])
        negated = nib.gifti.GiftiDataArray(-template.curvature().reshape(2, -1)[at])
        nib.GiftiImage(darrays=[negated]).to_filename(folder / f"S.{side}.curvature.shape.gii")
    return folder


def test_cifti_maps_and_labels_go_onto_a_folder_of_gifti_meshes(hcp, template, tmp_path):
    axes = nib.cifti2.cifti2_axes
    vertices = np.arange(100, COUNT)
    brain = axes.BrainModelAxis.from_surface(vertices, COUNT, "cortex_right")
    brain += axes.BrainModelAxis.from_mask(np.ones((2, 1, 1)), "thalamus_left", np.eye(4))
    values = np.r_[vertices, -1, -1].astype(np.float32)[None]
    scalars = nib.Cifti2Image(values, (axes.ScalarAxis(["map"]), brain))
    scalars.to_filename(tmp_path / "map.dscalar.nii")
    names = {0: ("???", (0, 0, 0, 0)), 1: ("R_V1", (1, 0, 0, 1))}
    labels = nib.Cifti2Image(np.float32(values == 105), (axes.LabelAxis(["atlas"], [names]), brain))
    labels.nifti_header.set_intent("ConnDenseLabel")
    labels.to_filename(atlas := tmp_path / "atlas.dlabel.nii")
    surface = open_surface(hcp)
    assert surface.files["inflated"][0].name == "S.L.inflated.32k.surf.gii"
    assert np.corrcoef(surface.curvature(), template.curvature())[0, 1] > 0.9
    for given in (scalars, tmp_path / "map.dscalar.nii"):
        placed = place(given, None, surface, None)
        np.testing.assert_array_equal(placed.values, np.r_[np.full(COUNT + 100, np.nan), vertices])
    for given in (atlas, labels):
        assert roi_table(scalars, hcp, atlas=given)["mean"].to_dict() == {"R_V1": 105}


def test_one_flat_hemisphere_is_enough(hcp):
    surface = read_surface(flat=hcp / "S.R.flat.32k.surf.gii")
    assert surface.counts() == (0, COUNT)
    both = {"left": np.zeros(COUNT), "right": np.ones(COUNT)}
    assert set(sample(place(both, None, surface, None), surface, 64)) == {1}
    assert flatmap(both, surface, height=64).axes[0].get_xlim()[0] > 0


@pytest.mark.parametrize(
    ("shift", "space", "coordinates"), [(0, 0, "tkr"), (CENTRE, 0, "scanner"), (CENTRE, 1, None)]
)
def test_converted_gifti_meshes_are_never_placed_by_a_guess(
    template, tmp_path, shift, space, coordinates
):
    centre = {f"VolGeomC_{axis}": str(value) for axis, value in zip("RAS", CENTRE, strict=True)}
    for kind in ("white", "pial"):
        for side, mesh in zip("LR", template.meshes(kind), strict=True):
            write_mesh(tmp_path / f"hemi-{side}_{kind}.surf.gii", mesh, shift, space, **centre)
    found = found_at(read_surface(tmp_path, coordinates=coordinates), "scanner")
    np.testing.assert_allclose(offset(found, template), CENTRE, atol=0.1)
    if coordinates:
        with pytest.raises(InputError, match=r"which lie 23\.9 mm apart"):
            found_at(read_surface(tmp_path), "scanner")


def test_what_cannot_be_placed_is_refused(bert, hcp, slab, tmp_path):
    image = nib.Nifti1Image(np.zeros((52, 62, 44), np.float32), GRID)
    far = nib.affines.from_matvec(np.eye(3), [900, 0, 0])
    folded, flat = hcp / "S.L.midthickness.32k.surf.gii", hcp / "S.L.flat.32k.surf.gii"
    bare = tmp_path / "lh.white"
    freesurfer.write_geometry(bare, *freesurfer.read_geometry(bert / "surf/lh.white"))
    for values, surface, transform, message in [
        (image, bert, None, 'need transform=: pass "scanner"'),
        (image, bert, "mni", "not for bert"),
        (image, "fsaverage5", "scanner", 'with transform="mni"'),
        (image, bert, np.ones((4, 4)), "invertible 4 x 4"),
        (image, bert, far, "wholly off the cortex"),
        (image.get_fdata(), bert, "scanner", "bare array"),
        (image, read_surface(flat=flat), "scanner", "no white surface"),
        (image, read_surface(flat=flat, white=bare), "scanner", "does not say where"),
        (np.zeros(COUNT), read_surface(white=folded), None, "`calcarine flatten` makes one"),
        (np.zeros(COUNT), read_surface(flat=folded), None, "is not flat"),
        (np.zeros(COUNT), read_surface(slab, flat=flat), None, "10242 . 121 vertices"),
        (np.zeros(COUNT + 121), read_surface(slab, flat=flat), None, "must be of one mesh"),
    ]:
        with pytest.raises(InputError, match=message):
            flatmap(values, surface, transform=transform, height=64)
    with pytest.raises(InputError, match="given as the right hemisphere"):
        read_surface(flat=(None, flat))


def test_a_header_gives_the_side_that_a_name_does_not(template, tmp_path):
    mesh = template.meshes("flat")[1]
    path = write_mesh(tmp_path / "a.gii", mesh, AnatomicalStructurePrimary="CortexRight")
    assert read_surface(flat=path).counts() == (0, COUNT)
    with pytest.raises(InputError, match="given as the left hemisphere"):
        read_surface(flat=(path, None))


def test_a_volume_with_no_orientation_is_not_placed_by_a_made_up_one(tmp_path):
    nib.Nifti1Image(np.ones((9, 9, 9), np.float32), None).to_filename(path := tmp_path / "a.nii")
    for given in (path, nib.load(path)):
        with pytest.raises(InputError, match="which side is left"):
            flatmap(given, transform="mni", height=64)


def test_files_that_change_are_never_cached_under_their_old_content(slab):
    surface, path = read_surface(slab), slab / "surfaces/flat_lh.npz"
    mesh = surface.meshes("white")[0]
    np.savez(path, pts=mesh.points * [2, 1, 1], polys=mesh.faces)
    meshfiles._read.cache_clear()  # other tests have read the same slab
    with pytest.raises(InputError, match=r"flat_lh\.npz has changed"):
        surface.flat()
    assert read_surface(slab).flat().points[:, 0].min() == -80


def test_label_files_are_read_whole_and_walls_are_no_regions(bert, tmp_path):
    values, label = np.arange(2.0 * COUNT), tmp_path / "lh.spot.label"
    for text in ("#!ascii\n1\n7 0 0 0 0\n", "#!ascii\r\n1\r\n7 0 0 0 0\r\n\r\n"):
        label.write_bytes(text.encode())
        assert roi_table(values, bert, rois={"spot": label}).loc["spot", "mean"] == 7
    label.write_text("#!ascii\n2\n7 0 0 0 0\n")
    with pytest.raises(InputError, match="1 of its 2 vertices"):
        roi_table(values, bert, rois={"spot": label})
    names, colours = ["Background+FreeSurfer_Defined_Medial_Wall", "a"], np.eye(4, dtype=int)[:2]
    freesurfer.write_annot(tmp_path / "lh.a.annot", np.arange(COUNT) % 2, colours, names)
    table = roi_table(values, bert, atlas=tmp_path / "lh.a.annot")
    assert table["count"].to_dict() == {"a": COUNT // 2}


PYCORTEX = """
import sys
import nibabel as nib, numpy as np, calcarine as cal

volume = np.random.default_rng(0).normal(size=(44, 22, 6)).astype(np.float32)
affine = cal.read_surface("slab").transform("scan").affine
ras = nib.as_closest_canonical(nib.Nifti1Image(volume, affine))
view = cal.to_pycortex(ras, "slab", transform="scan", vmax=2, significance=1.0 * (volume < -1))
assert (type(view).__name__, view.cmap, view.vmin, view.vmax) == ("Volume", "RdBu_r", -2, 2)
np.testing.assert_array_equal(view.data.T, np.where(volume < -1, np.nan, volume))

x = nib.Nifti1Image(np.indices(volume.shape)[0] * -2.0 + 43, affine)
view = cal.to_pycortex(x, "slab", transform="scanner")
np.testing.assert_allclose(view.data, cal.read_surface("slab").flat().points[:, 0], atol=1)

both = cal.Bivariate(volume, -volume, vmin=0, vmax=(1, 2))
view = cal.to_pycortex(both, "slab", transform="scan")
assert (type(view).__name__, view.vmax, view.vmax2) == ("Volume2D", 1, 2)
np.testing.assert_array_equal(view.dim2.data.T, -volume)

red = np.r_[np.nan, np.ones(241)]
view = cal.to_pycortex(cal.RGB(red, red / 2, red * 0), "slab", alpha=0.2)
np.testing.assert_allclose(view.vertices[0, 1], [255, 128, 0, 51], atol=1)
assert view.vertices[0, 0, 3] == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="pycortex's settings cannot be redirected")
@pytest.mark.skipif(not find_spec("cortex"), reason="needs the `cortex` extra")
def test_maps_become_pycortex_objects_and_leave_no_trace(slab, settings_home):
    (settings_home / "pycortex").mkdir(parents=True)
    (settings_home / "pycortex/options.cfg").write_text(f"[basic]\nfilestore = {slab.parent}\n")

    def files():
        found = [*slab.parent.rglob("*"), *settings_home.rglob("pycortex/*")]
        return {path: path.is_file() and path.read_bytes() for path in found}

    before = files()
    done = subprocess.run([sys.executable, "-c", PYCORTEX], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert files() == before


@pytest.mark.parametrize("encoding", ["ASCII", "B64BIN", "B64GZ"])
@pytest.mark.parametrize("ordering", ["C", "F"])
def test_gifti_meshes_are_read_in_every_layout(tmp_path, encoding, ordering):
    points = np.arange(12, dtype=np.float32).reshape(4, 3) ** 2 / 4
    faces = np.array([[0, 1, 2], [0, 2, 3]], np.int32)
    arrays = [
        nib.gifti.GiftiDataArray(values, intent, encoding=encoding, ordering=ordering)
        for values, intent in ((faces, "triangle"), (points, "pointset"))
    ]
    nib.save(nib.gifti.GiftiImage(darrays=arrays), tmp_path / "lh.gii")
    mesh = Mesh.read(tmp_path / "lh.gii")
    np.testing.assert_array_equal(mesh.points, points)
    np.testing.assert_array_equal(mesh.faces, faces)
