"""The Nyström approximation: kernel ridge as plain ridge on the features Φ = K_nm R.

K_nm is the kernel between the samples and some of them, the centres, and R Rᵀ = K_mm⁻¹. The
penalty α‖w‖² on Φ is then kernel ridge's own, and a = R w are the centres' coefficients. For an
indefinite kernel the penalty is α‖a‖², as in the exact fit, and so R = I.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from encoding.design.bands import Band
from encoding.design.lazy import LazyDesign
from encoding.solvers.kernel.function import TILE, Kernel, KernelColumns
from encoding.solvers.ridge.from_moments import MomentsSolver
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Choice
from encoding.solvers.ridge.solver import Prepared, RidgeJob, RidgePlan
from encoding.solvers.ridge.summing import sum_moments
from streams.cleaning import Summary
from streams.compute.devices import Array, Device, to_host
from streams.compute.work import Workspace
from streams.matrices import Indices, LazyMatrix, Matrix
from streams.sources import spans

# Shares of a centre's own kernel value that the centres before it leave unexplained.
_REDUNDANT, _SINGLE_PRECISION = 1e-11, 1e-4


def factor_centres(
    kernel: Kernel, centres: NDArray[Any], device: Device
) -> tuple[Matrix, Matrix, bool]:
    """The `centres`, `whitening` and `delicate` of a Basis, by a Cholesky factorisation."""
    if not kernel.definite:
        return centres, np.eye(len(centres)), True
    matrix = to_host(kernel.among(centres, device))
    norms = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    matrix /= norms
    matrix /= norms[:, None]
    np.fill_diagonal(matrix, 1)
    # Pivoting finds the rank at a twentieth of the cost of an eigendecomposition.
    upper, order, rank, _ = lapack.dpstrf(matrix.T, _REDUNDANT, overwrite_a=True)
    order, upper = order[:rank] - 1, upper[:rank, :rank]
    delicate = upper[-1, -1] ** 2 < _SINGLE_PRECISION or not 1e-6 < norms.max() < 1e6
    whitening = np.triu(lapack.dtrtri(upper, overwrite_c=True)[0])
    whitening /= norms[order, None]
    return centres[order], whitening, bool(delicate or kernel.origin.any())


@dataclass(frozen=True, eq=False)
class Basis:
    """The centres that add something to the others, and R, (centres, features)."""

    kernel: Kernel
    centres: Matrix
    whitening: Matrix
    delicate: bool
    """Whether the centres are so nearly dependent, or the kernel so large, that float32 fails."""
    device: Device
    dtype: Any = np.float64

    def in_precision(self, dtype: Any) -> "Basis":
        stored = isinstance(self.whitening, LazyMatrix)  # then it reaches a worker as a path
        whitening = self.whitening if stored else np.asarray(self.whitening, dtype)
        return replace(self, whitening=whitening, dtype=dtype)

    @cached_property
    def columns(self) -> KernelColumns:
        return self.kernel.against(np.asarray(self.centres), self.device, self.dtype)

    @cached_property
    def on_device(self) -> Array:
        return self.device.put(np.asarray(self.whitening), self.dtype)

    def whiten(self, tile: Array) -> Array:
        """tile R. R is triangular, which saves nearly half the work."""
        size = self.whitening.shape[1]
        if not self.kernel.definite:
            return tile
        cuts = spans(0, size, max(256, -(-size // 6)))
        parts = [tile[:, :last] @ self.on_device[:last, first:last] for first, last in cuts]
        return self.device.xp.concat(parts, axis=1)


class _Features(LazyMatrix):
    """A run's Φ, made as it is read."""

    seeks_columns = False

    def __init__(self, design: LazyDesign, run: int, basis: Basis) -> None:
        self.design, self.basis = design.only_run(run), basis
        self.shape = (design.recordings[run].length, basis.whitening.shape[1])
        self.dtype = np.dtype(basis.dtype)

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        basis, values = self.basis, np.empty((stop - start, self.shape[1]), self.dtype)
        step = max(256, TILE // max(basis.centres.shape))
        for first, last in spans(start, stop, step):
            tile = basis.columns(self.design.rows(0, first, last, self.dtype))
            values[first - start : last - start] = to_host(basis.whiten(tile))
        return values[:, columns]


def _near_mean(basis: Basis) -> NDArray[Any]:
    """The mean of Φ over some centres. Moments can be summed about it, which saves a pass."""
    device, centres = basis.device, np.asarray(basis.centres)
    some = basis.columns(device.put(centres[:: -(-len(centres) // 256)]))
    return np.asarray(to_host(basis.whiten(device.xp.mean(some, axis=0, keepdims=True)))[0])


def direct(
    work: Workspace, plan: RidgePlan, design: LazyDesign, basis: Basis, problem: Problem
) -> Callable[[Problem], Prepared]:
    """Sum the moments of Φ. Returns what prepares their solver for some of the runs."""
    size = basis.whitening.shape[1]
    near = np.zeros(size)
    if problem.penalties.fit_intercept and basis.kernel.name != "linear":
        near += replace(work, progress=None).map("", _near_mean, {"all": (basis,)})[0]
    summary = Summary(0, near, np.ones(size), np.zeros(size, bool), None)
    recordings = [
        replace(each, features=[_Features(design, run, basis)], feature_summaries=[summary])
        for run, each in enumerate(problem.recordings)
    ]
    bands, scales = [Band("kernel", size)], [np.ones(size)]
    ridge = replace(problem, bands=bands, recordings=recordings, centres=[near], scales=scales)
    cells = sum_moments(work, plan, ridge, design.cells, [])
    job = RidgeJob(work, plan, design.cells, np.ones((1, 1)), cells)

    def solve(solver: Prepared, columns: slice, targets: Indices) -> Choice:
        choice = solver(columns, targets)
        dual = to_host(basis.device.put(choice.coefficients, basis.dtype) @ basis.on_device.T)
        return replace(
            choice, coefficients=dual, intercept=choice.intercept - choice.coefficients @ near
        )

    def prepare(part: Problem) -> Prepared:
        part = replace(ridge, runs=part.runs)
        return partial(solve, MomentsSolver().prepare(job, part))

    return prepare
