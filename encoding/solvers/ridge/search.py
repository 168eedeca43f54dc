"""Choosing each target's penalty, and its weighting of the bands.

A target's choice depends on that target alone, so blocks of any size give the same result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from streams.matrices import Flags, Indices, Matrix, Values
from streams.storage.records import storable

Bound = Callable[[int, Indices], Values | None]
"""The least that another penalty's loss can plausibly be for some rows, or None if unknown."""

_SHORTLIST = 2
_SHALLOW, _MISLED = 0.02, 1.2


class Candidate(Protocol):
    """One weighting of the bands, applied to some targets."""

    alphas: Values
    squares: Values
    """The held-out loss of no fit at all."""

    def estimate(self) -> Values:
        """A cheap estimate of the held-out loss, (targets, penalties)."""

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        """The exact held-out loss of each pair. They ascend by penalty, and then by target."""

    def coefficients(self, penalties: Indices, targets: Indices) -> NDArray[Any]:
        """The fit to all samples, (targets, coefficients)."""

    @property
    def validated(self) -> bool:
        """False if there are no folds, and so only the estimate."""


@runtime_checkable
class Bounding(Protocol):
    """A candidate for which one exact loss says much about those of nearby penalties."""

    def loss_and_bound(self, penalty: int, targets: Indices) -> tuple[Values, Bound]:
        """The exact held-out loss, and a bound whose rows count among these `targets`."""


@storable("choice")
@dataclass(frozen=True, eq=False)
class Choice:
    """One entry, or one row, a target."""

    alpha: Values
    weighting: Indices
    cv_r2: Values
    intercept: Values
    coefficients: Matrix


def choose(
    candidate: Callable[[int, Indices], Candidate],
    n_weightings: int,
    n_targets: int,
    screened: bool,
) -> tuple[Values, Indices, Values, NDArray[Any]]:
    """Each target's penalty, weighting, held-out loss and coefficients.

    When `screened`, only the weightings and penalties near the best estimate are scored exactly.
    """
    everyone = np.arange(n_targets)
    tried = np.ones((n_weightings, n_targets), bool)
    if screened and n_weightings > _SHORTLIST:
        estimates = [
            candidate(weighting, everyone).estimate().min(axis=1)
            for weighting in range(n_weightings)
        ]
        tried = np.argsort(estimates, axis=0, kind="stable").argsort(axis=0) < _SHORTLIST
    alpha, chosen = np.zeros(n_targets), np.zeros(n_targets, np.intp)
    best = np.full(n_targets, np.nan)
    coefficients = None
    for weighting in np.flatnonzero(tried.any(axis=1)).tolist():
        targets = everyone[tried[weighting]]
        each = candidate(weighting, targets)
        losses = _losses(each, len(targets), screened)
        penalty = _last_minimum(losses)
        better = np.flatnonzero(~(losses.min(axis=1) >= best[targets]))
        if not len(better):
            continue
        winners = targets[better]
        fitted = each.coefficients(penalty[better], better)
        if len(winners) == n_targets:
            coefficients = fitted
        else:
            if coefficients is None:
                coefficients = np.zeros((n_targets, fitted.shape[1]), fitted.dtype)
            coefficients[winners] = fitted
        chosen[winners] = weighting
        alpha[winners], best[winners] = each.alphas[penalty[better]], losses[better].min(axis=1)
    assert coefficients is not None
    return alpha, chosen, np.where(np.isfinite(best), best, np.nan), coefficients


def _last_minimum(losses: Values) -> Indices:
    """Ties go to the stronger penalty."""
    return np.asarray(losses.shape[1] - 1 - np.argmin(losses[:, ::-1], axis=1))


def _losses(candidate: Candidate, n_targets: int, screened: bool) -> Values:
    """(targets, penalties). Each target's least is exact; others may be bounds, or infinite.

    A screened search starts at the best estimate, and walks until both neighbours are worse.
    Smooth noise can make a second dip among weak penalties, so it also walks across shallow
    rises, walks all the way up if the estimate proves far too hopeful, and starts again from the
    strongest penalty if no fit at all would do better.
    """
    if not candidate.validated:
        return candidate.estimate()
    penalties = np.arange(len(candidate.alphas))
    losses = np.full((n_targets, len(penalties)), np.inf)
    scored, known = np.zeros((2, *losses.shape), bool)
    reach = 1 if screened else len(penalties)
    bounding = candidate if screened and isinstance(candidate, Bounding) else None
    estimate = candidate.estimate() if screened else losses
    centre, everyone = _last_minimum(estimate), np.arange(n_targets)
    while True:
        wanted = np.zeros(losses.shape, bool)
        wanted[everyone, centre] = ~scored[everyone, centre]
        # With bounds the centre comes first, as it may settle its neighbours.
        settled = scored[everyone, centre] if bounding else np.ones(n_targets, bool)
        least = losses.min(axis=1)
        around = np.abs(penalties - centre[:, None]) <= reach
        around[:, 1:] |= _shallow(losses, least[:, None], candidate.squares[:, None])[:, :-1]
        wanted |= around & ~known & settled[:, None]
        lost = ~wanted.any(axis=1) & (candidate.squares < least)
        wanted[:, -1] |= lost & ~known[:, -1]
        if not wanted.any():
            return losses
        scored |= wanted
        known |= wanted
        if bounding:
            for penalty in np.flatnonzero(wanted.any(axis=0)).tolist():
                targets = np.flatnonzero(wanted[:, penalty])
                losses[targets, penalty], bound = bounding.loss_and_bound(penalty, targets)
                misled = losses[:, penalty] > _MISLED * estimate[:, penalty]
                squares = np.where(misled, np.inf, candidate.squares)  # then no rise is steep
                _bound_neighbours(bound, penalty, targets, losses, known, squares)
        else:
            losses.T[wanted.T] = candidate.loss(*np.nonzero(wanted.T))
        losses[np.isnan(losses)] = np.inf
        centre = _last_minimum(losses)


def _shallow(losses: Any, least: Any, squares: Any) -> Flags:
    """Which `losses` give up next to none of the best gain."""
    with np.errstate(invalid="ignore"):
        return np.asarray(losses - least <= _SHALLOW * np.maximum(squares - least, 0))


def _bound_neighbours(
    bound: Bound,
    penalty: int,
    targets: Indices,
    losses: Values,
    known: Flags,
    squares: Values,
) -> None:
    """Fill in `losses` and `known` on either side of `penalty`, until the loss rises."""
    for step, end in ((-1, -1), (1, losses.shape[1])):
        rows = np.arange(len(targets))
        for other in range(penalty + step, end, step):
            rows = rows[~known[targets[rows], other]]
            if not len(rows) or (bounds := bound(other, rows)) is None:
                break
            some = targets[rows]
            losses[some, other], known[some, other] = bounds, True
            least = losses[some].min(axis=1)
            rows = rows[_shallow(bounds, least, squares[some] if step > 0 else least)]
