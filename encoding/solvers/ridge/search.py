"""Choosing each target's penalty, and its weighting of the bands.

A target's choice depends on that target alone, so blocks of any size give the same result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import HOST, Array, Device, dtype_of, with_rows
from streams.matrices import Flags, Indices, Matrix, Values
from streams.storage.records import storable

Bound = Callable[[int, Indices], Values | None]
"""The least that another penalty's loss can plausibly be for some rows, or None if unknown."""

SHORTLIST = 2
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

    def coefficients(self, penalties: Indices, targets: Indices) -> Array:
        """The fit to all samples, (targets, coefficients), on the device."""

    @property
    def validated(self) -> bool:
        """False if there are no folds, and so only the estimate."""


Candidates = Callable[[int, Indices], Candidate]
"""Gives the candidate of a weighting, for some of a block's targets."""
Chosen = tuple[Values, Indices, Values, Array]
Chooser = Callable[[Candidates, int, int, bool, Device], Chosen]
"""`choose`, or what takes its place where targets share a penalty."""


@runtime_checkable
class Bounding(Protocol):
    """A candidate for which one exact loss says much about those of nearby penalties."""

    def loss_and_bound(self, penalty: int, targets: Indices) -> tuple[Values, Bound]:
        """The exact held-out loss, and a bound whose rows count among these `targets`."""


@storable("choice")
@dataclass(frozen=True, eq=False)
class Choice:
    """One entry, or one row, a target. A `weighting` is the number of one, or else itself."""

    alpha: Values
    weighting: NDArray[Any]
    cv_r2: Values
    intercept: Values
    coefficients: Matrix

    @property
    def is_learnt(self) -> bool:
        return len(self.weighting.shape) > 1


def choose(
    candidate: Candidates,
    n_weightings: int,
    n_targets: int,
    screened: bool,
    device: Device = HOST,
) -> Chosen:
    """Each target's penalty, weighting, held-out loss and coefficients.

    When `screened`, only the weightings and penalties near the best estimate are scored exactly.
    """
    everyone = np.arange(n_targets)
    tried = np.ones((n_weightings, n_targets), bool)
    if screened and n_weightings > SHORTLIST:
        estimates = [
            candidate(weighting, everyone).estimate().min(axis=1)
            for weighting in range(n_weightings)
        ]
        tried = shortlisted(estimates)
    alpha, chosen = np.zeros(n_targets), np.zeros(n_targets, np.intp)
    best = np.full(n_targets, np.nan)
    coefficients = None
    for weighting in np.flatnonzero(tried.any(axis=1)).tolist():
        targets = everyone[tried[weighting]]
        each = candidate(weighting, targets)
        losses = _losses(each, len(targets), screened, device)
        penalty = last_minimum(losses)
        better = np.flatnonzero(~(losses.min(axis=1) >= best[targets]))
        if not len(better):
            continue
        winners = targets[better]
        fitted = each.coefficients(penalty[better], better)
        if len(winners) == n_targets:
            coefficients = fitted
        else:
            if coefficients is None:
                coefficients = device.zeros((n_targets, fitted.shape[1]), dtype_of(fitted))
            coefficients = with_rows(coefficients, winners, fitted, device)
        chosen[winners] = weighting
        alpha[winners], best[winners] = each.alphas[penalty[better]], losses[better].min(axis=1)
    assert coefficients is not None
    return alpha, chosen, np.where(np.isfinite(best), best, np.nan), coefficients


def shortlisted(estimates: Any) -> Flags:
    """The weightings, along the first axis, that are worth scoring exactly."""
    return np.argsort(estimates, axis=0, kind="stable").argsort(axis=0) < SHORTLIST


def last_minimum(losses: Values) -> Indices:
    """Ties go to the stronger penalty."""
    return np.asarray(losses.shape[1] - 1 - np.argmin(losses[:, ::-1], axis=1))


def _losses(candidate: Candidate, n_targets: int, screened: bool, device: Device) -> Values:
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
    # Bounds save products at the price of many small steps, which is no gain on a card.
    bounding = (
        candidate if screened and device.is_host and isinstance(candidate, Bounding) else None
    )
    estimate = candidate.estimate() if screened else losses
    centre, active = last_minimum(estimate), np.arange(n_targets)
    while True:
        found, unknown, squares = losses[active], ~known[active], candidate.squares[active]
        unscored, least = ~scored[active, centre], found.min(axis=1)
        wanted = np.abs(penalties - centre[:, None]) <= reach
        wanted[:, 1:] |= _shallow(found, least[:, None], squares[:, None])[:, :-1]
        if screened and not bounding:
            misled = ~unknown & (found > _MISLED * estimate[active])
            wanted |= np.logical_or.accumulate(misled, axis=1)
        wanted &= unknown
        if bounding:  # the centre comes first, as it may settle its neighbours
            wanted[unscored] = False
        wanted[np.arange(len(active)), centre] |= unscored
        lost = ~wanted.any(axis=1) & (squares < least)
        wanted[:, -1] |= lost & unknown[:, -1]
        if not (going := wanted.any(axis=1)).any():
            return losses
        tried, rows = np.nonzero(wanted.T)
        asked, active = active[rows], active[going]
        scored[asked, tried] = known[asked, tried] = True
        if bounding:
            for penalty in np.unique(tried).tolist():
                targets = asked[tried == penalty]
                losses[targets, penalty], bound = bounding.loss_and_bound(penalty, targets)
                misled = losses[:, penalty] > _MISLED * estimate[:, penalty]
                squares = np.where(misled, np.inf, candidate.squares)  # then no rise is steep
                _bound_neighbours(bound, penalty, targets, losses, known, squares)
        else:
            losses[asked, tried] = candidate.loss(tried, asked)
        losses[np.isnan(losses)] = np.inf
        centre = last_minimum(losses[active])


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
