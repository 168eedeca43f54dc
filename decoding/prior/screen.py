"""Showing any clip to a model as its training stimuli were shown."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.recipe import Layout
from encoding.features.base import FeatureSpace
from encoding.model import Model
from streams.clock import Clock
from streams.compute.devices import Device
from streams.errors import InputError
from streams.frames import ScalableSource, luminance, resize, scaled_at_source
from streams.io.images import Images
from streams.sources import Source, gather
from streams.stream import Stream

Watcher = Callable[[NDArray[np.intp], NDArray[Any]], None]
"""Called with frames and their numbers as they are read, so that none is decoded twice."""

# Motion filters reach a third of a second, and must not see black beyond a short clip's ends.
_HELD_SECONDS = 0.4
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True, eq=False)
class Screen:
    """The size, colour and rate of a model's stimulus, and the feature spaces that see it.

    A clip lasts one response sample, or one frame if that is longer.
    """

    layout: Layout
    spaces: dict[str, FeatureSpace]
    widths: dict[str, int]
    response_rate: Fraction

    @classmethod
    def of(cls, model: Model) -> "Screen":
        """For a model with several stimuli, the first that is pictures, or else the first."""
        design = model.design
        if not design.stimuli:
            raise InputError(
                "a prior holds clips or images, but this model was fitted on events alone; "
                "identify or classify its stimuli instead"
            )
        layout = min(design.stimuli.values(), key=lambda each: not _is_picture(each.shape))
        used = {n: design.spaces[n] for n, each in design.stimuli.items() if each == layout}
        spaces = {name: space.features for name, space in used.items()}
        return cls(layout, spaces, {n: s.band.width for n, s in used.items()}, design.rate)

    @property
    def pictures(self) -> bool:
        return _is_picture(self.layout.shape)

    @property
    def size(self) -> tuple[int, int]:
        return self.layout.shape[0], self.layout.shape[1]

    @property
    def width(self) -> int:
        return sum(self.widths.values())

    @property
    def clip_rate(self) -> Fraction:
        return min(self.response_rate, self.layout.rate)

    @property
    def frames_a_clip(self) -> Fraction:
        return self.layout.rate / self.clip_rate

    def at_rate(self, rate: Fraction) -> "Screen":
        return replace(self, layout=replace(self.layout, rate=rate))

    def paced(self, stimulus: Stream) -> Stream:
        """Image files at the rate of the training images, so that none is blended or repeated."""
        stills = isinstance(stimulus.source, Images) and self.frames_a_clip == 1
        return replace(stimulus, rate=self.layout.rate) if stills else stimulus

    def clips_in(self, movie: Stream) -> int:
        # Durations are rounded in files: 29.97 frames/s must not cost a one-second clip its place.
        return math.floor(movie.clock.duration * self.clip_rate + Fraction(1, 20))

    def show(self, movie: Stream, watcher: Watcher | None = None, held: int = 0) -> Stream:
        """`movie` at this size, colour and rate, with its ends held for `held` more frames."""
        if movie.shape[1:] != self.layout.shape and not (
            self.pictures and _is_picture(movie.shape[1:])
        ):
            raise InputError(
                f"{movie.name} has samples of shape {movie.shape[1:]}, but the model was fitted on "
                f"{self.layout.shape}; give it stimuli like those"
            )
        rate = self.layout.rate
        length = max(1, round(movie.clock.duration * rate))
        source = _Shown(movie.source, self.layout, movie.rate / rate, length, held, watcher)
        scaled = source.scaled(self.size) if self.pictures else source
        return Stream(scaled, rate, -held / rate, movie.channels if movie.ndim == 2 else None)

    def features(
        self, movie: Stream, clips: range, device: Device, watcher: Watcher | None = None
    ) -> NDArray[Any]:
        """(clips, features of every space)."""
        shown = self.show(movie, watcher, round(_HELD_SECONDS * self.layout.rate))
        clock = Clock(self.clip_rate, clips.start / self.clip_rate, len(clips))
        parts = [space.on_clock(shown, clock, device).read() for space in self.spaces.values()]
        values = parts[0] if len(parts) == 1 else np.hstack(parts)
        if values.shape[1] != self.width or not np.isfinite(values).all():
            raise InputError(f"{movie.name} does not give the model's {self.width} finite features")
        return values

    def test_card(self) -> Stream:
        """A fixed stimulus, whose features change if anything in how they are computed does."""
        frames = math.ceil(2 * self.frames_a_clip)
        shape = (24, 24, 3) if self.pictures else self.layout.shape
        noise = np.random.default_rng(0).integers(0, 256, (frames, *shape), np.uint8)
        return Stream.from_array(noise if self.pictures else noise / 255, self.layout.rate)

    def as_pixels(self, frames: NDArray[Any]) -> NDArray[np.uint8]:
        """Frames in the stimulus's own units, as grey levels or sRGB to look at."""
        frames = frames[..., 0] if frames.shape[3:] == (1,) else frames
        if self.layout.dtype != "uint8":
            low, high = (0, 1) if frames.ndim == 4 else _range(self.layout)
            frames = (frames - np.float32(low)) * np.float32(255 / (high - low))
        return frames if frames.dtype == np.uint8 else _bytes(frames)


def grey(frames: NDArray[Any]) -> NDArray[np.float32]:
    """(n, rows, columns) brightness, in the frames' own units."""
    if frames.shape[3:] == (3,):
        # NumPy's product along so short an axis is several times slower.
        return np.asarray(sum(frames[..., i] * share for i, share in enumerate(_LUMA)), np.float32)
    return np.asarray(frames.reshape(frames.shape[:3]), np.float32)


def _is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and shape[2:] in ((), (1,), (3,))


def _range(layout: Layout) -> tuple[float, float]:
    """Black and white, of grey frames that are not bytes: L* if they look like it."""
    if layout.low >= 0 and 50 < layout.high <= 100.5:
        return 0, 100
    return layout.low, max(layout.high, layout.low + 1e-6)


def _bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(np.clip(values + np.float32(0.5), 0, 255), np.uint8)


def _converted(frames: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """Pictures with the layout's planes and units."""
    colour, in_bytes = layout.shape[2:] == (3,), layout.dtype == "uint8"
    frames = frames[..., 0] if frames.shape[3:] == (1,) else frames
    if frames.dtype != np.uint8:
        if (frames.ndim == 4) == colour and not in_bytes:
            return frames
        if frames.ndim == 3:
            raise InputError(
                f"grey {frames.dtype} frames have no set white, and the model was fitted on "
                f"{layout.dtype} frames of shape {layout.shape}; convert them to uint8"
            )
        frames = _bytes(frames * 255)
    if colour:
        frames = frames if frames.ndim == 4 else np.repeat(frames[..., None], 3, axis=3)
        return frames if in_bytes else frames / np.float32(255)
    if in_bytes:
        return frames if frames.ndim == 3 else _bytes(grey(frames))
    low, high = _range(layout)
    share = luminance(frames) / 100 if (low, high) == (0, 100) else grey(frames) / 255
    return np.asarray(low + (high - low) * share, np.float32)


@dataclass(eq=False)
class _Shown(ScalableSource):
    """Each sample is the parent's frame that is on screen in the middle of it."""

    parent: Source
    layout: Layout
    step: Fraction
    length: int
    held: int
    watcher: Watcher | None
    size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        sample = self.layout.shape if self.size is None else (*self.size, *self.layout.shape[2:])
        self.shape, self.name = (self.length + 2 * self.held, *sample), self.parent.name
        in_bytes = self.layout.dtype == "uint8"
        self.dtype = np.dtype(np.uint8 if in_bytes else np.float32)
        if self.size is None:
            self.dtype = self.parent.dtype

    def scaled(self, shape: tuple[int, int]) -> "_Shown":
        return replace(self, parent=scaled_at_source(self.parent, shape), size=shape)

    @property
    def block(self) -> int:
        return max(1, min(super().block, int(self.parent.block / self.step)))

    def fingerprint(self) -> None:
        return None

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return gather(self._compute, start, stop, self.block)

    def _compute(self, start: int, stop: int) -> NDArray[Any]:
        numbers = np.arange(start, stop) - self.held
        wanted = np.floor((numbers + 0.5) * float(self.step) + 1e-9).astype(np.intp)
        wanted, repeats = np.unique(wanted.clip(0, self.parent.shape[0] - 1), return_inverse=True)
        frames = self.parent.read(wanted[0], wanted[-1] + 1)
        frames = frames if len(wanted) == len(frames) else frames[wanted - wanted[0]]
        if self.size is not None:
            frames = frames[..., 0] if frames.shape[3:] == (1,) else frames
            frames = _converted(resize(frames, self.size), self.layout)
            frames = np.asarray(frames, self.dtype).reshape(len(frames), *self.shape[1:])
        frames = frames if len(wanted) == len(numbers) else frames[repeats]
        if self.watcher is not None:
            self.watcher(numbers, frames)
        return frames
