"""The penalties that suit a spectrum."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.matrices import Indices, Values

_STEP = 10**0.5


def penalty_grid(values: Values, interpolates: bool) -> Values:
    """Half decades across the spectrum, and sparser steps beyond, where little changes.

    The top shrinks the strongest direction a thousandfold. The bottom leaves the weakest all but
    untouched, and stops sooner for a design that can interpolate its samples.
    """
    values = values[values > 0]
    if not len(values):
        return np.ones(1)
    top = values.max()
    below = np.ceil(np.log(top / values.min()) / np.log(_STEP) - 0.25)
    beyond = [2, 4] if interpolates else [2, 3, 4, 6, 8]
    steps = [*(-below - np.array(beyond)), *np.arange(-below - 1, 3), 4, 6]
    return np.asarray(top * _STEP ** np.sort(steps))


def sparse_grid(values: Values, freedom: int) -> Values:
    """Whole decades, for further weightings of the bands, which fall between each other's steps.

    It leaves out penalties that fit next to nothing or nearly interpolate: plain ridge has those.
    """
    values = values[values > 0]
    if not len(values):
        return np.ones(1)
    alphas = values.max() * 10.0 ** np.arange(0, np.log10(values.min() / values.max()) - 4, -1)
    spent = (values / (values + alphas[:, None])).sum(axis=1)
    return np.asarray(alphas[: max(1, int(np.sum(spent < 0.8 * freedom)))][::-1])


def distinct_penalties(alphas: Values, values: Values) -> Indices:
    """Which penalties need scoring.

    Far above the spectrum the gain is proportional to 1/α, so the best there is at one end.
    """
    needed = np.ones(len(alphas), bool)
    needed[np.flatnonzero(alphas > 1e3 * values.max(initial=0))[1:-1]] = False
    return np.flatnonzero(needed)


def generalised_loss(squares: Values, explained: NDArray[Any], spent: NDArray[Any]) -> Values:
    """Generalised cross-validation, RSS / (1 − df / n)², as (targets, penalties).

    Each fit removes `explained` of a target's `squares`, and `spent` is its df / n.
    """
    residual = np.maximum(squares[:, None] - explained, 1e-6 * squares[:, None])
    return np.asarray(residual / np.maximum(1 - spent, 1e-3) ** 2)
