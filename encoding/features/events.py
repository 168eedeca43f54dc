"""Events as features: one column a type."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.checks import distinct_names, require_events
from streams.channels import Columns
from streams.clock import Clock, Number, exact_rate
from streams.compute.devices import Device
from streams.errors import InputError, listed
from streams.events import EventTable
from streams.sources import Source, gather
from streams.storage.fingerprints import fingerprint
from streams.storage.records import storable
from streams.stream import Stream

# In samples. A time this close to a border is on it: 0.3 s at 10 Hz is not 2.9999999999999996.
_BORDER = 1e-6
# A table whose middle event comes this many run lengths late is not in seconds.
_FAR_TOO_LATE = 50


@storable("events")
@dataclass(frozen=True)
class Events(FeatureSpace):
    """One column an event type: the share of each sample that its events cover, times amplitude.

    An impulse (duration zero) adds its amplitude to the sample in which it falls. Events that
    overlap add up.

    Parameters
    ----------
    types : sequence of str, optional
        The types to use, in this order; any others are ignored. By default, all the types in the
        training runs, sorted, and a type first met later is an error.
    """

    types: Sequence[str] | None = None
    learnt: bool = field(default=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if self.types is not None:
            object.__setattr__(self, "types", distinct_names(self.types, "Events: types"))

    @property
    def categorical(self) -> bool:
        return True

    def learn(self, stimuli: Sequence[Stimulus]) -> Self:
        found = sorted({name for stimulus in stimuli for name in _table(stimulus).types})
        if not found:
            raise InputError("the training runs hold no events; check their event tables")
        if self.types is None or self.learnt:
            # Single letters are stimuli in their own right; longer twins are nearly always a slip.
            spelt: dict[str, str] = {}
            for name in found:
                if len(name) > 1 and (twin := spelt.setdefault(name.casefold(), name)) != name:
                    raise InputError(
                        f"the event types {twin!r} and {name!r} differ only in letter case; spell "
                        "them alike, or list both in Events(types=[...])"
                    )
            return replace(self, types=found, learnt=True)
        if missing := [name for name in self.types if name not in found]:
            raise InputError(
                f"Events: no training run has an event of type {listed(missing, 12)}; "
                f"choose types among {listed(found, 12)}"
            )
        return self

    def __call__(
        self, stimulus: Stimulus, *, device: str | Device = "auto", rate: Number | str = 10
    ) -> Stream:
        """The columns at `rate` Hz, from time zero (or any earlier event) to the last event."""
        table, hertz = _table(stimulus), exact_rate(rate)
        begins, ends = _extents(table, Clock(hertz, Fraction(0), 1))
        first, last = math.floor(begins.min(initial=0)), math.ceil(ends.max(initial=1))
        return self._columns(table, Clock(hertz, first / hertz, last - first))

    def on_clock(self, stimulus: Stimulus, clock: Clock, device: Device) -> Stream:
        table = _table(stimulus)
        check_overlap(table, clock)
        return self._columns(table, clock)

    def _columns(self, table: EventTable, clock: Clock) -> Stream:
        types = tuple(self.types or table.types)
        if not types:
            raise InputError(f"{table.name} holds no events; list the columns with types=[...]")
        if self.learnt and (unknown := sorted(set(table.types) - set(types))):
            raise InputError(
                f"{table.name} has events of type {listed(unknown, 12)}, which no training run "
                f"had; to ignore them, fit with Events(types=[...]) among {listed(types, 12)}"
            )
        return Stream(
            _Coverage(table, types, clock), clock.rate, clock.start, Columns.of(name=types)
        )


class _Coverage(Source):
    def __init__(self, table: EventTable, types: tuple[str, ...], clock: Clock) -> None:
        self.name, self.dtype = table.name, np.dtype(np.float32)
        self.shape = (clock.length, len(types))
        used = np.isin(table.type, types)
        order = np.argsort(types)
        self.columns = order[np.searchsorted(types, table.type[used], sorter=order)]
        self.begins, self.ends = (edge[used] for edge in _extents(table, clock))
        self.amplitudes = table.amplitude[used]
        # Sorted, unlike the edges themselves, so that a block's events are found by bisection.
        self.earliest_begin = np.minimum.accumulate(self.begins[::-1])[::-1].copy()
        self.latest_end = np.maximum.accumulate(self.ends)

    @property
    def block(self) -> int:
        return min(super().block, 2**16)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return gather(self._compute, start, stop, self.block)

    def _compute(self, start: int, stop: int) -> NDArray[Any]:
        near = np.arange(
            self.latest_end.searchsorted(start), self.earliest_begin.searchsorted(stop)
        )
        first = np.floor(np.clip(self.begins[near], start, stop)).astype(int)
        counts = np.ceil(np.clip(self.ends[near], start, stop)).astype(int) - first
        # One entry for each sample that each event touches.
        event = np.repeat(near, counts)
        sample = np.arange(len(event)) + np.repeat(first - (counts.cumsum() - counts), counts)
        share = np.minimum(self.ends[event], sample + 1) - np.maximum(self.begins[event], sample)
        width = self.shape[1]
        cell = (sample - start) * width + self.columns[event]
        total = np.bincount(cell, share * self.amplitudes[event], (stop - start) * width)
        return total.reshape(-1, width).astype(self.dtype)

    def fingerprint(self) -> str:
        return fingerprint(self.shape, self.columns, self.begins, self.ends, self.amplitudes)


def _extents(table: EventTable, clock: Clock) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where events begin and end, in samples. An impulse fills the sample in which it falls."""
    onsets = table.onset - float(clock.start)
    edges = np.stack([onsets, onsets + table.duration]) * float(clock.rate)
    begins, ends = np.where(np.abs(edges - edges.round()) < _BORDER, edges.round(), edges)
    impulse = table.duration == 0
    return np.where(impulse, np.floor(begins), begins), np.where(impulse, np.floor(ends) + 1, ends)


def check_overlap(table: EventTable, clock: Clock) -> None:
    """Refuse a table that is plainly on another clock. Some events may lie outside a run."""
    if not len(table):
        return
    begins, ends = _extents(table, clock)
    apart = begins.min() >= clock.length or ends.max() <= 0
    if apart or table.onset[len(table) // 2] > _FAR_TOO_LATE * float(clock.stop) > 0:
        raise InputError(
            f"{table.name}: the events span {table.onset[0]:g} to {table.stop:g} s, but the run "
            f"{float(clock.start):g} to {float(clock.stop):g} s; give onsets and durations in "
            "seconds (not milliseconds), on the response's clock"
        )


def _table(stimulus: Any) -> EventTable:
    return require_events(stimulus, "Events needs a table of events, as read_events gives")
