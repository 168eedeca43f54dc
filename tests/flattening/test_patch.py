import re

import igl
import numpy as np
import pytest
from scipy.spatial import Delaunay
from scipy.spatial.distance import pdist

import calcarine as cal
from encoding.cortex.flattening import patch
from encoding.cortex.flattening.distortion import geodesics
from encoding.cortex.flattening.landmarks import Landmarks
from encoding.cortex.flattening.metric import FaceMetric
from encoding.cortex.flattening.relaxation import _Energy
from encoding.cortex.flattening.topology import Topology
from streams.errors import InputError


def areas(flat, faces):
    return igl.doublearea(np.ascontiguousarray(flat, float), faces.astype(np.int64)) / 2


def cap(x, y, reach):
    """A sheet wrapped on a sphere of 50 mm, with its corners `reach` radians from the pole."""
    w = (x - x.mean() + 1j * (y - y.mean())) / np.hypot(x.mean(), y.mean()) * reach
    across = np.sin(abs(w)) * np.exp(1j * np.angle(w))
    return 50 * np.c_[across.real, across.imag, np.cos(abs(w))]


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_a_rolled_sheet_with_a_notch_unrolls_exactly(grid, unit):
    x, y, faces = grid(14, 9)
    faces = faces[~((abs(x - 6.5) < 2) & (y > 3))[faces].any(axis=1)]
    radius = 0.5 / np.sin(0.2)
    flat = cal.flatten(unit * np.c_[radius * np.cos(0.4 * x), radius * np.sin(0.4 * x), y], faces)
    used = np.unique(faces)
    np.testing.assert_allclose(pdist(flat[used]) / unit, pdist(np.c_[x, y][used]), atol=1e-6)
    assert areas(flat, faces).min() > 0


def test_a_flat_sheet_is_only_centred_and_one_face_keeps_its_shape(grid):
    x, y, faces = grid(6, 4)
    np.testing.assert_allclose(cal.flatten(np.c_[x, y], faces), np.c_[x - 2.5, y - 1.5], atol=1e-8)
    np.testing.assert_allclose(pdist(cal.flatten(np.eye(3), [[0, 1, 2]])), np.sqrt(2))


@pytest.mark.parametrize("reach", [0.6, 2.0])
def test_a_cap_keeps_great_circle_distances_as_well_as_the_equidistant_projection(grid, reach):
    x, y, faces = grid(15, 15)
    points = cap(x, y, reach)
    flat, true = cal.flatten(points, faces), 50 * np.arccos(1 - pdist(points, "cosine"))
    projected = pdist(np.c_[x, y]) * 50 * reach / np.hypot(7, 7)
    assert np.abs(pdist(flat) - true).mean() < np.abs(projected - true).mean()
    assert areas(flat, faces).min() > 0


def test_unused_vertices_and_faces_without_area_are_allowed(grid):
    x, y, faces = grid(8, 8)
    points = cap(x, y, 1.0)
    points[27] = points[28]
    flat = cal.flatten(np.r_[[[np.nan] * 3, points[5] + 0.1], points], faces + 2)
    assert flat.shape == (66, 2) and np.isfinite(flat).all()
    np.testing.assert_array_equal(flat[2:], cal.flatten(points, faces))
    np.testing.assert_array_equal(flat[1], flat[7])
    assert areas(flat[2:], faces).min() > 0


def test_a_pinhole_and_a_crumb_are_tolerated_in_a_large_patch(grid, monkeypatch):
    monkeypatch.setattr(patch, "_PINHOLE", 0.1)
    monkeypatch.setattr(patch, "_CRUMBS", 0.01)
    x, y, faces = grid(11, 11)
    points = np.r_[np.c_[x, y], [[12, 0], [13, 0], [12, 1]]]
    faces = np.r_[np.delete(faces, 55, axis=0), [[121, 122, 123]]]
    np.testing.assert_allclose(areas(cal.flatten(points, faces), faces), 0.5, atol=1e-6)


def test_the_energy_has_the_gradient_that_it_claims(grid):
    x, y, faces = grid(6, 6)
    metric = FaceMetric(Topology.of_manifold(cap(x, y, 1.5), faces))
    energy, flat = _Energy(metric, Landmarks(metric), 3.0), 15 * (x + 1.2j * y)
    step = np.random.default_rng(0).normal(0, 0.05, (36, 2)) @ [1, 1j]
    change = (energy.at(flat + step)[0] - energy.at(flat - step)[0]) / 2
    assert change == pytest.approx(np.vdot(energy.at(flat)[1], step).real, rel=5e-3)


def test_defects_are_refused_with_their_place(grid):
    x, y, faces = grid(6, 6)
    points = np.r_[np.c_[x, y, 0 * x], [[2, 2, 1], [3, 2, 1], [2, 3, 1]]]
    turned, broken = faces.copy(), points.copy()
    turned[12], broken[14, 0] = turned[12, ::-1], np.inf
    cases = [
        (np.r_[faces, [[14, 15, 36]]], r"not a manifold: faces 12, 32, 50 .*vertex 1[45] \("),
        (np.r_[faces, [[14, 36, 37]]], r"not a manifold: .* vertex 14 \(2.0, 2.0, 0.0\)"),
        (turned, r"oriented manifold: faces 12, .*one of 3"),
        (np.r_[faces, [[3, 3, 4]]], "face 50 .* twice"),
        (np.delete(faces, 12, axis=0), r"no disc: .* 3 edges at vertex (14|15|21) "),
        (np.r_[faces, [[36, 37, 38]]], "no disc: .*2 pieces.* vertex 36 "),
        (np.array([[14, 36, 37], [14, 37, 38], [14, 38, 36], [36, 38, 37]]), "closed"),
        (faces + 4, "numbered from 0 to 38"),
        (faces + 0.5, "whole vertex numbers"),
        (faces[:0], "triangles"),
    ]
    for bad, message in cases:
        with pytest.raises(InputError, match=message):
            cal.flatten(points, bad)
    with pytest.raises(InputError, match="vertex 14 is at"):
        cal.flatten(broken, faces)
    with pytest.raises(InputError, match="no area"):
        cal.flatten(points * [1, 0, 0], faces)


def test_a_handle_is_located(grid):
    x, y, faces = grid(30, 30)
    # A tube joins two triangular holes.
    first, second = faces[[20 * 29 + 20, 20 * 29 + 23]]
    second = second[::-1]
    tube = np.r_[
        np.c_[first, np.roll(first, -1), second],
        np.c_[np.roll(first, -1), np.roll(second, -1), second],
    ]
    faces = np.r_[np.delete(faces, [20 * 29 + 20, 20 * 29 + 23], axis=0), tube]
    with pytest.raises(InputError, match="1 handle") as refusal:
        cal.flatten(np.c_[x, y], faces)
    vertex = int(re.search(r"vertex (\d+)", str(refusal.value))[1])
    assert np.hypot(x[vertex] - 22, y[vertex] - 20) < 4


def test_geodesics_agree_with_libigl(left):
    mesh, heat = (
        Topology.of_manifold(left.surface.points, left.faces).compact(),
        igl.HeatGeodesicsData(),
    )
    igl.heat_geodesics_precompute(mesh.points, mesh.faces, heat)
    sources = np.array([3, 4000])
    for source, ours in zip(sources, geodesics(FaceMetric(mesh), sources), strict=True):
        theirs = igl.heat_geodesics_solve(heat, source[None])
        assert np.abs(ours - theirs).mean() < 0.005 * theirs.mean()


def test_distortion_of_known_maps(grid):
    x, y, faces = grid(21, 21)
    sheet = np.c_[x, y]
    same = cal.flat_distortion(sheet, faces, sheet * [-3, 3])
    assert same.distance_error < 0.025 and same.area_error < 1e-9
    assert (same.flipped_faces, same.overlap) == (0, 0)
    uneven = cal.flat_distortion(sheet, faces, np.c_[np.where(x > 10, 3 * x - 20, x), y])
    assert uneven.area_error == pytest.approx(0.5) and uneven.distance_error > 0.2
    np.testing.assert_allclose(uneven.area_ratios[[2, 18]], [0.5, 1.5])
    folded = cal.flat_distortion(sheet, faces, np.c_[np.where(x > 18, 36 - x, x), y])
    assert folded.flipped_faces == 80
    ring = (30 - y) * np.exp(2.5j * np.pi * x / 20)
    wound = cal.flat_distortion(sheet, faces, np.c_[ring.real, ring.imag])
    assert wound.flipped_faces == 0 and wound.overlap == pytest.approx(0.2, abs=0.005)


def test_slivers_mislead_neither_the_map_nor_its_score():
    points = np.random.default_rng(0).random((600, 2)) * [100, 30]
    faces = Delaunay(points).simplices
    flat = cal.flatten(points, faces)
    np.testing.assert_allclose(pdist(flat), pdist(points), atol=1e-5)
    assert cal.flat_distortion(points, faces, flat).distance_error < 0.03
