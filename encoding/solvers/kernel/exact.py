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
from encoding.solvers.ridge.solver import Prepared
from streams.compute.devices import Array, to_host
from streams.compute.work import Workspace
from streams.matrices import Matrix
from streams.storage.fingerprints import fingerprint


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
    check_samples(problem, resolved, lambda: to_host(_kernel_matrix(problem, kernel, rows)))
    found = from_samples.Products([], None, None, means)
    return partial(from_samples.solve, problem, found, folds, [factor], np.ones((1, 1)))


def _kernel_matrix(problem: Problem, kernel: Kernel, rows: Matrix) -> Array:
    """Among the samples of the runs that take part."""
    values = np.asarray(rows)
    if len(problem.runs) < len(problem.recordings):
        taking_part = np.isin(np.arange(len(problem.recordings)), problem.runs)
        values = values[np.repeat(taking_part, [each.count for each in problem.recordings])]
    return kernel.among(values, problem.device)


def _factor_kernel(
    problem: Problem, kernel: Kernel, rows: Matrix, folds: list[HeldOut]
) -> tuple[SampleFactor, NDArray[np.float64]]:
    """The factor, and the kernel's mean row."""
    device, xp = problem.device, problem.device.xp
    matrix = _kernel_matrix(problem, kernel, rows)
    means = to_host(xp.mean(matrix, axis=0, keepdims=True))
    # A kernel can be nearly constant. Removing the baselines in float64 keeps what little varies.
    in_double = replace(problem, dtype=np.dtype(np.float64))
    matrix = from_samples.project(in_double, matrix)
    noise = 8 * np.sqrt(matrix.shape[0]) * np.finfo(np.float64).eps * np.abs(means).max()
    if kernel.definite:
        columns, matrix = None, to_host(from_samples.project(in_double, matrix.T).T)
    else:
        columns, matrix, noise = matrix, to_host(matrix @ matrix.T), noise**2
    # Rounding leaves tiny eigenvalues, which must not pass for signal: they are made negative.
    np.fill_diagonal(matrix, matrix.diagonal() - noise)
    matrix = matrix.astype(problem.dtype, order="C", copy=False)
    matrix *= matrix.diagonal().mean() > 100 * noise
    found = from_samples.Products([matrix], None, None, means)
    factor = from_samples.factor(problem, found, folds, np.ones(1), precise=False)
    if columns is not None:
        to_weights = device.put(factor.vectors) @ device.put(columns, problem.dtype)
        factor = replace(factor, to_weights=to_host(to_weights))
    elif kernel.origin.any():
        # Far from the origin the kernel's row means are huge, and would multiply whatever trace
        # of a baseline the eigenvectors keep.
        vectors, first = device.put(factor.vectors), int(np.isinf(factor.values).sum())
        vectors[first:, :] = from_samples.project(problem, vectors[first:, :].T).T
        factor = replace(factor, vectors=to_host(vectors))
    return factor, means
