"""Cholesky factors, made and applied by matrix products alone.

The array API has no triangular solve, and SciPy's runs on other threads than NumPy's products,
which then compete for the cores. So the blocks on a factor's diagonal are kept inverted.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from streams.compute.algebra import add_to_diagonals
from streams.compute.devices import HOST, Array, Device, dtype_of
from streams.sources import spans

_PANEL, _WHOLE = 192, 48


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
            inverse = device.put(_inverse_factor(corner, xp), dtype)
        factor[own, own], factor[own, last:] = inverse.T, inverse @ panel[:, width:]
    return factor


def _inverse_factor(matrix: Array, xp: Any) -> Array:
    """L⁻¹ for LLᵀ = `matrix`, by halves."""
    if (half := matrix.shape[0] // 2) * 2 <= _WHOLE:
        return cast(Array, xp.linalg.inv(xp.linalg.cholesky(matrix)))
    inverse, first = xp.zeros_like(matrix), _inverse_factor(matrix[:half, :half], xp)
    below = matrix[half:, :half] @ first.T
    last = _inverse_factor(matrix[half:, half:] - below @ below.T, xp)
    inverse[:half, :half], inverse[half:, half:] = first, last
    inverse[half:, :half] = -(last @ below) @ first
    return cast(Array, inverse)


def solve_cholesky(factor: Array, rows: Array, device: Device = HOST) -> Array:
    """`rows` (UᵀU)⁻¹, for any number of rows of length p.

    Examples
    --------
    >>> solve_cholesky(cholesky(np.diag([3.0, 15.0]), np.ones(2)), np.array([[8.0, 8.0]]))
    array([[2. , 0.5]])
    """
    rows = cast(Array, device.xp.astype(rows, factor.dtype))
    panels = [slice(*span) for span in spans(0, factor.shape[0], _PANEL)]
    for own in panels:
        rest = rows[:, own] - rows[:, : own.start] @ factor[: own.start, own]
        rows[:, own] = rest @ factor[own, own]
    for own in reversed(panels):
        rest = rows[:, own] - rows[:, own.stop :] @ factor[own, own.stop :].T
        rows[:, own] = rest @ factor[own, own].T
    return rows


def quadratic_forms(matrix: NDArray[Any], rows: NDArray[Any]) -> NDArray[np.float64]:
    """wᵀMw for each of the `rows`, from one half of a symmetric `matrix`."""
    total = np.zeros(len(rows))
    for first, last in spans(0, len(matrix), _PANEL):
        own = slice(first, last)
        image = rows[:, own] @ matrix[own, own] + 2 * (rows[:, :first] @ matrix[:first, own])
        total += np.vecdot(image, rows[:, own])
    return total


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
