"""The weak learner, an inhomogeneous polynomial kernel network, and its gradient.

    f(x) = Σ_j Σ_k a_kj He_k(w_j · x) / k!,  k = 1 … order

Each unit is a polynomial of one projection, and so a sum of kernels (w_j · x + b)^order that share
w_j. Hermite polynomials keep the powers from competing. The w_j are products of thin matrices,

    W = units · temporal · spatial,

which leaves far fewer numbers to learn, and lets weight decay remove whole directions of noise.
Every array has a leading axis of targets, and samples come last.
"""

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.polynomial import hermite_e
from numpy.typing import NDArray

from encoding.solvers.boosting_samples import Batch, Samples
from encoding.solvers.lagged import Band
from streams.devices import Array, Device, to_host

Parameters = dict[str, Array]

_LAG_FLOOR = 0.1


def monomials(order: int) -> NDArray[np.float64]:
    """(powers, Hermite polynomials), from 1 to `order`. Constants go to the intercept."""
    matrix = np.zeros((order, order))
    for k in range(1, order + 1):
        matrix[:k, k - 1] = hermite_e.herme2poly([0] * k + [1])[1:] / math.factorial(k)
    return matrix


@dataclass(frozen=True, eq=False)
class _Path:
    """How one band reaches the units."""

    band: Band
    width: int
    filters: int
    """Spatial filters. With none, the whitened features go straight to the lags."""
    to_terms: NDArray[np.float64]
    """(terms, terms): whitens over time."""
    to_lags: Array
    """(lags, terms), the last lag first, as the rows lie."""


@dataclass(frozen=True, eq=False)
class _Pass:
    """What the backward pass needs of the forward one."""

    lagged: list[tuple[Array, Array]]
    """For each band, its weights by lag and what they multiply."""
    narrow: Array
    powers: list[Array]
    outputs: Array
    values: Array


class Network:
    """The shapes and the arithmetic. The parameters are passed in."""

    def __init__(self, samples: Samples, widths: list[int], units: int) -> None:
        self.device: Device = samples.design.resources.device
        self.units, self.narrow, self.overhang = units, max(1, units // 2), samples.overhang
        bands = samples.design.bands
        self.timeless = len(bands) == 1 and bands[0].basis is None and not self.overhang
        self.paths = []
        for index, (band, width) in enumerate(zip(bands, widths, strict=True)):
            basis = np.eye(band.n_lags) if band.basis is None else np.asarray(band.basis)
            to_terms = _inverse_root(basis.T @ _lag_correlations(samples, index) @ basis)
            to_lags = self.device.put((basis @ to_terms)[::-1].copy(), np.float32)
            filters = self.narrow if self.timeless or width > units else 0
            self.paths.append(_Path(band, width, filters, to_terms, to_lags))

    def random(self, generator: np.random.Generator, scale: float) -> Parameters:
        """One target's layers, without outputs. `scale` is about the spread of a unit's drive."""
        shapes: dict[str, tuple[tuple[int, ...], float]] = {}
        for index, path in enumerate(self.paths):
            if path.filters:
                shapes[f"spatial {index}"] = ((path.filters, path.width), scale)
            if not self.timeless:
                shape = (self.narrow, path.band.n_terms, path.filters or path.width)
                shapes[f"temporal {index}"] = (shape, 1.0 if path.filters else scale)
        shapes["units"] = ((self.units, self.narrow), 1.0)
        return {
            name: generator.normal(0, size / math.sqrt(math.prod(shape[1:])), (1, *shape))
            for name, (shape, size) in shapes.items()
        }

    def forward(self, layers: Parameters, batch: Batch, hermite: Array) -> _Pass:
        xp, count = self.device.xp, len(batch.rows)
        targets, lagged, parts = layers["units"].shape[0], [], []
        for index, (path, frames) in enumerate(zip(self.paths, batch.frames, strict=True)):
            if path.filters:
                stacked = xp.reshape(layers[f"spatial {index}"], (-1, path.width))
                filtered = xp.reshape(stacked @ frames.T, (targets, path.filters, -1))
            else:
                filtered = xp.reshape(xp.reshape(frames.T, (-1,)), (1, path.width, -1))
            if self.timeless:
                parts.append(filtered)
                continue
            shifts = [filtered[..., lag : lag + count] for lag in range(path.band.n_lags)]
            weights = path.to_lags @ layers[f"temporal {index}"]
            lagged.append(
                (xp.reshape(weights, (targets, self.narrow, -1)), xp.concat(shifts, axis=1))
            )
            parts.append(lagged[-1][0] @ lagged[-1][1])
        narrow = sum(parts[1:], parts[0])
        powers, outputs = [layers["units"] @ narrow], hermite @ layers["outputs"]
        values = outputs[:, :1, :] @ powers[0]
        for k in range(1, outputs.shape[1]):
            powers.append(powers[-1] * powers[0])
            values += outputs[:, k : k + 1, :] @ powers[k]
        return _Pass(lagged, narrow, powers, outputs, values[:, 0, :])

    def backward(
        self, layers: Parameters, batch: Batch, hermite: Array, seen: _Pass, errors: Array
    ) -> Parameters:
        """The gradient of Σ errors · f, for `errors` of (targets, samples)."""
        xp, (targets, count) = self.device.xp, errors.shape
        errors = errors[:, None, :]
        by_power = xp.concat([errors @ power.mT for power in seen.powers], axis=1)
        slopes = seen.outputs[:, 0, :, None]
        for k, power in enumerate(seen.powers[:-1], 1):
            slopes = slopes + ((k + 1) * seen.outputs[:, k, :, None]) * power
        slopes = slopes * errors
        gradient = {"outputs": hermite.T @ by_power, "units": slopes @ seen.narrow.mT}
        at_narrow = layers["units"].mT @ slopes
        for index, (path, frames) in enumerate(zip(self.paths, batch.frames, strict=True)):
            at_filters = at_narrow
            if not self.timeless:
                weights, lagged = seen.lagged[index]
                shape = (targets, self.narrow, path.band.n_lags, -1)
                by_lag = xp.reshape(at_narrow @ lagged.mT, shape)
                gradient[f"temporal {index}"] = path.to_lags.T @ by_lag
                if not path.filters:
                    continue
                at_lags = xp.reshape(weights.mT @ at_narrow, (targets, -1, path.filters, count))
                at_filters = self.device.zeros((targets, path.filters, frames.shape[0]), np.float32)
                for lag in range(path.band.n_lags):
                    at_filters[..., lag : lag + count] += at_lags[:, lag, ...]
            stacked = xp.reshape(at_filters, (-1, frames.shape[0])) @ frames
            gradient[f"spatial {index}"] = xp.reshape(stacked, (targets, path.filters, -1))
        return gradient

    def unfactored(
        self, layers: dict[str, NDArray[np.float32]]
    ) -> tuple[list[NDArray[np.float32]], NDArray[np.float64]]:
        """One target's filters on each band's whitened frames, and the units' weights on them.

        The weights' columns go by band, by term and by filter.
        """
        units = layers["units"].astype(np.float64)
        if self.timeless:
            return [layers["spatial 0"]], units
        filters, weights = [], []
        for index, path in enumerate(self.paths):
            own = layers.get(f"spatial {index}")
            filters.append(np.eye(path.width, dtype=np.float32) if own is None else own)
            by_term = path.to_terms @ layers[f"temporal {index}"]
            weights.append(units @ by_term.reshape(self.narrow, -1))
        return filters, np.hstack(weights)


def _lag_correlations(samples: Samples, index: int) -> NDArray[np.float64]:
    """(lags, lags), averaged over a band's whitened features."""
    lags = np.arange(samples.design.bands[index].n_lags)
    stride = max(1, len(samples.segments) // (8 * samples.per_batch))
    sums = np.zeros(len(lags))
    for batch in islice(samples.in_order(samples.segments[::stride]), 8):
        frames = to_host(batch.frames[index])
        start = frames[: len(batch.rows)] * batch.inside[:, None]
        sums += [np.vdot(start, frames[lag : lag + len(start)]) for lag in lags]
    return sums[np.abs(lags[:, None] - lags)] if sums[0] > 0 else np.eye(len(lags))


def _inverse_root(covariance: NDArray[np.float64]) -> NDArray[np.float64]:
    sizes, vectors = np.linalg.eigh(covariance / covariance.diagonal().mean())
    gains = np.sqrt((1 + _LAG_FLOOR) / (np.maximum(sizes, 0) + _LAG_FLOOR))
    return np.asarray((vectors * gains) @ vectors.T)
