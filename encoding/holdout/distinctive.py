"""Whether single frames are so distinctive that two alike must be one image, shown again.

Flicker, sparse noise, class labels and behavioural values recur by nature, and are not.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.marks import Marks, distinct_rows
from streams.thumbnails import SIDE

MOST_CONDITIONS = 8
"""So few images are conditions: nothing could be learnt about unseen ones."""
MOST_PLAIN_CONDITIONS = 16
"""The same for event types and other plain stimuli, whose order may well be fixed."""

_SPARE_BITS, _MOST_BITS_A_COLUMN = 8, 8
# A frame that leaves its background in fewer places than this, and a small share, is sparse.
_MANY_PLACES, _DENSE_SHARE = 24, 0.12
# Frames this near their nearest neighbours, beside their usual distance, lie on a continuum.
_CONTINUUM = 0.2
_MANY_COUNTS = 12
_ALIGNED = 0.75


def telling_bits(count: int) -> float:
    """What a frame or a stretch must carry for no two of `count` to be alike by chance."""
    return 2 * math.log2(max(count, 2)) + _SPARE_BITS


def frame_bits(marks: Sequence[Marks]) -> float:
    """How surprising it would be for two frames to agree. Zero if they are plain or continuous."""
    frames = _examples(marks)
    ranges = np.ptp(frames, axis=0)
    if len(frames) <= MOST_CONDITIONS:
        return 0
    sampled = frames.shape[1] / marks[0].width
    # Compression leaves no two pixels equal. Other columns have units of their own.
    lossy = marks[0].kind == "pictures"
    unit = np.full_like(ranges, ranges.max()) if lossy else ranges
    slack = 0.02 if lossy else 1e-4
    varies = ranges > slack * unit
    frames = (frames - np.median(frames, axis=0))[:, varies] / unit[varies]
    places = np.mean(np.sum(np.abs(frames) > slack, axis=1))
    if places < min(_DENSE_SHARE * frames.shape[1], _MANY_PLACES * sampled):
        return max(each.scattered for each in marks)
    if _continuous(frames) or (not lossy and _is_one_bump(frames - frames.min(axis=0))):
        return 0
    shifts = np.unique(np.linspace(1, len(frames) - 1, 16).astype(int))
    alike = np.mean([np.abs(frames - np.roll(frames, n, 0)) <= slack for n in shifts], axis=(0, 1))
    bits = -np.log2(np.maximum(alike, 2.0**-_MOST_BITS_A_COLUMN))
    spreads = np.linalg.svdvals(frames - frames.mean(axis=0))
    rank = int(np.sum(spreads > slack * spreads[0]))
    if rank < min(len(frames) / 2, frames.shape[1]):  # as when a checkerboard is drawn large
        return float(rank * np.percentile(bits, 25))
    return float(bits.sum() / sampled)


def _continuous(frames: NDArray[np.float64]) -> bool:
    squares = np.sum(frames**2, axis=1)
    distances = squares[:, None] + squares - 2 * frames @ frames.T
    # A compressed copy of a frame is no neighbour of it.
    apart = distances > 1e-3 * np.median(distances)
    nearest = np.where(apart, distances, np.inf).min(axis=1)
    return bool(np.median(nearest) < _CONTINUUM**2 * np.median(distances))


def like_words(counts: NDArray[np.intp]) -> bool:
    """Whether frames are shown anything from once to very often, as no design shows its images."""
    counts = counts[counts > 0]
    return bool(len(np.unique(counts)) >= _MANY_COUNTS and counts.max() >= 15 * np.median(counts))


def _examples(marks: Sequence[Marks]) -> NDArray[np.float64]:
    frames = np.concatenate([np.asarray(each.examples) for each in marks])
    return distinct_rows(frames, 256).astype(np.float64)


def kind_of_values(marks: Sequence[Marks]) -> str:
    """ "rounded" if values lie on a grid, and else "shifted" if the columns take the same values.

    Those are one shape, moved about: convolved conditions, tones, basis functions. Values are
    "graded" if each frame has its own, and otherwise "mixed".
    """
    frames = _examples(marks)
    by_column = [np.unique(each) for each in frames.T if np.ptp(each)]
    values, counts = np.unique(np.concatenate([[], *by_column]), return_counts=True)
    gaps = np.diff(values)
    if len(values) <= MOST_CONDITIONS or (gaps.min() > 2e-5 * np.ptp(values) and _whole(gaps)):
        return "rounded"
    if counts[counts > 1].sum() > 0.5 * counts.sum():
        return "shifted"
    return "graded" if np.median([len(each) for each in by_column]) > 0.9 * len(frames) else "mixed"


def _whole(gaps: NDArray[np.float64]) -> bool:
    steps = gaps / gaps.min()
    return bool(np.median(np.abs(steps - steps.round())) < 0.02)


def _is_one_bump(frames: NDArray[np.float64]) -> bool:
    """Whether frames rise in one place along their columns, as tones do in a spectrogram."""
    active = frames > 0.2 * frames.max(axis=1, keepdims=True)
    bumps = np.sum(np.diff(active, axis=1, prepend=False) & active, axis=1)
    return bool(frames.shape[1] >= 12 and np.mean(bumps <= 1) > 0.8 and active.mean() < 0.4)


def are_stripes(marks: Sequence[Marks]) -> bool:
    """Whether pictures change along one direction only, as gratings and bars do."""
    cells = _examples(marks).reshape(-1, SIDE, SIDE)
    slopes = cells[:, 1:, 1:] - cells[:, :-1, :-1] + 1j * (cells[:, 1:, :-1] - cells[:, :-1, 1:])
    aligned, total = (
        np.abs(np.sum(slopes**2, axis=(1, 2))),
        np.sum(np.abs(slopes) ** 2, axis=(1, 2)),
    )
    return bool(np.mean(aligned >= _ALIGNED * total) > 0.7)
