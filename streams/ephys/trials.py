"""Trials: windows after each onset, grouped by what was shown."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streams.channels import Columns
from streams.clock import Clock, exact
from streams.ephys.counts import CountSource, UnitTimes, count
from streams.ephys.factors import (
    Factors,
    as_events,
    combined,
    factor,
    is_trial_table,
    naming,
    onsets_and_factors,
)
from streams.errors import InputError, first_true
from streams.events import EventTable
from streams.frames import Listeners
from streams.run import Run
from streams.signals.bins import Bins
from streams.sources import ArraySource, DerivedSource, Origins, Source, spans
from streams.stream import Stream

# A window that reaches further from its onset than this, in seconds, was typed in milliseconds.
_FURTHEST = 30.0
Showing = Stream | EventTable | str | Sequence[str]
"""Images, or factors as `read_factors` gives them or by their names."""
_WHOLE = re.compile(r"(0|[1-9][0-9]{0,14})(\.0*)?")


@dataclass(frozen=True, eq=False)
class PSTH:
    """`rates` and their standard `errors` over trials are (stimuli, bins, units), in spikes/s."""

    rates: NDArray[np.float64]
    errors: NDArray[np.float64]
    times: NDArray[np.float64]
    """The middle of each bin, in seconds from onset."""
    stimuli: NDArray[Any]
    units: Columns


@dataclass(frozen=True, eq=False, repr=False)
class Trials:
    """Trials in the order given. Windows are [first, last) seconds from each onset."""

    spikes: UnitTimes
    onsets: NDArray[np.float64]
    shown: NDArray[Any]
    """Each trial's stimulus: a label, or the number of an image."""
    factors: Factors = field(default_factory=dict)
    """The other columns of their table, as text."""

    def __len__(self) -> int:
        return len(self.onsets)

    def __repr__(self) -> str:
        return f"Trials({len(self)} of {len(self.stimuli)} stimuli, {self.spikes!r})"

    def __getitem__(self, trials: Any) -> "Trials":
        """Some trials, by a slice, their numbers, or a flag for each."""
        some = make_trials(self.spikes, self.onsets[trials], self.shown[trials])
        factors = {name: np.atleast_1d(each[trials]) for name, each in self.factors.items()}
        return replace(some, factors=factors)

    def by(self, *factors: str) -> "Trials":
        """The same trials, grouped by each combination of some `factors`."""
        levels = combined(self.factors, factors) if factors else np.zeros(len(self), int)
        return replace(self, shown=as_labels(levels))

    @property
    def stimuli(self) -> NDArray[Any]:
        """The distinct stimuli, in the order that results list them."""
        return np.unique(self.shown)

    def counts(self, first: float, last: float) -> Stream:
        """(trials, units) counts in a window, such as (0.07, 0.17)."""
        return self._count(self.onsets, np.array(self._window(first, last), float))

    def rates(self, first: float, last: float) -> NDArray[np.float64]:
        """(repeats, stimuli, units) spikes/s in a window, with NaN for repeats that are missing."""
        return stack_repeats(self.counts(first, last).read(), self.shown) / (last - first)

    def psth(self, first: float, last: float, width: float = 0.01) -> PSTH:
        """The mean rate in bins of `width` seconds, for each stimulus."""
        edges = self.edges(first, last, width)
        stimuli, which = np.unique(self.shown, return_inverse=True)
        shape = (len(edges) - 1, len(self.spikes.names))
        seen, total, squares = np.zeros((3, len(stimuli), *shape))
        order = np.argsort(self.onsets)
        stream = self._count(self.onsets[order], edges)
        for low, high in spans(0, len(self), max(1, stream.block // shape[0])):
            block = stream.read(low * shape[0], high * shape[0]).reshape(-1, *shape)
            for stimulus, counts in zip(which[order[low:high]], block, strict=True):
                seen[stimulus] += np.isfinite(counts)
                total[stimulus] += (rates := np.nan_to_num(counts) / float(width))
                squares[stimulus] += rates**2
        with np.errstate(invalid="ignore", divide="ignore"):
            mean = total / seen
            errors = np.sqrt(np.maximum(squares / seen - mean**2, 0) / (seen - 1))
        return PSTH(mean, errors, edges[:-1] + float(width) / 2, stimuli, self.spikes.units)

    def edges(self, first: float, last: float, width: float) -> NDArray[np.float64]:
        """Of the whole bins of `width` seconds in a window, in seconds from onset."""
        (begin, end), step = self._window(first, last), exact(width, "width")
        if not 0 < step <= end - begin:
            raise InputError(f"no bin of {width!r} s fits from {first:g} to {last:g} s")
        return np.asarray(float(begin) + float(step) * np.arange((end - begin) // step + 1))

    def run(
        self,
        images: Showing | Mapping[str, Showing],
        first: float,
        last: float,
        labels: Mapping[str, Any] | None = None,
        *,
        average: bool = False,
        width: float | None = None,
    ) -> Run:
        """One row a trial: what was shown, and the counts in the window.

        Parameters
        ----------
        images : Stream, names of factors, or a mapping of those by feature space
            For a Stream, the trials' stimuli must be its row numbers, from 0. Factors are for
            `Events()`, which makes a column of each level. "object:position" is an interaction.
        average : bool
            One row for each stimulus, holding its mean count.
        width : float
            Count in bins of this many seconds. There is then a channel for each unit at each time
            after onset, so one fit gives a model for each time. See `scores_over_time`.
        """
        named = dict(images) if isinstance(images, Mapping) else {"": images}
        rate = next((each.rate for each in named.values() if isinstance(each, Stream)), Fraction(1))
        counts = self.counts(first, last) if width is None else self._by_time(first, last, width)
        counts, valid, rows = replace(counts, rate=rate), None, np.arange(len(self))
        if average or counts.dtype.kind == "f":
            values = counts.read()
            if average:
                values = mean_of_repeats(stack_repeats(values, self.shown))
                rows = np.unique(self.shown, return_index=True)[1]
            valid = np.isfinite(values).any(axis=1)
            seconds = float(last - first if width is None else width)
            counts = replace(counts, source=_Counted(values, counts.name, seconds))
        made = {id(each): self._stimulus(each, rows, rate) for each in named.values()}
        stimuli = {name: made[id(each)] for name, each in named.items()}
        return Run(
            stimuli if isinstance(images, Mapping) else stimuli[""], counts, labels, valid=valid
        )

    def _stimulus(
        self, given: Showing, rows: NDArray[np.intp], rate: Fraction
    ) -> Stream | EventTable:
        """What the trials at `rows` show, one to a sample."""
        if isinstance(given, Stream):
            shown = self.shown
            if shown.dtype.kind not in "iu" or shown.min() < 0 or shown.max() >= len(given):
                raise InputError(
                    f"the trials' stimuli run from {self.stimuli[0]} to {self.stimuli[-1]}, but "
                    f"must be row numbers of {given.name}, from 0 to {len(given) - 1}"
                )
            picked = _Picked(given.source, shown[rows])
            return replace(given, source=picked, rate=rate, start=Fraction(0))
        events = given if isinstance(given, EventTable) else as_events(self.factors, given)
        each = len(events) // len(self)
        if not each or not np.array_equal(events.onset, np.arange(len(self)).repeat(each)):
            raise InputError(
                f"{events.name} does not have a row for each of the {len(self)} trials; name "
                "the `factors` of the table of trials"
            )
        levels = events.type.reshape(len(self), each)
        if len(rows) < len(self):
            usual = levels[rows][np.searchsorted(self.stimuli, self.shown)]
            if (at := first_true((levels != usual).any(axis=1))) is not None:
                raise InputError(
                    f"trial {at} has other factors than the first trial of its stimulus, so they "
                    "cannot be averaged; group the trials `by` those factors"
                )
        onsets = np.arange(len(rows)).repeat(each) / float(rate)
        return EventTable(onsets, float(1 / rate), levels[rows].ravel(), name=events.name)

    def _by_time(self, first: float, last: float, width: float) -> Stream:
        """(trials, times x units), in which the unit varies fastest."""
        edges, units = self.edges(first, last, width), self.spikes.units
        middles = np.round((edges[:-1] + edges[1:]) / 2, 9)
        unit, time = np.tile(self.spikes.names, len(middles)), middles.repeat(len(units))
        name = np.array([f"{u} at {t:g} s" for u, t in zip(unit, time, strict=True)])
        described = {
            "name": name,
            "unit": unit,
            "time": time,
            "width": np.full(len(time), float(width)),
        }
        channels = replace(units, count=len(name), properties=described)
        source = _SideBySide(self._count(self.onsets, edges).source, len(middles))
        return Stream(source, Fraction(1), channels=channels, kind="counts")

    def _window(self, first: float, last: float) -> tuple[Fraction, Fraction]:
        begin, end = exact(first, "a window's start"), exact(last, "a window's end")
        onsets = np.unique(self.onsets)
        spacing = np.median(np.diff(onsets)) if len(onsets) > 1 else np.inf
        if begin >= end or max(-first, last) > max(_FURTHEST, 3 * spacing):
            raise InputError(
                f"a window runs from its start to its end in seconds after onset, such as "
                f"(0.07, 0.17), and not ({first:g}, {last:g})"
            )
        return begin, end

    def _count(self, onsets: NDArray[np.float64], edges: NDArray[np.float64]) -> Stream:
        times = onsets[:, None] + edges
        bins = Bins(times[:, :-1].ravel(), times[:, 1:].ravel())
        return count(self.spikes, bins, Clock(Fraction(1), Fraction(0), len(bins)), "the trials")


def trial_seconds(response: Stream) -> float | None:
    """How long each count took, if the rows are trials. Their rate then says nothing of time."""
    source = response.source
    while isinstance(source, DerivedSource):
        source = source.parent
    if isinstance(source, CountSource) and type(source.bins) is Bins:
        return round(source.bins.width, 9)
    return round(source.seconds, 9) if isinstance(source, _Counted) else None


def make_trials(spikes: UnitTimes, onsets: Any, stimuli: ArrayLike | None) -> Trials:
    factors: Factors = {}
    if isinstance(onsets, EventTable):
        if stimuli is not None:
            raise InputError(f"{onsets.name} names its own stimuli; leave out `stimuli`")
        stimuli, onsets = onsets.type, onsets.onset
    elif is_trial_table(onsets):
        table, (onsets, factors) = onsets, onsets_and_factors(onsets)
        names = [] if stimuli is None else np.atleast_1d(stimuli).tolist()
        with naming(table):
            if stimuli is None and "image" in map(str.casefold, factors):
                stimuli = factor(factors, "image")
            elif names and (len(names) != len(onsets) or names[0] in factors):
                stimuli = combined(factors, list(map(str, names)))
    times = np.array(onsets, np.float64).ravel()
    if not len(times):
        raise InputError("there are no trials: `onsets` is empty")
    if (at := first_true(~np.isfinite(times))) is not None:
        raise InputError(f"trial {at} has onset {times[at]}; leave that trial out")
    shown = np.zeros(len(times), int) if stimuli is None else _labels(stimuli, len(times))
    return Trials(spikes, times, shown, factors)


def stack_repeats(values: ArrayLike, stimuli: ArrayLike) -> NDArray[np.float64]:
    """(trials, ...) values as (repeats, stimuli, ...), padded with NaN.

    Stimuli are in sorted order, and the repeats of each in the order of their trials.
    """
    rows = np.atleast_1d(np.asarray(values, np.float64))
    _, which, counts = np.unique(_labels(stimuli, len(rows)), False, True, True)
    order = np.argsort(which, kind="stable")
    repeat = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    stacked = np.full((counts.max(initial=0), len(counts), *rows.shape[1:]), np.nan)
    stacked[repeat, which[order]] = rows[order]
    return stacked


def mean_of_repeats(repeats: NDArray[Any]) -> NDArray[np.float64]:
    """The mean along the first axis of what is there, and NaN where nothing is."""
    count = np.isfinite(repeats).sum(axis=0)
    return np.asarray(np.nansum(repeats, axis=0, dtype=float) / np.where(count, count, np.nan))


def _labels(stimuli: ArrayLike, count: int) -> NDArray[Any]:
    labels = np.asarray(stimuli)
    if labels.size != count or labels.ndim > 2:
        raise InputError(f"there are {count} trials, but `stimuli` has shape {labels.shape}")
    labels = labels.ravel()
    if (at := first_true(labels != labels)) is not None:
        raise InputError(f"trial {at} has NaN for a stimulus; leave that trial out")
    return as_labels(labels)


def as_labels(labels: NDArray[Any]) -> NDArray[Any]:
    """Whole numbers as integers, even if a table held them as text, so that 10 comes after 2."""
    if labels.dtype.kind in "OUT":
        labels = np.array([str(label) for label in labels])
        plain = all(_WHOLE.fullmatch(text) for text in np.unique(labels))
        return labels.astype(float).astype(int) if plain else labels
    return labels.astype(int) if labels.dtype.kind == "f" and not (labels % 1).any() else labels


class _Counted(ArraySource):
    """Trials' counts, or their means, in a window of so many `seconds`."""

    def __init__(self, values: NDArray[Any], name: str, seconds: float) -> None:
        super().__init__(values, name)
        self.seconds = seconds


class _Picked(DerivedSource):
    """Rows of another source, in any order and as often as they are wanted."""

    def __init__(self, parent: Source, rows: NDArray[Any]) -> None:
        self.rows, self.listeners = rows.astype(np.int64), Listeners()
        super().__init__(parent, (len(rows), *parent.shape[1:]), parent.dtype, ("rows", self.rows))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        rows, places = np.unique(self.rows[start:stop], return_inverse=True)
        values = self.parent.pick(rows)[places].reshape(-1, *self.shape[1:])
        self.listeners.tell(start, values)
        return values

    def origins(self, start: int, stop: int) -> Origins:
        return iter(())  # they lie all over the parent


class _SideBySide(DerivedSource):
    """Each `count` consecutive rows of another source as one row."""

    def __init__(self, parent: Source, count: int) -> None:
        shape = (parent.shape[0] // count, count * parent.shape[1])
        super().__init__(parent, shape, parent.dtype, ("side by side", count))
        self.count = count

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.parent.read(start * self.count, stop * self.count).reshape(stop - start, -1)
