"""Frames from chosen clips: fetching them from their files, and averaging them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.prior.items import read_stills
from decoding.prior.library import Index
from decoding.prior.screen import Screen
from streams.compute.progress import Progress
from streams.compute.threads import core_count, side_by_side
from streams.errors import InputError
from streams.frames import Size, shape_at
from streams.sources import spans
from streams.stream import Stream

_DEFAULT_ROWS = 128
_WORKING_BYTES, _FETCHED_BYTES = 2**29, 2**26


@dataclass(frozen=True, eq=False)
class Renderer:
    """`screen` is the model's, at the size to draw at."""

    index: Index
    screen: Screen

    @classmethod
    def of(cls, index: Index, size: Size | None) -> "Renderer":
        screen = index.screen
        if not screen.pictures:
            return cls(index, screen)
        sides = shape_at(min(screen.size[0], _DEFAULT_ROWS) if size is None else size, screen.size)
        layout = replace(screen.layout, shape=(*sides, *screen.layout.shape[2:]))
        return cls(index, replace(screen, layout=layout))

    @property
    def rate(self) -> Fraction:
        return max(self.screen.layout.rate, self.screen.response_rate)

    @property
    def clip_shape(self) -> tuple[int, ...]:
        return (math.ceil(self.screen.frames_a_clip), *self.screen.layout.shape)

    def fetch(self, clips: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
        """Each different clip and its frames, in the order in which the files hold them."""
        wanted, cores = np.unique(clips[clips >= 0]), core_count()
        size = math.prod(self.clip_shape) * np.dtype(self.screen.layout.dtype).itemsize
        for first, last in spans(0, len(wanted), max(1, _FETCHED_BYTES // size)):
            shares = [self._read(each) for each in np.array_split(wanted[first:last], cores)]
            yield from itertools.chain(*side_by_side([partial(list, each) for each in shares]))

    def _read(self, clips: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
        index, screen, length = self.index, self.screen, self.clip_shape[0]

        def origin(clip: int) -> Any:
            item = index.items[index.item[clip]]
            return item.archive if item.kind == "image" else item

        for _, group in itertools.groupby(clips.tolist(), origin):
            numbers = list(group)
            items = [index.items[number] for number in index.item[numbers]]
            for item in set(items):
                item.check_unchanged()
            if items[0].kind == "image":
                for first, last in spans(0, len(items), 256):
                    stills = read_stills(items[first:last], screen.size, screen.layout.rate)
                    for clip, still in zip(
                        numbers[first:], screen.show(stills).read(), strict=False
                    ):
                        yield clip, np.broadcast_to(still, self.clip_shape)
                continue
            size = screen.size if screen.pictures else (0, 0)
            movie = screen.show(items[0].movie(size), held=length)
            for clip in numbers:
                first = length + round(int(index.position[clip]) * screen.frames_a_clip)
                yield clip, movie.read(first, first + length)

    def movie(
        self, clips: NDArray[Any], weights: NDArray[Any], progress: Progress | None = None
    ) -> NDArray[Any]:
        """(frames, ...) at `rate`, from (samples, count) clips and weights."""
        step = self.screen.response_rate / self.rate
        times = (np.arange(round(len(clips) / step)) + 0.5) * float(step)
        samples = np.minimum(times.astype(np.intp), len(clips) - 1)
        phases = ((times - samples) * float(self.screen.frames_a_clip)).astype(np.intp)
        in_bytes = self.screen.pictures and self.screen.layout.dtype == "uint8"
        frames = np.empty((len(times), *self.clip_shape[1:]), np.uint8 if in_bytes else np.float32)
        block = max(1, _WORKING_BYTES // (4 * math.prod(self.clip_shape)))
        for first, last in spans(0, len(clips), block):
            if progress:
                progress("Rendering", first, len(clips))
            averages = self._average(clips[first:last], weights[first:last])
            if in_bytes:
                np.rint(averages.clip(0, 255, out=averages), out=averages)
            for frame in range(*np.searchsorted(samples, [first, last])):
                frames[frame] = averages[samples[frame] - first, phases[frame] % self.clip_shape[0]]
        if progress:
            progress("Rendering", len(clips), len(clips))
        return frames

    def _average(self, clips: NDArray[Any], weights: NDArray[Any]) -> NDArray[np.float32]:
        """Clips are scaled to unit SD and summed, and the sum gets their average mean and SD."""
        from scipy.linalg.blas import saxpy

        sums = np.zeros((len(clips), math.prod(self.clip_shape)), np.float32)
        levels = np.zeros((len(clips), 2))
        used = np.where(weights > 0, clips, -1).ravel()
        order = np.argsort(used, kind="stable")
        ordered = used[order]
        for clip, frames in self.fetch(used):
            values = frames.astype(np.float32).ravel()
            values -= (mean := values.mean())
            spread = _spread(values)
            for place in order[slice(*np.searchsorted(ordered, [clip, clip + 1]))]:
                sample, weight = place // clips.shape[1], weights.flat[place]
                saxpy(values, sums[sample], a=weight / (spread or 1))
                levels[sample] += weight * np.array([mean, spread])
        for row, (mean, spread) in zip(sums, levels.tolist(), strict=True):
            row *= spread / (_spread(row) or 1)
            row += mean
        return sums.reshape(len(clips), *self.clip_shape)


def _spread(centred: NDArray[Any]) -> float:
    return math.sqrt(float(centred @ centred) / len(centred))


def overlap(shown: Stream, movie: Stream, clip_rate: Fraction) -> tuple[Stream, Stream, int]:
    """Both from the first whole clip of `movie` that `shown` covers, and that clip's number."""
    first = max(0, math.ceil((shown.start - movie.start) * clip_rate - Fraction(1, 2)))
    start, stop = movie.start + first / clip_rate, min(shown.clock.stop, movie.clock.stop)
    if (stop - start) * clip_rate < Fraction(1, 2):
        raise InputError(f"{shown.name} and the reconstruction do not overlap in time")
    a, b = (
        each[
            max(0, round((start - each.start) * each.rate)) : round((stop - each.start) * each.rate)
        ]
        for each in (shown, movie)
    )
    return a, b, first
