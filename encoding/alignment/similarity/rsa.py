"""Representational similarity analysis: dissimilarities between samples, and how two sets agree."""

import math
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from scipy.spatial.distance import squareform

from encoding.alignment.similarity.cka.measure import check_samples
from encoding.alignment.similarity.patterns import (
    Patterns,
    as_numbers,
    comparing_on,
    gram_tiles,
    survey,
)
from streams.compute.algebra import zeroed
from streams.compute.devices import HOST, Array, Device, to_host
from streams.compute.memory import memory_budget, with_room
from streams.compute.spool import spooled
from streams.errors import InputError
from streams.matrices import Values

Metric = Literal["correlation", "cosine", "euclidean"]
Correlation = Literal["spearman", "pearson", "kendall"]


def squared_distances(patterns: Patterns, budget: int) -> Values:
    """‖x − x′‖² of the prepared samples, for the pairs above the diagonal, row by row."""
    count = len(patterns)
    tiles = gram_tiles([patterns], budget, np.float64, reserved=14 * count**2)
    gram = None
    for rows, columns, (tile,) in tiles:
        gram = np.zeros((count, count)) if gram is None else gram  # once it is known to fit
        gram[rows, columns] = to_host(tile)
    assert gram is not None
    lengths = gram.diagonal().copy()
    gram *= -2
    gram += lengths
    gram += lengths[:, None]
    distances: Values = squareform(gram, checks=False)
    return np.maximum(distances, 0, out=distances)


def _dissimilarities(
    patterns: Patterns, metric: Metric, device: "str | Device", memory: str | float | None
) -> Values:
    if metric not in get_args(Metric):
        raise InputError(f"metric must be one of {get_args(Metric)}, not {metric!r}")
    with comparing_on(device, memory, [patterns]) as place:
        return _distances(replace(patterns, device=place), metric, memory_budget(memory, HOST))


def _distances(patterns: Patterns, metric: Metric, budget: int) -> Values:
    device, xp, found = patterns.device, patterns.device.xp, survey(patterns, budget)
    absent, first = ~found.present, int(found.present.argmax())

    def unit_length(piece: Array) -> Array:
        if metric == "correlation":
            # So that a flat pattern is exactly 0.
            piece -= xp.astype(piece[:, first : first + 1], xp.float64, copy=True)
            piece = zeroed(piece, absent, device, axis=1)
            piece -= xp.sum(piece, axis=1, keepdims=True) / int(found.present.sum())
        piece = zeroed(piece, absent, device, axis=1)
        lengths = xp.sqrt(xp.vecdot(piece, piece))[:, None]
        if not xp.all(lengths > 0):
            raise InputError(
                f"a sample of {patterns.name} is flat across its columns, and so has no {metric} "
                'distance; drop it, or pass metric="euclidean"'
            )
        piece /= lengths
        return piece

    prepare = found.centred if metric == "euclidean" else unit_length
    squares = squared_distances(replace(patterns, prepare=prepare), budget)
    # Between unit vectors, the squared distance is twice one less the cosine.
    return found.reach * np.sqrt(squares) if metric == "euclidean" else squares / 2


@spooled
def rdm(
    X: Any,
    metric: Metric = "correlation",
    *,
    device: "str | Device" = "auto",
    memory: str | float | None = None,
) -> Values:
    """The (samples, samples) dissimilarities of X: 1 − r, 1 − cosine, or the Euclidean distance.

    X is anything that `cka` takes.
    """
    matrix: Values = squareform(_dissimilarities(Patterns.of(X, "X"), metric, device, memory))
    return matrix


@spooled
def rsa(
    X: Any,
    Y: Any = None,
    *,
    dissimilarities: ArrayLike | None = None,
    metric: Metric = "correlation",
    method: Correlation = "spearman",
    device: "str | Device" = "auto",
    memory: str | float | None = None,
) -> float:
    """The correlation, over pairs of samples, between the dissimilarities of X and those of Y.

    Parameters
    ----------
    X, Y : (samples, ...)
        Anything that `cka` takes.
    dissimilarities
        In place of Y: a matrix as `compare_rdms` takes it.
    """
    if (Y is None) == (dissimilarities is None):
        raise InputError("give either Y, one row a sample, or dissimilarities=, a matrix of pairs")
    _check_method(method)
    x = Patterns.of(X, "X")
    if _is_rdm(x):
        raise InputError("X is a matrix of dissimilarities; compare two such with compare_rdms")
    if dissimilarities is None:
        y = Patterns.of(Y, "Y")
        check_samples(len(x), len(y), debiased=False)
        if _is_rdm(y):
            raise InputError("Y is a matrix of dissimilarities; pass it as dissimilarities=")
        dissimilarities = _dissimilarities(y, metric, device, memory)
    own = _dissimilarities(x, metric, device, memory)
    with comparing_on(device, memory, [x]) as place:
        return _agreement(own, dissimilarities, method, place)


def compare_rdms(first: ArrayLike, second: ArrayLike, method: Correlation = "spearman") -> float:
    """Spearman's ρ, Pearson's r or Kendall's τ-b between two matrices of dissimilarities.

    Each is symmetric, or has one triangle filled, or is the vector of SciPy's `pdist`. The
    diagonal, and pairs that are NaN in either, are left out.
    """
    _check_method(method)
    return _agreement(first, second, method, HOST)


def _agreement(first: ArrayLike, second: ArrayLike, method: Correlation, device: Device) -> float:
    a, b = _pairs(first), _pairs(second)
    if len(a) != len(b):
        raise InputError(
            f"the dissimilarities are of {_samples(a)} samples and of {_samples(b)}; both must be "
            "of the same samples, in the same order"
        )
    known = np.isfinite(a) & np.isfinite(b)
    a, b = a[known], b[known]
    if len(a) < 3 or not np.ptp(a) or not np.ptp(b):
        raise InputError("RSA needs three known pairs or more, whose dissimilarities differ")
    if method == "kendall":
        return float(stats.kendalltau(a, b).statistic)
    device = with_room(device, 8 * a.nbytes)
    xp, series = device.xp, []
    for values in map(device.put, (a, b)):
        values = _ranks(values, device) if method == "spearman" else values
        values = values - xp.mean(values)
        series.append(values / xp.sqrt(xp.vecdot(values, values)))
    return float(np.clip(float(xp.vecdot(*series)), -1, 1))


def _ranks(values: Array, device: Device) -> Array:
    """Up to a scale and a shift. Ties share the mean of their ranks."""
    if device.is_host:
        return np.asarray(stats.rankdata(values))
    xp = device.xp
    ordered = xp.sort(values, stable=False)
    below, through = (xp.searchsorted(ordered, values, side=side) for side in ("left", "right"))
    return xp.astype(below + through, xp.float64)


def _check_method(method: Correlation) -> None:
    if method not in get_args(Correlation):
        raise InputError(f"method must be one of {get_args(Correlation)}, not {method!r}")


def _samples(pairs: Values) -> int:
    return (1 + math.isqrt(1 + 8 * len(pairs))) // 2


def _is_rdm(patterns: Patterns) -> bool:
    if len(patterns) != patterns.width:
        return False
    side = min(len(patterns), 64)
    corner = patterns.read(0, side, np.float64)[:, :side]
    rounding = 1e-6 * np.abs(corner).max()
    return bool(np.abs(corner.diagonal()).max() < rounding > np.abs(corner - corner.T).max())


def _pairs(dissimilarities: ArrayLike) -> Values:
    values = np.squeeze(as_numbers(dissimilarities, "dissimilarities"))
    if values.ndim == 1 and _samples(values) * (_samples(values) - 1) == 2 * len(values):
        return values
    if values.ndim != 2 or values.shape[0] != values.shape[1]:
        raise InputError(
            "dissimilarities must be a square matrix, or the pairs above its diagonal, not an "
            f"array of shape {values.shape}; average several subjects' matrices first"
        )
    if np.allclose(values.diagonal(), 1) and np.nanmax(values) < 1 + 1e-6:
        raise InputError(
            "the matrix has ones on its diagonal and nothing larger, so it holds similarities; "
            "pass 1 - matrix"
        )
    upper: Values = squareform(values, checks=False)
    lower: Values = squareform(values.T, checks=False)
    for filled, other in ((upper, lower), (lower, upper)):
        if not np.nan_to_num(other).any():
            return filled
    if not np.allclose(upper, lower, 1e-4, 1e-6 * np.nanmax(np.abs(upper)), equal_nan=True):
        raise InputError("the matrix of dissimilarities is not symmetric; pass (D + D.T) / 2")
    return upper


def as_matrix_of_pairs(dissimilarities: ArrayLike, samples: int) -> Values:
    """Dissimilarities as a symmetric (samples, samples) matrix."""
    pairs = _pairs(dissimilarities)
    if _samples(pairs) != samples:
        raise InputError(f"the dissimilarities are of {_samples(pairs)} images, not of {samples}")
    matrix: Values = squareform(pairs, checks=False)
    return matrix
