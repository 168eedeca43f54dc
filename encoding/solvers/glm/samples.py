"""The samples of a batch of units, in parts that every fold and baseline treats alike."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from encoding.design.lazy import LazyDesign
from encoding.solvers.feedback import Measured, filtered
from encoding.solvers.glm.settings import GLMSettings
from encoding.solvers.noise import CountNoise, read_counts
from streams.compute.devices import Array, Device, rows_of
from streams.compute.threads import stop_if_abandoned
from streams.matrices import Flags, Indices, Values

MOST_FOLDS = 5


@dataclass(frozen=True, eq=False)
class Roles:
    """A role is what each fold does with a sample. `train` and `test` are (roles, folds)."""

    of_cell: Indices
    train: Flags
    test: Flags

    @classmethod
    def of(cls, design: LazyDesign, holds_out: bool) -> "Roles":
        """The design's folds, dealt into a few, as each costs a fit at every penalty."""
        folds = design.folds
        count = min(len(folds), MOST_FOLDS) * holds_out
        flags = np.ones((1 + 2 * count, folds.test.shape[1]), bool)
        for fold in range(count):
            flags[1 + fold] = folds.train[fold::count].all(axis=0)
            flags[1 + count + fold] = folds.test[fold::count].any(axis=0)
        roles, of_cell = np.unique(flags.T, axis=0, return_inverse=True)
        return cls(of_cell, roles[:, 1 : 1 + count], roles[:, 1 + count :])

    @property
    def everything(self) -> Flags:
        """One fold that takes all the samples."""
        return np.ones((len(self.train), 1), bool)


@dataclass(frozen=True, eq=False)
class CountPart:
    """Samples with one role and one baseline, on the device."""

    role: int
    group: int
    rows: Array
    """(samples, shared columns): the stimulus's, and then the coupling's."""
    counts: Array
    """(units, 1, samples)."""
    observed: Array | None
    """As `counts`, or None if all are."""
    history: Array | None
    """(units, bases, samples)."""


def bytes_a_sample(shared: int, units: int, history: int, itemsize: int) -> int:
    return itemsize * (shared + units * (1 + history)) + units


class CountSamples:
    """Every part of some `units`. As many as fit in `room` are held, and the rest built each time.

    Attributes
    ----------
    number, spikes, squares : Σ1, Σy and Σy², each (roles, units, baselines).
    most : Each unit's largest count.
    """

    def __init__(
        self, design: LazyDesign, settings: GLMSettings, units: slice, rows: int, room: int
    ) -> None:
        self.design, self.settings, self.units, self.rows = design, settings, units, rows
        self.device: Device = design.resources.device
        self.dtype, self.roles = design.plan.dtype, Roles.of(design, settings.holds_out)
        self.n_units, self.channels = units.stop - units.start, np.flatnonzero(design.faults == 0)
        self.layout = settings.layout(design.groups.max() + 1, design.shape[1], len(self.channels))
        shape = (3, len(self.roles.train), self.n_units, self.layout.n_baselines)
        self.number, self.spikes, self.squares = np.zeros(shape)
        self.most = np.zeros(self.n_units)
        self._held: list[CountPart] = []
        self._streamed: list[tuple[int, int, int]] = []
        each = bytes_a_sample(
            self.layout.n_shared, self.n_units, self.layout.n_history, self.dtype.itemsize
        )
        for run, start, stop in design.blocks(rows):
            self._tally(run, start, stop)
            if (room := room - each * (stop - start)) >= 0:
                self._held += self._parts(run, start, stop)
            else:
                self._streamed.append((run, start, stop))

    def __iter__(self) -> Iterator[CountPart]:
        stop_if_abandoned()
        yield from self._held
        for block in self._streamed:
            yield from self._parts(*block)

    def by_fold(self, sums: Values, folds: Flags) -> Values:
        """One of its sums over the roles that `folds` flag, as (units, folds, baselines)."""
        return np.einsum("rug,rf->ufg", sums, folds)

    def _by_role(self, run: int, start: int, stop: int) -> list[tuple[int, Indices]]:
        cells = self.design.cells[run][start:stop]
        roles = np.where(cells < 0, -1, self.roles.of_cell[cells])
        return [(r, np.flatnonzero(roles == r)) for r in np.unique(roles).tolist() if r >= 0]

    def _tally(self, run: int, start: int, stop: int) -> None:
        noise, group = CountNoise(self.settings.family.noise), self.design.groups[run]
        counts, observed = read_counts(self.design, run, start, stop, self.units, noise)
        self.most = np.maximum(self.most, counts.max(axis=0))
        for role, rows in self._by_role(run, start, stop):
            own = rows_of(counts, rows).astype(np.float64)
            self.number[role, :, group] += np.count_nonzero(rows_of(observed, rows), axis=0)
            self.spikes[role, :, group] += np.einsum("ij->j", own)
            self.squares[role, :, group] += np.einsum("ij,ij->j", own, own)

    def _parts(self, run: int, start: int, stop: int) -> Iterator[CountPart]:
        design, device, xp, settings = self.design, self.device, self.device.xp, self.settings
        if not (by_role := self._by_role(run, start, stop)):
            return
        shared, history = design.rows(run, start, stop, self.dtype), None
        if settings.coupling is not None:
            coupled = self._filtered(run, start, stop, settings.coupling, slice(None))
            shared = xp.concat([shared, xp.reshape(coupled, (stop - start, -1))], axis=1)
        if settings.history is not None:
            history = self._filtered(run, start, stop, settings.history, self.units)
        counts, observed = read_counts(design, run, start, stop, self.units)
        for role, rows in by_role:
            flags = rows_of(observed, rows)
            yield CountPart(
                role,
                int(design.groups[run]),
                rows_of(shared, rows, device),
                device.put(np.ascontiguousarray(rows_of(counts, rows).T, self.dtype)[:, None]),
                None if flags.all() else device.put(np.ascontiguousarray(flags.T)[:, None]),
                None if history is None else by_unit(rows_of(history, rows, device), device),
            )

    def _filtered(self, run: int, start: int, stop: int, basis: Values, which: slice) -> Array:
        recording = self.design.recordings[run]
        assert recording.response.values is not None
        measured = Measured(recording.response.values, recording.valid)
        channels, means = self.channels[which], self.design.level[which]
        window = measured.past(start, stop, len(basis), channels, means, self.dtype)
        return filtered(window, basis, self.device)


def by_unit(values: Array, device: Device) -> Array:
    """(samples, bases, units) as (units, bases, samples), laid out so in memory."""
    xp = device.xp
    return xp.reshape(xp.reshape(xp.permute_dims(values, (2, 1, 0)), (-1,)), values.shape[::-1])
