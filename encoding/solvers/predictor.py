"""A fit that is any function of the scaled, lagged features."""

import logging
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, band_slices, design_rows
from encoding.design.lazy import LazyDesign
from encoding.design.recording import Recording, not_finite
from encoding.design.scaling import feature_statistics, with_reach
from encoding.design.task import Earlier
from encoding.solvers.contract import Fit
from encoding.solvers.noise import CountNoise
from encoding.solvers.polynomial import PolynomialNetwork
from encoding.solvers.settings import RegressorSettings
from streams.compute.devices import Array, Device, to_host
from streams.errors import InputError
from streams.matrices import Indices, Matrix, Values
from streams.sources import block_bytes, spans
from streams.storage.records import Extensible, storable

# On a card. A predictor may build far more for each row than the row holds.
_MOST_ROWS = 2**16
_MOST_NAMED = 5
_LOG = logging.getLogger("calcarine")


class Predictor(Extensible):
    """What a regressor has learnt, as a function of the design's X. Subclass it as a dataclass.

    Only `predict_rows` is needed. Its targets are those of the design's Y, so the ones without a
    fault. If it has the fields `alpha` or `cv_r2`, one value or one each, its model has them too.
    """

    def predict_rows(self, rows: Array, device: Device) -> Array:
        """(samples, targets) from rows of X on a `device`, with each target's level included."""
        raise NotImplementedError(f"{type(self).__name__} must define `predict_rows`")

    def predict_windows(
        self, bands: Sequence[Band], windows: Sequence[Array], device: Device
    ) -> Array:
        """The same from each band's window, for a predictor that need not build the rows."""
        return self.predict_rows(design_rows(bands, windows, device), device)

    def coefficients(self) -> Matrix | None:
        """(targets, columns), if it is linear."""
        return None

    def slopes(self, targets: Indices) -> NDArray[Any] | None:
        """(`targets`, columns): the gradient at X = 0, if it is known."""
        weights = self.coefficients()
        return None if weights is None else np.asarray(weights)[targets]

    def count_noise(self) -> CountNoise | None:
        """If it predicts expected counts. Its model then has scores for counts, and simulates."""
        return None

    def highest_power(self) -> int:
        """Of its `polynomial`, or 0 if it is none."""
        return 0

    def polynomial(self, target: int) -> PolynomialNetwork:
        raise InputError("this fit is no polynomial, so it has no Volterra kernels")

    def at_order(self, order: int) -> Self | None:
        """As it stood at a lower order, if it keeps those."""
        return None

    def of_targets(self, targets: Indices) -> Self | None:
        """Only some targets, if that predicts them sooner."""
        return None

    def remarks(self) -> Iterator[str]:
        """Sentences for a study's summary and report."""
        return iter(())

    def settings(self) -> RegressorSettings | None:
        """As far as it tells them, for a fit that the first release stored."""
        return None

    def shown(self) -> Any:
        """What `Model.regressor` gives."""
        return self


@storable("past")
@dataclass(frozen=True, eq=False)
class Past:
    """What a predictor's fit keeps in order to take more runs. `state` is the regressor's own."""

    recordings: list[Recording]
    scales: list[Values]
    state: Any
    token: str


def _unused_features(design: LazyDesign) -> str:
    """A sentence on those that only began to vary once the scaling was fixed, if there are any."""
    now = feature_statistics(design.bands, design.recordings, fit_intercept=True)[1]
    named = [
        f"{band.name}[{column}]"
        for band, first, scale in zip(design.bands, design.scales, now, strict=True)
        for column in np.flatnonzero(np.isinf(first) & np.isfinite(scale))
    ]
    more = f" and {len(named) - _MOST_NAMED:,} more" * (len(named) > _MOST_NAMED)
    return (
        "Features that were constant in the first fit stay unused, though they vary now: "
        f"{', '.join(named[:_MOST_NAMED])}{more}. Fit again on all the runs to use them."
    ) * bool(named)


@storable("general solution")
@dataclass(frozen=True, eq=False)
class PredictorFit(Fit):
    """ŷ = predictor(lagged(features − centres) · factors), for the targets without `faults`."""

    bands: list[Band]
    centres: list[Values]
    factors: Values
    regressor: Predictor | None
    """The predictor, or None if every target has a fault."""
    faults: NDArray[np.int8]
    solver: str
    precision: str = "float32"
    settings: RegressorSettings | None = None
    past: Past | None = None
    note: str = ""
    """The `update_note`."""

    @classmethod
    def of(cls, design: LazyDesign, predictor: Predictor | None) -> "PredictorFit":
        """The Fit that a regressor's `fit_design` returns, from what it has learnt."""
        bands = design.bands
        if design.task.earlier.scaling is None:
            bands = with_reach(bands, design.recordings, always_scaled=design.scaled)
        state = (design.centres, design.factors, predictor, design.faults)
        return cls(bands, *state, design.name, design.dtype.name)

    def taking_runs(
        self, design: LazyDesign, note: str, state: Any = None, with_samples: bool = False
    ) -> "PredictorFit":
        """With what `Model.update` needs, if the task asks for that.

        The next task's `earlier` has the predictor, the storable `state`, and the runs' summaries
        or, `with_samples`, the runs whole. The `note` applies if this task was itself an update.
        """
        if not design.task.updatable:
            return self
        runs = [each if with_samples else each.without_data() for each in design.recordings]
        past = Past(runs, design.scales, state, uuid.uuid4().hex)
        if not design.task.earlier.recordings:
            return replace(self, past=past)
        if unused := _unused_features(design):
            _LOG.warning(unused)
        return replace(self, past=past, note=f"{note} {unused}".strip())

    @property
    def takes_runs(self) -> bool:
        return self.past is not None

    @property
    def earlier(self) -> Earlier:
        if (past := self.past) is None:
            return super().earlier
        scaling = self.bands, self.centres, past.scales
        return Earlier(past.recordings, (), [], past.state, past.token, self.regressor, scaling)

    @property
    def update_note(self) -> str:
        return self.note

    def without_history(self) -> "PredictorFit":
        return replace(self, past=None)

    @property
    def _predictor(self) -> Predictor:
        return self.regressor or Predictor()

    def _by_target(self, name: str) -> Values | None:
        values = getattr(self.regressor, name, None)
        if values is None or np.shape(values) == self.faults.shape:
            return values
        spread = np.full(len(self.faults), np.nan)
        spread[self.faults == 0] = values
        return spread

    def _places(self, targets: Any) -> Indices:
        """Among the predictor's own, of those `targets` that have no fault."""
        return np.asarray((np.cumsum(self.faults == 0) - 1)[targets][self.faults[targets] == 0])

    @property
    def alpha(self) -> Values | None:
        return self._by_target("alpha")

    @property
    def cv_r2(self) -> Values | None:
        return self._by_target("cv_r2")

    @property
    def units(self) -> list[Values]:
        inverse = 1 / np.where(self.factors > 0, self.factors, np.inf)
        pairs = zip(band_slices(self.bands), self.bands, strict=True)
        return [inverse[place][: band.width] for place, band in pairs]

    @property
    def noise(self) -> CountNoise | None:
        return self._predictor.count_noise()

    @property
    def fitted_state(self) -> Any:
        return self.regressor and self.regressor.shown()

    def remarks(self) -> Iterator[str]:
        yield from self._predictor.remarks()
        if self.note:
            yield self.note

    def settings_from_state(self) -> RegressorSettings:
        return self._predictor.settings() or RegressorSettings(self.solver, "", None)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.precision)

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
        if only is not None:
            raise InputError(f"a {self.solver}'s prediction cannot be split by feature space")
        if not isinstance(columns, slice) or columns != slice(None):
            places, faults = self._places(columns), self.faults[columns]
            if not len(places) or (some := self._predictor.of_targets(places)):
                part = replace(self, faults=faults, regressor=some if len(places) else None)
                return part.predict(features, start, stop, device, name=name)
        predicted = np.empty((stop - start, len(self.faults)), self.dtype)
        predicted[:, self.faults != 0] = np.nan
        fitted = self.faults == 0 if self.faults.any() else slice(None)
        by_rows = type(self._predictor).predict_windows is Predictor.predict_windows
        width = sum(band.size if by_rows else band.width for band in self.bands)
        on_card = min(device.tile(0) // max(width, len(self.faults)), _MOST_ROWS)
        rows = max(min(4096, max(64, block_bytes() // (8 * width))), on_card)
        if not device.is_host:  # a few float64 copies of the predictions must fit there
            rows = min(rows, max(1, device.room // (64 * len(self.faults))))
        with device.keeping(device.room // 2) as shelved:  # what a predictor fetches goes up once
            for first, last in spans(start, stop, rows):
                windows = self._windows(features, first, last, name, device)
                if self.regressor is None:
                    continue
                values = self.regressor.predict_windows(self.bands, windows, shelved)
                values = to_host(values if device.is_host else device.put(values, self.dtype))
                predicted[first - start : last - start, fitted] = values.reshape(last - first, -1)
        return predicted[:, columns]

    def _windows(
        self, features: Sequence[Matrix], start: int, stop: int, name: str, device: Device
    ) -> list[Array]:
        windows, xp = [], device.xp
        for band, matrix, centre, place in zip(
            self.bands, features, self.centres, band_slices(self.bands), strict=True
        ):
            window = band.window(matrix, start, stop, centre, centre, self.dtype, device=device)
            if not xp.all(xp.isfinite(window)):
                raise not_finite(name, band, to_host(window), row=start - band.last)
            window *= device.put(self.factors[place][: band.width], self.dtype)
            windows.append(window)
        return windows

    @property
    def degree(self) -> int:
        return self._predictor.highest_power()

    @property
    def keeps_orders(self) -> bool:
        return self._predictor.at_order(1) is not None

    def at_order(self, order: int) -> Fit:
        if self.regressor is None:
            return self
        lower = self.regressor.at_order(order)
        return super().at_order(order) if lower is None else replace(self, regressor=lower)

    @property
    def mean_row(self) -> NDArray[np.float64]:
        """The lagged features, in their own units, when they rest at their training means."""
        pairs = zip(self.bands, self.centres, strict=True)
        return np.concatenate([band.steady(centre) for band, centre in pairs])

    def polynomial(self, target: int | None = None) -> PolynomialNetwork:
        network = self._predictor.polynomial(int(self._places([self.checked_target(target)])[0]))
        return network.of_unscaled(self.mean_row, self.factors)

    @property
    def is_linear(self) -> bool:
        return self._predictor.coefficients() is not None

    def weights(self, index: int, targets: Indices, device: Device) -> NDArray[Any]:
        if not self.is_linear:
            return super().weights(index, targets, device)
        return self.slopes(targets, device)[index]

    @property
    def has_slopes(self) -> bool:
        return self._predictor.slopes(np.arange(0)) is not None

    def slopes(self, targets: Indices, device: Device) -> list[NDArray[Any]]:
        rows = np.full((len(targets), len(self.factors)), np.nan)
        rows[self.faults[targets] == 0] = self._predictor.slopes(self._places(targets))
        pairs = zip(self.bands, band_slices(self.bands), strict=True)
        return [(rows * self.factors)[:, at].T.reshape(b.n_terms, b.width, -1) for b, at in pairs]
