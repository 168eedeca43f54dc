"""Where a surface folds inwards and outwards."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surfaces.surface import Mesh

_SMOOTHING_MM = 3.5
_MOST_STEPS = 200  # a mesh in metres would take millions


def smooth_curvature(mesh: Mesh) -> NDArray[np.float32]:
    """Mean curvature up to a positive factor, smoothed over a few millimetres. Sulci are positive.

    In a sulcus the mean of a vertex's neighbours lies outside the surface, along the normal.
    """
    average, steps = _averaging(mesh)
    curvature = np.einsum("vi,vi->v", average @ mesh.points - mesh.points, mesh.normals())
    return _spread(curvature, average, steps)


def smooth(mesh: Mesh, values: NDArray[np.float32]) -> NDArray[np.float32]:
    """One value a vertex, smoothed over a few millimetres."""
    return _spread(np.nan_to_num(values), *_averaging(mesh))


def _averaging(mesh: Mesh) -> tuple[Any, int]:
    """The sparse matrix that averages each vertex's neighbours, and how often to apply it."""
    from scipy import sparse

    count, corners = len(mesh.points), mesh.faces.ravel()
    # On a closed surface, each neighbour follows a vertex in exactly one face.
    shares = (1 / np.maximum(np.bincount(corners, minlength=count), 1)).astype(np.float32)
    following = mesh.faces[:, [1, 2, 0]].ravel()
    average = sparse.csr_array((shares[corners], (corners, following)), shape=(count, count))
    # A step of averaging spreads a value by half a squared edge along each axis.
    a, b = (mesh.points.take(column, axis=0) for column in mesh.faces[::7, :2].T)
    squared_edge = float(np.square(b - a).sum(axis=1).mean())
    return average, min(round(2 * _SMOOTHING_MM**2 / max(squared_edge, 1e-6)), _MOST_STEPS)


def _spread(values: NDArray[Any], average: Any, steps: int) -> NDArray[np.float32]:
    for _ in range(steps):
        values = average @ values
    return np.asarray(values, np.float32)
