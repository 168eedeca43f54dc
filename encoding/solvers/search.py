"""Choosing each target's penalty, and its weighting of the bands.

A target's choice depends on that target alone, so blocks of any size give the same result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from streams.matrices import Matrix
from streams.records import storable

Indices = NDArray[np.intp]

_SHORTLIST = 2


class Candidate(Protocol):
    """One weighting of the bands, applied to some targets."""

    alphas: NDArray[np.float64]

    def estimate(self) -> NDArray[np.float64]:
        """A cheap estimate of the held-out loss, (targets, penalties)."""

    def loss(self, penalty: int, targets: Indices) -> NDArray[np.float64]:
        """The exact held-out loss."""

    def coefficients(self, penalties: Indices, targets: Indices) -> NDArray[Any]:
        """The fit to all samples, (targets, coefficients)."""

    @property
    def validated(self) -> bool:
        """False if there are no folds, and so only the estimate."""


@storable("choice")
@dataclass(frozen=True, eq=False)
class Choice:
    """One entry, or one row, a target."""

    alpha: NDArray[np.float64]
    prior: Indices
    cv_r2: NDArray[np.float64]
    intercept: NDArray[np.float64]
    coefficients: Matrix


def choose(
    candidate: Callable[[int, Indices], Candidate], n_priors: int, n_targets: int, screened: bool
) -> tuple[NDArray[np.float64], Indices, NDArray[np.float64], NDArray[Any]]:
    """Each target's penalty, prior, held-out loss and coefficients.

    When `screened`, only the priors and penalties near the best estimate are scored exactly.
    """
    everyone = np.arange(n_targets)
    tried = np.ones((n_priors, n_targets), bool)
    if screened and n_priors > _SHORTLIST:
        estimates = [candidate(prior, everyone).estimate().min(axis=1) for prior in range(n_priors)]
        tried = np.argsort(estimates, axis=0, kind="stable").argsort(axis=0) < _SHORTLIST
    alpha, chosen = np.zeros(n_targets), np.zeros(n_targets, np.intp)
    best = np.full(n_targets, np.nan)
    coefficients = None
    for prior in np.flatnonzero(tried.any(axis=1)).tolist():
        targets = everyone[tried[prior]]
        each = candidate(prior, targets)
        losses = _losses(each, len(targets), screened)
        penalty = _last_minimum(losses)
        better = np.flatnonzero(~(losses.min(axis=1) >= best[targets]))
        if not len(better):
            continue
        winners = targets[better]
        fitted = each.coefficients(penalty[better], better)
        if coefficients is None:
            coefficients = np.zeros((n_targets, fitted.shape[1]), fitted.dtype)
        coefficients[winners], chosen[winners] = fitted, prior
        alpha[winners], best[winners] = each.alphas[penalty[better]], losses[better].min(axis=1)
    assert coefficients is not None
    return alpha, chosen, np.where(np.isfinite(best), best, np.nan), coefficients


def _last_minimum(losses: NDArray[np.float64]) -> Indices:
    """Ties go to the stronger penalty."""
    return np.asarray(losses.shape[1] - 1 - np.argmin(losses[:, ::-1], axis=1))


def _losses(candidate: Candidate, n_targets: int, screened: bool) -> NDArray[np.float64]:
    """(targets, penalties), infinite where not scored.

    A screened search starts at the best estimate, and walks until both neighbours are worse.
    """
    if not candidate.validated:
        return candidate.estimate()
    penalties = np.arange(len(candidate.alphas))
    losses = np.full((n_targets, len(penalties)), np.inf)
    scored = np.zeros(losses.shape, bool)
    reach = 1 if screened else len(penalties)
    centre = _last_minimum(candidate.estimate() if screened else losses)
    while (wanted := (np.abs(penalties - centre[:, None]) <= reach) & ~scored).any():
        for penalty in np.flatnonzero(wanted.any(axis=0)).tolist():
            targets = np.flatnonzero(wanted[:, penalty])
            losses[targets, penalty] = candidate.loss(penalty, targets)
        scored |= wanted
        losses[np.isnan(losses)] = np.inf
        centre = _last_minimum(losses)
    return losses


def rows_of(array: Any, rows: Indices, device: Any) -> Any:
    """`array[rows]` for ascending `rows`, with no copy if that is all of them."""
    return array if len(rows) == array.shape[0] else device.xp.take(array, device.put(rows), axis=0)
