"""The formula of centred kernel alignment, for NumPy, CuPy and torch alike.

With Gram matrices K and L of n samples, and their row sums k and l,

    HSIC(K, L) ~ <K, L> - 2 k.l / a + sum(k) sum(l) / (a b)
    CKA = HSIC(K, L) / sqrt(HSIC(K, K) HSIC(L, L))

The biased estimator has a = b = n. The unbiased one leaves out the diagonals of K and L, and has
a = n - 2 and b = n - 1.
"""

from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import numpy as np
from array_api_compat import array_namespace, device

from streams.compute.devices import Array
from streams.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

ArrayOrTensor = TypeVar("ArrayOrTensor", bound="Array | Tensor")


class GramSums(NamedTuple):
    """All that CKA needs of K and L. Debiased, each sum leaves out their diagonals."""

    xy: Array
    """<K, L>"""
    xx: Array
    """<K, K>"""
    yy: Array
    """<L, L>"""
    x_rows: Array
    """The row sums of K: (samples,)"""
    y_rows: Array
    """The row sums of L: (samples,)"""


def check_samples(x_samples: int, y_samples: int, debiased: bool) -> None:
    """Refuse two sets of samples that CKA cannot compare."""
    if not isinstance(debiased, int | np.bool_):
        raise InputError(f"debiased is True or False, not {debiased!r}; name the other arguments")
    if x_samples != y_samples:
        raise InputError(
            f"X has {x_samples} samples but Y has {y_samples}; both need one row a sample, in "
            "the same order (transpose an array of units x images)"
        )
    least = 4 if debiased else 3
    if x_samples < least:
        raise InputError(f"CKA needs at least {least} samples, not {x_samples}")


def hsic_terms(sums: GramSums, debiased: bool) -> tuple[Array, Array, Array]:
    """HSIC(K, L), HSIC(K, K) and HSIC(L, L), up to one factor."""
    xp = array_namespace(sums.x_rows)
    n = sums.x_rows.shape[0]
    a, b = (n - 2, n - 1) if debiased else (n, n)

    def hsic(product: Array, first: Array, second: Array) -> Array:
        return product - 2 * xp.sum(first * second) / a + xp.sum(first) * xp.sum(second) / (a * b)

    x, y = sums.x_rows, sums.y_rows
    return hsic(sums.xy, x, y), hsic(sums.xx, x, x), hsic(sums.yy, y, y)


def cka_from_sums(sums: GramSums, debiased: bool) -> Array:
    """CKA as a 0-d array; NaN where either side does not vary."""
    xp = array_namespace(sums.x_rows)
    xy, xx, yy = hsic_terms(sums, debiased)
    return xy / xp.sqrt(xp.where((xx > 0) & (yy > 0), xx * yy, xp.full_like(xx, xp.nan)))


def without_diagonal(gram: Array) -> Array:
    """A square matrix with zeros on its diagonal."""
    xp = array_namespace(gram)
    return gram * (1 - xp.eye(gram.shape[0], dtype=gram.dtype, device=device(gram)))


def cka_of_grams(K: Array, L: Array, debiased: bool = True) -> Array:
    """CKA of two Gram matrices, (samples, samples), as a 0-d array."""
    xp = array_namespace(K, L)
    if debiased:
        K, L = without_diagonal(K), without_diagonal(L)
    sums = GramSums(
        xp.sum(K * L), xp.sum(K * K), xp.sum(L * L), xp.sum(K, axis=1), xp.sum(L, axis=1)
    )
    return cka_from_sums(sums, debiased)


def _linear_gram(batch: "Array | Tensor") -> Array:
    """The Gram matrix of the centred rows, scaled so that no precision overflows."""
    xp = array_namespace(batch)
    X = xp.reshape(batch, (batch.shape[0], -1))
    dtype = xp.float64 if X.dtype == xp.float64 else xp.float32
    X = xp.astype(X, dtype, copy=False)
    X = X - X[:1, :]  # so that a constant column's mean is exact
    X = X - xp.mean(X, axis=0)
    largest = xp.max(xp.abs(X))
    X = X / xp.where(largest > 0, largest * X.shape[1] ** 0.25, xp.ones_like(largest))
    return xp.astype(X @ X.T, dtype, copy=False)


def cka_value(X: ArrayOrTensor, Y: ArrayOrTensor, debiased: bool = True) -> ArrayOrTensor:
    """Linear CKA of one batch, as a 0-d array or tensor that gradients pass through.

    Parameters
    ----------
    X, Y : (samples, ...)
        Of one library, on one device. Later axes are flattened, and half precision is raised to
        single. Under torch's autocast, call this with autocast off.
    debiased
        Use the unbiased HSIC, which scores independent noise about 0 and can fall below 0.

    Returns
    -------
    At most 1; NaN if X or Y is the same for every sample.
    """
    try:
        array_namespace(X, Y)
    except TypeError:
        raise InputError(
            f"cka_value needs two tensors or two arrays, not {type(X).__name__} and "
            f"{type(Y).__name__}; convert one, or use cka if you need no gradient"
        ) from None
    check_samples(X.shape[0], Y.shape[0], debiased)
    return cast(ArrayOrTensor, cka_of_grams(_linear_gram(X), _linear_gram(Y), debiased))
