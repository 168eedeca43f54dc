"""What the feature spaces of movies and images share: checking, scaling and mapping frames."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.checks import require_stream
from streams.compute.devices import Array, Device, dtype_of, resolve_device, to_host
from streams.compute.sources import DeviceSource, block_on, blocks_on, card_array, job_length
from streams.compute.threads import Job, run_jobs
from streams.errors import InputError, first_true
from streams.frames import Size, resize, scaled_at_source, shape_at
from streams.sources import spans
from streams.stream import Stream


def require_frames(stimulus: Stimulus, space: FeatureSpace) -> Stream:
    """`stimulus`, if it is grey or RGB frames."""
    stream, who = require_stream(stimulus, space), type(space).__name__
    if stream.ndim < 3 or stream.shape[3:] not in ((), (1,), (3,)):
        raise InputError(
            f"{who} needs frames of shape (samples, rows, columns) or (samples, rows, columns, 3), "
            f"but {stream.name} has shape {stream.shape}; put colour last and drop any alpha "
            "plane, or use Raw() if these are not pictures"
        )
    if is_colour(stream) and stream.dtype != np.uint8 and stream.dtype.kind != "f":
        raise InputError(
            f"{stream.name} holds {stream.dtype} colours; give {who} uint8, or floats from 0 to 1"
        )
    return stream


def is_colour(stream: Stream) -> bool:
    return stream.shape[3:] == (3,)


def working_shape(stream: Stream, size: Size | None, rows: int) -> tuple[int, int]:
    """The frame size to work at: `size`, or else at most `rows` rows."""
    return shape_at(min(rows, stream.shape[1]) if size is None else size, stream.shape[1:3])


def device_for(stream: Stream, device: str | Device) -> Device:
    """Where to compute a stream's features: by default on its own card, if it lies on one."""
    return resolve_device(device, card_array(stream.source))


class FramewiseSource(DeviceSource):
    """A function of each frame at a given size: (n, rows, columns[, 3]), device -> (n, width)."""

    def __init__(
        self,
        stream: Stream,
        size: tuple[int, int],
        function: Callable[[Array, Device], Array],
        width: int,
        recipe: Any,
        device: Device,
    ) -> None:
        super().__init__(scaled_at_source(stream.source, size), len(stream), width, recipe, device)
        self.size, self.function = size, function
        self.given_as = np.uint8 if stream.dtype == np.uint8 else np.float32

    @property
    def block(self) -> int:
        return min(super().block, 8 * self.parent.block)

    def compute(self, start: int, stop: int, device: Device) -> Array:
        values = device.empty((stop - start, self.shape[1]), self.dtype)
        finite = device.empty((stop - start,), bool)
        length = job_length(max(math.prod(self.parent.shape[1:3]), math.prod(self.size)), device)
        blocks = list(spans(start, stop, block_on(device, self.parent)))

        def fill(frames: Array, first: int) -> None:
            rows, found = slice(first, first + frames.shape[0]), self._of(frames, device)
            values[rows, :] = found
            finite[rows] = device.xp.all(device.xp.isfinite(found), axis=1)

        def batches() -> Iterator[list[Job]]:
            read = blocks_on(device, self.parent, blocks, self.given_as)
            for (first, last), frames in zip(blocks, read, strict=True):
                pieces = spans(0, last - first, length)
                yield [partial(fill, frames[a:b, ...], first + a - start) for a, b in pieces]

        run_jobs(batches(), device)
        self._check_finite(to_host(finite), start)
        return values

    def _of(self, frames: Array, device: Device) -> Array:
        """The function's (n, width) values of frames as they are stored."""
        xp = device.xp
        if frames.shape[3:] == (1,):
            frames = frames[..., 0]
        if frames.ndim == 4 and dtype_of(frames) != np.uint8:
            least, most = float(xp.min(frames)), float(xp.max(frames))
            # The slack allows for overshoot from resampling, and still catches 0 to 255.
            if max(most - 1, -least) > 0.5:
                raise InputError(
                    f"{self.name} has colours from {least:g} to {most:g}; "
                    "give sRGB as uint8, or as floats from 0 to 1"
                )
        with np.errstate(invalid="ignore"):
            found = self.function(resize(frames, self.size, device), device)
        return xp.reshape(found, (frames.shape[0], self.shape[1]))

    def _check_finite(self, finite: Any, start: int) -> None:
        if (at := first_true(~finite)) is not None:
            raise InputError(
                f"{self.name}: frame {start + at} has values that are not finite; "
                "replace them, with the background's luminance for instance"
            )
