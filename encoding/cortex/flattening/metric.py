"""The true shape of each triangle, and the operators that compare a flat map with it.

A flat map is one complex number z a vertex. On a face it is z ↦ a·z + b·conj(z): it stretches by
|a| + |b| and |a| - |b|, and scales area by |a|² - |b|², which is negative if the face is flipped.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import splu

from encoding.cortex.flattening.topology import Floats, Topology
from streams.errors import InputError

Plane = NDArray[np.complex128]

_LEAST_SLACK = 2e-3  # in the triangle inequality, as a share of the typical edge


def squared(values: Plane) -> Floats:
    return values.real**2 + values.imag**2


def factorised(matrix: Any) -> Callable[[Any], Any]:
    """A solver for a sparse positive definite matrix."""
    settings = {"diag_pivot_thresh": 0, "relax": 1, "panel_size": 4}
    factors = splu(matrix.tocsc(), "MMD_AT_PLUS_A", options={"SymmetricMode": True}, **settings)

    def solve(values: Any) -> Any:
        if np.iscomplexobj(values) and not np.iscomplexobj(matrix):
            real, imaginary = factors.solve(np.stack([values.real, values.imag]).T).T
            return real + 1j * imaginary
        return factors.solve(values)

    return solve


class FaceMetric:
    """The faces of a mesh, each laid in a plane of its own."""

    def __init__(self, mesh: Topology, least_slack: float = _LEAST_SLACK) -> None:
        self.mesh = mesh
        lengths = np.linalg.norm(mesh.points[mesh.heads] - mesh.points[mesh.tails], axis=1)
        if not mesh.face_normals.any():
            raise InputError("the mesh has no area: its vertices lie on one line")
        least = least_slack * np.median(lengths[lengths > 0])
        lengths = lengths.reshape(-1, 3)
        # A face with no area has no shape to keep, so it is given a little.
        slack = lengths.sum(axis=1) - 2 * lengths.max(axis=1)
        self.lengths: Floats = lengths + np.maximum(least - slack, 0)[:, None]
        base, far, near = self.lengths.T
        x = (base**2 + near**2 - far**2) / (2 * base)
        y = np.sqrt(np.maximum(near**2 - x**2, least**2))
        self.corners: Plane = np.stack([np.zeros(len(x)), base, x + 1j * y], axis=1)
        self.areas: Floats = base * y / 2
        self.vertex_areas: Floats = mesh.around_vertices(self.areas / 3)
        opposite = self.corners[:, [2, 0, 1]] - self.corners[:, [1, 2, 0]]
        entries = (1j * opposite / (4 * self.areas[:, None])).ravel()
        layout = (
            entries,
            mesh.tails.astype(np.int32),
            np.arange(0, x.size * 3 + 1, 3, dtype=np.int32),
        )
        self.to_b = sparse.csr_array(layout, shape=(len(x), len(mesh.points)))
        self.to_a = self.to_b.conj()

    def laplacian(self, face_weights: Floats) -> Any:
        """With the areas as weights, the cotangent matrix, positive semidefinite."""
        return 4 * (self.to_b.T @ sparse.diags_array(face_weights) @ self.to_a).real

    def area_scales(self, flat: Plane) -> Floats:
        return squared(self.to_a @ flat) - squared(self.to_b @ flat)

    def is_developable(self) -> bool:
        """Whether the angles round every inner vertex make one turn."""
        forward, backward = (self.corners[:, k] - self.corners for k in ([1, 2, 0], [2, 0, 1]))
        defects = 2 * np.pi - np.bincount(self.mesh.tails, np.angle(backward / forward).ravel())
        defects[self.mesh.tails[self.mesh.twins < 0]] = 0
        return bool(np.abs(defects).max() < 1e-4)
