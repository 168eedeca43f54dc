"""Cholesky factors, made and applied by matrix products alone.

The array API has no triangular solve, and SciPy's runs on other threads than NumPy's products,
which then compete for the cores. So the blocks on a factor's diagonal are kept inverted.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.algebra import add_to_diagonals
from streams.compute.devices import HOST, Array, Device, dtype_of
from streams.sources import spans

_PANEL = 192


def cholesky(matrix: Array, ridge: NDArray[np.float64], device: Device = HOST) -> Array:
    """U for `solve_cholesky`, where UᵀU = `matrix` + diag(`ridge`). Both are (p, p).

    Raises LinAlgError if that sum is not positive definite.
    """
    xp, size, dtype = device.xp, matrix.shape[0], dtype_of(matrix)
    factor = device.zeros((size, size), dtype)
    for first, last in spans(0, size, _PANEL):
        own, width = slice(first, last), last - first
        panel = matrix[own, first:] - factor[:first, own].T @ factor[:first, first:]
        corner = device.put(panel[:, :width], np.float64)
        corner = add_to_diagonals(corner, device.put(ridge[own]), device)
        with device.checked():
            inverse = device.put(xp.linalg.inv(xp.linalg.cholesky(corner)), dtype)
        factor[own, own], factor[own, last:] = inverse.T, inverse @ panel[:, width:]
    return factor


def solve_cholesky(factor: Array, rows: Array, device: Device = HOST) -> Array:
    """`rows` (UᵀU)⁻¹, for any number of rows of length p.

    Examples
    --------
    >>> solve_cholesky(cholesky(np.diag([3.0, 15.0]), np.ones(2)), np.array([[8.0, 8.0]]))
    array([[2. , 0.5]])
    """
    rows = device.xp.astype(rows, factor.dtype)
    panels = [slice(*span) for span in spans(0, factor.shape[0], _PANEL)]
    for own in panels:
        rows[:, own] = rows[:, own] @ factor[own, own]
        rows[:, own.stop :] -= rows[:, own] @ factor[own, own.stop :]
    for own in reversed(panels):
        rest = rows[:, own] - rows[:, own.stop :] @ factor[own, own.stop :].T
        rows[:, own] = rest @ factor[own, own].T
    return rows


def top_eigenvalue(
    apply: Callable[[NDArray[Any]], NDArray[Any]], start: NDArray[Any], tol: float
) -> float:
    """Of the symmetric matrix that `apply` multiplies a row by, from Lanczos steps.

    They end when one adds less than the share `tol`.
    """
    basis, images, top = [start / np.linalg.norm(start)], [], 0.0
    for _ in range(min(len(start), 80)):
        images.append(apply(basis[-1][None])[0].astype(np.float64))
        rows = np.array(basis)
        before, top = top, float(np.linalg.eigvalsh(rows @ np.array(images).T)[-1])
        new = images[-1] - images[-1] @ rows.T @ rows
        new -= new @ rows.T @ rows
        if top - before <= tol * top or np.linalg.norm(new) <= tol * top:
            break
        basis.append(new / np.linalg.norm(new))
    return top
