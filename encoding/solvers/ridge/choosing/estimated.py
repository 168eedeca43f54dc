"""Choosing penalties from wide moments, with no eigendecomposition of any fold.

Generalised cross-validation on all the data names each target's penalty, and a Cholesky factor for
each fold scores it exactly. What the estimate missed there grows with a fit's degrees of freedom,
as it does under smooth noise, and so corrects the estimates of the other penalties. If one of them
then seems better by more than `tol`, the target is scored at every penalty that might be.
"""

from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from encoding.design.plan import Shape
from encoding.solvers.ridge.conditioning import Resolved
from encoding.solvers.ridge.equations import solve_spectral
from encoding.solvers.ridge.pooling import Pooled, PooledTargets
from encoding.solvers.ridge.search import Choice, Chooser, choose, last_minimum
from encoding.solvers.ridge.spectrum import generalised_loss
from streams.compute.cholesky import cholesky, quadratic_forms, solve_cholesky
from streams.compute.devices import HOST, Array, rows_of
from streams.compute.threads import side_by_side
from streams.matrices import Flags, Indices, Matrix, Values

FEWEST_SAMPLES = 20_000
"""With fewer, chance alone would often put the folds' choice far ahead of the estimate's."""
AT_ONCE = 2
"""Cholesky factors, each of which makes poor use of several cores."""
_SAMPLES_A_COLUMN, _TARGETS_A_COLUMN = 8, 2
# A corrected estimate may be too high by these shares of its correction, and of the curve's bend.
_CORRECTION_DOUBT, _BEND_DOUBT = 0.5, 0.25
# What may be put down to chance: so many standard deviations, but at most so many times `tol`.
_SPREAD, _MOST_CHANCE = 3, 5
# The share of `tol` by which a held-out error may be above the least, once the guess has failed.
_SLACK = 0.1


def suits(shape: Shape) -> bool:
    """Whether the folds resemble the whole, and there are too few targets to diagonalise each."""
    p = shape.columns
    return (
        shape.samples >= max(FEWEST_SAMPLES, _SAMPLES_A_COLUMN * p)
        and shape.targets <= _TARGETS_A_COLUMN * p
    )


class _EstimatedCandidate:
    """Its estimate is exact at each target's best penalty, and infinite where it was not scored."""

    def __init__(
        self, block: PooledTargets, total: Matrix, whole: Resolved, alphas: Values, targets: Indices
    ) -> None:
        self.block, self.pooled, self.alphas, self.targets = block, block.pooled, alphas, targets
        self.problem, self.values, self.axes = block.pooled.problem, whole.values, whole.rows[:]
        self.total, self.validated = total, self.problem.penalties.is_shared
        self.fitted = self.values / (self.values + alphas[:, None])
        squares = [block.sum_of_squares(test, train) for train, test in self.pooled.splits]
        self.squares = np.sum(squares, axis=0)[targets]

    @cached_property
    def coordinates(self) -> Array:
        everything = self.pooled.everything
        return self.block.cross(everything, everything, self.targets) @ self.axes.T

    def _scatter(self, cells: Flags, fitted: Flags) -> Array:
        """XᵀX of `cells`, about baselines from `fitted` cells."""
        pooled, most = self.pooled, cells.mean() > 0.5
        between = pooled.between(pooled.feature_means, cells, fitted).astype(self.problem.dtype)
        gram = np.dot(between.T, between.copy())  # a copy, as BLAS's symmetric product is slower
        if most:
            gram += np.asarray(self.total)
        for index in np.flatnonzero(cells != most):
            own = np.asarray(pooled.cells[index].moments.gram)
            (np.subtract if most else np.add)(gram, own, out=gram)
        return gram

    def _change(self, train: Flags, test: Flags, penalties: Indices, targets: Indices) -> Values:
        """What one fold's fits add to its held-out error, wᵀBw − 2 wᵀb."""
        trained, tested = self._scatter(train, train), self._scatter(test, train)
        some, rows = np.unique(self.targets[targets], return_inverse=True)
        right, left = (self.block.cross(cells, train, some) for cells in (train, test))
        ridge = self.problem.column_factors(np.ones(len(self.problem.bands))) ** -2
        changes = np.full(len(targets), np.inf)

        def score(penalty: int) -> None:
            own = rows[places := penalties == penalty]
            # It fails if the fold lacks a direction, and the penalty is below rounding.
            with suppress(np.linalg.LinAlgError):
                found = solve_cholesky(cholesky(trained, self.alphas[penalty] * ridge), right[own])
                changes[places] = quadratic_forms(tested, found) - 2 * np.vecdot(found, left[own])

        distinct, counts = np.unique(penalties, return_counts=True)
        side_by_side([partial(score, each) for each in distinct[np.argsort(-counts)]], AT_ONCE)
        return changes

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        changes = [self._change(*split, penalties, targets) for split in self.pooled.splits]
        return np.asarray(self.squares[targets] + np.sum(changes, axis=0))

    def _generalised(self) -> Values:
        """Its estimate of the folds' losses, (targets, penalties)."""
        fitted, everything = self.fitted, self.pooled.everything
        powers = (self.coordinates / np.sqrt(self.values)) ** 2
        squares = self.block.sum_of_squares(everything, everything)[self.targets]
        spent = fitted.sum(axis=1) / self.problem.freedom
        losses = generalised_loss(squares, powers @ (fitted * (2 - fitted)).T, spent)
        # A fold fits fewer samples, each with more leverage.
        trained, tested = self.pooled.sizes.T / self.pooled.counts.sum()
        return np.asarray(losses * (1 + spent[:, None] * (1 / trained - 1)).dot(tested))

    def _second_look(self, losses: Values, guesses: Values) -> Flags:
        """The next penalties to score, for targets whose one loss does not bear the guess out."""
        first, least = guesses.argmin(axis=1), losses.min(axis=1)
        freedom, tested = self.fitted.sum(axis=1), self.pooled.sizes[:, 1].sum()
        missed = np.minimum(least, 2 * self.squares) - guesses.min(axis=1)
        # By chance they differ through the samples that are not scored, and through the fit.
        counts = abs(self.pooled.counts.sum() - tested) + freedom[first]
        tol = self.problem.penalties.tol
        chance = np.minimum(_SPREAD * np.sqrt(2 * counts) / tested, _MOST_CHANCE * tol)
        chance *= guesses.min(axis=1)
        slope = (missed - np.clip(missed, -chance, chance)) / freedom[first]
        expected = guesses + slope[:, None] * (freedom - freedom[first, None])
        gain = guesses.min(axis=1) - expected.min(axis=1)
        misled = (gain > tol * least) | (least > 2 * guesses.min(axis=1))
        return np.asarray(_least_two(expected) & misled[:, None])

    def estimate(self) -> Values:
        guesses, freedom = self._generalised(), self.fitted.sum(axis=1)
        losses, scored = np.full(guesses.shape, np.inf), np.zeros(guesses.shape, bool)

        def score(wanted: Flags) -> None:
            penalties, targets = np.nonzero(wanted.T)
            losses[targets, penalties], scored[wanted] = self.loss(penalties, targets), True

        score(np.arange(len(freedom)) == guesses.argmin(axis=1)[:, None])
        wanted = self._second_look(losses, guesses) & ~scored
        while wanted.any():
            score(wanted)
            goal = losses.min(axis=1, keepdims=True) * (1 - _SLACK * self.problem.penalties.tol)
            lowest = _lowest(losses, guesses, freedom)
            doubtful = wanted.any(axis=1, keepdims=True) & ~scored & (lowest < goal)
            wanted = doubtful & _least_two(np.where(doubtful, lowest, np.inf))
        return losses

    def coefficients(self, penalties: Indices, targets: Indices) -> Array:
        coordinates = rows_of(self.coordinates, targets, HOST)
        return solve_spectral(coordinates, self.values, self.alphas[penalties], self.axes)


def _least_two(losses: Values) -> Flags:
    """In each row, the least and its lesser neighbour. Ties go to the stronger penalty."""
    places, best = np.arange(losses.shape[1]), last_minimum(losses)[:, None]
    beside = last_minimum(np.where(np.abs(places - best) == 1, losses, np.inf))[:, None]
    return np.asarray((places == best) | (places == beside))


def _lowest(losses: Values, guesses: Values, freedom: Values) -> Values:
    """The least that each penalty's loss can plausibly be, from the best and the nearest scored.

    `freedom` is what the fit at each penalty spends. With fewer than two losses, nothing is known.
    """
    rows, places = np.arange(len(losses))[:, None], np.arange(losses.shape[1])
    best = last_minimum(losses)[:, None]
    others = np.isfinite(losses) & (places != best)
    near = np.where(others, np.abs(places - best), np.inf).argmin(axis=1)[:, None]
    with np.errstate(invalid="ignore", divide="ignore"):
        missed = losses - guesses
        slope = (missed[rows, near] - missed[rows, best]) / (freedom[near] - freedom[best])
        correction = slope * (freedom - freedom[best])
        expected = guesses + missed[rows, best] + correction
        sides = expected[rows, np.clip(best + np.array([-1, 1]), 0, places[-1])]
        bend = np.abs(sides.sum(axis=1, keepdims=True) - 2 * losses[rows, best])
        lowest = expected - _CORRECTION_DOUBT * np.abs(correction) - _BEND_DOUBT * bend
    return np.where(np.isfinite(lowest), lowest, -np.inf)


def solve(
    pooled: Pooled,
    total: Matrix,
    whole: Resolved,
    alphas: Values,
    columns: slice,
    targets: Indices,
    chooser: Chooser = choose,
) -> Choice:
    """A `Prepared`. The `whole` must have every direction."""
    block = PooledTargets(pooled, columns, targets)
    chosen = chooser(
        lambda _, some: _EstimatedCandidate(block, total, whole, alphas, some),
        1,
        len(targets),
        False,
        HOST,
    )
    return block.choice(*chosen, [test for _, test in pooled.splits])
