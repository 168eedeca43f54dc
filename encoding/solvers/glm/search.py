"""Each unit's penalty, by its loss on held-out samples.

The held-out loss is smooth in the penalty and has one valley, so a unit starts from a likely
penalty and walks along the grid until the loss rises. Every fold's fit starts from its last one.
"""

from collections.abc import Callable

import numpy as np

from encoding.solvers.glm.passes import Passes
from streams.matrices import Indices, Values

TOLERANCE = 2e-3
"""In nats, of a fold's fit. The penalties' held-out losses differ by far more."""
_LEAST_GAIN, _MOST_BASELINE_STEPS = 0.01, 12

Solve = Callable[[Values, Indices, Indices], Values]
"""The folds' weights, from weights to start at, the units, and each one's place in the grid."""


def walk(
    passes: Passes, solve: Solve, weights: Values, start: Indices, costs: Values
) -> tuple[Indices, Values, Values]:
    """Each unit's best penalty, its folds' mean weights there, and its held-out R².

    `weights` are fitted to all the samples, at the places in the grid at which units `start`.
    `costs` are added to the held-out loss at each place.
    """
    samples, layout, roles = passes.samples, passes.layout, passes.samples.roles
    units, fitted = np.arange(samples.n_units), weights[..., layout.baselines]
    silent = samples.by_fold(samples.spikes, roles.train) == 0
    unknown = silent & (samples.by_fold(samples.number, roles.test) > 0)

    def tried(initial: Values, which: Indices, places: Indices) -> tuple[Values, Values, Values]:
        initial = initial.copy()
        np.copyto(
            initial[..., layout.baselines],
            passes.family.drive_for(np.zeros(1)),
            where=silent[which],
        )
        found = solve(initial, which, places)
        np.copyto(found[..., layout.baselines], fitted[which], where=silent[which])
        loss, errors = _held_out(passes, found, which, unknown[which])
        return found, loss + costs[places], errors

    best = start.copy()
    by_fold, loss, errors = tried(np.repeat(weights, silent.shape[1], axis=1), units, best)
    way, may_turn = np.ones_like(best), np.ones(len(units), bool)
    while True:
        blocked = (best + way < 0) | (best + way >= len(costs))
        way[blocked] = np.where(may_turn & (best > 0), -1, 0)[blocked]
        may_turn &= ~blocked
        if not len(going := np.flatnonzero(way)):
            break
        found, new_loss, new_errors = tried(by_fold[going], going, (best + way)[going])
        gains = new_loss < loss[going] - _LEAST_GAIN
        # A loss that is not finite is of a fit that overflows, which a larger penalty mends.
        gains |= np.isinf(loss[going]) & (way[going] > 0)
        better, worse = going[gains], going[~gains]
        best[better] += way[better]
        by_fold[better], loss[better], errors[better] = (
            e[gains] for e in (found, new_loss, new_errors)
        )
        way[worse] = np.where(may_turn[worse], -1, 0)
        may_turn[going] = False
    mean = by_fold.mean(axis=1, keepdims=True)
    mean[..., layout.baselines] = np.median(by_fold[..., layout.baselines], axis=1, keepdims=True)
    return best, mean, 1 - errors / _variation(passes)


def _held_out(
    passes: Passes, weights: Values, units: Indices, unknown: np.ndarray
) -> tuple[Values, Values]:
    """Each unit's held-out loss and squared error.

    A fold cannot know the baseline of a day that it holds out whole. Such `unknown` baselines are
    fitted to the held-out samples, for every penalty alike, and written into `weights`.
    """
    for _ in range(_MOST_BASELINE_STEPS):
        loss, slope, curvature, errors = passes.held_out(weights, units)
        with np.errstate(all="ignore"):
            step = np.nan_to_num(-slope / (curvature + 1e-30)) * unknown
            gain = np.nan_to_num(-step * slope / 2)
        if gain.max() < 10 * TOLERANCE:
            break
        if passes.family.link == "exp":
            step = np.log1p(step.clip(-0.999))  # exact for Poisson noise
        weights[..., passes.layout.baselines] += step
    with np.errstate(invalid="ignore"):
        total = np.sum(loss - gain, axis=(1, 2))
    return np.where(np.isfinite(total), total, np.inf), errors.sum(axis=(1, 2))


def _variation(passes: Passes) -> Values:
    """Each unit's sum of squares over the held-out samples, about its baselines' means."""
    samples = passes.samples
    means = samples.spikes.sum(axis=0) / np.maximum(samples.number.sum(axis=0), 1)
    squares = samples.squares - 2 * means * samples.spikes + means**2 * samples.number
    total = samples.by_fold(squares, samples.roles.test).sum(axis=(1, 2))
    return np.where(total > 0, total, np.nan)
