"""Telling that two frames are the same picture, despite scaling and compression."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.cosines import unit_rows
from decoding.prior.screen import Screen, grey
from streams.frames import pooling
from streams.sources import spans
from streams.stream import Stream

_SIDE = 12
LENGTH = _SIDE**2
SAME = 0.93
"""Thumbnails that correlate this well are taken for one picture."""
_NEAR = 0.01  # of the stimulus's SD


def signatures(frames: NDArray[Any], screen: Screen) -> NDArray[np.int8]:
    """(frames, `LENGTH`) thumbnails of local contrast. A blank frame's is zero.

    Plain thumbnails would match any two pictures of sky above ground. Samples that are not
    pictures get random waves of their values, which match only if those are all but equal.
    """
    if not screen.pictures:
        rows = frames.reshape(len(frames), -1) - np.float64(screen.layout.mean)
        waves = np.random.default_rng(0).standard_normal((rows.shape[1] + 1, LENGTH))
        reach = _NEAR * (screen.layout.spread or 1) * np.sqrt(rows.shape[1])
        return np.asarray(127 * np.cos(rows @ waves[1:] / reach + 10 * waves[0]), np.int8)
    down, across = (pooling(length, _SIDE + 2) for length in frames.shape[1:3])
    small = down @ grey(frames) @ across.T
    around = small[:, 2:, 1:-1] + small[:, :-2, 1:-1] + small[:, 1:-1, 2:] + small[:, 1:-1, :-2]
    values = (4 * small[:, 1:-1, 1:-1] - around).reshape(len(frames), -1)
    peak = np.abs(values).max(axis=1, keepdims=True)
    blank = peak <= 1e-4 * np.abs(small).max(axis=(1, 2))[:, None]
    return np.asarray(np.rint(127 * values / np.where(blank, np.inf, peak)), np.int8)


def occurs_in(shown: Stream, marks: NDArray[np.int8], screen: Screen) -> NDArray[np.bool_]:
    """Which of the signatures `marks` match any frame of `shown`."""
    seen = np.concatenate([signatures(block, screen) for block in screen.show(shown).blocks()])
    frames = unit_rows(np.unique(seen, axis=0))
    found = np.zeros(len(marks), bool)
    for first, last in spans(0, len(marks), max(16, 2**22 // len(frames))):
        found[first:last] = (unit_rows(marks[first:last]) @ frames.T).max(axis=1) > SAME
    return found
