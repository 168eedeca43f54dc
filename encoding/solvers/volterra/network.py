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
from functools import lru_cache, partial

import numpy as np
from numpy.polynomial import hermite_e
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.solvers.volterra.samples import Batch, RowLayout, Samples
from streams.compute.devices import Array, Device, add_up, to_host
from streams.sources import spans

Parameters = dict[str, Array]

_LAG_FLOOR = 0.1
_POWER_COST = 100  # a unit's elementwise work for each power, in operations of a matrix product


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
    multiplied_out: bool
    """Whether temporal · spatial is formed first: one large product, not several thin ones."""
    to_terms: NDArray[np.float64]
    """(terms, terms): whitens over time, unless the samples have gains that undo whitening."""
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
    """(targets, 2 × powers, units): of the polynomials, and then of their derivatives."""
    values: Array


def _multiplies_out(width: int, units: int) -> bool:
    return width < 2 * units  # where the two ways take the same time


def batch_bytes(layout: RowLayout, widths: list[int], units: int, order: int, targets: int) -> int:
    """The most that one batch holds on its way forward and back."""
    columns = targets * units * (order + 4.0)
    for band, width in zip(layout.bands, widths, strict=True):
        lagged = width + 2 if _multiplies_out(width, units) else targets * units
        columns += band.n_lags * lagged + 2 * width * (1 + layout.overhang / layout.segment)
    weights = sum(widths) + (layout.overhang + 2) * units * len(widths)
    return int(4 * layout.largest_batch * columns) + 32 * targets * units * weights


def sample_operations(bands: list[Band], widths: list[int], units: int, order: int) -> float:
    """What one sample of one target costs, forward and back."""
    columns = float(units)
    for band, width in zip(bands, widths, strict=True):
        multiplied_out = _multiplies_out(width, units)
        columns += band.n_lags * width if multiplied_out else width + band.n_lags * units / 2
    return units * (3 * columns + _POWER_COST * order)


class VolterraNetwork:
    """The shapes and the arithmetic. The parameters are passed in."""

    def __init__(self, samples: Samples, units: int, order: int) -> None:
        self.device: Device = samples.device
        self._windows = lru_cache(maxsize=8)(partial(_windows, self.device))
        self._hermite = {}
        for k in range(2, order + 1):
            both = np.vstack([monomials(k), np.arange(1, k + 1)[:, None] * monomials(k)])
            self._hermite[k] = self.device.put(both, np.float32)
        self.units, self.narrow, self.overhang = units, max(1, units // 2), samples.overhang
        bands = samples.design.bands
        self.timeless = len(bands) == 1 and bands[0].basis is None and not self.overhang
        self.paths = []
        for index, (band, width) in enumerate(zip(bands, samples.widths, strict=True)):
            basis = np.eye(band.n_lags) if band.basis is None else np.asarray(band.basis)
            to_terms = np.eye(basis.shape[1])
            if samples.gains is None:
                to_terms = _inverse_root(basis.T @ _lag_correlations(samples, index) @ basis)
            to_lags = self.device.put((basis @ to_terms)[::-1].copy(), np.float32)
            filters = self.narrow if self.timeless or width > units else 0
            self.paths.append(
                _Path(band, width, filters, _multiplies_out(width, units), to_terms, to_lags)
            )

    def widest(self, targets: int) -> int:
        """Numbers for each sample, in the largest array on its way forward."""
        lagged = [
            path.band.n_lags * (path.width if path.multiplied_out else targets * self.narrow)
            for path in self.paths
        ]
        return max(targets * self.units, *lagged, *(2 * path.width for path in self.paths))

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

    def forward(self, layers: Parameters, batch: Batch) -> _Pass:
        xp, targets, lagged, parts = self.device.xp, layers["units"].shape[0], [], []
        for index, (path, frames) in enumerate(zip(self.paths, batch.frames, strict=True)):
            spatial = f"spatial {index}"
            if self.timeless:
                parts.append(self._filtered(layers[spatial], frames))
                continue
            weights = path.to_lags @ layers[f"temporal {index}"]
            weights = xp.reshape(weights, (targets, self.narrow * path.band.n_lags, -1))
            if path.multiplied_out:
                windows = self._windows(batch.size, batch.segments, path.band.n_lags)
                inputs = xp.reshape(xp.take(frames, windows, axis=0), (batch.size, -1))
                filters = weights @ layers[spatial] if path.filters else weights
                parts.append(self._filtered(filters, inputs))
            else:
                filtered = self._filtered(layers[spatial], frames)
                inputs = xp.concat(
                    [filtered[..., lag] for lag in batch.lags(path.band.n_lags)], axis=1
                )
                parts.append(xp.reshape(weights, (targets, self.narrow, -1)) @ inputs)
            lagged.append((weights, inputs))
        narrow, order = add_up(parts), layers["outputs"].shape[1]
        powers, outputs = [layers["units"] @ narrow], layers["outputs"]
        if order > 1:  # a line is its own Hermite polynomial, and its slope
            outputs = self._hermite[order] @ outputs
        for _ in range(1, order):
            powers.append(powers[-1] * powers[0])
        return _Pass(lagged, narrow, powers, outputs, self._read_out(powers, outputs))

    def _read_out(self, powers: list[Array], outputs: Array) -> Array:
        """(targets, samples)."""
        values = outputs[:, :1, :] @ powers[0]
        for k in range(1, len(powers)):
            values += outputs[:, k : k + 1, :] @ powers[k]
        return values[:, 0, :]

    def _read_back(self, seen: _Pass, errors: Array) -> tuple[list[Array], Array]:
        """The gradient at the outputs of each power, and that at the units' drives."""
        errors, order = errors[:, None, :], len(seen.powers)
        # By Horner's rule, in one array.
        slopes = seen.outputs[:, -1, :, None] * (seen.powers[0] if order > 1 else errors)
        for k in range(order - 2, -1, -1):
            slopes += seen.outputs[:, order + k, :, None]
            slopes *= seen.powers[0] if k else errors
        return [(power @ errors.mT).mT for power in seen.powers], slopes

    def backward(self, layers: Parameters, batch: Batch, seen: _Pass, errors: Array) -> Parameters:
        """The gradient of Σ errors · f, for `errors` of (targets, samples)."""
        xp, targets, count = self.device.xp, layers["units"].shape[0], errors.shape[1]
        (by_power, slopes), order = self._read_back(seen, errors), len(seen.powers)
        at_outputs = by_power[0]
        if order > 1:
            at_outputs = self._hermite[order][:order, :].T @ xp.concat(by_power, axis=1)
        gradient = {"outputs": at_outputs, "units": slopes @ seen.narrow.mT}
        at_narrow = layers["units"].mT @ slopes
        for index, (path, frames) in enumerate(zip(self.paths, batch.frames, strict=True)):
            spatial = f"spatial {index}"
            if self.timeless:
                gradient[spatial] = self._at_filters(at_narrow, frames)
                continue
            weights, inputs = seen.lagged[index]
            if not path.multiplied_out:
                by_lag = at_narrow @ inputs.mT
                at_lags = xp.reshape(weights, (targets, self.narrow, -1)).mT @ at_narrow
                at_lags = xp.reshape(at_lags, (targets, -1, path.filters, count))
                spread = self.device.zeros((targets, path.filters, frames.shape[0]), np.float32)
                for place, lag in enumerate(batch.lags(path.band.n_lags)):
                    spread[..., lag] += at_lags[:, place, ...]
                gradient[spatial] = self._at_filters(spread, frames)
            else:
                by_lag = xp.reshape(self._at_filters(at_narrow, inputs), (targets, -1, path.width))
                if path.filters:
                    gradient[spatial], by_lag = weights.mT @ by_lag, by_lag @ layers[spatial].mT
            by_lag = xp.reshape(by_lag, (targets, self.narrow, path.band.n_lags, -1))
            gradient[f"temporal {index}"] = path.to_lags.T @ by_lag
        return gradient

    def _filtered(self, filters: Array, inputs: Array) -> Array:
        """(targets, narrow, samples), in one product, from `inputs` of (samples, columns)."""
        xp = self.device.xp
        stacked = xp.reshape(filters, (-1, inputs.shape[1])) @ inputs.T
        return xp.reshape(stacked, (filters.shape[0], self.narrow, -1))

    def _at_filters(self, slopes: Array, inputs: Array) -> Array:
        """The gradient at the filters of `_filtered`, from that at its result."""
        xp = self.device.xp
        stacked = xp.reshape(slopes, (-1, inputs.shape[0])) @ inputs
        return xp.reshape(stacked, (slopes.shape[0], self.narrow, -1))

    def from_tempered(self, layers: Parameters, gains: list[Array]) -> Parameters:
        """The same networks, from `layers` on the host that saw the frames times `gains`."""
        found = dict(layers)
        for index, (path, own) in enumerate(zip(self.paths, gains, strict=True)):
            temporal = f"temporal {index}"
            first = f"spatial {index}" if path.filters else temporal
            found[first] = own * found[first]
            if not self.timeless:
                found[temporal] = np.linalg.solve(path.to_terms, found[temporal])
        return {name: each.astype(np.float32) for name, each in found.items()}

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

    def factored(self, filters: list[Array], weights: list[Array]) -> Parameters:
        """The inverse, as one target's layers of like sizes, without outputs.

        Each band has `filters`, in any number, and `weights` of (units, terms, filters).
        """
        layers, mixes = {}, []
        for index, (path, own, mix) in enumerate(zip(self.paths, filters, weights, strict=True)):
            if path.filters:
                axes, sizes = np.linalg.qr(own.T.astype(np.float64))
                share = 1 / 2 if self.timeless else 1 / 3
                mix, inner = _split(mix.reshape(-1, len(own)) @ sizes.T, path.filters, share)
                layers[f"spatial {index}"] = inner @ axes.T
            else:
                mix = mix @ own
            mix = mix.reshape(self.units, path.band.n_terms, -1)
            mixes.append(np.linalg.solve(path.to_terms, mix).reshape(self.units, -1))
        layers["units"] = np.hstack(mixes)
        if not self.timeless:
            layers["units"], temporal = _split(layers["units"], self.narrow, 1 / 2)
            parts = np.split(temporal, np.cumsum([each.shape[1] for each in mixes])[:-1], axis=1)
            layers |= {f"temporal {index}": part for index, part in enumerate(parts)}
        usual = self.random(np.random.default_rng(0), 0)
        return {name: layers[name].reshape(each.shape) for name, each in usual.items()}


class SharedNetwork(VolterraNetwork):
    """One set of units that all the targets read out.

    The layers' leading axis has length 1, and the outputs are (1, order, targets × units).
    """

    def widest(self, targets: int) -> int:
        return max(targets, super().widest(1))

    def _by_target(self, outputs: Array) -> Array:
        return self.device.xp.reshape(outputs, (outputs.shape[1], -1, self.units))

    def _read_out(self, powers: list[Array], outputs: Array) -> Array:
        outputs = self._by_target(outputs)
        return add_up(outputs[k, ...] @ power[0, ...] for k, power in enumerate(powers))

    def _read_back(self, seen: _Pass, errors: Array) -> tuple[list[Array], Array]:
        xp, order, outputs = self.device.xp, len(seen.powers), self._by_target(seen.outputs)
        pulls = outputs[-order:, ...].mT @ errors
        slopes = pulls[:1, ...]
        for k in range(1, order):
            slopes += pulls[k : k + 1, ...] * seen.powers[k - 1]
        return [xp.reshape(errors @ power.mT, (1, 1, -1)) for power in seen.powers], slopes


def _split(matrix: Array, rank: int, share: float) -> tuple[Array, Array]:
    """Two factors with `rank` between them. The second has this `share` of each singular value."""
    left, sizes, right = np.linalg.svd(matrix, full_matrices=False)
    missing = max(0, rank - len(sizes))
    left, right = (left * sizes ** (1 - share))[:, :rank], (sizes[:, None] ** share * right)[:rank]
    return np.pad(left, ((0, 0), (0, missing))), np.pad(right, ((0, missing), (0, 0)))


def _windows(device: Device, samples: int, step: int, lags: int) -> Array:
    """The frames of `Batch.lags`, sample by sample."""
    places = device.xp.cumulative_sum(device.zeros((samples,), np.int64) + 1) - 1
    return device.xp.reshape(places[:, None] + device.put(step * np.arange(lags)), (-1,))


def _lag_correlations(samples: Samples, index: int) -> NDArray[np.float64]:
    """(lags, lags), averaged over a band's whitened features."""
    lags, xp = np.arange(samples.design.bands[index].n_lags), samples.device.xp
    if len(lags) == 1:
        return np.eye(1)
    stride = max(1, len(samples.segments) // (8 * samples.per_batch))
    chosen, parts = samples.segments[::stride][: 8 * samples.per_batch], []
    for first, last in spans(0, len(chosen), samples.per_batch):
        (batch,) = samples.batches(chosen[None, first:last])
        lagged = [xp.reshape(batch.frames[index][lag, :], (-1,)) for lag in batch.lags(len(lags))]
        parts.append(xp.stack([lagged[0] @ each for each in lagged]))
    sums = to_host(xp.stack(parts)).sum(axis=0, dtype=float)
    return sums[np.abs(lags[:, None] - lags)] if sums[0] > 0 else np.eye(len(lags))


def _inverse_root(covariance: NDArray[np.float64]) -> NDArray[np.float64]:
    sizes, vectors = np.linalg.eigh(covariance / covariance.diagonal().mean())
    gains = np.sqrt((1 + _LAG_FLOOR) / (np.maximum(sizes, 0) + _LAG_FLOOR))
    return np.asarray((vectors * gains) @ vectors.T)
