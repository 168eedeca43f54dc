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
from encoding.solvers.kernel.function import Kernel, KernelColumns, joined, tile_height
from encoding.solvers.ridge.planning import choose_solver
from encoding.solvers.ridge.pooling import Cell
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Choice, Chooser, choose
from encoding.solvers.ridge.solver import Prepared, RidgeJob, RidgePlan
from encoding.solvers.ridge.summing import sum_moments
from streams.cleaning import Summary
from streams.compute.devices import Array, Device, to_host
from streams.compute.resident import DeviceMatrix, fetch, keep
from streams.compute.work import Workspace
from streams.matrices import Indices, LazyMatrix, Matrix, Values
from streams.sources import spans
from streams.storage.records import storable

# Shares of a centre's own kernel value that the centres before it leave unexplained.
_REDUNDANT, _SINGLE_PRECISION = 1e-11, 1e-4


def factor_centres(kernel: Kernel, centres: Array, device: Device) -> tuple[Matrix, Matrix, bool]:
    """The `centres`, `whitening` and `delicate` of a CentreBasis, by a Cholesky factorisation."""
    xp, count = device.xp, centres.shape[0]
    if not kernel.definite:
        identity = xp.eye(count, dtype=xp.float64, device=centres.device)
        return keep(centres, device), keep(identity, device), True
    matrix = kernel.among(centres, device)
    diagonal = to_host(xp.linalg.diagonal(matrix))
    norms = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    matrix /= device.put(norms)
    matrix /= device.put(norms[:, None])
    found = None if device.is_host else _inverse_factor(matrix, device)
    order, inverse, least = found or _pivoted_inverse_factor(to_host(matrix))
    del matrix, found
    whitening = device.put(inverse)
    whitening /= device.put(norms[order, None])
    delicate = least < _SINGLE_PRECISION or not 1e-6 < norms.max() < 1e6 or kernel.origin.any()
    centres = xp.take(centres, device.put(order), axis=0)
    return keep(centres, device), keep(whitening, device), bool(delicate)


def _pivoted_inverse_factor(matrix: NDArray[np.float64]) -> tuple[Indices, Array, float]:
    """The centres that are not redundant, U⁻¹ for their UᵀU = `matrix`, and its least pivot."""
    np.fill_diagonal(matrix, 1)
    # Pivoting finds the rank at a twentieth of the cost of an eigendecomposition.
    upper, order, rank, _ = lapack.dpstrf(matrix.T, _REDUNDANT, overwrite_a=True)
    upper = upper[:rank, :rank]
    least = float(upper[-1, -1] ** 2)
    inverse = np.triu(lapack.dtrtri(upper, overwrite_c=True)[0])
    return order[:rank].astype(np.intp) - 1, inverse, least


def _inverse_factor(matrix: Array, device: Device) -> tuple[Indices, Array, float] | None:
    """The same without pivoting, which no card's library has. None if a centre may be redundant."""
    xp = device.xp
    try:
        with device.checked():
            upper = xp.linalg.cholesky(matrix).T
    except np.linalg.LinAlgError:
        return None
    inverse = xp.triu(xp.linalg.inv(upper))
    # No order of the centres has a pivot below one over the largest diagonal entry of matrix⁻¹.
    extremes = [xp.max(xp.vecdot(inverse, inverse)), xp.min(xp.linalg.diagonal(upper))]
    largest, least = to_host(xp.stack(extremes)).tolist()
    return (np.arange(matrix.shape[0]), inverse, least**2) if largest * _REDUNDANT < 1 else None


@dataclass(frozen=True, eq=False)
class CentreBasis:
    """The centres that add something to the others, and R, (centres, features)."""

    kernel: Kernel
    centres: Matrix
    whitening: Matrix
    delicate: bool
    """Whether the centres are so nearly dependent, or the kernel so large, that float32 fails."""
    device: Device
    dtype: Any = np.float64

    def in_precision(self, dtype: Any) -> "CentreBasis":
        stored = isinstance(self.whitening, LazyMatrix)  # then it reaches a worker as a path
        whitening = self.whitening if stored else np.asarray(self.whitening, dtype)
        return replace(self, whitening=whitening, dtype=dtype)

    @cached_property
    def columns(self) -> KernelColumns:
        return self.kernel.against(fetch(self.centres, self.device), self.device, self.dtype)

    @cached_property
    def on_device(self) -> Array:
        return fetch(self.whitening, self.device, dtype=self.dtype)

    def whiten(self, tile: Array) -> Array:
        """tile R. R is triangular, which saves nearly half the work."""
        size = self.whitening.shape[1]
        if not self.kernel.definite:
            return tile
        least = self.device.tile(0) // (32 * tile.shape[0])  # a card gains nothing on few rows
        cuts = spans(0, size, max(256, -(-size // (12 if self.device.is_host else 6)), least))
        parts = [tile[:, :last] @ self.on_device[:last, first:last] for first, last in cuts]
        return joined(parts, self.device, axis=1)


class _Features(DeviceMatrix):
    """A run's Φ, made as it is read."""

    seeks_columns = False

    def __init__(self, design: LazyDesign, run: int, basis: CentreBasis) -> None:
        self.design, self.basis = design.only_run(run), basis
        self.shape = (design.recordings[run].length, basis.whitening.shape[1])
        self.dtype = np.dtype(basis.dtype)

    def read_on(self, device: Device, start: int, stop: int, columns: slice) -> Array:
        basis, size = self.basis, self.shape[1]
        step = tile_height(basis.device, max(basis.centres.shape), 256)

        def made(first: int, last: int) -> Array:
            rows = self.design.rows(0, first, last, self.dtype)
            return device.put(basis.whiten(basis.columns(rows)))

        if stop - start <= step:
            values = made(start, stop)
        else:
            values = device.empty((stop - start, size), self.dtype)
            for first, last in spans(start, stop, step):
                values[first - start : last - start, :] = made(first, last)
        return values[:, slice(*columns.indices(size))]


def _near_mean(basis: CentreBasis) -> NDArray[Any]:
    """The mean of Φ over some centres. Moments can be summed about it, which saves a pass."""
    device, centres = basis.device, fetch(basis.centres, basis.device)
    some = basis.columns(centres[:: -(-centres.shape[0] // 256), :])
    return np.asarray(to_host(basis.whiten(device.xp.mean(some, axis=0, keepdims=True)))[0])


@storable("nystrom sums")
@dataclass(frozen=True, eq=False)
class Sums:
    """The moments of Φ − `near` in each cell, with the R that made Φ. More runs add to them."""

    whitening: Matrix
    near: Values
    cells: list[Cell]

    @property
    def precise(self) -> bool:
        return bool(self.cells[0].moments.targets[0].products.dtype == np.float64)


def direct(
    work: Workspace,
    plan: RidgePlan,
    design: LazyDesign,
    basis: CentreBasis,
    problem: Problem,
    earlier: Sums | None,
) -> tuple[Sums, Callable[[Problem], Prepared]]:
    """The moments of Φ, and what prepares their solver for some of the runs."""
    size, device = basis.whitening.shape[1], basis.device
    near = np.zeros(size) if earlier is None else earlier.near
    if earlier is None and problem.penalties.fit_intercept and basis.kernel.name != "linear":
        near += replace(work, progress=None).map("", _near_mean, {"all": (basis,)})[0]
    summary = Summary(0, near, np.ones(size), np.zeros(size, bool), None)
    recordings = [
        replace(
            each,
            features=[_Features(design, run, basis)] if each.features else [],
            feature_summaries=[summary],
        )
        for run, each in enumerate(problem.recordings)
    ]
    bands, scales = [Band("kernel", size)], [np.ones(size)]
    ridge = replace(problem, bands=bands, recordings=recordings, centres=[near], scales=scales)
    cells = sum_moments(work, plan, ridge, design.cells, earlier.cells if earlier else [])
    # Moments that an earlier fit summed in float32 cannot be made more precise.
    job = RidgeJob(work, plan, design.cells, np.ones((1, 1)), cells, refinable=earlier is None)

    def solve(
        solver: Prepared, columns: slice, targets: Indices, chooser: Chooser = choose
    ) -> Choice:
        choice = solver(columns, targets, chooser)
        weights = fetch(choice.coefficients, device, dtype=basis.dtype)
        shift = to_host(device.put(weights, np.float64) @ device.put(near))
        dual = to_host(weights @ basis.on_device.T)
        return replace(choice, coefficients=dual, intercept=choice.intercept - shift)

    def prepare(part: Problem) -> Prepared:
        part = replace(ridge, runs=part.runs)
        solver = choose_solver(plan.shape, replace(part.penalties, guesses=True), True, device)
        return partial(solve, solver.prepare(job, part))

    return Sums(basis.whitening, near, cells), prepare
