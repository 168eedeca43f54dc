"""From values at vertices or voxels to the pixels of a flatmap."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.drawing.views import FLAT, View, ViewPixels, project
from encoding.cortex.surfaces.surface import Surface, Transform
from encoding.cortex.values import Placed
from streams.compute.threads import side_by_side
from streams.errors import InputError
from streams.sources import spans
from streams.storage.cache import DiskCache

Arrays = dict[str, NDArray[Any]]

# Raise the version whenever a lookup is computed or stored differently.
_CACHE_VERSION, _CACHE_BYTES = 2, 10**9
_DEPTHS = 32
_PIXELS_A_STEP = 4096
# With more vertices than this, each is only a few pixels across and needs no blending.
_COARSE_VERTICES = 100_000


@dataclass(frozen=True, eq=False)
class Canvas:
    """A surface's pixels at one height. Values "by pixel" are in the order of `image[mask]`."""

    mask: NDArray[np.bool_]
    bounds: NDArray[np.float64]
    """Left, right, bottom and top: the centres of the outermost pixels, in millimetres."""
    sulcus: NDArray[np.uint8]
    """By pixel, from 0 on a gyrus to 255 in a sulcus."""
    page: NDArray[np.float64]
    light: NDArray[np.uint8]
    marks: NDArray[np.float64]
    """These three are those of the view's `ViewPixels`."""
    view: View = FLAT

    @property
    def aspect(self) -> float:
        return float(self.mask.shape[1] / self.mask.shape[0])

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
    _last: list[tuple[Any, Any]] = field(default_factory=lambda: [(None, None)], repr=False)

    def __call__(self, values: NDArray[Any], period: float | None = None) -> NDArray[np.float32]:
        """By pixel, the weighted mean of the finite values; with a `period`, the circular mean."""
        present = np.isfinite(values)
        known = np.where(present, values, 0).astype(np.float32)
        # The frames of a movie all lack the same values, so the last weights are kept.
        before, weight = self._last[0]
        if before is None or not np.array_equal(before, present):
            weight = self.matrix @ present.astype(np.float32)
            weight[weight <= self.least_weight] = np.nan
            self._last[0] = present, weight
        if period is None:
            mean = self.matrix @ known / weight
        else:
            radians = known * np.float32(2 * np.pi / period)
            sine, cosine = (self.matrix @ (part(radians) * present) for part in (np.sin, np.cos))
            mean = np.arctan2(sine / weight, cosine / weight) * np.float32(period / (2 * np.pi))
        return np.asarray(mean, np.float32)


def cached(key: tuple[Any, ...], build: Callable[[], Arrays]) -> Arrays:
    """What `build` returns. A damaged entry is made again; a read-only cache only costs time."""
    cache = DiskCache("flatmaps", ".npz", _CACHE_BYTES, durable=False)
    path = cache.path(_CACHE_VERSION, key)
    if (arrays := cache.read(path, _load)) is None:
        arrays = build()
        size = sum(array.nbytes for array in arrays.values())
        with suppress(OSError):
            cache.write(path, "pixels", size, lambda file, each: np.savez(file, **each), arrays)
    return arrays


def _load(path: Path) -> Arrays:
    with path.open("rb") as file:
        return dict(np.load(file))


def canvas_of(surface: Surface, height: int, view: View = FLAT) -> Canvas:
    return _canvas(surface, height, view)


def blends(placed: Placed, interpolate: bool | None) -> bool:
    """Whether to blend between the vertices of this map, if the user has not said."""
    if interpolate is not None or placed.transform is not None:
        return bool(interpolate)
    # Whole numbers are likely to be labels, and between labels 1 and 3 there is no 2.
    values = placed.values
    return len(values) < _COARSE_VERTICES and bool((values[np.isfinite(values)] % 1.0).any())


def sampler_for(
    placed: Placed, surface: Surface, height: int, interpolate: bool | None, view: View = FLAT
) -> Sampler:
    if placed.transform is not None:
        return voxel_sampler(surface, height, placed.transform, view)
    return vertex_sampler(surface, height, blends(placed, interpolate), view)


@functools.lru_cache(maxsize=4)
def _canvas(surface: Surface, height: int, view: View) -> Canvas:
    def build() -> Arrays:
        surface.counts()  # which both jobs need, and would each read the files for
        jobs: list[Any] = [lambda: _projection(surface, height, view), surface.curvature]
        seen, curvature = side_by_side(jobs)
        # Two tones, with a border soft enough not to look jagged.
        softness = 0.25 * np.median(np.abs(curvature)) + np.float32(1e-12)
        sulcus = 127.5 + 127.5 * seen.raster.blend(curvature) / softness
        return {
            "mask": seen.raster.mask,
            "bounds": seen.raster.bounds,
            "sulcus": sulcus.clip(0, 255).astype(np.uint8),
            "page": seen.page,
            "light": seen.light,
            "marks": seen.marks,
        }

    return Canvas(**cached(("canvas", surface.key, height, astuple(view)), build), view=view)


@functools.lru_cache(maxsize=2)
def vertex_sampler(surface: Surface, height: int, interpolate: bool, view: View = FLAT) -> Sampler:
    """Each pixel blends the corners of its triangle, or takes the nearest vertex."""

    def build() -> Arrays:
        raster = _projection(surface, height, view).raster
        if interpolate:
            return _rows_of_equal_length(raster.corners, raster.weights)
        if view.angles:
            nearest = np.take_along_axis(raster.corners, raster.weights.argmax(axis=1)[:, None], 1)
        else:
            from scipy.spatial import KDTree

            flat = surface.flat()
            kept = np.flatnonzero(flat.used).astype(np.int32)
            _, found = KDTree(flat.points[kept], balanced_tree=False).query(raster.centres())
            nearest = kept[found, None]
        return _rows_of_equal_length(nearest, np.ones(nearest.shape, np.float32))

    key = ("vertices", surface.key, height, interpolate, astuple(view))
    return Sampler(_matrix(cached(key, build), sum(surface.counts())), 0.5)


@functools.lru_cache(maxsize=2)
def voxel_sampler(
    surface: Surface, height: int, transform: Transform, view: View = FLAT
) -> Sampler:
    """Each pixel averages the voxels on its line from the white surface to the pial one."""

    def build() -> Arrays:
        raster, ends = _projection(surface, height, view).raster, transform.ribbon(surface)
        blend = _matrix(_rows_of_equal_length(raster.corners, raster.weights), len(ends))
        return _lines_through(blend @ ends, transform.shape)

    key = ("voxels", surface.key, height, transform.key, astuple(view))
    return Sampler(_matrix(cached(key, build), math.prod(transform.shape)), 0.0)


@functools.lru_cache(maxsize=1)
def ribbon_sampler(surface: Surface, transform: Transform) -> Sampler:
    """As `voxel_sampler`, with a row for each vertex in place of each pixel."""
    rows = _lines_through(transform.ribbon(surface), transform.shape)
    return Sampler(_matrix(rows, math.prod(transform.shape)), 0.0)


def _lines_through(ends: NDArray[np.float32], shape: tuple[int, ...]) -> Arrays:
    steps = (ends[first:last] for first, last in spans(0, len(ends), _PIXELS_A_STEP))
    pieces = side_by_side([functools.partial(_voxels_crossed, step, shape) for step in steps])
    counts, voxels, weights = map(np.concatenate, zip(*pieces, strict=True))
    starts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    return {"weights": weights, "columns": voxels, "starts": starts}


def _voxels_crossed(ends: NDArray[np.float32], shape: tuple[int, ...]) -> tuple[NDArray[Any], ...]:
    """For (lines, 6) pairs of i-j-k points: how many voxels each crosses, which, and their shares.

    A line is sampled at equal depths. Its samples in one voxel are consecutive, so counting them
    needs no sort.
    """
    depths = np.linspace(0, 1, _DEPTHS + 2, dtype=np.float32)[1:-1]
    by_axis = np.ascontiguousarray(ends.reshape(-1, 2, 3).transpose(2, 0, 1))
    samples = (by_axis @ np.stack([1 - depths, depths])).reshape(3, -1)
    np.rint(samples, out=samples)
    changes = np.empty(samples.shape[1], bool)
    np.any(samples[:, 1:] != samples[:, :-1], axis=0, out=changes[1:])
    changes[::_DEPTHS] = True
    starts = np.flatnonzero(changes)
    shares = np.diff(starts, append=len(changes)).astype(np.float32) / _DEPTHS
    i, j, k = samples.take(starts, axis=1).astype(np.int32).view(np.uint32)
    inside = (i < shape[0]) & (j < shape[1]) & (k < shape[2])  # negative ones wrap round
    voxels = ((i * shape[1] + j) * shape[2] + k).view(np.int32)
    counts = np.bincount(starts[inside] // _DEPTHS, minlength=len(ends))
    return counts, voxels[inside], shares[inside]


@functools.lru_cache(maxsize=1)
def _projection(surface: Surface, height: int, view: View) -> ViewPixels:
    seen = project(surface, view, height)
    if not seen.raster.mask.any():
        page = ", ".join(f"{edge:.0f}" for edge in seen.page)
        raise InputError(f"no cortex is in view; all of {surface.name} lies within zoom=({page})")
    return seen


def _rows_of_equal_length(columns: NDArray[np.int32], weights: NDArray[np.float32]) -> Arrays:
    starts = np.arange(0, columns.size + 1, columns.shape[1], dtype=np.int32)
    return {"weights": weights.ravel(), "columns": columns.ravel(), "starts": starts}


def _matrix(rows: Arrays, width: int) -> Any:
    from scipy import sparse

    shape = (len(rows["starts"]) - 1, width)
    return sparse.csr_array((rows["weights"], rows["columns"], rows["starts"]), shape=shape)
