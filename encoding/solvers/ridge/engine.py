"""Ridge and banded ridge as a Regressor, without scikit-learn, which is slow to import."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.design.plan import TooCoarseError
from encoding.design.recording import Recording
from encoding.design.scaling import feature_statistics, with_reach
from encoding.design.task import Task
from encoding.solvers.contract import Regressor
from encoding.solvers.ridge.absent.sharing import Sharing
from encoding.solvers.ridge.choosing.grouped import with_shared_penalties
from encoding.solvers.ridge.from_samples import SampleSolver
from encoding.solvers.ridge.planning import choose_solver, make_plan
from encoding.solvers.ridge.problem import Penalties, Problem, has_mixed_units
from encoding.solvers.ridge.search import Choice
from encoding.solvers.ridge.solution import History, Solution, ridge_settings, usual_penalties
from encoding.solvers.ridge.solver import Prepared, RidgeJob, RidgePlan, RidgeSolver
from encoding.solvers.ridge.summing import count_cells, sum_moments
from encoding.solvers.settings import RegressorSettings
from streams.compute.scratch import Scratch
from streams.compute.work import Workspace
from streams.errors import InputError
from streams.matrices import Indices, Values
from streams.sources import spans

_Found = tuple[Indices, Choice, Indices | slice]
"""Some targets, and their rows in a choice."""


@dataclass(frozen=True, eq=False)
class Ridge(Regressor):
    """The search for `penalties`. It is `known_as` the estimator that it stands for."""

    penalties: Penalties
    known_as: RegressorSettings
    is_linear = fits_no_target = allows_absent = True

    @classmethod
    def usual(cls, n_bands: int, shared: bool = False) -> "Ridge":
        penalties = replace(usual_penalties(n_bands), shared=shared)
        return cls(penalties, ridge_settings(penalties, n_bands))

    def settings(self) -> RegressorSettings:
        return self.known_as

    def plan_design(self, task: Task) -> RidgePlan:
        if not self.penalties.fit_intercept and task.shape.longest_projected:
            raise InputError(
                "removing drift or confounds fits a baseline; leave out fit_intercept=False"
            )
        self.penalties.groups(task.shape.targets)  # refuses labels that do not match
        summed = bool(task.earlier.state)
        plan = make_plan(task.shape, self.penalties, len(task.bands), task.resources, summed)
        return replace(plan, keeps=self._solver(task).keeps(task.updatable))

    def _solver(self, task: Task) -> RidgeSolver:
        summed, device = bool(task.earlier.state), task.resources.device
        return choose_solver(task.shape, self.penalties, summed, device)

    def _for_absences(self, design: LazyDesign, plan: RidgePlan) -> tuple[Workspace, RidgePlan]:
        """Planned again for the cells that absent channels add, which only a survey can know."""
        work, cells = design.work, count_cells(design.recordings, design.cells)
        if cells <= len(plan.shape.folds):
            return work, plan
        shape, summed = replace(plan.shape, cells=cells), bool(design.task.earlier.state)
        plan = make_plan(shape, self.penalties, len(design.bands), design.resources, summed)
        if plan.within_budget().spills and work.folder is None:
            scratch = Scratch()
            work = Workspace(scratch.path, progress=work.progress, keeper=scratch)
        return work, plan

    def fit_design(self, design: LazyDesign) -> Solution:
        bands, recordings, penalties = design.bands, design.recordings, self.penalties
        work, plan, solver = design.work, design.plan, self._solver(design.task)
        assert isinstance(plan, RidgePlan)
        if solver.needs_moments:
            work, plan = self._for_absences(design, plan)
        centres, scales, sizes = feature_statistics(bands, recordings, penalties.fit_intercept)
        if solver.is_dual and plan.dtype == np.float32 and has_mixed_units(recordings, scales):
            raise TooCoarseError
        weightings = solver.weightings(sizes, penalties.candidates)
        problem = replace(problem_of(design, penalties, plan), centres=centres, scales=scales)
        check_enough(problem)
        cells = design.task.earlier.state or []
        # Moments that an earlier fit summed in float32 cannot be made more precise.
        refinable = all(cell.moments.targets[0].products.dtype == "f8" for cell in cells)
        if solver.needs_moments:
            cells = sum_moments(work, plan, problem, design.cells, cells)
        job = RidgeJob(work, plan, design.cells, weightings, cells, refinable)
        sharing = Sharing(solver, job, problem) if isinstance(solver, SampleSolver) else None
        prepare = partial(solver.prepare, job)
        choices = solve_targets(work, plan, problem, design.faults, prepare, sharing)
        history = None
        if design.task.updatable and solver.is_exact:
            summed = [each.without_data() if cells else each for each in recordings]
            history = History(summed, design.identities, cells, uuid.uuid4().hex)
        return replace(
            solution_of(problem, plan, weightings, choices, design.faults), history=history
        )


def solution_of(
    problem: Problem,
    plan: RidgePlan,
    weightings: Values,
    choices: Sequence[Choice],
    faults: NDArray[np.int8],
) -> Solution:
    """From the `choices` of each block of targets."""

    def joined(field: str) -> Any:
        return np.concatenate([getattr(choice, field) for choice in choices])

    if any(choice.is_learnt for choice in choices):
        own = [np.asarray(choice.weighting) for choice in choices]
        weightings = np.concatenate([w if w.ndim > 1 else weightings[w] for w in own])
        taken = np.arange(len(weightings))
    else:
        taken = joined("weighting")
    penalties = problem.penalties
    support = [each.without_data().holding(each.features, None) for each in problem.present]
    return Solution(
        bands=with_reach(problem.bands, problem.present, penalties.fit_intercept),
        centres=problem.centres,
        scales=problem.scales,
        blocks=[choice.coefficients for choice in choices],
        support=support if plan.is_dual else None,
        fit_intercept=penalties.fit_intercept,
        intercept=joined("intercept"),
        alpha=joined("alpha"),
        priors=weightings,
        prior=taken,
        cv_r2=joined("cv_r2"),
        faults=faults,
        solver=plan.solver,
        penalties=penalties,
    )


def problem_of(design: LazyDesign, penalties: Penalties, plan: RidgePlan) -> Problem:
    return Problem(
        design.bands,
        design.recordings,
        list(range(len(design.recordings))),
        design.folds,
        penalties,
        design.centres,
        design.scales,
        plan.dtype,
        design.resources.device,
        plan.screened,
    )


def solve_targets(
    work: Workspace,
    plan: RidgePlan,
    problem: Problem,
    faults: NDArray[np.int8],
    prepare: Callable[[Problem], Prepared],
    sharing: Sharing | None = None,
) -> list[Choice]:
    """Each block of targets, fitted by what `prepare` makes of the runs that recorded them.

    One set of runs is prepared at a time, and forgotten before the next. The one with the most
    targets comes last, and its steps take in what the others found. With `sharing`, that may be
    the set of all the runs, from whose factors other sets are then fitted.
    """
    patterns = sorted(_patterns(problem.recordings, faults), key=lambda each: len(each[1]))
    if problem.penalties.is_shared and patterns:
        prepare, sharing = with_shared_penalties(work, plan, problem, patterns, prepare), None
    patterns, shared = sharing.split(patterns) if sharing else (patterns, [])
    blocks = [slice(*span) for span in spans(0, len(faults), plan.block)]
    found: list[list[_Found]] = [[] for _ in blocks]
    for runs, targets in patterns[:-1]:
        inside = {at: own for at, block in enumerate(blocks) if len(own := _within(targets, block))}
        choices = _solve_few(work, prepare(replace(problem, runs=runs)), inside.values())
        for (at, own), choice in zip(inside.items(), choices, strict=True):
            found[at].append((own, choice, slice(None)))
    runs, targets = patterns[-1] if patterns else ([], np.arange(0))
    solver = prepare(replace(problem, runs=runs)) if runs else None
    if sharing and solver and shared:
        for some, choice in sharing.fit(solver, shared):
            for at in np.unique(some // plan.block).tolist():
                rows = np.flatnonzero(some // plan.block == at)
                found[at].append((some[rows], choice, rows))
    form = plan.shape.samples if plan.is_dual else problem.size, plan.dtype
    steps = {
        f"{block.start}-{block.stop}": (solver, block, _within(targets, block), others, *form)
        for block, others in zip(blocks, found, strict=True)
    }
    return work.map("Fitting", _solve_block, steps)


def check_enough(problem: Problem) -> None:
    count = sum(each.count for each in problem.recordings)
    if problem.freedom < 1:
        raise InputError(f"cross-validation needs more data than {count} samples")
    means = np.array([np.concatenate(each.feature_means) for each in problem.recordings])
    varies = any(s.variance.any() for each in problem.recordings for s in each.feature_summaries)
    alone = len(set(problem.groups)) == len(means) and problem.penalties.fit_intercept
    if alone and not varies and np.ptp(means, axis=0).any():
        raise InputError(
            "the features change only between runs, so each run's own baseline would absorb their "
            'effect; pass cleaning=Cleaning(None, "shared", False)'
        )


def _patterns(
    recordings: list[Recording], faults: NDArray[np.int8]
) -> list[tuple[list[int], Indices]]:
    """Targets that were recorded in the same runs are fitted together, on those runs."""
    absent = np.array([each.response.summary.absent for each in recordings])
    usable = np.flatnonzero(faults == 0)
    if not absent[:, usable].any():
        return [(list(range(len(recordings))), usable)] if len(usable) else []
    patterns, which = np.unique(absent[:, usable].T, axis=0, return_inverse=True)
    return [(np.flatnonzero(~each).tolist(), usable[which == i]) for i, each in enumerate(patterns)]


def _within(targets: Indices, block: slice) -> Indices:
    return targets[slice(*np.searchsorted(targets, [block.start, block.stop]))]


def _solve_few(work: Workspace, solver: Prepared, blocks: Iterable[Indices]) -> list[Choice]:
    steps = {f"{targets[0]}-{targets[-1]}": (solver, targets) for targets in blocks}
    return work.map("Fitting", _solve_span, steps)


def _solve_span(solver: Prepared, targets: Indices) -> Choice:
    """Only the columns from the first target to the last are read."""
    return solver(slice(int(targets[0]), int(targets[-1]) + 1), targets - targets[0])


def _solve_block(
    solver: Prepared | None,
    columns: slice,
    targets: Indices,
    others: list[_Found],
    width: int,
    dtype: np.dtype[Any],
) -> Choice:
    """The `solver` fits the `targets`, and `others` are fitted already. The rest are NaN."""
    count = columns.stop - columns.start
    if solver is not None and len(targets):
        others = [*others, (targets, _solve_span(solver, targets), slice(None))]
    return others[0][1] if len(targets) == count else gathered(columns, others, width, dtype)


def gathered(columns: slice, others: list[_Found], width: int, dtype: np.dtype[Any]) -> Choice:
    """A block of columns, NaN but for the targets that `others` have."""
    count = columns.stop - columns.start
    alpha, cv_r2, intercept = np.full((3, count), np.nan)
    rows_of_gamma = [each.weighting.shape[1] for _, each, _ in others if each.is_learnt]
    weighting = np.ones((count, rows_of_gamma[0])) if rows_of_gamma else np.zeros(count, np.intp)
    block = Choice(alpha, weighting, cv_r2, intercept, np.zeros((count, width), dtype))
    for some, choice, rows in others:
        for field, values in vars(choice).items():
            getattr(block, field)[some - columns.start] = np.asarray(values)[rows]
    return block
