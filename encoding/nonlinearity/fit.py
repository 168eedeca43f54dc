"""A fit whose predictions go through a monotone curve."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.nonlinearity.curves import Curves
from encoding.solvers.contract import Fit
from encoding.solvers.feedback import Measured
from encoding.solvers.polynomial import PolynomialNetwork
from encoding.solvers.settings import RegressorSettings
from streams.compute.devices import Device
from streams.errors import InputError
from streams.matrices import Indices, Matrix, Values
from streams.sources import spans
from streams.storage.records import storable

_CURVED_AT_ONCE = 2**17
_MOST_PROBABLE = 0.99  # that a curve makes a spike, as it would go on straight past 1
_KEPT = "The output nonlinearity was learnt before runs were added, and was kept."


def _inner(name: str) -> Any:
    return property(lambda fit: getattr(fit.inner, name))


@storable("curved fit")
@dataclass(frozen=True, eq=False)
class CurvedFit(Fit):
    """ŷ = curves(inner's prediction). Weights, kernels and penalties are those of the `inner` fit.

    Attributes
    ----------
    kept : Whether the inner fit has taken runs since the curves were learnt.
    centred : Whether each channel's training mean is taken from its predictions.
    sees_spikes : Whether the inner fit is given a run's past spikes. The curves are for what it
        predicts from the stimulus alone, so they are then left out.
    """

    inner: Fit
    curves: Curves
    settings: RegressorSettings | None = None
    kept: bool = False
    centred: bool = False
    sees_spikes: bool = False

    bands = _inner("bands")
    centres = _inner("centres")
    faults = _inner("faults")
    solver = _inner("solver")
    dtype = _inner("dtype")
    alpha = _inner("alpha")
    cv_r2 = _inner("cv_r2")
    noise = _inner("noise")
    feedback = _inner("feedback")
    noise_with_history = _inner("noise_with_history")
    units = _inner("units")
    band_weights = _inner("band_weights")
    fields = _inner("fields")
    offered_alphas = _inner("offered_alphas")
    has_slopes = _inner("has_slopes")
    has_gradients = _inner("has_gradients")
    degree = _inner("degree")
    keeps_orders = _inner("keeps_orders")
    takes_runs = _inner("takes_runs")
    earlier = _inner("earlier")
    fitted_state = _inner("fitted_state")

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
            raise InputError(
                "a prediction that has passed through a nonlinearity cannot be split by feature "
                "space; use `model.without_nonlinearity()`"
            )
        values = self.inner.predict(features, start, stop, device, columns, None, name)
        if self.sees_spikes:
            return values
        curves, curved = self.curves.of_channels(columns), np.empty_like(values)
        for first, last in spans(
            0, len(values), max(16, _CURVED_AT_ONCE // max(values.shape[1], 1))
        ):
            curved[first:last] = curves(values[first:last])
        if self.noise is not None and self.noise.name == "bernoulli":
            np.minimum(curved, np.maximum(values, _MOST_PROBABLE), out=curved)
        if self.centred:
            curved -= curves.means.astype(curved.dtype)
        return curved

    def for_run(self, group: str, measured: Measured | None = None) -> "CurvedFit":
        sees = measured is not None and self.feedback is not None
        return replace(self, inner=self.inner.for_run(group, measured), sees_spikes=sees)

    def simulate(
        self, features: Sequence[Matrix], generator: np.random.Generator, device: Device, name: str
    ) -> tuple[NDArray[Any], dict[int, int]]:
        if self.feedback is None:
            return super().simulate(features, generator, device, name)
        return self.inner.simulate(features, generator, device, name)

    def about_zero(self) -> "CurvedFit":
        return replace(self, centred=self.noise is None)

    def gradients(self, target: int) -> tuple[Values, Values]:
        return self.inner.gradients(target)

    def slopes(self, targets: Indices, device: Device) -> list[NDArray[Any]]:
        reach = max(max(band.last, -band.first, 0) for band in self.bands)
        steady: list[Matrix] = [np.tile(each, (2 * reach + 1, 1)) for each in self.centres]
        at_rest = self.inner.predict(steady, reach, reach + 1, device, targets)
        gains = self.curves.of_channels(targets).slopes(at_rest)[0]
        return [each * gains for each in self.inner.slopes(targets, device)]

    def at_order(self, order: int) -> Fit:
        return replace(self, inner=self.inner.at_order(order))

    def without_history(self) -> "CurvedFit":
        return replace(self, inner=self.inner.without_history())

    def around(self, updated: Fit) -> "CurvedFit":
        """The same curves, after an inner fit that has taken more runs."""
        return replace(self, inner=updated, kept=True)

    @property
    def update_note(self) -> str:
        return " ".join(filter(None, [self.inner.update_note, _KEPT * self.kept]))

    def remarks(self) -> Iterator[str]:
        yield from self.inner.remarks()
        yield from [_KEPT] * self.kept

    def settings_from_state(self) -> RegressorSettings:
        return self.inner.settings_from_state()

    def weights(self, index: int, targets: Indices, device: Device) -> NDArray[Any]:
        return self.inner.weights(index, targets, device)

    def polynomial(self, target: int | None = None) -> PolynomialNetwork:
        return self.inner.polynomial(target)
