"""Scoring penalties for some targets, by the identity that `leave_out` states and prepares."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.ridge.equations import (
    solve_spectral,
)
from encoding.solvers.ridge.leave_out import HeldOut, SampleFactor, lag_products, spectral_filter
from encoding.solvers.ridge.search import Bound
from encoding.solvers.ridge.spectrum import generalised_loss
from streams.compute.devices import Array, Device, rows_of, to_host
from streams.matrices import Indices, Values
from streams.sources import spans

# One direction in this many counts as strong.
_STRONG_SHARE = 12
_PROBES = 24
# About four standard deviations of a bound's error.
_MARGIN = 12
# With λ / α above this, a residual is so small that rounding spoils the dual weights r / α.
_MOST_FIT = 1e4
# How many rows of residuals are kept for each target, on average and at most.
_KEPT = 1.5


class SampleCandidate:
    """A SampleFactor applied to responses (targets, samples) that are about their baselines."""

    def __init__(
        self,
        factor: SampleFactor,
        folds: list[HeldOut],
        responses: Array,
        freedom: int,
        device: Device,
    ) -> None:
        self.factor, self.folds, self.freedom, self.device = factor, folds, freedom, device
        self.alphas, self.validated = factor.alphas, bool(folds)
        self.responses, self.vectors = responses, device.put(np.asarray(factor.vectors))
        self.dtype = factor.vectors.dtype
        self.coordinates = responses @ self.vectors.T
        self.squares = tested_squares(responses, folds, device)
        count = len(factor.values)
        self.first_strong = count - max(count // _STRONG_SHARE, 1)
        self.weak = (np.arange(count) < self.first_strong) & np.isfinite(factor.values)
        self.filters: dict[int, tuple[int, Values]] = {}
        self.inflations: dict[int, tuple[Values, float]] = {}
        self.residuals: list[tuple[int, Indices, Array]] = []
        """Penalty, targets and filtered responses: a dual fit's weights are residuals over α."""

    def estimate(self) -> Values:
        """Generalised cross-validation, with each target's noise taken to be autoregressive.

        Smooth noise has more power along smooth directions, so fitting those overfits sooner.
        """
        device, dtype, xp = self.device, self.dtype, self.device.xp
        values = np.where(np.isfinite(self.factor.values), self.factor.values, 0)
        squares = to_host(xp.vecdot(self.responses, self.responses)).astype(np.float64)
        # Rounded to two places, so that targets share a few noise spectra.
        correlations = np.clip(lag_products(self.responses, device) / squares, -0.9, 0.9).round(2)
        rho, kind = np.unique(correlations, return_inverse=True)
        noise = 1 / (1 + rho[:, None] * (rho[:, None] - 2 * self.factor.smoothness))
        outside = max(self.freedom - int(np.count_nonzero(values)), 0)
        total = noise @ (values > 0) + outside / (1 + rho**2)
        fitted = (values / (values + self.alphas[:, None])).T
        gains = device.put(fitted * (2 - fitted), dtype)
        pieces = (self.coordinates[slice(*span), :] for span in spans(0, len(squares), 256))
        explained = to_host(xp.concat([(piece * piece) @ gains for piece in pieces]))
        return generalised_loss(squares, explained, (noise @ fitted / total[:, None])[kind])

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        losses = np.full(len(targets), np.inf)
        for penalty in np.unique(penalties).tolist():
            if len(self.factor.corrections[penalty]):
                some = targets[chosen := penalties == penalty]
                losses[chosen] = self._held_out_loss(penalty, some, self._filtered(penalty, some))
        return losses

    def loss_and_bound(self, penalty: int, targets: Indices) -> tuple[Values, Bound]:
        if not len(self.factor.corrections[penalty]):
            return np.full(len(targets), np.inf), lambda *_: None
        if self._needs_no_product(penalty):
            bound = partial(self._bound, None, targets, None)
            return self._approximate(None, targets, None, penalty)[0], bound
        filtered = self._filtered(penalty, targets)
        bound = partial(self._bound, penalty, targets, filtered)
        return self._held_out_loss(penalty, targets, filtered), bound

    def _filtered(self, penalty: int, targets: Indices) -> Array:
        """U diag(t) Uᵀ y."""
        device, (_, weights) = self.device, self._filter(penalty)
        # Under a huge penalty only the baselines, which come first, are left.
        used = int(np.flatnonzero(weights).max(initial=0)) + 1
        coordinates = rows_of(self.coordinates[:, :used], targets, device)
        filtered = (coordinates * device.put(weights[:used], self.dtype)) @ self.vectors[:used, :]
        self._keep(penalty, targets, filtered)
        return filtered

    def _needs_no_product(self, penalty: int) -> bool:
        """Whether the weak directions are fitted so little that only rounding would differ."""
        shift, weights = self._filter(penalty)
        if self.factor.to_weights is None or not shift or not weights[self.weak].any():
            return False  # a dual fit needs the product anyway, for its weights
        error = 3 * self._inflation(penalty)[1] * np.linalg.norm(weights[self.weak])
        return bool(error < 50 * np.finfo(self.dtype).eps * self.responses.shape[1])

    def _filter(self, penalty: int) -> tuple[int, Values]:
        if penalty not in self.filters:
            values, alpha = self.factor.values, self.alphas[penalty]
            self.filters[penalty] = spectral_filter(
                values, alpha, self.vectors.shape[1], self.dtype
            )
        return self.filters[penalty]

    def _held_out_loss(self, penalty: int, targets: Indices, filtered: Array) -> Values:
        """The loss, given U diag(t) Uᵀ y."""
        responses = rows_of(self.responses, targets, self.device)
        cross, squares = self._excess(penalty, responses, filtered)
        # The gain over predicting zero keeps its precision where the losses themselves would not.
        return np.asarray(self.squares[targets] + (2 * cross + squares))

    def _excess(self, penalty: int, responses: Array, filtered: Array) -> Values:
        """Σ y e and Σ e² over the scored samples, where the held-out residual is y + e."""
        device, xp, (shift, _) = self.device, self.device.xp, self._filter(penalty)
        corrections = device.put(np.asarray(self.factor.corrections[penalty]))
        sums, start = device.zeros((2, responses.shape[0]), np.float64), 0
        for fold in self.folds:
            measured, change = fold.of(responses, device), fold.of(filtered, device)
            correction = corrections[start : start + len(fold.samples), : fold.tested]
            start += len(fold.samples)
            excess = (measured + change if shift else change) @ correction
            excess += change[:, fold.scored]
            measured = measured[:, fold.scored]
            if not shift:
                excess -= measured
            sums[0, :] += xp.vecdot(measured, excess)
            sums[1, :] += xp.vecdot(excess, excess)
        return to_host(sums)

    def _bound(
        self,
        penalty: int | None,
        targets: Indices,
        filtered: Array | None,
        other: int,
        rows: Indices,
    ) -> Values | None:
        shift, want = self._filter(other)
        if not (shift and want[self.weak].any() and (penalty is None or self._filter(penalty)[0])):
            return None
        if not len(self.factor.corrections[other]):
            return np.full(len(rows), np.inf)
        some = None if filtered is None else rows_of(filtered, rows, self.device)
        loss, margin = self._approximate(penalty, targets[rows], some, other)
        return loss - margin

    def _approximate(
        self, penalty: int | None, targets: Indices, filtered: Array | None, other: int
    ) -> tuple[Values, Values]:
        """The loss at the `other` penalty, and its margin, from what `penalty` has `filtered`.

        On weak directions two filters are nearly in proportion, so only the strongest need a
        product. The residuals r then lack some e, which would add 2 rᵀMe + eᵀMe to the loss, where
        M holds each (G_bb)⁻². M's diagonal in the eigenbasis gives most of that, and the size of
        the rest of M sets the margin.
        """
        device, dtype, weak, (_, want) = self.device, self.dtype, self.weak, self._filter(other)
        have = 0 * want if penalty is None else self._filter(penalty)[1]
        ratio = float(want[weak].sum() / have[weak].sum()) if have[weak].any() else 0.0
        missing, first = want - ratio * have, self.first_strong
        coordinates = rows_of(self.coordinates, targets, device)
        strong = coordinates[:, first:] * device.put(missing[first:], dtype)
        near = strong @ self.vectors[first:, :]
        if ratio and filtered is not None:
            near += ratio * filtered
        loss = self._held_out_loss(other, targets, near)
        missing *= weak
        diagonal, spread = self._inflation(other)
        terms = np.stack([diagonal * missing * (2 + 2 * want - missing), missing**2], axis=1)
        change, lacking = to_host((coordinates * coordinates) @ device.put(terms, dtype)).T
        noise = self.squares[targets] / self.responses.shape[1]
        return loss + change, _MARGIN * spread * np.sqrt(lacking * noise)

    def _inflation(self, penalty: int) -> tuple[Values, float]:
        """Each weak direction's uᵀMu, and a typical |Mu − u uᵀMu|, from a few of them."""
        if penalty not in self.inflations:
            device, among = self.device, np.flatnonzero(self.weak)
            tried = np.unique(among[np.linspace(0, len(among) - 1, _PROBES).astype(int)])
            probes = rows_of(self.vectors, tried, device)
            cross, squares = self._excess(penalty, probes, device.xp.zeros_like(probes))
            scored = tested_squares(probes, self.folds, device)
            diagonal, along = scored + 2 * cross + squares, scored + cross
            spread = 2 * np.sqrt(np.mean(diagonal * np.abs(diagonal - along**2)))
            self.inflations[penalty] = np.interp(range(len(self.weak)), tried, diagonal), spread
        return self.inflations[penalty]

    def _keep(self, penalty: int, targets: Indices, filtered: Array) -> None:
        values = self.factor.values
        strongest = values[np.isfinite(values)].max(initial=0)
        room = _KEPT * len(self.squares) - sum(len(kept) for _, kept, _ in self.residuals)
        usable = self.factor.to_weights is None and strongest < _MOST_FIT * self.alphas[penalty]
        if usable and len(targets) <= room:
            self.residuals.append((penalty, targets, filtered))

    def coefficients(self, penalties: Indices, targets: Indices) -> NDArray[Any]:
        device = self.device
        if not self.residuals:
            return self._coefficients(penalties, targets)
        fitted = np.empty((len(targets), self.responses.shape[1]), self.dtype)
        pending = np.ones(len(targets), bool)
        for penalty, kept, filtered in self.residuals:
            rows = np.flatnonzero((penalties == penalty) & np.isin(targets, kept))
            residual = rows_of(filtered, np.searchsorted(kept, targets[rows]), device)
            if self._filter(penalty)[0]:
                residual = residual + rows_of(self.responses, targets[rows], device)
            fitted[rows], pending[rows] = to_host(residual / float(self.alphas[penalty])), False
        if pending.any():
            fitted[pending] = self._coefficients(penalties[pending], targets[pending])
        return fitted

    def _coefficients(self, penalties: Indices, targets: Indices) -> NDArray[Any]:
        device, factor = self.device, self.factor
        basis = (
            self.vectors if factor.to_weights is None else device.put(np.asarray(factor.to_weights))
        )
        coordinates, alpha = rows_of(self.coordinates, targets, device), self.alphas[penalties]
        return to_host(solve_spectral(coordinates, factor.values, alpha, basis, device))


def tested_squares(responses: Array, folds: list[HeldOut], device: Device) -> Values:
    """Each target's sum of squares over the samples that are scored."""
    squares = np.zeros(responses.shape[0])
    for fold in folds:
        scored = fold.of(responses, device)[:, fold.scored]
        squares += to_host(device.xp.vecdot(scored, scored))
    return squares
