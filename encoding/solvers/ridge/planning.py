"""Choosing a solver from the data's size, and block sizes from the memory budget.

The budget never decides between solvers or precisions, so it changes a result only by rounding.
A large fit is planned in float32, and planned again if `conditioning` finds that too coarse.
"""

from dataclasses import dataclass

import numpy as np

from encoding.design.plan import Plan, Shape, Step
from encoding.design.resources import Resources
from encoding.solvers.ridge.iterative import SKETCH_RANK
from encoding.solvers.ridge.moments import BLOCK_ROWS
from encoding.solvers.ridge.problem import Penalties
from streams.errors import InputError

SMALL_GRAM = 1000
"""Up to this many columns, single precision does not speed a decomposition up."""
SPAN = 2**18
"""Samples whose moments are summed in one step."""
EXACT_LIMIT = 12_000
"""With more samples and more columns than this, the default solver is iterative."""
LAPACK_LIMIT = 25_000

_TYPICAL_PENALTIES = 22
_SCREEN_ABOVE = 1e11
_DOUBLE_BELOW = 4e9
_MANY_FOLDS = 60
_USUAL_BLOCK, _NARROWEST_BLOCK = 2048, 16
# A block's targets are scored penalty by penalty, so a wider one makes for fuller products.
_WIDEST_BLOCK, _WIDE_BLOCK_BYTES = 8192, 6e8
# What an eigendecomposition of order n costs, in n³ operations of a matrix product.
_EIGH = 10


_FEW_COLUMNS = 200
_SMALLEST_THREADED = 150

_DESCRIPTIONS = {
    "dual": "exact, from the kernel between samples",
    "primal": "exact, from the design's singular vectors",
    "moments": "exact, from streamed moments",
    "iterative": "preconditioned conjugate gradients",
}


def shares_axes(shape: Shape) -> bool:
    """Whether iterating in the eigenvectors of all the data beats diagonalising each fold."""
    wide = shape.columns > max(_FEW_COLUMNS, 4 * shape.targets)
    return wide and shape.samples > 20 * shape.columns


@dataclass(frozen=True, eq=False, kw_only=True)
class RidgePlan(Plan):
    """`block` targets and `rows` samples are taken at a time.

    If `screened`, only the penalties near each target's estimated best are scored exactly.
    """

    screened: bool
    block: int
    rows: int

    @property
    def rereads(self) -> bool:
        shape = self.shape
        small = 8 * shape.new_samples * (shape.features + shape.targets) < self.budget - self.memory
        return small or self.solver != "moments" or self.block < shape.targets

    @property
    def factorisers(self) -> int:
        """How many p x p decompositions may run at once. Each makes poor use of several cores."""
        p = self.shape.columns
        if not _SMALLEST_THREADED <= p <= SMALL_GRAM or not self.device.is_host:
            return 1
        return 1 + (self.budget - self.memory) // (48 * p**2)


def _solver(shape: Shape, penalties: Penalties, summed: bool) -> str:
    n, p = shape.samples, shape.columns
    if summed:
        return "moments"
    if penalties.solver == "iterative" or (penalties.solver == "auto" and min(n, p) > EXACT_LIMIT):
        return "iterative"
    if min(n, p) > LAPACK_LIMIT:
        raise InputError(
            f"an exact fit needs at most {LAPACK_LIMIT:,} samples or columns, and this has {n:,} "
            f'and {p:,}; use solver="iterative"'
        )
    squares = float(np.sum(shape.folds.astype(float) ** 2))
    # Moments cost a p x p problem a fold, and samples one of the fold's own size for each penalty.
    long_folds = 9 * squares > len(shape.folds) * p**2 and len(shape.folds) <= _MANY_FOLDS
    if p < n and (long_folds or squares > 2e7):
        return "moments"
    return "primal" if p <= 0.95 * (n - shape.folds.max()) or n > LAPACK_LIMIT else "dual"


def make_plan(
    shape: Shape, penalties: Penalties, n_bands: int, resources: Resources, summed: bool = False
) -> RidgePlan:
    """With the widest blocks that the budget holds, or else the narrowest.

    `summed` says that earlier runs are known only by their moments.
    """
    budget, shared = resources.budget, resources.client is not None
    solver = _solver(shape, penalties, summed)
    n, p, v, priors = shape.samples, shape.columns, shape.targets, penalties.candidates
    n_folds, rank = len(shape.folds), min(n, p)
    n_alphas = _TYPICAL_PENALTIES if penalties.alphas is None else len(penalties.alphas)
    double = 2.0 * n * (rank * p + v * p) + 2.0 * v * min(n, n_folds * p) * rank < _DOUBLE_BELOW
    size = 8 if double or shape.precise else 4
    rows = min(
        n, int(np.clip(2**22 // (shape.features if solver == "moments" else p), 256, BLOCK_ROWS))
    )
    streaming = 3 * size * max(rows, shape.longest_projected) * p
    data = size * n * (shape.features + v)
    if solver in ("dual", "primal"):
        order = n if solver == "dual" else p
        squares = float(np.sum(shape.folds.astype(float) ** 2))
        corrections = size * n_alphas * float(shape.folds.sum() * shape.folds.max())
        factor = size * order * (n + (p if solver == "primal" else 0))
        inputs = size * n * n * n_bands if solver == "dual" else factor
        setting_up = inputs + max(26 * order**2, 3 * factor + corrections + 40 * squares)
        solving, each_target = 2 * factor + corrections / n_alphas, 10 * size * n
        kept = data + inputs + priors * (factor + corrections) + size * v * order
        pass_cost = 2.0 * v * n * order
        scoring = pass_cost + 2.0 * v * squares
        operations = 2.0 * n * order * (shape.features if solver == "dual" else 2 * p) + pass_cost
        operations += priors * (2 * _EIGH * order**3 + 4.0 * n_alphas * squares * order + pass_cost)
    else:
        cells, steps = 2 * n_folds, 2 * n_folds + shape.new_samples // SPAN
        each_target = size * (3 * rows + 3 * shape.longest_projected + (12 + 6 * n_folds) * p)
        crossing = 2.0 * shape.new_samples * p * (v + shape.features)
        if solver == "moments":
            setting_up, solving = streaming + 48 * p**2, 3 * size * p**2
            kept = size * p * ((steps + cells) * (p + v) + 2 * priors * (n_folds + 1) * p + v)
            own_axes = not shares_axes(shape)
            scoring = 2.0 * v * n_folds * p**2 * (1 if own_axes else 6)
            folding = 4 * n_folds + _EIGH * (2 + n_folds * own_axes)
            operations = crossing + priors * (folding * p**3 + 2 * scoring)
        else:
            setting_up = streaming + 36 * SKETCH_RANK * p
            solving = streaming + size * SKETCH_RANK * p
            kept = data + size * p * ((steps + cells + 1) * v + priors * SKETCH_RANK)
            scoring, operations = 0.0, crossing + priors * 4.0 * n * p * (2 * SKETCH_RANK + 120 * v)
    # Screening starts sooner the less it can lose: least from moments, and most among weightings.
    eagerness = 1 if priors > 1 else 500 if solver == "moments" else 10
    exhaustive = scoring * n_alphas * priors
    screened = penalties.solver != "exact" and exhaustive * eagerness > _SCREEN_ABOVE
    operations += scoring * (3.5 * min(priors, 2) if screened else n_alphas * priors)
    # Hashes and fold labels a sample, and summaries a run and target.
    bookkeeping = 20 * shape.samples + 100 * shape.runs * v + shape.held

    def peak(block: int) -> int:
        return int(bookkeeping + max(setting_up, solving + block * each_target))

    block = _WIDEST_BLOCK if screened and not shared else _USUAL_BLOCK
    while block > _USUAL_BLOCK and block * each_target > _WIDE_BLOCK_BYTES:
        block //= 2
    while block > _NARROWEST_BLOCK and peak(min(block, v)) > budget:
        block //= 2
    block = min(block, v)
    if solver == "moments" and block < v:
        kept += data
    spills = peak(block) + kept > budget
    other = ', or use solver="iterative"' if solver != "iterative" and rank > 2000 else ""
    search = "screened, then scored exactly" if screened else "all scored"
    return RidgePlan(
        shape=shape,
        solver=solver,
        method=_DESCRIPTIONS[solver],
        steps=[Step("Fitting", operations)],
        memory=peak(block) + (0 if spills else int(kept)),
        budget=budget,
        device=resources.device,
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
        rows=rows,
    )
