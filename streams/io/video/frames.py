"""Video files as streams of RGB frames."""

import itertools
import math
from collections.abc import Iterable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.clock import Number, exact, exact_rate
from streams.compute.threads import core_count, side_by_side, stop_if_abandoned
from streams.errors import InputError
from streams.frames import Listeners, ScalableSource, Size, shape_at
from streams.io.video.decoder import SHELF
from streams.io.video.index import VideoIndex, index_video
from streams.storage.files import PathLike, atomic, existing
from streams.storage.fingerprints import fingerprint, fingerprint_file
from streams.stream import Stream

# Opening a file again costs as much as decoding some twenty small frames.
_SHORTEST_SHARE = 100


def read_video(
    path: PathLike, *, size: Size | None = None, rate: Number | str | None = None, start: Number = 0
) -> Stream:
    """A movie as a lazy Stream of uint8 RGB frames, (n, rows, columns, 3), at its exact rate.

    Frames are turned as the file asks. Variable-rate video is put on a constant clock at its most
    common rate, where each sample is the frame on screen in the middle of it.

    Parameters
    ----------
    size : int or (int, int), optional
        Rows, or (rows, columns), to scale to while decoding. Feature spaces do this unasked.
    rate : number or str, optional
        The frames a second at which the movie was shown, if not the file's. Time stamps are then
        ignored, and each stored frame is one sample.
    start : number
        When the first frame appeared, in seconds on the response's clock.
    """
    file = existing(path, "video")
    if file.is_dir():
        raise InputError(f"{path} is a folder, not a video; read_images reads folders of frames")
    index = index_video(file)
    if rate is None:
        rate, shown = index.schedule()
    else:
        shown = np.arange(len(index.stamps))
    source = _Video(index, shown, shape_at(size, index.shape))
    return Stream(source, exact_rate(rate), exact(start, "start"))


class _Video(ScalableSource):
    def __init__(
        self, index: VideoIndex, shown: NDArray[Any], size: tuple[int, int], planar: bool = False
    ) -> None:
        self.index, self.shown, self.size = index, shown, size
        self.planar = planar
        """Whether colours lie apart in memory, as the scaler makes and feature spaces use them."""
        self.shape, self.dtype = (len(shown), *size, 3), np.dtype(np.uint8)
        self.name, self.listeners = str(index.path), Listeners()

    def scaled(self, shape: tuple[int, int]) -> "_Video":
        # Detail that the user has scaled away must not come back.
        if shape[0] > self.size[0] or shape[1] > self.size[1]:
            return self
        smaller = _Video(self.index, self.shown, shape, planar=shape != self.index.shape)
        smaller.listeners = self.listeners
        return smaller

    def read(self, start: int, stop: int) -> NDArray[Any]:
        if self.planar:
            frames = np.moveaxis(np.empty((stop - start, 3, *self.size), self.dtype), 1, 3)
        else:
            frames = np.empty((stop - start, *self.size, 3), self.dtype)
        numbers, cores = self.shown[start:stop], core_count()
        parts = list(itertools.pairwise(self._cuts(numbers, cores)))
        threads = 0 if len(parts) == 1 else math.ceil(cores / len(parts))

        def decode(first: int, last: int) -> None:
            near, is_last = int(numbers[first]), last == len(numbers)
            with SHELF.borrow(self.index, self.size, near, threads, keep=is_last) as decoder:
                for at, number in enumerate(numbers[first:last].tolist(), first):
                    stop_if_abandoned()
                    decoder.copy_frame(number, frames[at])

        side_by_side([partial(decode, *part) for part in parts])
        self.listeners.tell(start, frames)
        return frames

    def _cuts(self, numbers: NDArray[Any], cores: int) -> list[int]:
        """Where to share `numbers` out between cores: at key frames, and about evenly.

        That keeps them busier than FFmpeg's threads do, and spreads the scaling too.
        """
        count, keys = len(numbers), self.index.keys
        shares = min(cores, count // _SHORTEST_SHARE)
        if shares < 2 or keys is None or not len(keys):
            return [0, count]
        possible = np.unique(numbers.searchsorted(keys))
        cuts = {0, count}
        for even in np.linspace(0, count, shares + 1)[1:-1]:
            nearest = int(possible[np.abs(possible - even).argmin()])
            if abs(nearest - even) < count / shares / 3:
                cuts.add(nearest)
        return sorted(cuts)

    def fingerprint(self) -> str:
        self.index.check_unchanged()
        return fingerprint("video", fingerprint_file(self.index.path), self.size, self.shown)


def write_video(
    path: PathLike,
    frames: Stream | Iterable[NDArray[Any]],
    rate: Number | str,
    *,
    overwrite: bool = False,
) -> None:
    """Write uint8 grey or RGB frames as an H.264 MP4 file: lossy, but of high quality.

    `frames` is an array, a Stream, or any iterable of frames. The file appears whole or not at all.
    """
    import av
    from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

    hertz = exact_rate(rate).limit_denominator(10**5)
    if isinstance(frames, Stream):
        frames = itertools.chain.from_iterable(frames.blocks())
    scaler, track = VideoReformatter(), None
    with atomic(path, overwrite=overwrite) as draft, av.open(str(draft), "w", "mp4") as container:
        for number, values in enumerate(frames):
            pixels = _as_rgb(np.asarray(values), f"{path}: frame {number}")
            rows, columns = pixels.shape[:2]
            if track is None:
                options = {"crf": "14", "preset": "veryfast"}
                track = container.add_stream("libx264", hertz, options)
                codec = track.codec_context
                codec.height, codec.width, codec.thread_type = rows, columns, "AUTO"
                # Every player takes halved colour planes, but only even sides can be halved.
                codec.pix_fmt = "yuv444p" if rows % 2 or columns % 2 else "yuv420p"
                codec.colorspace = 6  # FFmpeg's tag for the BT.601 matrix
                codec.color_range = ColorRange.MPEG
            if (rows, columns) != (codec.height, codec.width):
                raise InputError(
                    f"{path}: frame {number} has {rows} x {columns} pixels, but the first has "
                    f"{codec.height} x {codec.width}; resize the frames to one size"
                )
            frame = scaler.reformat(
                av.VideoFrame.from_ndarray(pixels, "rgb24"),
                format=codec.pix_fmt,
                dst_colorspace=Colorspace.ITU601,
                dst_color_range=ColorRange.MPEG,
                interpolation=Interpolation.BILINEAR | Interpolation.ACCURATE_RND,
                threads=1,
            )
            frame.pts, frame.time_base = number, Fraction(1, hertz)
            container.mux(track.encode(frame))
        if track is None:
            raise InputError(f"{path}: there are no frames to write")
        container.mux(track.encode())


def _as_rgb(frame: NDArray[Any], where: str) -> NDArray[Any]:
    if frame.dtype != np.uint8 or frame.ndim < 2 or frame.shape[2:] not in ((), (1,), (3,)):
        raise InputError(
            f"{where} is {frame.dtype} of shape {frame.shape}; "
            "give uint8 frames (0 to 255) of shape (rows, columns) or (rows, columns, 3)"
        )
    return np.ascontiguousarray(np.broadcast_to(np.atleast_3d(frame), (*frame.shape[:2], 3)))
