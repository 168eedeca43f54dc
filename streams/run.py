"""Run: a stimulus and a response on one clock."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streams.clock import Clock
from streams.compute.devices import to_host
from streams.errors import InputError
from streams.events import EventTable
from streams.signals.alignment import beside, frames_of, is_on_recording_clock, refuse_two_clocks
from streams.signals.gaps import bridged, in_gaps
from streams.signals.retimed import is_stamped
from streams.sources import SlicedSource
from streams.stream import Stream, streams_of

Stimulus = Stream | EventTable
Stimuli = Stimulus | Mapping[str, Stimulus]
Identity = EventTable | NDArray[np.str_]


class Run:
    """One continuous recording. No lag, filter or permutation crosses its borders.

    Parameters
    ----------
    stimulus : Stream, EventTable, or a mapping of them
        At any rate. In a mapping, each feature space gets the stimulus that has its name. A
        signal from `Stream.from_samples` is cut to the response, and its gaps make samples invalid.
    response : Stream
        An xarray object with a time coordinate is taken as a Stream, here and as a stimulus.
    labels : mapping
        Such as `{"day": 3}`.
    valid : array of bool, one a response sample
        False for samples to leave out, such as censored volumes. A signal may be NaN there.
    confounds : array, (response samples, signals)
        Projected out of the responses and of the lagged features.
    identity : a label, an array with one for each response sample, or an EventTable
        What is shown, for telling repeats: the run's clip, each trial's image, or clips with their
        onsets. Give each at the time of the stimulus, and None or NaN where nothing counts. If all
        runs have it, it replaces comparing the stimuli.
    trim : bool
        Use only the time that stimulus and response both cover. Without it, a difference of more
        than one sample at either end is an error.
    """

    def __init__(
        self,
        stimulus: Stimuli,
        response: Stream,
        labels: Mapping[str, Any] | None = None,
        *,
        valid: ArrayLike | None = None,
        confounds: ArrayLike | None = None,
        identity: Any = None,
        trim: bool = False,
    ) -> None:
        stimulus, response = streams_of(stimulus), streams_of(response)
        stimuli = list(stimulus.values()) if isinstance(stimulus, Mapping) else [stimulus]
        for given in (*stimuli, response):
            if not isinstance(given, Stream if given is response else Stream | EventTable):
                raise TypeError(
                    f"a Run takes streams, not a {type(given).__name__}; use a reader such as "
                    "read_fmri(path), or Stream.from_array(array, rate=...)"
                )
        self.stimulus, self.response, self.labels = stimulus, response, dict(labels or {})
        flags = self._checked_flags(valid)
        signals = self._checked_confounds(confounds, flags)
        shown = self._checked_identity(identity, stimuli)
        kept = self._covered(stimuli, trim)
        if kept != slice(0, len(response)):
            self.response = response[kept]
        self.valid = None if flags is None else flags[kept]
        self._align(stimuli)
        self.confounds = None if signals is None else signals[kept]
        self.identity = shown[kept] if isinstance(shown, np.ndarray) else shown
        if self.valid is not None and not self.valid.any():
            raise InputError(f"{self}: no sample is valid")

    def __str__(self) -> str:
        return ", ".join([self.response.name, *(f"{k} {v}" for k, v in self.labels.items())])

    def __repr__(self) -> str:
        return f"Run({self.stimulus!r}, {self.response!r}, labels={self.labels!r})"

    def _align(self, stimuli: list[Stimulus]) -> None:
        """Put signals with time stamps on the response's clock, and leave out any signal's gaps."""
        clock, made = self.response.clock, {}
        valid = np.ones(clock.length, bool) if self.valid is None else self.valid.copy()
        for given in stimuli:
            if isinstance(given, Stream) and id(given) not in made:
                signal = beside(given, self.response) if self._is_stamped(given) else given
                made[id(given)] = signal = bridged(signal, clock, self.valid)
                if (gaps := in_gaps(signal, clock)) is not None:
                    valid &= ~gaps
        if not isinstance(self.stimulus, Mapping):
            self.stimulus = made.get(id(self.stimulus), self.stimulus)
        elif any(made.get(id(each), each) is not each for each in stimuli):
            self.stimulus = {name: made.get(id(each), each) for name, each in self.stimulus.items()}
        self.valid = None if valid.all() else valid

    def _is_stamped(self, stimulus: Stream) -> bool:
        if not is_on_recording_clock(stimulus):
            return False
        if stimulus.clock != self.response.clock:
            return True
        # Counts by frame have this clock by chance, unless there are no frames but the signal's.
        others = self.stimulus.values() if isinstance(self.stimulus, Mapping) else ()
        return frames_of(self.response) is not None and any(
            isinstance(each, Stream) and not is_stamped(each.source) for each in others
        )

    def _check_length(self, values: NDArray[Any], what: str) -> None:
        if values.ndim == 0 or len(values) != len(self.response):
            raise InputError(
                f"{self}: the response has {len(self.response)} samples, but `{what}` has shape "
                f"{values.shape}"
            )

    def _checked_flags(self, valid: ArrayLike | None) -> NDArray[np.bool_] | None:
        if valid is None:
            return None
        flags = to_host(valid)
        self._check_length(flags, "valid")
        if flags.ndim != 1 or not np.isin(flags, (0, 1)).all():
            raise InputError(f"{self}: `valid` must hold one True or False a sample")
        return flags.astype(bool)

    def _checked_identity(self, identity: Any, stimuli: list[Stimulus]) -> Identity | None:
        if identity is None or isinstance(identity, EventTable):
            return identity
        ids = np.asarray(identity, dtype=object)
        if ids.ndim == 0:
            return self._whole_clip(_as_text(ids.item()), stimuli)
        self._check_length(ids, "identity")
        if ids.ndim != 1:
            raise InputError(f"{self}: `identity` must hold one label a sample")
        return np.array([_as_text(each) for each in ids.tolist()], str)

    def _whole_clip(self, label: str, stimuli: list[Stimulus]) -> EventTable | None:
        """One clip, from when the stimulus begins."""
        streams = [each for each in stimuli if isinstance(each, Stream)]
        if any(isinstance(each.source, SlicedSource) and each.source.first for each in streams):
            raise InputError(
                f"{self}: the stimulus is a slice, so say when {label!r} began on its clock: "
                f"identity=EventTable(onset, duration, {label!r})"
            )
        clock = self.response.clock
        start = min((each.start for each in streams), default=min(clock.start, Fraction(0)))
        return EventTable(float(start), float(clock.stop - start), label) if label else None

    def _checked_confounds(
        self, confounds: ArrayLike | None, valid: NDArray[np.bool_] | None
    ) -> NDArray[np.float64] | None:
        if confounds is None:
            return None
        signals = np.array(to_host(confounds), dtype=np.float64)
        self._check_length(signals, "confounds")
        signals = signals.reshape(len(signals), -1)
        if valid is not None:
            signals[~valid] = 0
        if len(places := np.argwhere(~np.isfinite(signals))):
            sample, column = places[0]
            raise InputError(
                f"{self}: confound {column} is {signals[sample, column]} at sample {sample}; fill "
                "it in, or leave that sample out with `valid`"
            )
        return signals

    def _covered(self, stimuli: list[Stimulus], trim: bool) -> slice:
        """The response samples that every stimulus covers."""
        clock = self.response.clock
        first, last = 0, clock.length
        for stimulus in stimuli:
            if isinstance(stimulus, EventTable):
                if not trim:
                    self._check_events(stimulus, clock)
                continue
            shown = stimulus.clock
            if shown.rate == clock.rate and (shown.start - clock.start) * clock.rate % 1 == 0:
                slack = Fraction(0)  # on one grid, a missing row is a mistake and not rounding
            else:
                slack = 1 / min(shown.rate, clock.rate)
            differs = max(abs(shown.start - clock.start), abs(shown.stop - clock.stop)) > slack
            if self._is_stamped(stimulus):
                if not trim or frames_of(self.response) is not None:
                    continue
            elif differs and not _are_frames(stimulus, stimuli, clock):
                refuse_two_clocks(stimulus, self.response)
            if differs and not trim:
                raise InputError(
                    f"{self}: the stimulus {stimulus.name} {_extent(shown)} but the response "
                    f"{_extent(clock)}; check their rates, or pass trim=True to use only the time "
                    "that both cover"
                )
            if trim:
                first = max(first, round((shown.start - clock.start) * clock.rate))
                last = min(last, round((shown.stop - clock.start) * clock.rate))
        if last <= first:
            raise InputError(f"{self}: the stimulus and the response do not overlap in time")
        return slice(first, last)

    def _check_events(self, events: EventTable, clock: Clock) -> None:
        late = np.count_nonzero(events.onset > float(clock.stop + 1 / clock.rate))
        if late:
            raise InputError(
                f"{self}: {late} of the events in {events.name} begin after the response ends at "
                f"{float(clock.stop):g} s (the last at {events.onset[-1]:g} s); onsets must be in "
                "seconds. Pass trim=True if the recording stopped early"
            )


def _are_frames(stimulus: Stream, stimuli: list[Stimulus], clock: Clock) -> bool:
    """Whether a response on `clock` can have been counted by the frames of this stimulus."""
    alike = [each for each in stimuli if isinstance(each, Stream) and each.rate == clock.rate]
    return stimulus in alike and (stimulus.ndim > 2 or stimulus is alike[0])


def _as_text(label: Any) -> str:
    """Nothing for a missing label. A table with gaps holds 7.0 where another holds 7."""
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    if isinstance(label, float | np.floating):
        return "" if np.isnan(label) else str(int(label) if label % 1 == 0 else label)
    return "" if label is None or str(label) == "<NA>" else str(label)


def _extent(clock: Clock) -> str:
    origin = f" from {float(clock.start):g} s" if clock.start else ""
    return f"lasts {float(clock.duration):.6g} s{origin} ({clock.length} samples)"
