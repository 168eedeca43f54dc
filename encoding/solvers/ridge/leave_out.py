"""Exact held-out errors for every fold and penalty, from one eigendecomposition.

With K = U diag(λ) Uᵀ, the fit to all samples leaves residuals r = G y, where
G = I − U diag(λ / (λ + α)) Uᵀ. The fit without the samples b leaves (G_bb)⁻¹ r_b on them.
Baselines are directions with λ = ∞, which keeps them unpenalised and the identity exact.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from encoding.solvers.ridge.problem import mostly_held_out
from streams.compute.devices import Array, Device, to_host
from streams.compute.threads import run_jobs
from streams.matrices import Flags, Indices, Matrix, Values
from streams.sources import spans
from streams.storage.records import storable

Filter = tuple[int, Values]

_SHORTEST_THREADED = 80
_STACKED_VALUES = 2**18
# Beyond this share of rounding error in G_bb⁻¹, a held-out error could come out far too small.
_MOST_ERROR = 0.1


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A fold: the samples that it does not train on, of which a stretch is `scored`."""

    samples: Indices
    scored: slice
    unseen: Indices
    """The baselines that none of its training samples share."""
    outweighed: Indices
    """The baselines that are `mostly_held_out`, and so are taken from its held-out samples."""

    @classmethod
    def of_flags(cls, train: Flags, test: Flags, members: Flags) -> "HeldOut":
        """`members` are the samples of each baseline."""
        tested, gaps = np.flatnonzero(test), np.flatnonzero(~train & ~test)
        # A block keeps its place between its gaps, so that all can be read with no copy.
        before = int(gaps.searchsorted(tested[0]))
        trained = np.count_nonzero(members & train, axis=1)
        return cls(
            np.insert(gaps, before, tested),
            slice(before, before + len(tested)),
            np.flatnonzero(trained == 0),
            np.flatnonzero(mostly_held_out(trained, members.sum(axis=1)) & (trained > 0)),
        )

    @property
    def tested(self) -> int:
        return int(self.scored.stop - self.scored.start)

    @cached_property
    def _consecutive(self) -> bool:
        return bool(np.all(np.diff(self.samples) == 1))

    def of(self, array: Array, device: Device) -> Array:
        """Its columns of an (anything, samples) array."""
        if self._consecutive:
            return array[:, int(self.samples[0]) : int(self.samples[-1]) + 1]
        return device.xp.take(array, device.put(self.samples), axis=1)


@storable("sample factor")
@dataclass(frozen=True, eq=False)
class SampleFactor:
    values: Values
    """λ, (directions,), with the baselines first."""
    vectors: Matrix
    """Uᵀ, (directions, samples)."""
    to_weights: Matrix | None
    """(directions, columns), or None where the coefficients are dual."""
    alphas: Values
    corrections: Sequence[Matrix]
    """For each penalty, every fold's G_bb⁻¹ − I, one under the other. Empty if unresolved."""
    smoothness: Values
    """Each direction's correlation with itself one sample later."""


def spectral_filter(values: Values, alpha: float, n_samples: int, dtype: Any) -> Filter:
    """(c, t) such that G = c I + U diag(t) Uᵀ, with the c that keeps t from cancelling it."""
    if (values > 0).any():
        # Below this the fit no longer changes, but rounding errors grow.
        floor = np.finfo(dtype).eps ** 0.6 * values[values > 0].min()
        alpha = max(alpha, floor) if np.isfinite(floor) else alpha
    left = alpha / (values + alpha)
    if len(values) == n_samples and left.mean() < 0.5:
        return 0, left
    with np.errstate(divide="ignore"):
        fitted = 1 / (1 + alpha / values)
    return 1, -np.where(fitted < 1e-12, 0, fitted)


def _inverses(matrices: Array, xp: Any) -> Array:
    """Of a stack of positive definite matrices, by halves, so that products do the work.

    One that rounding has made singular gives NaN.
    """
    half = matrices.shape[-1] // 2
    if half < 14:
        try:
            return xp.linalg.inv(matrices)
        except np.linalg.LinAlgError:
            if (count := matrices.shape[0]) == 1:
                return xp.full_like(matrices, xp.nan)
            return xp.concat([_inverses(matrices[i : i + 1, ...], xp) for i in range(count)])
    top, low = slice(half), slice(half, None)
    first = _inverses(matrices[:, top, top], xp)
    carried = matrices[:, low, top] @ first
    last = _inverses(matrices[:, low, low] - carried @ matrices[:, top, low], xp)
    corner = -(last @ carried)
    inverses = xp.empty_like(matrices)
    inverses[:, top, top], inverses[:, top, low] = first - carried.mT @ corner, corner.mT
    inverses[:, low, top], inverses[:, low, low] = corner, last
    return inverses


def _corrections(
    fold: HeldOut, vectors: Array, filters: list[Filter], device: Device, dtype: Any
) -> Iterator[Values | None]:
    """The scored columns of G_bb⁻¹ − I for each filter, or None where rounding would decide it."""
    xp, count = device.xp, len(fold.samples)
    own = xp.asarray(fold.of(vectors, device), copy=True)
    weighted = xp.empty_like(own)  # reused, as fresh pages cost as much as the product
    identity = device.put(np.eye(count))
    unseen, outweighed = (
        xp.astype(xp.take(own, device.put(rows), axis=0), xp.float64)
        for rows in (fold.unseen, fold.outweighed)
    )
    outweighed = outweighed / xp.linalg.vector_norm(outweighed, axis=1, keepdims=True)
    # A baseline with no training samples is fitted to the held-out ones.
    anchor = unseen.T @ unseen + 1e-15 * identity
    shifted = anchor + identity
    for first, last in spans(0, len(filters), max(1, _STACKED_VALUES // count**2)):
        blocks, sizes = device.zeros((last - first, count, count), np.float64), []
        for at, (shift, weights) in enumerate(filters[first:last]):
            weighted[...] = own
            weighted *= device.put(np.sqrt(np.abs(weights))[:, None], dtype)
            product = xp.astype(weighted.T @ weighted, xp.float64)
            blocks[at, ...] = shifted - product if shift else anchor + product
            sizes.append(float(xp.max(xp.linalg.diagonal(product))))
        with device.checked(), np.errstate(all="ignore"):
            inverses = _inverses(blocks, xp)
            flat = xp.reshape(inverses, (last - first, -1))
            errors = np.sqrt(to_host(xp.vecdot(flat, flat))) * sizes * np.finfo(dtype).eps
            if len(fold.outweighed):
                inverses -= inverses @ outweighed.T @ outweighed
        inverses -= identity
        for error, found in zip(errors, to_host(inverses[:, :, fold.scored]), strict=True):
            yield found if error < _MOST_ERROR else None


def prepare_folds(
    values: Values,
    vectors: Array,
    alphas: Values,
    folds: list[HeldOut],
    device: Device,
    dtype: Any,
) -> tuple[list[Array], Values]:
    """The `corrections` and the `smoothness` of a SampleFactor.

    `values` are λ, (directions,), and `vectors` Uᵀ, (directions, samples). Each penalty's
    corrections are (samples that all the folds leave out, most that one fold scores).
    """
    n_samples = vectors.shape[1]
    starts = np.cumsum([0, *(len(fold.samples) for fold in folds)])
    widest = max((fold.tested for fold in folds), default=0)
    corrections = [np.zeros((starts[-1], widest), dtype) for _ in alphas]
    filters = [spectral_filter(values, alpha, n_samples, dtype) for alpha in alphas]
    unresolved: set[int] = set()

    def prepare(fold: HeldOut, start: int) -> None:
        for penalty, found in enumerate(_corrections(fold, vectors, filters, device, dtype)):
            if found is None:
                unresolved.add(penalty)
            else:
                corrections[penalty][start : start + len(found), : fold.tested] = found

    jobs = [partial(prepare, fold, start) for fold, start in zip(folds, starts, strict=False)]
    if widest < _SHORTEST_THREADED:
        for job in jobs:
            job()
    else:
        run_jobs([jobs], device)
    for penalty in unresolved:
        corrections[penalty] = np.zeros((0, 0), dtype)
    return corrections, lag_products(vectors, device)


def lag_products(rows: Array, device: Device) -> Values:
    return to_host(device.xp.vecdot(rows[:, 1:], rows[:, :-1])).astype(np.float64)
