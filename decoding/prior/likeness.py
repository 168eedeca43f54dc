"""Telling that two frames are the same picture, despite scaling and compression."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.prior.screen import Screen, grey
from streams.sources import spans
from streams.stream import Stream

_SIDE = 12
LENGTH = _SIDE**2
SAME = 0.97
"""Thumbnails that correlate this well are taken for one picture."""


def signatures(frames: NDArray[Any], screen: Screen) -> NDArray[np.int8]:
    """(frames, `LENGTH`) thumbnails, less their mean and their slopes. A blank frame's is zero.

    With the slopes left in, any two pictures of sky above ground would match.
    """
    if screen.pictures:
        rows, columns = (pooling(length, _SIDE) for length in frames.shape[1:3])
        small = (rows @ grey(frames) @ columns.T).reshape(len(frames), -1)
        values = small - small @ _PLANES @ _PLANES.T
    else:
        small = frames.reshape(len(frames), -1).astype(np.float32) - np.float32(screen.layout.mean)
        values = small @ np.random.default_rng(0).standard_normal((small.shape[1], LENGTH), "f")
    peak = np.abs(values).max(axis=1, keepdims=True)
    blank = peak <= 1e-4 * np.abs(small).max(axis=1, keepdims=True)
    return np.asarray(np.rint(127 * values / np.where(blank, np.inf, peak)), np.int8)


def pooling(length: int, cells: int) -> NDArray[np.float32]:
    """(cells, length) weights that average each of `cells` equal stretches."""
    edges, pixels = np.linspace(0, length, cells + 1)[:, None], np.arange(length)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return np.asarray(overlap.clip(0) * cells / length, np.float32)


def unit(marks: NDArray[Any]) -> NDArray[np.float32]:
    """Rows of length one, whose products are correlations."""
    values = marks.astype(np.float32)
    return np.asarray(values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1e-30))


def occurs_in(shown: Stream, marks: NDArray[np.int8], screen: Screen) -> NDArray[np.bool_]:
    """Which of the signatures `marks` match any frame of `shown`."""
    seen = np.concatenate([signatures(block, screen) for block in screen.show(shown).blocks()])
    frames = unit(np.unique(seen, axis=0))
    found = np.zeros(len(marks), bool)
    for first, last in spans(0, len(marks), max(16, 2**22 // len(frames))):
        found[first:last] = (unit(marks[first:last]) @ frames.T).max(axis=1) > SAME
    return found


_PLANES = np.linalg.qr(np.c_[np.ones(LENGTH), np.indices((_SIDE, _SIDE)).reshape(2, -1).T])[0]
