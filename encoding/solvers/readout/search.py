"""Which field each channel has, by the marginal likelihood of its training responses.

Under a prior on the weights, responses are Gaussian with covariance σ²(K + αI). With K = V Λ Vᵀ,
σ² at its best and m values, their log likelihood is

    −m/2 · log Σ (Vᵀy)² / (λ + α) − ½ Σ log(λ + α)

so one decomposition of a field's K scores it for every channel and every α. The samples are first
turned to the few hundred directions in which the features vary most, which makes each K small.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from encoding.design.bands import Band
from encoding.design.lazy import LazyDesign
from encoding.features.maps import FeatureMap
from encoding.solvers.readout.fields import (
    LEVEL_OF_SITE,
    N_LEVELS,
    candidate_fields,
    pools_of,
    site_weights,
    square_root,
)
from streams.compute.algebra import eigh
from streams.compute.devices import Array, Device, rows_of, to_host
from streams.matrices import Indices, Values
from streams.sources import spans

MOST_SAMPLES, DIRECTIONS = 2048, 384
PIECE = 2**23
"""How many values of the design are read at a time."""
_STRETCH, _LONGEST_READ, _TARGETS_A_READ = 16, 256, 2048
# α: the noise's variance over the signal's.
_NOISE = np.geomspace(1e-4, 1e3, 36)
_ROUNDS = 12
# The share of the prior that is spread evenly, for a channel that is unlike the others.
_EVEN = 0.05
# In log likelihood: what a channel must gain to leave the population's field, and what its
# channels must gain beyond that before another field is worth a fit.
_OWN_FIELD, _ANOTHER_FIT = 1.0, 4.0
MOST_FIELDS = 32
"""Each field is a fit of its own."""
# The share of the predicted variance, or of the noise if that is less, that pooling may lose.
_SLACK = 0.05

Stretch = tuple[int, int, int]


def layers_of(band: Band) -> tuple[FeatureMap, ...]:
    """A band's maps. Features that have no place are one layer of a single cell."""
    return band.maps or (FeatureMap(band.name, band.width),)


@dataclass(frozen=True, eq=False)
class _Layer:
    """One layer's columns, at every lag, in the directions that are scored."""

    map: FeatureMap
    values: Array
    """(cells, directions, channels and lags)"""
    moments: Values
    """(cells, cells)"""

    def pools(self) -> tuple[Values, Indices]:
        """As `pools_of`, scaled so that each level has unit variance. A lone cell has no site."""
        if self.map.cells == 1:
            return np.ones((1, 1)) / np.sqrt(self.moments.item() or np.inf), np.array([-1])
        pools, sites = pools_of(self.map)
        levels = LEVEL_OF_SITE[sites]
        totals = np.bincount(levels, ((pools @ self.moments) * pools).sum(axis=1))
        return pools / np.sqrt(np.where(totals > 0, totals, np.inf))[levels, None], sites

    def kernel(self, pools: Values, device: Device) -> Array:
        """Σ z zᵀ over the pooled columns z."""
        xp, (cells, size, width) = device.xp, self.values.shape
        total = device.zeros((size, size), np.float32)
        for pool in pools:
            if np.count_nonzero(pool) == 1:  # a cell as it is
                cell = int(pool.argmax())
                pooled = self.values[cell, ...] * float(pool[cell])
            else:
                flat = device.put(pool, np.float32) @ xp.reshape(self.values, (cells, -1))
                pooled = xp.reshape(flat, (size, width))
            total += pooled @ pooled.T
        return total


class _Samples:
    """Valid samples from across the runs, each about the mean of those with its baseline."""

    def __init__(self, design: LazyDesign) -> None:
        self.design, self.device = design, design.resources.device
        long = design.shape[0] > MOST_SAMPLES
        blocks = design.blocks(_STRETCH if long else _LONGEST_READ)
        found = [(run, a, b) for run, a, b in blocks if (design.cells[run][a:b] >= 0).any()]
        if long:
            count = min(len(found), MOST_SAMPLES // _STRETCH)
            found = [found[at] for at in np.arange(count) * len(found) // count]
        self.stretches: list[Stretch] = found
        valid = [design.cells[run][a:b] >= 0 for run, a, b in found]
        self.rows = np.flatnonzero(np.concatenate(valid))
        groups = np.repeat([design.groups[run] for run, *_ in found], list(map(np.sum, valid)))
        self.baselines = groups[:, None] == np.unique(groups)

    def __len__(self) -> int:
        return len(self.rows)

    def _joined(self, parts: list[Array]) -> Array:
        device = self.device
        values = rows_of(device.xp.concat(parts), self.rows, device)
        means = device.put((self.baselines / self.baselines.sum(axis=0)).T, np.float32) @ values
        return values - device.put(self.baselines, np.float32) @ means

    def layer(self, index: int, first: int, layer: FeatureMap) -> Iterator[Array]:
        """Band `index` from column `first`, in pieces of (samples, channels and lags, cells)."""
        design, device = self.design, self.device
        band, centre = design.bands[index], design.centres[index]
        step = max(1, PIECE // (len(self) * band.n_terms * layer.cells))
        for low, high in spans(0, layer.channels, step):
            columns = slice(first + low * layer.cells, first + high * layer.cells)
            factors, parts = device.put(1 / design.scales[index][columns], np.float32), []
            for run, start, stop in self.stretches:
                features = design.recordings[run].features[index]
                window = band.window(
                    features, start, stop, centre, centre, np.float32, columns, device
                )
                parts.append(device.xp.concat(band.terms_of(window * factors), axis=1))
            yield device.xp.reshape(self._joined(parts), (len(self), -1, layer.cells))

    def targets(self) -> Iterator[Array]:
        """(samples, targets), a block of targets at a time."""
        design = self.design
        for block in spans(0, len(design.level), _TARGETS_A_READ):
            options = (np.float64, slice(*block), self.device)
            values = self.device.xp.concat([design.targets(*at, *options) for at in self.stretches])
            size = self.device.xp.max(self.device.xp.abs(values), axis=0)
            yield self._joined([self.device.put(values / (size + 1e-300), np.float32)])


def _reduced(design: LazyDesign) -> tuple[list[_Layer], Array]:
    """The layers and the targets, in the directions of the samples in which features vary most."""
    samples, device = _Samples(design), design.resources.device
    xp, count = device.xp, len(samples)
    places = [
        (index, sum(each.width for each in layers[:at]), layer)
        for index, layers in enumerate(map(layers_of, design.bands))
        for at, layer in enumerate(layers)
    ]
    whole = device.zeros((count, count), np.float32)
    for place in places:
        own = device.zeros((count, count), np.float32)
        for piece in samples.layer(*place):
            flat = xp.reshape(piece, (count, -1))
            own += flat @ flat.T
        whole += own / (xp.linalg.trace(own) + 1e-30)
    size = max(1, min(DIRECTIONS, count - samples.baselines.shape[1]))
    turn = eigh(whole, device)[1][count - size :, :]
    layers = []
    for place in places:
        cells = place[2].cells
        turned = (turn @ xp.reshape(piece, (count, -1)) for piece in samples.layer(*place))
        by_cell = xp.reshape(xp.concat(list(turned), axis=1), (-1, cells)).T
        flat = xp.reshape(xp.reshape(by_cell, (-1,)), (cells, -1))  # a copy, with cells first
        moments = to_host(flat @ flat.T).astype(float) / count
        layers.append(_Layer(place[2], xp.reshape(flat, (cells, size, -1)), moments))
    return layers, xp.concat([turn @ block for block in samples.targets()], axis=1)


def _shares(kernels: Array, targets: Array, device: Device) -> Values:
    """Each kernel's share of the signal in all targets together, by MacKay's fixed point."""
    xp, (count, size, _) = device.xp, kernels.shape
    identity = device.put(np.eye(size))[None, ...]
    flat = xp.reshape(xp.concat([device.put(kernels, np.float64), identity]), (count + 1, -1))
    targets, shares = device.put(targets, np.float64), np.r_[np.full(count, 1 / count), 1]
    for _ in range(_ROUNDS):
        inverse = device.inverses(xp.reshape(device.put(shares) @ flat, (1, size, size)))[0, ...]
        dual = inverse @ targets
        dual = dual / xp.sqrt(xp.mean(dual * targets, axis=0) + 1e-300)
        found, expected = to_host(xp.reshape(xp.stack([dual @ dual.T, inverse]), (2, -1)) @ flat.T)
        shares *= np.maximum(found, 1e-30) / np.where(expected > 0, expected, np.inf)
        shares /= shares[:-1].sum() or 1
        shares[-1] = np.clip(shares[-1], _NOISE[0], _NOISE[-1])
    return np.asarray((1 - _EVEN) * shares[:-1] + _EVEN / count)


def _likelihood(kernel: Array, targets: Array, device: Device) -> tuple[Values, Values]:
    """For each target, the log likelihood at its best α, and that α."""
    values, vectors = eigh(kernel, device)
    spectra = np.maximum(values, 0) + _NOISE[:, None]
    power = to_host(device.put(1 / spectra, np.float32) @ (vectors @ targets) ** 2).astype(float)
    scores = -len(values) / 2 * np.log(power + 1e-300) - np.log(spectra).sum(axis=1)[:, None] / 2
    return scores.max(axis=0), _NOISE[scores.argmax(axis=0)]


def _assigned(scores: Values) -> Indices:
    """Each target's field, from (fields, targets), with no more fields than are worth a fit."""
    totals = scores.sum(axis=1)
    # Noise has a likeliest field too, so the whole map, which is the first, must be clearly beaten.
    usual = int(totals.argmax()) if totals.max() - totals[0] > _OWN_FIELD + _ANOTHER_FIT else 0
    chosen, best = np.full(scores.shape[1], usual), scores[usual] + _OWN_FIELD
    for _ in range(MOST_FIELDS - 1):
        gains = np.maximum(scores - best, 0).sum(axis=1)
        if gains[field := gains.argmax()] <= _ANOTHER_FIT:
            break
        chosen, best = (
            np.where(scores[field] > best, field, chosen),
            np.maximum(scores[field], best),
        )
    return chosen


def find_fields(design: LazyDesign) -> tuple[Indices, Values, list[list[Values]]]:
    """Each target's group, each group's field as (x, y, size), and how that pools each layer.

    The last are (cells, directions) matrices.
    """
    device, (layers, targets) = design.resources.device, _reduced(design)
    xp, size = device.xp, targets.shape[0]
    pools, sites = zip(*(layer.pools() for layer in layers), strict=True)
    # A part is a level of a layer. All targets together decide how much each counts.
    levels = [np.where(own < 0, 0, LEVEL_OF_SITE[own]) for own in sites]
    parts = [(at, level) for at, own in enumerate(levels) for level in np.unique(own)]
    kernels = [layers[at].kernel(pools[at][levels[at] == level], device) for at, level in parts]
    shares = np.zeros((len(layers), N_LEVELS))
    shares[tuple(np.transpose(parts))] = _shares(xp.stack(kernels), targets, device)
    pools = tuple(
        p * np.sqrt(s[own, None]) for p, s, own in zip(pools, shares, levels, strict=True)
    )

    # The last site is of the layers that have no places, and counts in full under every field.
    by_site = device.zeros((len(LEVEL_OF_SITE) + 1, size * size), np.float32)
    variance = np.zeros(by_site.shape[0])
    for layer, own, where in zip(layers, pools, sites, strict=True):
        np.add.at(variance, where, ((own @ layer.moments) * own).sum(axis=1))
        for site in np.unique(where).tolist():
            by_site[site, :] += xp.reshape(layer.kernel(own[where == site], device), (-1,))
    aspect = max(layer.map.aspect for layer in layers if layer.map.cells > 1)
    fields = candidate_fields(aspect)
    weights = site_weights(fields, aspect)
    # Every field has the same variance, unless it lies where nothing ever changes.
    total = variance[:-1].sum()
    weights *= total / np.maximum(weights @ variance[:-1], 1e-3 * total + 1e-300)[:, None]
    weights = np.c_[weights, np.ones(len(fields))]

    found = [
        _likelihood(xp.reshape(kernel, (size, size)), targets, device)
        for block in spans(0, len(fields), 16)
        for kernel in xp.unstack(device.put(weights[slice(*block)], np.float32) @ by_site)
    ]
    scores, noise = np.transpose(found, (1, 0, 2))
    used, group = np.unique(chosen := _assigned(scores), return_inverse=True)
    poolings = []
    for field in used:
        slack = _SLACK * min(1, noise[field, chosen == field].min()) / len(layers)
        triples = zip(layers, pools, sites, strict=True)
        poolings.append(
            [square_root(own, weights[field, at], each.moments, slack) for each, own, at in triples]
        )
    return group, fields[used], poolings
