"""Finding the medial wall and the places of the cuts, by laying fsaverage5 over a hemisphere."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from encoding.cortex.flattening.metric import FaceMetric, factorised
from encoding.cortex.flattening.sources import find_files
from encoding.cortex.flattening.topology import Floats, Mask, Topology, components

_SMOOTHING = 0.017  # of the root of the area: 5 mm in a human
_THIN_MM = 0.7  # where there is no cortex, the pial surface lies on the white one
_NORMAL_MM = 12.0  # in matching, how far off a point may be to have a normal that is 60° nearer
_SAMPLES = 2500
_MISFIT_MM = 8.0  # S1 has under 5, and over 8 if it is turned round or taken for the other side


@dataclass(frozen=True, eq=False)
class Anatomy:
    """A closed hemisphere whose faces run anticlockwise as seen from outside."""

    mesh: Topology

    @cached_property
    def _metric(self) -> FaceMetric:
        return FaceMetric(self.mesh)

    @property
    def areas(self) -> Floats:
        return self._metric.vertex_areas

    @cached_property
    def _diffuse(self) -> Any:
        return self.smoother(_SMOOTHING * np.sqrt(self.areas.sum()))

    def smoother(self, width: float) -> Any:
        """A function that blurs (vertices, n) values over about `width` millimetres."""
        masses = sparse.diags_array(np.where(self.mesh.used, self.areas, 1))
        solve = factorised(masses + width**2 * self._metric.laplacian(self._metric.areas))
        return lambda values: solve(masses @ values)

    @cached_property
    def smooth(self) -> Floats:
        """The surface without its finer folds."""
        return np.asarray(self._diffuse(self.mesh.points))

    @cached_property
    def normals(self) -> Floats:
        """Those of the smooth surface."""
        return Topology(self.smooth, self.mesh.faces).as_mesh().normals().astype(np.float64)

    @cached_property
    def depth(self) -> Floats:
        """How far each vertex lies under the smooth surface, in standard deviations."""
        depth = np.einsum("vi,vi->v", self.smooth - self.mesh.points, self.normals)
        return np.asarray(depth / max(depth[self.mesh.used].std(), 1e-12))

    def largest(self, marked: Mask) -> Mask:
        """The largest connected part of the marked vertices."""
        tails, heads = self.mesh.tails, self.mesh.heads
        inside = marked[tails] & marked[heads]
        groups = components(len(marked), tails[inside], heads[inside])
        return np.asarray(marked & (groups == groups[marked].min(initial=len(marked))))

    def rounded(self, marked: Mask) -> Mask:
        """One region with a smooth outline and no holes."""
        return ~self.largest(~self.largest(self._diffuse(marked.astype(float)) > 0.45))

    def wall_from_thickness(self, thickness: Floats) -> Mask | None:
        """None if no large region is without cortex."""
        wall = self.rounded(thickness < _THIN_MM)
        return wall if 0.02 < np.average(wall, weights=self.areas) < 0.2 else None


@cache
def _template(side: str) -> tuple[Anatomy, Mask]:
    """One hemisphere of fsaverage5, and its medial wall."""
    middle, thickness = find_files("fsaverage5", side).read()
    assert thickness is not None
    anatomy = Anatomy(Topology(middle.points.astype(np.float64), middle.faces.astype(np.int64)))
    return anatomy, anatomy.rounded(thickness < _THIN_MM)


class Overlay:
    """fsaverage5, stretched and bent onto a hemisphere by matching nearest points both ways.

    Lengths are the template's millimetres, so the size of the brain does not matter.
    """

    def __init__(self, anatomy: Anatomy, side: str) -> None:
        self.anatomy, self.side = anatomy, side
        template, self._wall = _template(side)
        self._template = template
        used = np.flatnonzero(anatomy.mesh.used)
        low, size = anatomy.smooth[used].min(axis=0), np.ptp(anatomy.smooth[used], axis=0)
        stretch = np.ptp(template.smooth, axis=0) / np.maximum(size, 1e-12)
        self.points: Floats = (anatomy.smooth - low) * stretch + template.smooth.min(axis=0)
        self._own = np.c_[self.points, _NORMAL_MM * anatomy.normals]
        random = np.random.default_rng(0)
        shares = anatomy.areas / anatomy.areas.sum()
        self._sample = self._own[random.choice(len(shares), 4 * _SAMPLES, p=shares)]
        self._tree = KDTree(self._sample)
        self._moved = template.smooth
        basis = np.c_[template.smooth, np.ones(len(template.smooth))]
        for _ in range(12):
            vertices, targets, _misfit = self._matches()
            self._moved = basis @ np.linalg.lstsq(basis[vertices], targets)[0]
        self.misfit = self._matches()[2]
        """The mean distance between matches after stretching alone, normals included."""

    @property
    def fits(self) -> bool:
        return self.misfit < _MISFIT_MM

    def _theirs(self) -> Floats:
        return np.hstack([self._moved, _NORMAL_MM * self._template.normals])

    def _matches(self) -> tuple[Any, Floats, float]:
        """Vertices of the template, the points that they match, and the mean distance."""
        theirs, own = self._theirs(), self._sample[:_SAMPLES]
        # The template's first vertices are a coarser mesh of the whole.
        outward, found = self._tree.query(theirs[:_SAMPLES])
        inward, vertices = KDTree(theirs).query(own)
        targets = np.r_[self._sample[found], own][:, :3]
        return np.r_[np.arange(_SAMPLES), vertices], targets, float(np.mean([outward, inward]))

    @cached_property
    def _bent(self) -> Floats:
        blur, count = self._template.smoother(15.0), len(self._moved)
        for _ in range(6):
            vertices, targets, _misfit = self._matches()
            moves = np.c_[targets - self._moved[vertices], np.ones(len(vertices))]
            sums = blur(np.stack([np.bincount(vertices, x, count) for x in moves.T], axis=1))
            self._moved = self._moved + sums[:, :3] / np.maximum(sums[:, 3:], 1e-6)
        return self._theirs()

    def wall(self) -> Mask:
        return self.anatomy.rounded(self._wall[KDTree(self._bent).query(self._own)[1]])

    def vertex_at(self, place: tuple[float, float, float], deepest_within: float = 0.0) -> int:
        """The vertex that matches a place on the left template, or its mirror image."""
        mirrored = np.multiply(place, [1 if self.side == "left" else -1, 1, 1])
        theirs = np.argmin(np.linalg.norm(self._template.mesh.points - mirrored, axis=1))
        distances = np.linalg.norm(self._own - self._bent[theirs], axis=1)
        distances[~self.anatomy.mesh.used] = np.inf
        near = np.flatnonzero(distances <= distances.min() + deepest_within)
        return int(near[np.argmax(self.anatomy.depth[near])])
