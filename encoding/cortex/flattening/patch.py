"""Laying a cut patch flat."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.spatial import KDTree

from encoding.cortex.flattening.metric import FaceMetric, Plane, factorised
from encoding.cortex.flattening.relaxation import relax
from encoding.cortex.flattening.topology import Floats, Indices, Topology
from streams.compute.progress import Progress
from streams.errors import InputError

# Patches cut by hand have tiny holes and loose crumbs, as pycortex's S1 does on the right.
_PINHOLE = 0.005  # a hole's edges, over those of the outer border
_CRUMBS = 1e-4  # the faces of all loose pieces, over those of the patch
_CRUSHED = 1e-8  # a face's flat area, over its true area


def flatten(vertices: ArrayLike, faces: ArrayLike, *, progress: Progress | None = None) -> Floats:
    """The (vertices, 2) coordinates of a cut patch laid flat, in the units of `vertices`.

    Distances along the surface are kept as well as they can be, and every face runs anticlockwise.
    The map is centred, and turned as the patch is seen from the front with z up (or y, if it faces
    along z). A vertex that no face uses is put on the nearest one that is used.

    Parameters
    ----------
    vertices : (vertices, 3) array
    faces : (faces, 3) array of vertex numbers
        They must form a disc. Anything else is refused with the place of the defect.
    progress : callable, optional
        Called with a stage's name, the steps done, and the steps in all.
    """
    mesh = Topology.of_manifold(vertices, faces)
    loose = mesh.pieces > 0
    if loose.mean() > _CRUMBS:
        raise InputError(
            f"the patch is no disc: it is in {mesh.pieces.max() + 1} pieces, the second of them at "
            f"{mesh.place(mesh.faces[mesh.pieces == 1][0, 0])}; flatten each on its own"
        )
    main = mesh.keeping(~loose) if loose.any() else mesh
    flat = np.zeros(len(mesh.points), complex)
    flat[main.used] = _flat_disc(main, progress)
    others = ~main.used & np.isfinite(mesh.points).all(axis=1)
    flat[others] = flat[main.used][KDTree(mesh.points[main.used]).query(mesh.points[others])[1]]
    for piece in range(1, mesh.pieces.max() + 1):
        crumb = mesh.keeping(mesh.pieces == piece)
        flat[crumb.used] = flat[crumb.faces[0, 0]] + _flat_disc(crumb, None)
    return np.stack([flat.real, flat.imag], axis=1)


def _flat_disc(patch: Topology, progress: Progress | None) -> Plane:
    """The places of the used vertices of a mesh of one piece."""
    exact = FaceMetric(disc := sealed(patch), least_slack=1e-12)
    if (
        exact.is_developable()
        and abs(exact.area_scales(flat := _conformal(exact)) - 1).max() < 1e-3
    ):
        return _upright(exact, flat)[: patch.used.sum()]
    metric = FaceMetric(disc)
    flat = _conformal(metric)
    if not metric.area_scales(flat).min() > 1e-3:
        flat = _round(metric)
    if metric.area_scales(flat).min() > 0:
        flat = relax(metric, flat, progress)
    if not (scales := metric.area_scales(flat)).min() > _CRUSHED:
        vertex = disc.faces[np.argmin(np.abs(scales))].min()
        raise InputError(
            f"the patch has a pocket too deep to lay flat, at "
            f"{patch.place(np.flatnonzero(patch.used)[vertex])}; cut from there to the border"
        )
    return _upright(metric, flat)[: patch.used.sum()]


def sealed(patch: Topology) -> Topology:
    """The patch without its unused vertices, and with a fan of faces in each pinhole."""
    if not patch.borders:
        raise InputError(
            "the patch is no disc: the surface is closed; cut it open, or use flatten_hemisphere"
        )
    outer, *holes = patch.borders
    if holes and len(holes[0]) > _PINHOLE * len(outer):
        raise InputError(
            f"the patch is no disc: besides its outer border it has {len(holes)} hole(s), the "
            f"largest of {len(holes[0])} edges at {patch.place(holes[0][0])}; fill each, or cut "
            "from it to the border"
        )
    patch.refuse_handles()
    compact = patch.compact()
    points, faces = [compact.points], [compact.faces]
    for centre, hole in enumerate(compact.borders[1:], start=len(compact.points)):
        points.append(compact.points[hole].mean(axis=0, keepdims=True))
        faces.append(np.c_[np.roll(hole, -1), hole, np.full(len(hole), centre)])
    return Topology(np.concatenate(points), np.concatenate(faces))


def _pinned(matrix: Any, pins: Indices, places: ArrayLike) -> Plane:
    """The minimum of a quadratic form, with some vertices held in place."""
    flat, free = np.zeros(matrix.shape[0], complex), np.ones(matrix.shape[0], bool)
    flat[pins], free[pins] = places, False
    if free.any():
        flat[free] = factorised(matrix[free][:, free])(-(matrix @ flat)[free])
    return flat


def _conformal(metric: FaceMetric) -> Plane:
    """The map that best keeps angles. It is exact for a developable patch, but may flip faces."""
    border, points = metric.mesh.borders[0], metric.mesh.points
    farthest = np.argmax(np.linalg.norm(points[border] - points[border[0]], axis=1))
    form = (metric.to_a.T @ sparse.diags_array(metric.areas) @ metric.to_b).tocsr()
    flat = _pinned(form, border[[0, max(int(farthest), 1)]], [0, 1])
    scaled: Plane = flat / np.sqrt(np.average(abs(metric.area_scales(flat)), weights=metric.areas))
    return scaled


def _round(metric: FaceMetric) -> Plane:
    """A disc with each vertex at a mean of its neighbours, which flips no face (Tutte)."""
    mesh = metric.mesh
    rim, steps = mesh.twins < 0, np.zeros(len(mesh.points))
    steps[mesh.heads[rim]] = metric.lengths.ravel()[rim]
    along = np.cumsum(steps[mesh.borders[0]])
    circle = np.sqrt(metric.areas.sum() / np.pi) * np.exp(2j * np.pi * along / along[-1])
    cotangents = metric.laplacian(metric.areas).tocsr()
    # Tutte's theorem (no folds) needs positive weights, and obtuse angles have negative cotangents.
    halves = np.maximum(-cotangents[mesh.tails, mesh.heads], 0.05)
    weights = sparse.csr_array((halves, (mesh.tails, mesh.heads)), shape=cotangents.shape)
    weights += weights.T
    return _pinned(
        (sparse.diags_array(weights.sum(axis=1)) - weights).tocsr(), mesh.borders[0], circle
    )


def _upright(metric: FaceMetric, flat: Plane) -> Plane:
    """Centred, and turned to match the view of the patch from the front."""
    front = metric.mesh.face_normals.sum(axis=0)
    up = [0, 1, 0] if abs(front[2]) >= np.linalg.norm(front[:2]) else [0, 0, 1]
    right = np.cross(up, front)
    view = metric.mesh.points @ (np.linalg.norm(front) * right + 1j * np.cross(front, right))
    centred = flat - np.average(flat, weights=metric.vertex_areas)
    turned: Plane = centred * np.exp(1j * np.angle(np.vdot(centred, metric.vertex_areas * view)))
    return turned
