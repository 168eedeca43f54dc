"""Leaving out two folds at once, from the factor of all the runs.

With G as in `leave_out`, the fit without an outer fold a leaves residuals r′ = r − r_a E, where
E = (G_aa)⁻¹ G_a·. Its own fold b then has held-out errors r′_b S⁻¹, where S = G_bb − G_ba E_b.
So one r = G y serves every pair of folds, and only rounding of y_a is left in r′.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from encoding.solvers.ridge.absent.elimination import PartFold, RunSet
from encoding.solvers.ridge.from_samples import baseline_rows
from encoding.solvers.ridge.leave_out import (
    Filter,
    SampleFactor,
    definite_inverses,
    spectral_filter,
)
from encoding.solvers.ridge.problem import Problem
from streams.compute.algebra import add_to_diagonals
from streams.compute.devices import Array, Device, to_host
from streams.compute.resident import fetch
from streams.matrices import Indices, Matrix, Values

# Beyond this share of rounding error, a held-out error could come out far too small.
_MOST_ERROR = 0.1
# Beyond this condition number of G_aa, E is multiplied out in float64.
_MOST_GROWTH = 100

Elimination = tuple[Matrix, Matrix] | None
"""E, with (G_aa)⁻¹ in a's own columns, and the scored columns of each S⁻¹ − I, one under the
other. None if rounding would decide them."""


@dataclass(frozen=True, eq=False)
class OuterFold:
    """Its `samples`, the unit rows of the baselines that only they have, and the `rest`."""

    samples: Indices
    unseen: Values
    rest: RunSet

    @classmethod
    def of(cls, problem: Problem, rest: RunSet) -> "OuterFold":
        samples = np.concatenate([np.arange(gap.start, gap.stop) for gap in rest.gaps])
        baselines = baseline_rows(problem)
        unseen = ~np.delete(baselines, samples, axis=1).any(axis=1)
        return cls(samples, baselines[unseen][:, samples], rest)

    def trained(self, count: int) -> list[slice]:
        """The stretches of `count` samples that are not its own."""
        edges = [0, *(at for gap in self.rest.gaps for at in (gap.start, gap.stop)), count]
        return list(map(slice, edges[::2], edges[1::2]))


def taken(array: Array, samples: Indices, device: Device, axis: int = 1) -> Array:
    if np.all(np.diff(samples) == 1):
        place = slice(int(samples[0]), int(samples[-1]) + 1)
        return array[:, place] if axis else array[place, :]
    return device.xp.take(array, device.put(samples), axis=axis)


def filter_of(factor: SampleFactor, alpha: float) -> Filter:
    """Without its last gains where those are zero, as under a huge penalty."""
    shift, gains = spectral_filter(
        factor.values, alpha, factor.vectors.shape[1], factor.vectors.dtype
    )
    return shift, gains[: int(np.flatnonzero(gains).max(initial=0)) + 1]


def eliminate(
    factor: SampleFactor, alpha: float, outer: Sequence[OuterFold], device: Device
) -> list[Elimination]:
    """Of each outer fold, at one penalty."""
    vectors, dtype = fetch(factor.vectors, device), factor.vectors.dtype
    shift, gains = filter_of(factor, alpha)
    vectors = vectors[: len(gains), :] * device.put(np.sqrt(np.abs(gains))[:, None], dtype)
    varying = vectors.T @ vectors  # G, less its shift
    del vectors
    varying *= 1 - 2 * shift
    with np.errstate(all="ignore"):
        return [_eliminate(varying, shift, fold, dtype, device) for fold in outer]


def _eliminate(
    varying: Array, shift: int, outer: OuterFold, dtype: Any, device: Device
) -> Elimination:
    xp = device.xp

    def block(fold: OuterFold | PartFold) -> Array:
        own = taken(taken(varying, fold.samples, device, 0), fold.samples, device)
        own = add_to_diagonals(xp.astype(own, xp.float64, copy=True), shift + 1e-15, device)
        return own + device.put(fold.unseen).T @ device.put(fold.unseen)

    size = float(xp.max(xp.abs(xp.linalg.diagonal(varying))))
    rows = taken(varying, outer.samples, device, 0)
    inverse = definite_inverses(block(outer)[None, ...], device)[0, ...]
    growth = size * float(xp.linalg.matrix_norm(inverse))
    precise = np.float64 if growth > _MOST_GROWTH * np.sqrt(len(outer.samples)) else dtype
    carried = device.put(device.put(inverse, precise) @ device.put(rows, precise), dtype)
    folds, errors, top = outer.rest.folds, [], 0
    widest = max(fold.scored.stop - fold.scored.start for fold in folds)
    corrections = device.zeros((sum(len(fold.samples) for fold in folds), widest), dtype)
    for count, group in groupby(folds, lambda fold: len(fold.samples)):
        alike = list(group)
        blocks = device.empty((len(alike), count, count), np.float64)
        for at, fold in enumerate(alike):
            lost = taken(rows, fold.samples, device).T @ taken(carried, fold.samples, device)
            blocks[at, ...] = block(fold) - device.put(lost, np.float64)
        inverses = definite_inverses(blocks, device)
        errors.append(xp.max(xp.linalg.matrix_norm(inverses)))
        for at, fold in enumerate(alike):
            own = inverses[at, ...]
            if len(fold.outweighed):
                own = own - own @ device.put(fold.outweighed).T @ device.put(fold.outweighed)
            own = add_to_diagonals(own, -1.0, device)[:, fold.scored]
            corrections[top : top + count, : own.shape[1]] = device.put(own, dtype)
            top += count
    error = np.max([growth, size * float(xp.max(xp.stack(errors)))]) * np.finfo(dtype).eps
    if not error < _MOST_ERROR:
        return None
    first = 0
    for gap in outer.rest.gaps:
        own = inverse[:, first : (first := first + gap.stop - gap.start)]
        carried[:, gap.samples] = device.put(own, dtype)
    return to_host(carried), to_host(corrections)
