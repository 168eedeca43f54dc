"""Sound files, and the sound of videos, as streams."""

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.clock import Number, exact
from streams.errors import InputError
from streams.io.binary import damaged
from streams.io.ffmpeg import open_media
from streams.sources import Source
from streams.storage.files import PathLike, existing
from streams.storage.fingerprints import fingerprint, fingerprint_file
from streams.stream import Stream

# In seconds. A longer jump in the time stamps is a gap, and not their rounding.
_GAP = 0.05
# Filters read overlapping ranges, so the latest samples are remembered.
_RECENT_SAMPLES = 2**18
# With FFmpeg's packets of a few kB, most of the time goes to Python, and to probing dozens of them.
_WAV_OPTIONS = {"max_size": str(2**17), "max_probe_packets": "1"}


def read_audio(path: PathLike, *, mono: bool = True, track: int = 0, start: Number = 0) -> Stream:
    """Sound as a lazy Stream of float32 from −1 to 1, at the file's own rate.

    The file is decoded once to count its samples, and none are kept. Reading is quickest in order.

    Parameters
    ----------
    path
        Any sound or video file that FFmpeg reads. A video's sound keeps its time from the first
        frame, and gaps in it are silence.
    mono
        Give the mean of the channels, (samples,), rather than (samples, channels).
    track
        Which of several sound tracks, from 0.
    start
        When the file began to play, in seconds on the response's clock.
    """
    file = existing(path, "sound file")
    if file.is_dir():
        raise InputError(f"{path} is a folder; give a sound file in it")
    source = _Sound(file, track, mono)
    return Stream(source, Fraction(source.rate), exact(start, "start") + source.delay)


@contextmanager
def _opened(path: Path, track: int) -> Iterator[tuple[Any, Any]]:

    options = _WAV_OPTIONS if path.suffix.lower() == ".wav" else {}
    with open_media(path, damaged, options) as container:
        count = len(container.streams.audio)
        if track not in range(count):
            some = f"sound tracks 0 to {count - 1}, not {track!r}"
            raise InputError(f"{path} has {some if count else 'no sound track'}")
        yield container, container.streams.audio[track]


def _samples(frame: Any) -> NDArray[np.float32]:
    """(samples, channels)."""
    stored = frame.to_ndarray()
    stored = stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)
    values = stored.astype(np.float32)
    if stored.dtype.kind != "f":
        values = values / 2 ** (8 * stored.itemsize - 1) - (stored.dtype.kind == "u")
    return np.asarray(values, np.float32)


class _Sound(Source):
    def __init__(self, path: Path, track: int, mono: bool) -> None:
        self.path, self.track, self.mono = path, track, mono
        self.name, self.dtype, self.version = str(path), np.dtype(np.float32), self._version()
        with _opened(path, track) as (container, sound):
            first = next(container.decode(sound), None)
            if first is None:
                raise InputError(f"{path} holds no sound")
            self.rate, self.width = int(first.sample_rate), len(first.layout.channels)
            self.delay = Fraction(round(_delay(container, first) * self.rate), self.rate)
            # Some formats only guess their length, from the size of the file.
            counted = sound.frames or container.format.name == "flac"
            stated = float((sound.duration or 0) * sound.time_base) if counted else 0
        _check_wav_size(path)
        length = max(position + frame.samples for position, frame in self._frames())
        if length / self.rate < stated - 1:
            raise damaged(path, f"it should last {stated:g} s, but has {length / self.rate:g} s")
        self.shape = (length,) if mono else (length, self.width)
        self._rewind()
        self._lock = threading.Lock()

    def _version(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _rewind(self) -> None:
        self._ahead: Generator[tuple[int, Any]] | None = None
        self._recent, self._position = np.empty((0, *self.shape[1:]), self.dtype), 0

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())
        self._rewind()

    def _frames(self) -> Generator[tuple[int, Any]]:
        """Each frame, after the number of its first sample.

        Always from the start: after a seek, lossy codecs do not give quite the same values.
        """
        with _opened(self.path, self.track) as (container, sound):
            position, origin = 0, None
            for frame in container.decode(sound):
                if (frame.sample_rate, len(frame.layout.channels)) != (self.rate, self.width):
                    raise InputError(
                        f"{self.path} changes its rate or its channels after "
                        f"{position / self.rate:g} s; export it again as one WAV or FLAC file"
                    )
                if frame.time is not None:
                    origin = frame.time if origin is None else origin
                    if frame.time - origin > position / self.rate + _GAP:
                        position = round((frame.time - origin) * self.rate)
                yield position, frame
                position += frame.samples

    @property
    def block(self) -> int:
        return min(super().block, 2**21)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        if self._version() != self.version:
            raise InputError(f"{self.path} has changed since it was opened; call read_audio again")
        values = np.zeros((stop - start, *self.shape[1:]), self.dtype)

        def place(position: int, part: NDArray[Any]) -> None:
            first, last = max(start, position), min(stop, position + len(part))
            if first < last:
                values[first - start : last - start] = part[first - position : last - position]

        with self._lock:
            if start < self._position - len(self._recent):
                self._rewind()
            # Taken, so that a read which fails leaves nothing half done.
            frames, reached, recent = self._ahead or self._frames(), self._position, self._recent
            self._rewind()
            place(reached - len(recent), recent)
            parts = [recent]
            while reached < stop:
                position, frame = next(frames)
                if position + frame.samples <= start:
                    parts, reached = [recent[:0]], position + frame.samples
                    continue
                part = _samples(frame)
                if self.mono:  # several times faster than `mean` along so short an axis
                    part = sum(part.T[1:], part[:, 0]) / np.float32(self.width)
                place(position, part)
                parts += [np.zeros((position - reached, *self.shape[1:]), self.dtype), part]
                reached = position + len(part)
            if reached < self.shape[0]:
                self._ahead = frames
            else:
                frames.close()
            keep = _RECENT_SAMPLES + max(0, reached - stop)
            self._recent, self._position = np.concatenate(parts)[-keep:].copy(), reached
        return values

    def fingerprint(self) -> str:
        return fingerprint("sound", fingerprint_file(self.path), self.track, self.mono)


def _check_wav_size(path: Path) -> None:
    """FFmpeg takes a WAV file that was cut short for a shorter sound."""
    with path.open("rb") as file:
        head, size = file.read(8), file.seek(0, 2)
    stated = int.from_bytes(head[4:], "little")
    # Programs that write to a pipe cannot know the size, and state the largest there is.
    if head[:4] == b"RIFF" and size < stated < 0x7FFF0000:
        raise damaged(path, f"it has {size:,} of its {stated + 8:,} bytes")


def _delay(container: Any, first: Any) -> float:
    """How long after a video's first frame its sound begins, in seconds."""
    import av

    for video in container.streams.video:
        cover = video.disposition & av.stream.Disposition.attached_pic
        if not cover and video.start_time is not None and first.time is not None:
            return float(first.time - video.start_time * video.time_base)
    return 0.0
