"""Taking whole runs out of a fit, without factorising again.

A fit to all samples leaves residuals G y, as in `leave_out`. The fit without the samples A leaves

    G′ = G − G_·A (G_AA)⁻¹ G_A·

on the others, and its own folds follow from G′ as they do from G. That is Gaussian elimination, so
it goes a run at a time, and sets of runs that begin alike share their first steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.ridge.from_samples import baseline_rows, held_out, run_edges
from encoding.solvers.ridge.leave_out import Filter, HeldOut
from encoding.solvers.ridge.problem import Problem
from streams.compute.algebra import add_to_diagonals
from streams.compute.devices import Array, Device, dtype_of
from streams.matrices import Indices, Values

# Beyond this share of rounding error, a held-out error could come out far too small.
_MOST_ERROR = 0.01


@dataclass(frozen=True, order=True)
class Gap:
    """An absent run's samples. If it `frees` a baseline, no run that is left has that one."""

    start: int
    stop: int
    frees: bool

    @property
    def samples(self) -> slice:
        return slice(self.start, self.stop)


@dataclass(frozen=True, eq=False)
class PartFold:
    """What is left of the fold `number` of all the runs: its `samples`, at `places` within it.

    `unseen` and `outweighed` are the unit rows of those baselines that `HeldOut` names so.
    """

    number: int
    samples: Indices
    places: Indices
    scored: slice
    unseen: Values
    outweighed: Values


@dataclass(frozen=True, eq=False)
class RunSet:
    """A set of `runs`, in terms of the samples and folds of all the runs."""

    runs: list[int]
    gaps: list[Gap]
    folds: list[PartFold]

    @classmethod
    def of(
        cls, whole: Problem, folds: list[HeldOut], labels: list[NDArray[Any]], runs: list[int]
    ) -> "RunSet":
        edges, groups, part = run_edges(whole), whole.groups, replace(whole, runs=runs)
        present, gaps = np.isin(whole.runs, runs), []
        for run in np.flatnonzero(~present).tolist():
            last = groups[run] not in {*groups[present], *groups[run + 1 :]}
            gaps.append(Gap(edges[run], edges[run + 1], last and whole.penalties.fit_intercept))
        kept, owner = np.flatnonzero(np.repeat(present, np.diff(edges))), np.zeros(edges[-1], int)
        for number, fold in enumerate(folds):
            owner[fold.samples[fold.scored]] = number
        baselines, own = baseline_rows(part), []
        for fold in held_out(part, labels):
            samples = kept[fold.samples]
            number = int(owner[samples[fold.scored.start]])
            order = np.argsort(folds[number].samples)
            places = order[folds[number].samples.searchsorted(samples, sorter=order)]
            rows = [baselines[each][:, fold.samples] for each in (fold.unseen, fold.outweighed)]
            rows = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in rows]
            own.append(PartFold(number, samples, places, fold.scored, *rows))
        return cls(runs, gaps, own)


class Eliminator:
    """G = c I + U diag(t) Uᵀ at one penalty, less the runs that `take_out` was last given.

    With L Lᵀ = G_AA, it holds W = L⁻¹ G_A·, so that G′ = G − WᵀW. It keeps rows of G for the next
    set of runs, in up to `room` bytes.
    """

    def __init__(
        self, vectors: Array, form: Filter, folds: list[HeldOut], room: int, device: Device
    ) -> None:
        self.vectors, self.folds, self.room, self.device = vectors, folds, room, device
        self.dtype, self.shift = dtype_of(vectors), form[0]
        self.gains = device.put(form[1], self.dtype)
        self.finest = float(np.finfo(self.dtype).eps * np.abs(form[1]).mean()) / _MOST_ERROR
        self.rows: dict[int, Array] = {}
        self.blocks: dict[int, Array] = {}
        self.steps: list[tuple[Gap, Array, Array]] = []
        """Each run that is out, with its diagonal block of L⁻¹ and its rows of W."""

    def residuals(self, responses: Array, coordinates: Array) -> Array:
        """G y, from y and Uᵀy."""
        return (coordinates * self.gains) @ self.vectors + self.shift * responses

    def _rows(self, gap: Gap) -> Array:
        if (rows := self.rows.get(gap.start)) is None:
            rows = (self.vectors[:, gap.samples].T * self.gains) @ self.vectors
            rows[:, gap.samples] += self.device.put(
                self.shift * np.eye(gap.stop - gap.start), self.dtype
            )
            if (size := rows.shape[0] * rows.shape[1] * self.dtype.itemsize) <= self.room:
                self.rows[gap.start], self.room = rows, self.room - size
        return rows

    def _block(self, fold: PartFold) -> Array:
        device, xp = self.device, self.device.xp
        if (block := self.blocks.get(fold.number)) is None:
            own = xp.take(self.vectors, device.put(self.folds[fold.number].samples), axis=1)
            block = device.put((own.T * self.gains) @ own, np.float64)
            block = self.blocks[fold.number] = add_to_diagonals(block, self.shift, device)
        if np.array_equal(fold.places, np.arange(block.shape[0])):
            return block
        places = device.put(fold.places)
        return xp.take(xp.take(block, places, axis=0), places, axis=1)

    def take_out(self, gaps: Sequence[Gap]) -> None:
        """Raises LinAlgError if rounding leaves too little of G at this penalty."""
        device, xp = self.device, self.device.xp
        while [gap for gap, _, _ in self.steps] != gaps[: len(self.steps)]:
            self.steps.pop()
        for gap in gaps[len(self.steps) :]:
            rows = self._rows(gap)
            for _, _, earlier in self.steps:
                rows = rows - earlier[:, gap.samples].T @ earlier
            # A baseline with no sample left makes G_AA singular, and may be given any value.
            pivot = device.put(rows[:, gap.samples], np.float64) + gap.frees / rows.shape[0]
            with device.checked():
                inverse = device.put(xp.linalg.inv(xp.linalg.cholesky(pivot)), self.dtype)
            self._check(xp.max(xp.vecdot(inverse, inverse)))
            self.steps.append((gap, inverse, inverse @ rows))

    def _check(self, amplified: Array) -> None:
        if not float(amplified) * self.finest < 1:
            raise np.linalg.LinAlgError

    def held_out_loss(self, pattern: RunSet, responses: Array, residuals: Array) -> Array:
        """Of targets with these `residuals` G y, on the folds of a pattern whose runs are out."""
        device, xp = self.device, self.device.xp
        taken = xp.concat([rows for _, _, rows in self.steps])
        # The last row is noise, whose growth measures how near a fold's block is to singular.
        probe = np.random.default_rng(0).standard_normal((1, taken.shape[1]))
        left = device.put(residuals - (responses @ taken.T) @ taken, np.float64)
        left = xp.concat([left, device.put(probe)])
        losses = device.zeros((left.shape[0],), np.float64)
        for fold in pattern.folds:
            samples = device.put(fold.samples)
            own = xp.take(taken, samples, axis=1)
            block = self._block(fold) - device.put(own.T @ own, np.float64)
            if len(fold.unseen):
                block += device.put(fold.unseen).T @ device.put(fold.unseen)
            with device.checked():
                errors = xp.linalg.solve(block, xp.take(left, samples, axis=1).T).T
            if len(fold.outweighed):
                errors -= errors @ device.put(fold.outweighed).T @ device.put(fold.outweighed)
            losses += xp.vecdot(errors[:, fold.scored], errors[:, fold.scored])
        self._check(xp.sqrt(losses[-1] / len(pattern.folds)))
        return losses[:-1]

    def filled(self, responses: Array) -> Array:
        """With the runs that are out as the others predict them.

        A fit to these leaves no residual on those runs, and so is the fit to the others.
        """
        missed = self.device.zeros(responses.shape, self.dtype)
        for gap, inverse, rows in reversed(self.steps):
            missed[:, gap.samples] = ((responses - missed) @ rows.T) @ inverse
        return responses - missed
