"""Spikes: the spike times of named units, and the streams and runs that are made of them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streams.channels import Columns
from streams.clock import Clock, Number, exact, exact_rate
from streams.ephys.bins import ROUNDING, Bins, CountSource, EvenBins
from streams.ephys.frames import FrameTimes
from streams.ephys.store import Batch, RaggedCodes, SpikeStore
from streams.ephys.trials import Trials
from streams.errors import InputError, listed
from streams.events import EventTable
from streams.files import PathLike
from streams.io.frame_times import read_frame_times
from streams.run import Run
from streams.sources import ArraySource, MappedSource
from streams.stream import Stream

if TYPE_CHECKING:
    import pandas as pd

Span = tuple[float, float]
SETTLE = 0.3

# No neuron's median interval is outside these, in seconds, but one in milliseconds or minutes is.
_PLAUSIBLE_INTERVALS = (4e-4, 4.0)
# A fast unit's milliseconds look like a slow one's seconds, but for lasting over a day.
_DOUBTFUL_INTERVAL, _DAY = 0.5, 86_400
# Where the recording's span is not known, a silence at its end is believed up to the longer of:
_QUIET_SECONDS, _QUIET_SPIKES = 5.0, 20


@dataclass(frozen=True, eq=False, repr=False)
class Spikes:
    """Spike times in seconds, from `read_spikes`, `detect_spikes` or `Spikes.from_times`.

    Times that are in a file stay there, and are read as they are binned.
    """

    store: SpikeStore
    codes: NDArray[np.int64]
    """Each unit's code in the store."""
    names: tuple[str, ...]
    name: str = "spikes"
    span: Span | None = None
    """When the recording started and stopped, if that is known."""
    properties: dict[str, NDArray[Any]] = field(default_factory=dict)
    observed: tuple[NDArray[np.float64] | None, ...] = ()
    """For each unit, the (n, 2) intervals in which it was held, or None if it always was."""

    def __post_init__(self) -> None:
        if not self.names:
            raise InputError(f"{self.name} has no units")
        for name in [name for name in set(self.names) if self.names.count(name) > 1][:1]:
            raise InputError(f"{self.name} has several units named {name!r}; rename them")
        if self.span is not None and not self.span[0] < self.span[1]:
            raise InputError(f"span must be (start, stop) in seconds, not {self.span!r}")

    @classmethod
    def from_times(
        cls,
        times: Any,
        units: ArrayLike | None = None,
        *,
        sample_rate: float | None = None,
        span: Span | None = None,
        name: str = "spikes",
    ) -> "Spikes":
        """Spikes from arrays, in any order.

        Parameters
        ----------
        times : mapping of arrays by unit, list of arrays, or one array
        units : array
            With one array of times, the unit of each spike.
        sample_rate : float
            How many units of `times` make a second: 1000 for milliseconds. By default they are
            seconds, and are refused if they do not look it.
        span : (float, float)
            When the recording started and stopped. By default the spikes themselves show it.
        """
        if units is not None:
            flat, labels = _flat_times(times, name), np.asarray(units).ravel()
            if len(labels) != len(flat):
                raise InputError(f"{name} has {len(flat)} times, but {len(labels)} units for them")
            if (labels != labels).any():
                raise InputError(f"{name}: some spikes have NaN for a unit; remove them")
            distinct, codes = np.unique(labels, return_inverse=True)
            keys = list(distinct)
            coded: Any = ArraySource(codes.astype(np.int32))
        else:
            if isinstance(times, np.ndarray) and times.dtype == object:  # a MATLAB cell array
                times = list(np.atleast_1d(times.squeeze()))
            if not isinstance(times, Mapping):
                several = isinstance(times, list | tuple) and any(np.ndim(t) for t in times[:1])
                times = dict(enumerate(times if several else [times]))
            trains = [_flat_times(train, f"{name}, unit {key}") for key, train in times.items()]
            if not trains:
                raise InputError(f"{name} has no units")
            keys, flat = list(times), trains[0] if len(trains) == 1 else np.concatenate(trains)
            coded = RaggedCodes(np.cumsum([len(train) for train in trains]))
        source = (MappedSource if MappedSource.accepts(flat) else ArraySource)(flat, name)
        store = SpikeStore.scan(
            source, coded, float(exact_rate(1 if sample_rate is None else sample_rate))
        )
        spikes = cls(store, np.arange(len(keys)), tuple(map(unit_name, keys)), name, span)
        return spikes if sample_rate else spikes.checked_for_seconds()

    def checked_for_seconds(self) -> "Spikes":
        """These spikes, unless their intervals show that the times are in some other unit."""
        interval = self.store.usual_interval
        length = np.ptp(self.store.zones) if len(self.store.zones) else 0
        longest = _DOUBTFUL_INTERVAL if length > _DAY else _PLAUSIBLE_INTERVALS[1]
        if interval < _PLAUSIBLE_INTERVALS[0] or interval > longest:
            raise InputError(
                f"{self.name}: a unit's spikes are typically {interval:.3g} s apart, over "
                f"{length:.3g} s, so the times do not look like seconds. Pass sample_rate=1000 for "
                "milliseconds, the sampling rate in Hz for samples, or sample_rate=1 if they are "
                "seconds after all"
            )
        return self

    def __repr__(self) -> str:
        silent = f", {len(self.silent)} silent" if self.silent else ""
        return f"Spikes({self.name!r}, {self.totals.sum():,} of {len(self.names)} units{silent})"

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __getitem__(self, unit: str | int) -> NDArray[np.float64]:
        """One unit's times, in order. A number is a name too, and never a position."""
        batches = self.select([unit]).between(-np.inf, np.inf)
        return np.sort(np.concatenate([np.zeros(0), *(times for times, _ in batches)]))

    @property
    def units(self) -> Columns:
        # Only names: a sorter's labels and measures change by day, and the units do not.
        return Columns.of(name=list(self.names))

    @cached_property
    def _columns(self) -> NDArray[np.intp]:
        places = {code: column for column, code in enumerate(self.codes.tolist())}
        return np.array([places.get(code, -1) for code in self.store.known.tolist()], np.intp)

    @property
    def totals(self) -> NDArray[np.int64]:
        totals = np.zeros(len(self.names), np.int64)
        totals[self._columns[self._columns >= 0]] = self.store.totals[self._columns >= 0]
        return totals

    @property
    def silent(self) -> list[str]:
        """The units that never fire."""
        return [self.names[at] for at in np.flatnonzero(self.totals == 0)]

    def between(self, start: float, stop: float) -> Iterator[Batch]:
        """(times, columns) of the spikes in [start, stop), in batches and in no order."""
        return self.store.between(start, stop, self._columns)

    def select(self, units: Sequence[str | int] | NDArray[Any]) -> "Spikes":
        """Some units, by name and in that order, or by a flag for each."""
        wanted = np.atleast_1d(units)
        if wanted.dtype == bool and wanted.shape == (len(self.names),):
            places = np.flatnonzero(wanted).tolist()
        else:
            names = list(map(unit_name, wanted))
            for name in [name for name in names if name not in self.names][:1]:
                raise InputError(f"{self.name} has no unit {name!r}; it has {listed(self.names)}")
            places = list(map(self.names.index, names))
        return replace(
            self,
            codes=self.codes[places],
            names=tuple(self.names[at] for at in places),
            properties={key: values[places] for key, values in self.properties.items()},
            observed=tuple(self.observed[at] for at in places) if self.observed else (),
        )

    def with_units(self, units: Sequence[str | int]) -> "Spikes":
        """As `select`, but a unit that is not here was never observed, and so counts as NaN."""
        names = list(map(unit_name, units))
        absent = [name for name in names if name not in self.names]
        if not 0 < len(absent) < len(names):
            return self.select(names)
        return replace(
            self,
            codes=np.r_[self.codes, -1 - np.arange(len(absent))],
            names=(*self.names, *absent),
            properties={},
            observed=(
                *(self.observed or [None] * len(self.names)),
                *[np.zeros((0, 2))] * len(absent),
            ),
        ).select(names)

    def census(self, start: float = -np.inf, stop: float = np.inf) -> "pd.DataFrame":
        """One row a unit: its spikes `before`, `inside` and `after` a run, and a `status`.

        The status is "active", "silent", or "outside" if it fires only at other times.
        """
        import pandas as pd

        before, inside = np.zeros((2, len(self.names)), np.int64)
        for times, units in self.between(-np.inf, stop - ROUNDING):
            early = times < start - ROUNDING
            before += np.bincount(units[early], minlength=len(before))
            inside += np.bincount(units[~early], minlength=len(inside))
        status = np.select([inside > 0, self.totals > 0], ["active", "outside"], "silent")
        counts = {"before": before, "inside": inside, "after": self.totals - before - inside}
        index = pd.Index(self.names, name="unit")
        return pd.DataFrame(self.properties | counts | {"status": status}, index=index)

    def bin(
        self, rate: Number | str, start: Number | None = None, stop: Number | None = None
    ) -> Stream:
        """Counts in even bins, `rate` a second. By default they cover the whole recording."""
        hertz, (first, last) = exact_rate(rate), self._extent()
        begin = exact(start, "start") if start is not None else exact(first) * hertz // 1 / hertz
        if stop is not None:
            length = (exact(stop, "stop") - begin) * hertz // 1
        else:
            # A last bin that the recording stopped in would count too few.
            length = (exact(last) - begin) * hertz // 1
            length += self.span is None and not self._held
        if length < 1:
            raise InputError(
                f"{self.name}: no bin of {float(1 / hertz):g} s fits from {float(begin):g} to "
                f"{float(last if stop is None else stop):g} s"
            )
        clock = Clock(hertz, begin, length)
        return self.count(EvenBins(clock), clock, "the bins")

    def bin_frames(self, stimulus: Stream, frame_times: ArrayLike | PathLike) -> Stream:
        """Counts with one bin for each frame, on the stimulus's clock. See `run`."""
        bins = FrameTimes.of(stimulus, frame_times).bins
        return self.count(bins, stimulus.clock, f"the frames of {stimulus.name}")

    def run(
        self,
        stimulus: Stream | Mapping[str, Stream],
        frame_times: ArrayLike | PathLike,
        labels: Mapping[str, Any] | None = None,
        *,
        settle: float = SETTLE,
    ) -> Run:
        """The stimulus and its counts, with one bin a frame and dropped frames marked invalid.

        Parameters
        ----------
        stimulus : Stream, or a mapping of them
            The frame times are those of the first.
        frame_times : array, float or path
            When each frame appeared, in seconds on the recording's clock, or NaN if it was
            skipped. One number is the first frame's time, and corrects no drift. A path is a file
            of the times: an array, or a table with one column or one named `time`.
        settle : float
            Seconds to leave out after a frame that was skipped, held or cut short, as the
            response still remembers it. It should be no less than the longest lag.
        """
        shown = next(iter(stimulus.values())) if isinstance(stimulus, Mapping) else stimulus
        counts = self.bin_frames(shown, frame_times)
        assert isinstance(counts.source, CountSource)
        valid = FrameTimes.of(shown, frame_times).valid(settle) & counts.source.observed()
        return Run(stimulus, counts, labels, valid=valid)

    def repeats(
        self, clip: Stream, frame_times: Sequence[ArrayLike | PathLike], *, settle: float = SETTLE
    ) -> NDArray[np.float32]:
        """(repeats, frames, units) counts for a clip, given the frame times of each showing.

        Gaps are NaN: what `run` would mark invalid, and the rest of a showing that was cut short.
        """
        counts = np.full((len(frame_times), len(clip), len(self.names)), np.nan, np.float32)
        for repeat, given in zip(counts, frame_times, strict=True):
            times = read_frame_times(given) if isinstance(given, str | os.PathLike) else given
            shown = clip[: np.size(times)] if np.ndim(times) else clip
            valid = FrameTimes.of(shown, times).valid(settle)
            repeat[: len(shown)][valid] = self.bin_frames(shown, times).read()[valid]
        return counts

    def trials(self, onsets: ArrayLike | EventTable, stimuli: ArrayLike | None = None) -> Trials:
        """Trials that begin at `onsets`, in seconds, each showing one of `stimuli`."""
        return Trials.of(self, onsets, stimuli)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write an HDF5 file that `read_spikes` opens."""
        from streams.io.spikes_saved import write_spikes

        batches = self.between(-np.inf, np.inf)
        write_spikes(
            path, batches, self.names, self.span, self.properties, self.observed, overwrite
        )

    def count(self, bins: Bins | EvenBins, clock: Clock, what: str) -> Stream:
        """Counts in any bins, which the recording must cover, as the samples of `clock`."""
        self._require_covered(bins, what)
        return Stream(CountSource(self, bins), clock.rate, clock.start, self.units, "counts")

    @property
    def _held(self) -> list[NDArray[np.float64]]:
        return [each for each in self.observed if each is not None and len(each)]

    def _extent(self) -> Span:
        if self.span is not None:
            return self.span
        if held := self._held:
            return min(each[0, 0] for each in held), max(each[-1, 1] for each in held)
        if not len(self.store.zones):
            raise InputError(
                f"{self.name} holds no spikes, so nothing shows when it was recorded; pass "
                "span=(start, stop) if the units really were silent"
            )
        return float(self.store.zones.min()), float(self.store.zones.max())

    def _require_covered(self, bins: Bins | EvenBins, what: str) -> None:
        """Time that was not recorded must not pass for silence."""
        (start, stop), (first, last) = bins.extent, self._extent()
        starts, stops = bins.edges(0, 1)
        if self.span is not None:
            slack, known, advice = 1e-6, "was recorded", "leave out what was not recorded"
        elif self._held:  # bins beyond a unit's intervals are NaN
            slack, known, advice = np.inf, "was observed", "leave out what was not recorded"
        else:
            quiet = _QUIET_SPIKES * (last - first) / max(1, self.store.totals.sum())
            slack, known = max(_QUIET_SECONDS, quiet, stops[0] - starts[0]), "has spikes"
            advice = "leave out what was not recorded, or pass span= if the units were silent"
        if start < first - slack or stop > last + slack or start > last or stop <= first:
            raise InputError(
                f"{self.name} {known} from {first:.7g} to {last:.7g} s, but {what} run from "
                f"{start:.7g} to {stop:.7g} s. Check that both are in seconds and on one clock; "
                + advice
            )


def unit_name(key: Any) -> str:
    """Unit 7 has one name, whether it was stored as 7, 7.0 or "7"."""
    return str(int(key) if isinstance(key, float | np.floating) and key.is_integer() else key)


def _flat_times(times: Any, where: str) -> NDArray[Any]:
    array = np.asanyarray(times.compressed() if np.ma.isMaskedArray(times) else times)
    if array.dtype.kind not in "iuf" or sum(side > 1 for side in array.shape) > 1:
        raise InputError(
            f"{where} must be a vector of times, not {array.dtype} of shape {array.shape}; give "
            "one vector a unit, or `times` and `units` apart. Counts go in Stream.from_array"
        )
    return array.reshape(-1)
