"""Masks in any form, checked against the scans that they are for."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.channels import Channels
from streams.errors import InputError
from streams.geometry import Grid, Vertices, Voxels, grid_difference
from streams.io.brain.cifti import cifti_channels
from streams.io.brain.formats import open_scan
from streams.io.brain.scans import Scan


def resolve_masks(mask: Any, scans: Sequence[Scan]) -> list[NDArray[np.bool_]]:
    """One array of flags for each scan. Any value but zero and NaN is inside."""
    if mask is None:
        return [np.ones(scan.shape, bool) for scan in scans]
    parts = _by_hemisphere(mask, scans) if len(scans) == 2 else [mask]
    flags = [_resolve(part, scan) for part, scan in zip(parts, scans, strict=True)]
    if not any(part.any() for part in flags):
        raise InputError(f"{_name(mask)} is empty: it keeps nothing of {scans[0].path}")
    return flags


def _by_hemisphere(mask: Any, scans: Sequence[Scan]) -> Sequence[Any]:
    left, right = (scan.shape[0] for scan in scans)
    if isinstance(mask, tuple | list) and len(mask) == 2:
        return mask
    if isinstance(mask, np.ndarray | list) and np.shape(mask) == (left + right,):
        return mask[:left], mask[left:]
    raise InputError(
        f"{scans[0].path} and {scans[1].path} need a (left, right) pair of masks, "
        f"or one array of {left} + {right} flags"
    )


def _name(mask: Any) -> str:
    if isinstance(mask, str | os.PathLike):
        return f"the mask {mask}"
    filename = mask.get_filename() if hasattr(mask, "get_filename") else None
    return f"the mask {filename}" if filename else "the mask"


def channels_in(mask: Any, voxels: Voxels, what: str) -> NDArray[np.bool_]:
    """Which of `voxels` a mask on their grid holds."""
    shape = voxels.mask.shape
    return _flags(mask, shape, Voxels(np.ones(shape, bool), voxels.affine), what)[voxels.mask]


def _resolve(mask: Any, scan: Scan) -> NDArray[np.bool_]:
    return _flags(mask, scan.shape, scan.channels(np.ones(scan.shape, bool)), str(scan.path))


def _flags(mask: Any, shape: tuple[int, ...], target: Channels, what: str) -> NDArray[np.bool_]:
    values, geometry = _load(mask)
    if values.dtype.kind not in "biuf":
        raise InputError(f"the mask for {what} must be one path, image or boolean array")
    if isinstance(target, Voxels) and isinstance(geometry, Voxels):
        values, grid = reoriented(values, geometry.affine, target.grid)
        difference = grid_difference(target.grid, grid)
    elif geometry is None or _unnamed_surface(target, geometry):
        values = values.reshape(shape) if _same_axes(values.shape, shape) else values
        same = values.shape == shape
        difference = None if same else f"shape {values.shape} against {shape}"
    else:
        difference = target.difference(geometry)
    if difference:
        raise InputError(
            f"{_name(mask)} is not on the grid of {what}: it has {difference}. "
            "Use a mask made in the space of these data, or resample it to that space"
        )
    flags: NDArray[np.bool_] = np.ascontiguousarray((values != 0) & ~np.isnan(values))
    return flags


def _load(mask: Any) -> tuple[NDArray[Any], Channels | None]:
    """A mask's values, and their places if it says what they are."""
    if isinstance(mask, str | os.PathLike):
        scan = open_scan(mask, "mask")
        _require_one(scan.length, mask)
        everything = np.ones(scan.shape, bool)
        return scan.read(0, 1, everything).reshape(scan.shape), scan.channels(everything)
    if hasattr(mask, "darrays"):
        _require_one(len(mask.darrays), mask)
        return np.asarray(mask.darrays[0].data), None
    if hasattr(mask, "nifti_header"):
        _require_one(mask.shape[0], mask)
        return np.asarray(mask.dataobj)[0], cifti_channels(mask.header.matrix, _name(mask))
    if not hasattr(mask, "dataobj"):
        return np.asarray(mask), None
    _require_one(int(np.prod(mask.shape[3:])), mask)
    values = np.asarray(mask.dataobj).reshape((*mask.shape, 1, 1)[:3])
    if mask.affine is None or values.shape[1:] == (1, 1):
        return values, None
    return values, Voxels(np.ones(values.shape, bool), mask.affine)


def _require_one(volumes: int, mask: Any) -> None:
    if volumes != 1:
        raise InputError(f"{_name(mask)} holds {volumes} volumes, but a mask is a single one")


def _same_axes(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return [size for size in shape if size != 1] == [size for size in other if size != 1]


def _unnamed_surface(*channels: Channels) -> bool:
    """Whether all are surfaces, and one of them does not say of which hemisphere."""
    surfaces = [found for found in channels if isinstance(found, Vertices)]
    return len(surfaces) == len(channels) and any("unknown" in found.masks for found in surfaces)


def reoriented(
    values: NDArray[Any], affine: NDArray[np.float64], grid: Grid
) -> tuple[NDArray[Any], Grid]:
    """A volume with its axes swapped and flipped, if that is all that sets it apart from `grid`."""
    from nibabel import orientations

    if grid_difference(grid, (values.shape, affine)) and np.isfinite([affine, grid[1]]).all():
        # Against the grid's own axes, so that even a scan tilted by 45 degrees has one answer.
        change = orientations.io_orientation(np.linalg.pinv(grid[1]) @ affine)
        if np.isfinite(change).all():
            turned = orientations.apply_orientation(values, change)
            moved = affine @ orientations.inv_ornt_aff(change, values.shape)
            if not grid_difference(grid, (turned.shape, moved)):
                return turned, grid
    return values, (values.shape, affine)
