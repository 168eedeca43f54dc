"""Ridge from moments, for recordings that are long beside the width of the design.

A fold's weights are w = (A + αI)⁻¹ a, from the moments (A, a) of its training cells. Their error on
its test cells, whose moments are (B, b, s), is s − 2 wᵀb + wᵀBw.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.moments import Moments
from encoding.solvers.problem import Problem
from encoding.solvers.search import Choice, Indices, choose, rows_of
from encoding.solvers.spectrum import (
    distinct_penalties,
    generalised_loss,
    penalty_grid,
    resolved_spectrum,
)
from streams.devices import Array, Device, to_host
from streams.matrices import Matrix
from streams.records import storable

Flags = NDArray[np.bool_]


@storable("cell")
@dataclass(frozen=True, eq=False)
class Cell:
    """Samples that every fold treats alike, from runs that lack the same channels."""

    label: int
    absences: str
    moments: Moments


@dataclass(frozen=True, eq=False)
class Pooled:
    """The cells of a problem's runs, and the pieces of runs that they are made of."""

    problem: Problem
    cells: list[Cell]

    @cached_property
    def splits(self) -> list[tuple[Flags, Flags]]:
        """Each fold's training and test cells."""
        labels = np.array([cell.label for cell in self.cells])
        folds = self.problem.folds.among(labels)
        return list(zip(folds.train[:, labels], folds.test[:, labels], strict=True))

    @property
    def everything(self) -> Flags:
        return np.ones(len(self.cells), bool)

    @cached_property
    def runs(self) -> Indices:
        return np.concatenate([cell.moments.runs for cell in self.cells])

    @cached_property
    def counts(self) -> Indices:
        return np.concatenate([cell.moments.counts for cell in self.cells])

    def pieces(self, cells: Flags) -> Flags:
        return np.repeat(cells, [len(cell.moments.runs) for cell in self.cells])

    def feature_means(self) -> NDArray[np.float64]:
        levels = np.array([self.problem.feature_level(each) for each in self.problem.recordings])
        within = np.concatenate([np.asarray(cell.moments.means) for cell in self.cells])
        return np.asarray(within + levels[self.runs])

    def between(self, means: NDArray[np.float64], cells: Flags, fitted: Flags) -> NDArray[Any]:
        """Rows whose products add the scatter of `cells` about baselines from `fitted` cells."""
        offsets = self.problem.about_baselines(means, self.runs, self.counts, self.pieces(fitted))
        return np.asarray((offsets * np.sqrt(self.counts)[:, None])[self.pieces(cells)])

    def within(self, cells: Flags) -> NDArray[np.float64]:
        """XᵀX of some cells, about each piece's own mean."""
        total = np.zeros((self.problem.size,) * 2)
        for index in np.flatnonzero(cells):
            total += np.asarray(self.cells[index].moments.gram)
        return total


class PooledTargets:
    """The moments of some targets in a block of columns."""

    def __init__(self, pooled: Pooled, columns: slice, targets: Indices) -> None:
        self.pooled, recordings = pooled, pooled.problem.recordings
        blocks = [cell.moments.block(columns) for cell in pooled.cells]
        levels = np.array([each.response.level(columns)[targets] for each in recordings])
        self.products = [rows_of(block.products, targets, Device()) for block in blocks]
        self.means = np.concatenate([block.means[:, targets] for block in blocks])
        self.means += levels[pooled.runs]
        self.squares = np.concatenate([block.squares[:, targets] for block in blocks])
        self.feature_means = pooled.feature_means()
        self.total = sum(self.products[1:], self.products[0].astype(np.float64))

    def cross(self, cells: Flags, fitted: Flags) -> NDArray[Any]:
        """YᵀX of `cells`, about baselines from `fitted` cells."""
        pooled = self.pooled
        rows = pooled.between(self.feature_means, cells, fitted)
        cross = pooled.between(self.means, cells, fitted).T @ rows
        most = cells.mean() > 0.5
        if most:
            cross += self.total
        for index in np.flatnonzero(cells != most):
            (np.subtract if most else np.add)(cross, self.products[index], out=cross)
        return np.asarray(cross, pooled.problem.dtype)

    def sum_of_squares(self, cells: Flags, fitted: Flags) -> NDArray[np.float64]:
        between = self.pooled.between(self.means, cells, fitted)
        return np.asarray(self.squares[self.pooled.pieces(cells)].sum(0) + (between**2).sum(0))

    def choice(
        self, alpha: Any, prior: Indices, loss: Any, weights: NDArray[Any], tested: list[Flags]
    ) -> Choice:
        pooled = self.pooled
        share = pooled.counts / pooled.counts.sum() * pooled.problem.penalties.fit_intercept
        intercept = share @ self.means - weights @ (share @ self.feature_means)
        squares = np.zeros(len(alpha)) + sum(
            self.sum_of_squares(t, pooled.everything) for t in tested
        )
        return Choice(
            alpha, prior, 1 - loss / np.where(squares > 0, squares, np.nan), intercept, weights
        )


@storable("moment factor")
@dataclass(frozen=True, eq=False)
class MomentFactor:
    values: NDArray[np.float64]
    axes: Matrix
    """The eigenvectors, (directions, columns), with the columns' scales folded in."""
    tested: Matrix | None
    """B in that basis. None for the fit to everything."""


def total_scatter(pooled: Pooled) -> NDArray[np.float64]:
    return pooled.within(pooled.everything)


def factor(
    pooled: Pooled, total: Matrix, prior: NDArray[np.float64], fold: int | None, precise: bool
) -> MomentFactor:
    """Decompose one fold's training moments or, with no `fold`, all of them."""
    problem = pooled.problem
    device, dtype, xp = problem.device, problem.dtype, problem.device.xp
    train, test = (pooled.everything, None) if fold is None else pooled.splits[fold]
    means, factors = pooled.feature_means(), problem.column_factors(prior)
    left_out = pooled.within(~train)
    between = pooled.between(means, train, train)
    gram = between.T @ between
    gram += np.asarray(total)
    gram -= left_out
    gram *= factors
    gram *= factors[:, None]
    values, axes = resolved_spectrum(
        device.put(gram, np.float64 if precise else dtype), dtype, device
    )
    del gram
    axes = xp.astype(rows_of(axes, np.flatnonzero(values), device), getattr(xp, dtype.name))
    axes *= device.put(factors, dtype)
    tested = None
    if test is not None:
        scatter = left_out if np.array_equal(test, ~train) else pooled.within(test)
        between = pooled.between(means, test, train)
        scatter += between.T @ between
        tested = to_host(axes @ device.put(scatter, dtype) @ axes.T)
    return MomentFactor(values[values > 0], to_host(axes), tested)


def needs_precision(problem: Problem, whole: MomentFactor) -> bool:
    """Whether the folds' decompositions would be too coarse in the working precision."""
    if not len(whole.values):
        return False
    weakest = whole.values.min() * (len(whole.values) == problem.size)
    return bool(_penalties(problem, whole)[0] + weakest < 1e-4 * whole.values.max())


def _penalties(problem: Problem, whole: MomentFactor) -> NDArray[np.float64]:
    alphas = problem.penalties.alphas
    if alphas is None:
        alphas = penalty_grid(whole.values, problem.size >= problem.freedom)
    return alphas[distinct_penalties(alphas, whole.values)]


class _MomentCandidate:
    def __init__(
        self,
        block: PooledTargets,
        crosses: list[tuple[NDArray[Any], NDArray[Any]]],
        factors: list[MomentFactor],
        targets: Indices,
    ) -> None:
        pooled = block.pooled
        self.problem, self.device = pooled.problem, pooled.problem.device
        self.whole, *self.folds = factors
        self.alphas, self.validated = _penalties(self.problem, self.whole), bool(self.folds)
        splits = pooled.splits or [(pooled.everything, pooled.everything)]
        self.squares = np.sum([block.sum_of_squares(b, a)[targets] for a, b in splits], axis=0)
        self.cross = block.cross(pooled.everything, pooled.everything)[targets]
        self.rotated = []
        for fold, pair in zip(self.folds, crosses, strict=True):
            axes = self.device.put(np.asarray(fold.axes)).T
            self.rotated.append(
                [self.device.put(rows_of(c, targets, Device())) @ axes for c in pair]
            )

    def _shrinkage(self, fold: MomentFactor) -> Array:
        # Past this nothing is left of a weight but denormal numbers, which are slow.
        alphas = np.minimum(self.alphas, 1e10 * fold.values.max(initial=1e-300))
        return self.device.put(1 / (fold.values + alphas[:, None]), self.problem.dtype)

    def estimate(self) -> NDArray[np.float64]:
        if not self.folds:
            values = self.whole.values
            powers = (self.cross @ np.asarray(self.whole.axes).T).astype(np.float64) ** 2 / values
            return generalised_loss(values, powers, self.squares, self.problem.freedom, self.alphas)
        xp, loss = self.device.xp, self.squares[:, None]
        for fold, (train, test) in zip(self.folds, self.rotated, strict=True):
            values = self.device.put(fold.values, self.problem.dtype)
            spread = self.device.put(np.diagonal(np.asarray(fold.tested)))
            weights, kept = train / values, self._shrinkage(fold) * values
            change = (weights * spread * weights) @ (kept * kept).T - 2 * (weights * test) @ kept.T
            loss = loss + to_host(xp.astype(change, xp.float64))
        return np.asarray(loss)

    def loss(self, penalty: int, targets: Indices) -> NDArray[np.float64]:
        device, loss = self.device, self.squares[targets]
        for index, (fold, (train, test)) in enumerate(zip(self.folds, self.rotated, strict=True)):
            weights = rows_of(train, targets, device) * self._shrinkages[index][penalty, :]
            error = weights @ device.put(np.asarray(fold.tested)) - 2 * rows_of(
                test, targets, device
            )
            loss = loss + to_host(device.xp.vecdot(weights, error))
        return np.asarray(loss)

    @cached_property
    def _shrinkages(self) -> list[Array]:
        return [self._shrinkage(fold) for fold in self.folds]

    def coefficients(self, penalties: Indices, targets: Indices) -> NDArray[Any]:
        device, axes = self.device, self.device.put(np.asarray(self.whole.axes))
        shrinkage = 1 / (self.whole.values + self.alphas[:, None])
        shrunk = device.put(self.cross[targets]) @ axes.T
        return to_host((shrunk * device.put(shrinkage[penalties], self.problem.dtype)) @ axes)


def solve(
    pooled: Pooled, factors: list[list[MomentFactor]], columns: slice, targets: Indices
) -> Choice:
    """Fit the `targets` among a block of `columns`. A prior has its whole fit, then its folds."""
    block = PooledTargets(pooled, columns, targets)
    crosses = [
        (block.cross(train, train), block.cross(test, train)) for train, test in pooled.splits
    ]
    chosen = choose(
        lambda prior, some: _MomentCandidate(block, crosses, factors[prior], some),
        len(factors),
        len(targets),
        pooled.problem.screened,
    )
    return block.choice(*chosen, [test for _, test in pooled.splits])
