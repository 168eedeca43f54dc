"""Decoding chosen frames of a video, going on from the last read where that is possible."""

import atexit
import itertools
import os
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.io.video.index import VideoIndex, damaged, is_predicted, opened

_IDLE_DECODERS = 4
# Filters read overlapping ranges, so a decoder remembers its latest frames.
_RECENT_FRAMES = 128
_RECENT_BYTES = 64 * 2**20


class VideoCursor:
    """A position in a video, for one thread at a time."""

    def __init__(self, index: VideoIndex, shape: tuple[int, int], threads: int) -> None:
        from av.video.reformatter import Interpolation, VideoReformatter

        self.index, self.shape, self.threads = index, shape, threads
        self.key = (index.path, index.version, shape)
        self.position = 0
        """The number of the next frame."""
        self._frames: Generator[tuple[int, Any]] | None = None
        self._scaler, self._converter = VideoReformatter(), VideoReformatter()
        self._lanczos, self._full_colour = Interpolation.LANCZOS, Interpolation.FULL_CHR_H_INT
        room = min(_RECENT_FRAMES, _RECENT_BYTES // (3 * shape[0] * shape[1]))
        self._recent: deque[tuple[int, Any]] = deque(maxlen=max(1, room))

    def copy_frame(self, number: int, out: NDArray[Any]) -> None:
        """Write a stored frame, turned as it is shown, to (rows, columns, 3) RGB."""
        frame, (transposed, down, across) = self._frame(number), self.index.turn
        out = out[::down, ::across].swapaxes(0, 1) if transposed else out[::down, ::across]
        if len(planes := frame.planes) == 1:
            out[...] = frame.to_ndarray()
            return
        for colour, plane in zip((1, 2, 0), planes, strict=True):
            out[..., colour] = np.ndarray(out.shape[:2], np.uint8, plane, 0, (plane.line_size, 1))

    def _frame(self, number: int) -> Any:
        if self._recent and number <= self._recent[-1][0]:
            for remembered, frame in self._recent:
                if remembered == number:
                    return frame
        if not self._is_on_the_way_to(number):
            self.close()
            self._recent.clear()
            self._frames = self._decode_from(number)
        assert self._frames is not None
        found, frame = next((item for item in self._frames if item[0] >= number), (None, None))
        if found != number or frame is None or frame.is_corrupt:
            raise damaged(self.index.path, f"frame {number} cannot be decoded")
        self.position = number + 1
        self._recent.append((number, self._to_rgb(frame)))
        if self.position == len(self.index.stamps):
            self.close()
        return self._recent[-1][1]

    def is_near(self, number: int) -> bool:
        """Whether it has that frame sooner than a new decoder would."""
        remembers = bool(self._recent) and self._recent[0][0] <= number <= self._recent[-1][0]
        return remembers or self._is_on_the_way_to(number)

    def _is_on_the_way_to(self, number: int) -> bool:
        return self._frames is not None and self._key_before(number) <= self.position <= number

    def close(self) -> None:
        """Let go of the file."""
        if self._frames is not None:
            self._frames.close()
            self._frames = None

    def _key_before(self, number: int) -> int:
        keys = self.index.keys
        if keys is None or not len(keys) or number < keys[0]:
            return 0
        return int(keys[keys.searchsorted(number, "right") - 1])

    def _decode_from(self, number: int) -> Generator[tuple[int, Any]]:
        """Numbered frames, from `number` or earlier."""
        self.index.check_unchanged()
        key = self._key_before(number)
        while True:
            with opened(self.index.path) as (container, track):
                codec = track.codec_context
                codec.thread_type, codec.thread_count = "AUTO", self.threads
                frames = self._numbered(container, track, key)
                first = list(itertools.islice(frames, 1))
                if key == 0 or any(at <= number and not is_predicted(f) for at, f in first):
                    yield from itertools.chain(first, frames)
                    return
            # Some containers seek only roughly and have overshot, or the picture is incomplete.
            key = self._key_before(key - 1 - (number - key))

    def _numbered(self, container: Any, track: Any, key: int) -> Iterator[tuple[int, Any]]:
        stamps = self.index.stamps
        if self.index.keys is None:
            yield from enumerate(container.decode(track))
            return
        earliest = stamps[0]
        if key:
            container.seek(int(stamps[key]), stream=track)
        packets = container.demux(track)
        if key:
            packets = itertools.dropwhile(lambda p: not p.is_keyframe or p.pts is None, packets)
            head = list(itertools.islice(packets, 1))
            # Frames shown before a key frame may lean on others that were skipped.
            earliest = max([earliest, *(packet.pts for packet in head)])
            packets = itertools.chain(head, packets)
        for packet in packets:
            for frame in packet.decode():
                if frame.pts is not None and frame.pts >= earliest:
                    yield int(stamps.searchsorted(frame.pts)), frame

    def _to_rgb(self, frame: Any) -> Any:
        rows, columns = self.shape[::-1] if self.index.turn[0] else self.shape
        if (rows, columns) == (frame.height, frame.width):
            # FFmpeg's default gives the very pixels that other programs show.
            return self._converter.reformat(frame, format="rgb24", threads=1)
        if frame.format.name == "yuv420p":
            # One step is no quicker, and would round otherwise than saved models have seen.
            frame = self._scaler.reformat(
                frame,
                columns,
                rows,
                "yuv444p",
                interpolation=self._lanczos,
                src_color_range=frame.color_range,
                dst_color_range=frame.color_range,
                threads=1,
            )
        # FFmpeg vectorises scaling to separate planes, but not to interleaved colours.
        method = self._lanczos | self._full_colour
        return self._converter.reformat(
            frame, columns, rows, "gbrp", interpolation=method, threads=1
        )


class _Shelf:
    """The few decoders last used in this process.

    They are kept here rather than by their streams, so that a thousand runs hold no more files open
    than one does, and so that each copy of a stream on a worker goes on where the last one stopped.
    """

    def __init__(self) -> None:
        # A forked child must neither use nor close its parent's decoders, whose threads it lacks.
        self._by_process: dict[int, tuple[threading.Lock, list[VideoCursor]]] = {}

    def _mine(self) -> tuple[threading.Lock, list[VideoCursor]]:
        return self._by_process.setdefault(os.getpid(), (threading.Lock(), []))

    @contextmanager
    def borrow(
        self, index: VideoIndex, shape: tuple[int, int], near: int, threads: int, keep: bool
    ) -> Iterator[VideoCursor]:
        """A decoder that no other thread is using, as close to frame `near` as can be had.

        A new one gets `threads` of its own, where 0 leaves their number to FFmpeg.
        """
        lock, idle = self._mine()
        with lock:
            key = (index.path, index.version, shape)
            fitting = [one for one in idle if one.key == key and one.is_near(near)]
            decoder = min(fitting, key=lambda one: abs(one.position - near), default=None)
            if decoder is not None:
                idle.remove(decoder)
        decoder = decoder or VideoCursor(index, shape, threads)
        try:
            yield decoder
        except BaseException:
            decoder.close()
            raise
        if not keep:
            return decoder.close()
        with lock:
            idle.append(decoder)
        self.trim(_IDLE_DECODERS)

    def trim(self, keep: int = 0) -> None:
        lock, idle = self._mine()
        with lock:
            while len(idle) > keep:
                idle.pop(0).close()


SHELF = _Shelf()
atexit.register(SHELF.trim)
