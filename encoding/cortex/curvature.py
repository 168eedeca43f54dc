"""Where a surface folds inwards and outwards."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surface import Mesh

_SMOOTHING_MM = 3.5


def smooth_curvature(mesh: Mesh) -> NDArray[np.float32]:
    """Mean curvature up to a positive factor, smoothed over a few millimetres. Sulci are positive.

    In a sulcus the mean of a vertex's neighbours lies outside the surface, along the normal.
    """
    from scipy import sparse

    count, corners = len(mesh.points), mesh.faces.ravel()
    a, b, c = (mesh.points.take(column, axis=0) for column in mesh.faces.T)
    face_normals = np.cross(b - a, c - a)
    normals: NDArray[Any] = np.stack(
        [np.bincount(corners, np.repeat(axis, 3), count) for axis in face_normals.T], axis=1
    )
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-12)
    # The enclosed volume is negative if the faces are wound the other way.
    normals *= np.sign(np.einsum("fi,fi->", a, face_normals, dtype=np.float64))

    # On a closed surface, each neighbour follows a vertex in exactly one face.
    shares = (1 / np.maximum(np.bincount(corners, minlength=count), 1)).astype(np.float32)
    following = mesh.faces[:, [1, 2, 0]].ravel()
    average = sparse.csr_array((shares[corners], (corners, following)), shape=(count, count))
    curvature: NDArray[np.float32] = np.einsum(
        "vi,vi->v", average @ mesh.points - mesh.points, normals
    ).astype(np.float32)

    # A step of averaging spreads a value by half a squared edge along each axis.
    squared_edge = float(np.square(b - a).sum(axis=1).mean())
    for _ in range(round(2 * _SMOOTHING_MM**2 / squared_edge)):
        curvature = average @ curvature
    return curvature
