"""A Gauss-Newton step on a term's leading directions.

Gradients lie in the span of the metric that made them, so their outer product cannot turn it
towards anything else. The residuals r can. With z = x M and g = ∇_z f, changing M by Δ adds about
x Δ gᵀ to a prediction, and the step is the Δ for which that best fits r.
"""

import numpy as np

from encoding.solvers.kernel.learned.sample import Sample
from encoding.solvers.kernel.learned.terms import Term
from encoding.solvers.kernel.learned.trial import Trial, tiles
from streams.compute.devices import Array, dtype_of, to_host
from streams.matrices import Values

DIRECTIONS, MIXTURES = 12, 6
_ITERATIONS = 6  # of conjugate gradients. Stopping early is the step's only penalty.
_DAMPING = 0.01  # of the strongest direction's squared gradient


def stepped(sample: Sample, trial: Trial, term: Term, mixing: Array, units: Values) -> Values:
    """The term's next metric, for the targets' mixtures in `mixing`, (targets, mixtures).

    `units` is what gives each of the term's columns a like spread.
    """
    device, xp, train = sample.device, sample.device.xp, sample.train
    duals, rank = trial.duals @ mixing, min(DIRECTIONS, term.metric.shape[1])
    columns = trial.kernel.against(trial.centres, device, np.float64)
    centres, axes = term.view(trial.centres, device), device.put(np.eye(term.metric.shape[1], rank))
    predicted, parts = [], []
    for some in tiles(train, centres.shape[0], device):
        predicted.append(columns(train.rows[some, :]) @ duals)
        seen = term.view(train.rows[some, :], device)
        parts.append(xp.stack(list(term.gradients(seen, centres, duals, device, axes)), axis=1))
    left = to_host(train.targets_there @ mixing - xp.concat(predicted))
    gradients = xp.concat(parts)  # (samples, mixtures, directions)
    power = to_host(xp.sum(gradients * gradients, axis=(0, 1)))
    metric = term.metric.copy()
    if not power.max() > 0:
        return metric
    scale = device.put(units[:, None] / np.sqrt(power + _DAMPING * power.max()))
    rows = train.rows[:, term.start : term.stop]

    def forward(change: Array) -> Array:
        moved = device.put(rows @ device.put(change * scale, dtype_of(rows)), np.float64)
        return xp.sum(gradients * moved[:, None, :], axis=2)

    def backward(errors: Array) -> Array:
        pulls = device.put(xp.sum(gradients * errors[:, :, None], axis=1), dtype_of(rows))
        return device.put(rows.T @ pulls, np.float64) * scale

    direction = residual = backward(device.put(train.about_baselines(left)))
    change, size = xp.zeros_like(residual), xp.sum(residual * residual)
    for _ in range(_ITERATIONS):
        effect = forward(direction)
        length = size / (xp.sum(effect * effect) + 1e-300)
        change, residual = change + length * direction, residual - length * backward(effect)
        before, size = size, xp.sum(residual * residual)
        direction = residual + size / (before + 1e-300) * direction
    metric[:, :rank] += to_host(change * scale)
    return metric
