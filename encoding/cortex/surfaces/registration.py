"""Where a volume lies on a surface. Nothing here is guessed: the user says how the two relate."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surfaces.surface import Surface, Transform
from streams.errors import InputError
from streams.geometry import grid_difference
from streams.io.brain.masks import reoriented
from streams.storage.fingerprints import fingerprint

Registration = str | Sequence[Sequence[float]] | NDArray[Any] | None
"""A pycortex transform's name, "scanner", "mni", or an affine from a volume's millimetres."""


def register(
    volume: NDArray[Any], affine: Any, surface: Surface, how: Registration, name: str
) -> tuple[NDArray[Any], Transform]:
    """The volume with the axes of its transform's grid, and that transform."""
    if volume.ndim < 3 or volume.size != np.prod(volume.shape[:3]):
        raise InputError(f"{name} has shape {volume.shape}; a flatmap shows a single 3-D volume")
    volume = volume.reshape(volume.shape[:3])
    if isinstance(how, str) and how in surface.transforms():
        return _on_grid(volume, affine, surface.transform(how), name)
    to_world = _to_world(surface, how)
    if affine is None:
        raise InputError(
            f"{name} is a bare array, which does not say where its voxels are; pass a nibabel "
            "image, its path, or one value a voxel with channels="
        )
    to_voxels = _inverse(affine, f"the affine of {name}") @ to_world
    key = fingerprint(to_voxels, volume.shape)
    grid = Transform(key, f"the grid of {name}", volume.shape, np.array(affine), to_voxels)
    if not _overlaps(surface, grid):
        raise InputError(f"{name} lies wholly off the cortex of {surface.name}; check transform=")
    return volume, grid


def _on_grid(
    volume: NDArray[Any], affine: Any, grid: Transform, name: str
) -> tuple[NDArray[Any], Transform]:
    """Without an affine, a volume is taken to have the axes of the transform's reference image."""
    wanted = (grid.shape, grid.affine)
    volume, given = reoriented(volume, grid.affine if affine is None else affine, wanted)
    if difference := grid_difference(wanted, given):
        advice = "Name the transform that was made for this scan"
        if affine is None and volume.shape[::-1] == grid.shape:
            advice = "Pass volume.T if it is in pycortex's z-y-x order"
        raise InputError(f"{name} is not on the grid of {grid.name}: it has {difference}. {advice}")
    return volume, grid


def _to_world(surface: Surface, how: Registration) -> NDArray[np.float64]:
    """From the surface's points to the millimetres of the volume's affine."""
    if how is None:
        raise InputError(f"volume data need transform=: {surface.transform_advice()}")
    if not isinstance(how, str):
        return _inverse(how, "transform") @ surface.to_scanner()
    if how.lower() not in (("scanner", "mni") if surface.was_scanned else ("mni",)):
        raise InputError(f"no transform {how!r}: {surface.transform_advice()}")
    return surface.to_mni() if how.lower() == "mni" else surface.to_scanner()


def _inverse(affine: Any, what: str) -> NDArray[np.float64]:
    with suppress(TypeError, ValueError):
        matrix = np.array(affine, np.float64)
        usable = matrix.shape == (4, 4) and np.isfinite(matrix).all()
        if usable and np.allclose(matrix[3], [0, 0, 0, 1], atol=1e-5):
            return np.asarray(np.linalg.inv(matrix), np.float64)
    raise InputError(f"{what} must be an invertible 4 x 4 matrix whose last row is 0, 0, 0, 1")


@functools.lru_cache(maxsize=32)
def _overlaps(surface: Surface, grid: Transform) -> bool:
    ends = grid.ribbon(surface).reshape(-1, 3)
    return bool(((ends > -0.5) & (ends < np.array(grid.shape) - 0.5)).all(axis=1).any())
