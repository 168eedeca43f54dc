"""From values at vertices or voxels to the pixels of a flatmap."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.cache import Arrays, cached
from encoding.cortex.raster import Raster, rasterise
from encoding.cortex.surface import Surface, Transform
from streams.sources import spans

_DEPTHS = 32
_PIXELS_A_STEP = 2048


@dataclass(frozen=True, eq=False)
class Canvas:
    """A surface's pixels at one height. Values "by pixel" are in the order of `image[mask]`."""

    mask: NDArray[np.bool_]
    bounds: NDArray[np.float64]
    """Left, right, bottom and top: the centres of the outermost pixels, in millimetres."""
    sulcus: NDArray[np.uint8]
    """By pixel, from 0 on a gyrus to 255 in a sulcus."""

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """The image's outer edges, as Matplotlib takes them."""
        left, right, bottom, top = self.bounds.tolist()
        half_x = (right - left) / (self.mask.shape[1] - 1) / 2
        half_y = (top - bottom) / (self.mask.shape[0] - 1) / 2
        return left - half_x, right + half_x, bottom - half_y, top + half_y

    def covers(self, points: NDArray[Any]) -> NDArray[np.bool_]:
        """Which of (..., 2) points, in millimetres, lie on the cortex."""
        left, right, bottom, top = self.extent
        height, width = self.mask.shape
        rows = np.floor((top - points[..., 1]) / (top - bottom) * height).astype(int)
        columns = np.floor((points[..., 0] - left) / (right - left) * width).astype(int)
        within = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return np.asarray(within & self.mask[rows * within, columns * within])

    def image(self, by_pixel: NDArray[Any], outside: float) -> NDArray[Any]:
        image = np.full(self.mask.shape, outside, by_pixel.dtype)
        image[self.mask] = by_pixel
        return image


@dataclass(frozen=True, eq=False)
class Sampler:
    """A sparse (pixels, vertices or voxels) matrix of weights, whose rows sum to at most one."""

    matrix: Any
    least_weight: float
    """A pixel has a value if more than this much of its weight falls on values that are there."""

    def __call__(self, values: NDArray[Any], period: float | None = None) -> NDArray[np.float32]:
        """By pixel, the weighted mean of the finite values; with a `period`, the circular mean."""
        present = np.isfinite(values)
        known = np.where(present, values, 0).astype(np.float32)
        weight = self.matrix @ present.astype(np.float32)
        weight[weight <= self.least_weight] = np.nan
        if period is None:
            mean = self.matrix @ known / weight
        else:
            radians = known * np.float32(2 * np.pi / period)
            sine, cosine = (self.matrix @ (part(radians) * present) for part in (np.sin, np.cos))
            mean = np.arctan2(sine / weight, cosine / weight) * np.float32(period / (2 * np.pi))
        return np.asarray(mean, np.float32)


@functools.lru_cache(maxsize=4)
def canvas_of(surface: Surface, height: int) -> Canvas:
    def build() -> Arrays:
        raster, curvature = _raster(surface, height), surface.curvature()
        by_pixel = np.einsum("pc,pc->p", curvature[raster.corners], raster.weights)
        # Two tones, with a border soft enough not to look jagged.
        softness = 0.25 * np.median(np.abs(curvature)) + np.float32(1e-12)
        sulcus = np.clip(127.5 + 127.5 * by_pixel / softness, 0, 255).astype(np.uint8)
        return {"mask": raster.mask, "bounds": raster.bounds, "sulcus": sulcus}

    return Canvas(**cached(("canvas", surface.key, height), build))


@functools.lru_cache(maxsize=2)
def vertex_sampler(surface: Surface, height: int, interpolate: bool) -> Sampler:
    """Each pixel blends the corners of its triangle, or takes the nearest vertex."""

    def build() -> Arrays:
        raster = _raster(surface, height)
        if interpolate:
            return _rows_of_equal_length(raster.corners, raster.weights)
        from scipy.spatial import KDTree

        flat = surface.flat()
        kept = np.flatnonzero(flat.used).astype(np.int32)
        _, nearest = KDTree(flat.points[kept], balanced_tree=False).query(raster.centres())
        return _rows_of_equal_length(kept[nearest, None], np.ones((len(nearest), 1), np.float32))

    key = ("vertices", surface.key, height, interpolate)
    return Sampler(_matrix(cached(key, build), sum(surface.counts())), 0.5)


@functools.lru_cache(maxsize=2)
def voxel_sampler(surface: Surface, height: int, transform: Transform) -> Sampler:
    """Each pixel averages the voxels on its line from the white surface to the pial one."""

    def build() -> Arrays:
        raster = _raster(surface, height)
        linear, shift = transform.to_voxels[:3, :3], transform.to_voxels[:3, 3]
        ends = np.hstack([mesh.points @ linear.T + shift for mesh in surface.ribbon()])
        blend = _matrix(_rows_of_equal_length(raster.corners, raster.weights), len(ends))
        by_pixel = blend @ ends.astype(np.float32)
        pieces = [
            _voxels_crossed(by_pixel[first:last], transform.shape)
            for first, last in spans(0, len(by_pixel), _PIXELS_A_STEP)
        ]
        counts, voxels, weights = map(np.concatenate, zip(*pieces, strict=True))
        starts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
        return {"weights": weights, "columns": voxels, "starts": starts}

    key = ("voxels", surface.key, height, transform.key)
    return Sampler(_matrix(cached(key, build), math.prod(transform.shape)), 0.0)


def _voxels_crossed(ends: NDArray[np.float32], shape: tuple[int, ...]) -> tuple[NDArray[Any], ...]:
    """For (lines, 6) pairs of i-j-k points: how many voxels each crosses, which, and their shares.

    A line is sampled at equal depths. Its samples in one voxel are consecutive, so counting them
    needs no sort.
    """
    depths = np.linspace(0, 1, _DEPTHS + 2, dtype=np.float32)[1:-1]
    blend = np.stack([1 - depths, depths])
    voxel = np.zeros((len(ends), _DEPTHS), np.int32)
    outside = np.zeros(voxel.shape, bool)
    for axis, size in enumerate(shape):
        index = np.rint(np.ascontiguousarray(ends[:, axis::3]) @ blend).astype(np.int32)
        outside |= index.view(np.uint32) >= size  # negative numbers wrap round to huge ones
        voxel *= size
        voxel += index
    voxel[outside] = -1
    samples = voxel.ravel()
    changes = np.empty(len(samples), bool)
    np.not_equal(samples[1:], samples[:-1], out=changes[1:])
    changes[::_DEPTHS] = True
    starts = np.flatnonzero(changes)
    shares = np.diff(starts, append=len(samples)).astype(np.float32) / _DEPTHS
    inside = samples[starts] >= 0
    starts = starts[inside]
    return np.bincount(starts // _DEPTHS, minlength=len(ends)), samples[starts], shares[inside]


@functools.lru_cache(maxsize=1)
def _raster(surface: Surface, height: int) -> Raster:
    return rasterise(surface.flat(), height)


def _rows_of_equal_length(columns: NDArray[np.int32], weights: NDArray[np.float32]) -> Arrays:
    starts = np.arange(0, columns.size + 1, columns.shape[1], dtype=np.int32)
    return {"weights": weights.ravel(), "columns": columns.ravel(), "starts": starts}


def _matrix(rows: Arrays, width: int) -> Any:
    from scipy import sparse

    shape = (len(rows["starts"]) - 1, width)
    return sparse.csr_array((rows["weights"], rows["columns"], rows["starts"]), shape=shape)
