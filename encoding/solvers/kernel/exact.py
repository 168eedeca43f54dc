"""Exact kernel ridge: the dual ridge solver, given another kernel matrix.

With an indefinite K, the penalty aᵀKa can be negative and the problem has no minimum. The penalty
is then ‖a‖², which makes the fit plain ridge on the columns of K, whose own kernel is K Kᵀ.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.kernel.function import Kernel
from encoding.solvers.ridge import from_samples
from encoding.solvers.ridge.conditioning import Resolved, check_samples
from encoding.solvers.ridge.leave_out import HeldOut, SampleFactor
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Choice, Chooser, choose
from encoding.solvers.ridge.solver import Prepared
from streams.compute.algebra import add_to_diagonals
from streams.compute.devices import Array, rows_of, to_host
from streams.compute.resident import fetch, keep
from streams.compute.work import Workspace
from streams.matrices import Indices, Matrix, Values
from streams.storage.fingerprints import fingerprint

# A kernel whose mean is this many times what varies has large coefficients that nearly cancel.
_FLAT = 10


def prepare(
    work: Workspace,
    kernel: Kernel,
    rows: Matrix,
    labels: list[NDArray[np.integer]],
    problem: Problem,
) -> Prepared:
    """`rows` are the valid samples of every run, whether or not it takes part in `problem`."""
    folds = from_samples.held_out(problem, labels)
    step = {fingerprint(problem.runs): (problem, kernel, rows, folds)}
    ((factor, means),) = work.map("Factorising", _factor_kernel, step)
    resolved = Resolved(factor.values, factor.vectors)
    work.call(check_samples, problem, resolved, partial(_kernel_matrix, problem, kernel, rows))
    flat = np.abs(means).max() * len(factor.values) > _FLAT * factor.values[resolved.kept].sum()
    cancels = flat and problem.dtype == np.float32 and problem.penalties.fit_intercept
    found = from_samples.Products([], None, None, 0 * means if cancels else means)
    solve = from_samples.Factored(problem, found, folds, [factor], np.ones((1, 1)))
    if not cancels:
        return solve
    mean_row = np.zeros(len(rows))
    mean_row[_taking_part(problem)] = np.asarray(means)[0]
    return partial(_less_mean, solve, mean_row)


def _less_mean(
    solve: Prepared, mean_row: Values, columns: slice, targets: Indices, chooser: Chooser = choose
) -> Choice:
    """With the mean prediction out of the intercept, summed in float64."""
    choice = solve(columns, targets, chooser)
    mean = np.einsum("ij,j->i", np.asarray(choice.coefficients), mean_row)
    return replace(choice, intercept=choice.intercept - mean)


def _taking_part(problem: Problem) -> Indices:
    """Which of all the valid samples are in the problem's runs."""
    runs = np.isin(np.arange(len(problem.recordings)), problem.runs)
    return np.flatnonzero(np.repeat(runs, [each.count for each in problem.recordings]))


def _kernel_matrix(problem: Problem, kernel: Kernel, rows: Matrix, single: bool = False) -> Array:
    """Among the samples of the runs that take part."""
    device = problem.device
    return kernel.among(rows_of(fetch(rows, device), _taking_part(problem), device), device, single)


def _factor_kernel(
    problem: Problem, kernel: Kernel, rows: Matrix, folds: list[HeldOut]
) -> tuple[SampleFactor, NDArray[np.float64]]:
    """The factor, and the kernel's mean row."""
    device, xp = problem.device, problem.device.xp
    matrix = _kernel_matrix(problem, kernel, rows, problem.dtype == np.float32)
    means = to_host(xp.mean(matrix, axis=0, keepdims=True))
    # A kernel can be nearly constant. Removing the baselines in float64 keeps what little varies.
    in_double = replace(problem, dtype=np.dtype(np.float64))
    matrix = from_samples.project(in_double, matrix)
    noise = float(8 * np.sqrt(matrix.shape[0]) * np.finfo(np.float64).eps * np.abs(means).max())
    if kernel.definite:
        columns, matrix = None, from_samples.project(in_double, matrix.T).T
    else:
        columns, matrix, noise = device.put(matrix, problem.dtype), matrix @ matrix.T, noise**2
    # Rounding leaves tiny eigenvalues, which must not pass for signal: they are made negative.
    matrix = device.put(add_to_diagonals(matrix, -noise, device), problem.dtype)
    if not float(xp.mean(xp.linalg.diagonal(matrix))) > 100 * noise:
        matrix = xp.zeros_like(matrix)
    found = from_samples.Products([keep(matrix, device)], None, None, means)
    del matrix
    factor = from_samples.factor(problem, found, folds, np.ones(1), precise=False)
    if columns is not None:
        factor = replace(factor, to_weights=keep(fetch(factor.vectors, device) @ columns, device))
    elif kernel.origin.any():
        # Far from the origin the kernel's row means are huge, and would multiply whatever trace
        # of a baseline the eigenvectors keep.
        vectors = xp.asarray(fetch(factor.vectors, device), copy=True)
        first = int(np.isinf(factor.values).sum())
        vectors[first:, :] = from_samples.project(problem, vectors[first:, :].T).T
        factor = replace(factor, vectors=keep(vectors, device))
    return factor, means
