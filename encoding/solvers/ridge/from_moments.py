"""Ridge from moments, for recordings that are long beside the width of the design.

A fold's weights are w = (A + αI)⁻¹ a, from the moments (A, a) of its training cells. Their error on
its test cells, whose moments are (B, b, s), is s − 2 wᵀb + wᵀBw.

Each fold's A can be diagonalised. But where samples far outnumber columns, the eigenvectors of all
the data nearly diagonalise every A, and for a few targets some conjugate-gradient steps cost less.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from typing import Any

import numpy as np

from encoding.design.plan import Shape, Step
from encoding.solvers.ridge.choosing import estimated
from encoding.solvers.ridge.conditioning import Resolved, check_columns
from encoding.solvers.ridge.equations import (
    gram_spectrum,
    solve_spectral,
)
from encoding.solvers.ridge.krylov import fitting as krylov
from encoding.solvers.ridge.pooling import Pooled, PooledTargets
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Choice, Chooser, choose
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
from streams.compute.algebra import add_to_diagonals, conjugate_gradients
from streams.compute.devices import Array, Device, add_up, rows_of, to_host
from streams.compute.resident import fetch, keep
from streams.matrices import Flags, Indices, Matrix, Values
from streams.sources import spans
from streams.storage.records import storable

_CACHED_VALUES = 2**15
# Up to this many columns, single precision does not speed a decomposition up.
_SMALL_GRAM = 1000
_FEW_COLUMNS = 200
_SMALLEST_THREADED = 150
# The weakest eigenvalue that an eigendecomposition gets well enough, in its rounding errors.
_RESOLVED = 30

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


@dataclass(frozen=True)
class MomentsSolver(RidgeSolver):
    """w = (XᵀX + αI)⁻¹ Xᵀy, from sums that one pass gives for every fold.

    Unless it is `thrifty`, it diagonalises whatever the shape. It `guesses` as `estimated` does.
    """

    thrifty: bool = False
    guesses: bool = False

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
        if self.thrifty and krylov.suits(shape):
            factorising = [Step("Factorising", n_weightings * p**3)]
        elif self._estimates(shape, n_weightings):
            factorising = [Step("Factorising", whole)]
        elif _all_at_once(shape, p):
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
            solving=(3 + (2 + estimated.AT_ONCE) * self._estimates(shape, n_weightings))
            * size
            * p**2,
            each_target=each_target,
            kept=size * p * (sums * (p + v) + 2 * n_weightings * (n_folds + 1) * p + v),
        )

    def _estimates(self, shape: Shape, n_weightings: int) -> bool:
        wide = shape.columns > _SMALL_GRAM and not _shares_axes(shape)
        return self.guesses and n_weightings == 1 and wide and estimated.suits(shape)

    def prepare(self, job: RidgeJob, problem: Problem) -> Prepared:
        pooled, shape = Pooled.of(problem.without_data(), job.cells), job.plan.shape
        if self.thrifty and krylov.suits(shape) and (ready := krylov.prepare(job, problem, pooled)):
            return ready
        if self._estimates(shape, len(job.weightings)) and (ready := _estimated(job, pooled)):
            return ready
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
            job.work.call(check_columns, problem, Resolved(wholes[0].values, wholes[0].axes))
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


def _estimated(job: RidgeJob, pooled: Pooled) -> Prepared | None:
    """None if the design is too ill-conditioned to be diagonalised in the working precision."""
    problem = pooled.problem
    if not pooled.splits:
        return None
    (total,) = job.work.map("Pooling moments", krylov.sum_cells, {problem.name: (pooled,)})
    step = {problem.name: (pooled, total, job.weightings[0], None, False)}
    (whole,) = job.work.map("Factorising", factor, step)
    values, eps = whole.values, float(np.finfo(problem.dtype).eps)
    if len(values) < problem.size or values[0] < _RESOLVED * eps * values[-1]:
        return None
    assert whole.axes is not None
    return partial(estimated.solve, pooled, total, Resolved(values, whole.axes), whole.alphas)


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


def _total_scatter(pooled: Pooled) -> Matrix:
    return keep(pooled.within(pooled.everything), pooled.problem.device)


def _within_in_basis(pooled: Pooled, axes: Array, cells: Flags) -> Array:
    return axes @ pooled.problem.device.put(pooled.within(cells), pooled.problem.dtype) @ axes.T


def in_basis(pooled: Pooled, axes: Array, cells: Flags, fitted: Flags) -> Array:
    """XᵀX of `cells`, about baselines from `fitted` cells."""
    return _within_in_basis(pooled, axes, cells) + _between_in_basis(pooled, axes, cells, fitted)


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
    between = device.put(pooled.between(pooled.feature_means, train, train))
    gram = between.T @ between
    gram += fetch(total, device)
    if not train.all():
        gram -= pooled.within(~train)
    gram *= device.put(factors)
    gram *= device.put(factors[:, None])
    gram = device.put(gram, np.float64 if precise else dtype)
    values, axes = gram_spectrum(gram, factors, dtype, device)
    del gram
    tested = None
    if test is not None:
        tested = keep(in_basis(pooled, axes, test, train), device)
    return MomentFactor(values, problem.alphas(values, weighting), keep(axes, device), tested)


def rotate(pooled: Pooled, whole: MomentFactor, fold: int) -> MomentFactor:
    """One fold's moments in the eigenvectors of all the data."""
    device, dtype = pooled.problem.device, pooled.problem.dtype
    axes = _axes(whole, device)
    (train, test), everything = pooled.splits[fold], pooled.everything
    left_out = _within_in_basis(pooled, axes, ~train)
    tested = left_out if np.array_equal(test, ~train) else _within_in_basis(pooled, axes, test)
    tested = tested + _between_in_basis(pooled, axes, test, train)
    change = _between_in_basis(pooled, axes, train, train) - left_out
    trained = change - _between_in_basis(pooled, axes, everything, everything)
    trained = add_to_diagonals(trained, device.put(whole.values, dtype), device)
    diagonal = device.xp.linalg.diagonal(trained)
    values = np.maximum(to_host(diagonal).astype(np.float64), 1e-6 * whole.values)
    return MomentFactor(values, whole.alphas, None, keep(tested, device), keep(trained, device))


def _axes(factor: MomentFactor, device: Device) -> Array:
    assert factor.axes is not None
    return fetch(factor.axes, device)


def _is_ill_conditioned(problem: Problem, whole: MomentFactor) -> bool:
    """Whether the folds' decompositions would be too coarse in the working precision."""
    if not len(whole.values):
        return False
    weakest = whole.values.min() * (len(whole.values) == problem.size)
    return bool(whole.alphas[0] + weakest < 1e-4 * whole.values.max())


class _FoldStack:
    """Folds of one rank, each with its a and 2b, as arrays whose first axis is the fold."""

    def __init__(
        self,
        problem: Problem,
        whole: MomentFactor,
        folds: Sequence[tuple[MomentFactor, tuple[Array, Array]]],
        targets: Indices,
    ) -> None:
        self.device, self.dtype, self.folds = problem.device, problem.dtype, [f for f, _ in folds]
        axes = self._stack([whole.axes if f.axes is None else f.axes for f in self.folds]).mT
        self.train, self.test = (
            self._joined([rows_of(side, targets, self.device) for side in sides]) @ axes
            for sides in zip(*(pair for _, pair in folds), strict=True)
        )
        self.values = np.array([fold.values for fold in self.folds])[:, None, :]
        # A stronger penalty would shrink the weights to denormal numbers, which are slow.
        strongest = self.values.max(axis=2, keepdims=True, initial=1e-300)
        self.alphas = np.minimum(whole.alphas[:, None], 1e10 * strongest)
        self.shrinkage = self.device.put(1 / (self.values + self.alphas), self.dtype)

    def _joined(self, arrays: list[Array]) -> Array:
        return arrays[0][None, ...] if len(arrays) == 1 else self.device.xp.stack(arrays)

    def _stack(self, matrices: list[Any]) -> Array:
        return self._joined([fetch(matrix, self.device) for matrix in matrices])

    def estimate(self) -> Array:
        """The change in the loss, (targets, penalties), if B were diagonal."""
        xp, values = self.device.xp, self.device.put(self.values, self.dtype)
        spread = xp.linalg.diagonal(self._stack([fold.tested for fold in self.folds]))[:, None, :]
        weights, kept = self.train / values, self.shrinkage * values
        change = (weights * spread * weights) @ (kept * kept).mT - (weights * self.test) @ kept.mT
        return xp.sum(change, axis=0, dtype=xp.float64)

    def change(self, penalties: Indices, targets: Indices) -> Array:
        """The exact change in the loss, wᵀBw − 2 wᵀb, of each pair."""
        device, xp = self.device, self.device.xp
        some = device.put(targets)
        weights = xp.take(self.train, some, axis=1)
        shrinkage = xp.take(self.shrinkage, device.put(penalties), axis=1)
        if self.folds[0].trained is None:
            weights *= shrinkage
        else:  # their moments are only nearly diagonal
            trained = self._stack([fold.trained for fold in self.folds])
            ridge = device.put(self.alphas[:, penalties], self.dtype)
            weights = conjugate_gradients(
                lambda rows: rows @ trained + ridge * rows,
                lambda rows: rows * shrinkage,
                weights,
                None,
                float(np.finfo(self.dtype).eps ** (2 / 3)),
                device,
            )
        error = weights @ self._stack([fold.tested for fold in self.folds])
        error -= xp.take(self.test, some, axis=1)
        return xp.sum(xp.vecdot(weights, error), axis=0, dtype=xp.float64)


class _MomentCandidate:
    def __init__(
        self,
        block: PooledTargets,
        crosses: list[tuple[Array, Array]],
        factors: list[MomentFactor],
        targets: Indices,
    ) -> None:
        pooled = block.pooled
        self.problem, self.device = pooled.problem, pooled.problem.device
        self.whole, *folds = factors
        self.alphas, self.validated = self.whole.alphas, bool(folds)
        splits = pooled.splits or [(pooled.everything, pooled.everything)]
        self.squares = np.sum([block.sum_of_squares(b, a)[targets] for a, b in splits], axis=0)
        self.cross = rows_of(
            block.cross(pooled.everything, pooled.everything), targets, self.device
        )
        # The processor takes one fold at a time, and a card as many as make a tile.
        size, self.stacks = self.problem.size, []
        most = max(1, self.device.tile(0) // (size * max(size, len(targets))))
        pairs = zip(folds, crosses, strict=True)
        for _, group in groupby(pairs, lambda pair: (len(pair[0].values), pair[0].trained is None)):
            alike = list(group)
            for first, last in spans(0, len(alike), most):
                self.stacks.append(_FoldStack(self.problem, self.whole, alike[first:last], targets))

    def estimate(self) -> Values:
        if not self.stacks:
            values, coordinates = self.whole.values, self.cross @ _axes(self.whole, self.device).T
            powers = to_host(coordinates).astype(np.float64) ** 2 / values
            fitted = (values / (values + self.alphas[:, None])).T
            spent = fitted.sum(axis=0) / self.problem.freedom
            return generalised_loss(self.squares, powers @ (fitted * (2 - fitted)), spent)
        change = add_up(stack.estimate() for stack in self.stacks)
        return np.asarray(self.squares[:, None] + to_host(change))

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        width = self.problem.size * max(len(stack.folds) for stack in self.stacks)
        changes = [
            add_up(
                stack.change(penalties[first:last], targets[first:last]) for stack in self.stacks
            )
            for first, last in spans(
                0, len(targets), max(512, self.device.tile(_CACHED_VALUES) // width)
            )
        ]
        return np.asarray(self.squares[targets] + to_host(self.device.xp.concat(changes)))

    def coefficients(self, penalties: Indices, targets: Indices) -> Array:
        device, axes = self.device, _axes(self.whole, self.device)
        coordinates, alpha = rows_of(self.cross, targets, device) @ axes.T, self.alphas[penalties]
        return solve_spectral(coordinates, self.whole.values, alpha, axes, device)


def solve(
    pooled: Pooled,
    factors: list[list[MomentFactor]],
    columns: slice,
    targets: Indices,
    chooser: Chooser = choose,
) -> Choice:
    """A `Prepared`. Each weighting has the factor of all the data, and then those of the folds."""
    block = PooledTargets(pooled, columns, targets)
    crosses = [
        (block.cross(train, train), 2 * block.cross(test, train)) for train, test in pooled.splits
    ]
    chosen = chooser(
        lambda weighting, some: _MomentCandidate(block, crosses, factors[weighting], some),
        len(factors),
        len(targets),
        pooled.problem.screened,
        pooled.problem.device,
    )
    return block.choice(*chosen, [test for _, test in pooled.splits])
