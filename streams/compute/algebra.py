"""Sums, eigendecompositions and conjugate gradients, on any device."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import Array, Device, to_host
from streams.errors import InputError

_MOST_STEPS = 1000
_FEWEST_FOLDED, _SUMS_AT_ONCE = 2048, 2**16


def column_sums(block: Array, device: Device, squared: bool = False) -> Array:
    """The sum of each column, or of its squares, in float64."""
    if device.is_host:  # BLAS would round by its thread count
        sums = np.einsum("ij,ij->j", block, block) if squared else np.einsum("ij->j", block)
        return sums.astype(np.float64)
    xp, (height, width) = device.xp, block.shape
    block = block * block if squared else block
    # A card shares a sum among its cores by columns, so a tall block is folded into a wide one.
    folds = min(height // _FEWEST_FOLDED, _SUMS_AT_ONCE // max(width, 1))
    if folds > 1:
        whole = height // folds * folds
        wide = xp.sum(xp.reshape(block[:whole, :], (-1, folds * width)), axis=0, dtype=xp.float64)
        rest = xp.astype(block[whole:, :], xp.float64)
        block = xp.concat([xp.reshape(wide, (folds, width)), rest])
    return xp.sum(block, axis=0, dtype=xp.float64)


def column_dots(left: Array, right: Array, device: Device) -> Array:
    """The sum of each column of `left * right`, in float64."""
    if device.is_host:
        return np.asarray(np.einsum("ij,ij->j", left, right), np.float64)
    return column_sums(left * right, device)


def crossed(
    left: Array, right: Array, step: int, device: Device, onto: Array | None = None
) -> Array:
    """leftᵀ right in float64, added `onto` a sum so far if there is one.

    About `step` rows at a time are summed in their own precision.
    """
    xp, count = device.xp, left.shape[0] // step
    if count < 2:
        part = left.T @ right
        if onto is None:
            return xp.astype(part, xp.float64, copy=False)
        onto += part
        return onto
    total, most = onto, max(1, device.tile(0) // (left.shape[1] * right.shape[1]))
    for first in range(0, count, most):
        rows = slice(first * step, min(first + most, count) * step)
        parts = [xp.reshape(each[rows, :], (-1, step, each.shape[1])) for each in (left, right)]
        part = xp.sum(parts[0].mT @ parts[1], axis=0, dtype=xp.float64)
        total = part if total is None else total + part
    if count * step < left.shape[0]:
        total += left[count * step :, :].T @ right[count * step :, :]
    assert total is not None
    return total


def add_to_diagonals(matrices: Array, values: Array | float, device: Device) -> Array:
    """Square `matrices`, which may be overwritten, with `values` added along their diagonals."""
    *stack, count, _ = matrices.shape
    flat = device.xp.reshape(matrices, (*stack, count**2))
    flat[..., :: count + 1] += values
    return device.xp.reshape(flat, matrices.shape)


def zeroed(block: Array, flags: NDArray[np.bool_], device: Device, axis: int = 0) -> Array:
    """`block`, which may be overwritten, with zeros in the flagged rows or columns."""
    if not flags.any():
        return block
    if device.is_host:
        np.moveaxis(block, axis, 0)[flags] = 0
        return block
    # Indexing by flags would make a card wait for their count.
    return device.xp.where(device.put(np.expand_dims(flags, 1 - axis)), 0.0, block)


def eigh(matrix: Array, device: Device) -> tuple[NDArray[np.float64], Array]:
    """Ascending eigenvalues, on the host, and eigenvectors as rows. May overwrite `matrix`."""
    values, vectors = _eigh(matrix, device)
    return to_host(values).astype(np.float64), vectors


def _eigh(matrix: Array, device: Device) -> tuple[Array, Array]:
    if device.is_host and (matrix.dtype == np.float32 or len(matrix) > 2048):
        import scipy.linalg

        # NumPy would work in float64 whatever it is given, and on copies.
        values, vectors = scipy.linalg.eigh(
            matrix.T, overwrite_a=True, check_finite=False, driver="evd"
        )
    else:
        with device.checked():
            values, vectors = device.xp.linalg.eigh(matrix)
    return values, vectors.T


def resolved_spectrum(
    gram: Array, summed_in: Any, device: Device
) -> tuple[NDArray[np.float64], Array]:
    """As `eigh`, with every eigenvalue that is only rounding error set to zero.

    `summed_in` is the precision of the products that made `gram`. Their error is relative to the
    columns that an eigenvector involves, so features in small units are not mistaken for noise.
    """
    xp = device.xp
    diagonal = xp.abs(xp.linalg.diagonal(gram))
    solved_in = xp.finfo(gram.dtype).eps
    values, vectors = _eigh(gram, device)
    values, involved = to_host(xp.stack([values, (vectors * vectors) @ diagonal])).astype(float)
    floor = np.sqrt(len(values)) * np.finfo(summed_in).eps * 2 * involved
    return np.where(values > floor + 4 * float(solved_in) * abs(values[-1]), values, 0), vectors


def conjugate_gradients(
    apply: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    right: Array,
    start: Array | None,
    tol: float,
    device: Device,
    enough: int | None = None,
) -> Array:
    """Solve apply(x) = right, row by row, until the preconditioned residual is `tol` of `right`'s.

    A row stops when it has converged, so it does not depend on the others. `apply` then gets zeros
    in its place. After `enough` steps, the solution is taken as it is.
    """
    xp = device.xp
    direction = precondition(right)
    size = xp.vecdot(right, direction)
    goal = tol**2 * size
    solution, residual = xp.zeros_like(right), right
    if start is not None:
        solution, residual = start, right - apply(start)
        direction = precondition(residual)
        size = xp.vecdot(residual, direction)
    for count in range(_MOST_STEPS):
        going = (size > goal) & (goal > 0)
        if count == enough or not xp.any(going):
            return solution
        size, ones = xp.where(going, size, xp.zeros_like(size)), xp.ones_like(size)
        direction = direction * xp.astype(going, right.dtype)[..., None]
        image = apply(direction)
        step = (size / xp.where(going, xp.vecdot(direction, image), ones))[..., None]
        solution, residual = solution + step * direction, residual - step * image
        smoothed = precondition(residual)
        size, before = xp.vecdot(residual, smoothed), xp.where(going, size, ones)
        direction = smoothed + (size / before)[..., None] * direction
    raise InputError(
        f"the iterative solver did not reach tol={tol:g} in {_MOST_STEPS} steps; raise `tol`, or "
        "the smallest penalty"
    )
