"""Regressors other than ridge on lagged features: ours, which stream, and scikit-learn's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, band_slices, design_rows
from encoding.design.lazy import LazyDesign
from encoding.design.recording import Inputs, not_finite
from encoding.design.resources import Resources
from encoding.design.scaling import with_reach
from encoding.solvers.polynomial import PolynomialNetwork
from encoding.solvers.ridge.solution import FAULTS
from streams.compute.devices import Array, Device, to_host
from streams.compute.memory import OutOfMemoryError, format_size
from streams.errors import InputError
from streams.matrices import Matrix
from streams.sources import BLOCK_BYTES, spans
from streams.storage.records import storable


class Fitted(Protocol):
    """What a regressor's `fit_design(LazyDesign)` returns: a storable dataclass.

    One that is a polynomial also has `polynomial(target) -> PolynomialNetwork` on the design's
    columns, where `target` counts the design's targets.
    """

    def predict_windows(
        self, bands: Sequence[Band], windows: Sequence[Array], device: Device
    ) -> Array:
        """(samples, targets), level included, from windows like `LazyDesign.windows`."""


@storable("linear")
@dataclass(frozen=True, eq=False)
class Linear:
    """All that matters of a fitted linear regressor, in a form that can be saved."""

    coef_: Matrix
    intercept_: NDArray[np.float64]

    def predict(self, X: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(X @ np.asarray(self.coef_).T + self.intercept_)


@storable("general solution")
@dataclass(frozen=True, eq=False)
class GeneralSolution:
    """ŷ = regressor(lagged(features − centres) · factors), for the targets without `faults`."""

    bands: list[Band]
    centres: list[NDArray[np.float64]]
    factors: NDArray[np.float64]
    regressor: Any
    """A `Fitted`, a scikit-learn regressor, or None if every target has a fault."""
    faults: NDArray[np.int8]
    solver: str
    precision: str = "float32"

    @classmethod
    def of(cls, design: LazyDesign, regressor: Any) -> "GeneralSolution":
        """Fit `regressor`, which is left as it was."""
        streams = hasattr(regressor, "fit_design")
        if not streams:
            # One call of `fit` cannot give each target its own samples.
            faults = design.faults.copy()
            faults[np.flatnonzero(faults == 0)[~design.present.all(axis=0)]] = 2
            design = replace(design, faults=faults)
        fitted = None
        if np.any(design.faults == 0):
            fitted = regressor.fit_design(design) if streams else _fit_whole(regressor, design)
        scales = getattr(regressor, "scales_features", False)
        return cls(
            with_reach(design.bands, design.recordings, always_scaled=scales),
            design.problem.centres,
            design.problem.column_factors(np.ones(len(design.bands))),
            fitted,
            design.faults,
            type(regressor).__name__,
            design.dtype.name if streams else "float32",
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.precision)

    def predict(
        self,
        features: Sequence[Matrix],
        start: int,
        stop: int,
        device: Device,
        columns: slice = slice(None),
        only: Collection[int] | None = None,
        name: str = "X",
    ) -> NDArray[Any]:
        if only is not None:
            raise InputError(f"a {self.solver}'s prediction cannot be split by feature space")
        everything = isinstance(columns, slice) and columns == slice(None)
        if not everything and hasattr(self.regressor, "of_targets"):
            faults = self.faults[columns]
            places = (np.cumsum(self.faults == 0) - 1)[columns][faults == 0]
            regressor = self.regressor.of_targets(places) if len(places) else None
            part = replace(self, faults=faults, regressor=regressor)
            return part.predict(features, start, stop, device, name=name)
        predicted = np.full((stop - start, len(self.faults)), np.nan, self.dtype)
        lazy = hasattr(self.regressor, "predict_windows")
        width = sum(band.width if lazy else band.size for band in self.bands)
        for first, last in spans(start, stop, min(4096, max(64, BLOCK_BYTES // (8 * width)))):
            windows = self._windows(features, first, last, name)
            if self.regressor is None:
                continue
            if lazy:
                windows = [device.put(window) for window in windows]
                values = self.regressor.predict_windows(self.bands, windows, device)
            else:
                values = self.regressor.predict(design_rows(self.bands, windows, Device()))
            values = to_host(values).reshape(last - first, -1)
            predicted[first - start : last - start, self.faults == 0] = values
        return predicted[:, columns]

    def _windows(
        self, features: Sequence[Matrix], start: int, stop: int, name: str
    ) -> list[NDArray[Any]]:
        windows = []
        for band, matrix, centre, place in zip(
            self.bands, features, self.centres, band_slices(self.bands), strict=True
        ):
            window = band.window(matrix, start, stop, centre, centre, self.dtype)
            if not np.isfinite(window).all():
                raise not_finite(name, band, window, row=start - band.last)
            window *= self.factors[place][: band.width].astype(self.dtype)
            windows.append(window)
        return windows

    def at_order(self, order: int | None) -> "GeneralSolution":
        """A boosted fit as it stood at a lower order."""
        if order is None or self.regressor is None:
            return self
        if not hasattr(self.regressor, "at_order"):
            raise InputError(f"a {self.solver} keeps no lower orders; a BoostedVolterra does")
        return replace(self, regressor=self.regressor.at_order(order))

    @property
    def mean_row(self) -> NDArray[np.float64]:
        """The lagged features, in their own units, when they rest at their training means."""
        pairs = zip(self.bands, self.centres, strict=True)
        return np.concatenate([band.steady(centre) for band, centre in pairs])

    def polynomial(self, target: int | None = None) -> PolynomialNetwork:
        """A target's fit as a polynomial of the lagged features, in their own units."""
        count = len(self.faults)
        if target is None and count > 1:
            raise InputError(f"the fit has {count} targets; say which one")
        if not 0 <= (target := target or 0) < count:
            raise InputError(f"the fit has {count} targets, so there is no target {target}")
        if self.faults[target]:
            raise InputError(f"target {target} was not fitted: it is {FAULTS[self.faults[target]]}")
        if not hasattr(self.regressor, "polynomial"):
            raise InputError(f"this {self.solver} is no polynomial, so it has no Volterra kernels")
        network: PolynomialNetwork = self.regressor.polynomial(
            int(np.count_nonzero(self.faults[:target] == 0))
        )
        return network.of_unscaled(self.mean_row, self.factors)

    def weights(self, index: int, targets: NDArray[np.intp], device: Device) -> NDArray[Any]:
        if not isinstance(self.regressor, Linear):
            raise InputError(f"a {self.solver} has no linear weights; see `model.regressor`")
        band, place = self.bands[index], band_slices(self.bands)[index]
        weights = np.full((len(self.faults), band.size), np.nan)
        weights[self.faults == 0] = self.regressor.coef_[:, place] * self.factors[place]
        return weights[targets].T.reshape(band.n_terms, band.width, -1)


def fit_general(
    regressor: Any, inputs: Sequence[Inputs], bands: list[Band], resources: Resources
) -> GeneralSolution:
    count = sum(each.count for each in inputs)
    size = 12 * count * (sum(band.size for band in bands) + inputs[0].response.shape[1])
    if size > resources.budget and not hasattr(regressor, "fit_design"):
        raise OutOfMemoryError(
            f"{type(regressor).__name__} needs the whole design in memory, about "
            f"{format_size(size)}, but the budget is {format_size(resources.budget)}; raise "
            "`memory`, or use a regressor that streams, such as RidgeCV"
        )
    return GeneralSolution.of(LazyDesign.survey(inputs, bands, resources), regressor)


def _fit_whole(regressor: Any, design: LazyDesign) -> Any:
    """Fit a copy of `regressor` on the whole design, with folds as `groups` if it takes them."""
    from sklearn.base import clone
    from sklearn.linear_model._base import LinearModel
    from sklearn.multioutput import MultiOutputRegressor
    from sklearn.utils import get_tags
    from sklearn.utils.validation import has_fit_parameter

    problem, dtype = design.problem, np.dtype(np.float32)
    factors = problem.column_factors(np.ones(len(design.bands))).astype(dtype)
    X, Y = [], []
    for run, each in enumerate(design.recordings):
        rows = each.design(design.bands, 0, each.length, Device(), dtype)[each.flags()]
        projected = each.response.nuisance is not None
        rows += -rows.mean(axis=0) if projected else problem.feature_level(each)
        X.append(rows * factors)
        Y.append(design.targets(run, 0, each.length, np.float64)[each.flags()] + design.level)
    options = {}
    if has_fit_parameter(regressor, "groups"):
        cells = np.concatenate([each[each >= 0] for each in design.cells])
        options["groups"] = (~design.folds.train).argmax(axis=0)[cells]
    fitted = clone(regressor)
    if not get_tags(fitted).target_tags.multi_output:
        fitted = MultiOutputRegressor(fitted)
    targets = np.concatenate(Y)
    single = targets.shape[1] == 1 and get_tags(fitted).target_tags.single_output
    fitted.fit(np.concatenate(X), targets[:, 0] if single else targets, **options)
    if isinstance(fitted, LinearModel):
        return Linear(np.atleast_2d(fitted.coef_), np.atleast_1d(fitted.intercept_))
    return fitted
