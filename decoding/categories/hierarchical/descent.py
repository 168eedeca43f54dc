"""Many logistic regressions at once, by preconditioned conjugate gradients.

Each minimises Σ log(1 + exp(∓(xw + b))) + α‖w‖²/2 over its own samples. They share products with
the data, but none depends on which others it is solved with.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from decoding.categories.hierarchical.spaces import CoefficientSpace
from streams.compute.devices import Array, Device, to_host

_MOST_STEPS = 300
_MOST_LINE_STEPS = 12
# A Newton step that moves no logit by more than this ends the line search.
_SMALL_MOVE = 0.5
_TINY = 1e-30


@dataclass(eq=False)
class Regressions:
    """Problems and their present solutions, a row each.

    `signs` is +1 for a sample without the label, −1 for one with it, and 0 for one left out.
    """

    signs: Array
    coefficients: Array
    intercepts: Array
    logits: Array

    @classmethod
    def at_base_rates(cls, signs: NDArray[np.int8], space: CoefficientSpace) -> Self:
        device = space.device
        odds = (signs < 0).sum(axis=1, keepdims=True) / (signs > 0).sum(axis=1, keepdims=True)
        intercepts = device.put(np.log(odds), np.float32)
        coefficients = device.zeros((len(signs), space.size), np.float32)
        logits = device.zeros(signs.shape, np.float32) + intercepts
        return cls(device.put(signs, np.float32), coefficients, intercepts, logits)

    def take(self, rows: NDArray[Any], device: Device) -> Self:
        return type(self)(*_take(list(vars(self).values()), rows, device))


def minimise(
    start: Regressions, alphas: NDArray[Any], space: CoefficientSpace, tolerance: float
) -> Regressions:
    """Descend until a step is `tolerance` times the solution, both measured by the Hessian."""
    device, xp = space.device, space.device.xp
    now, alpha = Regressions(**vars(start)), device.put(alphas[:, None], np.float32)
    places, finished, order = np.arange(len(alphas)), [], []
    previous: list[Array] = []
    for step in range(_MOST_STEPS):
        residuals, weights = _derivatives(now, xp)
        total = _sum(weights, xp) + _TINY
        # The intercept is eliminated: this is the gradient once it has taken its Newton step.
        gradient = space.gradient(residuals - weights * (_sum(residuals, xp) / total))
        gradient = gradient + alpha * now.coefficients
        direction = -space.precondition(gradient, alpha + total / space.count * space.values)
        change = space.logits(direction)
        image = space.image(direction, change)
        slope = _dot(gradient, image, xp)
        if previous:
            last_gradient, last_slope, last_direction, last_change = previous
            turn = (slope - _dot(last_gradient, image, xp)) / (last_slope - _TINY)  # Polak-Ribière
            turn = turn * xp.astype(turn > 0, xp.float32)
            direction, change = direction + turn * last_direction, change + turn * last_change
        moved = _search_line(now, residuals, weights, direction, change, alpha, space)
        fitted = now.logits - now.intercepts
        size = alpha * _dot(now.coefficients, space.image(now.coefficients, fitted), xp)
        fitted -= _dot(weights, fitted, xp) / total
        size += _dot(weights * fitted, fitted, xp)
        going = to_host(moved > tolerance**2 * size + 1e-12)[:, 0] & (step + 1 < _MOST_STEPS)
        previous = [gradient, slope, direction, change]
        if going.all():
            continue
        finished.append(now.take(np.flatnonzero(~going), device))
        order.append(places[~going])
        if not going.any():
            break
        now, places = now.take(np.flatnonzero(going), device), places[going]
        alpha, *previous = _take([alpha, *previous], np.flatnonzero(going), device)
    parts = zip(*(vars(each).values() for each in finished), strict=True)
    return Regressions(*map(xp.concat, parts)).take(np.argsort(np.concatenate(order)), device)


def log_loss(logits: Array, signs: Array, xp: Any) -> NDArray[np.float64]:
    """Summed over the samples whose sign is not zero."""
    margins = signs * logits
    size = xp.abs(margins)
    losses = (margins + size) / 2 + xp.log1p(xp.exp(-xp.clip(size, max=40.0)))
    return to_host(xp.sum(losses * xp.abs(signs), axis=1)).astype(np.float64)


def _search_line(
    now: Regressions,
    residuals: Array,
    weights: Array,
    direction: Array,
    change: Array,
    alpha: Array,
    space: CoefficientSpace,
) -> Array:
    """Move `now` to the lowest point along `direction`, with the intercept free.

    A Newton step that would move some logit by R is cut to log(1 + R) / R of its length. The
    logistic loss's curvature grows at most exponentially, so that such a step always descends.
    Returns the squared length of the move.
    """
    xp, image = space.device.xp, space.image(direction, change)
    pull, stiffness = alpha * _dot(now.coefficients, image, xp), alpha * _dot(direction, image, xp)
    stiffness = xp.abs(stiffness) + _TINY
    highest, lowest = xp.max(change, axis=1, keepdims=True), xp.min(change, axis=1, keepdims=True)
    length, moved, going = xp.zeros_like(pull), xp.zeros_like(pull), xp.ones_like(pull)
    for attempt in range(_MOST_LINE_STEPS):
        if attempt:
            residuals, weights = _derivatives(now, xp)
        total, excess = _sum(weights, xp) + _TINY, _sum(residuals, xp)
        level = _dot(weights, change, xp) / total
        centred = change - level
        curvature = _dot(weights * centred, centred, xp) + stiffness
        stride = -(_dot(residuals, centred, xp) + pull + length * stiffness) / curvature
        shift = -excess / total - stride * level
        reach = xp.maximum(xp.abs(stride * highest + shift), xp.abs(stride * lowest + shift)) + 1e-6
        share = going * xp.log1p(reach) / reach
        stride, shift = share * stride, share * shift
        now.logits, now.intercepts = now.logits + (stride * change + shift), now.intercepts + shift
        length += stride
        moved += stride * curvature * stride + (share * excess) ** 2 / total
        going *= xp.astype(reach > _SMALL_MOVE, xp.float32)
        if not xp.any(going > 0):
            break
    now.coefficients = now.coefficients + length * direction
    return moved


def _derivatives(now: Regressions, xp: Any) -> tuple[Array, Array]:
    """p − y and p(1 − p), both zero at the samples left out."""
    # Clipped, since subnormal numbers would slow every later product.
    odds = xp.exp(-xp.clip(now.signs * now.logits, -25.0, 25.0))
    residuals = now.signs / (1 + odds)
    return residuals, residuals * residuals * odds


def _dot(first: Array, second: Array, xp: Any) -> Array:
    return xp.vecdot(first, second)[:, None]


def _sum(values: Array, xp: Any) -> Array:
    return xp.sum(values, axis=1, keepdims=True)


def _take(arrays: list[Array], rows: NDArray[Any], device: Device) -> list[Array]:
    return [device.xp.take(each, device.put(rows), axis=0) for each in arrays]
