"""Choosing penalties from the cells' moments, by `subspaces`.

Two or three Cholesky factors of all the data's XᵀX + σI serve every fold. A fold's XᵀX is never
formed: it is the whole less the cells that the fold leaves out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, log10

import numpy as np

from encoding.design.plan import Shape
from encoding.solvers.ridge.conditioning import Resolved, check_columns
from encoding.solvers.ridge.krylov.subspaces import Products, Subspaces
from encoding.solvers.ridge.pooling import Pooled, PooledTargets
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Choice, Chooser, choose
from encoding.solvers.ridge.solver import Prepared, RidgeJob
from streams.compute.cholesky import cholesky, solve_cholesky, top_eigenvalue
from streams.compute.devices import Array, Device
from streams.matrices import Flags, Indices, Matrix, Values
from streams.sources import spans
from streams.storage.records import storable

FEWEST_COLUMNS = 1000
_COLUMNS_A_TARGET, _MOST_FOLDS = 60, 20
_DECADES_A_POLE = 3
# The ratio of two columns' variances, and the faintest direction's share of its columns' variance,
# beyond which only an eigendecomposition is precise enough.
_MIXED_UNITS, _FAINTEST = 1e6, 1e-10
_MOST_STEPS = 40
# The subspaces that grow together, as a product with a few rows costs little more than with one.
_AT_ONCE = 20
_WEIGHTS_TOL = 1e-5

Split = tuple[Flags, Flags]


def suits(shape: Shape) -> bool:
    """Whether it beats diagonalising."""
    wide = shape.columns > max(FEWEST_COLUMNS, _COLUMNS_A_TARGET * shape.targets)
    long = shape.samples >= 2 * shape.columns and len(shape.folds) <= _MOST_FOLDS
    return wide and long


@storable("poles")
@dataclass(frozen=True, eq=False)
class Poles:
    """What stands in for the spectrum of one weighting's scaled XᵀX.

    Attributes
    ----------
    ends : Its least and its largest eigenvalue. The least is rough.
    floor : Eigenvalues below this are only rounding error.
    shifts, factors : σ, ascending, and the `cholesky` of each XᵀX + σI.
    resolved : Whether no direction is near the `floor`.
    """

    ends: Values
    floor: float
    alphas: Values
    shifts: Values
    factors: list[Matrix]
    resolved: bool


def prepare(job: RidgeJob, problem: Problem, pooled: Pooled) -> Prepared | None:
    """As `RidgeSolver.prepare`. None if this design needs an eigendecomposition after all."""
    if not pooled.splits:
        return None
    (total,) = job.work.map("Pooling moments", sum_cells, {problem.name: (pooled,)})
    steps = {f"{problem.name}-{i}": (pooled, total, each) for i, each in enumerate(job.weightings)}
    found = [each for each in job.work.map("Factorising", _find_poles, steps) if each is not None]
    if len(found) < len(steps):
        return None
    if job.refinable and not found[0].resolved:
        job.work.call(_check, problem, found[0])
    return partial(solve, pooled, total, found, job.weightings)


def sum_cells(pooled: Pooled) -> Matrix:
    """`Pooled.within` all the cells, in the working precision."""
    first, *others = (cell.moments.gram for cell in pooled.cells)
    total = np.array(first, pooled.problem.dtype)
    for gram in others:
        total += np.asarray(gram)
    return total


def _find_poles(pooled: Pooled, total: Matrix, weighting: Values) -> Poles | None:
    problem, everything = pooled.problem, pooled.everything
    dtype, size = problem.dtype, problem.size
    between = pooled.between(pooled.feature_means, everything, everything).astype(dtype)
    factors, gram = problem.column_factors(weighting).astype(dtype), np.empty(total.shape, dtype)
    for first, last in spans(0, size, 64):  # in the cache
        rows = np.dot(between.T[first:last], between) + total[first:last]
        np.multiply(rows * factors, factors[first:last, None], out=gram[first:last])
    diagonal = np.diagonal(gram).astype(np.float64)
    varies = diagonal > 0
    if not varies.any() or diagonal.max() > _MIXED_UNITS * diagonal[varies].min():
        return None
    share = 2 * np.sqrt(size) * float(np.finfo(dtype).eps)  # as in `resolved_spectrum`
    try:
        lowest = cholesky(gram, np.where(varies, share * diagonal, diagonal.max()))
    except np.linalg.LinAlgError:
        return None
    start = np.random.default_rng(0).standard_normal(size) * varies

    def least(units: Values) -> float:
        return 1 / top_eigenvalue(lambda v: solve_cholesky(lowest, v * units) * units, start, 0.1)

    alike = diagonal.max() < 2 * diagonal[varies].min()
    bottom = least(np.ones(size))
    faintest = bottom / diagonal.max() if alike else least(np.sqrt(diagonal))
    if faintest < _FAINTEST:
        return None
    ends = np.array([bottom, top_eigenvalue(lambda v: v.astype(dtype) @ gram, start, 1e-5)])
    # The best penalty is seldom far from the mean eigenvalue, so one pole lies there.
    mean = float(diagonal[varies].mean())
    decades = log10(mean / bottom)
    shifts = np.geomspace(bottom, mean, 1 + (decades > 1) * ceil(decades / _DECADES_A_POLE))
    others = [cholesky(gram, np.full(size, shift)) for shift in shifts[1:]]
    floor, alphas = share * float(diagonal[varies].min()), problem.alphas(ends, weighting)
    return Poles(ends, floor, alphas, shifts, [lowest, *others], faintest > 3 * share)


@dataclass(frozen=True, eq=False)
class _Factorised(Resolved):
    """M⁺ from the `cholesky` in `rows`, of columns that were multiplied by `factors`."""

    factors: Values | float = 1.0

    def solve(self, right: Values, device: Device) -> Values:
        scaled = right * self.factors
        size = np.abs(scaled).max()  # it falls too far for float32
        found = solve_cholesky(np.asarray(self.rows), scaled[None] / size)[0]
        return np.asarray(found * size * self.factors)


def _check(problem: Problem, plain: Poles) -> None:
    """Raise TooCoarseError if the poles of plain ridge have lost a part of the design."""
    factors = problem.column_factors(np.ones(len(problem.bands)))
    check_columns(problem, _Factorised(plain.ends, plain.factors[0], factors=factors))


def _products(pooled: Pooled, total: Array, factors: Array, splits: Sequence[Split]) -> Products:
    """With each split's training and test XᵀX. Every cell's moments are read once for them all."""
    trains, tests = (np.array(each) for each in zip(*splits, strict=True))
    between = [
        [pooled.between(pooled.feature_means, cells, train).astype(total.dtype) for cells in both]
        for train, both in zip(trains, splits, strict=True)
    ]

    def times(rows: Array, matrix: Array) -> Array:
        return (rows.reshape(-1, len(matrix)) @ matrix).reshape(rows.shape)

    def products(rows: Array) -> tuple[Array, Array]:
        rows = rows * factors
        trained, tested = times(rows, total), np.zeros_like(rows)
        for cell, left_out, scored in zip(pooled.cells, ~trains.T, tests.T, strict=True):
            if left_out.any():
                part = times(rows[left_out], np.asarray(cell.moments.gram))
                trained[left_out] -= part
                tested[scored] += part[scored[left_out]]
        for split, (train, test) in enumerate(between):
            trained[split] += rows[split] @ train.T @ train
            tested[split] += rows[split] @ test.T @ test
        return trained * factors, tested * factors

    return products


class _KrylovCandidate:
    """Its estimate is exact near each target's best penalty, and elsewhere good enough to lose."""

    def __init__(
        self, block: PooledTargets, total: Array, poles: Poles, weighting: Values, targets: Indices
    ) -> None:
        self.block, self.total, self.poles, self.targets = block, total, poles, targets
        self.pooled, self.problem, self.alphas = block.pooled, block.pooled.problem, poles.alphas
        self.validated = self.problem.penalties.is_shared
        self.factors = self.problem.column_factors(weighting).astype(total.dtype)
        self.inverses = [np.asarray(each) for each in poles.factors]
        squares = [block.sum_of_squares(test, train) for train, test in self.pooled.splits]
        self.squares = np.sum(squares, axis=0)[targets]

    def _cross(self, cells: Flags, fitted: Flags, targets: Indices) -> Array:
        return self.block.cross(cells, fitted, self.targets[targets]) * self.factors

    def _subspaces(self, splits: Sequence[Split], targets: Indices) -> tuple[Subspaces, Array]:
        """And each a, (splits, targets, columns)."""
        right = np.array([self._cross(train, train, targets) for train, _ in splits])
        products, poles = _products(self.pooled, self.total, self.factors, splits), self.poles
        found = Subspaces(products, right, self.alphas, poles.shifts, self.inverses, poles.floor)
        return found, right

    def _errors(self, spaces: Subspaces, right: Array) -> tuple[Values, Values]:
        """Each w's size in the norm of A + αI, and a bound on its error."""
        squares = np.einsum("...i,...i", spaces.residuals, spaces.residuals, dtype=np.float64)
        errors = squares / (self.alphas + self.poles.ends[0])
        return np.sqrt(np.maximum(spaces.along(right), 0) + 1e-300), np.sqrt(errors)

    def _column_gains(self) -> Array:
        """What a squared residual adds to the held-out error, (folds, 1, penalties, columns).

        It is large for a column that varies only in a fold's held-out samples.
        """
        grams = [cell.moments.gram for cell in self.pooled.cells]
        own = np.array([np.diagonal(np.asarray(gram)) for gram in grams]) * self.factors**2
        trained, tested = np.moveaxis(np.array(self.pooled.splits) @ own, 1, 0)[:, :, None, None]
        return np.asarray(tested / (trained + self.alphas[:, None]) ** 2)

    def _score(self, targets: Indices, wanted: Flags | None) -> Values:
        """(targets, penalties), exact where `wanted` or else wherever it may be the least."""
        splits = self.pooled.splits
        spaces, right = self._subspaces(splits, targets)
        tested = np.array([self._cross(test, train, targets) for train, test in splits])
        shares = (self.pooled.sizes[:, 1] / self.pooled.sizes[:, 0])[:, None, None]
        squares, tol = self.squares[targets, None], 2 * self.problem.penalties.tol
        gains = self._column_gains()
        for _ in range(_MOST_STEPS):
            change = np.sum(spaces.quadratic() - 2 * spaces.along(tested), axis=0)
            sizes, errors = self._errors(spaces, right)
            sizes, errors = (np.sum(shares * each**2, axis=0) for each in (sizes, errors))
            errors += np.sum(np.vecdot(spaces.residuals * gains, spaces.residuals), axis=0)
            # An error in w meets what w explains or what it leaves, whichever is less.
            sizes = np.minimum(sizes, np.maximum(squares + change, 1e-4 * squares))
            doubt, allowed = errors + 2 * np.sqrt(errors * sizes), tol * sizes
            if wanted is None:
                allowed += change - change.min(axis=1, keepdims=True)
            needs = _needs(doubt, allowed, True if wanted is None else wanted)
            if not needs.any():
                break
            spaces.grow(needs)
        return np.asarray(squares + change)

    def _lots(self, count: int, splits: int) -> list[Indices]:
        return [np.arange(*span) for span in spans(0, count, max(1, _AT_ONCE // splits))]

    def estimate(self) -> Values:
        lots = self._lots(len(self.targets), len(self.pooled.splits))
        return np.concatenate([self._score(lot, None) for lot in lots])

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        some, rows = np.unique(targets, return_inverse=True)
        wanted = np.zeros((len(some), len(self.alphas)), bool)
        wanted[rows, penalties] = True
        lots = self._lots(len(some), len(self.pooled.splits))
        losses = np.concatenate([self._score(some[lot], wanted[lot]) for lot in lots])
        return np.asarray(losses[rows, penalties])

    def _fit(self, penalties: Indices, targets: Indices) -> Array:
        everything = self.pooled.everything
        spaces, right = self._subspaces([(everything, ~everything)], targets)
        wanted = penalties[:, None] == np.arange(len(self.alphas))
        weights = np.zeros(right.shape[1:])
        for _ in range(_MOST_STEPS):
            sizes, errors = self._errors(spaces, right)
            needs = _needs(errors[0], _WEIGHTS_TOL * sizes[0], wanted)
            if not needs.any():
                break
            spaces.grow(needs)
            before, chosen = weights, spaces.coordinates[0, np.arange(len(targets)), penalties]
            weights = (chosen[:, None] @ spaces.basis[0])[:, 0]
            # Under a weak penalty, rounding keeps the bound above its goal.
            moved, length = np.linalg.norm([weights - before, weights], axis=2)
            wanted[moved < _WEIGHTS_TOL * length] = False
        return np.asarray(weights * self.factors, self.total.dtype)

    def coefficients(self, penalties: Indices, targets: Indices) -> Array:
        lots = self._lots(len(targets), 1)
        return np.concatenate([self._fit(penalties[lot], targets[lot]) for lot in lots])


def _needs(errors: Values, allowed: Values, wanted: Flags | bool) -> Values:
    """The logarithm of how far each `wanted` error is above what is `allowed`, or else zero."""
    excess = np.log(errors + 1e-300) - np.log(allowed + 1e-300)
    return np.asarray(np.maximum(excess, 0) * wanted)


def solve(
    pooled: Pooled,
    total: Matrix,
    poles: list[Poles],
    weightings: Values,
    columns: slice,
    targets: Indices,
    chooser: Chooser = choose,
) -> Choice:
    """A `Prepared`."""
    block, whole = PooledTargets(pooled, columns, targets), np.asarray(total)
    chosen = chooser(
        lambda i, some: _KrylovCandidate(block, whole, poles[i], weightings[i], some),
        len(weightings),
        len(targets),
        False,
        pooled.problem.device,
    )
    return block.choice(*chosen, [test for _, test in pooled.splits])
