"""A fitted linear model: its predictions, its weights, and what it needs to take more runs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, band_slices, design_rows
from encoding.design.recording import Recording, not_finite
from encoding.holdout.format_1 import Identities
from encoding.solvers.ridge.dual import Windows, dual_centres, lagged_kernel, training_windows
from encoding.solvers.ridge.pooling import Cell
from streams.compute.devices import Device, to_host
from streams.matrices import Matrix
from streams.sources import BLOCK_BYTES, spans
from streams.storage.records import storable

FAULTS = ("", "constant", "not finite", "absent from every run")
"""Why a target was not fitted, by its code."""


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
class Solution:
    """ŷ = lagged(features − centres) · w + intercept.

    `blocks` hold w, a row a target. In the dual form they hold a instead, and w = γ Xᵀa / scale²
    is made on demand from the training features in `support`.
    """

    bands: list[Band]
    centres: list[NDArray[np.float64]]
    scales: list[NDArray[np.float64]]
    blocks: list[Matrix]
    support: list[Recording] | None
    fit_intercept: bool
    intercept: NDArray[np.float64]
    alpha: NDArray[np.float64]
    priors: Matrix
    prior: NDArray[np.intp]
    cv_r2: NDArray[np.float64]
    faults: NDArray[np.int8]
    solver: str
    history: History | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.blocks[0].dtype
        return dtype

    @property
    def band_weights(self) -> NDArray[np.float64]:
        """γ, (targets, bands)."""
        return np.asarray(np.asarray(self.priors)[self.prior])

    def without_history(self) -> "Solution":
        return replace(self, history=None)

    def _coefficients(self, targets: NDArray[np.intp]) -> Iterator[tuple[Any, NDArray[Any]]]:
        """Where among `targets`, and the rows that go there, a stored block at a time."""
        first = 0
        for block in self.blocks:
            where = np.flatnonzero((targets >= first) & (targets < first + len(block)))
            if len(where):
                rows = targets[where] - first
                stored = block[rows.min() : rows.max() + 1]
                if np.all(np.diff(where) == 1) and np.all(np.diff(rows) == 1):
                    yield slice(where[0], where[-1] + 1), stored
                else:
                    yield where, stored[rows - rows.min()]
            first += len(block)

    def _support_windows(self, index: int) -> Windows:
        assert self.support is not None
        centres = dual_centres(self.support, None if self.fit_intercept else self.centres)
        return training_windows(self.bands[index], index, self.support, centres, self.dtype)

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
        """Samples [start, stop) of a run, as (samples, targets).

        With `only`, the part that those bands add to the intercept.
        """
        targets = np.arange(len(self.alpha))[columns]
        predicted = np.zeros((stop - start, len(targets)), self.dtype)
        gamma = self.band_weights[targets].astype(self.dtype)
        for index, (band, place) in enumerate(
            zip(self.bands, band_slices(self.bands), strict=True)
        ):
            if only is not None and index not in only:
                continue
            centre = self.centres[index]
            width = band.size if self.support is None else max(band.width, self.blocks[0].shape[1])
            step = max(512, BLOCK_BYTES // (width * self.dtype.itemsize))
            for first, last in spans(start, stop, step):
                window = band.window(features[index], first, last, centre, centre, self.dtype)
                if not np.isfinite(window).all():
                    raise not_finite(name, band, window, row=first - band.last)
                if self.support is None:
                    rows = design_rows([band], [device.put(window)], device)
                else:
                    own = Windows.of(window, last - first)
                    support = self._support_windows(index)
                    rows = lagged_kernel(band, self.scales[index], own, support, device, self.dtype)
                for where, block in self._coefficients(targets):
                    block = block[:, place] if self.support is None else block
                    part = to_host(rows @ device.put(block).T)
                    part = part if self.support is None else part * gamma[where, index]
                    predicted[first - start : last - start, where] += part
        intercept = self.intercept[targets]
        predicted += (intercept if only is None else 0 * intercept).astype(self.dtype)
        return predicted

    def weights(self, index: int, targets: NDArray[np.intp], device: Device) -> NDArray[Any]:
        """A band's weights in its features' own units, (terms, features, targets)."""
        band, place = self.bands[index], band_slices(self.bands)[index]
        weights = np.empty((band.n_terms, band.width, len(targets)), self.dtype)
        for where, block in self._coefficients(targets):
            if self.support is None:
                weights[..., where] = block[:, place].T.reshape(band.n_terms, band.width, -1)
                continue
            windows, gamma = self._support_windows(index), self.band_weights[targets[where], index]
            dual = device.put(block.T * gamma, self.dtype)
            for first, last in spans(0, band.width, max(64, BLOCK_BYTES // (32 * windows.height))):
                scaled = windows.read(slice(first, last)) / self.scales[index][first:last] ** 2
                for term, rows in enumerate(windows.terms(band, scaled.astype(self.dtype))):
                    weights[term, first:last][:, where] = to_host(device.put(rows).T @ dual)
        weights[..., self.faults[targets] != 0] = np.nan
        return weights
