"""Principal components of tunings, from sums that are gathered block by block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.semantics.subjects import Tunings
from streams.compute.devices import Device, to_host
from streams.errors import InputError
from streams.matrices import Indices, Values

# Above this size, Lanczos iteration finds a few eigenvectors sooner than a full decomposition.
_DENSE_BELOW = 300
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Scatter:
    """The mean and the covariance of tunings, with channels weighted by their merit."""

    mean: Values
    covariance: NDArray[np.float32]

    @classmethod
    def of(cls, tunings: Tunings, device: Device) -> "Scatter":
        share, width = tunings.merit / tunings.merit.sum(), tunings.rows.shape[1]
        products, shift = device.zeros((width, width), np.float32), np.zeros(width)
        origin = None
        for rows, block in tunings.blocks():
            if origin is None:  # subtracting a typical row avoids cancellation in the sums
                origin = (share[rows] @ block / share[rows].sum()).astype(np.float32)
            block = block - origin
            shift += share[rows] @ block
            weighted = device.put(block * np.sqrt(share[rows, None]), np.float32)
            products += weighted.T @ weighted
        assert origin is not None
        near = shift.astype(np.float32)
        return cls(origin + shift, to_host(products) - np.outer(near, near))

    def within(self, features: Indices) -> NDArray[np.float32]:
        whole = len(features) == len(self.mean)
        return self.covariance if whole else self.covariance[np.ix_(features, features)]


def leading(matrix: NDArray[Any], count: int) -> tuple[Values, Values]:
    """The `count` largest eigenvalues of a symmetric matrix, and their vectors as columns."""
    from scipy.sparse.linalg import eigsh

    if len(matrix) < max(_DENSE_BELOW, 8 * count) or not matrix.any():
        values, vectors = np.linalg.eigh(matrix.astype(np.float64))
    else:
        start = np.random.default_rng(0).standard_normal(len(matrix)).astype(matrix.dtype)
        size = np.abs(matrix.diagonal()).max()  # ARPACK's tolerance has an absolute floor
        values, vectors = eigsh(matrix / size, count, which="LA", v0=start, tol=1e-6)
        values = values * size
    order = np.argsort(-values)[:count]
    return values[order].astype(np.float64), vectors[:, order].astype(np.float64)


def group_components(
    scatters: Sequence[Scatter], present: NDArray[np.bool_], count: int
) -> tuple[Values, Values, float]:
    """Components (features, count), their variances and the total, with subjects counting alike.

    They are found on the features that every subject has, so that who saw what cannot become a
    component. Each other feature is placed by regression, in the subjects that have it.
    """
    common = np.flatnonzero(present.all(axis=0))
    pooled = sum((each.within(common) for each in scatters[1:]), scatters[0].within(common))
    variance, vectors = leading(pooled / np.float32(len(scatters)), count)
    total = float(pooled.trace()) / len(scatters)
    if not variance[0] > _ROUNDING:
        raise InputError("the chosen channels all have the same tuning, so it has no components")
    vectors = vectors[:, variance > _ROUNDING * total]
    axes = np.zeros((present.shape[1], vectors.shape[1]))
    axes[common] = vectors
    if len(common) < len(axes):
        crossed = np.array([each.covariance @ axes.astype(np.float32) for each in scatters], float)
        inner = axes.T @ crossed
        patterns, which = np.unique(present.T, axis=0, return_inverse=True)
        for number, seen in enumerate(patterns):
            if not seen.all():
                inverse = np.linalg.pinv(inner[seen].sum(axis=0), 1e-6, hermitian=True)
                axes[which == number] = crossed[seen][:, which == number].sum(axis=0) @ inverse
    axes *= np.where((axes**3).sum(axis=0) < 0, -1, 1)  # the longer tail points up
    return axes, variance[: axes.shape[1]], total
