"""Combining the moments of cells, about the baselines that a fold's training cells give."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.ridge.moments import Moments
from encoding.solvers.ridge.problem import Problem, less_baselines
from encoding.solvers.ridge.search import Choice
from streams.compute.devices import Array, rows_of, to_host
from streams.compute.resident import fetch
from streams.matrices import Flags, Indices, Values
from streams.storage.records import storable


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

    @classmethod
    def of(cls, problem: Problem, cells: Sequence[Cell]) -> "Pooled":
        """Those among a fit's `cells` that the problem's runs make up."""
        runs = set(problem.runs)
        return cls(problem, [cell for cell in cells if cell.moments.runs[0] in runs])

    @cached_property
    def splits(self) -> list[tuple[Flags, Flags]]:
        """Each fold's training and test cells."""
        labels = np.array([cell.label for cell in self.cells])
        folds = self.problem.folds.among(labels)
        return list(zip(folds.train[:, labels], folds.test[:, labels], strict=True))

    @cached_property
    def sizes(self) -> Indices:
        """How many samples each fold trains on and tests, (folds, 2)."""
        return np.array([[self.counts[self.pieces(c)].sum() for c in each] for each in self.splits])

    @property
    def everything(self) -> Flags:
        return np.ones(len(self.cells), bool)

    @cached_property
    def runs(self) -> Indices:
        return np.concatenate([cell.moments.runs for cell in self.cells])

    @cached_property
    def counts(self) -> Indices:
        return np.concatenate([cell.moments.counts for cell in self.cells])

    @cached_property
    def owners(self) -> Indices:
        """Each piece's cell."""
        sizes = [len(cell.moments.runs) for cell in self.cells]
        return np.repeat(np.arange(len(sizes)), sizes)

    def pieces(self, cells: Flags) -> Flags:
        return cells[self.owners]

    @cached_property
    def feature_means(self) -> Values:
        levels = np.array([self.problem.feature_level(each) for each in self.problem.recordings])
        within = np.concatenate([np.asarray(cell.moments.means) for cell in self.cells])
        return np.asarray(within + levels[self.runs])

    def between(self, means: Values, cells: Flags, fitted: Flags) -> NDArray[Any]:
        """Rows whose products add the scatter of `cells` about baselines from `fitted` cells."""
        held_out = not (cells & fitted).any()
        key, pieces = (fitted.tobytes(), held_out), self.pieces(cells)
        if key not in self._baselines:
            self._baselines[key] = self.problem.baselines(
                self.runs, self.counts, self.pieces(fitted), held_out
            )
        offsets = less_baselines(means, *self._baselines[key], pieces)
        return np.asarray(offsets * np.sqrt(self.counts[pieces])[:, None])

    @cached_property
    def _baselines(self) -> dict[tuple[bytes, bool], tuple[Values, Indices]]:
        return {}

    def within(self, cells: Flags) -> Array:
        """XᵀX of some cells, about each piece's own mean, in float64 on the device."""
        device = self.problem.device
        total = device.zeros((self.problem.size,) * 2, np.float64)
        for index in np.flatnonzero(cells):
            gram = self.cells[index].moments.gram
            assert gram is not None
            total += fetch(gram, device)
        return total


class PooledTargets:
    """The moments of some targets in a block of columns."""

    def __init__(self, pooled: Pooled, columns: slice, targets: Indices) -> None:
        self.pooled, recordings, device = pooled, pooled.problem.recordings, pooled.problem.device
        blocks = [cell.moments.block(columns, device) for cell in pooled.cells]
        levels = np.array([each.response.level(columns)[targets] for each in recordings])
        self.products = [rows_of(device.put(block.products), targets, device) for block in blocks]
        self.means = np.concatenate([np.asarray(block.means)[:, targets] for block in blocks])
        self.means += levels[pooled.runs]
        self.squares = np.concatenate([np.asarray(block.squares)[:, targets] for block in blocks])
        self.feature_means = pooled.feature_means
        self.total = device.zeros(self.products[0].shape, np.float64)
        for products in self.products:
            self.total += products

    def cross(self, cells: Flags, fitted: Flags, some: Indices | None = None) -> Array:
        """YᵀX of `cells`, about baselines from `fitted` cells, on the device. Of `some` targets."""
        pooled, device = self.pooled, self.pooled.problem.device
        some = np.arange(self.means.shape[1]) if some is None else some
        rows = device.put(pooled.between(self.feature_means, cells, fitted))
        cross = device.put(pooled.between(self.means[:, some], cells, fitted)).T @ rows
        most = cells.mean() > 0.5
        if most:
            cross += rows_of(self.total, some, device)
        for index in np.flatnonzero(cells != most):
            if most:
                cross -= rows_of(self.products[index], some, device)
            else:
                cross += rows_of(self.products[index], some, device)
        return device.put(cross, pooled.problem.dtype)

    def sum_of_squares(self, cells: Flags, fitted: Flags) -> Values:
        between = self.pooled.between(self.means, cells, fitted)
        return np.asarray(self.squares[self.pooled.pieces(cells)].sum(0) + (between**2).sum(0))

    def choice(
        self, alpha: Any, weighting: Any, loss: Any, weights: Array, tested: list[Flags]
    ) -> Choice:
        pooled, device = self.pooled, self.pooled.problem.device
        share = pooled.counts / pooled.counts.sum() * pooled.problem.penalties.fit_intercept
        intercept = share @ self.means - to_host(
            device.put(weights, np.float64) @ device.put(share @ self.feature_means)
        )
        squares = np.zeros(len(alpha)) + sum(
            self.sum_of_squares(t, pooled.everything) for t in tested
        )
        return Choice(
            alpha,
            weighting,
            1 - loss / np.where(squares > 0, squares, np.nan),
            intercept,
            to_host(weights),
        )
