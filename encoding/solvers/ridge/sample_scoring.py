"""Scoring penalties for some targets, by the identity that `leave_out` states and prepares."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from encoding.solvers.ridge.equations import (
    solve_spectral,
)
from encoding.solvers.ridge.leave_out import FoldBatch, SampleFactor, lag_products, spectral_filter
from encoding.solvers.ridge.search import Bound
from encoding.solvers.ridge.spectrum import generalised_loss
from streams.compute.devices import Array, Device, rows_of, to_host
from streams.compute.resident import fetch
from streams.matrices import Indices, Values
from streams.sources import spans

# One direction in this many counts as strong.
_STRONG_SHARE = 12
_PROBES = 24
# About four standard deviations of a bound's error.
_MARGIN = 12
# With λ / α above this, a residual is so small that rounding spoils the dual weights r / α.
MOST_FIT = 1e4
# How many rows of residuals are kept for each target, on average and at most.
_KEPT = 1.5


def estimated_losses(
    factor: SampleFactor, responses: Array, coordinates: Array, freedom: int, device: Device
) -> Values:
    """Generalised cross-validation, with each target's noise taken to be autoregressive.

    Smooth noise has more power along smooth directions, so fitting those overfits sooner.
    """
    dtype, xp = factor.vectors.dtype, device.xp
    values = np.where(np.isfinite(factor.values), factor.values, 0)
    squares = to_host(xp.vecdot(responses, responses)).astype(np.float64)
    # Rounded to two places, so that targets share a few noise spectra.
    correlations = np.clip(lag_products(responses, device) / squares, -0.9, 0.9).round(2)
    rho, kind = np.unique(correlations, return_inverse=True)
    noise = 1 / (1 + rho[:, None] * (rho[:, None] - 2 * factor.smoothness))
    outside = max(freedom - int(np.count_nonzero(values)), 0)
    total = noise @ (values > 0) + outside / (1 + rho**2)
    fitted = (values / (values + factor.alphas[:, None])).T
    gains = device.put(fitted * (2 - fitted), dtype)
    step = max(256, device.tile(0) // len(values))
    pieces = (coordinates[slice(*span), :] for span in spans(0, len(squares), step))
    explained = to_host(xp.concat([(piece * piece) @ gains for piece in pieces]))
    return generalised_loss(squares, explained, (noise @ fitted / total[:, None])[kind])


class SampleCandidate:
    """A SampleFactor applied to responses (targets, samples) that are about their baselines.

    `squares` are their `tested_squares`.
    """

    def __init__(
        self,
        factor: SampleFactor,
        folds: list[FoldBatch],
        responses: Array,
        squares: Values,
        freedom: int,
        device: Device,
    ) -> None:
        self.factor, self.folds, self.freedom, self.device = factor, folds, freedom, device
        self.alphas, self.validated = factor.alphas, bool(folds)
        self.responses, self.vectors = responses, fetch(factor.vectors, device)
        self.dtype = factor.vectors.dtype
        self.coordinates = responses @ self.vectors.T
        self.squares = squares
        count = len(factor.values)
        self.first_strong = count - max(count // _STRONG_SHARE, 1)
        self.weak = (np.arange(count) < self.first_strong) & np.isfinite(factor.values)
        self.filters: dict[int, tuple[int, Values]] = {}
        self.inflations: dict[int, tuple[Values, float]] = {}
        self.residuals: list[tuple[int, Indices, Array]] = []
        """Penalty, targets and filtered responses: a dual fit's weights are residuals over α.

        Only the processor keeps them. A card makes one product sooner than it picks through these.
        """

    def estimate(self) -> Values:
        return estimated_losses(
            self.factor, self.responses, self.coordinates, self.freedom, self.device
        )

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        device, losses = self.device, np.full(len(targets), np.inf)
        pairs = np.flatnonzero(self.factor.resolved[penalties])
        # The processor takes one penalty at a time, and a card all whose filters have one form.
        forms = np.array([self._filter(penalty)[0] for penalty in range(len(self.alphas))])
        kinds = penalties[pairs] if device.is_host else forms[penalties[pairs]]
        step, sums = max(len(self.squares), device.tile(0) // self.responses.shape[1]), []
        for alike in np.split(pairs, np.flatnonzero(np.diff(kinds)) + 1):
            for first, last in spans(0, len(alike), step):
                own, some = penalties[alike[first:last]], targets[alike[first:last]]
                responses = self._rows(self.responses, own, some)
                sums.append(self._excess(own, responses, self._filtered(own, some)))
        if sums:
            losses[pairs] = self._total(targets[pairs], device.xp.concat(sums, axis=1))
        return losses

    def loss_and_bound(self, penalty: int, targets: Indices) -> tuple[Values, Bound]:
        if not self.factor.resolved[penalty]:
            return np.full(len(targets), np.inf), lambda *_: None
        if self._needs_no_product(penalty):
            bound = partial(self._bound, None, targets, None)
            return self._approximate(None, targets, None, penalty)[0], bound
        filtered = self._filtered(np.full(len(targets), penalty), targets)
        bound = partial(self._bound, penalty, targets, filtered)
        return self._held_out_loss(penalty, targets, filtered), bound

    def _rows(self, array: Array, penalties: Indices, targets: Indices) -> Array:
        """A row for each pair. Targets ascend only within one penalty."""
        if penalties[0] == penalties[-1]:
            return rows_of(array, targets, self.device)
        return self.device.xp.take(array, self.device.put(targets), axis=0)

    def _filtered(self, penalties: Indices, targets: Indices) -> Array:
        """U diag(t) Uᵀ y, for each pair."""
        device, first, last = self.device, int(penalties[0]), int(penalties[-1])
        weights = np.array([self._filter(penalty)[1] for penalty in range(first, last + 1)])
        # Under a huge penalty only the baselines, which come first, are left.
        used = int(np.flatnonzero(weights.any(axis=0)).max(initial=0)) + 1
        gains = device.put(weights[:, :used], self.dtype)
        if first < last:
            gains = device.xp.take(gains, device.put(penalties - first), axis=0)
        coordinates = self._rows(self.coordinates[:, :used], penalties, targets)
        filtered = (coordinates * gains) @ self.vectors[:used, :]
        self._keep(first, targets, filtered)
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
        return self._total(
            targets, self._excess(np.full(len(targets), penalty), responses, filtered)
        )

    def _total(self, targets: Indices, sums: Array) -> Values:
        cross, squares = to_host(sums)
        # The gain over predicting zero keeps its precision where the losses themselves would not.
        return np.asarray(self.squares[targets] + (2 * cross + squares))

    def _excess(self, penalties: Indices, responses: Array, filtered: Array) -> Array:
        """Σ y e and Σ e² over the scored samples, where the held-out residual is y + e.

        Each row has one of the `penalties`, which ascend, and whose filters have one form.
        """
        device, xp, first = self.device, self.device.xp, int(penalties[0])
        shift, height = self._filter(first)[0], self.folds[-1].rows.stop
        edges = np.searchsorted(penalties, np.arange(first, penalties[-1] + 2)).tolist()
        rows = slice(first * height, (int(penalties[-1]) + 1) * height)
        corrections = fetch(self.factor.corrections, device, rows)
        corrections = xp.reshape(corrections, (len(edges) - 1, height, -1))
        sums = device.zeros((2, responses.shape[0]), np.float64)
        for batch in self.folds:
            measured, change, scored = batch.of(responses), batch.of(filtered), batch.scored
            own = batch.padded(corrections[:, batch.rows, : scored.stop - scored.start])
            left_out = measured + change if shift else change
            parts = [
                left_out[:, low:high, :] @ own[at, ...]
                for at, (low, high) in enumerate(pairwise(edges))
                if low < high
            ]
            excess = parts[0] if len(parts) == 1 else xp.concat(parts, axis=1)
            excess += change[..., scored]
            measured = measured[..., scored]
            if not shift:
                excess -= measured
            sums[0, :] += _over_folds(xp.vecdot(measured, excess), xp)
            sums[1, :] += _over_folds(xp.vecdot(excess, excess), xp)
        return sums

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
        if not self.factor.resolved[other]:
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
            cross, squares = to_host(
                self._excess(np.full(len(tried), penalty), probes, device.xp.zeros_like(probes))
            )
            scored = tested_squares(probes, self.folds, device)
            diagonal, along = scored + 2 * cross + squares, scored + cross
            spread = 2 * np.sqrt(np.mean(diagonal * np.abs(diagonal - along**2)))
            self.inflations[penalty] = np.interp(range(len(self.weak)), tried, diagonal), spread
        return self.inflations[penalty]

    def _keep(self, penalty: int, targets: Indices, filtered: Array) -> None:
        values = self.factor.values
        strongest = values[np.isfinite(values)].max(initial=0)
        room = _KEPT * len(self.squares) - sum(len(kept) for _, kept, _ in self.residuals)
        usable = self.factor.to_weights is None and strongest < MOST_FIT * self.alphas[penalty]
        if usable and len(targets) <= room and self.device.is_host:
            self.residuals.append((penalty, targets, filtered))

    def coefficients(self, penalties: Indices, targets: Indices) -> Array:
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
            fitted[rows], pending[rows] = residual / float(self.alphas[penalty]), False
        if pending.any():
            fitted[pending] = self._coefficients(penalties[pending], targets[pending])
        return fitted

    def _coefficients(self, penalties: Indices, targets: Indices) -> Array:
        device, factor = self.device, self.factor
        basis = self.vectors if factor.to_weights is None else fetch(factor.to_weights, device)
        coordinates, alpha = rows_of(self.coordinates, targets, device), self.alphas[penalties]
        return solve_spectral(coordinates, factor.values, alpha, basis, device)


def _over_folds(sums: Array, xp: Any) -> Array:
    return sums[0, :] if sums.shape[0] == 1 else xp.sum(sums, axis=0, dtype=xp.float64)


def tested_squares(responses: Array, folds: list[FoldBatch], device: Device) -> Values:
    """Each target's sum of squares over the samples that are scored."""
    squares = device.zeros((responses.shape[0],), np.float64)
    for batch in folds:
        scored = batch.of(responses)[..., batch.scored]
        squares += _over_folds(device.xp.vecdot(scored, scored), device.xp)
    return to_host(squares)
