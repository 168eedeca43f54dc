"""What a video file holds, and when each frame is shown, found without decoding it all."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.clock import Clock
from streams.errors import InputError
from streams.io.ffmpeg import open_media

# Elsewhere, as in MPEG program streams, FFmpeg guesses some stamps, and differently after a seek.
_STAMPS_SURVIVE_SEEKING = ("mov", "matroska", "avi", "mpegts", "flv")


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """The stored frames of a file, numbered in the order in which they are shown."""

    path: Path
    version: tuple[int, int]
    """The file's size and time of change."""
    stamps: NDArray[np.int64]
    """When each frame is shown, in ticks."""
    tick: Fraction
    last_duration: int
    keys: NDArray[np.int64] | None
    """Frames at which decoding can begin. None if frames can only be told apart by counting."""
    stated_rates: tuple[Fraction, ...]
    shape: tuple[int, int]
    """Rows and columns, as shown."""
    turn: tuple[bool, int, int]
    """From stored to shown: whether to transpose, then the step through rows and columns."""

    def check_unchanged(self) -> None:
        if _version(self.path) != self.version:
            raise InputError(f"{self.path} has changed since it was opened; call read_video again")

    def schedule(self) -> tuple[Fraction, NDArray[np.int64]]:
        """A constant rate, and the frame on screen in the middle of each sample at that rate."""
        ticks = self.stamps - self.stamps[0]
        frames, steps = np.arange(len(ticks)), np.diff(ticks)
        for rate in self.stated_rates:
            if (steps == steps[:1]).all() and all(steps[:1] * self.tick * rate == 1):
                return rate, frames
        if not steps.any():
            raise InputError(f"{self.path} does not say its frame rate; pass rate=...")
        times = ticks * float(self.tick)
        overall = int(frames[-1]) / (int(ticks[-1]) * self.tick)
        usual = [_usual_rate(rate, 1e-4) for rate in self.stated_rates]
        for rate in (*usual, _usual_rate(overall, 0.02), *self.stated_rates, overall):
            # Stamps are rounded to ticks, and to milliseconds if they were ever in Matroska.
            rounding = min(1.01 * max(float(self.tick), 1e-3), 0.5 / float(rate))
            if np.ptp(times - frames / float(rate)) <= rounding:
                return rate, frames
        median = np.sort(steps[steps > 0])[(np.count_nonzero(steps) - 1) // 2]
        common = steps[np.abs(steps - median) <= median / 4]
        rate = _usual_rate(len(common) / (int(common.sum()) * self.tick), 0.02)
        stop = int(ticks[-1] + (self.last_duration or median)) * self.tick
        middles = Clock.covering(Fraction(0), stop, rate).times + 0.5 / float(rate)
        return rate, np.searchsorted(times, middles - 1e-9) - 1


def _usual_rate(rate: Fraction, tolerance: float) -> Fraction:
    """The whole or NTSC rate nearest to `rate`, if one is within a relative `tolerance`."""
    whole = max(1, round(rate))
    ntsc = [Fraction(whole * 1000, 1001)] if whole % 24 == 0 or whole % 15 == 0 else []
    nearest = min([Fraction(whole), *ntsc], key=lambda usual: abs(usual - rate))
    return nearest if abs(nearest - rate) <= tolerance * rate else rate


def damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is truncated, damaged or not a video: {cause}. Copy or export the movie again"
    )


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """A file's container and its video track."""
    import av

    with open_media(path, damaged) as container:
        cover = av.stream.Disposition.attached_pic
        tracks = [track for track in container.streams.video if not track.disposition & cover]
        if not tracks:
            raise InputError(f"{path} has no video track")
        yield container, tracks[0]


def index_video(path: Path) -> VideoIndex:
    """Read the time stamp of every packet, and decode only the first frame and one key frame."""
    version = _version(path)
    with opened(path) as (container, track):
        first, last_key, count = None, None, 0
        spans: dict[int, tuple[int, int]] = {}
        packets: list[tuple[int | None, int | None, int, bool]] = []
        for packet in container.demux():
            owner = packet.stream.index
            if packet.pts is not None:
                begin, end = spans.get(owner, (0, 0))
                stop = packet.pts + (packet.duration or 0)
                spans[owner] = (min(begin, packet.pts), max(end, stop))
            if owner != track.index:
                continue
            if packet.is_corrupt:
                raise damaged(path, f"frame {count} is incomplete")
            if first is None:
                first = next(iter(packet.decode()), None)
            count += packet.size > 0
            if packet.size and not packet.is_discard:
                packets.append((packet.pts, packet.dts, packet.duration or 0, packet.is_keyframe))
                last_key = packet if packet.is_keyframe else last_key
        if first is None:
            raise damaged(path, "no frame can be decoded")
        if not 0 < track.frames <= count:
            _check_duration(path, container, spans)
        pts, dts, durations, is_key = zip(*packets, strict=True)
        rates = tuple(Fraction(rate) for rate in (track.guessed_rate, track.average_rate) if rate)
        tick = Fraction(track.time_base)
        # AVI stamps frames in the order of decoding, and bare streams do not stamp them at all.
        reordered = container.format.name == "avi" and track.codec_context.has_b_frames
        if None in pts or first.pts is None or len(set(pts)) < len(pts) or reordered:
            keys, last_duration = None, 0
            if None in dts or len(set(dts)) < len(dts):
                dts, tick = tuple(range(len(dts))), 1 / rates[0] if rates else Fraction(0)
            stamps = np.sort(dts)
        else:
            # A file that was cut between key frames begins with some that cannot be decoded.
            stamps = np.sort([stamp for stamp in pts if stamp >= first.pts])
            keys = np.flatnonzero(np.isin(stamps, np.compress(is_key, pts)))
            seeks = container.format.name.split(",")[0] in _STAMPS_SURVIVE_SEEKING
            if not seeks or (len(keys) > 1 and _refreshes_gradually(track, last_key)):
                keys = keys[:0]
            last_duration = durations[int(np.argmax(pts))]
        turn = _turn(first)
        shape = (first.width, first.height) if turn[0] else (first.height, first.width)
    return VideoIndex(path, version, stamps, tick, last_duration, keys, rates, shape, turn)


def is_predicted(frame: Any) -> bool:
    from av.video.frame import PictureType

    return frame.pict_type in (PictureType.P, PictureType.B)


def _refreshes_gradually(track: Any, key: Any) -> bool:
    """Whether "key" frames only begin a sweep over the picture, as low-latency encoders' do."""
    import av

    if track.codec_context.name not in ("h264", "hevc"):
        return False
    track.codec_context.flush_buffers()
    try:
        return all(map(is_predicted, track.decode(key) + track.decode(None)))
    except av.FFmpegError:
        return False  # damage is reported if that frame is read


def _check_duration(path: Path, container: Any, spans: dict[int, tuple[int, int]]) -> None:
    """Refuse a file whose tracks, with `spans` in their ticks, are all shorter than it states.

    A sound codec's lead-in lies before zero, and Matroska counts it.
    """
    seconds = ((b - a) * (container.streams[at].time_base or 0) for at, (a, b) in spans.items())
    end = float(max(seconds, default=0))
    stated = (container.duration or 0) / 1e6
    if end and end < stated - 0.1:
        raise damaged(path, f"it should last {stated:.2f} s, but ends after {end:.2f} s")


def _turn(frame: Any) -> tuple[bool, int, int]:
    """The quarter turn or mirroring that a frame's display matrix asks for."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    # The stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    down, across = (b, c) if transposed else (d, a)
    return transposed, -1 if down < 0 else 1, -1 if across < 0 else 1


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
