"""The steps of each solver, laid out for a workspace to run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.recording import Recording
from encoding.solvers.ridge import from_moments, from_samples, iterative
from encoding.solvers.ridge.conditioning import Resolved, check_columns, check_samples, check_sketch
from encoding.solvers.ridge.moments import Moments, Piece, accumulate, merge
from encoding.solvers.ridge.planning import SMALL_GRAM, SPAN, RidgePlan, shares_axes
from encoding.solvers.ridge.pooling import Cell, Pooled
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Choice, Indices
from streams.compute.work import Workspace
from streams.sources import spans
from streams.storage.fingerprints import fingerprint

Solver = Callable[[slice, Indices], Choice]
"""Fits some targets of a block of columns."""
Labels = Sequence[NDArray[Any]]


def _absences(recording: Recording) -> str:
    absent = recording.response.summary.absent
    return fingerprint(absent) if absent.any() else ""


def sum_moments(
    work: Workspace, plan: RidgePlan, problem: Problem, labels: Labels, earlier: list[Cell]
) -> list[Cell]:
    """Every cell's moments: those of `earlier`, with the runs that they lack added."""
    done = {run for cell in earlier for run in cell.moments.runs.tolist()}
    batches: dict[tuple[int, str], list[list[Piece]]] = defaultdict(lambda: [[]])
    for run, recording in enumerate(problem.recordings):
        if run in done:
            continue
        absences, flags = _absences(recording), recording.flags()
        # Equal spans, so that workers finish together.
        step = -(-recording.length // -(-recording.length // SPAN))
        for first, last in spans(0, recording.length, step):
            cell = np.where(flags[first:last], labels[run][first:last], -1)
            for label in np.flatnonzero(np.bincount(cell + 1)[1:]).tolist():
                batch, chosen = batches[label, absences], cell == label
                if batch[-1] and sum(len(each.chosen) for each in batch[-1]) + len(cell) > SPAN:
                    batch.append([])
                low, high = chosen.argmax(), len(chosen) - chosen[::-1].argmax()
                batch[-1].append(Piece(run, recording, first + low, chosen[low:high]))
    blocks = [slice(*span) for span in spans(0, plan.shape.targets, plan.block)]

    def with_gram(block: slice) -> bool:
        return plan.solver == "moments" and block.start == 0

    def name(key: tuple[int, str], block: slice, index: int = 0) -> str:
        return f"{key[0]}-{key[1]}-{index}-{block.start}-{block.stop}"

    common = (plan.rows, problem.device, problem.dtype)
    steps = {
        name(key, block, index): (pieces, problem.bands, block, with_gram(block), *common)
        for key, batch in batches.items()
        for index, pieces in enumerate(batch)
        for block in blocks
    }
    summed = dict(zip(steps, work.map("Summing moments", accumulate, steps), strict=True))
    cells = {(cell.label, cell.absences): cell for cell in earlier}
    merges = {}
    for key, batch in batches.items():
        for block in blocks:
            parts = [cells[key].moments] if key in cells else []
            parts += [summed[name(key, block, index)] for index in range(len(batch))]
            if len(parts) > 1:
                merges[name(key, block)] = (parts, block, with_gram(block))
    summed.update(zip(merges, work.map("Merging moments", merge, merges), strict=True))
    for key in batches:
        head, *_ = parts = [summed[name(key, block)] for block in blocks]
        targets = [part.targets[0] for part in parts]
        cells[key] = Cell(*key, Moments(head.runs, head.counts, head.means, head.gram, targets))
    return [cells[key] for key in sorted(cells)]


def prepare_solver(
    work: Workspace,
    plan: RidgePlan,
    problem: Problem,
    labels: Labels,
    cells: list[Cell],
    priors: NDArray[np.float64],
    refinable: bool = True,
) -> Solver:
    """Do all the work that does not depend on the targets.

    Raises TooCoarseError where the fit is `refinable`, and float32 loses a part of the design.
    """
    name = "all" if len(problem.runs) == len(problem.recordings) else fingerprint(problem.runs)
    # One decomposition is cheap beside the rest. Many are not, and their grids stop sooner.
    precise = len(priors) == 1
    if plan.solver in ("dual", "primal"):
        step = {name: (problem, plan.solver == "dual")}
        (found,) = work.map("Forming products", from_samples.products, step)
        folds, slim = from_samples.held_out(problem, list(labels)), problem.without_data()
        steps: dict[str, tuple[Any, ...]] = {
            f"{name}-{index}": (slim, found, folds, prior, precise)
            for index, prior in enumerate(priors)
        }
        factors = work.map("Factorising", from_samples.factor, steps)
        plain = factors[0]
        if plain.to_weights is None:
            check_samples(problem, Resolved(plain.values, plain.vectors))
        else:
            check_columns(problem, Resolved(plain.values, plain.to_weights, power=2))
        return partial(from_samples.solve, problem, found, folds, factors, priors)
    own = [cell for cell in cells if cell.moments.runs[0] in problem.runs]
    if plan.solver == "iterative":
        streamed = iterative.Streamed(Pooled(problem, own), list(labels), plan.rows)
        steps = {f"{name}-{index}": (streamed, prior) for index, prior in enumerate(priors)}
        sketches = work.map("Sketching", iterative.sketch, steps)
        check_sketch(problem, sketches[0].values, iterative.SKETCH_RANK)
        return partial(iterative.solve, streamed, sketches, priors)
    pooled = Pooled(problem.without_data(), own)

    def check(plain: from_moments.MomentFactor) -> None:
        if refinable:
            check_columns(problem, Resolved(plain.values, plain.axes))

    moments = _moment_factors(work, plan, pooled, priors, name, check)
    return partial(from_moments.solve, pooled, moments)


def _moment_factors(
    work: Workspace,
    plan: RidgePlan,
    pooled: Pooled,
    priors: NDArray[np.float64],
    name: str,
    check: Callable[[from_moments.MomentFactor], None],
) -> list[list[from_moments.MomentFactor]]:
    """For each prior, the factor of all the data and then those of the folds."""
    (total,) = work.map("Pooling moments", from_moments.total_scatter, {name: (pooled,)})
    factors: dict[tuple[int, int | None], from_moments.MomentFactor] = {}

    def add(
        stage: str, function: Any, steps: dict[tuple[int, int | None], tuple[Any, ...]]
    ) -> None:
        named = {f"{name}-{prior}-{fold}": step for (prior, fold), step in steps.items()}
        factors.update(zip(steps, work.map(stage, function, named, plan.factorisers), strict=True))

    def factorise(stage: str, pairs: Sequence[tuple[int, int | None]], precise: list[bool]) -> None:
        steps = {(i, fold): (pooled, total, priors[i], fold, precise[i]) for i, fold in pairs}
        add(stage, from_moments.factor, steps)

    folds, each_prior = range(len(pooled.splits)), range(len(priors))
    pairs = list(product(each_prior, folds))
    small = pooled.problem.size <= SMALL_GRAM
    together = small and not shares_axes(plan.shape)  # then no fold depends on the whole
    first = [*((i, None) for i in each_prior), *(pairs if together else [])]
    factorise("Factorising", first, [True] * len(priors))
    check(factors[0, None])
    if not together:
        wholes = [factors[i, None] for i in each_prior]
        if shares_axes(plan.shape):
            add(
                "Preparing folds",
                from_moments.rotate,
                {(i, f): (pooled, wholes[i], f) for i, f in pairs},
            )
            # A fold that lacks a direction (a feature of one run only, say) needs its own axes.
            pairs = [
                (i, f) for i, f in pairs if np.any(factors[i, f].values < 0.05 * wholes[i].values)
            ]
        precise = [
            small or from_moments.is_ill_conditioned(pooled.problem, whole) for whole in wholes
        ]
        factorise("Factorising folds", pairs, precise)
    return [[factors[i, fold] for fold in (None, *folds)] for i in each_prior]
