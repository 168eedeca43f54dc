"""A kernel ridge fit from start to finish.

The data's size chooses the solver, and the memory budget only how much is made at a time.

A Nyström fit takes more runs with its centres fixed. For that it keeps the moments of its kernel's
columns or, if it has none or they would save little, its samples.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan, Shape, Step, TooCoarseError
from encoding.design.task import Task
from encoding.solvers.kernel import exact as kernel_exact
from encoding.solvers.kernel.function import TILE, Kernel, KernelFit, chosen_rows, tile_height
from encoding.solvers.kernel.nystrom import direct as nystrom
from encoding.solvers.kernel.nystrom import iterative as nystrom_iterative
from encoding.solvers.kernel.nystrom.direct import CentreBasis, Sums
from encoding.solvers.kernel.nystrom.tiles import Tiles
from encoding.solvers.predictor import PredictorFit
from encoding.solvers.ridge.engine import problem_of, solve_targets
from encoding.solvers.ridge.planning import EXACT_LIMIT, make_plan
from encoding.solvers.ridge.problem import Penalties, Problem
from encoding.solvers.ridge.solver import Prepared, RidgePlan
from streams.compute.devices import Array
from streams.compute.resident import fetch, keep
from streams.matrices import Indices, LazyMatrix, Matrix, copy_to_memory

EXACT_SAMPLES = 10_000
"""With more samples than this, the default is the Nyström approximation."""
DEFAULT_CENTRES = 4_000

# About a second on two cores: too little to give up the direct solver's use of every fold.
_DIRECT_BELOW = 2e11
_TYPICAL_SWEEPS = 12
_SKETCH = 25  # the preconditioner's operations, over the cube of the number of centres
_USUAL_BLOCK, _CARD_BLOCK = 128, 1024  # of targets, for the iterative solver
_FEWER_CENTRES = "or use fewer `n_centers`"
# With no more samples than this for each centre, summing them again costs less than factorising.
_QUICKLY_SUMMED = 30
_KEPT_SHARE = 0.25  # of the budget, beyond which the samples that a fit keeps go to files
_UPDATED = (
    "Runs were added later. The kernel, its centres and the features' scaling are those of the "
    "first fit."
)


@dataclass(frozen=True, eq=False)
class Search:
    """A kernel fit's settings, as far as they are known before the data are read.

    `penalties.solver` is how a Nyström system is solved, where "exact" means directly. If it is
    `summed`, it can only be solved from its moments.
    """

    linear: bool
    definite: bool
    penalties: Penalties
    n_centres: int | None
    summed: bool = False

    def centres(self, shape: Shape) -> int:
        """All the samples for an exact fit."""
        usual = shape.samples if shape.samples <= EXACT_SAMPLES else DEFAULT_CENTRES
        return min(self.n_centres or usual, shape.samples)

    def on_axes(self, shape: Shape) -> bool:
        """The coordinate axes span all that a linear kernel can express, as no draw is sure to."""
        return self.linear and shape.columns <= self.centres(shape) < shape.samples

    def plan(self, task: Task, seed: int) -> Plan:
        shape, double = _shape(task), task.dtype == np.float64
        self.penalties.groups(shape.targets)  # refuses labels that do not match
        if self.centres(shape) < shape.samples and not self.summed:
            # The centres may turn out to need float64, so the budget must hold that too.
            self.ridge_plan(task, replace(shape, precise=True)).within_budget()
            double &= shape.samples * self.centres(shape) < 1e7
        double &= not self.summed
        inner = self.ridge_plan(
            task, replace(shape, precise=shape.precise or double)
        ).within_budget()
        return Plan.of(
            task,
            self.method(shape),
            self.steps(shape, inner),
            inner.memory,
            method=f"KernelRidgeCV with {inner.shape.columns:,} centres",
            dtype=inner.dtype,
            disk=inner.disk,
            working=inner.working,
            spills=inner.spills,
            keeps=inner.keeps,
            seed=seed,
            details=inner.details,
        )

    def steps(self, shape: Shape, inner: RidgePlan) -> list[Step]:
        """Those of the `inner` ridge fit, with the making of the kernel's columns."""
        size, costs = inner.shape.columns, {step.name: step.operations for step in inner.steps}
        making = 2.0 * size * shape.columns  # one row of the kernel
        if self.method(shape) == "exact":
            factorising = Step("Factorising", size * making / 2 + costs["Factorising"])
            return [Step("Reading samples", 0), factorising, Step("Fitting", costs["Fitting"])]
        if "Summing moments" in costs:
            costs["Summing moments"] += shape.new_samples * making
        centres = Step("Factorising centres", size * making / 2 + size**3)
        return [centres] * (not self.summed) + list(starmap(Step, costs.items()))

    def method(self, shape: Shape) -> str:
        if self.centres(shape) == shape.samples:
            return "exact"
        if self.summed:
            return "direct"
        if self.penalties.solver != "auto":
            return "iterative" if self.penalties.solver == "iterative" else "direct"
        size = shape.columns if self.on_axes(shape) else self.centres(shape)
        iterates = size > EXACT_LIMIT or direct_operations(shape, size) > max(
            _sweeps(shape, size) + _SKETCH * size**3, _DIRECT_BELOW
        )
        return "iterative" if iterates else "direct"

    def ridge_plan(self, task: Task, shape: Shape) -> RidgePlan:
        """Of the ridge fit on the kernel's columns."""
        count, width, method = shape.samples, shape.columns, self.method(shape)
        size = width if self.on_axes(shape) else self.centres(shape)
        inner, resources = replace(shape, features=size, columns=size), task.resources
        if method == "exact":
            held = count * width * task.dtype.itemsize + (0 if self.definite else 16 * count**2)
            inner = replace(inner, held=held, precise=shape.precise or not self.definite)
            # Ridge's "auto" is wanted for screening penalties, but not where it would iterate.
            screens = self.penalties.solver == "auto" and count <= EXACT_LIMIT
            penalties = replace(self.penalties, solver="auto" if screens else "exact")
            plan = make_plan(inner, penalties, 1, resources)
            return replace(plan, remedy="or approximate the kernel with `n_centers`")
        # The centres and their Cholesky factor are held wherever the work is. The shuffle is the
        # host's alone, and a card has room set aside for the tiles being worked on.
        inner = replace(inner, held=size * (16 * width + 8 * size))
        on_host = 24 * count + 8 * min(4 * TILE, count * max(size, width))
        rest = replace(resources, budget=resources.budget - on_host)
        if method == "iterative":
            plan = _iterative_plan(replace(task, resources=rest), inner, shape)
        else:
            plan = make_plan(inner, replace(self.penalties, guesses=True), 1, rest, summed=True)
            plan = replace(plan, remedy=f'{_FEWER_CENTRES} or solver="iterative"')
        plan = replace(plan, memory=plan.memory + on_host, budget=resources.budget)
        if not task.updatable or self.summed:
            return plan
        sums = len(shape.folds) * size * (size + shape.targets)
        few = count <= _QUICKLY_SUMMED * size and count * (shape.features + shape.targets) < sums
        return _keeping_samples(task, plan) if few or method == "iterative" else plan


def _shape(task: Task) -> Shape:
    """Earlier moments set the precision. Earlier samples are as much work as new ones."""
    shape, earlier = task.shape, task.earlier
    if isinstance(earlier.state, Sums):
        return replace(shape, precise=shape.precise or earlier.state.precise)
    projected = [each.length for each in earlier.recordings if each.response.nuisance is not None]
    longest = max([shape.longest_projected, *projected])
    return replace(shape, new_samples=shape.samples, longest_projected=longest)


def _keeping_samples(task: Task, plan: RidgePlan) -> RidgePlan:
    first = task.inputs[0]
    length = sum(len(each.response) for each in task.inputs)
    length += sum(each.length for each in task.earlier.recordings)
    size = length * sum(m.shape[1] * m.dtype.itemsize for m in (*first.features, first.response))
    spills = plan.spills or size > min(_KEPT_SHARE * plan.budget, plan.budget - plan.memory)
    return replace(
        plan,
        memory=plan.memory + (0 if spills else size),
        disk=plan.disk + size,
        spills=spills,
        keeps=("features", "responses"),
    )


def direct_operations(shape: Shape, size: Any) -> Any:
    """Of the direct solver with so many centres."""
    summing = shape.samples * size * (2.2 * size + 2 * (shape.columns + shape.targets))
    return summing + (25 + 4 * len(shape.folds)) * size**3


def _sweeps(shape: Shape, size: int) -> float:
    """The operations of conjugate gradients with so many centres."""
    each = shape.samples * size * (10 * shape.targets + 2 * shape.columns + 30)
    return float(_TYPICAL_SWEEPS * each)


def _iterative_plan(task: Task, shape: Shape, outer: Shape) -> RidgePlan:
    resources, n, m, v = task.resources, shape.samples, shape.columns, shape.targets
    device, dtype = resources.device, np.dtype(np.float64 if shape.precise else np.float32)
    rows = min(n, tile_height(device, max(m, outer.columns), 128))
    each_target = nystrom_iterative.PENALTIES_AT_ONCE * (16 * m + 4 * rows) * dtype.itemsize
    fixed = shape.held + max(24, 5 * dtype.itemsize) * m**2 + v * m * dtype.itemsize
    widest = _USUAL_BLOCK if device.is_host or resources.client else _CARD_BLOCK
    # A card leaves more than half of what is spare to the inputs and the tiles.
    spare = resources.budget - fixed if device.is_host else (device.room - fixed) // 3
    block = max(1, min(v, widest, spare // each_target))
    memory = working = fixed + block * each_target
    if not device.is_host:
        # A small card's tiles outgrow the room set aside. The centres' factor is inverted whole.
        working += 2 * dtype.itemsize * max(0, rows * m - device.tile(0))
        memory, working = fixed, max(working, shape.held + 40 * m**2)
    steps = [Step("Sketching", _SKETCH * m**3), Step("Fitting", _sweeps(outer, m))]
    sizes = {"shape": shape, "dtype": dtype, "screened": False, "block": block, "rows": rows}
    return RidgePlan.of(
        task, "iterative", steps, memory, working=working, remedy=_FEWER_CENTRES, **sizes
    )


def fit(design: LazyDesign, kernel: Kernel, search: Search) -> PredictorFit:
    """Find the centres, and fit ridge on the kernel's columns."""
    design, sums, known = _with_earlier_at_hand(replace(design, origins=None))
    task, work, count = design.task, design.work, design.shape[0]
    counts = sum(
        np.bincount(each[each >= 0], minlength=design.folds.train.shape[1]) for each in design.cells
    )
    sizes = ~design.folds.train @ counts
    shape = replace(_shape(task), folds=sizes if len(sizes) else np.ones(1, int))
    if task.updatable and not design.plan.keeps:  # whatever the folds have turned out to be
        search = replace(search, summed=True)
    method, double = search.method(shape), design.dtype == np.float64

    def planned(precise: bool, size: int) -> tuple[RidgePlan, Problem]:
        plan = search.ridge_plan(task, replace(shape, precise=shape.precise or precise))
        if plan.within_budget().spills and work.folder is None and not task.precise:
            raise TooCoarseError  # only a plan in float64 will be given a folder to spill to
        problem = problem_of(design, search.penalties, plan)
        return plan, replace(problem, bands=[Band("kernel", size)])

    centres: Matrix
    if method == "exact":
        (centres,) = work.map("Reading samples", _all_rows, {"all": (design,)})
        plan, problem = planned(double or bool(kernel.origin.any()), count)
        prepare: Callable[[Problem], Prepared] = partial(
            kernel_exact.prepare, work, kernel, centres, design.cells
        )
    else:
        device = design.resources.device
        if sums is None:
            if (positions := task.earlier.state) is None:
                drawn = 0 if search.on_axes(shape) else search.centres(shape)
                positions = np.sort(nystrom_iterative.shuffled(design)[:drawn])
            step = {"all": (design, kernel, positions, known)}
            (factor,) = work.map("Factorising centres", _factor_centres, step)
            basis = CentreBasis(kernel, *factor, device)
            del factor  # its float64 may not be needed
        else:
            basis = CentreBasis(kernel, known, sums.whitening, False, device)
        small = double and sums is None and count * (len(positions) or shape.columns) < 1e7
        plan, problem = planned(basis.delicate or small, len(basis.centres))
        basis, centres = basis.in_precision(plan.dtype), basis.centres
        if method == "direct":
            sums, prepare = nystrom.direct(work, plan, design, basis, problem, sums)
        else:
            prepare = partial(_iterating, design, plan, basis, positions)
    choices = solve_targets(work, plan, problem, design.faults, prepare)
    intercept, alpha, cv_r2 = (
        np.concatenate([getattr(choice, field) for choice in choices])
        for field in ("intercept", "alpha", "cv_r2")
    )
    blocks, fitted = [choice.coefficients for choice in choices], np.flatnonzero(design.faults == 0)
    centres = centres if work.client else np.asarray(centres)  # a client leaves them in their file
    found = KernelFit(kernel, centres, blocks, intercept, alpha, cv_r2, fitted, method)
    result, with_samples = PredictorFit.of(design, found), bool(design.plan.keeps)
    if method == "exact":
        return result
    return result.taking_runs(design, _UPDATED, positions if with_samples else sums, with_samples)


def _with_earlier_at_hand(design: LazyDesign) -> tuple[LazyDesign, Sums | None, Any]:
    """The earlier samples, sums and centres, where they read quickly and reach workers as paths."""
    earlier, work = design.task.earlier, design.work
    runs, sums = earlier.recordings, earlier.state if isinstance(earlier.state, Sums) else None
    centres = earlier.predictor and earlier.predictor.centres
    if not runs or (sums is not None and work.client is None):
        return design, sums, centres
    if work.folder is not None:
        here = replace(work, client=None, progress=None)
        ((runs, sums, centres),) = here.map("", _earlier, {"all": (runs, sums, centres)})
    else:
        runs = [
            each.holding(list(map(_in_memory, each.features)), _in_memory(each.response.values))
            for each in runs
        ]
    return replace(design, recordings=runs + design.recordings[len(runs) :]), sums, centres


def _earlier(*kept: Any) -> tuple[Any, ...]:
    return kept  # storing the result makes the files


def _in_memory(matrix: Any) -> Any:
    return copy_to_memory(matrix) if isinstance(matrix, LazyMatrix) else matrix


def _rows(design: LazyDesign, positions: NDArray[np.intp]) -> Array:
    device, (_, width), start = design.resources.device, design.shape, 0
    rows, lot = device.empty((len(positions), width), design.dtype), tile_height(device, width, 64)
    for block in chosen_rows(design, range(len(design.recordings)), positions, lot):
        rows[start : start + block.shape[0], :] = block
        start += block.shape[0]
    return rows


def _all_rows(design: LazyDesign) -> Matrix:
    return keep(_rows(design, np.arange(design.shape[0])), design.resources.device)


def _factor_centres(
    design: LazyDesign, kernel: Kernel, positions: NDArray[np.intp], known: Matrix | None
) -> tuple[Matrix, Matrix, bool]:
    """Of the centres that are `known`, or else at `positions`. With neither, of the axes."""
    device = design.resources.device
    if known is not None:
        return nystrom.factor_centres(kernel, fetch(known, device), device)
    centres = _rows(design, positions) if len(positions) else device.put(np.eye(design.shape[1]))
    return nystrom.factor_centres(kernel, centres, device)


def _iterating(
    design: LazyDesign, plan: RidgePlan, basis: CentreBasis, centres: Indices, problem: Problem
) -> Prepared:
    # Channels that were recorded in different runs each have a solver, and share the room.
    solvers = len(np.unique(design.present, axis=1).T)
    room = max(0, int(0.75 * plan.budget) - plan.memory) // solvers
    # Otherwise the workers have other blocks of targets to fit, or whole fits of their own.
    alone = plan.block >= plan.shape.targets and design.work.client is not None
    tiles = Tiles(design, problem, basis, plan.rows, room, alone)
    return nystrom_iterative.prepare(design.work, tiles, centres)
