"""Choosing among windows of lags by small cross-validated fits.

Slow features make a delay show at lags beside it, and only a fit tells whether those add anything.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from encoding.design.bands import Band
from encoding.design.recording import Inputs
from encoding.design.resources import Resources
from encoding.design.task import Task
from encoding.solvers.driver import fit_penalised
from streams.compute.devices import Device
from streams.matrices import Flags, Values

Window = tuple[int, int]
"""The first and the last lag, in samples."""

_NARROW, _MOST_LAGS, _MOST_COLUMNS, _MOST_SAMPLES = 3, 32, 256, 2**14
_FEWEST_SAMPLES = 100
_BUDGET = 2**28


def spanning(windows: Collection[Window]) -> Window:
    """The least window that holds all of `windows`."""
    return min(first for first, _ in windows), max(last for _, last in windows)


def best_window(X: Values, Y: Values, valid: Flags, windows: Sequence[Window]) -> Window:
    """The window in which X, with its leading columns first, predicts held-out rows of Y best.

    The first of `windows` stands unless another is clearly better.
    """
    usual = windows[0]
    widest = max(last - first + 1 for first, last in windows)
    # A response that follows over many samples is smooth, and can be taken in longer ones.
    step = math.ceil(widest / _MOST_LAGS)
    count = min(len(X) // step, _MOST_SAMPLES)
    X, Y, share = (
        each[: count * step].reshape(count, step, -1).mean(axis=1)
        for each in (X[:, : _MOST_COLUMNS * step // widest], Y, valid)
    )
    valid = share[:, 0] == 1
    if widest <= _NARROW or len(set(windows)) == 1 or valid.sum() < _FEWEST_SAMPLES:
        return usual
    inputs = [Inputs("the training runs", [X], Y, "", None if valid.all() else valid)]
    scores = {}
    for first, last in dict.fromkeys(windows):
        band = Band("features", X.shape[1], first // step, math.ceil(last / step))
        fit = fit_penalised(Task(inputs, [band], Resources(Device(), _BUDGET)))
        scores[first, last] = float(np.nan_to_num(fit.cv_r2).mean())
    best = max(scores, key=scores.__getitem__)
    chance = 1 / (valid.sum() * math.sqrt(Y.shape[1]))
    return best if scores[best] - scores[usual] > 2 * chance else usual
