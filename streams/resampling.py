"""Bringing a stream onto another clock."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.clock import Clock, Number, exact_rate
from streams.lanczos import LOBES, lanczos
from streams.sources import DerivedSource, SlicedSource, gather, spans
from streams.stream import Stream, streams_of

_OUTPUTS_A_PRODUCT = 16


def resample(stream: Stream, to: Clock | Stream | Number | str) -> Stream:
    """`stream` at another rate, or on the clock of another stream.

    A slower clock gets a Lanczos low-pass filter that cuts off at its Nyquist frequency, so fast
    changes do not alias. A clock that is no slower gets the mean over each of its samples: a frame
    is held while it is shown. Weights sum to one, and the first and last values hold beyond the
    ends.
    """
    stream, to = streams_of(stream), streams_of(to)
    if isinstance(to, Stream):
        to = to.clock
    elif not isinstance(to, Clock):
        to = Clock.covering(stream.start, stream.clock.stop, exact_rate(to))
    if to == stream.clock:
        return stream
    offset = (to.start - stream.start) * stream.rate
    if to.rate == stream.rate and offset % 1 == 0 and 0 <= offset <= len(stream) - to.length:
        source = SlicedSource(stream.source, int(offset), to.length)
        return replace(stream, source=source, start=to.start)
    kind = "signal" if stream.kind == "counts" else stream.kind
    return Stream(Resampled(stream, to), to.rate, to.start, stream.channels, kind, stream.chunk)


class Resampled(DerivedSource):
    """A stream's samples on another clock. Each is made of those within `reach` of its middle."""

    def __init__(self, stream: Stream, clock: Clock) -> None:
        # Positions are counted in input samples.
        self.step = stream.rate / clock.rate
        self.offset = (clock.start - stream.start) * stream.rate
        self.reach = float(LOBES * self.step if self.step > 1 else (self.step + 1) / 2)
        shape = (clock.length, *stream.shape[1:])
        dtype = np.result_type(stream.dtype, np.float32)
        super().__init__(stream.source, shape, dtype, ("resample", self.step, self.offset))

    @property
    def block(self) -> int:
        return min(super().block, 2**16)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return gather(self._compute, start, stop, self.block)

    def _compute(self, start: int, stop: int) -> NDArray[Any]:
        """Read each input sample once, in order, and add it to the outputs that it reaches."""
        step, length = float(self.step), self.parent.shape[0]
        centres = float(self.offset + start * self.step) + (np.arange(stop - start) + 0.5) * step
        centres = np.clip(centres, min(step, 1) / 2, length - min(step, 1) / 2)
        first = max(0, math.floor(centres[0] - self.reach))
        last = min(length, math.ceil(centres[-1] + self.reach))
        total = np.zeros((stop - start, math.prod(self.shape[1:])), self.dtype)
        mass = np.zeros(stop - start)
        origin = None
        for begin, end in spans(first, last, self.parent.block):
            values = self.parent.read(begin, end).reshape(end - begin, -1)
            if origin is None:
                # Filtering differences keeps constants exact, and offsets out of the rounding.
                origin = np.nan_to_num(values[0].astype(self.dtype), posinf=0, neginf=0)
            values = values - origin
            lowest, highest = np.searchsorted(centres, [begin - self.reach, end + self.reach])
            for low, high in spans(lowest, highest, _OUTPUTS_A_PRODUCT * math.ceil(1 / step)):
                left = max(begin, math.floor(centres[low] - self.reach))
                right = min(end, math.ceil(centres[high - 1] + self.reach))
                weights = self._weights(np.arange(left, right) + 0.5 - centres[low:high, None])
                mass[low:high] += weights.sum(axis=1)
                total[low:high] += _weigh(weights, values[left - begin : right - begin])
        total /= mass[:, None]
        total += origin
        return total.reshape(stop - start, *self.shape[1:])

    def _weights(self, distance: NDArray[np.float64]) -> NDArray[np.float64]:
        step = float(self.step)
        if step > 1:
            return lanczos(distance / step)
        overlap = np.minimum(distance + 0.5, step / 2) - np.maximum(distance - 0.5, -step / 2)
        return np.where(overlap > 1e-9 * step, overlap, 0.0)


def _weigh(weights: NDArray[np.float64], values: NDArray[Any]) -> NDArray[Any]:
    """`weights @ values`, in which a missing value spoils only the outputs that it reaches."""
    with np.errstate(invalid="ignore"):
        product: NDArray[Any] = weights.astype(values.dtype) @ values
    if not np.isfinite(product).all():
        missing = ~np.isfinite(values)
        product = weights.astype(values.dtype) @ np.where(missing, 0, values)
        product[(weights != 0) @ missing] = np.nan
    return product
