"""Which fits to parts of a design share their work, and in what steps.

All share one survey. From moments, a part is some of the cells and columns of one sum. Subsets of
the bands share their kernels. Large folds of the sample solvers share a factorisation, by `nested`.
The data's size alone decides.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Shape, Step, TooCoarseError
from encoding.design.scaling import feature_statistics
from encoding.design.survey import find_faults
from encoding.design.task import Task
from encoding.holdout.folds import MOST_FOLDS, holds_out_runs
from encoding.solvers.ridge.absent.elimination import RunSet
from encoding.solvers.ridge.engine import (
    Ridge,
    check_enough,
    gathered,
    problem_of,
    solution_of,
    solve_targets,
)
from encoding.solvers.ridge.from_samples import Factored, Products, SampleSolver, held_out
from encoding.solvers.ridge.parts.nested import Anchors, Nested
from encoding.solvers.ridge.parts.pairs import OuterFold
from encoding.solvers.ridge.parts.slicing import cell_of, kernels_of, recording_of
from encoding.solvers.ridge.planning import choose_solver, make_plan
from encoding.solvers.ridge.pooling import Cell
from encoding.solvers.ridge.problem import Problem, has_mixed_units
from encoding.solvers.ridge.search import Choice
from encoding.solvers.ridge.solution import Solution
from encoding.solvers.ridge.solver import RidgeJob, RidgePlan, RidgeSolver
from encoding.solvers.ridge.summing import sum_moments
from streams.compute.work import HERE, Workspace
from streams.matrices import Values
from streams.sources import spans

# Operations that must be saved: about a tenth of a second on one core.
_WORTH_SHARING = 1e10
# Folds share their features' scales if none is further from its own than this, as a rule and ever.
_USUAL_RATIO, _MOST_RATIO = 1.05, 2.0
# How many anchors a search takes, as a rule.
_ANCHORS = 4
_WIDEST_BLOCK = 1024


@dataclass(frozen=True, eq=False)
class RidgePart:
    """A fit by `ridge` to some runs and bands."""

    ridge: Ridge
    runs: list[int]
    bands: list[int]


@dataclass(frozen=True, eq=False)
class Together:
    """The fits to `parts` of a task. All have its runs, or else all have its bands."""

    ridge: Ridge
    task: Task
    parts: Sequence[RidgePart]

    @cached_property
    def solver(self) -> RidgeSolver:
        return choose_solver(
            self.task.shape, self.ridge.penalties, False, self.task.resources.device
        )

    @property
    def _are_folds(self) -> bool:
        return len(self.parts[0].runs) < len(self.task.inputs)

    @property
    def _is_nested(self) -> bool:
        return self._are_folds and isinstance(self.solver, SampleSolver)

    @cached_property
    def _kinds(self) -> list[int]:
        """A number for each run, the same for those that are in the same parts."""
        member = [np.isin(range(len(self.task.inputs)), part.runs) for part in self.parts]
        return list(np.unique(member, axis=1, return_inverse=True)[1].ravel())

    def _shape(self, part: RidgePart) -> Shape:
        task = self.task
        inputs, bands = [task.inputs[at] for at in part.runs], [task.bands[at] for at in part.bands]
        return replace(task, inputs=inputs, bands=bands).shape

    def _alone(self, part: RidgePart, summed: bool = False) -> RidgePlan:
        shape = replace(self._shape(part), cells=self._cells)
        shape = replace(shape, new_samples=0) if summed else shape
        return make_plan(shape, part.ridge.penalties, len(part.bands), self.task.resources, summed)

    @property
    def _cells(self) -> int:
        shape = self.task.shape
        return min(shape.runs, (1 + max(self._kinds)) * len(shape.folds))

    def plan(self) -> RidgePlan | None:
        """None if sharing gains too little."""
        task, solver, penalties = self.task, self.solver, self.ridge.penalties
        counts = np.array([each.count for each in task.inputs])
        if self._are_folds and not all(holds_out_runs(counts[p.runs]) for p in self.parts):
            return None
        if not solver.is_exact or penalties.is_shared:
            return None
        shape = replace(task.shape, cells=self._cells)
        whole = make_plan(shape, penalties, len(task.bands), task.resources)
        if self._is_nested:
            if not whole.screened or shape.runs > MOST_FOLDS:
                return None
            plan = self._nested_plan(whole)
        elif solver.needs_moments or solver.is_dual:
            own = [self._alone(part, solver.needs_moments) for part in self.parts]
            rest = sum(each.operations - each.steps[0].operations for each in own)
            plan = replace(
                whole,
                steps=[whole.steps[0], Step("Fitting", rest)],
                memory=max(each.memory for each in (whole, *own)),
                disk=whole.disk + 4 * shape.targets * min(shape.samples, shape.columns) * len(own),
            )
        else:
            return None
        apart = sum(self._alone(part).operations for part in self.parts)
        # Each fit would also read and survey the runs, which costs about this much a value.
        apart += 500.0 * (len(self.parts) - 1) * shape.samples * (shape.features + shape.targets)
        keeps = ("features",) if solver.is_dual else ()
        worth = apart - plan.operations > _WORTH_SHARING
        return replace(plan, keeps=keeps, spills=True) if worth else None

    def _nested_plan(self, whole: RidgePlan) -> RidgePlan:
        shape, penalties, size = whole.shape, self.ridge.penalties, whole.dtype.itemsize
        n, v, count, longest = shape.samples, shape.targets, len(self.parts), shape.folds.max()
        rank, width = min(n, shape.columns), n if whole.is_dual else shape.columns
        offered = _ANCHORS * penalties.candidates
        each_penalty = n * n * (rank + 2.0 * n / count) + count * n * 8.0 * longest**2
        scoring = offered * n * (rank + n + count * longest)
        steps = [
            *whole.steps[:-1],
            Step("Preparing folds", offered * each_penalty),
            Step("Fitting", 2.0 * v * (scoring + count * rank * width * (not whole.is_dual))),
        ]
        stored = size * n * (n + count * longest)
        # A target takes this many times the memory that it would in one fit.
        wider = (4 * _ANCHORS + 14 + 2 * count) / 10
        spare = (whole.budget - whole.memory) // (10 * size * n) + whole.block * (not whole.spills)
        block = int(np.clip(max(whole.block, spare) / wider, 1, min(v, _WIDEST_BLOCK)))
        return replace(
            whole,
            steps=steps,
            block=block,
            memory=max(whole.memory, stored + size * n * (n + 2 * rank)),
            disk=int(whole.disk + 2 * offered * stored + size * count * v * width),
        )

    def fit(self, design: LazyDesign) -> list[Solution] | None:
        """None if the survey shows that they cannot share. Folds may come with no intercept."""
        plan, work, penalties = design.plan, design.work, self.ridge.penalties
        assert isinstance(plan, RidgePlan)
        whole = design.present.all() and not any(each.piece for each in design.recordings)
        if not (whole and design.present.size):
            return None
        problem, sizes = _scaled(problem_of(design, penalties, plan))
        weightings = self.solver.weightings(sizes, penalties.candidates)
        if self._are_folds and not all(self._is_usual(design, problem, p) for p in self.parts):
            return None
        check_enough(problem)
        mixed = self.solver.is_dual and has_mixed_units(problem.recordings, problem.scales)
        if mixed and plan.dtype == np.float32:
            raise TooCoarseError
        job = RidgeJob(work, plan, design.cells, weightings)
        if self._is_nested:
            return self._fit_nested(design, problem, job)
        cells, products = [], None
        if isinstance(self.solver, SampleSolver):
            products = self.solver.form(job, problem)
        else:
            cells, problem = self._summed(design, problem, plan), problem.without_data()
        steps = {}
        for at, part in enumerate(self.parts):
            own = replace(self._alone(part, bool(cells)), dtype=plan.dtype)
            # From moments the folds are known by their cells alone.
            shared = replace(job, work=HERE, plan=own, labels=[] if cells else job.labels)
            steps[str(at)] = (problem, cells, products, design.faults, part, shared)
        return work.map("Fitting", _fit_part, steps)

    def _is_usual(self, design: LazyDesign, whole: Problem, part: RidgePart) -> bool:
        """Whether a fold has the faults of all the runs, folds of whole runs, and scales alike."""
        recordings = [design.recordings[run] for run in part.runs]
        cells = np.concatenate([np.unique(design.cells[run]) for run in part.runs])
        folds = design.folds.among(cells[cells >= 0])
        if len(folds) < 2 or not np.array_equal(folds.train[:, :-1], ~folds.test[:, :-1]):
            return False
        if not np.array_equal(find_faults(recordings), design.faults):
            return False
        own = np.concatenate(_scaled(replace(whole, runs=part.runs))[0].scales)
        varies = np.isfinite(own)
        if not self._is_nested or not varies.any():
            return bool(varies.any())
        ratios = np.abs(np.log(own[varies] / np.concatenate(whole.scales)[varies]))
        usual = np.sqrt(np.mean(ratios**2))
        return bool(usual < np.log(_USUAL_RATIO) and ratios.max() < np.log(_MOST_RATIO))

    def _summed(self, design: LazyDesign, problem: Problem, plan: RidgePlan) -> list[Cell]:
        """With runs in one cell only if they are in the same parts."""
        count = design.folds.test.shape[1]
        kind = np.min_scalar_type(-count * (1 + max(self._kinds)))
        labels = [
            np.where(own < 0, own, own.astype(kind) + int(count * number))
            for own, number in zip(design.cells, self._kinds, strict=True)
        ]
        cells = sum_moments(design.work, plan, problem, labels, [])
        return [replace(cell, label=cell.label % count) for cell in cells]

    def _fit_nested(
        self, design: LazyDesign, problem: Problem, job: RidgeJob
    ) -> list[Solution] | None:
        work, plan, labels = job.work, job.plan, list(design.cells)
        # With no folds of its own, as none of the whole fit's errors are wanted.
        none = replace(problem.folds, train=problem.folds.train[:0], test=problem.folds.test[:0])
        whole = self.solver.prepare(job, replace(problem, folds=none))
        assert isinstance(whole, Factored)
        folds = held_out(problem, labels)
        outer = [
            OuterFold.of(problem, RunSet.of(problem, folds, labels, p.runs)) for p in self.parts
        ]
        anchors = [Anchors.of(problem, each) for each in whole.factors]
        assert work.folder is not None
        nested = Nested(whole, outer, anchors, work.folder / f"folds-{plan.dtype}")
        # Those that a few targets may need later are left to their steps.
        wanted = [
            (index, at)
            for index, own in enumerate(anchors)
            for at in range(min(own.fewest + 1, len(own.alphas)))
        ]
        if any(each is None for own in nested.eliminations(work, wanted) for each in own):
            return None
        count = len(design.faults)
        turns = -(
            -count // (plan.block * work.workers)
        )  # equal blocks, so that workers end together
        blocks = {
            f"{first}-{last}": (nested, slice(first, last), design.faults[first:last], work.durable)
            for first, last in spans(0, count, -(-count // (turns * work.workers)))
        }
        solutions, by_fold = [], zip(*work.map("Fitting", _fit_block, blocks), strict=True)
        for part, choices in zip(self.parts, by_fold, strict=True):
            own = replace(_scaled(replace(problem, runs=part.runs))[0], scales=problem.scales)
            solutions.append(solution_of(own, plan, job.weightings, choices, design.faults))
        return solutions


def _scaled(problem: Problem) -> tuple[Problem, Values]:
    """With the centres and scales of its own runs, and the sizes of its bands."""
    penalties = problem.penalties
    centres, scales, sizes = feature_statistics(
        problem.bands, problem.present, penalties.fit_intercept
    )
    return replace(problem, centres=centres, scales=scales), sizes


def _fit_block(
    nested: Nested, columns: slice, faults: NDArray[np.int8], durable: bool
) -> list[Choice]:
    targets, work = columns.start + np.flatnonzero(faults == 0), Workspace(durable=durable)
    found = nested.fit(targets, work) if len(targets) else []
    if len(targets) == len(faults):
        return found
    return [
        gathered(
            columns,
            [(targets, found[at], slice(None))] if found else [],
            nested.width(fold),
            nested.whole.problem.dtype,
        )
        for at, fold in enumerate(nested.outer)
    ]


def _fit_part(
    whole: Problem,
    cells: list[Cell],
    products: Products | None,
    faults: NDArray[np.int8],
    part: RidgePart,
    job: RidgeJob,
) -> Solution:
    plan, penalties = job.plan, part.ridge.penalties
    solver = choose_solver(plan.shape, penalties, bool(cells), whole.device)
    with whole.device.keeping(plan.on_card) as device:
        problem, sizes = _scaled(
            replace(
                whole,
                bands=[whole.bands[at] for at in part.bands],
                recordings=[recording_of(each, part.bands) for each in whole.recordings],
                penalties=penalties,
                screened=plan.screened,
                device=device,
                runs=part.runs,
            )
        )
        weightings = solver.weightings(sizes, penalties.candidates)
        work = HERE.on_scratch() if plan.spills else HERE
        cells = [cell_of(cell, whole.bands, part.bands) for cell in cells]
        if solver.needs_moments and not cells:
            cells = sum_moments(work, plan, problem, job.labels, [])
        kernels = kernels_of(products, part.bands) if products and solver.is_dual else None
        job = replace(job, work=work, weightings=weightings, cells=cells, products=kernels)
        prepared = solver.prepare(job, problem)
        choices = solve_targets(work, plan, problem, faults, lambda _: prepared)
    return solution_of(problem, plan, weightings, choices, faults)
