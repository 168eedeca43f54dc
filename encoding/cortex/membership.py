"""Which of a map's vertices or voxels belong to a region."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.atlases import Parcel
from encoding.cortex.drawing.pixels import ribbon_sampler
from encoding.cortex.surfaces.surface import Surface, Transform
from streams.geometry import Grid, grid_difference
from streams.io.brain.masks import reoriented


def reordered(values: NDArray[Any], own: Grid, wanted: Grid) -> NDArray[Any] | None:
    """One value a voxel in the order of another grid, or None if its voxels are not the same."""
    volume, grid = reoriented(values.reshape(own[0]), own[1], wanted)
    return None if grid_difference(wanted, grid) else volume.ravel()


class Membership:
    """For a map of the surface's vertices or, with a `grid`, of its voxels."""

    def __init__(self, surface: Surface, grid: Transform | None) -> None:
        self._surface, self._grid = surface, grid
        self._is_left = np.arange(sum(surface.counts())) < surface.counts()[0]
        self._lookups: dict[Transform, Any] = {}

    def of(self, parcel: Parcel, side: str | None = None) -> NDArray[np.intp]:
        """The places in a parcel, or in its part of one hemisphere."""
        half = np.ones_like(self._is_left) if side is None else self._is_left == (side == "left")
        if parcel.transform is None or self._grid is None:
            return np.flatnonzero(self._held_by(self._vertices(parcel) & half))
        voxels = self._voxels(parcel.members, parcel.transform, self._grid)
        if side is None:
            return voxels
        if self._tree is None:
            return np.asarray(voxels[self._held_by(half)[voxels]])
        # A mask also holds voxels that the ribbon misses, and each must count on one side.
        to_surface = np.linalg.inv(self._grid.to_voxels)
        centres = np.column_stack(np.unravel_index(voxels, self._grid.shape))
        nearest = self._tree.query(centres @ to_surface[:3, :3].T + to_surface[:3, 3])[1]
        return np.asarray(voxels[half[nearest]])

    def _vertices(self, parcel: Parcel) -> NDArray[np.bool_]:
        if parcel.transform is None:
            return np.bincount(parcel.members, minlength=len(self._is_left)) > 0
        weights = ribbon_sampler(self._surface, parcel.transform).matrix
        return np.asarray(weights @ np.bincount(parcel.members, minlength=weights.shape[1]) >= 0.5)

    def _held_by(self, vertices: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """From flags for vertices to flags for the voxels that those vertices have most of."""
        if self._grid is None:
            return vertices
        weights, half = self._ribbon
        return np.asarray(weights[np.flatnonzero(vertices)].sum(axis=0) > half)

    def _voxels(self, members: NDArray[Any], own: Transform, grid: Transform) -> NDArray[Any]:
        """The map's voxels whose centres lie within `members` of a mask's `own` grid."""
        from scipy import ndimage, sparse

        if own == grid:
            return members
        if own not in self._lookups:
            numbers = np.arange(np.prod(own.shape), dtype=np.int32).reshape(own.shape)
            to_own = own.to_voxels @ np.linalg.inv(grid.to_voxels)
            nearest = ndimage.affine_transform(
                numbers, to_own, output_shape=grid.shape, order=0, mode="grid-constant", cval=-1
            ).ravel()
            inside = np.flatnonzero(nearest >= 0)
            pairs = (np.ones(len(inside), bool), (nearest[inside], inside))
            self._lookups = {own: sparse.csr_array(pairs, shape=(numbers.size, nearest.size))}
        return np.asarray(self._lookups[own][members].indices)

    @cached_property
    def _ribbon(self) -> tuple[Any, NDArray[Any]]:
        weights = ribbon_sampler(self._surface, self._grid).matrix
        return weights, weights.sum(axis=0) / 2

    @cached_property
    def _tree(self) -> Any:
        """Of the vertices in the middle of the ribbon. None unless both hemispheres are there."""
        from scipy.spatial import KDTree

        white, pial = self._surface.ribbon()
        both = white.used[self._is_left].any() and white.used[~self._is_left].any()
        return KDTree(white.midway_to(pial).points, balanced_tree=False) if both else None
