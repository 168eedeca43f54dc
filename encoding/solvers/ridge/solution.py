"""A fitted linear model: its predictions, its weights, and what it needs to take more runs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, band_slices, design_rows
from encoding.design.recording import Recording, not_finite
from encoding.design.scaling import column_factors
from encoding.design.task import Earlier
from encoding.holdout.format_1 import Identities
from encoding.solvers.contract import PenalisedFit
from encoding.solvers.ridge.dual import Windows, dual_centres, lagged_kernel, training_windows
from encoding.solvers.ridge.equations import (
    band_spectra,
    solve_banded,
    solve_spectral,
)
from encoding.solvers.ridge.pooling import Cell
from encoding.solvers.ridge.problem import Penalties
from encoding.solvers.ridge.weightings import default_candidates, learns_weightings
from encoding.solvers.settings import RegressorSettings
from streams.compute.devices import Array, Device, add_up, to_host
from streams.matrices import Indices, Matrix, Values, stored_rows
from streams.sources import BLOCK_BYTES, block_bytes, spans
from streams.storage.records import storable


def usual_penalties(n_bands: int) -> Penalties:
    return Penalties(candidates=default_candidates(n_bands), learns=learns_weightings(n_bands))


def ridge_settings(penalties: Penalties, n_bands: int) -> RegressorSettings:
    """Those of the estimator that would search so."""
    values = {
        name: getattr(penalties, name) for name in ("alphas", "fit_intercept", "solver", "tol")
    }
    plain = penalties.alphas is None and not penalties.is_shared
    default = plain and vars(penalties) == vars(usual_penalties(n_bands))
    if penalties.is_shared:
        values["shared_alpha"] = penalties.shared
    if penalties.candidates == 1:
        return RegressorSettings("RidgeCV", "calcarine", values, default)
    values["n_candidates"] = None if default or penalties.learns else penalties.candidates
    return RegressorSettings("BandedRidgeCV", "calcarine", values, default)


@storable("history")
@dataclass(frozen=True, eq=False)
class History:
    """The training runs, as moments if there are `cells` and otherwise as samples."""

    recordings: list[Recording]
    identities: list[Identities | None]
    """Empty, but in a model that the first release fitted."""
    cells: list[Cell]
    token: str


@storable("solution")
@dataclass(frozen=True, eq=False)
class Solution(PenalisedFit):
    """ŷ = lagged(features − centres) · w + intercept.

    `blocks` hold w, a row a target. In the dual form they hold a instead, and w = γ Xᵀa / scale²
    is made on demand from the training features in `support`.

    `priors` are the weightings of the bands that were tried or learnt, and `prior` says which each
    target took. Those two names are a part of the stored format.
    """

    bands: list[Band]
    centres: list[Values]
    scales: list[Values]
    blocks: list[Matrix]
    support: list[Recording] | None
    fit_intercept: bool
    intercept: Values
    alpha: Values
    priors: Matrix
    prior: Indices
    cv_r2: Values
    faults: NDArray[np.int8]
    solver: str
    history: History | None = None
    penalties: Penalties = field(default_factory=Penalties)
    settings: RegressorSettings | None = None
    is_linear = splits_by_band = True

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.blocks[0].dtype
        return dtype

    @property
    def band_weights(self) -> Values:
        """γ, (targets, bands)."""
        return np.asarray(np.asarray(self.priors)[self.prior])

    @property
    def units(self) -> list[Values]:
        return [np.nan_to_num(each, posinf=0) for each in self.scales]

    @property
    def offered_alphas(self) -> Values | None:
        return self.penalties.alphas

    def settings_from_state(self) -> RegressorSettings:
        return ridge_settings(self.penalties, len(self.bands))

    def with_penalties(self, penalties: Any) -> "Solution":
        return replace(self, penalties=penalties)

    @property
    def takes_runs(self) -> bool:
        return self.history is not None

    @property
    def earlier(self) -> Earlier:
        if (history := self.history) is None:
            return super().earlier
        return Earlier(history.recordings, (), history.identities, history.cells, history.token)

    def without_history(self) -> "Solution":
        return replace(self, history=None)

    def about_zero(self) -> "Solution":
        return replace(self, intercept=np.where(np.isnan(self.intercept), np.nan, 0))

    @property
    def training(self) -> tuple[list[Recording], list[Cell]] | None:
        if self.history is not None:
            return self.history.recordings, self.history.cells
        return None if self.support is None else (self.support, [])

    def mixed(self, index: int, targets: Indices, mixture: Values, device: Device) -> Values:
        gamma = self.band_weights[targets, index]
        mixture = mixture if self.support is None else mixture * gamma
        both = np.vstack([mixture, mixture * self.alpha[targets] / gamma])
        block = add_up(both[:, where] @ rows for where, rows in stored_rows(self.blocks, targets))
        none, even = np.zeros(len(both), np.int8), np.ones((1, len(self.bands)))
        mixed = replace(self, blocks=[block], priors=even, prior=none.astype(np.intp), faults=none)
        return mixed.weights(index, np.arange(len(both)), device)

    def from_cells(self, cells: Sequence[Cell], targets: Indices, device: Device) -> "Solution":
        """w = (XᵀX + α)⁻¹ Xᵀy."""
        size = sum(band.size for band in self.bands)
        gram, weights = np.zeros((size, size)), np.zeros((len(targets), size))
        for moments in (cell.moments for cell in cells):
            gram += np.asarray(moments.gram)
            for where, rows in stored_rows([each.products for each in moments.targets], targets):
                weights[where] += rows
        numbers = np.unique(self.prior[targets])
        if len(numbers) > self.penalties.candidates and self.penalties.learns:
            weights, numbers = self._each_its_own(gram, weights, targets, device), numbers[:0]
        for number in numbers:
            among = self.prior[targets] == number
            factors = column_factors(self.bands, self.scales, np.asarray(self.priors)[number])
            with device.checked():
                found = device.xp.linalg.eigh(device.put(gram * np.outer(factors, factors)))
            values, vectors = to_host(found[0]), to_host(found[1]) * factors[:, None]
            # Above zero, so that a direction that rounding has made negative is not left out.
            values, alpha = np.maximum(values, np.finfo(float).tiny), self.alpha[targets[among]]
            weights[among] = solve_spectral(weights[among] @ vectors, values, alpha, vectors.T)
        by_target = ("intercept", "alpha", "prior", "cv_r2", "faults")
        kept = {name: getattr(self, name)[targets] for name in by_target}
        return replace(self, blocks=[weights], history=None, **kept)

    def _each_its_own(
        self, gram: Values, cross: Values, targets: Indices, device: Device
    ) -> Values:
        """The weights of targets with too many weightings among them to diagonalise each."""
        factors = column_factors(self.bands, self.scales, np.ones(len(self.bands)))
        whole, places = device.put(gram), band_slices(self.bands)
        _, owners, axes = band_spectra(whole, places, factors, np.float64, device)
        ridge = device.put((self.alpha[targets, None] / self.band_weights[targets])[:, owners])
        right = device.put(cross) @ axes.T
        return to_host(solve_banded(axes @ whole @ axes.T, right, ridge, 1e-7, None, device) @ axes)

    def _support_windows(self, index: int, device: Device) -> Windows:
        assert self.support is not None
        centres = dual_centres(self.support, None if self.fit_intercept else self.centres)
        return training_windows(self.bands[index], index, self.support, centres, self.dtype, device)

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
        targets = np.arange(len(self.alpha))[columns]
        # Columns are worked out in the order in which they are stored.
        order = np.argsort(targets, kind="stable")
        targets, dual, dtype = targets[order], self.support is not None, self.dtype
        intercept = device.put(self.intercept[targets] * (only is None), dtype)
        gamma = device.put(self.band_weights[targets], dtype)
        width = max(band.width if dual else band.size for band in self.bands)
        width = max(width, dual * self.blocks[0].shape[1])
        # Each step reads all the weights, so it takes 512 samples if it has the room.
        fit = block_bytes() // (max(width, len(targets)) * dtype.itemsize)
        step = max(fit, min(512, 4 * block_bytes() // (width * dtype.itemsize)), 16)
        step = max(step, 512 * (block_bytes() == BLOCK_BYTES))
        step = max(step, device.tile(0) // max(width, len(targets)))
        if not device.is_host:  # a few copies of the predictions must fit there
            step = min(step, max(1, device.room // (16 * dtype.itemsize * max(1, len(targets)))))

        def blocks() -> Iterator[tuple[Any, Array]]:
            return ((at, device.put(rows)) for at, rows in stored_rows(self.blocks, targets))

        size = len(targets) * self.blocks[0].shape[1] * dtype.itemsize
        held = list(blocks()) if size < device.room // 4 else None
        predicted = np.empty((stop - start, len(targets)), dtype)
        with device.keeping(device.room // 2) as device:
            for first, last in spans(start, stop, step):
                place = predicted[first - start : last - start]
                total = place if device.is_host else device.empty(place.shape, dtype)
                total[...] = intercept
                for index, columns in enumerate(band_slices(self.bands)):
                    if only is not None and index not in only:
                        continue
                    rows = self._rows(index, features[index], first, last, device, name)
                    for where, block in held or blocks():
                        at = where if isinstance(where, slice) else slice(where[0], where[-1] + 1)
                        part = rows @ (block if dual else block[:, columns]).T
                        total[:, at] += part * gamma[at, index] if dual else part
                if not device.is_host:
                    place[...] = to_host(total)
        return predicted if np.all(np.diff(order) > 0) else predicted[:, np.argsort(order)]

    def _rows(
        self, index: int, features: Matrix, first: int, last: int, device: Device, name: str
    ) -> Array:
        """What a band's coefficients multiply: lagged rows, or their kernel with the support."""
        band, centre = self.bands[index], self.centres[index]
        window = band.window(features, first, last, centre, centre, self.dtype, device=device)
        if not device.xp.all(device.xp.isfinite(window)):
            raise not_finite(name, band, to_host(window), row=first - band.last)
        if self.support is None:
            return design_rows([band], [window], device)
        own, support = (
            Windows.of(window, last - first, device),
            self._support_windows(index, device),
        )
        return lagged_kernel(band, self.scales[index], own, support, self.dtype)

    def weights(self, index: int, targets: Indices, device: Device) -> NDArray[Any]:
        band, place = self.bands[index], band_slices(self.bands)[index]
        weights = np.empty((band.n_terms, band.width, len(targets)), self.dtype)
        with device.keeping(device.room // 2) as device:
            for where, block in stored_rows(self.blocks, targets):
                if self.support is None:
                    weights[..., where] = block[:, place].T.reshape(band.n_terms, band.width, -1)
                    continue
                windows = self._support_windows(index, device)
                gamma = device.put(self.band_weights[targets[where], index], self.dtype)
                dual = device.put(block).T * gamma
                for cut in windows.cuts(band, 32):
                    # Twice, as a scale's square can be beyond float32.
                    factors = device.put(1 / self.scales[index][cut], self.dtype)
                    scaled = windows.read(cut) * factors * factors
                    for term, rows in enumerate(windows.terms(band, scaled)):
                        weights[term, cut][:, where] = to_host(rows.T @ dual)
        weights[..., self.faults[targets] != 0] = np.nan
        return weights
