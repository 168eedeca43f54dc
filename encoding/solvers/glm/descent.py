"""Minimising loss(w) + ½ Σ penalties · w² for many units and folds at once, by L-BFGS.

Each iteration is one pass over the samples, and nothing is kept for each sample between passes.
Every unit and fold has its own steps, and a unit leaves the passes when its folds have converged.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from encoding.solvers.glm.metric import StepMetric
from streams.matrices import Flags, Indices, Values

MOST_PASSES, MEMORY = 500, 10
_SHORTEST_STEP = 1e-12

Known = tuple[Values, Values]
"""The loss and its gradient, without the penalty."""


def minimise(
    metric: StepMetric,
    weights: Values,
    units: Indices,
    folds: Flags,
    penalties: Values,
    tolerance: Values,
    known: Known | None = None,
) -> tuple[Values, Flags, Known]:
    """The optimum, which units reached it, and what is known there.

    Parameters
    ----------
    weights : Where to start, (units, folds, weights).
    units, folds : As `Passes` takes them.
    penalties : (units, weights).
    tolerance : For each unit, how far above its least value the loss may be expected to stay.
    known : At `weights`. It saves a pass.
    """
    passes, weights = metric.passes, weights.copy()
    share = float(shares_of(metric, folds).mean())

    def penalised(at: Values, which: Any, found: Known, sign: int = 1) -> tuple[Values, Values]:
        pull = sign * penalties[which, None] * at
        return found[0] + np.vecdot(pull, at) / 2, found[1] + pull

    going = np.arange(len(units))
    loss, gradient = penalised(weights, going, known or passes.gradient(weights, units, folds))
    pairs: deque[tuple[Values, Values, Values]] = deque(maxlen=MEMORY)
    length, converged = np.ones(loss.shape), np.zeros(len(units), bool)
    patience = np.ceil(metric.patience(folds.shape[1]))
    going = going[np.isfinite(loss).all(axis=1)]
    for count in range(MOST_PASSES):
        if count and count % patience == 0:
            metric.measure(weights[going], units[going])
            pairs.clear()

        def solve(values: Values, which: Indices = going) -> Values:
            return metric.solve(values, units[which], penalties[which], share)

        if len(going):
            direction = _direction(gradient[going], [[e[going] for e in p] for p in pairs], solve)
            slope = np.vecdot(gradient[going], direction)
            done = np.abs(slope) <= 2 * tolerance[going, None]
            converged[going] = done.all(axis=1)
            left = np.any(~done & (length[going] > _SHORTEST_STEP), axis=1)
            going, direction, slope = going[left], direction[left], slope[left]
        if not len(going):
            break
        step, slope = direction * length[going, :, None], slope * length[going]
        trial = weights[going] + step
        with np.errstate(over="ignore", invalid="ignore"):
            new_loss, new_gradient = penalised(
                trial, going, passes.gradient(trial, units[going], folds)
            )
            rise, new_slope = new_loss - loss[going], np.vecdot(new_gradient, step)
            # Near the optimum the loss's rounding hides a gain, which the slope still shows.
            hidden = (rise <= rounding_of(metric, units[going], loss[going])) & (
                new_slope <= -0.8 * slope
            )
            taken = np.isfinite(new_slope) & ((rise <= 1e-4 * slope) | hidden)
        length[going] = np.where(
            taken, np.minimum(1, 4 * length[going]), length[going] * shorter(slope, rise)
        )
        new_gradient = np.where(taken[..., None], new_gradient, gradient[going])
        moved, turned, inverse = np.zeros_like(weights), np.zeros_like(weights), np.zeros_like(loss)
        moved[going], turned[going] = step, new_gradient - gradient[going]
        bend = np.vecdot(step, turned[going])
        inverse[going] = 1 / np.where(bend > 1e-8 * np.abs(slope) + 1e-200, bend, np.inf)
        pairs.append((moved, turned, inverse))
        weights[going] += step * taken[..., None]
        loss[going], gradient[going] = np.where(taken, new_loss, loss[going]), new_gradient
    return weights, converged, penalised(weights, slice(None), (loss, gradient), -1)


def _direction(
    gradient: Values, pairs: list[list[Values]], solve: Callable[[Values], Values]
) -> Values:
    """The two-loop recursion. A pair is a step, the gradient's change, and 1 / their product."""
    factors = []
    for moved, turned, inverse in reversed(pairs):
        factors.append(inverse * np.vecdot(moved, gradient))
        gradient = gradient - factors[-1][..., None] * turned
    direction = solve(gradient)
    if pairs:
        _, turned, inverse = pairs[-1]
        ratio = inverse * np.vecdot(turned, solve(turned))
        direction /= np.where(ratio > 0, ratio, 1).clip(0.1, 10)[..., None]
    for (moved, turned, inverse), factor in zip(pairs, reversed(factors), strict=True):
        direction += (factor - inverse * np.vecdot(turned, direction))[..., None] * moved
    return -direction


def shorter(slope: Values, rise: Values) -> Values:
    """The share of a refused step to try next: the bottom of a parabola, within limits."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(-slope / (2 * (rise - slope))).clip(0.15, 0.5)


def rounding_of(metric: StepMetric, units: Indices, loss: Values) -> Values:
    samples = metric.passes.samples
    spikes = samples.spikes.sum(axis=(0, 2))[units, None]
    return 8 * np.finfo(samples.dtype).eps * (np.abs(loss) + spikes)


def shares_of(metric: StepMetric, folds: Flags) -> Values:
    """The share of the samples that each fold takes."""
    number = metric.passes.samples.number.sum(axis=(1, 2))
    return np.maximum(number @ folds / number.sum(), 1e-3)
