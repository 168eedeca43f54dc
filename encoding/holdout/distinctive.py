"""Whether single frames are so distinctive that two alike must be one image, shown again.

Flicker, sparse noise, class labels and behavioural values recur by nature, and are not.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.marks import Marks, distinct_rows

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


def telling_bits(count: int) -> float:
    """What a frame or a stretch must carry for no two of `count` to be alike by chance."""
    return 2 * math.log2(max(count, 2)) + _SPARE_BITS


def frame_bits(marks: Sequence[Marks]) -> float:
    """How surprising it would be for two frames to agree. Zero if they are sparse or continuous."""
    examples = [np.asarray(each.examples) for each in marks]
    frames = distinct_rows(np.concatenate(examples), 256).astype(np.float64)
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
    if places < min(_DENSE_SHARE * frames.shape[1], _MANY_PLACES * sampled) or _continuous(frames):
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


def is_predictable(sketches: NDArray[np.float32]) -> bool:
    """Whether a few frames give the next, as with the ramps and waves that every run may share."""
    values, order = sketches[:1024].astype(np.float64), 4
    spread = values.std(axis=0)
    if len(values) < 4 * order * values.shape[1] or not spread.all():
        values, spread = values[:, spread > 0], spread[spread > 0]
    if len(values) < 4 * order * values.shape[1] or not len(spread):
        return False
    values = (values - values.mean(axis=0)) / spread
    past = np.hstack([values[at : at - order] for at in range(order)])
    past = np.column_stack([past, np.ones(len(past))])
    errors = values[order:] - past @ np.linalg.lstsq(past, values[order:], rcond=1e-8)[0]
    return bool(np.mean(errors**2) < 1e-9)
