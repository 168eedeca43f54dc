"""Frames of movies and images: their size and their colour."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from streams.compute.threads import side_by_side
from streams.errors import InputError
from streams.sources import SlicedSource, Source, spans

Size = int | Sequence[int]
"""A number of rows, with the aspect ratio kept, or (rows, columns)."""

# Linear sRGB to CIE XYZ, with each row scaled so that white is (1, 1, 1).
RGB_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
RGB_TO_XYZ = (RGB_TO_XYZ / RGB_TO_XYZ.sum(axis=1, keepdims=True)).astype(np.float32)
LAB_KNEE = 0.008856
_VALUES_A_JOB = 2**18


class Listeners(WeakSet[Any]):
    """Those who `hear(start, frames)` of whatever a source decodes, whoever asked for it."""

    def tell(self, start: int, frames: NDArray[Any]) -> None:
        for listener in list(self):
            listener.hear(start, frames)

    def __reduce__(self) -> tuple[Any, ...]:
        return Listeners, ()


class ScalableSource(Source, ABC):
    """A source that makes small frames faster than it makes whole ones, as a video decoder does."""

    @abstractmethod
    def scaled(self, shape: tuple[int, int]) -> Source:
        """The same frames with (rows, columns) pixels."""


def scaled_at_source(source: Source, shape: tuple[int, int]) -> Source:
    """`source` with frames of `shape` if it can make them itself, and otherwise as it is."""
    if source.shape[1:3] == shape:
        return source
    if isinstance(source, SlicedSource):
        return SlicedSource(scaled_at_source(source.parent, shape), source.first, source.shape[0])
    return source.scaled(shape) if isinstance(source, ScalableSource) else source


def checked_size(size: Any) -> int | tuple[int, int]:
    """A `Size` as plain integers."""
    sides = np.asarray(size)
    if sides.shape not in ((), (2,)) or sides.dtype.kind not in "iu" or (sides < 1).any():
        raise InputError(f"size must be a number of rows or (rows, columns), not {size!r}")
    return (int(sides[0]), int(sides[1])) if sides.ndim else int(sides)


def shape_at(size: Size | None, shape: Sequence[int]) -> tuple[int, int]:
    """The (rows, columns) that `size` asks for, of frames that have `shape`."""
    wanted = (shape[0], shape[1]) if size is None else checked_size(size)
    if isinstance(wanted, tuple):
        return wanted
    return wanted, max(1, round(wanted * shape[1] / shape[0]))


def resize(frames: NDArray[Any], shape: tuple[int, int]) -> NDArray[Any]:
    """(n, rows, columns[, planes]) frames at another size, by Lanczos filtering.

    uint8 frames stay uint8, and others become float32.
    """
    if frames.shape[1:3] == shape:
        return frames
    if frames.ndim == 4 and (frames.dtype != np.uint8 or frames.shape[3] != 3):
        return np.stack([resize(plane, shape) for plane in np.moveaxis(frames, 3, 0)], axis=3)
    from PIL import Image

    frames = frames if frames.dtype == np.uint8 else frames.astype(np.float32, copy=False)
    resized = np.empty((len(frames), *shape, *frames.shape[3:]), frames.dtype)

    # FFmpeg's scaler is quicker, but can be tens of levels from the pixels that models have seen.
    def scale(first: int, last: int) -> None:
        for at in range(first, last):
            resized[at] = Image.fromarray(frames[at]).resize(shape[::-1], Image.Resampling.LANCZOS)

    share = max(1, _VALUES_A_JOB // max(frames[0].size, resized[0].size))
    side_by_side([functools.partial(scale, *span) for span in spans(0, len(frames), share)])
    return resized


def pooling(length: int, cells: int) -> NDArray[np.float32]:
    """(cells, length) weights that average each of `cells` equal stretches."""
    edges, pixels = np.linspace(0, length, cells + 1)[:, None], np.arange(length)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return np.asarray(overlap.clip(0) * cells / length, np.float32)


def luminance(frames: NDArray[Any]) -> NDArray[np.float32]:
    """CIE L*, from 0 to 100, of sRGB frames (uint8, or floats from 0 to 1) or uint8 grey ones.

    Other (n, rows, columns) frames are taken to be luminance already.
    """
    if frames.ndim == 3:
        return _GREY.take(frames) if frames.dtype == np.uint8 else np.asarray(frames, np.float32)
    if frames.dtype == np.uint8:
        return _remembered_luminance(frames)
    return _lightness(_linear(frames) @ RGB_TO_XYZ[1])


def _remembered_luminance(frames: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Movies use few of the 2²⁴ colours, over and over, so each is worked out once."""
    colours = frames[..., 0].astype(np.int32, order="C")
    for plane in (1, 2):
        colours <<= 8
        colours |= frames[..., plane]
    known = _negated_luminances()
    values: NDArray[np.float32] = known.take(colours, mode="wrap")
    if not values.view(np.int32).all():
        new = values.view(np.int32) == 0
        light = sum(
            share * _LINEAR.take(frames[..., i][new]) for i, share in enumerate(RGB_TO_XYZ[1])
        )
        known[colours[new]] = values[new] = -_lightness(light)
    return np.negative(values, out=values)


@functools.cache
def _negated_luminances() -> NDArray[np.float32]:
    """Black is -0.0, so that 0.0 can mark the unknown, whose pages take no memory."""
    return np.zeros(2**24, np.float32)


def lab(frames: NDArray[Any]) -> NDArray[np.float32]:
    """CIE L*a*b* (D65) of sRGB frames, on the last axis."""
    x, y, z = np.moveaxis(_lightness(_linear(frames) @ RGB_TO_XYZ.T), -1, 0)
    return np.stack([y, (x - y) * (500 / 116), (y - z) * (200 / 116)], axis=-1)


def _linear(values: NDArray[Any]) -> NDArray[np.float32]:
    """sRGB values as light."""
    if values.dtype == np.uint8:
        return _LINEAR.take(values)
    values = np.clip(values, 0, 1)  # resizing overshoots at edges
    light = np.where(values < 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    return np.asarray(light, np.float32)


def _lightness(light: Any) -> NDArray[np.float32]:
    """116 f(light) - 16, where f is the cube root above a knee and a straight line below it."""
    # NumPy vectorises exp and log on every processor, but not cbrt.
    root = np.exp(np.log(np.maximum(light, LAB_KNEE)) / 3)
    return np.asarray(np.where(light > LAB_KNEE, 116 * root - 16, 116 * 7.787 * light))


_LINEAR = _linear(np.arange(256) / 255)
_GREY = _lightness(_LINEAR)
