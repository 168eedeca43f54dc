"""A finished boosted fit, with the whitening folded into its weights."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.solvers.factored import FactoredWeights
from encoding.solvers.polynomial import PolynomialNetwork
from encoding.solvers.predictor import Predictor
from encoding.solvers.settings import RegressorSettings
from streams.compute.devices import Array, Device, dtype_of
from streams.errors import InputError
from streams.matrices import Matrix
from streams.sources import spans
from streams.storage.records import storable

_CACHED, _FEWEST_ROWS = 2**18, 1024


@storable("ensemble")
@dataclass(frozen=True, eq=False)
class Ensemble:
    """One target's networks: ŷ = intercept + Σ_networks Σ_j Σ_k outputs_kj (w_j · x)^k."""

    filters: list[Matrix]
    """For each band, (networks × filters, features)."""
    weights: NDArray[np.float64]
    """(networks, units, filtered columns by band, term and filter)."""
    outputs: NDArray[np.float64]
    """(model orders, networks, powers from 1, units), with the steps multiplied in."""
    intercepts: NDArray[np.float64]
    stopping_r2: NDArray[np.float64]

    def in_memory(self, with_filters: bool = True) -> "Ensemble":
        """With nothing left in a checkpoint's files, or only the filters, which can be large."""
        filters, *arrays = vars(self).values()
        filters = [np.asarray(each) for each in filters] if with_filters else filters
        return Ensemble(filters, *map(np.asarray, arrays))

    def used(self, order: int) -> NDArray[np.intp]:
        """The networks that count at an order."""
        return np.flatnonzero(self.outputs[order - 1].any(axis=(1, 2)))

    def polynomial(self, order: int, bands: Sequence[Band]) -> PolynomialNetwork:
        network, power, unit = np.nonzero(self.outputs[order - 1])
        count, mixes, first = len(self.weights), [], 0
        for band, filters in zip(bands, self.filters, strict=True):
            width = len(filters) // max(count, 1)
            own = self.weights[network, unit, first : first + band.n_terms * width]
            mix = np.zeros((len(unit), band.n_terms, count, width))
            mix[np.arange(len(unit)), :, network] = own.reshape(len(unit), band.n_terms, width)
            mixes.append(mix.reshape(len(unit), band.n_terms, count * width))
            first += band.n_terms * width
        return PolynomialNetwork(
            FactoredWeights(mixes, [np.asarray(each, np.float64) for each in self.filters]),
            np.zeros(len(unit)),
            power + 1,
            self.outputs[order - 1, network, power, unit],
            float(self.intercepts[order - 1]),
        )


class _Stack:
    """Some targets' networks at one order, on a device. Empty ones make their counts equal."""

    def __init__(self, ensembles: list[Ensemble], order: int, dtype: Any, device: Device) -> None:
        self.device, used = device, [each.used(order) for each in ensembles]
        self.shape = len(ensembles), max(map(len, used))

        def stacked(part: Callable[[Ensemble], Any]) -> Array:
            found = [(at, part(e)[used[at]]) for at, e in enumerate(ensembles) if len(used[at])]
            values = np.zeros((*self.shape, *found[0][1].shape[1:]), dtype)
            for at, own in found:
                values[at, : len(own)] = own
            return device.put(values.reshape(-1, *values.shape[2:]))

        def by_network(band: int, each: Ensemble) -> Any:
            filters = np.asarray(each.filters[band])
            return filters.reshape(len(each.weights), -1, filters.shape[1])

        bands = range(len(ensembles[0].filters))
        self.filters = [stacked(partial(by_network, band)) for band in bands]
        self.weights = stacked(lambda each: each.weights)
        self.outputs = stacked(lambda each: each.outputs[order - 1, :, :order])

    def predict(self, bands: Sequence[Band], windows: Sequence[Array]) -> Array:
        """(targets, samples), without the intercepts."""
        xp, terms = self.device.xp, []
        for band, window, filters in zip(bands, windows, self.filters, strict=True):
            filtered = window @ xp.reshape(filters, (-1, filters.shape[2])).T
            shape = (-1, *filters.shape[:2])
            terms += [xp.reshape(each, shape) for each in band.terms_of(filtered)]
        rows = terms[0] if len(terms) == 1 else xp.concat(terms, axis=2)
        power = drive = self.weights @ xp.permute_dims(rows, (1, 2, 0))
        total = self.outputs[:, :1, :] @ drive
        for k in range(1, self.outputs.shape[1]):
            power = power * drive
            total += self.outputs[:, k : k + 1, :] @ power
        return xp.sum(xp.reshape(total, (*self.shape, -1)), axis=1)


@storable("boosted volterra")
@dataclass(frozen=True, eq=False)
class Boosted(Predictor):
    """Every target's ensemble, at one of the orders that were fitted on the way up."""

    bands: list[Band]
    ensembles: list[Ensemble]
    order: int

    def at_order(self, order: Any) -> "Boosted":
        if order not in range(1, self.order + 1):
            raise InputError(f"the fit has orders 1 to {self.order}, not {order!r}")
        return replace(self, order=int(order))

    def of_targets(self, targets: Iterable[int]) -> "Boosted":
        return replace(self, ensembles=[self.ensembles[place] for place in targets])

    def predict_windows(
        self, bands: Sequence[Band], windows: Sequence[Array], device: Device
    ) -> Array:
        dtype, samples = dtype_of(windows[0]), windows[0].shape[0] - bands[0].n_lags + 1
        intercepts = np.array([[each.intercepts[self.order - 1]] for each in self.ensembles])
        total = device.zeros((len(self.ensembles), samples), dtype)
        # A target's numbers for each sample, and in its filters.
        wide = max(len(each.weights) * max(each.weights.shape[1:]) for each in self.ensembles)
        held = max(sum(math.prod(f.shape) for f in each.filters) for each in self.ensembles)
        rows = max(_FEWEST_ROWS, device.tile(_CACHED) // max(wide, 1))
        together = max(1, device.tile(0) // max(wide * min(rows, samples), held, 1))
        for first, last in spans(0, len(self.ensembles), together):
            some = self.ensembles[first:last]
            if not any(len(each.used(self.order)) for each in some):
                continue
            stack = _Stack(some, self.order, dtype, device)
            for start, stop in spans(0, samples, rows):
                pairs = zip(bands, windows, strict=True)
                parts = [window[start : stop + band.n_lags - 1, :] for band, window in pairs]
                total[first:last, start:stop] = stack.predict(bands, parts)
        total += device.put(intercepts, dtype)
        return total.T

    def polynomial(self, target: int) -> PolynomialNetwork:
        return self.ensembles[target].polynomial(self.order, self.bands)

    def highest_power(self) -> int:
        return self.order

    def slopes(self, targets: NDArray[np.intp]) -> NDArray[np.float64]:
        rows = [self.polynomial(each).volterra_kernel(1) for each in targets]
        return np.reshape(rows, (len(targets), sum(band.size for band in self.bands)))

    def remarks(self) -> Iterator[str]:
        if count := sum(not each.outputs.any() for each in self.ensembles):
            yield (
                f"Nothing better than a constant was found for {count:,} of "
                f"{len(self.ensembles):,} channels. More data or fewer features may help."
            )

    def settings(self) -> RegressorSettings:
        values = {"order": self.order, "n_units": self.ensembles[0].outputs.shape[-1]}
        return RegressorSettings("BoostedVolterra", "calcarine", values)
