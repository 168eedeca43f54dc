"""Banded ridge with many bands, where each target learns its own weighting of them.

A list of weightings covers many bands thinly, and each costs an eigendecomposition. Here a target
starts from its best ridge fit, and a few rounds of MacKay's rule then move each band's penalty to

    α_b = τ df_b / ‖w_b‖²,  with df_b = Σ λ / (λ + α_b) over the band's own eigenvalues.

τ stands for the noise, and is that of the first fit, Σ α_b ‖w_b‖² / Σ df_b. Every fold learns from
its own training cells, and the held-out error says after which round to stop, or not to begin.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from encoding.design.bands import band_slices
from encoding.design.plan import Shape, Step
from encoding.solvers.ridge.equations import band_spectra, solve_banded
from encoding.solvers.ridge.from_moments import MomentsSolver, in_basis
from encoding.solvers.ridge.pooling import Pooled, PooledTargets
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Choice, Chooser, choose
from encoding.solvers.ridge.solver import Prepared, RidgeCosts, RidgeJob
from encoding.solvers.ridge.weightings import OFF, band_weightings
from streams.compute.devices import Array, to_host
from streams.compute.resident import fetch, keep
from streams.matrices import Flags, Indices, Matrix, Values
from streams.storage.records import storable

_ROUNDS = 5
_PRODUCTS = 45  # with a fold's moments, that a target usually takes
# A first fit has at least so many degrees of freedom, or the rounds would end before they matter.
_LEAST_FIT = 3.0
# Bands whose variances differ by more than this are also tried with equal shares.
_UNEVEN = 2
_FINAL_SLACK = 0.01


def affordable(shape: Shape, candidates: int) -> bool:
    """Whether a target costs at most three times what the `candidates` would, from the samples."""
    n, p = shape.samples, shape.columns
    return p < n and _PRODUCTS * len(shape.folds) * p <= 3 * candidates * n


@dataclass(frozen=True)
class LearningSolver(MomentsSolver):
    """Its choices have a row γ for each target, in place of the number of a weighting."""

    def weightings(self, sizes: Values, count: int) -> Values:
        uneven = sizes.any() and sizes.max() > _UNEVEN * sizes[sizes > 0].min()
        return band_weightings(sizes, 1 + bool(uneven))

    def most_weightings(self, count: int) -> int:
        return 2

    def costs(
        self, shape: Shape, size: int, n_alphas: int, n_weightings: int, n_bands: int
    ) -> RidgeCosts:
        first = super().costs(shape, size, n_alphas, n_weightings, n_bands)
        p, v, n_fits = shape.columns, shape.targets, len(shape.folds) + 1
        return replace(
            first,
            preparing=[*first.preparing, Step("Separating bands", 8.0 * n_fits * p**3)],
            fitting=first.fitting + 2.0 * _PRODUCTS * n_fits * v * p**2,
            each_target=first.each_target + 12 * size * p,
            kept=first.kept + 2 * size * n_fits * p**2 + 8 * v * n_bands,
        )

    def prepare(self, job: RidgeJob, problem: Problem) -> Prepared:
        first, pooled = super().prepare(job, problem), Pooled.of(problem.without_data(), job.cells)
        stage, everything = "Separating bands", pooled.everything
        (axes,) = job.work.map(stage, _band_axes, {problem.name: (pooled,)})
        steps = {
            f"{problem.name}-{index}": (pooled, axes, *split)
            for index, split in enumerate([(everything, ~everything), *pooled.splits])
        }
        return partial(
            solve, first, job.weightings, pooled, axes, job.work.map(stage, _turn, steps)
        )


@storable("band axes")
@dataclass(frozen=True, eq=False)
class BandAxes:
    """Each band's own eigenvectors, scaled so that the mean of its eigenvalues is one."""

    axes: Matrix
    """(directions, columns)."""
    owners: Indices
    units: Values
    """What each band's eigenvalues, and so its penalty, were divided by."""


def _band_axes(pooled: Pooled) -> BandAxes:
    problem, everything, device = pooled.problem, pooled.everything, pooled.problem.device
    between = device.put(pooled.between(pooled.feature_means, everything, everything))
    factors = problem.column_factors(np.ones(len(problem.bands)))
    gram, places = pooled.within(everything) + between.T @ between, band_slices(problem.bands)
    values, owners, axes = band_spectra(gram, places, factors, problem.dtype, device)
    units = np.array(
        [own.mean() if len(own := values[owners == b]) else 1 for b in range(len(places))]
    )
    axes *= device.put(units[owners, None] ** -0.5, problem.dtype)
    return BandAxes(keep(axes, device), owners, units)


def _turn(pooled: Pooled, bands: BandAxes, train: Flags, test: Flags) -> list[Matrix]:
    """A fit's training XᵀX in the axes, and that of its test cells if it has any."""
    axes = fetch(bands.axes, device := pooled.problem.device)
    return [keep(in_basis(pooled, axes, own, train), device) for own in (train, test) if own.any()]


class _Rounds:
    """Targets that are scaled to a sum of squares of one, with their penalties at the start."""

    def __init__(self, block: PooledTargets, bands: BandAxes, start: Values) -> None:
        self.block, self.problem, self.start = block, block.pooled.problem, start / bands.units
        self.device, everything = self.problem.device, block.pooled.everything
        self.axes = fetch(bands.axes, self.device)
        self.members = self._put(bands.owners[:, None] == np.arange(len(bands.units)))
        self.squares = np.maximum(block.sum_of_squares(everything, everything), 1e-300)
        self.lengths = self._put(np.sqrt(self.squares)[:, None])
        fit = (1 / self.start) @ np.bincount(bands.owners, minlength=len(bands.units))
        self.start *= np.minimum(1, fit / _LEAST_FIT)[:, None]

    def _put(self, values: Array) -> Array:
        return self.device.put(values, self.problem.dtype)

    def cross(self, cells: Flags, fitted: Flags) -> Array:
        return self.block.cross(cells, fitted) / self.lengths @ self.axes.T

    def solve(self, gram: Array, cross: Array, alphas: Values, start: Array, slack: float) -> Array:
        ridge, tol = self._put(alphas) @ self.members.T, slack * self.problem.penalties.tol
        return solve_banded(gram, cross, ridge, tol, start, self.device)

    def each(self, gram: Array, cross: Array) -> Iterator[tuple[Values, Array]]:
        """The penalties, (targets, bands), and the weights after each round."""
        xp, alphas, noise = self.device.xp, self.start, None
        values = xp.abs(xp.linalg.diagonal(gram))
        weights = self.solve(gram, cross, alphas, xp.zeros_like(cross), 1)
        for _ in range(_ROUNDS):
            kept = values / (values + self._put(alphas) @ self.members.T)
            fit, sizes = to_host(xp.stack([kept, weights**2]) @ self.members).astype(float) + 1e-30
            if noise is None:
                noise = np.sum(alphas * sizes, axis=1, keepdims=True) / fit.sum(1, keepdims=True)
            alphas = np.clip(noise * fit / sizes, self.start * OFF, self.start / OFF)
            weights = self.solve(gram, cross, alphas, weights, 1)
            yield alphas, weights

    def losses(self, moments: list[Matrix], train: Flags, test: Flags) -> Values:
        """A fold's held-out error, (rounds, targets)."""
        (trained, tested), xp = (fetch(each, self.device) for each in moments), self.device.xp
        rounds, twice = self.each(trained, self.cross(train, train)), 2 * self.cross(test, train)
        changes = xp.stack([xp.vecdot(w, w @ tested - twice) for _, w in rounds])
        return np.asarray(self.block.sum_of_squares(test, train) + self.squares * to_host(changes))

    def fit(self, total: Matrix, stops: Indices) -> tuple[Values, Array]:
        """The penalties and the weights of all the data, at each target's last round."""
        everything, gram = self.block.pooled.everything, fetch(total, self.device)
        rounds = self.each(gram, cross := self.cross(everything, everything))
        alphas, near = np.empty_like(self.start), self.device.xp.zeros_like(cross)
        for index, (own, weights) in zip(range(stops.max() + 1), rounds, strict=False):
            alphas[stops == index] = own[stops == index]
            near += weights * self._put(stops[:, None] == index)
        return alphas, self.solve(
            gram, cross, alphas, near, _FINAL_SLACK
        ) @ self.axes * self.lengths


def solve(
    solver: Prepared,
    weightings: Values,
    pooled: Pooled,
    bands: BandAxes,
    moments: list[list[Matrix]],
    columns: slice,
    targets: Indices,
    chooser: Chooser = choose,
) -> Choice:
    """A `Prepared`. The `moments` are those of all the data, and then of each fold."""
    first = solver(columns, targets, chooser)
    first = replace(first, weighting=weightings[first.weighting])
    if not pooled.splits or not len(bands.owners):
        return first
    block, ((total,), *folds) = PooledTargets(pooled, columns, targets), moments
    rounds = _Rounds(block, bands, first.alpha[:, None] / first.weighting)
    losses = sum(
        rounds.losses(own, *split) for own, split in zip(folds, pooled.splits, strict=True)
    )
    alphas, weights = rounds.fit(total, np.argmin(losses, axis=0))
    gammas, tested = first.alpha[:, None] / (alphas * bands.units), [t for _, t in pooled.splits]
    learnt = block.choice(first.alpha, gammas, np.min(losses, axis=0), weights, tested)
    better = learnt.cv_r2 > first.cv_r2
    pairs = zip(vars(learnt).values(), vars(first).values(), strict=True)
    return Choice(*(np.ascontiguousarray(np.where(better, new.T, old.T).T) for new, old in pairs))
