"""Preconditioned conjugate gradients, for many systems at once."""

from collections.abc import Callable

from streams.compute.devices import Array, Device
from streams.errors import InputError

_MOST_STEPS = 1000


def conjugate_gradients(
    apply: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    right: Array,
    start: Array | None,
    tol: float,
    device: Device,
) -> Array:
    """Solve apply(x) = right, row by row, until the preconditioned residual is `tol` of `right`'s.

    A row stops when it has converged, so it does not depend on the others. `apply` then gets zeros
    in its place.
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
    for _ in range(_MOST_STEPS):
        going = (size > goal) & (goal > 0)
        if not xp.any(going):
            return solution
        size, ones = xp.where(going, size, xp.zeros_like(size)), xp.ones_like(size)
        direction = direction * xp.astype(going, right.dtype)[:, None]
        image = apply(direction)
        step = (size / xp.where(going, xp.vecdot(direction, image), ones))[:, None]
        solution, residual = solution + step * direction, residual - step * image
        smoothed = precondition(residual)
        size, before = xp.vecdot(residual, smoothed), xp.where(going, size, ones)
        direction = smoothed + (size / before)[:, None] * direction
    raise InputError(
        f"the iterative solver did not reach tol={tol:g} in {_MOST_STEPS} steps; raise `tol`, or "
        "the smallest penalty"
    )
