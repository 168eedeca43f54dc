"""The log-mel spectrogram of a sound."""

import math
from collections.abc import Iterator, Sequence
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
from streams.compute.devices import Array, Device, resolve_device
from streams.compute.resident import fetch
from streams.compute.sources import DeviceSource, blocks_on, card_array
from streams.compute.threads import Job, run_jobs
from streams.errors import InputError
from streams.sources import spans
from streams.storage.records import storable
from streams.stream import Stream

_HIGHEST = 8000.0
_MOST_CHANNELS = 24
_BLOCK_VALUES = 2**20
_JOB_VALUES = 2**17  # few enough to stay in the processor's cache


@storable("spectrogram")
@dataclass(frozen=True)
class Spectrogram(FeatureSpace):
    """Power in triangular bands that are evenly spaced in mel, 2595·log10(1 + f / 700).

    Each value is 10·log10(power + 10^(floor / 10)), in dB of full scale squared, and so does not
    depend on the sound's sampling rate. Channels are averaged first.

    Parameters
    ----------
    bands : int
    low, high : float
        The outer edges, in Hz. `high` is by default 8,000, or half the training sounds' rate.
    window : float
        The length of the Hann window, in seconds.
    rate : float
        Frames a second. Each is centred on the middle of its sample.
    floor : float
        What silence gives, in dB.
    """

    bands: int = 40
    low: float = 50
    high: float | None = None
    window: float = 0.025
    rate: float = 100
    floor: float = -100

    def __post_init__(self) -> None:
        if not isinstance(self.bands, Integral) or not 1 <= self.bands <= 1024:
            raise InputError(f"Spectrogram: bands must be from 1 to 1,024, not {self.bands!r}")
        limits = {"low": (0, 1e6), "high": (1, 1e6), "window": (1e-4, 2), "floor": (-300, 300)}
        for key, (least, most) in limits.items():
            value: Any = getattr(self, key)
            if (key, value) != ("high", None) and not (
                isinstance(value, Real) and least <= float(value) <= most
            ):
                raise InputError(
                    f"Spectrogram: {key} must be from {least:g} to {most:g}, not {value!r}; times "
                    "are in seconds, and frequencies in Hz"
                )
        if exact_rate(self.rate) * self.window < 1 - 1e-9:
            raise InputError(
                f"Spectrogram: windows of {self.window:g} s at {self.rate} Hz would skip part of "
                "the sound; leave `rate` as it is, as an Encoder resamples the frames"
            )

    @property
    def costly(self) -> bool:
        return True

    @property
    def scale_floor(self) -> float:
        # In decibels: standardising must not magnify a band that was nearly silent.
        return 1.0

    def learn(self, stimuli: Sequence[Stimulus]) -> Self:
        if self.high is not None:
            return self
        slowest = min(float(require_stream(stimulus, self).rate) for stimulus in stimuli)
        return replace(self, high=min(_HIGHEST, slowest / 2))

    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        sound = require_stream(stimulus, self)
        space = self.learn([sound])
        high = float(space.high or 0)
        if sound.ndim > 2 or sound.width > _MOST_CHANNELS:
            raise InputError(
                f"Spectrogram needs a sound, (samples,) or (samples, channels), but {sound.name} "
                f"is {sound.shape}; open the sound of a video with read_audio"
            )
        if not self.low < high <= sound.rate / 2:
            raise InputError(
                f"Spectrogram: {self.low:g} to {high:g} Hz must be a range below half the rate of "
                f"{sound.name}, which is {float(sound.rate):g} Hz"
            )
        mels = np.linspace(math.log1p(self.low / 700), math.log1p(high / 700), self.bands + 2)
        edges = 700 * np.expm1(mels)
        names = [f"{frequency:.5g} Hz" for frequency in edges[1:-1]]
        clock = Clock.covering(sound.start, sound.clock.stop, exact_rate(self.rate))
        where = resolve_device(device, card_array(sound.source))
        source = _Spectra(space, sound, clock, edges, where)
        return Stream(
            source, clock.rate, clock.start, Columns.of(name=names, frequency=edges[1:-1])
        )


class _Spectra(DeviceSource):
    def __init__(
        self, space: Spectrogram, sound: Stream, clock: Clock, edges: NDArray[Any], device: Device
    ) -> None:
        from scipy.fft import next_fast_len

        super().__init__(sound.source, clock.length, space.bands, (space, sound.rate), device)
        self.step, rate = sound.rate / clock.rate, float(sound.rate)
        self.floor = 10 ** (space.floor / 10)
        size = max(2, round(space.window * rate))
        taper = np.sin(np.pi * (np.arange(size) + 0.5) / size) ** 2
        # Padded until the narrowest band spans two frequencies.
        self.padded = next_fast_len(max(size, math.ceil(rate / (edges[1] - edges[0]))), real=True)
        if self.padded > _BLOCK_VALUES:
            raise InputError("Spectrogram: the bands are too narrow; ask for fewer")
        frequencies = np.fft.rfftfreq(self.padded, 1 / rate)
        frequencies = frequencies[frequencies <= edges[-1]]
        triangles = [np.interp(frequencies, edges, peak) for peak in np.eye(len(edges))[1:-1]]
        filters = np.array(triangles).T * 2 / (self.padded * np.sum(taper**2))
        self.taper, self.filters = taper.astype(np.float32), filters.astype(np.float32)

    @property
    def block(self) -> int:
        return max(1, _BLOCK_VALUES // self.padded)

    def compute(self, start: int, stop: int, device: Device) -> Array:
        values = device.empty((stop - start, self.shape[1]), self.dtype)
        length = max(1, device.tile(_JOB_VALUES) // self.padded)
        # A card's block is one job, unless that would be too much of the sound to read at once.
        block = max(self.block, min(length, int(self.parent.block / self.step)))
        blocks = list(spans(start, stop, block))

        def fill(sound: Array, begins: NDArray[np.int64], first: int) -> None:
            values[first : first + len(begins), :] = self._levels(sound, begins, device)

        def batches() -> Iterator[list[Job]]:
            read = blocks_on(device, self.parent, map(self._stored, blocks), self.parent.dtype)
            for (first, last), stored in zip(blocks, read, strict=True):
                begins = self._begins(first, last)
                sound = self._mixed(stored, int(begins[0]), int(begins[-1]), device)
                yield [
                    partial(fill, sound, begins[a:b] - begins[0], first + a - start)
                    for a, b in spans(0, last - first, length)
                ]

        run_jobs(batches(), device)
        return values

    def _begins(self, start: int, stop: int) -> NDArray[np.int64]:
        """The sample of the sound at which each frame's window begins."""
        step = self.step
        # In whole numbers, so that a frame begins at the same sample in any chunk.
        whole = np.int64 if max(2 * stop * step.numerator, step.denominator) < 2**63 else object
        twice = (2 * np.arange(start, stop, dtype=whole) + 1) * step.numerator // step.denominator
        return (twice.astype(np.int64) - len(self.taper) + 1) // 2

    def _stored(self, frames: tuple[int, int]) -> tuple[int, int]:
        """The samples that some frames' windows cover, as far as the sound has them."""
        first, last = (int(self._begins(at, at + 1)[0]) for at in (frames[0], frames[1] - 1))
        return max(0, first), min(self.parent.shape[0], last + len(self.taper))

    def _mixed(self, stored: Array, first: int, last: int, device: Device) -> Array:
        """One channel from -1 to 1, for windows that begin from `first` to `last`."""
        xp, dtype, count = device.xp, self.parent.dtype, stored.shape[0]
        stored = xp.reshape(stored, (count, -1))
        padded = device.zeros((last - first + len(self.taper),), np.float32)
        sound = padded[max(0, -first) : max(0, -first) + count]
        for channel in range(stored.shape[1]):
            sound += xp.asarray(stored[:, channel], dtype=xp.float32)
        # Integers are as WAV readers give them.
        full_scale = 2.0 ** (8 * dtype.itemsize - 1) if dtype.kind in "iu" else 1.0
        sound *= 1 / (stored.shape[1] * full_scale)
        if dtype.kind == "u":
            sound -= 1
        return padded

    def _levels(self, sound: Array, begins: NDArray[np.int64], device: Device) -> Array:
        import scipy.fft

        xp, size = device.xp, len(self.taper)
        if device.is_host:
            windows = np.lib.stride_tricks.sliding_window_view(sound, size)[begins]
        else:
            places = device.put(begins)[:, None] + device.put(np.arange(size))
            windows = xp.reshape(xp.take(sound, xp.reshape(places, (-1,))), places.shape)
        # SciPy transforms several rows at once, which is three times as fast as NumPy.
        fft: Any = scipy.fft if device.is_host else xp.fft
        spectrum = fft.rfft(windows * device.put(self.taper), n=self.padded, axis=1)
        spectrum = spectrum[:, : len(self.filters)]
        power = (xp.real(spectrum) ** 2 + xp.imag(spectrum) ** 2) @ fetch(self.filters, device)
        return 10 * xp.log10(power + self.floor)
