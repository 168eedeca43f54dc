"""Sparse coupling: the group lasso, and a test of each connection.

A unit minimises loss(w) + ½ Σ penalties · w² + Σ_s λ_s ‖c_s‖, where c_s are the weights of source
unit s. That sets whole filters to zero. Each pass gives the exact gradient, and the step minimises
the group penalty plus a quadratic with the unit's own Hessian, by ADMM (proximal Newton).
"""

import numpy as np
from scipy.special import chdtri

from encoding.solvers.glm.descent import MOST_PASSES, rounding_of, shares_of, shorter
from encoding.solvers.glm.metric import StepMetric
from streams.matrices import Flags, Indices, Values

THRESHOLDS = np.array([-1.5, -1, -0.5, 0, 0.4, 0.8, 1.2, 1.6, 2.1, 2.8, 4, 6, 10])
"""The penalties to choose from: how far above its size by chance a source's gradient must be for
that source to be kept, in standard deviations of one weight's gradient."""
USUAL_THRESHOLD = 5
_MOST_ROUNDS, _RELAXATION = 60, 1.6
_WORTH_MEASURING = 0.05  # a p-value above this is no discovery, however the evidence scatters


class GroupLasso:
    """For the units of a `metric` that has each one's own Hessian. `penalties` are ridge's."""

    def __init__(self, metric: StepMetric, penalties: Values) -> None:
        self.metric, self.penalties, samples = metric, penalties, metric.passes.samples
        self.place, self.sources = metric.passes.layout.coupling, len(samples.channels)
        self.itself = np.arange(samples.units.start, samples.units.stop)
        diagonals = np.array(
            [metric.own[unit].hessian.diagonal() for unit in range(len(penalties))]
        )
        self.curvature = self._by_source(diagonals).mean(axis=1, dtype=np.float64) + 1e-12
        self.chance = np.sqrt(self._by_source(diagonals).shape[1])

    def _by_source(self, weights: Values) -> Values:
        """The coupling's part of the last axis, as (..., bases, sources)."""
        return weights[..., self.place].reshape(*weights.shape[:-1], -1, self.sources)

    def statistics(self, weights: Values) -> Values:
        """Wald's χ² for each unit and source, from the optimum without the group penalty.

        Bursts scatter more than the noise says, so it is divided by any excess that is measured.
        """
        found = np.empty(self.curvature.shape)
        for unit, own in enumerate(self._by_source(weights[:, 0])):
            factor = self.metric.factor(unit, self.penalties[unit], 1.0).astype(np.float64)
            columns = np.ascontiguousarray(self._by_source(factor).T)
            solved = np.linalg.solve(columns @ columns.mT, own.T[..., None])
            found[unit] = np.vecdot(own.T, solved[..., 0])
        found[np.arange(len(found)), self.itself] = np.nan
        passes = self.metric.passes
        basis = passes.samples.settings.coupling
        assert basis is not None
        tested = found > chdtri(basis.shape[1], _WORTH_MEASURING)
        return found / np.maximum(passes.scatter(weights, tested, len(basis)), 1)

    def minimise(
        self, weights: Values, units: Indices, folds: Flags, thresholds: Values, tolerance: Values
    ) -> tuple[Values, Flags]:
        """As `descent.minimise`, with one of the `THRESHOLDS` for each unit."""
        metric, weights, shares = self.metric, weights.copy(), shares_of(self.metric, folds)
        share = float(shares.mean())
        sizes = np.maximum(self.chance + thresholds, 0.2)[:, None, None]
        strengths = sizes * np.sqrt(self.curvature[units, None] * shares[:, None])

        def group_penalty(at: Values, which: Indices) -> Values:
            return np.vecdot(strengths[which], np.linalg.norm(self._by_source(at), axis=2))

        def evaluated(at: Values, which: Indices) -> tuple[Values, Values]:
            loss, gradient = metric.passes.gradient(at, units[which], folds)
            pull = self.penalties[units[which], None] * at
            return loss + np.vecdot(pull, at) / 2 + group_penalty(at, which), gradient + pull

        going, converged = np.arange(len(units)), np.zeros(len(units), bool)
        loss, gradient = evaluated(weights, going)
        # A step that is refused is followed by one under a stiffer quadratic.
        length, patience = np.ones(loss.shape), 3 * np.ceil(metric.patience(len(shares)))
        for count in range(MOST_PASSES):
            if count and count % patience == 0:
                metric.measure(weights[going], units[going], exact=True)
            scales = length * share / shares
            trial = np.array(
                [
                    self._step(
                        units[i],
                        weights[i],
                        gradient[i],
                        strengths[i],
                        scales[i],
                        share,
                        tolerance[i],
                    )
                    for i in going
                ]
            )
            step = trial - weights[going]
            slope = np.vecdot(gradient[going], step)
            slope += group_penalty(trial, going) - group_penalty(weights[going], going)
            done = np.abs(slope) <= 2 * tolerance[going, None] * length[going]
            converged[going] = finished = done.all(axis=1)
            weights[going[finished]] = trial[finished]
            going, trial, step, slope = (each[~finished] for each in (going, trial, step, slope))
            if not len(going):
                break
            with np.errstate(over="ignore", invalid="ignore"):
                new_loss, new_gradient = evaluated(trial, going)
                rise, bend = new_loss - loss[going], np.vecdot(new_gradient - gradient[going], step)
                hidden = (rise <= rounding_of(metric, units[going], loss[going])) & (
                    bend <= -1.8 * slope
                )
                taken = np.isfinite(bend) & ((rise <= 1e-4 * np.minimum(slope, 0)) | hidden)
                # Where the quadratic is too flat, steps overshoot, and would do so again.
                best = np.nan_to_num(-slope / bend, nan=1).clip(0.6, 1.5)
            length[going] = (length[going] * np.where(taken, best, shorter(slope, rise))).clip(
                1e-8, 2
            )
            weights[going] = np.where(taken[..., None], trial, weights[going])
            gradient[going] = np.where(taken[..., None], new_gradient, gradient[going])
            loss[going] = np.where(taken, new_loss, loss[going])
        return weights, converged

    def _step(
        self,
        unit: int,
        weights: Values,
        gradient: Values,
        strengths: Values,
        scales: Values,
        share: float,
        tolerance: float,
    ) -> Values:
        """The least of the quadratic and the group penalty, for one unit's folds."""
        gradient, strengths = gradient * scales[:, None], strengths * scales[:, None]
        stiffness = share * self.curvature[unit] + self._by_source(self.penalties[unit])[0]
        penalties = self.penalties[unit].copy()
        self._by_source(penalties)[:] += stiffness
        factor = self.metric.factor(int(unit), penalties, share)
        first, limits = self._by_source(weights), (strengths / stiffness)[:, None]
        sparse, dual = first, -self._by_source(gradient) / stiffness
        for _ in range(_MOST_ROUNDS):
            pull = -gradient
            self._by_source(pull)[:] += stiffness * (sparse - dual - first)
            found = weights + pull.astype(factor.dtype) @ factor.T @ factor
            dense, before = self._by_source(found), sparse
            mixed = dual + sparse + _RELAXATION * (dense - sparse)
            norms = np.sqrt(np.sum(mixed**2, axis=1, keepdims=True))
            sparse = mixed * (1 - limits / np.maximum(norms, limits))
            dual = mixed - sparse
            left = np.sum(stiffness * ((dense - sparse) ** 2 + (sparse - before) ** 2), axis=(1, 2))
            whole = np.sum(stiffness * (sparse - first) ** 2, axis=(1, 2))
            if np.all(left <= 1e-3 * (whole + tolerance * scales**2)):
                break
        sparse[..., self.itself[unit]] = 0
        dense[:] = sparse
        return found
