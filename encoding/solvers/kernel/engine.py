"""A kernel ridge fit from start to finish.

The data's size chooses the solver, and the memory budget only how much is made at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.lazy import LazyDesign
from encoding.design.recording import Inputs
from encoding.design.resources import workspace
from encoding.solvers.kernel import exact as kernel_exact
from encoding.solvers.kernel.function import TILE, Kernel, KernelFit, chosen_rows
from encoding.solvers.kernel.nystrom import direct as nystrom
from encoding.solvers.kernel.nystrom import iterative as nystrom_iterative
from encoding.solvers.kernel.nystrom.direct import Basis
from encoding.solvers.kernel.nystrom.tiles import Tiles
from encoding.solvers.ridge.conditioning import precise_enough
from encoding.solvers.ridge.engine import solve_targets
from encoding.solvers.ridge.plan import Plan, Shape
from encoding.solvers.ridge.planning import EXACT_LIMIT, make_plan
from encoding.solvers.ridge.problem import Penalties, Problem
from encoding.solvers.ridge.stages import Solver
from streams.compute.memory import OutOfMemoryError, format_size
from streams.compute.work import Workspace

EXACT_SAMPLES = 10_000
"""With more samples than this, the default is the Nyström approximation."""
DEFAULT_CENTRES = 4_000

# About a second on two cores: too little to give up the direct solver's use of every fold.
_DIRECT_BELOW = 2e11
_TYPICAL_SWEEPS = 12
_FEWER_CENTRES = "or use fewer `n_centers`"

Preparer = Callable[[Problem], Solver]


@dataclass(frozen=True, eq=False)
class _Method:
    """`start` does the work that all targets share, in a workspace."""

    name: str
    centres: NDArray[Any]
    plan: Plan
    start: Callable[[Workspace, Problem], Preparer]


def fit(
    design: LazyDesign, kernel: Kernel, penalties: Penalties, n_centres: int | None, seed: int
) -> KernelFit:
    """`penalties.solver` is how a Nyström system is solved, where "exact" means directly."""
    return precise_enough(partial(_fit, design, kernel, penalties, n_centres, seed))


def _fit(
    design: LazyDesign,
    kernel: Kernel,
    penalties: Penalties,
    n_centres: int | None,
    seed: int,
    precise: bool,
) -> KernelFit:
    count = design.shape[0]
    if n_centres is None:
        n_centres = count if count <= EXACT_SAMPLES else DEFAULT_CENTRES
    if n_centres >= count:
        method = _exact(design, kernel, penalties, precise)
    else:
        method = _nystrom(design, kernel, penalties, n_centres, seed, precise)
    plan, size = method.plan, len(method.centres)
    problem = replace(
        design.problem,
        bands=[Band("kernel", size)],
        penalties=penalties,
        dtype=plan.dtype,
        screened=plan.screened,
    )
    inputs = [
        Inputs(
            each.name,
            each.features,
            each.response.values,
            each.group,
            each.valid,
            each.response.nuisance,
            each.response.standardize,
        )
        for each in design.recordings
    ]
    folds = [design.cells, design.folds.train, design.folds.test]
    settings = [design.bands, kernel, penalties, n_centres, seed, folds]
    # Every step reads the one kernel or basis, which is too large to send round a cluster.
    with workspace(replace(design.resources, client=None), plan, inputs, settings) as work:
        choices = solve_targets(work, plan, problem, design.faults, method.start(work, problem))
    intercept, alpha, cv_r2 = (
        np.concatenate([getattr(choice, field) for choice in choices])
        for field in ("intercept", "alpha", "cv_r2")
    )
    blocks, fitted = [choice.coefficients for choice in choices], np.flatnonzero(design.faults == 0)
    return KernelFit(kernel, method.centres, blocks, intercept, alpha, cv_r2, fitted, method.name)


def _shape(design: LazyDesign, columns: int, held: int, precise: bool, remedy: str) -> Shape:
    cells = np.concatenate([each[each >= 0] for each in design.cells])
    sizes = ~design.folds.train @ np.bincount(cells, minlength=design.folds.train.shape[1])
    return Shape(
        samples=len(cells),
        new_samples=len(cells),
        runs=len(design.recordings),
        features=columns,
        columns=columns,
        targets=len(design.faults),
        folds=sizes if len(sizes) else np.ones(1, int),
        longest_projected=max(
            r.length * (r.response.nuisance is not None) for r in design.recordings
        ),
        precise=precise,
        held=held,
        remedy=remedy,
    )


def _rows(design: LazyDesign, positions: NDArray[np.intp]) -> NDArray[Any]:
    rows, start = np.empty((len(positions), design.shape[1]), design.dtype), 0
    for block in chosen_rows(design, range(len(design.recordings)), positions):
        rows[start : start + len(block)] = block
        start += len(block)
    return rows


def _exact(design: LazyDesign, kernel: Kernel, penalties: Penalties, precise: bool) -> _Method:
    (count, width), resources = design.shape, design.resources
    held = count * width * design.dtype.itemsize + (0 if kernel.definite else 16 * count**2)
    precise |= design.dtype == np.float64 or bool(kernel.origin.any()) or not kernel.definite
    shape = _shape(design, count, held, precise, "or approximate the kernel with `n_centers`")
    # "auto" screens the penalties of a large fit, but would turn iterative past the limit.
    solver = "auto" if penalties.solver == "auto" and count <= EXACT_LIMIT else "exact"
    plan = make_plan(
        shape, replace(penalties, solver=solver), 1, resources.budget, resources.device
    )
    rows = _rows(design, np.arange(count))
    return _Method(
        "exact",
        rows,
        plan,
        lambda work, _: partial(kernel_exact.prepare, work, kernel, rows, design.cells),
    )


def _iterates(design: LazyDesign, size: int, solver: str) -> bool:
    """Whether conjugate gradients take fewer operations than the moments would."""
    if solver != "auto":
        return solver == "iterative"
    (count, width), targets = design.shape, len(design.faults)
    direct = (
        count * size * (2.2 * size + 2 * (width + targets)) + (25 + 4 * len(design.folds)) * size**3
    )
    iterative = _TYPICAL_SWEEPS * count * size * (10 * targets + 2 * width + 30) + 25 * size**3
    return size > EXACT_LIMIT or direct > max(iterative, _DIRECT_BELOW)


def _nystrom(
    design: LazyDesign,
    kernel: Kernel,
    penalties: Penalties,
    n_centres: int,
    seed: int,
    precise: bool,
) -> _Method:
    (count, width), resources = design.shape, design.resources
    order = np.random.default_rng(seed).permutation(count)
    # The coordinate axes span all that a linear kernel can express, as no draw is sure to.
    on_axes = kernel.name == "linear" and width <= n_centres
    size = width if on_axes else n_centres
    iterates = _iterates(design, size, penalties.solver)
    # The centres and their Cholesky factor, the shuffle, and the tiles being worked on.
    held = size * (16 * width + 8 * size) + 24 * count + 8 * min(4 * TILE, count * max(size, width))
    remedy = _FEWER_CENTRES + ("" if iterates else ' or solver="iterative"')

    def planned(precise: bool) -> Plan:
        shape = _shape(design, size, held, precise, remedy)
        if iterates:
            return _iterative_plan(design, shape)
        return make_plan(shape, penalties, 1, resources.budget, resources.device, summed=True)

    # The precision is not known yet, and a refusal must name a budget that is sure to do.
    planned(precise=True)
    centres = np.eye(width) if on_axes else _rows(design, np.sort(order[:n_centres]))
    basis = Basis.of(kernel, centres, resources.device)
    plan = planned(precise or basis.delicate or (design.dtype == np.float64 and count * size < 1e7))
    basis = basis.in_precision(plan.dtype)
    if not iterates:
        return _Method(
            "direct",
            basis.centres,
            plan,
            lambda work, problem: nystrom.direct(work, plan, design, basis, problem),
        )

    def prepare(problem: Problem) -> Solver:
        # Channels that were recorded in different runs each have a solver, and share the room.
        solvers = len(np.unique(design.present, axis=1).T)
        room = max(0, int(0.75 * plan.budget) - plan.memory) // solvers
        tiles = Tiles(design, problem, basis, plan.rows, room)
        return nystrom_iterative.prepare(tiles, order, 0 if on_axes else n_centres)

    return _Method("iterative", basis.centres, plan, lambda *_: prepare)


def _iterative_plan(design: LazyDesign, shape: Shape) -> Plan:
    budget, device = design.resources.budget, design.resources.device
    n, m, v = shape.samples, shape.columns, shape.targets
    dtype = np.dtype(np.float64 if shape.precise else np.float32)
    rows = min(n, max(128, TILE // max(m, design.shape[1])))
    each_target = nystrom_iterative.PENALTIES_AT_ONCE * (16 * m + 4 * rows) * dtype.itemsize
    fixed = shape.held + max(24, 5 * dtype.itemsize) * m**2 + v * m * dtype.itemsize
    if fixed + each_target > budget:
        raise OutOfMemoryError(
            f"a kernel with {m:,} centres needs {format_size(fixed + each_target)} of memory, but "
            f'the budget is {format_size(budget)}; pass memory="'
            f'{format_size(1.02 * (fixed + each_target))}" or more, {shape.remedy}'
        )
    block = min(v, 128, (budget - fixed) // each_target)
    memory = fixed + block * each_target
    if not device.is_host:  # a GPU wants few, large products
        rows *= int(np.clip((budget - memory) // (64 * TILE * dtype.itemsize), 1, 16))
    # Its solver keeps nothing worth a checkpoint, which a count of no operations says.
    return Plan(shape, "iterative", dtype, False, block, rows, False, memory, budget, 0, 0, device)
