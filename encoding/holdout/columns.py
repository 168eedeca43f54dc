"""What the columns of a stimulus are like, from a few of its rows."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

CLOCK_ROWS = 48
_FEWEST_GAPS, _MOST_BITS_A_PLACE = 3, 8


def tells_time(head: NDArray[Any]) -> NDArray[np.bool_]:
    """The ramps, cubics and waves that every run may share, and that show nothing.

    Their steps d obey d[t + 1] + d[t − 1] = a d[t] + b.
    """
    if len(head) < 8:
        return np.zeros(head.shape[1], bool)
    values = np.nan_to_num(head.astype(np.float64), posinf=0, neginf=0)
    steps = np.diff(values, axis=0)
    middle, around = (each - each.mean(axis=0) for each in (steps[1:-1], steps[2:] + steps[:-2]))
    slope = (middle * around).sum(axis=0) / np.maximum((middle**2).sum(axis=0), 1e-300)
    rounding = 8 * np.finfo(np.float32).eps * np.abs(values).max(axis=0)
    obeys = np.abs(around - slope * middle).max(axis=0) <= rounding
    return np.asarray(obeys & (np.ptp(values, axis=0) > 1000 * rounding))


def scattered_bits(rows: NDArray[Any]) -> float:
    """What a sparse row carries if its places are scattered, as labels are and one spot is not."""
    found = []
    for active in rows != np.median(rows, axis=0):
        starts = np.flatnonzero(np.diff(active, prepend=False) & active)
        if len(starts):
            gaps = len(np.unique(np.diff(starts)))
            each = min(math.log2(len(active) / len(starts)), _MOST_BITS_A_PLACE)
            found.append((gaps >= _FEWEST_GAPS) * (gaps + 1) * each)
    return float(np.median(found)) if found else 0.0
