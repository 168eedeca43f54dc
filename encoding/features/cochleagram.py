"""A sound as the cochlea passes it on: a bank of gammatone filters, and their summed envelope."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.checks import require_stream
from streams.channels import Columns
from streams.clock import Clock, exact_rate
from streams.compute.devices import Device
from streams.compute.threads import side_by_side
from streams.errors import InputError
from streams.sources import DerivedSource, gather
from streams.storage.records import storable
from streams.stream import Stream

_HIGHEST, _OF_RATE = 8000.0, 0.45
_MOST_CHANNELS = 24
_BLOCK_SAMPLES = 2**18
# The equivalent rectangular bandwidth at f Hz is 24.7 + f / 9.265 (Glasberg and Moore 1990).
_NARROWEST, _QUALITY = 24.7, 9.265
# A filter's response has died away after this many of its time constants.
_DECAY = 40
# Added to the sound, as digital silence would decay into subnormal numbers, which are slow.
_HUM = 1e-30


@storable("cochleagram")
@dataclass(frozen=True)
class Cochleagram(FeatureSpace):
    """The compressed envelopes of fourth-order gammatone filters, evenly spaced in ERB number.

    A value is a^`compression`, where a is the root mean square of a filter's envelope over the
    frame, in units of full scale. The filters are causal, so a frame holds no later sound. Channels
    are averaged first.

    Parameters
    ----------
    bands : int
    low, high : float
        The first and last centre, in Hz. `high` is by default 8,000, or 0.45 of the training
        sounds' rate if that is less.
    rate : float
        Frames a second.
    compression : float
        The exponent, up to 1. With 0, values are in dB, and silence gives `floor`.
    floor : float
        In dB of full scale.
    """

    bands: int = 32
    low: float = 50
    high: float | None = None
    rate: float = 100
    compression: float = 0.3
    floor: float = -100

    def __post_init__(self) -> None:
        who = type(self).__name__
        if not isinstance(self.bands, Integral) or not 2 <= self.bands <= 1024:
            raise InputError(f"{who}: bands must be from 2 to 1,024, not {self.bands!r}")
        limits = {"low": (10, 1e6), "high": (10, 1e6), "compression": (0, 1), "floor": (-300, 0)}
        for key, (least, most) in limits.items():
            value: Any = getattr(self, key)
            if isinstance(value, Real) and least <= float(value) <= most:
                continue
            if (key, value) != ("high", None):
                raise InputError(f"{who}: {key} must be from {least:g} to {most:g}, not {value!r}")
        exact_rate(self.rate)

    @property
    def costly(self) -> bool:
        return True

    @property
    def scale_floor(self) -> float:
        return 1.0  # a band that was nearly silent must not be magnified

    def learn(self, stimuli: Sequence[Stimulus]) -> Self:
        rates = (float(require_stream(stimulus, self).rate) for stimulus in stimuli)
        return self if self.high else replace(self, high=min(_HIGHEST, _OF_RATE * min(rates)))

    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        sound, who = require_stream(stimulus, self), type(self).__name__
        high, rate = float(self.learn([sound]).high or 0), exact_rate(self.rate)
        if sound.ndim > 2 or sound.width > _MOST_CHANNELS:
            raise InputError(
                f"{who} needs a sound from read_audio, but {sound.name} is {sound.shape}"
            )
        if not self.low < high <= sound.rate / 2 or rate > sound.rate:
            raise InputError(
                f"{who}: {sound.name} is sampled at {float(sound.rate):g} Hz, which is too slow "
                f"for bands from {self.low:g} to {high:g} Hz in {self.rate} frames a second"
            )
        corner = _NARROWEST * _QUALITY
        centres = np.geomspace(self.low + corner, high + corner, self.bands) - corner
        clock = Clock.covering(sound.start, sound.clock.stop, rate)
        columns = Columns.of(name=[f"{each:.5g} Hz" for each in centres], frequency=centres)
        return Stream(_Gammatones(self, sound, clock, centres), rate, clock.start, columns)


@storable("envelope")
@dataclass(frozen=True)
class Envelope(Cochleagram):
    """A sound's loudness in one column: the mean of a `Cochleagram`'s bands.

    The settings are the cochleagram's. The exponent 0.6 is that of loudness against pressure.
    """

    bands: int = 16
    compression: float = 0.6

    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        return (
            super()
            .__call__(stimulus)
            .map_blocks(
                _mean_band,
                sample_shape=(1,),
                channels=Columns.of(name=["envelope"]),
                recipe="mean",
            )
        )


def _mean_band(block: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(block.mean(axis=1, keepdims=True))


class _Gammatones(DerivedSource):
    def __init__(
        self, space: Cochleagram, sound: Stream, clock: Clock, centres: NDArray[np.float64]
    ) -> None:
        recipe = (space, sound.rate, centres)
        super().__init__(sound.source, (clock.length, len(centres)), np.float32, recipe)
        self.space, self.step = space, sound.rate / clock.rate
        # This factor gives a fourth-order filter the equivalent rectangular bandwidth.
        decays = 2 * np.pi * 1.019 * (_NARROWEST + centres / _QUALITY) / float(sound.rate)
        self.poles = np.exp(2j * np.pi * centres / float(sound.rate) - decays)
        self.margins = np.ceil(_DECAY / decays).astype(int)

    @property
    def block(self) -> int:
        return max(1, int(max(_BLOCK_SAMPLES, 4 * self.margins[0]) / self.step))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return gather(self._compute, start, stop, self.block)

    def _compute(self, start: int, stop: int) -> NDArray[Any]:
        from scipy.signal import sosfilt

        edges = [min(math.floor(k * self.step), self.parent.shape[0]) for k in (start, stop)]
        frames = np.arange(start, stop, dtype=object) * self.step.numerator // self.step.denominator
        begins = frames.astype(np.int64) - edges[0]
        lengths, first = np.diff(begins, append=edges[1] - edges[0]), edges[0] - self.margins[0]
        sound = np.pad(self._mono(max(0, first), edges[1]), (max(0, -first), 0)) + _HUM

        def power(pole: complex, margin: int) -> Any:
            # Four equal complex poles give the analytic signal, whose size is the envelope.
            section = [math.sqrt(2) * (1 - abs(pole)) ** 2, 0, 0, 1, -2 * pole, pole**2]
            band = sosfilt([section, section], sound[self.margins[0] - margin :])[margin:]
            return np.add.reduceat(band.real**2 + band.imag**2, begins) / lengths

        bands = zip(self.poles, self.margins, strict=True)
        powers = np.column_stack(list(side_by_side([partial(power, *each) for each in bands])))
        if self.space.compression:
            return np.asarray(powers ** (self.space.compression / 2), self.dtype)
        return np.asarray(10 * np.log10(powers + 10 ** (self.space.floor / 10)), self.dtype)

    def _mono(self, first: int, last: int) -> NDArray[np.float64]:
        """From -1 to 1. Integers are as WAV readers give them."""
        dtype, stored = self.parent.dtype, self.parent.read(first, last)
        sound = stored.reshape(last - first, -1).mean(axis=1, dtype=np.float64)
        if dtype.kind in "iu":
            sound = sound / 2.0 ** (8 * dtype.itemsize - 1) - (dtype.kind == "u")
        return np.asarray(sound)
