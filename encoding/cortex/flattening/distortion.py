"""How far a flat map departs from the surface."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from encoding.cortex.flattening.landmarks import walking_graph
from encoding.cortex.flattening.metric import FaceMetric, Plane, factorised
from encoding.cortex.flattening.topology import Floats, Indices, Topology
from encoding.results import Quantities, Result, titled
from streams.errors import InputError

_SOURCES = 30
_ROWS = 2000


@dataclass(frozen=True, eq=False)
class Distortion(Result):
    """The errors of a flat map, at its best scale. Arrays hold NaN for vertices off the patch."""

    distance_error: float
    """mean |flat - geodesic| / mean geodesic, from 30 random sources to every vertex."""
    area_error: float
    """The mean over the surface of |flat area / true area - 1|, with equal total areas."""
    flipped_faces: int
    """Those that run against the majority, or have no area."""
    overlap: float
    """The share of the map that is hidden where its border runs over other parts."""
    distance_errors: Floats = field(repr=False)
    """The distance error of each vertex."""
    area_ratios: Floats = field(repr=False)
    """Flat over true area, around each vertex."""

    quantities: ClassVar[Quantities] = {
        **titled(distance_error="distance error", area_error="area error"),
        **titled(flipped_faces="flipped faces", overlap="share that overlaps"),
    }


def flat_distortion(vertices: ArrayLike, faces: ArrayLike, flat: ArrayLike) -> Distortion:
    """Score any flat map of a patch. `flat` is (vertices, 2); a third column is ignored.

    Geodesics come from the heat method, whose own error is about 1%, and more on a tiny mesh. Flips
    are counted on every face, and the rest is measured on the largest connected piece.
    """
    mesh, given = Topology.of_manifold(vertices, faces), np.asarray(flat, np.float64)
    if given.shape not in ((len(mesh.points), 2), (len(mesh.points), 3)):
        raise InputError(f"flat must have the shape {(len(mesh.points), 2)}, not {given.shape}")
    if not np.isfinite(given[mesh.used, :2]).all() or not np.ptp(given[mesh.used, :2], 0).all():
        raise InputError("flat must hold a finite place for each vertex of the patch, in a plane")
    plane = np.where(mesh.used, given[:, 0], 0) + 1j * np.where(mesh.used, given[:, 1], 0)
    signed = _twice_area(*plane[mesh.faces.T])
    flipped = len(signed) - max(np.count_nonzero(signed > 0), np.count_nonzero(signed < 0))

    main = mesh.keeping(mesh.pieces == 0)
    metric, plane = FaceMetric(main.compact()), plane[main.used]
    flat_areas = np.abs(signed[mesh.pieces == 0])
    true_areas = np.linalg.norm(main.face_normals, axis=1)
    flat_areas *= true_areas.sum() / flat_areas.sum()
    sources = np.random.default_rng(1).choice(len(plane), min(_SOURCES, len(plane)), replace=False)
    true = np.array(list(geodesics(metric, sources)))
    errors = distance_errors(np.abs(plane[sources, None] - plane), true)
    maps = np.full((2, len(mesh.points)), np.nan)
    around = metric.mesh.around_vertices(flat_areas / 3)
    maps[:, main.used] = errors, around / metric.vertex_areas
    area_error = float(np.abs(flat_areas - true_areas).sum() / true_areas.sum())
    overlap = _overlap(metric.mesh, plane)
    return Distortion(float(errors.mean()), area_error, int(flipped), overlap, maps[0], maps[1])


def distance_errors(flat: Floats, true: Floats) -> Floats:
    """Each vertex's relative error, from (sources, vertices) distances, at the best scale."""
    # The scale with the least absolute error is a weighted median of the ratios.
    apart = flat > 0
    scale = np.quantile(true[apart] / flat[apart], 0.5, weights=flat[apart], method="inverted_cdf")
    return np.asarray(np.abs(scale * flat - true).mean(axis=0) / true.mean())


def geodesics(metric: FaceMetric, sources: Indices) -> Iterator[Floats]:
    """Distances along the surface from each source, by the heat method of Crane and others.

    Heat spreads for a moment, and distance is the function that rises against its flow at rate 1.
    Very obtuse faces can turn heat negative, and the result to nonsense. Shortest paths, which are
    a few per cent too long, then take its place.
    """
    mesh, stiffness = metric.mesh, metric.laplacian(metric.areas).tocsr()
    # Over more than some 700 such lengths, heat falls below the smallest float.
    length = max(metric.lengths.mean(), np.linalg.norm(np.ptp(mesh.points, axis=0)) / 300)
    spreading = (sparse.diags_array(metric.vertex_areas) + length**2 * stiffness).tocsr()
    inner = np.ones(len(mesh.points), bool)
    inner[mesh.tails[mesh.twins < 0]] = False
    insulated = factorised(spreading)
    cooled = factorised(spreading[inner][:, inner]) if inner.any() else np.asarray
    integrate = factorised(stiffness[1:, 1:])
    for source in sources:
        spark = (np.arange(len(inner)) == source).astype(float)
        heat = insulated(spark)
        heat[inner] += cooled(spark[inner])
        if np.mean(heat < 0) > 0.01:
            yield dijkstra(walking_graph(metric), indices=source)
            continue
        outward = -np.exp(1j * np.angle(metric.to_b @ heat))
        distances = np.r_[0, integrate(2 * (metric.to_a.T @ (metric.areas * outward)).real[1:])]
        yield distances - distances[source]


def _twice_area(first: Plane, second: Plane, third: Plane) -> Floats:
    return ((second - first).conj() * (third - first)).imag


def _overlap(mesh: Topology, plane: Plane) -> float:
    """The map is as many layers deep as the border winds round a point. Rows are scanned."""
    starts, ends = plane[mesh.tails[mesh.twins < 0]], plane[mesh.heads[mesh.twins < 0]]
    hidden, total = 0.0, 0.0
    for y in np.linspace(plane.imag.min(), plane.imag.max(), _ROWS + 2)[1:-1]:
        met = (starts.imag < y) != (ends.imag < y)
        start, step = starts[met], ends[met] - starts[met]
        x = start.real + step.real * (y - start.imag) / step.imag
        order = np.argsort(x)
        layers, widths = np.abs(np.cumsum(np.sign(step.imag[order])))[:-1], np.diff(x[order])
        hidden, total = hidden + np.maximum(layers - 1, 0) @ widths, total + layers @ widths
    return float(hidden / total) if total else 0.0
