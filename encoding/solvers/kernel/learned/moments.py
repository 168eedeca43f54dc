"""Directions from the response-weighted moments of the features.

With x whitened and y centred, b = Σ y x / n and H = Σ y x xᵀ / n vanish along any direction that
the response ignores. The leading eigenvectors of Σ (H² + b bᵀ), over the targets, span the others.
"""

import numpy as np

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Shape
from encoding.solvers.kernel.learned.sample import Sample, drawn
from streams.compute.algebra import eigh
from streams.compute.devices import to_host
from streams.matrices import Indices, Values

MOST_RANK = 40
_ALWAYS, _WIDEST, _SAMPLES_A_COLUMN = 512, 4096, 10
_MOST_SAMPLES, _MOST_MIXTURES, _MOST_ENTRIES = 2**19, 8, 2**23
# Of the mean variance. Whitening stops there, or it would fill weak directions with noise.
_DAMPING = 0.1


def sizes(shape: Shape) -> tuple[int, int]:
    """The samples that are summed, and the mixtures of targets that get an H: none if wide."""
    width = shape.columns
    if width > _ALWAYS and not width <= min(_WIDEST, shape.samples // _SAMPLES_A_COLUMN):
        return 0, 0
    mixtures = min(shape.targets, _MOST_MIXTURES, max(1, _MOST_ENTRIES // width**2))
    return min(shape.samples, _MOST_SAMPLES), mixtures


def directions(
    design: LazyDesign, shape: Shape, train: Indices, which: slice, sample: Sample, units: Values
) -> tuple[Values, Values]:
    """Descending eigenvalues, and as many directions, (columns, directions). There may be none.

    They come from the samples at `train`, with the columns multiplied by `units`.
    """
    device, xp, width = sample.device, sample.device.xp, shape.columns
    (count, mixtures), targets = sizes(shape), sample.train.targets
    if not (mixtures := min(mixtures, targets.shape[1])):
        return np.zeros(0), np.zeros((width, 0))
    if count < len(train):
        train = np.sort(np.random.default_rng(design.plan.seed).choice(train, count, replace=False))
    # A few principal components of the targets hold the directions of many.
    mixing = np.linalg.eigh(targets.T @ targets)[1][:, -mixtures:] / sample.spreads[:, None]
    scale = device.put(units, design.dtype)
    # The first of each list has a weight of 1 for every sample, and so is of the features alone.
    second = [device.zeros((width, width), np.float64) for _ in range(1 + mixtures)]
    first, totals = device.zeros((1 + mixtures, width), np.float64), np.zeros(1 + mixtures)
    for rows, responses in drawn(design, train, which):
        weights = np.column_stack([np.ones(len(responses)), responses @ mixing])
        totals += weights.sum(axis=0)
        rows, there = rows * scale, device.put(weights, design.dtype)
        first += xp.astype(there.T @ rows, xp.float64)
        for index, total in enumerate(second):
            weighted = rows * there[:, index : index + 1] if index else rows
            total += xp.astype(weighted.T @ rows, xp.float64)
    means = totals / len(train)
    first /= len(train)
    mean, square = first[:1, :], second.pop(0) / len(train)
    values, axes = eigh(square - mean.T @ mean, device)
    if not values.sum() > 0:
        return np.zeros(0), np.zeros((width, 0))
    whitening = axes * device.put((values.clip(0) + _DAMPING * values.mean())[:, None] ** -0.5)
    slopes = first[1:, :] - device.put(means[1:, None]) * mean
    metric = (white := slopes @ whitening.T).T @ white
    for index, level in enumerate(means[1:].tolist()):
        shift = mean.T @ slopes[index : index + 1, :]
        curvature = second.pop(0) / len(train) - level * square - shift - shift.T
        curvature = whitening @ curvature @ whitening.T
        metric += curvature @ curvature.T
    values, vectors = eigh(metric, device)
    rank = min(MOST_RANK + 1, width)
    leading = to_host(vectors[width - rank :, :] @ whitening)[::-1]
    return values[::-1][:rank].clip(0), (leading * units).T


def metric_of_rank(values: Values, axes: Values, rank: int) -> Values:
    """Each direction is scaled by the fourth root of its eigenvalue above the next one left out."""
    floor = values[rank] if rank < len(values) else 0.0
    return np.asarray(axes[:, :rank] * (values[:rank] - floor) ** 0.25)
