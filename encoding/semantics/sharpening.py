"""Each component's tuning, fitted again with the small penalty that a whole component needs.

Ridge shrinks a channel's weights as far as its own noise demands, so that a rare category gets
little but the weights of those it appears with. A component pools thousands of channels, and its
time course t = Y c is nearly free of noise. No response has to be read to regress it on the
stimulus: at the ridge solution Xᵀy = XᵀX w + α w, where y lacks what the other bands explain.
"""

from collections.abc import Sequence

import numpy as np

from encoding.semantics.features import SharedFeatures
from encoding.semantics.training import TrainingData, times
from streams.compute.devices import Array, Device, add_up
from streams.matrices import Indices, Values

_PENALTIES = np.geomspace(1e-6, 10, 57)
"""As shares of the largest eigenvalue. Below these, rounding would count as signal."""


def normal_equations(
    training: TrainingData, channels: Indices, scores: Values, axes: Values, device: Device
) -> tuple[Values, Values]:
    """ZᵀZ and Zᵀt, where Z is the features at the mixture of lags that suits the components.

    `axes` are the components in the model's own features. `scores` are (channels, components),
    followed by any other maps whose time courses are to be kept out of t.
    """
    subject, count = training.subject, axes.shape[1]
    loadings = np.column_stack([scores, np.ones(len(scores))])
    mixture = np.linalg.pinv(loadings * np.sqrt(subject.merit[channels, None]))[:count]
    weights, residual = _pooled(training, channels, mixture / training.spread()[channels], device)

    def fitted(terms: list[Array], device: Device) -> Array:
        pairs = zip(terms, weights, strict=True)
        return add_up(times(term, each, device) for term, each in pairs)

    def along_axes(terms: list[Array], device: Device) -> Array:
        courses = [times(term, axes, device) for term in terms]
        return device.xp.concat([*courses, fitted(terms, device)], axis=1)

    small = training.scatter(along_axes, device).reshape(len(weights) + 1, count, -1, count)
    small = np.einsum("akbk->ab", small)
    crossed = small[:-1, -1] + np.einsum("fk,afk->a", axes, residual)
    course = np.linalg.lstsq(small[:-1, :-1], crossed, rcond=1e-4)[0]

    def delayed(terms: list[Array], device: Device) -> Array:
        columns = sum(share * term for share, term in zip(course.tolist(), terms, strict=True))
        return device.xp.concat([columns, fitted(terms, device)], axis=1)

    large = training.scatter(delayed, device)
    return large[:-count, :-count], large[:-count, -count:] + np.tensordot(course, residual, 1)


def sharpened(
    trainings: Sequence[TrainingData],
    chosen: Sequence[Indices],
    scores: Sequence[Values],
    features: SharedFeatures,
    axes: Values,
    device: Device,
) -> Values:
    """(features, components) in the space's units, from all the subjects' equations together."""
    gram, crossed = np.zeros((len(axes), len(axes))), np.zeros_like(axes)
    for training, channels, own in zip(trainings, chosen, scores, strict=True):
        places = features.places(training.subject)
        known = np.flatnonzero(places >= 0)
        theirs, scale = places[known], features.scale[known, None]
        raw = np.zeros((training.subject.space.band.width, axes.shape[1]))
        raw[theirs] = axes[known] / scale
        left, right = normal_equations(training, channels, own, raw, device)
        # One mixture of lags serves all the components, and may run against the course of one.
        right = right * np.where((raw * right).sum(axis=0) < 0, -1, 1)
        gram[np.ix_(known, known)] += left[np.ix_(theirs, theirs)] / scale / scale.T
        crossed[known] += right[theirs] / scale
    values, vectors = np.linalg.eigh(gram)
    kept = values > _PENALTIES[0] * values[-1]
    values, vectors = values[kept], vectors[:, kept]
    crossed = vectors.T @ crossed
    return np.asarray(vectors @ (crossed / (values[:, None] + _likeliest(values, crossed))))


def _likeliest(values: Values, crossed: Values) -> Values:
    """For each component the penalty α of most evidence, given Zᵀt ~ N(0, τ² λ (λ + α))."""
    penalties = _PENALTIES * values[-1]
    variance = values * (values + penalties[:, None])
    misfit = np.log(np.maximum((1 / variance) @ crossed**2, 1e-300))
    return np.asarray(penalties[(misfit + np.log(variance).mean(axis=1)[:, None]).argmin(axis=0)])


def _pooled(
    training: TrainingData, channels: Indices, mixture: Values, device: Device
) -> tuple[Values, Values]:
    """w and α w for mixtures of channels, each (terms, features, mixtures)."""
    subject = training.subject
    weights, pulls = np.split(
        subject.solution.mixed(subject.index, channels, mixture, device), 2, 2
    )
    return weights, pulls * np.nan_to_num(subject.scale, posinf=0)[:, None] ** 2
