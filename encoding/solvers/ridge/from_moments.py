"""Ridge from moments, for recordings that are long beside the width of the design.

A fold's weights are w = (A + αI)⁻¹ a, from the moments (A, a) of its training cells. Their error on
its test cells, whose moments are (B, b, s), is s − 2 wᵀb + wᵀBw.

Each fold's A can be diagonalised. But where samples far outnumber columns, the eigenvectors of all
the data nearly diagonalise every A, and for a few targets some conjugate-gradient steps cost less.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.plan import Shape, Step
from encoding.solvers.ridge.conditioning import Resolved, check_columns
from encoding.solvers.ridge.equations import (
    gram_spectrum,
    solve_spectral,
)
from encoding.solvers.ridge.pooling import Pooled, PooledTargets
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Choice, choose
from encoding.solvers.ridge.solver import (
    EIGH,
    Prepared,
    RidgeCosts,
    RidgeJob,
    RidgePlan,
    RidgeSolver,
)
from encoding.solvers.ridge.spectrum import generalised_loss
from encoding.solvers.ridge.summing import summing_costs
from streams.compute.algebra import conjugate_gradients
from streams.compute.devices import Array, Device, rows_of, to_host
from streams.matrices import Flags, Indices, Matrix, Values
from streams.sources import spans
from streams.storage.records import storable

_CACHED_VALUES = 2**15
# Up to this many columns, single precision does not speed a decomposition up.
_SMALL_GRAM = 1000
_FEW_COLUMNS = 200
_SMALLEST_THREADED = 150

_Key = tuple[int, int | None]


@storable("moment factor")
@dataclass(frozen=True, eq=False)
class MomentFactor:
    values: Values
    """The diagonal of A in the basis."""
    alphas: Values
    axes: Matrix | None
    """The basis, (directions, columns), with the scales folded in. None: that of all the data."""
    tested: Matrix | None = None
    """B in the basis."""
    trained: Matrix | None = None
    """A in the basis, where it is not diagonal."""


class MomentsSolver(RidgeSolver):
    """w = (XᵀX + αI)⁻¹ Xᵀy, from sums that one pass gives for every fold."""

    name, method = "moments", "exact, from streamed moments"
    eagerness = 500
    needs_moments = reads_once = True

    def costs(
        self, shape: Shape, size: int, n_alphas: int, n_weightings: int, n_bands: int
    ) -> RidgeCosts:
        summing, streaming, each_target, sums = summing_costs(shape, size, self.rows(shape))
        p, v, n_folds, shared = shape.columns, shape.targets, len(shape.folds), _shares_axes(shape)
        whole = 2.0 * EIGH * n_weightings * p**3
        folds = (4.0 if shared else 4.0 + EIGH) * n_folds * n_weightings * p**3
        if _all_at_once(shape, p):
            factorising = [Step("Factorising", whole + folds)]
        else:
            stage = "Preparing folds" if shared else "Factorising folds"
            factorising = [Step("Factorising", whole), Step(stage, folds)]
        scoring = 2.0 * v * n_folds * p**2 * (6 if shared else 1)
        return RidgeCosts(
            preparing=[summing, *factorising],
            fitting=2 * n_weightings * scoring,
            scoring=scoring,
            setting_up=streaming + 48 * p**2,
            solving=3 * size * p**2,
            each_target=each_target,
            kept=size * p * (sums * (p + v) + 2 * n_weightings * (n_folds + 1) * p + v),
        )

    def prepare(self, job: RidgeJob, problem: Problem) -> Prepared:
        pooled, shape = Pooled.of(problem.without_data(), job.cells), job.plan.shape
        (total,) = job.work.map("Pooling moments", _total_scatter, {problem.name: (pooled,)})
        # By weighting and fold, where the fold None is all the data.
        factors: dict[_Key, MomentFactor] = {}

        def run(stage: str, function: Any, steps: dict[_Key, tuple[Any, ...]]) -> None:
            named = {f"{problem.name}-{i}-{fold}": step for (i, fold), step in steps.items()}
            found = job.work.map(stage, function, named, _factorisers(job.plan))
            factors.update(zip(steps, found, strict=True))

        def factorise(stage: str, keys: list[_Key], precise: list[bool]) -> None:
            run(
                stage,
                factor,
                {(i, f): (pooled, total, job.weightings[i], f, precise[i]) for i, f in keys},
            )

        folds, indices = range(len(pooled.splits)), range(len(job.weightings))
        pairs: list[_Key] = list(product(indices, folds))
        together = _all_at_once(shape, problem.size)
        first: list[_Key] = [*product(indices, [None]), *(pairs if together else [])]
        factorise("Factorising", first, [True] * len(indices))
        wholes = [factors[i, None] for i in indices]
        if job.refinable and wholes[0].axes is not None:
            check_columns(problem, Resolved(wholes[0].values, wholes[0].axes))
        if _shares_axes(shape):
            run("Preparing folds", rotate, {(i, f): (pooled, wholes[i], f) for i, f in pairs})
            # A fold that lacks a direction (a feature of one run only, say) needs its own axes.
            pairs = [
                (i, f) for i, f in pairs if np.any(factors[i, f].values < 0.05 * wholes[i].values)
            ]
        if not together:
            small = problem.size <= _SMALL_GRAM
            precise = [small or _is_ill_conditioned(problem, whole) for whole in wholes]
            factorise("Factorising folds", pairs, precise)
        return partial(solve, pooled, [[factors[i, f] for f in (None, *folds)] for i in indices])


def _shares_axes(shape: Shape) -> bool:
    """Whether iterating in the eigenvectors of all the data beats diagonalising each fold."""
    wide = shape.columns > max(_FEW_COLUMNS, 4 * shape.targets)
    return wide and shape.samples > 20 * shape.columns


def _all_at_once(shape: Shape, columns: int) -> bool:
    """Whether the folds take neither their axes nor their precision from all the data's factor."""
    return columns <= _SMALL_GRAM and not _shares_axes(shape)


def _factorisers(plan: RidgePlan) -> int:
    """How many p x p decompositions may run at once. Each makes poor use of several cores."""
    p = plan.shape.columns
    if not _SMALLEST_THREADED <= p <= _SMALL_GRAM or not plan.device.is_host:
        return 1
    return 1 + (plan.budget - plan.memory) // (48 * p**2)


def _total_scatter(pooled: Pooled) -> Values:
    return pooled.within(pooled.everything)


def _in_basis(pooled: Pooled, axes: Array, cells: Flags) -> Array:
    return axes @ pooled.problem.device.put(pooled.within(cells), pooled.problem.dtype) @ axes.T


def _between_in_basis(pooled: Pooled, axes: Array, cells: Flags, fitted: Flags) -> Array:
    rows = pooled.between(pooled.feature_means, cells, fitted)
    rotated = pooled.problem.device.put(rows, pooled.problem.dtype) @ axes.T
    return rotated.T @ rotated


def factor(
    pooled: Pooled, total: Matrix, weighting: Values, fold: int | None, precise: bool
) -> MomentFactor:
    """Diagonalise one fold's training moments or, with no `fold`, all of them."""
    problem = pooled.problem
    device, dtype = problem.device, problem.dtype
    train, test = (pooled.everything, None) if fold is None else pooled.splits[fold]
    factors = problem.column_factors(weighting)
    between = pooled.between(pooled.feature_means, train, train)
    gram = between.T @ between
    gram += np.asarray(total)
    gram -= pooled.within(~train)
    gram *= factors
    gram *= factors[:, None]
    gram = device.put(gram, np.float64 if precise else dtype)
    values, axes = gram_spectrum(gram, factors, dtype, device)
    del gram
    tested = None
    if test is not None:
        tested = to_host(
            _in_basis(pooled, axes, test) + _between_in_basis(pooled, axes, test, train)
        )
    return MomentFactor(values, problem.alphas(values, weighting), to_host(axes), tested)


def rotate(pooled: Pooled, whole: MomentFactor, fold: int) -> MomentFactor:
    """One fold's moments in the eigenvectors of all the data."""
    axes = pooled.problem.device.put(np.asarray(whole.axes))
    (train, test), everything = pooled.splits[fold], pooled.everything
    left_out = _in_basis(pooled, axes, ~train)
    tested = left_out if np.array_equal(test, ~train) else _in_basis(pooled, axes, test)
    tested = tested + _between_in_basis(pooled, axes, test, train)
    change = _between_in_basis(pooled, axes, train, train) - left_out
    trained = to_host(change - _between_in_basis(pooled, axes, everything, everything))
    trained[np.diag_indices(len(trained))] += whole.values.astype(trained.dtype)
    values = np.maximum(np.diagonal(trained).astype(np.float64), 1e-6 * whole.values)
    return MomentFactor(values, whole.alphas, None, to_host(tested), trained)


def _is_ill_conditioned(problem: Problem, whole: MomentFactor) -> bool:
    """Whether the folds' decompositions would be too coarse in the working precision."""
    if not len(whole.values):
        return False
    weakest = whole.values.min() * (len(whole.values) == problem.size)
    return bool(whole.alphas[0] + weakest < 1e-4 * whole.values.max())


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
        self.alphas, self.validated = self.whole.alphas, bool(self.folds)
        splits = pooled.splits or [(pooled.everything, pooled.everything)]
        self.squares = np.sum([block.sum_of_squares(b, a)[targets] for a, b in splits], axis=0)
        self.cross = block.cross(pooled.everything, pooled.everything)[targets]
        self.rotated = []
        """Each fold's a and 2b, in its basis."""
        for fold, pair in zip(self.folds, crosses, strict=True):
            axes = self.device.put(
                np.asarray(self.whole.axes if fold.axes is None else fold.axes)
            ).T
            self.rotated.append(
                [self.device.put(rows_of(c, targets, Device())) @ axes for c in pair]
            )

    def _alphas(self, fold: MomentFactor) -> Values:
        # A stronger penalty would shrink the weights to denormal numbers, which are slow.
        return np.asarray(np.minimum(self.alphas, 1e10 * fold.values.max(initial=1e-300)))

    def _shrinkage(self, fold: MomentFactor) -> Array:
        return self.device.put(1 / (fold.values + self._alphas(fold)[:, None]), self.problem.dtype)

    def estimate(self) -> Values:
        if not self.folds:
            values = self.whole.values
            powers = (self.cross @ np.asarray(self.whole.axes).T).astype(np.float64) ** 2 / values
            fitted = (values / (values + self.alphas[:, None])).T
            spent = fitted.sum(axis=0) / self.problem.freedom
            return generalised_loss(self.squares, powers @ (fitted * (2 - fitted)), spent)
        xp, loss = self.device.xp, self.squares[:, None]
        for fold, (train, test), shrinkage in zip(
            self.folds, self.rotated, self._shrinkages, strict=True
        ):
            values = self.device.put(fold.values, self.problem.dtype)
            spread = self.device.put(np.diagonal(np.asarray(fold.tested)))
            weights, kept = train / values, shrinkage * values
            change = (weights * spread * weights) @ (kept * kept).T - (weights * test) @ kept.T
            loss = loss + to_host(xp.astype(change, xp.float64))
        return np.asarray(loss)

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        device, xp, loss = self.device, self.device.xp, self.squares[targets]
        for first, last in spans(0, len(targets), max(512, _CACHED_VALUES // self.problem.size)):
            some, steps = device.put(targets[first:last]), device.put(penalties[first:last])
            for fold, (train, test), shrinkages in zip(
                self.folds, self.rotated, self._shrinkages, strict=True
            ):
                weights, shrinkage = (
                    xp.take(train, some, axis=0),
                    xp.take(shrinkages, steps, axis=0),
                )
                if fold.trained is None:
                    weights *= shrinkage
                else:
                    weights = self._solved(fold, penalties[first:last], shrinkage, weights)
                error = weights @ device.put(np.asarray(fold.tested))
                error -= xp.take(test, some, axis=0)
                loss[first:last] += to_host(xp.vecdot(weights, error))
        return np.asarray(loss)

    def _solved(
        self, fold: MomentFactor, penalties: Indices, shrinkage: Array, right: Array
    ) -> Array:
        """The weights of a fold whose moments are only nearly diagonal."""
        trained, dtype = self.device.put(np.asarray(fold.trained)), self.problem.dtype
        ridge = self.device.put(self._alphas(fold)[penalties, None], dtype)
        return conjugate_gradients(
            lambda rows: rows @ trained + ridge * rows,
            lambda rows: rows * shrinkage,
            right,
            None,
            float(np.finfo(dtype).eps ** (2 / 3)),
            self.device,
        )

    @cached_property
    def _shrinkages(self) -> list[Array]:
        return [self._shrinkage(fold) for fold in self.folds]

    def coefficients(self, penalties: Indices, targets: Indices) -> NDArray[Any]:
        device, axes = self.device, self.device.put(np.asarray(self.whole.axes))
        coordinates, alpha = device.put(self.cross[targets]) @ axes.T, self.alphas[penalties]
        return to_host(solve_spectral(coordinates, self.whole.values, alpha, axes, device))


def solve(
    pooled: Pooled, factors: list[list[MomentFactor]], columns: slice, targets: Indices
) -> Choice:
    """A `Prepared`. Each weighting has the factor of all the data, and then those of the folds."""
    block = PooledTargets(pooled, columns, targets)
    crosses = [
        (block.cross(train, train), 2 * block.cross(test, train)) for train, test in pooled.splits
    ]
    chosen = choose(
        lambda weighting, some: _MomentCandidate(block, crosses, factors[weighting], some),
        len(factors),
        len(targets),
        pooled.problem.screened,
    )
    return block.choice(*chosen, [test for _, test in pooled.splits])
