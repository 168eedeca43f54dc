"""Outlines around sets of vertices or voxels, as they appear on a canvas."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.atlases import Parcel
from encoding.cortex.drawing.pixels import Canvas, vertex_sampler, voxel_sampler
from encoding.cortex.surfaces.overlay import Points
from encoding.cortex.surfaces.surface import Surface, Transform

_PLACES = 12
_LEAST_SMOOTHING_MM = 0.8

Patch = tuple[str, Points, Points, float]
"""A name, an outline with NaN between its lines, places for the name, and an area."""


def trace(parcels: Sequence[Parcel], surface: Surface, canvas: Canvas) -> Iterator[Patch]:
    """The patches of each parcel: where over half of what a pixel samples belongs to it."""
    height, (left, right, bottom, top) = len(canvas.mask), canvas.bounds
    step = np.array([right - left, bottom - top]) / (np.array(canvas.mask.shape[::-1]) - 1)
    # Enough smoothing to hide the mesh's triangles.
    spacing = np.sqrt(np.prod(np.diff(canvas.page)[::2]) / sum(surface.counts()))
    sigma = max(_LEAST_SMOOTHING_MM, 0.4 * spacing) / step[0]
    rows, columns = np.nonzero(canvas.mask)

    @functools.cache
    def weights(transform: Transform | None) -> Any:
        if transform is None:
            return vertex_sampler(surface, height, True, canvas.view).matrix.tocsc()
        return voxel_sampler(surface, height, transform, canvas.view).matrix.tocsc()

    for parcel in parcels:
        part = weights(parcel.transform)[:, parcel.members]
        y, x = rows[part.indices], columns[part.indices]
        for group in _apart(x, 6 * sigma + 2):
            share, cortex, corner = _shares(y[group], x[group], part.data[group], canvas, sigma)
            origin = np.array([left, top]) + corner * step
            for outline, places, pixels in _patches(share, cortex):
                area = pixels * abs(float(step.prod()))
                yield parcel.name, origin + outline * step, origin + places * step, area


def _apart(columns: NDArray[np.intp], gap: float) -> list[NDArray[np.bool_]]:
    """Groups of pixels with empty columns between them, so that no work is spent on those."""
    filled = np.flatnonzero(np.bincount(columns))
    runs = np.split(filled, np.flatnonzero(np.diff(filled) > gap) + 1)
    return [(columns >= run[0]) & (columns <= run[-1]) for run in runs if len(run)]


def _shares(
    y: NDArray[np.intp], x: NDArray[np.intp], weights: NDArray[Any], canvas: Canvas, sigma: float
) -> tuple[NDArray[Any], NDArray[np.bool_], NDArray[np.intp]]:
    """Within a box: each pixel's smoothed weight and whether it is cortex, and the box's corner."""
    from scipy.ndimage import gaussian_filter

    margin = int(2 * sigma) + 2
    first_x, first_y = max(x.min() - margin, 0), max(y.min() - margin, 0)
    cortex = canvas.mask[first_y : y.max() + margin + 1, first_x : x.max() + margin + 1]
    at = (y - first_y) * cortex.shape[1] + x - first_x
    share = np.bincount(at, weights, cortex.size).reshape(cortex.shape)
    inside, whole = (
        gaussian_filter(image.astype(np.float32), sigma, truncate=2.5) for image in (share, cortex)
    )
    return inside / np.maximum(whole, 1e-6) * cortex, cortex, np.array([first_x, first_y])


def _patches(
    share: NDArray[Any], cortex: NDArray[np.bool_]
) -> Iterator[tuple[Points, Points, int]]:
    """The outline, the places for a name and the size of each connected patch, in pixels."""
    from contourpy import contour_generator
    from scipy import ndimage

    # A region thinner than the smoothing or the ribbon would otherwise vanish.
    level = min(0.5, 0.7 * float(share.max()))
    patches, _ = ndimage.label(share > level, np.ones((3, 3)))
    for number, found in enumerate(ndimage.find_objects(patches), 1):
        box = tuple(slice(max(axis.start - 1, 0), axis.stop + 1) for axis in found)
        inside, corner = patches[box] == number, np.array([box[1].start, box[0].start])
        if min(inside.shape) < 2:
            continue
        alone = np.ma.array(share[box] * (inside | (patches[box] == 0)), mask=~cortex[box])
        lines: Any = contour_generator(z=alone).lines(level)
        gap = np.full((1, 2), np.nan)
        outline = np.concatenate([gap, *(part for line in lines for part in (line, gap))])
        stride = 1 + min(inside.shape) // 48
        coarse = inside[::stride, ::stride]
        depth = ndimage.distance_transform_edt(np.pad(coarse, 1))[1:-1, 1:-1][coarse]
        points = stride * np.argwhere(coarse)[:, ::-1]
        places = deepest(points, depth, max(inside.shape) / 8)
        yield outline + corner, places + corner, int(inside.sum())


def deepest(points: NDArray[Any], depth: NDArray[Any], apart: float) -> Points:
    """A few of (n, 2) points that lie `apart`, the deepest inside their region first."""
    depth, places = depth.copy(), list[Any]()
    while len(places) < _PLACES and depth.max(initial=0) > 0:
        places.append(points[depth.argmax()])
        depth[np.hypot(*(points - places[-1]).T) <= apart] = 0
    return np.array(places, float).reshape(-1, 2)
