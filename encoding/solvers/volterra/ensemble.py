"""A finished boosted fit, with the whitening folded into its weights."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, design_rows
from encoding.solvers.factored import FactoredWeights
from encoding.solvers.polynomial import PolynomialNetwork
from encoding.solvers.predictor import Predictor
from encoding.solvers.settings import RegressorSettings
from streams.compute.devices import Array, Device
from streams.errors import InputError
from streams.matrices import Matrix
from streams.storage.records import storable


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

    def in_memory(self) -> "Ensemble":
        """With nothing left in a checkpoint's files."""
        filters, *arrays = vars(self).values()
        return Ensemble([np.asarray(each) for each in filters], *map(np.asarray, arrays))

    def _used(self, order: int) -> list[int]:
        return list(map(int, np.flatnonzero(self.outputs[order - 1].any(axis=(1, 2)))))

    def predict(
        self, order: int, bands: Sequence[Band], windows: Sequence[Array], device: Device
    ) -> Array:
        xp = device.xp
        dtype = np.float64 if windows[0].dtype == xp.float64 else np.float32
        total = device.zeros((windows[0].shape[0] - bands[0].n_lags + 1,), dtype)
        if used := self._used(order):
            filtered = []
            for window, filters in zip(windows, self.filters, strict=True):
                values = window @ device.put(filters, dtype).T
                filtered.append(xp.reshape(values, (window.shape[0], len(self.weights), -1)))
        for index in used:
            rows = design_rows(bands, [each[:, index, :] for each in filtered], device)
            power = drive = rows @ device.put(self.weights[index], dtype).T
            for k, outputs in enumerate(self.outputs[order - 1, index, :order]):
                power = power * drive if k else power
                total += power @ device.put(outputs, dtype)
        return total + float(self.intercepts[order - 1])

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
        columns = [each.predict(self.order, bands, windows, device) for each in self.ensembles]
        return device.xp.stack(columns, axis=1)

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
