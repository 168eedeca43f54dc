"""Components and their rivals, measured on tunings that had no part in finding the components.

A component's rival is the stimulus's best axis once the earlier components are taken out. One of
the same rank would not do: each real component pushes the mirrored ones down a rank, where they
would beat a weaker axis. The rival is chosen on the held-out tunings themselves, so that a
component which fits them by chance has to beat the luckiest of many.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.semantics.components import Scatter, leading
from encoding.semantics.subjects import Tunings
from streams.matrices import Indices, Values

_BLOCKS = 32
# An axis is no rival once less than this share of it lies outside the earlier components.
_LEAST_LEFT = 0.1


@dataclass(frozen=True, eq=False)
class Fold(ABC):
    """`learnt` is the covariance that the components come from, and `rivals` (features, axes)."""

    learnt: NDArray[np.float32]
    rivals: NDArray[Any]

    @abstractmethod
    def block_sums(self, count: int) -> Values:
        """A row for each block of channels."""

    def shares(self, sums: Values) -> Values:
        """From added `block_sums`, the held-out variance of the components, then their rivals."""
        return sums

    def _strongest_rivals(self, own: Values, covariance: NDArray[Any]) -> Values:
        rivals, pulled = self.rivals, covariance @ own.astype(np.float32)
        variance = np.einsum("ij,ij->j", rivals, covariance @ rivals, dtype=np.float64)
        overlap, crossed, inner = own.T @ rivals, pulled.T @ rivals, own.T @ pulled
        best = np.empty_like(own)
        for rank in range(own.shape[1]):
            change = overlap[:rank] * (inner[:rank, :rank] @ overlap[:rank] - 2 * crossed[:rank])
            best[:, rank] = self._best_rival(own, overlap[:rank], variance + change.sum(axis=0))
        return best

    def _best_rival(self, own: Values, overlap: Values, variance: Values) -> Values:
        """At unit length, beyond the first components, whose `overlap` with the rivals is given.

        `variance` is along what is left of each rival.
        """
        earlier = own[:, : len(overlap)]
        left = np.maximum(1 - (overlap**2).sum(axis=0), 1e-12)
        at = np.where(left >= min(_LEAST_LEFT, left.max()), variance / left, -np.inf).argmax()
        return np.asarray((self.rivals[:, at] - earlier @ overlap[:, at]) / np.sqrt(left[at]))


@dataclass(frozen=True, eq=False)
class SubjectFold(Fold):
    """The variance of another subject's tunings along each axis."""

    held_out: Tunings
    scatter: Scatter
    common: Indices

    def block_sums(self, count: int) -> Values:
        own, covariance = leading(self.learnt, count)[1], self.scatter.within(self.common)
        axes = np.zeros((len(self.scatter.mean), 2 * count))
        axes[self.common] = np.hstack([own, self._strongest_rivals(own, covariance)])
        squares = (self.held_out.along(axes) - self.scatter.mean @ axes) ** 2
        return _by_block(squares, self.held_out.merit) / max(covariance.trace(), 1e-30)


@dataclass(frozen=True, eq=False)
class StretchFold(Fold):
    """One subject's other channels, as fitted on the `held_out` stretch and on the `rest`.

    Other channels alone would not do: noise that they share, as from the head's motion, would
    replicate. One stretch's weights are mostly noise and the accidents of its stimuli, so what
    counts along each axis is its covariance with the rest. Shared noise can have such a covariance
    by chance, so the held-out tuning of a component's map must also lie nearer to the component
    than to any rival.
    """

    held_out: NDArray[np.float32]
    rest: NDArray[np.float32]
    merit: Values

    def block_sums(self, count: int) -> Values:
        own, share = leading(self.learnt, count)[1], self.merit / self.merit.sum()
        held_out, rest = (each - share.astype("f4") @ each for each in (self.held_out, self.rest))
        crossed = (held_out.T * share.astype("f4")) @ rest
        axes = np.hstack([own, self._strongest_rivals(own, (crossed + crossed.T) / 2)])
        nearest, overlap, tunings = np.empty_like(own), own.T @ self.rivals, crossed @ own
        beyond = tunings - own @ np.triu(own.T @ tunings, 1)
        for rank, along in enumerate(beyond.T @ self.rivals):
            nearest[:, rank] = self._best_rival(own, overlap[:rank], along**2)
        products = held_out @ np.hstack([axes, nearest]) * (rest @ np.hstack([axes, own]))
        totals = [share @ np.einsum("ij,ij->i", each, each) for each in (held_out, rest)]
        return np.asarray(_by_block(products, self.merit) / max(np.sqrt(np.prod(totals)), 1e-30))

    def shares(self, sums: Values) -> Values:
        own, strongest, nearest = np.split(sums, 3, axis=-1)
        # nearest² / own, with a floor under `own` so that the result is at most 10 |nearest|.
        nearest = nearest**2 / np.maximum(own, 0.1 * np.abs(nearest) + 1e-30)
        return np.concatenate([np.maximum(own, 0), np.maximum(strongest, nearest)], axis=-1)


def blocks_of(channels: int, times: int = 1) -> Indices:
    """The block that each channel is in. Neighbours in order are often neighbours in the brain."""
    return np.arange(channels) * min(times * _BLOCKS, channels) // channels


def _by_block(values: Values, merit: Values) -> Values:
    starts = np.flatnonzero(np.diff(blocks_of(len(merit)), prepend=-1))
    return np.asarray(np.add.reduceat(values * (merit / merit.sum())[:, None], starts))
