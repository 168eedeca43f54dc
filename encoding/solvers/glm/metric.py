"""Estimates of each unit's Hessian, by which its gradient is turned into a step.

Units share X, so to begin with one decomposition serves them all: a unit's Hessian is near its
spikes times the covariance of X. That fails for a unit that fires in a small part of the stimulus's
range, as a place cell does, and for sharp history filters. Such a unit gets a Hessian of its own,
once the passes that it has taken have cost as much as one would.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.solvers.glm.passes import Passes
from streams.compute.algebra import column_sums, eigh
from streams.compute.devices import rows_of, to_host
from streams.matrices import Indices, Matrix, Values

MOST_DECOMPOSED = 4096
"""Columns. More are taken as uncorrelated."""
MOST_OWN = 1024
"""Weights in a unit's own Hessian, unless it has coupling."""
_SAMPLES_A_WEIGHT, _FEWEST_SAMPLES, _FEWEST_PASSES = 20, 4000, 7
# Keeps the Hessian invertible where a unit never fires, or is absent.
_LEAST_CURVATURE = 1e-4
# A search starts at a penalty of no less than this many times a column's mean variance.
_LEAST_START = 30

Spectrum = tuple[Values, Matrix | None, Matrix]
"""The covariance of X within baselines, as eigenvalues and eigenvectors by row, and X's means."""


def spectrum_of(design: LazyDesign, rows: int) -> Spectrum:
    device, dtype, (number, columns) = design.resources.device, design.plan.dtype, design.shape
    whole = columns <= MOST_DECOMPOSED
    gram = device.zeros((columns, columns) if whole else (columns,), np.float64)
    sums = device.zeros((design.groups.max() + 1, columns), np.float64)
    for run, start, stop in design.blocks(rows):
        valid = np.flatnonzero(design.cells[run][start:stop] >= 0)
        if len(valid):
            block = rows_of(design.rows(run, start, stop, dtype), valid, device)
            gram += block.T @ block if whole else column_sums(block, device, squared=True)
            sums[int(design.groups[run]), :] += column_sums(block, device)
    sizes = np.bincount(design.groups, [each.count for each in design.recordings])[:, None]
    means = to_host(sums) / sizes
    if not whole:
        return np.maximum(to_host(gram) - np.sum(sizes * means**2, axis=0), 0) / number, None, means
    gram -= device.put(means.T) @ sums
    values, vectors = eigh(gram, device)
    return np.maximum(values, 0) / number, to_host(vectors), means


@dataclass(eq=False)
class _Own:
    hessian: NDArray[Any]
    key: tuple[float, bytes] | None = None
    factor: Any = None
    """L⁻¹, where L Lᵀ is the Hessian with the share and the penalties of `key`."""


class StepMetric:
    """For the units of a batch. `start` has their baselines, and no other weight.

    Attributes
    ----------
    mass : (units, baselines), the curvature along each baseline.
    centres : (units, stimulus columns), how far X's mean moves when weighted by the curvature.
    """

    def __init__(self, passes: Passes, spectrum: Spectrum, start: Values) -> None:
        self.passes, self.values, self.means = passes, spectrum[0], np.asarray(spectrum[2])
        self.vectors = None if spectrum[1] is None else np.asarray(spectrum[1])
        samples, layout = passes.samples, passes.layout
        curvature = passes.family.curvature(
            start[:, 0, layout.baselines], passes.dispersion[:, None]
        )
        self.mass = curvature * samples.number.sum(axis=0) + _LEAST_CURVATURE
        self.centres = np.zeros((samples.n_units, layout.n_stimulus))
        self.own: dict[int, _Own] = {}
        self.allows_own = layout.size <= MOST_OWN or samples.layout.n_coupling > 0
        self.wanted = max(_SAMPLES_A_WEIGHT * layout.size, _FEWEST_SAMPLES)

    def patience(self, folds: int) -> float:
        """How many passes cost as much as a unit's own Hessian."""
        if not self.allows_own:
            return np.inf
        number, size = self.passes.samples.design.shape[0], self.passes.layout.size
        cost = (min(self.wanted, number) + 4 * size) * size / (4 * number * folds)
        return max(_FEWEST_PASSES, cost)

    def measure(self, weights: Values, units: Indices, exact: bool = False) -> None:
        """Give some units Hessians of their own, at the mean of their folds' `weights`."""
        for unit in units.tolist():
            self.own.pop(unit, None)
        layout, typical = self.passes.layout, weights.mean(axis=1, keepdims=True)
        # A fold in which a unit is silent on some day has a baseline far below the others'.
        typical[..., layout.baselines] = np.median(weights[..., layout.baselines], 1, keepdims=True)
        hessians = self.passes.hessians(typical, units, np.inf if exact else self.wanted)
        self.own |= {u: _Own(h.copy()) for u, h in zip(units.tolist(), hessians, strict=True)}

    def solve(self, gradient: Values, units: Indices, penalties: Values, share: float) -> Values:
        """(share · H + diag(penalties))⁻¹ gradient, for each unit's folds."""
        steps = np.empty_like(gradient)
        usual = np.array([unit not in self.own for unit in units.tolist()])
        if usual.any():
            steps[usual] = self._shared(gradient[usual], units[usual], penalties[usual], share)
        for index in np.flatnonzero(~usual):
            factor = self.factor(int(units[index]), penalties[index], share)
            steps[index] = gradient[index].astype(factor.dtype) @ factor.T @ factor
        return steps

    def factor(self, unit: int, penalties: Values, share: float) -> NDArray[Any]:
        """F, such that Fᵀ F = (share · H + diag(penalties))⁻¹ for a unit's own H."""
        from scipy.linalg import lapack

        own, key = self.own[unit], (share, penalties.tobytes())
        # Rounding may have left the Hessian a little short of positive.
        margin = 16 * float(np.finfo(own.hessian.dtype).eps)
        while own.key != key:
            matrix = share * own.hessian.astype(np.float64)
            added = penalties + margin * matrix.diagonal()
            added += np.where(added + matrix.diagonal() > 0, 0, 1)
            baselines = self.passes.layout.baselines
            added[baselines] += np.maximum(_LEAST_CURVATURE - matrix.diagonal()[baselines], 0)
            matrix[np.diag_indices_from(matrix)] += added
            lower, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
            if not failed or margin > 1:
                inverse = lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]
                own.key, own.factor = key, inverse.astype(own.hessian.dtype)
            margin *= 30
        return own.factor

    def _shared(self, gradient: Values, units: Indices, penalties: Values, share: float) -> Values:
        layout, samples = self.passes.layout, self.passes.samples
        mass, centres = share * self.mass[units, None], self.centres[units, None]
        total, by_baseline = mass.sum(axis=2, keepdims=True), gradient[..., layout.baselines]
        steps = np.empty_like(gradient)
        # About the weighted mean of X, the weights are independent of the baselines.
        moved = by_baseline @ self.means + by_baseline.sum(axis=2, keepdims=True) * centres
        step = self._rotated(gradient[..., layout.stimulus] - moved)
        floor = np.finfo(samples.dtype).eps * self.values.max() + np.finfo(np.float32).tiny
        step /= total * np.maximum(self.values, floor) + penalties[:, None, layout.stimulus]
        steps[..., layout.stimulus] = step = self._rotated(step, back=True)
        back = step @ self.means.T + np.sum(step * centres, axis=2, keepdims=True)
        steps[..., layout.baselines] = by_baseline / mass - back
        if layout.n_history:
            assert samples.settings.history is not None
            variance = samples.squares.sum(axis=(0, 2)) / samples.number.sum(axis=(0, 2))
            power = variance[units, None, None] * np.sum(samples.settings.history**2, axis=0)
            place = layout.history
            steps[..., place] = gradient[..., place] / (total * power + penalties[:, None, place])
        return steps

    def _rotated(self, values: Values, back: bool = False) -> Values:
        if self.vectors is None:
            return values
        flat = values.reshape(-1, values.shape[2]) @ (self.vectors if back else self.vectors.T)
        return flat.reshape(values.shape)

    def likely_alphas(self, gradient: Values, alphas: Values) -> Indices:
        """For each unit, the place of the penalty with the least risk, were the loss quadratic.

        `gradient` is the loss's where only the baselines are fitted. The risk is Stein's estimate.
        """
        curvature = self.mass.sum(axis=1, keepdims=True) * self.values + np.finfo(float).tiny
        signal = self._rotated(gradient[..., self.passes.layout.stimulus])[:, 0] ** 2
        risks = []
        for alpha in alphas:
            damped = 1 / (curvature + alpha + 1e-6 * curvature.max(axis=1, keepdims=True))
            kept = curvature * damped
            risks.append(np.sum(2 * kept - signal * damped * (2 - kept), axis=1))
        # Where any large penalty is as good as another, a search could not tell which way to go.
        places = np.argmax(np.array(risks) <= np.min(risks, axis=0) + 0.5, axis=0)
        # Bursts look like signal here, and under faint penalties the held-out loss is erratic. So
        # a search reaches those only from above, and only while it gains.
        firm = np.searchsorted(alphas, _LEAST_START * self.values.mean())
        return np.maximum(places, min(firm, len(alphas) - 1))
