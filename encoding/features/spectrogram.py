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
from streams.compute.devices import Device, resolve_device, to_host
from streams.compute.threads import Job, run_jobs
from streams.errors import InputError
from streams.sources import DerivedSource, spans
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
        source = _Spectra(space, sound, clock, edges, resolve_device(device))
        return Stream(
            source, clock.rate, clock.start, Columns.of(name=names, frequency=edges[1:-1])
        )


class _Spectra(DerivedSource):
    def __init__(
        self, space: Spectrogram, sound: Stream, clock: Clock, edges: NDArray[Any], device: Device
    ) -> None:
        from scipy.fft import next_fast_len

        super().__init__(sound.source, (clock.length, space.bands), np.float32, (space, sound.rate))
        self.step, self.device, rate = sound.rate / clock.rate, device, float(sound.rate)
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

    def read(self, start: int, stop: int) -> NDArray[Any]:
        values = np.empty((stop - start, self.shape[1]), self.dtype)
        length = max(1, _JOB_VALUES // self.padded) if self.device.is_host else self.block

        def batches() -> Iterator[list[Job]]:
            for first, last in spans(start, stop, self.block):
                (windows, begins), out = self._windows(first, last), values[first - start :]
                yield [
                    partial(self._compute, windows, begins[a:b], out[a:b])
                    for a, b in spans(0, last - first, length)
                ]

        run_jobs(batches(), self.device)
        return values

    def _windows(self, start: int, stop: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """A view of every window of a stretch of the sound, and which of them are the frames'."""
        size, step = len(self.taper), self.step
        # In whole numbers, so that a frame begins at the same sample in any chunk.
        twice = (2 * np.arange(start, stop, dtype=object) + 1) * step.numerator // step.denominator
        begins = (twice.astype(np.int64) - size + 1) // 2
        wanted = int(begins[0]), int(begins[-1]) + size
        first, last = max(0, wanted[0]), min(self.parent.shape[0], wanted[1])
        stored = self.parent.read(first, last).reshape(last - first, -1)
        padded = np.zeros(wanted[1] - wanted[0], np.float32)
        sound, full_scale = padded[first - wanted[0] : last - wanted[0]], 1.0
        for channel in stored.T:
            sound += channel
        if stored.dtype.kind in "iu":  # as WAV readers give them
            full_scale = 2.0 ** (8 * stored.itemsize - 1)
        sound *= 1 / (stored.shape[1] * full_scale)
        if stored.dtype.kind == "u":
            sound -= 1
        return np.lib.stride_tricks.sliding_window_view(padded, size), begins - begins[0]

    def _compute(self, windows: NDArray[Any], begins: NDArray[Any], out: NDArray[Any]) -> None:
        import scipy.fft

        device, xp = self.device, self.device.xp
        tapered = device.put(windows[begins]) * device.put(self.taper)
        # SciPy transforms several rows at once, which is three times as fast as NumPy.
        fft: Any = scipy.fft if device.is_host else xp.fft
        spectrum = fft.rfft(tapered, n=self.padded, axis=1)[:, : len(self.filters)]
        power = (xp.real(spectrum) ** 2 + xp.imag(spectrum) ** 2) @ device.put(self.filters)
        out[:] = to_host(10 * xp.log10(power + self.floor))
