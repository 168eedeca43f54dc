"""Ridge for designs that are both long and wide, with no square matrix of either size.

(XᵀX + αI) w = Xᵀy is solved by conjugate gradients, each step one pass over the features, with a
randomised Nyström preconditioner. Penalties are compared on every fifth fold, held out together.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.plan import Shape, Step
from encoding.solvers.ridge.conditioning import check_sketch
from encoding.solvers.ridge.equations import (
    Scatter,
    sketch_spectrum,
    solve_sketched,
)
from encoding.solvers.ridge.from_moments import MomentFactor
from encoding.solvers.ridge.moments import Piece
from encoding.solvers.ridge.pooling import Pooled, PooledTargets
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Choice, choose
from encoding.solvers.ridge.solver import (
    Prepared,
    RidgeCosts,
    RidgeJob,
    RidgeSolver,
)
from encoding.solvers.ridge.summing import summing_costs
from streams.compute.devices import to_host
from streams.errors import InputError
from streams.matrices import Flags, Indices, Values

SKETCH_RANK = 512
# Passes over the features that a target usually takes, for all its penalties together.
_TYPICAL_PASSES = 120


class IterativeSolver(RidgeSolver):
    """(XᵀX + αI) w = Xᵀy by conjugate gradients, with only Xᵀy summed beforehand."""

    name, method = "iterative", "preconditioned conjugate gradients"
    is_exact, needs_moments = False, True

    def costs(
        self, shape: Shape, size: int, n_alphas: int, n_weightings: int, n_bands: int
    ) -> RidgeCosts:
        summing, streaming, each_target, sums = summing_costs(shape, size, self.rows(shape))
        p, v = shape.columns, shape.targets
        each_pass = n_weightings * 4.0 * shape.samples * p
        return RidgeCosts(
            preparing=[summing, Step("Sketching", each_pass * 2 * SKETCH_RANK)],
            fitting=each_pass * _TYPICAL_PASSES * v,
            scoring=0.0,
            setting_up=streaming + 36 * SKETCH_RANK * p,
            solving=streaming + size * SKETCH_RANK * p,
            each_target=each_target,
            kept=size * p * ((sums + 1) * v + n_weightings * SKETCH_RANK),
        )

    def prepare(self, job: RidgeJob, problem: Problem) -> Prepared:
        streamed = Streamed(Pooled.of(problem, job.cells), list(job.labels), job.plan.rows)
        steps = {f"{problem.name}-{i}": (streamed, each) for i, each in enumerate(job.weightings)}
        sketches = job.work.map("Sketching", sketch, steps)
        check_sketch(problem, sketches[0].values, SKETCH_RANK)
        return partial(solve, streamed, sketches, job.weightings)


@dataclass(frozen=True, eq=False)
class Streamed:
    """XᵀX as something that can be applied. `labels` gives the cell of each sample of each run."""

    pooled: Pooled
    labels: list[NDArray[np.integer]]
    rows: int

    @property
    def split(self) -> tuple[Flags, Flags]:
        if not self.pooled.splits:
            raise InputError("the iterative solver needs each channel in at least two runs")
        splits = self.pooled.splits
        trains, tests = zip(*splits[min(2, len(splits) - 1) :: 5], strict=True)
        return np.all(trains, axis=0), np.any(tests, axis=0)

    def scatter(self, cells: Flags, fitted: Flags, weighting: Values) -> Scatter:
        """W → W XᵀX for the scaled design of `cells`, about baselines from `fitted` cells."""
        pooled, problem = self.pooled, self.pooled.problem
        device, dtype = problem.device, problem.dtype
        wanted = [cell.label for cell, used in zip(pooled.cells, cells, strict=True) if used]
        pieces = [
            Piece(run, each, 0, np.isin(self.labels[run], wanted) & each.flags())
            for run, each in zip(problem.runs, problem.present, strict=True)
        ]
        factors = problem.column_factors(weighting).astype(dtype)
        between = pooled.between(pooled.feature_means, cells, fitted).astype(dtype)
        own = np.concatenate([np.asarray(cell.moments.means) for cell in pooled.cells])
        own = (own * np.sqrt(pooled.counts)[:, None])[pooled.pieces(cells)].astype(dtype)

        def apply(weights: NDArray[Any]) -> NDArray[Any]:
            raw = weights * factors
            on_device = device.put(raw)
            total = device.put(raw @ between.T @ between - raw @ own.T @ own)
            for piece in pieces:
                for first, last, chosen in piece.blocks(self.rows):
                    design = piece.recording.design(problem.bands, first, last, device, dtype)
                    total += ((on_device @ design.T) * device.put(chosen, dtype)) @ design
            return np.asarray(to_host(total) * factors)

        return apply


def sketch(streamed: Streamed, weighting: Values) -> MomentFactor:
    """The strongest directions of the scaled XᵀX, from two passes."""
    problem, everything = streamed.pooled.problem, streamed.pooled.everything
    apply = streamed.scatter(everything, everything, weighting)
    shape = (min(SKETCH_RANK, problem.size), problem.size)
    values, axes = sketch_spectrum(
        apply, np.random.default_rng(0).standard_normal(shape, problem.dtype)
    )
    # The spectrum goes on below what the sketch sees.
    reach = np.append(values, values.min() / 100) if len(values) else values
    return MomentFactor(values, problem.alphas(reach, weighting), axes)


@dataclass(eq=False)
class _PathCandidate:
    """Walks from the strongest penalty down, each solution starting the next."""

    streamed: Streamed
    block: PooledTargets
    weighting: Values
    strongest: MomentFactor
    targets: Indices
    validated = False

    def __post_init__(self) -> None:
        self.problem = self.streamed.pooled.problem
        self.factors = self.problem.column_factors(self.weighting).astype(self.problem.dtype)
        values, self.alphas = self.strongest.values, self.strongest.alphas
        self.spectrum = values, np.asarray(self.strongest.axes)
        self.bulk = values.min() if len(values) else 0.0
        train, test = self.streamed.split
        self.squares = self.block.sum_of_squares(test, train)[self.targets]

    def _cross(self, cells: Flags, fitted: Flags) -> NDArray[Any]:
        return np.asarray(self.block.cross(cells, fitted)[self.targets] * self.factors)

    def estimate(self) -> Values:
        train, test = self.streamed.split
        fit = self.streamed.scatter(train, train, self.weighting)
        score = self.streamed.scatter(test, train, self.weighting)
        right, tested = self._cross(train, train), self._cross(test, train)
        squares = self.squares
        losses = np.full((len(right), len(self.alphas)), np.inf)
        weights, active = np.zeros_like(right), np.arange(len(right))
        self.best = weights.copy()
        for penalty in reversed(range(len(self.alphas))):
            alpha, tol = np.full(len(active), self.alphas[penalty]), 3 * self.problem.penalties.tol
            weights = solve_sketched(fit, right[active], alpha, *self.spectrum, tol, weights)
            change = np.vecdot(weights, score(weights) - 2 * tested[active])
            better = squares[active] + change < losses[active].min(axis=1)
            losses[active, penalty] = squares[active] + change
            self.best[active[better]] = weights[better]
            # Weak directions may still hold signal, so no target stops above the spectrum's bulk.
            going = better | (self.alphas[penalty] > self.bulk / 3)
            active, weights = active[going], weights[going]
            if not len(active):
                break
        return losses

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        return np.asarray(self.estimate()[targets, penalties])

    def coefficients(self, penalties: Indices, targets: Indices) -> NDArray[Any]:
        everything = self.streamed.pooled.everything
        weights = solve_sketched(
            self.streamed.scatter(everything, everything, self.weighting),
            self._cross(everything, everything)[targets],
            self.alphas[penalties],
            *self.spectrum,
            self.problem.penalties.tol,
            self.best[targets],
        )
        return np.asarray(weights * self.factors)


def solve(
    streamed: Streamed,
    sketches: list[MomentFactor],
    weightings: Values,
    columns: slice,
    targets: Indices,
) -> Choice:
    block = PooledTargets(streamed.pooled, columns, targets)
    chosen = choose(
        lambda i, some: _PathCandidate(streamed, block, weightings[i], sketches[i], some),
        len(weightings),
        len(targets),
        screened=False,
    )
    return block.choice(*chosen, [streamed.split[1]])
