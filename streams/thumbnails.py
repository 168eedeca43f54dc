"""Frames as a few grey cells, which hardly change when a picture is scaled or compressed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.frames import pooling, scaled_at_source, shape_at
from streams.sources import DerivedSource, SlicedSource, Source, spans

SIDE = 8
_VALUES_AT_ONCE = 2**20
_DECODED_ROWS = 96


def thumbnails(frames: NDArray[Any]) -> NDArray[np.float32]:
    """(n, `SIDE`²) means of (n, rows, columns[, planes]) frames. Bytes are scaled to 0 to 1."""
    frames = frames if frames.ndim == 4 else frames[..., None]
    count, rows, columns, planes = frames.shape
    whole = 255 if frames.dtype == np.uint8 else 1
    down, across = pooling(rows, SIDE), pooling(columns, SIDE).T / (planes * whole)
    cells = np.zeros((count, SIDE, SIDE), np.float32)
    for first, last in spans(0, count, max(1, _VALUES_AT_ONCE // (rows * columns))):
        for plane in np.moveaxis(frames[first:last], 3, 0):
            if whole == 255 and rows % SIDE == 0 and rows <= 256 * SIDE:  # several times faster
                bands = plane.reshape(last - first, SIDE, -1, columns).sum(axis=2, dtype=np.uint16)
                bands = bands * np.float32(SIDE / rows)
            else:
                bands = down @ plane.astype(np.float32, copy=False)
            cells[first:last] += (bands.reshape(-1, columns) @ across).reshape(-1, SIDE, SIDE)
    return cells.reshape(count, -1)


class Thumbnails(DerivedSource):
    """Those of a source's frames. Files that are decoded meanwhile are not decoded again.

    `on_complete` is called once all frames have been overheard, and they are then forgotten.
    """

    def __init__(self, parent: Source) -> None:
        super().__init__(parent, (parent.shape[0], SIDE**2), np.float32, "thumbnails")
        self.first = 0
        self.overheard: dict[int, NDArray[np.float32]] = {}
        while isinstance(parent, SlicedSource):
            self.first, parent = self.first + parent.first, parent.parent
        self.on_complete: Callable[[], Any] | None = None
        if hasattr(parent, "listeners"):
            parent.listeners.add(self)

    def hear(self, start: int, frames: NDArray[Any]) -> None:
        """Take note of frames that were decoded for another reader."""
        start -= self.first
        own = frames[max(0, -start) : max(0, self.shape[0] - start)]
        if self.on_complete is None or min(frames.shape[1:3]) < SIDE:
            return
        if len(own) > len(self.overheard.get(max(0, start), ())):
            self.overheard[max(0, start)] = thumbnails(own)
            if self._heard_until() == self.shape[0]:
                finish, self.on_complete = self.on_complete, None
                if finish is not None:
                    finish()
                    self.overheard = {}

    def _heard_until(self) -> int:
        end = 0
        for first, heard in sorted(self.overheard.copy().items()):
            end = max(end, first + len(heard)) if first <= end else end
        return end

    def read(self, start: int, stop: int) -> NDArray[Any]:
        cells, known = np.empty((stop - start, SIDE**2), np.float32), np.zeros(stop - start, bool)
        for first, heard in list(self.overheard.items()):
            part = heard[max(0, start - first) : max(0, stop - first)]
            place = slice(max(0, first - start), max(0, first - start) + len(part))
            cells[place], known[place] = part, True
        self.on_complete, shape = None, self.parent.shape[1:3]
        source = scaled_at_source(self.parent, shape_at(min(shape[0], _DECODED_ROWS), shape))
        for first, last in spans(start, stop, source.block):
            if not known[first - start : last - start].all():
                cells[first - start : last - start] = thumbnails(source.read(first, last))
        return cells
