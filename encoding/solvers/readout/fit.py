"""What a Gaussian readout has learnt."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, band_slices, design_rows
from encoding.design.task import Earlier
from encoding.solvers.predictor import Predictor, PredictorFit
from encoding.solvers.readout.pooling import Pooler
from streams.compute.devices import Array, Device, dtype_of
from streams.compute.resident import fetch
from streams.matrices import Indices, Matrix, Values
from streams.storage.records import storable


@storable("readout group")
@dataclass(frozen=True, eq=False)
class Group:
    """Some `targets` that have one field.

    For each band, `poolings` has a matrix for each of its maps, and `weights` is (targets, pooled
    columns), by term and then column. A band without maps is not pooled.
    """

    targets: Indices
    weights: list[Matrix]
    poolings: list[list[Matrix]]

    def pooler(self, bands: Sequence[Band], index: int) -> Pooler | None:
        maps = bands[index].maps
        return Pooler(maps, self.poolings[index]) if maps else None


@storable("readout")
@dataclass(frozen=True, eq=False)
class Readout(Predictor):
    """Each array has a value for each target. With `only`, the part that those bands add.

    A target that reads the whole map has NaN for its `x`, `y` and `size`.
    """

    groups: list[Group]
    intercept: Values
    alpha: Values
    cv_r2: Values
    x: Values
    y: Values
    size: Values
    band_weights: Matrix
    only: tuple[int, ...] | None = None

    def predict_windows(
        self, bands: Sequence[Band], windows: Sequence[Array], device: Device
    ) -> Array:
        xp, dtype, parts = device.xp, dtype_of(windows[0]), []
        for group in self.groups:
            total = device.put(self.intercept[group.targets] * (self.only is None), dtype)
            for index in range(len(bands)) if self.only is None else self.only:
                pooler = group.pooler(bands, index)
                window = pooler(windows[index], device) if pooler else windows[index]
                rows = design_rows([bands[index]], [window], device)
                total = total + rows @ fetch(group.weights[index], device, dtype=dtype).T
            parts.append(total)
        order = np.argsort(np.concatenate([group.targets for group in self.groups]))
        return xp.take(xp.concat(parts, axis=1), device.put(order), axis=1)

    def of_targets(self, targets: Indices) -> "Readout":
        group_of, row_of = np.empty((2, len(self.alpha)), np.intp)
        for number, group in enumerate(self.groups):
            group_of[group.targets], row_of[group.targets] = number, range(len(group.targets))
        groups = []
        for number in np.unique(group_of[targets]).tolist():
            own, group = np.flatnonzero(group_of[targets] == number), self.groups[number]
            weights: list[Matrix] = [np.asarray(w)[row_of[targets[own]]] for w in group.weights]
            groups.append(Group(own, weights, group.poolings))
        names = ("intercept", "alpha", "cv_r2", "x", "y", "size", "band_weights")
        kept: dict[str, Any] = {name: np.asarray(getattr(self, name))[targets] for name in names}
        return replace(self, groups=groups, **kept)


@storable("readout fit")
@dataclass(frozen=True, eq=False)
class ReadoutFit(PredictorFit):
    """Linear in the features, though its weights are kept pooled."""

    regressor: Readout
    is_linear = has_slopes = splits_by_band = True

    def predict(
        self,
        features: Sequence[Matrix],
        start: int,
        stop: int,
        device: Device,
        columns: Any = slice(None),
        only: Collection[int] | None = None,
        name: str = "X",
    ) -> NDArray[Any]:
        fit = self
        if only is not None:
            fit = replace(self, regressor=replace(self.regressor, only=tuple(only)))
        return PredictorFit.predict(fit, features, start, stop, device, columns, None, name)

    def weights(self, index: int, targets: Indices, device: Device) -> NDArray[Any]:
        band, fitted = self.bands[index], np.flatnonzero(self.faults[targets] == 0)
        weights = np.full((band.n_terms, band.width, len(targets)), np.nan, self.dtype)
        factors = self.factors[band_slices(self.bands)[index]][: band.width]
        for group in self.regressor.of_targets(self._places(targets)).groups:
            rows = np.asarray(group.weights[index]).reshape(len(group.targets) * band.n_terms, -1)
            rows = pooler.spread(rows) if (pooler := group.pooler(self.bands, index)) else rows
            by_target = (rows * factors).reshape(-1, band.n_terms, band.width)
            weights[..., fitted[group.targets]] = by_target.transpose(1, 2, 0)
        return weights

    def slopes(self, targets: Indices, device: Device) -> list[NDArray[Any]]:
        return [self.weights(index, targets, device) for index in range(len(self.bands))]

    @property
    def band_weights(self) -> Values:
        weights = np.ones((len(self.faults), len(self.bands)))
        weights[self.faults == 0] = np.asarray(self.regressor.band_weights)
        return weights

    @property
    def earlier(self) -> Earlier:
        # An update fits all the runs again, and so centres and scales them again.
        return replace(super().earlier, scaling=None)

    def about_zero(self) -> "ReadoutFit":
        level = np.zeros_like(self.regressor.intercept)
        return replace(self, regressor=replace(self.regressor, intercept=level))

    @property
    def fields(self) -> dict[str, Values]:
        found = {f"field_{name}": self._by_target(name) for name in ("x", "y", "size")}
        return {name: values for name, values in found.items() if values is not None}

    def remarks(self) -> Iterator[str]:
        placed = int(np.isfinite(self.regressor.size).sum())
        yield (
            f"{placed:,} of {len(self.regressor.size):,} channels read the network through a "
            "Gaussian field, which was found on the training runs."
        )
