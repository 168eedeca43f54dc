"""Which triangle of a flat mesh each pixel falls in."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surfaces.surface import Mesh

_CANDIDATES_A_STEP = 2**16
# Pixels on an edge belong to both triangles, so rounding leaves no holes.
_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Raster:
    """The pixels that a mesh covers, in the order of `image[mask]`. Row 0 is the top."""

    mask: NDArray[np.bool_]
    bounds: NDArray[np.float64]
    """Left, right, bottom and top: the centres of the outermost pixels, in millimetres."""
    corners: NDArray[np.int32]
    """(pixels, 3) vertices of each pixel's triangle."""
    weights: NDArray[np.float32]
    """(pixels, 3) barycentric coordinates."""

    def blend(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """By pixel, from one value a vertex."""
        return np.asarray(np.einsum("pc,pc->p", values[self.corners], self.weights))

    def centres(self) -> NDArray[np.float64]:
        """(pixels, 2) positions in millimetres."""
        rows, columns = np.nonzero(self.mask)
        left, right, bottom, top = self.bounds
        x = np.linspace(left, right, self.mask.shape[1])
        y = np.linspace(top, bottom, self.mask.shape[0])
        return np.stack([x[columns], y[rows]], axis=1)


def rasterise(mesh: Mesh, height: int, window: Sequence[float]) -> Raster:
    """Test each triangle against the pixels of its bounding box. Later ones hide earlier ones.

    `window` is the left, right, bottom and top of the picture. The grid is pycortex's.
    """
    left, right, bottom, top = np.array(window, np.float32)
    width = int((right - left) / (top - bottom) * height)
    corners = np.ascontiguousarray(mesh.faces.T)
    x = ((mesh.points[:, 0] - left) * ((width - 1) / (right - left)))[corners]
    y = ((top - mesh.points[:, 1]) * ((height - 1) / (top - bottom)))[corners]
    first_x, first_y = (np.ceil(z.min(axis=0)).clip(0, n) for z, n in ((x, width), (y, height)))
    columns, rows = (
        (np.floor(z.max(axis=0)).clip(-1, n - 1) - first + 1).astype(np.int32)
        for z, n, first in ((x, width, first_x), (y, height, first_y))
    )
    sizes = columns * rows
    first_pixel = first_y.astype(np.int32) * width + first_x.astype(np.int32)

    # The weights u and v of corners 1 and 2 are affine in a pixel's place in the box.
    (ux, vx), (uy, vy) = x[1:] - x[0], y[1:] - y[0]
    area = ux * vy - vx * uy
    sizes[area == 0] = 0
    slopes = np.stack([vy, -vx, -uy, ux]) / np.where(area == 0, 1, area)
    start = slopes[0::2] * (first_x - x[0]) + slopes[1::2] * (first_y - y[0])

    owner = np.full(height * width, -1, np.int32)
    u_image, v_image = np.zeros((2, height * width), np.float32)
    ends = np.cumsum(sizes)
    cuts = np.searchsorted(ends, np.arange(_CANDIDATES_A_STEP, ends[-1], _CANDIDATES_A_STEP))
    for faces in np.split(np.arange(len(sizes)), cuts):
        counts = sizes[faces]
        face = np.repeat(faces, counts)
        place = np.arange(len(face)) - np.repeat(np.cumsum(counts) - counts, counts)
        row, column = np.divmod(place.astype(np.int32), columns[face])
        down, across = row.astype(np.float32), column.astype(np.float32)
        u = start[0][face] + slopes[0][face] * across + slopes[1][face] * down
        v = start[1][face] + slopes[2][face] * across + slopes[3][face] * down
        hit = np.flatnonzero((np.minimum(u, v) >= -_TOLERANCE) & (u + v <= 1 + _TOLERANCE))
        pixel = first_pixel[face[hit]] + row[hit] * width + column[hit]
        owner[pixel], u_image[pixel], v_image[pixel] = face[hit], u[hit], v[hit]

    mask = owner >= 0
    u, v = u_image[mask], v_image[mask]
    return Raster(
        mask.reshape(height, width),
        np.array([left, right, bottom, top], np.float64),
        mesh.faces.take(owner[mask], axis=0),
        np.maximum(np.stack([1 - u - v, u, v], axis=1), 0),
    )
