"""The exact best clips for many queries: one tiled product, and a running top k."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.prior.shards import Packed
from streams.compute.devices import Device, to_host
from streams.compute.threads import read_ahead


@dataclass(frozen=True, eq=False)
class Tile:
    """Some clips' numbers, their vectors z, gains, and penalties: infinite for one left out."""

    clips: NDArray[Any]
    vectors: Packed
    gains: NDArray[Any]
    penalties: NDArray[np.float32]


def best_clips(
    queries: NDArray[np.float32], tiles: Iterable[Tile], count: int, device: Device
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """The `count` clips with the highest gain · query · z − penalty, and those scores, best first.

    Both are (queries, count). Where too few clips are left, the rest are -1 and -inf.
    """
    xp, asked = device.xp, device.put(queries, np.float32)
    top = _Top(len(queries), count)
    dtype = np.float32 if device.is_host else np.int16
    for tile, stored in read_ahead(partial(_with_codes, tile, dtype) for tile in tiles):
        packed, codes = tile.vectors, xp.astype(device.put(stored), xp.float32, copy=False)
        scores = (asked * device.put(packed.scale, np.float32)) @ codes.T
        scores += asked @ device.put(packed.centre[:, None], np.float32)
        scores *= device.put(tile.gains)
        scores -= device.put(tile.penalties)
        # Few scores beat a query's k-th best so far, and only those leave the device.
        beats = scores > device.put(top.lowest)[:, None]
        (places,) = xp.nonzero(xp.reshape(beats, (-1,)))
        values = to_host(xp.take(xp.reshape(scores, (-1,)), places))
        rows, columns = np.divmod(to_host(places), len(tile.clips))
        top.offer(rows, tile.clips[columns], values)
    top.merge()
    order = np.lexsort((top.clips, -top.scores))
    return np.take_along_axis(top.clips, order, 1), np.take_along_axis(top.scores, order, 1)


def _with_codes(tile: Tile, dtype: Any) -> tuple[Tile, NDArray[Any]]:
    """A tile, and its codes off the disk."""
    return tile, tile.vectors.codes.astype(dtype)


class _Top:
    """The best so far in the left part of each row, and room for newcomers on the right."""

    def __init__(self, queries: int, count: int) -> None:
        self.count = count
        self.clips: NDArray[np.intp] = np.full((queries, count), -1, np.intp)
        self.scores: NDArray[np.float32] = np.full((queries, count), -np.inf, np.float32)
        self.lowest = np.full(queries, -np.inf, np.float32)
        self._waiting: list[tuple[NDArray[Any], ...]] = []
        self._filled = np.full(queries, count)

    def offer(self, rows: NDArray[Any], clips: NDArray[Any], scores: NDArray[Any]) -> None:
        """`rows` must be rising."""
        counts = np.bincount(rows, minlength=len(self._filled))
        columns = np.arange(len(rows)) + (self._filled - (counts.cumsum() - counts))[rows]
        self._waiting.append((rows, columns, clips, scores))
        self._filled += counts
        if self._filled.max() > 2 * self.count:
            self.merge()

    def merge(self) -> None:
        room = ((0, 0), (0, self._filled.max() - self.count))
        clips = np.pad(self.clips, room, constant_values=-1)
        scores = np.pad(self.scores, room, constant_values=-np.inf)
        for rows, columns, new_clips, new_scores in self._waiting:
            clips[rows, columns], scores[rows, columns] = new_clips, new_scores
        best = np.argpartition(-scores, self.count - 1, axis=1)[:, : self.count]
        self.clips = np.take_along_axis(clips, best, 1)
        self.scores = np.take_along_axis(scores, best, 1)
        self.lowest = self.scores.min(axis=1)
        self._waiting, self._filled[:] = [], self.count
