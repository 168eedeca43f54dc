"""Spikes: the spike times of named units, and the streams and runs that are made of them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streams.clock import Clock, Number, exact, exact_rate
from streams.ephys.counts import CountSource, UnitTimes, count, coverage_of
from streams.ephys.coverage import Span
from streams.ephys.frames import SETTLE, FrameTimes
from streams.ephys.repeats import Repeats
from streams.ephys.saved import write_spikes
from streams.ephys.trains import store_trains, unit_name
from streams.ephys.trials import Trials, make_trials
from streams.errors import InputError, listed
from streams.events import EventTable
from streams.io.frame_times import read_frame_times
from streams.run import Run
from streams.signals.alignment import beside, is_on_recording_clock
from streams.signals.bins import ROUNDING, EvenBins
from streams.storage.files import PathLike
from streams.stream import Stream

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Spikes(UnitTimes):
    """Spike times in seconds, from `read_spikes`, `detect_spikes` or `Spikes.from_times`.

    Times that are in a file stay there, and are read as they are binned.
    """

    @classmethod
    def from_times(
        cls,
        times: Any,
        units: ArrayLike | None = None,
        *,
        sample_rate: float | None = None,
        span: Span | None = None,
        name: str = "spikes",
        sorting: str | None = None,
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
        sorting : str
            Names the spike sorting, so that its units are not taken for those of another. Without
            it, the names that you give the units say which cells they are.
        """
        store, names = store_trains(times, units, sample_rate, name)
        return cls(store, np.arange(len(names)), names, name, span, sorting=sorting)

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
    def silent(self) -> list[str]:
        """The units that never fire."""
        return [self.names[at] for at in np.flatnonzero(self.totals == 0)]

    def select(self, units: Sequence[str | int] | NDArray[Any]) -> "Spikes":
        """Some units, by name and in that order, or by a flag for each."""
        wanted = np.atleast_1d(units)
        if wanted.dtype == bool and wanted.shape == (len(self.names),):
            places = np.flatnonzero(wanted).tolist()
        else:
            names, known = list(map(unit_name, wanted)), {n: k for k, n in enumerate(self.names)}
            if unknown := [name for name in names if name not in known]:
                raise InputError(
                    f"{self.name} has no unit {unknown[0]!r}; it has {listed(self.names)}"
                )
            places = [known[name] for name in names]
        return replace(
            self,
            codes=self.codes[places],
            names=tuple(self.names[at] for at in places),
            properties={key: values[places] for key, values in self.properties.items()},
            observed=tuple(self.observed[at] for at in places) if self.observed else (),
        )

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
        hertz, coverage = exact_rate(rate), coverage_of(self)
        first, last = coverage.first, coverage.last
        begin = exact(start, "start") if start is not None else exact(first) * hertz // 1 / hertz
        if stop is not None:
            length = (exact(stop, "stop") - begin) * hertz // 1
        else:
            # A last bin that the recording stopped in would count too few.
            length = (exact(last) - begin) * hertz // 1
            length += coverage.is_guessed
        if length < 1:
            raise InputError(
                f"{self.name}: no bin of {float(1 / hertz):g} s fits from {float(begin):g} to "
                f"{float(last if stop is None else stop):g} s"
            )
        clock = Clock(hertz, begin, length)
        return count(self, EvenBins(clock), clock, "the bins")

    def bin_frames(self, stimulus: Stream, frame_times: ArrayLike | PathLike) -> Stream:
        """Counts with one bin for each frame, on the stimulus's clock. See `run`."""
        return self._by_frame(stimulus, FrameTimes.of(stimulus, frame_times))

    def run(
        self,
        stimulus: Stream | Mapping[str, Stream],
        frame_times: ArrayLike | PathLike,
        labels: Mapping[str, Any] | None = None,
        *,
        settle: float = SETTLE,
        signals: Mapping[str, Stream | EventTable] | None = None,
    ) -> Run:
        """The stimulus and its counts, with one bin a frame and dropped frames marked invalid.

        Parameters
        ----------
        stimulus : Stream, or a mapping of them
            The frame times are those of the first that has no time stamps of its own, from
            `Stream.from_samples`. Any others without stamps are on its clock.
        frame_times : array, float or path
            When each frame appeared, in seconds on the recording's clock, or NaN if it was
            skipped. One number is the first frame's time, and corrects no drift. A path is a file
            of the times: an array, or a table with one column or one named `time`.
        settle : float
            Seconds to leave out after a frame that was skipped, held or cut short, as the
            response still remembers it. It should be no less than the longest lag.
        signals : mapping of Streams and EventTables
            More stimuli by name, such as running speed or licks, on the recording's clock. A
            Stream is averaged over each frame's bin. `stimulus` must then be a mapping too.
        """
        given = list(stimulus.values()) if isinstance(stimulus, Mapping) else [stimulus]
        shown = min(
            given, key=lambda each: isinstance(each, Stream) and is_on_recording_clock(each)
        )
        frames = FrameTimes.of(shown, frame_times)
        counts = self._by_frame(shown, frames)
        assert isinstance(counts.source, CountSource)
        valid = frames.valid(settle) & counts.source.observed()
        if not signals:
            return Run(stimulus, counts, labels, valid=valid)
        if not isinstance(stimulus, Mapping) or stimulus.keys() & signals.keys():
            raise InputError(
                f"beside the signals {listed(list(signals))} the stimulus needs a name of its "
                'own, which is that of its feature space: give it as {"movie": stimulus}'
            )
        stimuli: dict[str, Stream | EventTable] = dict(stimulus)
        for name, each in signals.items():
            if isinstance(each, EventTable):
                stimuli[name] = frames.events(each, counts.clock)
            elif isinstance(each, Stream):
                stimuli[name] = beside(each, counts)
            else:
                raise TypeError(
                    f"the signal {name!r} is a {type(each).__name__}; wrap it with "
                    "Stream.from_samples(values, times)"
                )
        return Run(stimuli, counts, labels, valid=valid)

    def repeats(
        self, clip: Stream, frame_times: Sequence[ArrayLike | PathLike], *, settle: float = SETTLE
    ) -> Repeats:
        """(repeats, frames, units) counts for a clip, given the frame times of each showing.

        Gaps are NaN: what `run` would mark invalid, and the rest of a showing that was cut short.
        """
        counts = np.full((len(frame_times), len(clip), len(self.names)), np.nan, np.float32)
        for repeat, given in zip(counts, frame_times, strict=True):
            times = read_frame_times(given) if isinstance(given, str | os.PathLike) else given
            shown = clip[: np.size(times)] if np.ndim(times) else clip
            frames = FrameTimes.of(shown, times)
            valid = frames.valid(settle)
            repeat[: len(shown)][valid] = self._by_frame(shown, frames).read()[valid]
        repeats = counts.view(Repeats)
        repeats.rate, repeats.names = clip.rate, self.names
        return repeats

    def trials(self, onsets: Any, stimuli: ArrayLike | None = None) -> Trials:
        """Trials that begin at `onsets`, in seconds, each showing one of `stimuli`.

        Parameters
        ----------
        onsets : array, EventTable or table
            A table is a path, a DataFrame or a mapping, with a column `onset`. Its other columns
            are the trials' factors.
        stimuli : array, or the names of factors
            What groups the trials. For a table it is by default the column `image`, and without
            that all trials are one group.
        """
        return make_trials(self, onsets, stimuli)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write an HDF5 file that `read_spikes` opens."""
        batches = self.between(-np.inf, np.inf)
        write_spikes(
            path,
            batches,
            self.names,
            self.span,
            self.properties,
            self.observed,
            overwrite,
            self.sorting,
        )

    def _by_frame(self, stimulus: Stream, frames: FrameTimes) -> Stream:
        return count(self, frames.bins, stimulus.clock, f"the frames of {stimulus.name}")
