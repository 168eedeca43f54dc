"""Choosing a solver from the data's size, and block sizes from the memory budget.

The budget never decides between solvers or precisions, so it changes a result only by rounding.
A large fit is planned in float32, and planned again if `conditioning` finds that too coarse.
"""

from dataclasses import replace

import numpy as np

from encoding.design.plan import Shape, Step
from encoding.design.resources import Resources
from encoding.solvers.ridge.choosing.learnt import LearningSolver, affordable
from encoding.solvers.ridge.from_moments import MomentsSolver
from encoding.solvers.ridge.from_samples import DualSolver, PrimalSolver
from encoding.solvers.ridge.iterative import IterativeSolver
from encoding.solvers.ridge.problem import Penalties
from encoding.solvers.ridge.solver import FEWEST_ROWS, RidgePlan, RidgeSolver
from streams.compute.devices import Device
from streams.errors import InputError
from streams.sources import BLOCK_BYTES

EXACT_LIMIT = 12_000
"""With more samples and more columns than this, the default solver is iterative."""
LAPACK_LIMIT = 25_000

TYPICAL_PENALTIES = 22
_SCREEN_ABOVE = 1e11
_DOUBLE_BELOW = 4e9
_MANY_FOLDS = 60
# Bytes: of a sample while repeats are looked for, and of the objects that describe a run's matrix.
_SURVEYING, _RUN_OBJECTS = 4, 2500
_USUAL_BLOCK, _NARROWEST_BLOCK = 2048, 16
# A block's targets are scored penalty by penalty, so a wider one makes for fuller products.
_WIDEST_BLOCK, _WIDE_BLOCK_BYTES = 8192, 6e8
_CARD_BLOCK = 2**17
# A card needs so many times the processor's memory, as its libraries work on copies. The host then
# needs a share, for what passes through it.
_ON_CARD, _STAGED = 1.6, 0.5


def choose_solver(shape: Shape, penalties: Penalties, summed: bool, device: Device) -> RidgeSolver:
    """`summed` says that earlier runs are known only by their moments."""
    n, p = shape.samples, shape.columns
    # A card diagonalises sooner than it takes many small steps.
    auto = penalties.solver == "auto"
    learns = auto and penalties.learns and not penalties.is_shared
    thrifty = auto and device.is_host
    from_moments = (LearningSolver if learns else MomentsSolver)(
        thrifty, thrifty and penalties.guesses
    )
    if summed:
        return from_moments
    if penalties.solver == "iterative" or (auto and min(n, p) > EXACT_LIMIT):
        return IterativeSolver()
    if min(n, p) > LAPACK_LIMIT:
        raise InputError(
            f"an exact fit needs at most {LAPACK_LIMIT:,} samples or columns, and this has {n:,} "
            f'and {p:,}; use solver="iterative"'
        )
    squares = float(np.sum(shape.folds.astype(float) ** 2))
    # For each fold, moments cost one p x p problem; samples, one of the fold's size a penalty.
    long_folds = 9 * squares > len(shape.folds) * p**2 and len(shape.folds) <= _MANY_FOLDS
    if p < n and (long_folds or squares > 2e7):
        return from_moments
    if learns and affordable(shape, penalties.candidates):
        return from_moments
    narrow = p <= 0.95 * (n - shape.folds.max())
    return PrimalSolver() if narrow or n > LAPACK_LIMIT else DualSolver()


def _bookkeeping(shape: Shape, n_bands: int, samples: int) -> int:
    """The bytes that are held throughout by a process that knows so many `samples`."""
    # A sample has marks of its stimuli, its first showing and its cell.
    each_sample = min(16 * n_bands, 4 * shape.features) + 12
    # A run has summaries of each target and feature, its mean row, and examples of its stimuli.
    examples = 4 * min(shape.samples // shape.runs, 128) * min(shape.features, 64 * n_bands)
    each_run = 100 * shape.targets + 64 * shape.features + 16 * shape.columns + examples
    each_run += _RUN_OBJECTS * (1 + n_bands)
    return each_sample * samples + each_run * shape.runs + shape.held + shape.callers


def make_plan(
    shape: Shape, penalties: Penalties, n_bands: int, resources: Resources, summed: bool = False
) -> RidgePlan:
    """The chosen solver's, with the widest blocks that the budget holds, or else the narrowest."""
    solver, budget = choose_solver(shape, penalties, summed, resources.device), resources.budget
    n, p, v = shape.samples, shape.columns, shape.targets
    n_weightings = solver.most_weightings(penalties.candidates)
    n_folds, rank = len(shape.folds), min(n, p)
    n_alphas = TYPICAL_PENALTIES if penalties.alphas is None else len(penalties.alphas)
    double = 2.0 * n * (rank * p + v * p) + 2.0 * v * min(n, n_folds * p) * rank < _DOUBLE_BELOW
    size = 8 if double or shape.precise else 4
    costs = solver.costs(shape, size, n_alphas, n_weightings, n_bands)

    exhaustive = costs.scoring * n_alphas * n_weightings
    eagerness = solver.eagerness if n_weightings == 1 else 1
    screened = penalties.solver != "exact" and exhaustive * eagerness > _SCREEN_ABOVE
    scoring = costs.scoring * 3.5 * min(n_weightings, 2) if screened else exhaustive
    # A worker that sums moments knows the samples of one run, and only the client knows them all.
    known = -(-n // shape.runs) if resources.client is not None and solver.reads_once else n
    bookkeeping, device = _bookkeeping(shape, n_bands, known), resources.device
    # Blocks being read. They shrink with the budget, so they are no reason to refuse one.
    reading = min(budget // 8, 4 * BLOCK_BYTES, size * shape.new_samples * (shape.features + v))

    def working(block: int) -> float:
        return max(costs.setting_up, costs.solving + block * costs.each_target)

    def peak(block: int) -> int:
        solving = working(block) * (1 if device.is_host else _STAGED)
        return int(bookkeeping + max(solving, _SURVEYING * known) + reading)

    def on_card(block: int) -> int:
        return 0 if device.is_host else int(shape.held + _ON_CARD * working(block))

    def fits(block: int) -> bool:
        # Half of a card is left for what stays there, unless setting up takes more anyway.
        return peak(block) <= budget and on_card(block) <= max(device.room // 2, on_card(0))

    block = _WIDEST_BLOCK if screened and resources.client is None else _USUAL_BLOCK
    while block > _USUAL_BLOCK and block * costs.each_target > _WIDE_BLOCK_BYTES:
        block //= 2
    if not device.is_host:
        block = _CARD_BLOCK if resources.client is None else _WIDEST_BLOCK
    while block > _NARROWEST_BLOCK and not fits(min(block, v)):
        block //= 2
    block, rows = min(block, v), solver.rows(shape)
    if peak(block) > budget and solver.needs_moments and rows >= 2 * FEWEST_ROWS:
        fewer = replace(shape, most_rows=max(rows // 4, FEWEST_ROWS))
        return make_plan(fewer, penalties, n_bands, resources, summed)
    rereads = block < v or not solver.reads_once  # and so needs a copy of the inputs
    kept = costs.kept + (size * n * (shape.features + v) if rereads else 0)
    spills = peak(block) + kept > budget
    other = ', or use solver="iterative"' if solver.is_exact and rank > 2000 else ""
    search = "screened, then scored exactly" if screened else "all scored"
    return RidgePlan(
        shape=shape,
        solver=solver.name,
        method=solver.method,
        steps=[*costs.preparing, Step("Fitting", costs.fitting + scoring)],
        memory=max(min(peak(block), budget), peak(block) - reading) + (0 if spills else int(kept)),
        budget=budget,
        device=device,
        working=on_card(block),
        dtype=np.dtype(f"f{size}"),
        disk=int(kept),
        spills=spills,
        remedy=f"use fewer features or lags{other}",
        details={
            "penalties": f"{search}, on {n_folds} folds",
            "blocks": f"{block:,} targets at a time",
        },
        screened=screened,
        block=block,
        rows=solver.rows(shape, device),
        is_dual=solver.is_dual,
        reads_once=solver.reads_once,
    )
