"""Each category's penalty, from its log loss on held-out samples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.categories.hierarchical.descent import Regressions, log_loss, minimise
from decoding.categories.hierarchical.spaces import CoefficientSpace
from encoding.holdout.folds import Folds

PENALTIES = 10 ** np.arange(2, -9.1, -0.5)
"""In units of the samples' mean squared length. At a penalty of 1, logits have an SD of about 1."""

_TOLERANCE = 0.03
_POOLING_ROUNDS = 100


def held_out_losses(
    signs: NDArray[np.int8],
    folds: Folds,
    grid: NDArray[Any],
    space: CoefficientSpace,
    stop_early: bool,
) -> NDArray[np.float64]:
    """(categories, penalties), infinite past an early stop. NaN if no fold can judge a category.

    The `grid` descends, and each penalty starts from the solution at the one before.
    """
    device = space.device
    training, testing = signs[:, None] * folds.train, signs[:, None] * folds.test
    usable: Any = (training < 0).any(axis=2) & (training > 0).any(axis=2) & testing.any(axis=2)
    judged = (usable & (testing < 0).any(axis=2)).any(axis=1)
    judged &= (usable & (testing > 0).any(axis=2)).any(axis=1)
    category, fold = np.nonzero(usable & judged[:, None])
    losses = np.where(judged[:, None], np.inf, np.full(len(grid), np.nan))
    if not len(category):
        return losses
    now = Regressions.at_base_rates(training[category, fold], space)
    tested, stale = testing[category, fold], np.zeros(len(signs))
    for step, alpha in enumerate(grid):
        now = minimise(now, np.full(len(category), alpha), space, _TOLERANCE)
        by_fold = log_loss(now.logits, device.put(tested, np.float32), device.xp)
        least = losses.min(axis=1)
        losses[category, step] = np.bincount(category, by_fold)[category]
        stale = np.where(losses[:, step] < 0.999 * least - 0.1, 0, stale + 1)
        # Signal may lie in directions that are weaker than the noise, and a penalty above their
        # curvature hides it: a rising loss says nothing until then.
        if stop_early and alpha < space.weak / 10:
            going = np.flatnonzero(stale[category] < 2)
            if not len(going):
                break
            now, category, tested = now.take(going, device), category[going], tested[going]
    return losses


def choose_penalties(
    losses: NDArray[np.float64], signs: NDArray[np.int8], grid: NDArray[Any]
) -> NDArray[np.float64]:
    """Each category's likeliest penalty, given how common each is among all the categories.

    A rare category's own losses are mostly luck, so it leans on the others; a common one follows
    its own. A stretch of samples with one label counts as one observation.
    """
    judged = ~np.isnan(losses[:, 0])
    if not judged.any():
        return np.full(len(losses), grid[np.abs(np.log(grid)).argmin()])
    present, absent = signs < 0, signs > 0
    rarer = np.where((present.sum(axis=1) <= absent.sum(axis=1))[:, None], present, absent)
    stretches = rarer[:, 0] + (rarer[:, 1:] & ~rarer[:, :-1]).sum(axis=1)
    evidence = np.where(judged[:, None], losses, 0) * (stretches / rarer.sum(axis=1))[:, None]
    likelihood = np.exp(evidence.min(axis=1, keepdims=True) - evidence)
    frequency = np.ones(len(grid))
    for _ in range(_POOLING_ROUNDS):  # expectation-maximisation
        posterior = likelihood * frequency
        posterior /= posterior.sum(axis=1, keepdims=True)
        frequency = posterior[judged].mean(axis=0)
    return np.asarray(grid[(posterior.cumsum(axis=1) >= 0.5).argmax(axis=1)])
