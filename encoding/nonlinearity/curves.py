"""Monotone curves of straight pieces, one a channel, and their least-squares fit.

    g(z) = level + Σ_k slope_k · ramp_k(z),  slope_k ≥ 0

Ramp k rises with z between knots k and k + 1, and is flat elsewhere. The first and the last go on
beyond the knots. Changes of slope are penalised, as much as the folds favour.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.matrices import Flags, Values
from streams.storage.records import storable

_QUANTILES = 0, 0.02, 0.1, 0.25, 0.42, 0.58, 0.73, 0.85, 0.93, 0.975, 0.993, 1
KNOTS = len(_QUANTILES)
_BENDS = 1e-4, 0.03, 0.1, 0.3, 1.0  # the usual change of slope at a knot; the first makes a line
_EVIDENCE = 4.0  # noise variances by which a curve must beat a line on held-out folds
_PINNED = 1e9  # times the largest sum of squares: a penalty that holds a slope at zero


@storable("output curves")
@dataclass(frozen=True, eq=False)
class Curves:
    """`knots` and the `values` at them are (channels, knots). No value falls below its `floor`."""

    knots: Values
    values: Values
    floor: Values
    means: Values
    """Of the training responses."""
    bent: Flags
    """The channels whose curve is more than their prediction as it was."""

    def of_channels(self, columns: Any) -> "Curves":
        return Curves(*(np.asarray(each)[columns] for each in vars(self).values()))

    def __call__(self, predicted: NDArray[Any]) -> NDArray[Any]:
        """For (samples, channels)."""
        slopes, starts = self._pieces(predicted)
        curved = np.where(self.bent, starts + slopes * predicted, predicted)
        return np.asarray(np.maximum(curved, self.floor), predicted.dtype)

    def slopes(self, predicted: NDArray[Any]) -> Values:
        return np.where(self.bent, self._pieces(predicted)[0], 1.0)

    def _pieces(self, predicted: NDArray[Any]) -> tuple[Values, Values]:
        """The slope of each prediction's piece, and that piece's value at zero."""
        slopes = np.diff(self.values) / np.diff(self.knots)
        starts = self.values[:, :-1] - slopes * self.knots[:, :-1]
        piece = np.zeros(predicted.shape, np.int8)
        for knot in self.knots.T[1:-1].astype(predicted.dtype):
            piece += predicted > knot
        places = piece + slopes.shape[1] * np.arange(len(slopes))
        return slopes.take(places), starts.take(places)


def knots_among(predicted: NDArray[Any]) -> Values:
    """(channels, knots), strictly rising, from a sample of predictions."""
    known = np.isfinite(predicted).all(axis=0)
    knots = np.quantile(np.where(known, predicted, 0).astype(np.float64), _QUANTILES, axis=0).T
    span = knots[:, -1:] - knots[:, :1]
    span = np.where(span > 1e-6 * np.abs(knots[:, :1]), span, 1 + np.abs(knots[:, :1]))
    # Predictions of a few kinds of event would otherwise put several knots in one place.
    return np.asarray(0.9 * knots + 0.1 * (knots[:, :1] + span * np.linspace(0, 1, KNOTS)))


def products(knots: Values, predicted: NDArray[Any], measured: Values, used: Flags) -> Values:
    """Of the ramps, the response and 1 with each other: (channels, knots + 1, knots + 1)."""
    terms = np.empty((len(knots), KNOTS + 1, len(predicted)))
    low, high = np.zeros((len(knots), KNOTS - 1, 1)), np.diff(knots)[:, :, None]
    low[:, 0], high[:, -1] = -np.inf, np.inf
    ramps = terms[:, :-2]
    np.subtract(np.where(used, predicted, 0).T[:, None], knots[:, :-1, None], out=ramps)
    np.clip(ramps, low, high, out=ramps)
    terms[:, -2], terms[:, -1] = np.where(used, measured, 0).T, 1
    if not used.all():
        terms *= used.T[:, None]
    return terms @ terms.transpose(0, 2, 1)


def about_means(sums: Values) -> Values:
    """`products` of the ramps and the response, with a baseline taken out of each."""
    counts = np.maximum(sums[:, -1:, -1:], 1)
    return np.asarray(sums[:, :-1, :-1] - sums[:, :-1, -1:] * sums[:, -1:, :-1] / counts)


def fit_curves(knots: Values, folds: Values, totals: Values, floor_share: float | None) -> Curves:
    """From each fold's products `about_means`, and the `totals` of the terms over all folds.

    With `floor_share`, a curve stays above that share of its channel's mean.
    """
    whole, counts = folds.sum(axis=0), np.maximum(totals[:, -1], 1)
    noise = whole[:, -1, -1] / counts
    errors = np.array(
        [sum(_error(own, _slopes(whole - own, noise / b**2)) for own in folds) for b in _BENDS]
    )
    slopes = _slopes(whole, noise / np.take(_BENDS, errors.argmin(axis=0)) ** 2)
    bent = (errors[0] - errors.min(axis=0) > _EVIDENCE * errors[0] / counts) & slopes.any(axis=1)
    mean = totals[:, -2] / counts
    level = mean - np.sum(slopes * totals[:, :-2], axis=1) / counts
    values = level[:, None] + np.pad(np.cumsum(slopes * np.diff(knots), axis=1), ((0, 0), (1, 0)))
    floor = np.full(len(mean), -np.inf)
    if floor_share is not None:
        # A unit whose spikes all lie in one fold is predicted only where it has none.
        fired = mean > 1e-9 * np.abs(knots[:, KNOTS // 2])
        floor, bent = floor_share * mean * fired, bent & fired
    return Curves(knots, np.where(bent[:, None], values, knots), floor, mean, bent)


def _error(sums: Values, slopes: Values) -> Values:
    weights = np.pad(slopes, ((0, 0), (0, 1)), constant_values=-1)
    return np.asarray(np.einsum("ci,cij,cj->c", weights, sums, weights))


def _slopes(sums: Values, penalties: Values) -> Values:
    """Penalised least squares. Slopes that would fall are held at zero, and the rest refitted."""
    changes, unit = np.diff(np.eye(KNOTS - 1), axis=0), np.eye(KNOTS - 1)
    gram = sums[:, :-1, :-1] + penalties[:, None, None] * (changes.T @ changes)
    size = np.abs(gram).max(axis=(1, 2), keepdims=True)
    size[size == 0] = 1
    slopes, flat = np.zeros(gram.shape[:2]), np.zeros(gram.shape[:2], bool)
    active = np.arange(len(gram))
    while len(active):
        extra = size[active] * unit * (1e-13 + _PINNED * flat[active, None])
        found = np.linalg.solve(gram[active] + extra, sums[active, :-1, -1:])[..., 0]
        slopes[active] = np.where(flat[active], 0, found)
        active = active[slopes[active].min(axis=1) < 0]
        flat[active, slopes[active].argmin(axis=1)] = True
    return slopes
