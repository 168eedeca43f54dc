"""Frames of movies and images: their size and their colour."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import HOST, Array, Device, add_up, dtype_of
from streams.compute.resident import fetch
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


def resize(frames: Array, shape: tuple[int, int], device: Device = HOST) -> Array:
    """(n, rows, columns[, planes]) frames on `device` at another size, by Lanczos filtering.

    uint8 frames stay uint8, and others become float32.
    """
    if frames.shape[1:3] == shape:
        return frames
    if not device.is_host:
        return _resized_by_products(frames, shape, device)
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


def _resized_by_products(frames: Array, shape: tuple[int, int], device: Device) -> Array:
    """As Pillow does it: across and then down, with uint8 rounded to whole levels after each."""
    xp, levels = device.xp, dtype_of(frames) == np.uint8
    for axis in (2, 1):
        if (length := frames.shape[axis]) != shape[axis - 1]:
            lines = xp.moveaxis(frames, axis, -1)
            flat = xp.astype(xp.reshape(lines, (-1, length)), xp.float32, copy=False)
            flat = flat @ fetch(_lanczos_weights(length, shape[axis - 1]), device)
            if levels:
                flat = xp.astype(xp.clip(flat + 0.5, 0.0, 255.0), xp.uint8)
            frames = xp.moveaxis(xp.reshape(flat, (*lines.shape[:-1], -1)), -1, axis)
    return frames


@functools.lru_cache(maxsize=8)
def _lanczos_weights(before: int, after: int) -> NDArray[np.float32]:
    """(before, after): what Pillow makes of each single pixel of a line."""
    return resize(np.eye(before, dtype=np.float32)[None], (before, after))[0]


def pooling(length: int, cells: int) -> NDArray[np.float32]:
    """(cells, length) weights that average each of `cells` equal stretches."""
    edges, pixels = np.linspace(0, length, cells + 1)[:, None], np.arange(length)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return np.asarray(overlap.clip(0) * cells / length, np.float32)


def luminance(frames: Array, device: Device = HOST) -> Array:
    """CIE L*, from 0 to 100, of sRGB frames (uint8, or floats from 0 to 1) or uint8 grey ones.

    Other (n, rows, columns) frames are taken to be luminance already. The result is float32.
    """
    xp, levels = device.xp, dtype_of(frames) == np.uint8
    if frames.ndim == 3:
        return _look_up(_GREY, frames, device) if levels else xp.asarray(frames, dtype=xp.float32)
    if levels and device.is_host:
        return _remembered_luminance(frames)
    return _lightness(_mixed(_linear(frames, device), RGB_TO_XYZ[1], device), device)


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


def lab(frames: Array, device: Device = HOST) -> Array:
    """CIE L*a*b* (D65) of sRGB frames, on the last axis, in float32."""
    xyz = _lightness(_mixed(_linear(frames, device), RGB_TO_XYZ.T, device), device)
    x, y, z = (xyz[..., plane] for plane in range(3))
    return device.xp.stack([y, (x - y) * (500 / 116), (y - z) * (200 / 116)], axis=-1)


def _look_up(table: NDArray[np.float32], levels: Array, device: Device) -> Array:
    xp = device.xp
    if device.is_host:
        return table.take(levels)
    places = xp.reshape(xp.astype(levels, xp.int32), (-1,))
    return xp.reshape(xp.take(device.put(table), places), levels.shape)


def _mixed(light: Array, shares: NDArray[np.float32], device: Device) -> Array:
    """`light @ shares`, over three colours."""
    if device.is_host:
        return light @ shares
    # A card's matrix products crawl on so short an axis.
    light, shares = light if shares.ndim == 1 else light[..., None, :], device.put(shares.T)
    return add_up(light[..., colour] * shares[..., colour] for colour in range(3))


def _linear(values: Array, device: Device = HOST) -> Array:
    """sRGB values as light."""
    xp = device.xp
    if dtype_of(values) == np.uint8:
        return _look_up(_LINEAR, values, device)
    values = xp.clip(values, 0.0, 1.0)  # resizing overshoots at edges
    light = xp.where(values < 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    return xp.asarray(light, dtype=xp.float32)


def _lightness(light: Any, device: Device = HOST) -> Array:
    """116 f(light) - 16, where f is the cube root above a knee and a straight line below it."""
    xp = device.xp
    # NumPy vectorises exp and log on every processor, but not cbrt.
    root = xp.exp(xp.log(xp.clip(light, LAB_KNEE, None)) / 3)
    return xp.where(light > LAB_KNEE, 116 * root - 16, 116 * 7.787 * light)


_LINEAR = _linear(np.arange(256) / 255)
_GREY = _lightness(_LINEAR)
