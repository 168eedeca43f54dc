"""Ridge for designs that are both long and wide, with no square matrix of either size.

(XᵀX + αI) w = Xᵀy is solved by conjugate gradients, each step one pass over the features, with a
randomised Nyström preconditioner. Penalties are compared on every fifth fold, held out together.
"""

from dataclasses import dataclass, field
from functools import partial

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
from encoding.solvers.ridge.search import Choice, Chooser, choose
from encoding.solvers.ridge.solver import (
    Prepared,
    RidgeCosts,
    RidgeJob,
    RidgeSolver,
)
from encoding.solvers.ridge.summing import summing_costs
from streams.compute.devices import Array, rows_of, to_host, with_rows
from streams.compute.resident import can_keep, fetch, keep
from streams.errors import InputError
from streams.matrices import Flags, Indices, Matrix, Values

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
    _built: dict[tuple[int, int], Matrix] = field(default_factory=dict)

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
        factors = device.put(problem.column_factors(weighting), dtype)
        between = pooled.between(pooled.feature_means, cells, fitted)
        own = np.concatenate([np.asarray(cell.moments.means) for cell in pooled.cells])
        own = (own * np.sqrt(pooled.counts)[:, None])[pooled.pieces(cells)]
        added, signed = (device.put(np.vstack([between, sign * own]), dtype) for sign in (1, -1))
        blocks = [
            (piece, first, last, None if chosen.all() else device.put(chosen))
            for piece in pieces
            for first, last, chosen in piece.blocks(self.rows)
        ]

        def apply(weights: Array) -> Array:
            raw = weights * factors
            total = raw @ added.T @ signed
            for piece, first, last, chosen in blocks:
                design = self._design(piece, first, last)
                samples = raw @ design.T
                total += (
                    samples if chosen is None else device.xp.where(chosen, samples, 0.0)
                ) @ design
            return total * factors

        return apply

    def _design(self, piece: Piece, first: int, last: int) -> Array:
        """A block of X, which a card builds only once if it has the room."""
        problem, key = self.pooled.problem, (piece.run, first)
        if key in self._built:
            return fetch(self._built[key], problem.device)
        design = piece.recording.design(problem.bands, first, last, problem.device, problem.dtype)
        if can_keep(design, problem.device):
            self._built[key] = keep(design, problem.device)
        return design


def sketch(streamed: Streamed, weighting: Values) -> MomentFactor:
    """The strongest directions of the scaled XᵀX, from two passes."""
    problem, everything = streamed.pooled.problem, streamed.pooled.everything
    apply = streamed.scatter(everything, everything, weighting)
    shape = (min(SKETCH_RANK, problem.size), problem.size)
    probes = problem.device.put(np.random.default_rng(0).standard_normal(shape, problem.dtype))
    values, axes = sketch_spectrum(apply, probes, problem.device)
    # The spectrum goes on below what the sketch sees.
    reach = np.append(values, values.min() / 100) if len(values) else values
    return MomentFactor(values, problem.alphas(reach, weighting), keep(axes, problem.device))


@dataclass(eq=False)
class _PathCandidate:
    """Walks from the strongest penalty down, each solution starting the next."""

    streamed: Streamed
    block: PooledTargets
    weighting: Values
    strongest: MomentFactor
    targets: Indices

    def __post_init__(self) -> None:
        self.problem = problem = self.streamed.pooled.problem
        self.device = problem.device
        self.best: Array | None = None
        # A group's best penalty may lie beyond the end of one of its targets' walks.
        self.validated = problem.penalties.is_shared
        self.factors = self.device.put(problem.column_factors(self.weighting), problem.dtype)
        values, self.alphas = self.strongest.values, self.strongest.alphas
        assert self.strongest.axes is not None
        self.spectrum = values, fetch(self.strongest.axes, self.device)
        self.bulk = values.min() if len(values) else 0.0
        train, test = self.streamed.split
        self.squares = self.block.sum_of_squares(test, train)[self.targets]

    def _cross(self, cells: Flags, fitted: Flags) -> Array:
        return rows_of(self.block.cross(cells, fitted), self.targets, self.device) * self.factors

    def _fold(self) -> tuple[Scatter, Scatter, Array, Array]:
        """XᵀX of the training and of the test samples, and then YᵀX of each."""
        train, test = self.streamed.split
        fit, score = (self.streamed.scatter(each, train, self.weighting) for each in (train, test))
        return fit, score, self._cross(train, train), self._cross(test, train)

    def estimate(self) -> Values:
        fit, score, right, tested = self._fold()
        device, squares, active = self.device, self.squares, np.arange(len(self.targets))
        losses = np.full((len(active), len(self.alphas)), np.inf)
        weights, best = device.xp.zeros_like(right), device.xp.zeros_like(right)
        for penalty in reversed(range(len(self.alphas))):
            alpha, tol = np.full(len(active), self.alphas[penalty]), 3 * self.problem.penalties.tol
            weights = solve_sketched(fit, right, alpha, *self.spectrum, tol, weights, device)
            change = to_host(device.xp.vecdot(weights, score(weights) - 2 * tested))
            better = squares[active] + change < losses[active].min(axis=1)
            losses[active, : penalty + 1] = (squares[active] + change)[:, None]
            improved = rows_of(weights, np.flatnonzero(better), device)
            self.best = best = with_rows(best, active[better], improved, device)
            # Weak directions may still hold signal, so no target stops above the spectrum's bulk.
            going = np.flatnonzero(better | (self.alphas[penalty] > self.bulk / 3))
            if not len(active := active[going]):
                break
            weights, right, tested = (
                rows_of(each, going, device) for each in (weights, right, tested)
            )
        return losses

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        (fit, score, *crosses), device, losses = self._fold(), self.device, np.empty(len(targets))
        tol = 3 * self.problem.penalties.tol
        for penalty in np.unique(penalties):
            some = targets[penalties == penalty]
            right, tested = (rows_of(each, some, device) for each in crosses)
            alpha = np.full(len(some), self.alphas[penalty])
            weights = solve_sketched(fit, right, alpha, *self.spectrum, tol, None, device)
            change = to_host(device.xp.vecdot(weights, score(weights) - 2 * tested))
            losses[penalties == penalty] = self.squares[some] + change
        return losses

    def coefficients(self, penalties: Indices, targets: Indices) -> Array:
        everything = self.streamed.pooled.everything
        weights = solve_sketched(
            self.streamed.scatter(everything, everything, self.weighting),
            rows_of(self._cross(everything, everything), targets, self.device),
            self.alphas[penalties],
            *self.spectrum,
            self.problem.penalties.tol,
            None if self.best is None else rows_of(self.best, targets, self.device),
            self.device,
        )
        return weights * self.factors


def solve(
    streamed: Streamed,
    sketches: list[MomentFactor],
    weightings: Values,
    columns: slice,
    targets: Indices,
    chooser: Chooser = choose,
) -> Choice:
    block = PooledTargets(streamed.pooled, columns, targets)
    chosen = chooser(
        lambda i, some: _PathCandidate(streamed, block, weightings[i], sketches[i], some),
        len(weightings),
        len(targets),
        False,
        streamed.pooled.problem.device,
    )
    return block.choice(*chosen, [streamed.split[1]])
