"""Exact held-out errors for every fold and penalty, from one eigendecomposition.

With K = U diag(λ) Uᵀ, the fit to all samples leaves residuals r = G y, where
G = I − U diag(λ / (λ + α)) Uᵀ. The fit without the samples b leaves (G_bb)⁻¹ r_b on them.
Baselines are directions with λ = ∞, which keeps them unpenalised and the identity exact.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from encoding.solvers.ridge.problem import mostly_held_out
from streams.compute.algebra import add_to_diagonals
from streams.compute.devices import Array, Device, to_host
from streams.compute.resident import keep
from streams.compute.threads import run_jobs
from streams.matrices import Flags, Indices, Matrix, Values
from streams.sources import spans
from streams.storage.records import storable

Filter = tuple[int, Values]

_SHORTEST_THREADED = 80
_STACKED_VALUES = 2**18
_MOST_PADDED = 1.5
# The largest matrices that are inverted whole, on the processor and on a card.
_WHOLE_ON_HOST, _WHOLE_ON_CARD = 27, 160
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
    def consecutive(self) -> bool:
        return bool(np.all(np.diff(self.samples) == 1))


class FoldBatch:
    """Neighbouring folds, padded with zeros to one size, so that one call serves them all.

    Their rows among those of all the folds begin at `start`. Where there are several, each one's
    scored samples come first.
    """

    def __init__(self, folds: Sequence[HeldOut], start: int, device: Device) -> None:
        self.folds, self.device, self.scored = folds, device, folds[0].scored
        sizes = [len(fold.samples) for fold in folds]
        self.rows = slice(start, start + sum(sizes))
        places = np.arange(sizes[0])[None]
        if len(folds) > 1:
            self.scored = slice(0, most := max(fold.tested for fold in folds))
            places = np.full((len(folds), most + max(len(f.samples) - f.tested for f in folds)), -1)
            for row, fold, first in zip(places, folds, np.cumsum([0, *sizes]), strict=False):
                own = first + np.arange(len(fold.samples))
                gaps = np.delete(own, fold.scored)
                row[: fold.tested], row[most : most + len(gaps)] = own[fold.scored], gaps
        self.places, self.real = places.ravel(), places >= 0
        self.shape: tuple[int, ...] = places.shape
        self.in_order = bool(np.array_equal(self.places, np.arange(sum(sizes))))

    @cached_property
    def _samples(self) -> Array:
        return self.device.put(np.concatenate([fold.samples for fold in self.folds])[self.places])

    @cached_property
    def _mask(self) -> Array:
        return self.device.put(self.real.ravel(), np.float32)

    def of(self, array: Array) -> Array:
        """An (anything, samples) array as (folds, anything, each fold's samples)."""
        xp, (fold, *others) = self.device.xp, self.folds
        if not others and fold.consecutive:
            return array[None, :, int(fold.samples[0]) : int(fold.samples[-1]) + 1]
        taken = xp.take(array, self._samples, axis=1)
        if not self.real.all():
            taken *= self._mask
        return xp.permute_dims(xp.reshape(taken, (-1, *self.shape)), (1, 0, 2))

    def padded(self, rows: Array) -> Array:
        """(penalties, its rows, anything) as (penalties, folds, each fold's samples, anything)."""
        xp = self.device.xp
        if not self.in_order:
            rows = xp.take(rows, self.device.put(np.maximum(self.places, 0)), axis=1)
            rows *= self._mask[:, None]
        return xp.reshape(rows, (rows.shape[0], *self.shape, rows.shape[2]))

    def unpadded(self, stack: Array) -> Array:
        """The inverse of `padded`."""
        rows = self.device.xp.reshape(stack, (stack.shape[0], -1, stack.shape[3]))
        if self.in_order:
            return rows
        order = np.argsort(self.places)[np.count_nonzero(self.places < 0) :]
        return self.device.xp.take(rows, self.device.put(order), axis=1)


def in_batches(folds: Sequence[HeldOut], n_samples: int, device: Device) -> list[FoldBatch]:
    """The processor takes one fold at a time, in its cache. A card takes all that pad well."""
    groups: list[list[HeldOut]] = []
    total = longest = 0
    for fold in folds:
        total, longest = total + len(fold.samples), max(longest, len(fold.samples))
        padded = longest * (len(groups[-1]) + 1) if groups and not device.is_host else np.inf
        if padded > _MOST_PADDED * min(total, n_samples):
            groups.append([])
            total = longest = len(fold.samples)
        groups[-1].append(fold)
    starts = np.cumsum([0, *(sum(len(fold.samples) for fold in group) for group in groups)])
    return [FoldBatch(group, int(at), device) for group, at in zip(groups, starts, strict=False)]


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
    corrections: Matrix
    """The scored columns of G_bb⁻¹ − I: every fold's rows at one penalty, and then at the next."""
    resolved: Flags
    """The penalties whose corrections are more than rounding error."""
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


def definite_inverses(matrices: Array, device: Device) -> Array:
    """Of a stack of positive definite matrices, by halves, so that products do the work.

    One that rounding has made singular gives values that are not finite.
    """
    if matrices.shape[-1] <= (_WHOLE_ON_HOST if device.is_host else _WHOLE_ON_CARD):
        return device.inverses(matrices)
    xp, half = device.xp, matrices.shape[-1] // 2
    top, low = slice(half), slice(half, None)
    first = definite_inverses(matrices[:, top, top], device)
    carried = matrices[:, low, top] @ first
    last = definite_inverses(matrices[:, low, low] - carried @ matrices[:, top, low], device)
    corner = -(last @ carried)
    inverses = xp.empty_like(matrices)
    inverses[:, top, top], inverses[:, top, low] = first - carried.mT @ corner, corner.mT
    inverses[:, low, top], inverses[:, low, low] = corner, last
    return inverses


def _baselines(own: Array, chosen: list[Indices], device: Device) -> Array | None:
    """Each fold's `chosen` rows of `own`, (folds, any of those rows, samples), zero elsewhere."""
    if not len(rows := np.unique(np.concatenate(chosen))):
        return None
    flags = np.array([np.isin(rows, each) for each in chosen], np.float64)[..., None]
    return device.put(flags) * device.xp.take(own, device.put(rows), axis=1)


def _correct(
    batch: FoldBatch, vectors: Array, filters: list[Filter], corrections: Array, dtype: Any
) -> Array:
    """Fill in the batch's `corrections`. Returns each filter's worst share of rounding error."""
    device, xp, (n_folds, count) = batch.device, batch.device.xp, batch.shape
    own = device.empty((n_folds, vectors.shape[0], count), dtype)
    own[...] = batch.of(vectors)
    unseen = _baselines(own, [fold.unseen for fold in batch.folds], device)
    outweighed = _baselines(own, [fold.outweighed for fold in batch.folds], device)
    if outweighed is not None:
        outweighed /= xp.linalg.vector_norm(outweighed, axis=2, keepdims=True) + 1e-300
    shifts = np.array([shift for shift, _ in filters], np.float64)[:, None, None]
    roots = device.put(np.sqrt(np.abs([weights for _, weights in filters])), dtype)
    at_once = min(len(filters), max(1, device.tile(0) // math.prod(own.shape)))
    # Reused, as fresh pages cost as much as the product.
    weighted, errors = device.empty((at_once, *own.shape), dtype), []
    stacked = max(1, max(_STACKED_VALUES, device.tile(0) // 2) // (n_folds * count**2))
    for first, last in spans(0, len(filters), stacked):
        blocks = device.empty((last - first, n_folds, count, count), np.float64)
        for low, high in spans(first, last, at_once):
            part = weighted[: high - low, ...]
            part[...] = own
            part *= roots[low:high, None, :, None]
            blocks[low - first : high - first, ...] = part.mT @ part
        sizes = xp.max(xp.linalg.diagonal(blocks), axis=2)
        blocks *= device.put(1 - 2 * shifts[first:last, ..., None])
        ones = np.maximum(shifts[first:last], ~batch.real)  # padding gets them too
        blocks = add_to_diagonals(blocks, device.put(ones + 1e-15), device)
        if unseen is not None:  # a baseline with no training samples is fitted to the held-out ones
            blocks += unseen.mT @ unseen
        with np.errstate(all="ignore"):
            flat = definite_inverses(xp.reshape(blocks, (-1, count, count)), device)
            flat = xp.reshape(flat, (*sizes.shape, count**2))
            errors.append(xp.max(xp.sqrt(xp.vecdot(flat, flat)) * sizes, axis=1))
            inverses = xp.reshape(flat, blocks.shape)
            if outweighed is not None:
                inverses -= inverses @ outweighed.mT @ outweighed
            inverses = add_to_diagonals(inverses, -1.0, device)
            found = device.put(batch.unpadded(inverses[..., batch.scored]), dtype)
        corrections[first:last, batch.rows, : found.shape[2]] = found
    return xp.concat(errors) * float(np.finfo(dtype).eps)


def prepare_folds(
    values: Values,
    vectors: Array,
    alphas: Values,
    folds: list[HeldOut],
    device: Device,
    dtype: Any,
) -> tuple[Matrix, Flags, Values]:
    """The `corrections`, `resolved` and `smoothness` of a SampleFactor.

    `values` are λ, (directions,), and `vectors` Uᵀ, (directions, samples).
    """
    n_samples, xp = vectors.shape[1], device.xp
    height = sum(len(fold.samples) for fold in folds)
    widest = max((fold.tested for fold in folds), default=0)
    corrections = device.zeros((len(alphas), height, widest), dtype)
    filters = [spectral_filter(values, alpha, n_samples, dtype) for alpha in alphas]
    errors = [device.zeros(alphas.shape, np.float64)]

    def prepare(batch: FoldBatch) -> None:
        errors.append(_correct(batch, vectors, filters, corrections, dtype))

    jobs = [partial(prepare, batch) for batch in in_batches(folds, n_samples, device)]
    if widest < _SHORTEST_THREADED:
        for job in jobs:
            job()
    else:
        run_jobs([jobs], device)
    resolved = (to_host(xp.stack(errors)) < _MOST_ERROR).all(axis=0)
    kept = keep(xp.reshape(corrections, (len(alphas) * height, widest)), device)
    return kept, np.asarray(resolved), lag_products(vectors, device)


def lag_products(rows: Array, device: Device) -> Values:
    return to_host(device.xp.vecdot(rows[:, 1:], rows[:, :-1])).astype(np.float64)
