"""A fit in which each target has a blend of ridge and one of a few learned kernels."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.task import Earlier
from encoding.solvers.contract import Fit
from encoding.solvers.kernel.learned.learning import Learning
from encoding.solvers.kernel.learned.terms import LearnedKernelFit
from encoding.solvers.polynomial import PolynomialNetwork, weighted_sum
from encoding.solvers.predictor import PredictorFit
from encoding.solvers.ridge.solution import Solution
from encoding.solvers.settings import RegressorSettings
from streams.compute.devices import HOST, Device
from streams.errors import InputError
from streams.matrices import Indices, Matrix, Values
from streams.sources import block_bytes, spans
from streams.storage.records import storable

_POINTS = 500


@storable("kernel blend")
@dataclass(frozen=True, eq=False)
class KernelBlend(Fit):
    """ŷ = share · kernels[choice] + (1 − share) · ridge, with a `choice` and `share` a target.

    Every fit holds all the targets, so that more runs can change both.
    """

    kernels: list[PredictorFit]
    ridge: Solution
    choice: Indices
    share: Values
    learning: Learning
    settings: RegressorSettings | None = None

    @property
    def _first(self) -> PredictorFit:
        return self.kernels[0]

    @property
    def bands(self) -> list[Band]:
        return self._first.bands

    @property
    def centres(self) -> list[Values]:
        return self._first.centres

    @property
    def faults(self) -> NDArray[np.int8]:
        return self._first.faults

    @property
    def solver(self) -> str:
        return self._first.solver

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._first.dtype

    @property
    def units(self) -> list[Values]:
        return self._first.units

    @property
    def _members(self) -> list[Fit]:
        return [*self.kernels, self.ridge]

    @property
    def _shares(self) -> Values:
        """(members, targets)."""
        chosen = np.arange(len(self.kernels))[:, None] == self.choice
        return np.vstack([chosen * self.share, 1 - self.share])

    @property
    def alpha(self) -> Values:
        """Of the part with the greater share."""
        alphas = np.array([each.alpha for each in self._members])
        return np.asarray(alphas[self._shares.argmax(axis=0), np.arange(len(self.choice))])

    @property
    def cv_r2(self) -> Values:
        """The parts' weighted mean. As squared error is convex, the blend's own is no lower."""
        scores, shares = np.array([each.cv_r2 for each in self._members]), self._shares
        return np.asarray(np.sum(np.where(shares > 0, scores, 0) * shares, axis=0))

    def _shared_out(self, targets: Indices) -> Iterator[tuple[Fit, Indices, Values]]:
        """Each fit that some of the `targets` use, with their places among them and its shares."""
        for fit, shares in zip(self._members, self._shares[:, targets], strict=True):
            if len(places := np.flatnonzero(shares)):
                yield fit, places, shares[places]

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
        targets = np.arange(len(self.choice))[columns]
        predicted = np.zeros((stop - start, len(targets)), self.dtype)
        for fit, places, shares in self._shared_out(targets):
            for first, last in spans(start, stop, max(256, block_bytes() // (8 * len(self.share)))):
                part = fit.predict(features, first, last, device, targets[places], name=name)
                part *= shares
                predicted[first - start : last - start, places] += part
        return predicted

    @property
    def has_slopes(self) -> bool:
        return True

    def slopes(self, targets: Indices, device: Device) -> list[NDArray[Any]]:
        slopes = [np.zeros((band.n_terms, band.width, len(targets))) for band in self.bands]
        for fit, places, shares in self._shared_out(targets):
            for whole, part in zip(slopes, fit.slopes(targets[places], device), strict=True):
                whole[..., places] += shares * part
        return slopes

    def _weights(self, target: int) -> Values:
        """Ridge's, on the lagged features in their own units."""
        parts = self.ridge.slopes(np.array([target]), HOST)
        return np.concatenate([each.ravel() for each in parts])[None].astype(np.float64)

    @property
    def has_gradients(self) -> bool:
        return True

    def gradients(self, target: int) -> tuple[Values, Values]:
        fit, share = self.kernels[self.choice[target]], self.share[target]
        assert isinstance(fit.regressor, LearnedKernelFit)
        place = int(np.count_nonzero(self.faults[:target] == 0))
        curved = fit.regressor.gradients(place, _POINTS) * fit.factors
        scale = self.learning.units * fit.factors
        units = 1 / np.where(scale > 0, scale, np.inf)
        return share * curved + (1 - share) * self._weights(target), units

    @property
    def degree(self) -> int:
        return self._first.degree

    def polynomial(self, target: int | None = None) -> PolynomialNetwork:
        at = self.checked_target(target)
        network, share = self.kernels[self.choice[at]].polynomial(at), self.share[at]
        weights, pairs = self._weights(at), zip(self.bands, self.ridge.centres, strict=True)
        bias = -weights @ np.concatenate([band.steady(centre) for band, centre in pairs])
        level = float(self.ridge.intercept[at])
        line = PolynomialNetwork(weights, bias, np.ones(1, int), np.ones(1), level)
        return weighted_sum([network, line], [share, 1 - share])

    @property
    def takes_runs(self) -> bool:
        return all(each.takes_runs for each in self._members)

    @property
    def earlier(self) -> Earlier:
        """The first kernel's, with this fit as the `state`."""
        found = [each.earlier for each in self._members]
        return replace(found[0], state=self, token="".join(each.token for each in found))

    @property
    def update_note(self) -> str:
        return self._first.note

    def without_history(self) -> "KernelBlend":
        kernels = [each.without_history() for each in self.kernels]
        return replace(self, kernels=kernels, ridge=self.ridge.without_history())

    def settings_from_state(self) -> RegressorSettings:
        told = self._first.settings_from_state()
        learnt = {"gamma": None, "center": None, "alphas": self.ridge.offered_alphas}
        return replace(told, values={**(told.values or {}), **learnt})

    @property
    def fitted_state(self) -> "KernelBlend":
        return self

    def remarks(self) -> Iterator[str]:
        shares = self.share[self.faults == 0]
        if count := np.count_nonzero(shares == 0):
            yield (
                f"{count:,} of {len(shares):,} channels are fitted by plain ridge, which did "
                "better than a kernel on held-out samples."
            )
        yield from self._first.remarks()
