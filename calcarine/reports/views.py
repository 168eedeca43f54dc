"""Pictures of the brain in which each pixel names a channel, for the page to colour and click."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calcarine.reports.packing import Packed, pack
from calcarine.reports.paths import without_folders
from encoding.cortex.atlases import Atlas, atlas_and_choice
from encoding.cortex.drawing.pixels import canvas_of, sampler_for
from encoding.cortex.drawing.regions import regions_of
from encoding.cortex.drawing.views import View
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.values import place
from streams.channels import Channels
from streams.geometry import Grayordinates, Vertices, Voxels

_TEMPLATE_VERTICES = 10242
_COARSE_HEIGHT, _FINE_HEIGHT = 768, 1024
_SHADES, _GAP, _SHAPE = 8, 2, 1.9
# For each plane of a volume in RAS order: the axis that is cut, and those down and across.
_PLANES = {"Axial slices": (2, 1, 0), "Coronal slices": (1, 2, 0), "Sagittal slices": (0, 2, 1)}


def views_of(channels: Channels, picture: Mapping[str, Any] | None) -> list[Packed]:
    """`picture` has a flatmap's arguments. Volumes get slices too, which reach every voxel."""
    if picture is None and _on_template(channels):
        picture = {"surface": "fsaverage5"}
    views = [] if picture is None else [_flat(channels, picture)]
    if isinstance(channels, Voxels):
        views += _slices(np.argwhere(channels.mask), np.arange(len(channels)), channels.affine)
    elif isinstance(channels, Grayordinates) and channels.grid is not None:
        places = np.column_stack([channels.describe()[axis] for axis in "ijk"])
        if len(voxels := np.flatnonzero(places[:, 0] >= 0)):
            views += _slices(places[voxels], voxels, channels.grid[1])
    return views


def _on_template(channels: Channels) -> bool:
    return isinstance(channels, Vertices) and all(
        side != "unknown" and len(mask) == _TEMPLATE_VERTICES
        for side, mask in channels.masks.items()
    )


def _flat(channels: Channels, picture: Mapping[str, Any]) -> Packed:
    surface, transform = open_surface(picture["surface"]), picture.get("transform")
    view = View.of(picture.get("view", "flat"), picture.get("hemisphere"))
    numbers = np.arange(1.0, len(channels) + 1)
    placed = place(numbers, channels, surface, transform)
    height = _COARSE_HEIGHT if max(surface.counts()) <= _TEMPLATE_VERTICES else _FINE_HEIGHT
    canvas = canvas_of(surface, height, view)
    sampler = sampler_for(placed, surface, height, False, view)
    owners = heaviest(sampler.matrix, np.nan_to_num(placed.values).astype(np.int32))
    left, right, bottom, top = canvas.extent
    scale = np.array(canvas.mask.shape[::-1]) / [right - left, bottom - top]

    def pixels(points: NDArray[Any]) -> list[list[float] | None]:
        found = np.round((points - [left, top]) * scale, 1).tolist()
        return [None if math.isnan(point[0]) else point for point in found]

    atlas, chosen = atlas_and_choice(picture.get("atlas"), picture.get("rois", True))
    regions = regions_of(surface, canvas, chosen, Atlas(atlas, surface, channels, transform))
    regions = sorted(regions, key=lambda region: region.area)
    sides = f"{view.hemisphere} hemisphere" if view.hemisphere else "left hemisphere on the left"
    return {
        "name": "Inflated" if view.angles else "Flatmap",
        "note": f"{without_folders(surface.name)}, {', '.join(view.angles) or sides}.",
        "reached": int(np.count_nonzero(np.bincount(owners)[1:])),
        "owners": pack(canvas.image(owners, 0), "int32"),
        "shade": pack(canvas.image(canvas.sulcus // (256 // _SHADES) + 1, 0), "uint8"),
        "aspect": 1,
        "outlines": [pixels(region.outline) for region in regions],
        "labels": [{"text": region.name, "places": pixels(region.places)} for region in regions],
    }


def heaviest(matrix: Any, numbers: NDArray[np.int32]) -> NDArray[np.int32]:
    """For each row, the number of its heaviest column that has one, or else zero."""
    found = numbers[matrix.indices]
    # Positive floats sort as their bits do, so one maximum finds the weight and its number.
    weights = np.where(found > 0, matrix.data, 0).astype(np.float32).view(np.int32)
    keys = weights.astype(np.int64) << 32 | found
    filled = np.flatnonzero(np.diff(matrix.indptr))
    owners = np.zeros(matrix.shape[0], np.int32)
    owners[filled] = np.maximum.reduceat(keys, matrix.indptr[filled]) & 0xFFFFFFFF
    return owners


def _slices(places: NDArray[Any], channels: NDArray[Any], affine: NDArray[Any]) -> list[Packed]:
    """Mosaics of the box round the voxels, with the subject's left on the left."""
    from nibabel import orientations

    places = places - places.min(axis=0)
    volume = np.zeros(places.max(axis=0) + 1, np.int32)
    volume[tuple(places.T)] = channels + 1
    order = orientations.io_orientation(affine)
    if not np.isfinite(order).all():
        order, affine = orientations.io_orientation(np.eye(4)), np.eye(4)
    sizes = np.linalg.norm(affine[:3, :3], axis=0)[np.argsort(order[:, 0])]
    volume = orientations.apply_orientation(volume, order)
    # A single slice is shown only in its own plane.
    areas = {name: volume.size // volume.shape[axes[0]] for name, axes in _PLANES.items()}
    names = list(_PLANES) if min(volume.shape) > 1 else [max(areas, key=areas.__getitem__)]
    return [_mosaic(name, volume, sizes) for name in names]


def _mosaic(name: str, volume: NDArray[np.int32], sizes: NDArray[Any]) -> Packed:
    cut, down, across = axes = _PLANES[name]
    slices = volume.transpose(axes)[:, ::-1]
    slices = slices[slices.any(axis=(1, 2))]
    aspect, (height, width) = sizes[down] / sizes[across], np.add(slices.shape[1:], _GAP)
    columns = math.ceil(math.sqrt(len(slices) * _SHAPE * height * aspect / width))
    rows = math.ceil(len(slices) / min(columns, len(slices)))
    columns = math.ceil(len(slices) / rows)
    tiles = np.pad(slices, ((0, rows * columns - len(slices)), (1, 1), (1, 1)))
    owners = tiles.reshape(rows, columns, height, width).swapaxes(1, 2).reshape(rows * height, -1)
    ends = [("left", "right"), ("back", "front"), ("bottom", "top")]
    note = f"In each slice the {ends[across][0]} is on the left and the {ends[down][1]} is up."
    return {
        "name": name,
        "note": note + " Slices run from {} to {}.".format(*ends[cut]) * (len(slices) > 1),
        "owners": pack(owners, "int32"),
        "shade": pack(owners > 0, "uint8"),
        "aspect": float(aspect),
        "outlines": [],
        "labels": [],
    }
