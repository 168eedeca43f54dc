import json
import subprocess
import sys

import igl
import nibabel as nib
import numpy as np
import pytest
from typer.testing import CliRunner

import calcarine as cal
from calcarine.cli.flatten import commands
from encoding.cortex.flattening.cuts import patch_without
from encoding.cortex.flattening.sources import find_files, marked_vertices
from encoding.cortex.flattening.topology import Topology
from encoding.cortex.surfaces.surface import Mesh
from streams.errors import InputError


def write_label(path, vertices):
    rows = "".join(f"{vertex} 0.0 0.0 0.0 0.0\n" for vertex in vertices)
    path.write_text(f"#!ascii label\n{len(vertices)}\n{rows}")


@pytest.fixture
def ball(quick_match):
    """A sphere of 642 vertices and 30 mm, with a wall that faces right."""
    points, faces = igl.upsample(*igl.icosahedron(), 3)
    points *= 30 / np.linalg.norm(points, axis=1, keepdims=True)
    return points, faces, points[:, 0] > 22


@pytest.fixture
def subject(tmp_path, ball):
    """A FreeSurfer folder of two spheres."""
    points, faces, wall = ball
    for name in ("surf", "label"):
        (tmp_path / "bert" / name).mkdir(parents=True)
    for hemi, mirror in (("lh", 1), ("rh", -1)):
        for layer, size in (("white", 0.95), ("pial", 1.05)):
            path = tmp_path / f"bert/surf/{hemi}.{layer}"
            nib.freesurfer.write_geometry(path, size * points * [mirror, 1, 1], faces[:, ::mirror])
        write_label(tmp_path / f"bert/label/{hemi}.cortex.label", np.flatnonzero(~wall))
    return tmp_path / "bert"


def test_the_template_is_flattened_better_than_its_shipped_map_and_the_same_way_up(left, template):
    shipped = Mesh.read(template.flat)
    theirs = cal.flat_distortion(left.surface.points, shipped.faces, shipped.points)
    assert left.distortion.distance_error < min(0.045, theirs.distance_error)
    assert left.distortion.area_error < 0.1 and left.distortion.flipped_faces == 0
    both = left.kept & shipped.used
    ours, nilearn = (flat[both, :2] @ [1, 1j] for flat in (left.points, shipped.points))
    assert np.vdot(ours, nilearn).real > 0.9 * np.linalg.norm(ours) * np.linalg.norm(nilearn)
    assert both.sum() > 0.97 * shipped.used.sum()


def test_the_calcarine_cut_lies_in_its_sulcus(left):
    x, y, _ = left.surface.points.T
    cut = ~left.kept & (y < -65) & (y > -92)
    in_sulcus = cal.read_surface("fsaverage5").curvature()[: len(y)] > 0
    assert cut.sum() > 15 and in_sulcus[cut].mean() > 0.9
    assert x[cut].min() > x.min() / 2  # on the medial side


def test_one_surface_alone_gives_its_side_and_wall_however_it_is_wound(unrelaxed):
    files = find_files("fsaverage5", "right")
    white, thickness = Mesh.read(files.layers[0]), files.read()[1]
    flat = cal.flatten_hemisphere((white.points * [0.9, 0.8, 0.85] + 20, white.faces[:, ::-1]))
    assert (flat.side, flat.wall, flat.cuts) == (
        "right",
        "matched from fsaverage5",
        "the usual five",
    )
    assert flat.kept[thickness < 0.1].mean() < 0.02 and flat.kept[thickness > 1.5].mean() > 0.97
    # Seen from the right, the front is to the right and the top is up.
    matches = np.corrcoef(flat.points[flat.kept].T, white.points[flat.kept, 1:].T)
    assert matches[0, 2] > 0.7 and matches[1, 3] > 0.5


def test_a_turned_or_misnamed_hemisphere_is_refused(template):
    white = Mesh.read(template.layers[0])
    with pytest.raises(InputError, match="medial wall cannot be found"):
        cal.flatten_hemisphere((white.points * [-1, -1, 1], white.faces))
    with pytest.raises(InputError, match="shape of a left one"):
        cal.flatten_hemisphere((white.points, white.faces), "right")


def test_cuts_relax_any_shape(ball):
    points, faces, wall = ball
    uncut, cut = (cal.flatten_hemisphere((points, faces), wall=wall, cuts=c) for c in ([], None))
    np.testing.assert_array_equal(uncut.kept, ~wall)
    assert cut.cuts.startswith("five evenly spaced") and cut.side == "left"
    assert cut.distortion.distance_error < 0.6 * uncut.distortion.distance_error


def test_bad_cuts_and_surfaces_are_refused(ball):
    points, faces, wall = ball
    cases = [
        ({"cuts": points[:, 0] < -28}, "hole.* at vertex"),
        ({"cuts": abs(points[:, 0]) < 3}, "sever .* at vertex"),
        ({"wall": ~wall}, "mark those to remove"),
        ({"wall": wall[1:]}, "642 vertices"),
        ({"wall": []}, "no vertex"),
        ({"wall": None, "patch": "own"}, "no flat patch"),
        ({"patch": "own"}, "not both"),
        ({"side": "lh"}, "'left' or 'right'"),
    ]
    for settings, message in cases:
        with pytest.raises(InputError, match=message):
            cal.flatten_hemisphere((points, faces), **{"wall": wall} | settings)
    with pytest.raises(InputError, match="neither closed nor cut open"):
        cal.flatten_hemisphere((points, faces[1:]))
    with pytest.raises(InputError, match="one hemisphere at a time"):
        cal.flatten_hemisphere((np.r_[points, points + 70], np.r_[faces, faces + 642]))


def test_ragged_cutting_leaves_a_manifold(grid):
    x, y, faces = grid(30, 30)
    removed = (y < 3) & (np.random.default_rng(0).random(900) < 0.4)
    patch = patch_without(Topology.of_manifold(np.c_[x, y], faces), removed)
    assert not patch.used[removed].any() and patch.used[y > 4].all()
    assert igl.is_vertex_manifold(patch.compact().faces).all()


def test_every_kind_of_file_marks_the_same_wall(tmp_path, ball):
    points, _, wall = ball
    regions = np.where(wall, 0, 1 + (points[:, 2] > 0)).astype(np.int32)
    write_label(tmp_path / "wall.label", np.flatnonzero(wall))
    write_label(tmp_path / "cortex.label", np.flatnonzero(~wall))
    np.save(tmp_path / "wall.npy", wall)
    colours = np.array([[25, 5, 25, 0], [1, 2, 3, 0], [4, 5, 6, 0]])
    nib.freesurfer.write_annot(tmp_path / "a.annot", regions, colours, ["Medial_wall", "a", "b"])
    table = nib.gifti.GiftiLabelTable()
    for key, name in enumerate(["???", "a", "b"]):
        table.labels.append(nib.gifti.GiftiLabel(key))
        table.labels[-1].label = name
    for name, values, labels in (("a.label", regions, table), ("roi.shape", ~wall, None)):
        array = nib.gifti.GiftiDataArray(values.astype(np.int32))
        nib.GiftiImage(darrays=[array], labeltable=labels).to_filename(tmp_path / f"{name}.gii")
    for path in tmp_path.glob("*.*"):
        np.testing.assert_array_equal(marked_vertices(path, 642, "wall"), wall, err_msg=path.name)
        with pytest.raises(InputError, match=path.name):
            marked_vertices(path, 100, "wall")
    short = tmp_path / "cortex.label"
    short.write_text("".join(short.read_text().splitlines(keepends=True)[:-3]))
    with pytest.raises(InputError, match="copy it again"):
        marked_vertices(short, 642, "wall")


def test_patch_files_give_their_cuts(subject, tmp_path, unrelaxed):
    first = cal.flatten_hemisphere(subject, "left")
    first.save(tmp_path / "flat.gii")
    with pytest.raises(FileExistsError):
        first.save(tmp_path / "flat.gii")
    words = np.zeros((first.kept.sum(), 4), ">i4")
    words[:, 0] = np.flatnonzero(first.kept) + 1
    words[::5] *= -1
    file = subject / "surf/lh.full.flat.patch.3d"
    file.write_bytes(np.array([-1, len(words)], ">i4").tobytes() + words.tobytes())
    for patch in (tmp_path / "flat.gii", "own"):
        again = cal.flatten_hemisphere(subject, "left", patch=patch)
        np.testing.assert_array_equal(again.faces, first.faces)
    with pytest.raises(InputError, match="not those of the surface"):
        cal.flatten_hemisphere("fsaverage5", "left", patch=tmp_path / "flat.gii")
    file.write_bytes(file.read_bytes()[:-16])
    with pytest.raises(InputError, match=file.name):
        cal.flatten_hemisphere(subject, "left", patch="own")


def test_files_of_the_other_hemisphere_are_refused(subject, left, tmp_path):
    with pytest.raises(InputError, match="given as the right hemisphere"):
        cal.flatten_hemisphere(subject, "right", wall=subject / "label/lh.cortex.label")
    with pytest.raises(InputError, match="this is the left"):
        left.save(tmp_path / "flat_rh.gii")


def test_a_new_map_outranks_a_patch_and_drops_the_overlay_of_the_old_one(subject, unrelaxed):
    patch = np.array([-1, 1, 1, 0, 0, 0], ">i4").tobytes()
    (subject / "surf/lh.occip.patch.flat").write_bytes(patch)
    flat, store = cal.flatten_hemisphere(subject, "left"), subject.parent / "store/bert"
    for folder in (subject / "surf", store / "surfaces"):
        flat.save(folder / "flat_lh.gii")
    np.testing.assert_array_equal(cal.read_surface(subject).flat().faces, flat.faces)
    width, height = np.ptp(flat.points, axis=0)
    for stretch, expected in ((1, store / "overlays.svg"), (1.01, None)):
        (store / "overlays.svg").write_text(f'<svg width="{stretch * width}" height="{height}"/>')
        assert cal.read_surface(store).overlay() == expected


def test_the_command_writes_neither_hemisphere_if_one_fails(subject, tmp_path, unrelaxed):
    (subject / "label/rh.cortex.label").write_text("#!ascii\n5\n")
    result = CliRunner().invoke(commands, [str(subject), "--out", str(tmp_path / "out")])
    assert "rh.cortex.label lists 0 of its 5" in result.output and not (tmp_path / "out").exists()


PYCORTEX = """
import sys, cortex, numpy as np
front = cortex.db.get_surf("bert", "fiducial", merge=True)[0][:, 1]
image = cortex.quickflat.make_flatmap_image(cortex.Vertex(front, "bert"), height=40)[0]
np.save(sys.argv[1], np.ma.filled(image, np.nan))
"""


def test_the_command_writes_maps_that_pycortex_draws(subject, tmp_path, settings_home, unrelaxed):
    surfaces = tmp_path / "store/bert/surfaces"
    arguments = [str(subject), "--out", str(surfaces)]
    result = CliRunner().invoke(commands, arguments)
    assert result.exit_code == 0 and "from rh.cortex.label" in result.output
    assert json.loads((surfaces / "distortion_rh.json").read_text())["flipped_faces"] == 0
    for hemi in ("lh", "rh"):
        for theirs, layer in (("wm", "white"), ("pia", "pial")):
            points, faces = nib.freesurfer.read_geometry(subject / f"surf/{hemi}.{layer}")
            np.savez(surfaces / f"{theirs}_{hemi}.npz", pts=points, polys=faces.astype(int))
    for name in ("cache", "transforms", "anatomicals", "surface-info", "views"):
        (surfaces.parent / name).mkdir()
    (settings_home / "pycortex").mkdir(parents=True)
    (settings_home / "pycortex/options.cfg").write_text(f"[basic]\nfilestore = {tmp_path}/store\n")
    subprocess.run([sys.executable, "-c", PYCORTEX, tmp_path / "image.npy"], check=True)
    image = np.load(tmp_path / "image.npy")
    # The front is at the outer edges, and the back in the middle.
    quarters = [np.nanmean(part) for part in np.array_split(image, 4, axis=1)]
    assert min(quarters[0], quarters[3]) > 8 and max(quarters[1], quarters[2]) < -8

    (surfaces / "flat_lh.gii").unlink()
    before = {path: path.read_bytes() for path in surfaces.iterdir()}
    result = CliRunner().invoke(commands, arguments)
    assert result.exit_code == 1 and "--overwrite" in result.output
    assert before == {path: path.read_bytes() for path in surfaces.iterdir()}
    # A pycortex subject needs no flat surface to be given one.
    wall = str(subject / "label/{hemi}.cortex.label")
    again = [str(surfaces.parent), *arguments[1:], "--side", "left", "--wall", wall, "--overwrite"]
    assert CliRunner().invoke(commands, again).exit_code == 0
    assert len(Mesh.read(surfaces / "flat_lh.gii").points) == 642


def test_the_command_names_the_file_and_the_defect(tmp_path, ball):
    points, faces, _ = ball
    nib.freesurfer.write_geometry(tmp_path / "lh.white", points, np.r_[faces, faces[:1]])
    (tmp_path / "notes.txt").write_text("no surface")
    cases = [
        ([str(tmp_path / "lh.white")], "lh.white: the mesh is not a manifold: faces 0, "),
        ([str(tmp_path / "notes.txt")], "cannot be read"),
        ([str(tmp_path)], "holds no surfaces"),
        (["nobody"], "choose from fsaverage5"),
        (["fsaverage5", "--wall", "lh.cortex.label"], "one hemisphere only"),
    ]
    for arguments, message in cases:
        result = CliRunner().invoke(commands, [*arguments, "--out", str(tmp_path / "out")])
        assert result.exit_code == 1 and message in result.output
    assert not (tmp_path / "out").exists()
