"""The core of each solver, as functions of plain arrays.

Each minimises ‖y − Xw‖² + α‖w‖², for n samples, p columns and v targets. Targets and eigenvectors
are rows throughout. A solver decomposes once, and then solves for any targets and penalties.

=========  =================  ================
Solver     Decomposes by      Solves by
=========  =================  ================
dual       `kernel_spectrum`  `solve_spectral`
primal     `design_spectrum`  `solve_spectral`
moments    `gram_spectrum`    `solve_spectral`
learning   `band_spectra`     `solve_banded`
iterative  `sketch_spectrum`  `solve_sketched`
=========  =================  ================

Arrays of eigenvalues, penalties and factors are NumPy's, and the others lie on `device`. `dtype` is
the precision of the products that made a matrix. It sets which eigenvalues are only rounding error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from streams.compute.algebra import conjugate_gradients, eigh, resolved_spectrum
from streams.compute.devices import HOST, Array, Device, dtype_of, rows_of, to_host, with_rows
from streams.matrices import Indices, Values

Scatter = Callable[[Array], Array]
"""W → W XᵀX, for any number of rows W of length p."""

_FEW_TARGETS = 256
_MOST_BANDED_STEPS = 300


def kernel_spectrum(
    kernel: Array, baselines: Array, dtype: Any = np.float64, device: Device = HOST
) -> tuple[Values, Array]:
    """K = U diag(λ) Uᵀ, among the directions that no baseline takes.

    Parameters
    ----------
    kernel : (n, n)
        K = XXᵀ, for an X that is orthogonal to the `baselines`. It is overwritten.
    baselines : (b, n)
        Orthonormal rows, such as 1 / √n for an intercept. There may be none.

    Returns
    -------
    values : (n − b,)
        λ, ascending, and zero where it is only rounding error.
    vectors : (n − b, n)
        Uᵀ.
    """
    xp, count = device.xp, baselines.shape[0]
    # Pushing the baselines below zero tells them apart from other null directions.
    push = float(xp.mean(xp.linalg.diagonal(kernel))) or 1.0
    kernel -= (push * baselines.T) @ baselines
    values, vectors = resolved_spectrum(kernel, dtype, device)
    return values[count:], device.put(vectors[count:, :], dtype)


def gram_spectrum(
    gram: Array, factors: Values, dtype: Any = np.float64, device: Device = HOST
) -> tuple[Values, Array]:
    """D XᵀX D = V diag(λ) Vᵀ, among the r directions that X has.

    Parameters
    ----------
    gram : (p, p)
        D XᵀX D. It may be overwritten.
    factors : (p,)
        The diagonal of D. A column's penalty is α over the square of its factor.

    Returns
    -------
    values : (r,)
        λ, ascending and above zero.
    axes : (r, p)
        VᵀD, which applies to the columns of X as they are.
    """
    values, axes = resolved_spectrum(gram, dtype, device)
    axes = device.put(rows_of(axes, np.flatnonzero(values), device), dtype)
    axes *= device.put(factors, dtype)
    return values[values > 0], axes


def design_spectrum(
    design: Array, gram: Array, factors: Values, dtype: Any = np.float64, device: Device = HOST
) -> tuple[Values, Array, Array]:
    """X D = U diag(√λ) Vᵀ, by way of `gram_spectrum`, whose arguments it shares.

    Parameters
    ----------
    design : (n, p)
        X.

    Returns
    -------
    values : (r,)
        λ.
    vectors : (r, n)
        Uᵀ.
    to_weights : (r, p)
        diag(√λ) VᵀD.
    """
    values, axes = gram_spectrum(gram, factors, dtype, device)
    roots = device.put(np.sqrt(values)[:, None], dtype)
    return values, (axes / roots) @ design.T, axes * roots


def solve_spectral(
    coordinates: Array, values: Values, alpha: Values, basis: Array, device: Device = HOST
) -> Array:
    """(coordinates / (λ + α)) @ basis: the fit of each target, at its own penalty.

    =======  ===========  ============  ============================
    Solver   coordinates  basis         Gives
    =======  ===========  ============  ============================
    dual     Yᵀ U         `vectors`     a = (K + αI)⁻¹ y, so w = Xᵀa
    primal   Yᵀ U         `to_weights`  w = (XᵀX + αD⁻²)⁻¹ Xᵀy
    moments  YᵀX `axes`ᵀ  `axes`        the same w
    =======  ===========  ============  ============================

    Parameters
    ----------
    coordinates : (v, r)
    values : (r,)
        λ. Directions with λ = 0 add nothing to w but rounding error, and are left out.
    alpha : (v,)
    basis : (r, p) or (r, n)

    Returns
    -------
    (v, p) or (v, n)

    Examples
    --------
    >>> X, Y = np.diag([1.0, 2.0]), np.array([[4.0], [5.0]])
    >>> values, axes = gram_spectrum(X.T @ X, np.ones(2))
    >>> solve_spectral(Y.T @ X @ axes.T, values, np.ones(1), axes)
    array([[2., 2.]])
    """
    xp = device.xp
    distinct, which = np.unique(alpha, return_inverse=True)
    shrinkage = device.put((values > 0) / (values + distinct[:, None]))
    shrunk: Array = xp.take(xp.astype(shrinkage, coordinates.dtype), device.put(which), axis=0)
    shrunk *= coordinates
    return shrunk @ basis


def band_spectra(
    gram: Array, bands: Sequence[slice], factors: Values, dtype: Any, device: Device = HOST
) -> tuple[Values, Indices, Array]:
    """`gram_spectrum` of each band's own block of XᵀX, which is given unscaled.

    Returns
    -------
    values, owners : (r,)
        λ, and the band of each.
    axes : (r, p)
        Zero outside that band.
    """
    found = [
        gram_spectrum(
            gram[b, b] * device.put(np.outer(factors[b], factors[b])), factors[b], dtype, device
        )
        for b in bands
    ]
    owners = np.repeat(np.arange(len(bands)), [len(values) for values, _ in found])
    axes = device.zeros((len(owners), len(factors)), dtype)
    for index, (band, (_, own)) in enumerate(zip(bands, found, strict=True)):
        axes[slice(*owners.searchsorted([index, index + 1]).tolist()), band] = own
    return np.concatenate([values for values, _ in found]), owners, axes


def solve_banded(
    gram: Array,
    cross: Array,
    ridge: Array,
    tol: float,
    start: Array | None = None,
    device: Device = HOST,
) -> Array:
    """w = (XᵀX + diag(ridge))⁻¹ Xᵀy by conjugate gradients, with its own `ridge` for each target.

    Parameters
    ----------
    gram : (r, r)
        XᵀX in the axes of `band_spectra`, where its diagonal undoes each band by itself.
    cross, ridge, start : (v, r)
    tol : float
        As for `solve_sketched`. Bands that nearly repeat each other may end above it.
    """
    gains = 1 / (device.xp.abs(device.xp.linalg.diagonal(gram)) + ridge)
    apply = _penalised(lambda rows: rows @ gram, ridge, device)
    return conjugate_gradients(
        apply, lambda rows: rows * gains, cross, start, tol, device, _MOST_BANDED_STEPS
    )


def _penalised(scatter: Scatter, penalty: Array, device: Device) -> Scatter:
    """W → W XᵀX + `penalty` W, with no product for the rows of zeros that have converged."""

    def apply(rows: Array) -> Array:
        # Leaving them out costs a card a wait, which few targets do not repay.
        if not device.is_host and rows.shape[0] <= _FEW_TARGETS:
            return rows * penalty + scatter(rows)
        image, going = rows * penalty, np.flatnonzero(to_host(device.xp.any(rows != 0, axis=1)))
        if not len(going):
            return image
        added = rows_of(image, going, device) + scatter(rows_of(rows, going, device))
        return with_rows(image, going, added, device)

    return apply


def sketch_spectrum(scatter: Scatter, probes: Array, device: Device = HOST) -> tuple[Values, Array]:
    """XᵀX ≈ V diag(λ) Vᵀ along its strongest directions: Nyström's sketch, from two passes.

    Parameters
    ----------
    scatter : callable
        W → W XᵀX.
    probes : (k, p)
        Random rows.

    Returns
    -------
    values : (r,)
        λ, ascending, with r ≤ k.
    axes : (r, p)
        Vᵀ.
    """
    dtype, probes = dtype_of(probes), _orthonormal(scatter(probes), device)[1]
    if not probes.shape[0]:
        return np.zeros(0), device.put(probes, dtype)
    image = device.put(scatter(device.put(probes, dtype)), np.float64)
    values, axes = _orthonormal(_whitening(image @ probes.T, 1e-7, device)[1] @ image, device)
    return values, device.put(axes, dtype)


def _whitening(gram: Array, least: float, device: Device) -> tuple[Values, Array]:
    """Eigenvalues above the `least` share of the largest, and their vectors over their roots."""
    values, vectors = eigh(gram, device)
    kept = np.flatnonzero(values > least * values[-1])
    return values[kept], rows_of(vectors, kept, device) / device.put(np.sqrt(values[kept])[:, None])


def _orthonormal(rows: Array, device: Device) -> tuple[Values, Array]:
    """The squared singular values and right singular vectors of `rows`."""
    rows = device.put(rows, np.float64)
    values, whitening = _whitening(rows @ rows.T, 1e-12, device)
    return values, whitening @ rows


def solve_sketched(
    scatter: Scatter,
    cross: Array,
    alpha: Values,
    values: Values,
    axes: Array,
    tol: float,
    start: Array | None = None,
    device: Device = HOST,
) -> Array:
    """w = (XᵀX + αI)⁻¹ Xᵀy, by conjugate gradients with the strongest directions flattened.

    The preconditioner is I + V diag((min λ + α) / (λ + α) − 1) Vᵀ.

    Parameters
    ----------
    scatter : callable
        W → W XᵀX. Each step calls it once.
    cross : (v, p)
        YᵀX.
    alpha : (v,)
    values, axes : (r,), (r, p)
        From `sketch_spectrum`. They change the number of steps, and not the solution.
    tol : float
        The preconditioned residual at which a target stops, as a share of its `cross`.
    start : (v, p), optional

    Returns
    -------
    (v, p)
    """
    xp, dtype, weakest = device.xp, dtype_of(cross), values.min() if len(values) else 0.0
    distinct, which = np.unique(alpha, return_inverse=True)
    damping = device.put((weakest + distinct[:, None]) / (values + distinct[:, None]) - 1, dtype)
    damping, penalty = (
        xp.take(damping, device.put(which), axis=0),
        device.put(alpha[:, None], dtype),
    )

    def precondition(rows: Array) -> Array:
        return rows + (rows @ axes.T * damping) @ axes

    apply = _penalised(scatter, penalty, device)
    return conjugate_gradients(apply, precondition, cross, start, tol, device)
