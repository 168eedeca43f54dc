"""A finished boosted fit, with the whitening folded into its weights."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.solvers.factored import FactoredWeights
from encoding.solvers.noise import CountNoise
from encoding.solvers.polynomial import PolynomialNetwork
from encoding.solvers.predictor import Predictor
from encoding.solvers.settings import RegressorSettings
from encoding.solvers.volterra.poisson import FAMILY
from streams.compute.devices import Array, Device, dtype_of
from streams.errors import InputError
from streams.matrices import Indices, Matrix, Values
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

    @classmethod
    def empty(cls, bands: Sequence[Band], units: int, intercepts: Values, scores: Values) -> Self:
        filters: list[Matrix] = [np.zeros((0, band.width), np.float32) for band in bands]
        outputs = np.zeros((len(intercepts), 0, len(intercepts), units))
        return cls(filters, np.zeros((0, units, 0)), outputs, intercepts, scores)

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


@storable("shared networks")
@dataclass(frozen=True, eq=False)
class Shared:
    """Networks, as an Ensemble holds them, that add to the predictions of several `targets`."""

    filters: list[Matrix]
    weights: NDArray[np.float64]
    outputs: NDArray[np.float64]
    """(targets, model orders, networks, powers from 1, units)."""
    targets: Indices
    """Their places among the fit's."""

    def in_memory(self, with_filters: bool = True) -> "Shared":
        filters, *arrays = vars(self).values()
        filters = [np.asarray(each) for each in filters] if with_filters else filters
        return Shared(filters, *map(np.asarray, arrays))

    def among(self, places: Indices) -> "Shared":
        """For a fit whose targets are at these `places` in this one's."""
        new, old = np.nonzero(places[:, None] == self.targets)
        return replace(self, outputs=self.outputs[old], targets=new)

    def ensemble(self, outputs: NDArray[np.float64]) -> Ensemble:
        return Ensemble(self.filters, self.weights, outputs, *np.zeros((2, len(outputs))))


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

    def drives(self, bands: Sequence[Band], windows: Sequence[Array]) -> Array:
        """(targets × networks, units, samples)."""
        xp, terms = self.device.xp, []
        for band, window, filters in zip(bands, windows, self.filters, strict=True):
            filtered = window @ xp.reshape(filters, (-1, filters.shape[2])).T
            shape = (-1, *filters.shape[:2])
            terms += [xp.reshape(each, shape) for each in band.terms_of(filtered)]
        rows = terms[0] if len(terms) == 1 else xp.concat(terms, axis=2)
        return self.weights @ xp.permute_dims(rows, (1, 2, 0))

    def predict(self, bands: Sequence[Band], windows: Sequence[Array]) -> Array:
        """(targets, samples), without the intercepts."""
        xp = self.device.xp
        power = drive = self.drives(bands, windows)
        total = self.outputs[:, :1, :] @ drive
        for k in range(1, self.outputs.shape[1]):
            power = power * drive
            total += self.outputs[:, k : k + 1, :] @ power
        return xp.sum(xp.reshape(total, (*self.shape, -1)), axis=1)


class _SharedStack:
    """Shared networks at one order, on a device, and each of their targets' outputs."""

    def __init__(self, shared: Shared, order: int, dtype: Any, device: Device) -> None:
        every = shared.ensemble(np.abs(shared.outputs).max(axis=0))
        self.stack, self.xp = _Stack([every], order, dtype, device), device.xp
        outputs = np.moveaxis(shared.outputs[:, order - 1][:, every.used(order), :order], 2, 0)
        self.outputs = device.put(outputs.reshape(order, len(shared.targets), -1), dtype)

    def predict(self, bands: Sequence[Band], windows: Sequence[Array]) -> Array:
        power = drive = self.xp.reshape(
            self.stack.drives(bands, windows), (self.outputs.shape[2], -1)
        )
        total = self.outputs[0, ...] @ drive
        for k in range(1, self.outputs.shape[0]):
            power = power * drive
            total += self.outputs[k, ...] @ power
        return total


def _sum_of(parts: list[PolynomialNetwork]) -> PolynomialNetwork:
    if len(parts) == 1:
        return parts[0]
    edges, mixes, filters = np.cumsum([0, *(len(each.powers) for each in parts)]), [], []
    for band in range(len(parts[0].weights.mixes)):
        wide = [
            np.pad(each.weights.mixes[band], ((first, edges[-1] - last), (0, 0), (0, 0)))
            for each, first, last in zip(parts, edges, edges[1:], strict=False)
        ]
        mixes.append(np.concatenate(wide, axis=2))
        filters.append(np.vstack([each.weights.filters[band] for each in parts]))
    powers, outputs = (
        np.concatenate([getattr(p, n) for p in parts]) for n in ("powers", "outputs")
    )
    intercept = sum(each.intercept for each in parts)
    weights = FactoredWeights(mixes, filters)
    return PolynomialNetwork(weights, np.zeros(len(powers)), powers, outputs, intercept)


@storable("boosted volterra")
@dataclass(frozen=True, eq=False)
class Boosted(Predictor):
    """Every target's ensemble, at one of the orders that were fitted on the way up."""

    bands: list[Band]
    ensembles: list[Ensemble]
    order: int
    shared: list[Shared] = field(default_factory=list)
    count_units: Values | None = None
    """Under the Poisson loss, a target's expected count is its unit times softplus of its sum."""

    def in_memory(self, with_filters: bool) -> "Boosted":
        shared = [each.in_memory(with_filters) for each in self.shared]
        ensembles = [each.in_memory(with_filters) for each in self.ensembles]
        return replace(self, ensembles=ensembles, shared=shared)

    def found(self) -> NDArray[np.bool_]:
        """(targets, orders): where it is more than a constant."""
        found = np.array([each.outputs.any(axis=(1, 2, 3)) for each in self.ensembles])
        for each in self.shared:
            found[each.targets] |= each.outputs.any(axis=(2, 3, 4))
        return found

    def on(self, channels: Indices, wanted: Indices, count_units: Values | None) -> "Boosted":
        """A fit of `channels` as one of those `wanted`. A new one is empty, with its count unit."""
        first = self.ensembles[0]
        zeros, units = 0 * first.intercepts, first.outputs.shape[-1]
        ensembles = [*self.ensembles, Ensemble.empty(self.bands, units, zeros, zeros)]
        known = np.isin(wanted, channels)
        places = np.where(known, np.searchsorted(channels, wanted), -1)
        found = replace(self, ensembles=ensembles).of_targets(places)
        if found.count_units is None or count_units is None:
            return found
        return replace(found, count_units=np.where(known, found.count_units, count_units))

    def count_noise(self) -> CountNoise | None:
        return None if self.count_units is None else CountNoise()

    def at_order(self, order: Any) -> "Boosted":
        if order not in range(1, self.order + 1):
            raise InputError(f"the fit has orders 1 to {self.order}, not {order!r}")
        return replace(self, order=int(order))

    def of_targets(self, targets: Iterable[int]) -> "Boosted":
        places = np.fromiter(targets, np.intp)
        shared = [some for each in self.shared if len((some := each.among(places)).targets)]
        units = None if self.count_units is None else self.count_units[places]
        ensembles = [self.ensembles[place] for place in places]
        return replace(self, ensembles=ensembles, shared=shared, count_units=units)

    def predict_windows(
        self, bands: Sequence[Band], windows: Sequence[Array], device: Device
    ) -> Array:
        total = self.polynomials(bands, windows, device)
        if self.count_units is None:
            return total
        return FAMILY.expected(total, device.xp) * device.put(self.count_units, dtype_of(total))

    def polynomials(self, bands: Sequence[Band], windows: Sequence[Array], device: Device) -> Array:
        """(samples, targets), before any link."""
        dtype, samples = dtype_of(windows[0]), windows[0].shape[0] - bands[0].n_lags + 1
        intercepts = np.array([[each.intercepts[self.order - 1]] for each in self.ensembles])
        total = device.zeros((len(self.ensembles), samples), dtype)
        # A target's numbers for each sample, and in its filters.
        wide = max(len(each.weights) * max(each.weights.shape[1:]) for each in self.ensembles)
        held = max(sum(math.prod(f.shape) for f in each.filters) for each in self.ensembles)
        rows = max(_FEWEST_ROWS, device.tile(_CACHED) // max(wide, 1))
        together = max(1, device.tile(0) // max(wide * min(rows, samples), held, 1))

        def by_rows(stack: _Stack | _SharedStack, rows: int) -> Iterator[tuple[slice, Array]]:
            for start, stop in spans(0, samples, rows):
                pairs = zip(bands, windows, strict=True)
                parts = [window[start : stop + band.n_lags - 1, :] for band, window in pairs]
                yield slice(start, stop), stack.predict(bands, parts)

        for first, last in spans(0, len(self.ensembles), together):
            some = self.ensembles[first:last]
            if not any(len(each.used(self.order)) for each in some):
                continue
            for at, values in by_rows(_Stack(some, self.order, dtype, device), rows):
                total[first:last, at] = values
        for each in self.shared:
            if not each.outputs[:, self.order - 1].any():
                continue
            # The standard has no assignment by indices, so the targets between them add zeros.
            span = slice(int(each.targets.min()), int(each.targets.max()) + 1)
            outputs = np.zeros((span.stop - span.start, *each.outputs.shape[1:]))
            outputs[each.targets - span.start] = each.outputs
            filled = replace(each, outputs=outputs, targets=np.arange(span.start, span.stop))
            wide = len(each.weights) * max(each.weights.shape[1:]) + len(outputs)
            rows = max(_FEWEST_ROWS, device.tile(_CACHED) // wide)
            for at, values in by_rows(_SharedStack(filled, self.order, dtype, device), rows):
                total[span, at] += values
        total += device.put(intercepts, dtype)
        return total.T

    def polynomial(self, target: int) -> PolynomialNetwork:
        parts = [self.ensembles[target]]
        parts += [each.ensemble(each.outputs[0]) for each in self.of_targets([target]).shared]
        return _sum_of([each.polynomial(self.order, self.bands) for each in parts])

    def highest_power(self) -> int:
        return self.order

    def slopes(self, targets: NDArray[np.intp]) -> NDArray[np.float64]:
        rows = np.zeros((len(targets), sum(band.size for band in self.bands)))
        for row, target in zip(rows, targets, strict=True):
            row[:] = (network := self.polynomial(target)).volterra_kernel(1)
            if self.count_units is not None:
                row *= self.count_units[target] * (1 + np.tanh(network.intercept / 2)) / 2
        return rows

    def remarks(self) -> Iterator[str]:
        if count := int(np.sum(~self.found().any(axis=1))):
            yield (
                f"Nothing better than a constant was found for {count:,} of "
                f"{len(self.ensembles):,} channels. More data or fewer features may help."
            )

    def settings(self) -> RegressorSettings:
        values = {"order": self.order, "n_units": self.ensembles[0].outputs.shape[-1]}
        return RegressorSettings("BoostedVolterra", "calcarine", values)
