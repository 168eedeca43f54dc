"""What the feature spaces of movies and images share: checking, scaling and mapping frames."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.checks import require_stream
from streams.compute.devices import Device
from streams.compute.threads import Job, run_jobs
from streams.errors import InputError
from streams.frames import Size, resize, scaled_at_source, shape_at
from streams.sources import DerivedSource, spans
from streams.stream import Stream

# A job's frames should stay in the processor's cache, whereas a GPU wants much work at once.
_HOST_JOB_VALUES = 2**20
_DEVICE_JOB_VALUES = 2**24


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


def job_length(values_a_sample: int, device: Device) -> int:
    """How many samples to work on at once."""
    return max(1, (_HOST_JOB_VALUES if device.is_host else _DEVICE_JOB_VALUES) // values_a_sample)


class FramewiseSource(DerivedSource):
    """A function of each frame at a given size: (n, rows, columns[, 3]) -> (n, width)."""

    def __init__(
        self,
        stream: Stream,
        size: tuple[int, int],
        function: Callable[[NDArray[Any]], NDArray[Any]],
        width: int,
        recipe: Any,
        device: Device,
    ) -> None:
        parent = scaled_at_source(stream.source, size)
        super().__init__(parent, (len(stream), width), np.float32, recipe)
        self.size, self.function, self.device = size, function, device

    @property
    def block(self) -> int:
        return min(super().block, 8 * self.parent.block)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        values = np.empty((stop - start, self.shape[1]), self.dtype)
        length = job_length(math.prod(self.parent.shape[1:3]), self.device)

        def batches() -> Iterator[list[Job]]:
            for first, last in spans(start, stop, self.parent.block):
                frames, out = self.parent.read(first, last), values[first - start : last - start]
                yield [
                    partial(self._compute, frames[a:b], out[a:b], first + a)
                    for a, b in spans(0, last - first, length)
                ]

        run_jobs(batches(), self.device)
        return values

    def _compute(self, frames: NDArray[Any], out: NDArray[Any], first: int) -> None:
        if frames.shape[3:] == (1,):
            frames = frames[..., 0]
        # The slack allows for overshoot from resampling, and still catches 0 to 255.
        if (
            frames.ndim == 4
            and frames.dtype != np.uint8
            and max(frames.max() - 1, -frames.min()) > 0.5
        ):
            raise InputError(
                f"{self.name} has colours from {frames.min():g} to {frames.max():g}; "
                "give sRGB as uint8, or as floats from 0 to 1"
            )
        with np.errstate(invalid="ignore"):
            out[:] = self.function(resize(frames, self.size)).reshape(out.shape)
        if not np.isfinite(out).all():
            at = first + np.flatnonzero(~np.isfinite(out).all(axis=1))[0]
            raise InputError(
                f"{self.name}: frame {at} has values that are not finite; "
                "replace them, with the background's luminance for instance"
            )
