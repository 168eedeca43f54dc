"""Exact kernel ridge: the dual ridge solver, given another kernel matrix.

With an indefinite K, the penalty aᵀKa can be negative and the problem has no minimum. The penalty
is then ‖a‖², which makes the fit plain ridge on the columns of K, whose own kernel is K Kᵀ.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.kernel.function import Kernel
from encoding.solvers.ridge import from_samples
from encoding.solvers.ridge.conditioning import Resolved, check_samples
from encoding.solvers.ridge.leave_out import HeldOut, SampleFactor
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.solver import Prepared
from streams.compute.devices import to_host
from streams.compute.work import Workspace
from streams.storage.fingerprints import fingerprint


def prepare(
    work: Workspace,
    kernel: Kernel,
    rows: NDArray[Any],
    labels: list[NDArray[np.integer]],
    problem: Problem,
) -> Prepared:
    """`rows` are the valid samples of every run, whether or not it takes part in `problem`."""
    if len(problem.runs) < len(problem.recordings):
        taking_part = np.isin(np.arange(len(problem.recordings)), problem.runs)
        rows = rows[np.repeat(taking_part, [each.count for each in problem.recordings])]
    folds = from_samples.held_out(problem, labels)
    step = {fingerprint(problem.runs): (problem, kernel, rows, folds)}
    ((factor, means),) = work.map("Factorising", _factor_kernel, step)
    resolved = Resolved(factor.values, factor.vectors)
    check_samples(problem, resolved, lambda: to_host(kernel.among(rows, problem.device)))
    found = from_samples.Products([], None, None, means)
    return partial(from_samples.solve, problem, found, folds, [factor], np.ones((1, 1)))


def _factor_kernel(
    problem: Problem, kernel: Kernel, rows: NDArray[Any], folds: list[HeldOut]
) -> tuple[SampleFactor, NDArray[np.float64]]:
    """The factor, and the kernel's mean row."""
    device, xp = problem.device, problem.device.xp
    matrix = kernel.among(rows, device)
    means = to_host(xp.mean(matrix, axis=0, keepdims=True))
    # A kernel can be all but constant, so the baselines come out before any rounding.
    in_double = replace(problem, dtype=np.dtype(np.float64))
    matrix = from_samples.project(in_double, matrix)
    noise = 8 * np.sqrt(len(rows)) * np.finfo(np.float64).eps * np.abs(means).max()
    if kernel.definite:
        columns, matrix = None, to_host(from_samples.project(in_double, matrix.T).T)
    else:
        columns, matrix, noise = matrix, to_host(matrix @ matrix.T), noise**2
    # What rounding left of that constant must not pass for signal, so it is pushed below zero.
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
