"""A fitted GLM. With history or coupling it holds two models of each unit."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.family import Family
from encoding.solvers.feedback import Feedback, Measured
from encoding.solvers.glm.simulation import ceilings, run_forward
from encoding.solvers.noise import CountNoise
from encoding.solvers.predictor import Predictor, PredictorFit
from streams.compute.devices import Array, Device, dtype_of, to_host
from streams.compute.resident import fetch
from streams.matrices import Indices, Matrix, Values
from streams.sources import block_bytes, spans
from streams.storage.records import storable


@storable("glm rates")
@dataclass(frozen=True, eq=False)
class Rates(Predictor):
    """Expected counts, link(X wᵀ + level), or with no `family` the drive itself.

    Attributes
    ----------
    weights : (units, columns).
    level : The baseline of a day that is not known: the one that gives the days' mean rate.
    baselines : (units, days).
    dispersion : Of a negative binomial.
    """

    family: Family | None
    weights: Matrix
    level: Values
    baselines: Matrix
    alpha: Values
    cv_r2: Values
    dispersion: Values

    def predict_rows(self, rows: Array, device: Device) -> Array:
        dtype = dtype_of(rows)
        drive = rows @ fetch(self.weights, device, dtype=dtype).T + device.put(self.level, dtype)
        return drive if self.family is None else self.family.expected(drive, device.xp)

    def slopes(self, targets: Indices) -> NDArray[Any]:
        gain = np.ones(len(self.level))
        if self.family is not None:
            above, below = (self.family.expected(self.level + side) for side in (1e-5, -1e-5))
            gain = (above - below) / 2e-5
        return np.asarray(self.weights)[targets] * gain[targets, None]

    def of_targets(self, targets: Indices) -> "Rates":
        arrays = self.weights, self.level, self.baselines, self.alpha, self.cv_r2, self.dispersion
        return Rates(self.family, *(np.asarray(each)[targets] for each in arrays))

    def on_day(self, day: int) -> "Rates":
        return replace(self, level=np.asarray(self.baselines)[:, day])


@storable("glm solution")
@dataclass(frozen=True, eq=False, kw_only=True)
class CountFit(PredictorFit):
    """Its `regressor` predicts from the stimulus alone, and so needs no response.

    Attributes
    ----------
    days : The name of each baseline's group of runs.
    whole, filters : The model that also sees past spikes: its stimulus's part, and the rest.
    measured : The spikes of the run that is to be predicted with them.
    """

    regressor: Rates
    family: Family
    days: list[str]
    whole: Rates | None = None
    filters: Feedback | None = None
    measured: Measured | None = field(default=None, metadata={"stored": False})

    @property
    def feedback(self) -> Feedback | None:
        return self.filters

    @property
    def noise(self) -> CountNoise:
        return self._noise(self.regressor)

    @property
    def noise_with_history(self) -> CountNoise | None:
        return None if self.whole is None else self._noise(self.whole)

    def _noise(self, rates: Rates) -> CountNoise:
        if self.family.noise != "negative_binomial":
            return CountNoise(self.family.noise)
        dispersion = np.ones(len(self.faults))
        dispersion[self.faults == 0] = rates.dispersion
        return CountNoise(self.family.noise, dispersion)

    def for_run(self, group: str, measured: Measured | None = None) -> "CountFit":
        fit = replace(self, measured=measured if self.whole else None)
        # Runs are numbered anew in each call, so only a day's name means the same run again.
        if not (group.startswith("day ") and group in self.days):
            return fit
        day = self.days.index(group)
        whole = self.whole and self.whole.on_day(day)
        return replace(fit, regressor=self.regressor.on_day(day), whole=whole)

    @property
    def _drive(self) -> PredictorFit:
        """What the stimulus and the baseline give to the whole model, before the link."""
        rates = replace(self.whole or self.regressor, family=None)
        state = self.bands, self.centres, self.factors, rates, self.faults
        return PredictorFit(*state, self.solver, self.precision)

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
        if self.measured is None or self.filters is None:
            return super().predict(features, start, stop, device, columns, only, name)
        values = self._drive.predict(features, start, stop, device, only=only, name=name)
        channels, filters = self.filters.channels, self.filters
        ceiling = np.inf if self.family.noise == "bernoulli" else ceilings(self.family, filters)
        for first, last in spans(start, stop, max(64, block_bytes() // filters.bytes_a_sample)):
            drive = filters.drive(self.measured, first, last, device, self.dtype)
            rows = slice(first - start, last - start)
            own = values[rows, channels]
            # A burst longer than any in training would multiply the rate without bound.
            values[rows, channels] = np.minimum(own + to_host(drive), np.maximum(own, ceiling))
        return self.family.expected(values[:, columns])

    def simulate(
        self,
        features: Sequence[Matrix],
        generator: np.random.Generator,
        device: Device,
        name: str,
    ) -> tuple[NDArray[Any], dict[int, int]]:
        if self.filters is None or (noise := self.noise_with_history) is None:
            return super().simulate(features, generator, device, name)
        values = self._drive.predict(features, 0, len(features[0]), device, name=name)
        return values, run_forward(values, self.family, noise, self.filters, generator)

    def weights(self, index: int, targets: Indices, device: Device) -> NDArray[Any]:
        """On the link's scale, and of the model with history if there is one."""
        return self._drive.slopes(targets, device)[index]
