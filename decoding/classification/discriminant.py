"""Linear discriminant analysis for many channels and few samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

from decoding.likelihood.noise import whitener
from streams.errors import InputError
from streams.storage.records import storable

_MOST_CHANNELS, _FEWEST_CHANNELS, _STEP = 2000, 20, 3
_INNER_FOLDS = 3


@storable("discriminant")
@dataclass(frozen=True, eq=False)
class Discriminant:
    """Evidence for class k is y[channels] · weights[k] + offsets[k]. Classes are equally likely."""

    channels: NDArray[np.intp]
    weights: NDArray[np.float64]
    offsets: NDArray[np.float64]
    version: int = 0
    """Which version of the responses it reads."""

    def evidence(self, responses: NDArray[Any]) -> NDArray[np.float64]:
        """Log probabilities but for a constant, (samples, classes)."""
        return np.asarray(responses[:, self.channels] @ np.asarray(self.weights).T + self.offsets)

    def probabilities(self, responses: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(softmax(self.evidence(responses), axis=1))


def fit_discriminant(
    versions: Sequence[NDArray[Any]], classes: NDArray[np.intp], folds: NDArray[np.intp], count: int
) -> Discriminant:
    """The version, how many channels and how sure to be are chosen with whole `folds` held out.

    `versions` are the same (samples, channels), cleaned in different ways.
    `classes` run from 0 to `count` − 1. A class that does not occur is never chosen.
    """
    sizes = [min(versions[0].shape[1], _MOST_CHANNELS)]
    while sizes[-1] // _STEP >= _FEWEST_CHANNELS:
        sizes.append(sizes[-1] // _STEP)
    names, inner = np.unique(folds, return_inverse=True)
    inner = inner * min(_INNER_FOLDS, len(names)) // len(names)
    evidence = np.zeros((len(versions), len(sizes), len(classes), count))
    tested = np.zeros(len(classes), bool)
    for fold in range(inner.max() + 1):
        held = inner == fold
        known = np.unique(classes[~held])
        if len(known) > 1:
            tested |= held & np.isin(classes, known)
            for responses, gathered in zip(versions, evidence, strict=True):
                fits = _fits(responses[~held], classes[~held], count, sizes)
                gathered[:, held] = [each.evidence(responses[held]) for each in fits]
    best, sharpness = 0, 1.0
    if tested.any():
        trials = [_sharpness(each[tested], classes[tested]) for row in evidence for each in row]
        best = int(np.argmin([loss for loss, _ in trials]))
        sharpness = trials[best][1]
    version, size = divmod(best, len(sizes))
    (found,) = _fits(versions[version], classes, count, [sizes[size]])
    weights, offsets = sharpness * found.weights, sharpness * found.offsets
    return Discriminant(found.channels, weights, offsets, version)


def _fits(
    responses: NDArray[Any], classes: NDArray[np.intp], count: int, sizes: list[int]
) -> list[Discriminant]:
    """One for each number of channels, which are ranked by their F ratios."""
    members = classes == np.arange(count)[:, None]
    present = members.any(axis=1)
    means = members @ responses / np.maximum(members.sum(axis=1, keepdims=True), 1)
    residuals, centre = responses - means[classes], means[present].mean(axis=0)
    between, within = means[present].var(axis=0), np.mean(residuals**2, axis=0)
    varies = np.ptp(responses, axis=0) > 0
    ranked = np.argsort(-between / np.where(varies, between + within, np.inf), kind="stable")
    fits = []
    for size in sizes:
        kept = np.sort(ranked[: max(1, min(size, varies.sum()))])
        matrix = whitener(residuals[:, kept])
        centres = (means - centre)[:, kept] @ matrix * present[:, None]
        weights = centres @ matrix.T
        offsets = -np.sum(centres**2, axis=1) / 2 - weights @ centre[kept]
        fits.append(Discriminant(kept, weights, np.where(present, offsets, -np.inf)))
    return fits


def _sharpness(evidence: NDArray[np.float64], classes: NDArray[np.intp]) -> tuple[float, float]:
    """The least held-out log loss, and the factor on the evidence that gives it."""
    factors = np.geomspace(1e-3, 2, 23)
    weights, rows = 1 / np.bincount(classes)[classes], np.arange(len(classes))
    losses = [-weights @ log_softmax(f * evidence, axis=1)[rows, classes] for f in factors]
    return min(losses), float(factors[np.argmin(losses)])


def checked_classes(labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """The distinct labels, and each sample's place among them."""
    names, classes = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        raise InputError(f"classification needs two classes or more, but there is only {names}")
    return names, classes
