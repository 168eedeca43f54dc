"""Spike times as a study's response: counted by frame, by trial, or in even bins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calcarine.study.inputs import Input
from calcarine.study.kinds import ENDINGS, SettingError, arguments
from streams.ephys.pulses import edge_times, find_frames
from streams.ephys.spikes import Spikes
from streams.ephys.trials import Trials
from streams.ephys.voltage.reader import read_voltage
from streams.errors import InputError, first_true
from streams.events import EventTable
from streams.io.arrays import read_array
from streams.io.audio import read_audio
from streams.io.tables.table import read_table
from streams.run import Stimulus
from streams.signals.alignment import is_on_recording_clock
from streams.stream import Stream

Counted = tuple[dict[str, Stimulus], Stream, NDArray[np.bool_] | None]
"""The stimuli, the counts on their clock, and which of those are valid."""
NamedStimuli = Mapping[str, Stimulus]


def _by_frame(
    spikes: Spikes,
    stimuli: NamedStimuli,
    frame_times: float | Path,
    settle: float,
    photodiode: dict[str, Any] | None = None,
) -> Counted:
    shown, times = _frames(stimuli)[0], frame_times
    found = times if photodiode is None else _from_trace(times, shown, photodiode)
    run = spikes.run(shown, found, settle=settle)
    return dict(stimuli), run.response, run.valid


def _from_trace(path: float | Path, shown: Stream, settings: Mapping[str, Any]) -> Any:
    """The frames' times, where `frame_times` is what a photodiode or a TTL line recorded."""
    table = "response.photodiode"
    if not isinstance(path, Path):
        raise SettingError(table, "needs `frame_times` to be the path of its trace")
    finding = {key: value for key, value in settings.items() if key in _FINDING}
    reading = {key: value for key, value in settings.items() if key not in (*_FINDING, "span")}
    function: Callable[..., Stream] = read_array if "rate" in reading else read_voltage
    function = read_audio if path.suffix.lower() in ENDINGS["audio"] else function
    trace = Input([path], "array", reading, table, function=function).read()
    if "span" in settings:
        if (
            np.shape(settings["span"]) != (2,)
            or np.asarray(settings["span"]).dtype.kind not in "if"
        ):
            raise SettingError(f"{table}.span", "should be [start, stop] in seconds")
        first, last = (round((t - trace.start) * trace.rate) for t in settings["span"])
        trace = trace[max(0, first) : max(0, last)]
    edges = {key: value for key, value in finding.items() if key != "every"}
    arguments(edge_times, edges, table, without=["trace"])
    return find_frames(trace, shown, **finding)


def _in_bins(
    spikes: Spikes, stimuli: NamedStimuli, rate: float, during: tuple[float, float] | None = None
) -> Counted:
    shown, signals = _frames(stimuli), _streams(stimuli)
    span: Sequence[Any] = (shown[0].start, shown[0].clock.stop) if shown else ()
    if signals and not shown:  # a tracker starts and stops when it will
        recorded = spikes.bin(rate).clock
        clocks = [recorded, *(each.clock for each in signals)]
        span = (max(each.start for each in clocks), min(each.stop for each in clocks))
        span = span if span[0] < span[1] else ()  # a Run says what is wrong
    counts = spikes.bin(rate, *(during or span))
    return dict(stimuli), counts, counts.source.observed()  # type: ignore[attr-defined]


def trials_of(spikes: Spikes, trial_table: Path, images: bool = True) -> Trials:
    table = read_table(trial_table, "table of trials")
    if images:
        advice = ". Trials need `onset` and `image`"
        _, image = (table.column(name, advice) for name in ("onset", "image"))
        if (row := first_true(~(table.numbers(image) % 1 == 0))) is not None:
            raise InputError(f"{table.where(row, image)}: give the image's number, counted from 0")
        return spikes.trials(trial_table, table.numbers(image).astype(int))
    return spikes.trials(trial_table, np.zeros(len(table), int))


def trials_for(spikes: Spikes, stimuli: NamedStimuli, trial_table: Path) -> Trials:
    """Grouped by image or, if the `stimuli` are all factors, by each combination of those."""
    trials = trials_of(spikes, trial_table, bool(_streams(stimuli)))
    tables = [each for each in stimuli.values() if isinstance(each, EventTable)]
    if len(tables) < len(stimuli):
        return trials
    terms = dict.fromkeys(t.partition("=")[0] for each in tables for t in each.types)
    names = [n for term in terms for n in ([term] if term in trials.factors else term.split(":"))]
    return trials.by(*(name for name in dict.fromkeys(names) if name in trials.factors))


def _by_trial(
    spikes: Spikes,
    stimuli: NamedStimuli,
    trial_table: Path,
    window: tuple[float, float],
    average: bool = False,
    width: float | None = None,
) -> Counted:
    trials = trials_for(spikes, stimuli, trial_table)
    try:
        run = trials.run(stimuli, *window, average=average, width=width)
    except InputError as error:
        raise InputError(f"{trial_table}: {error}") from None
    assert isinstance(run.stimulus, dict)
    return run.stimulus, run.response, run.valid


_COUNTERS: dict[str, Callable[..., Counted]] = {
    "frame_times": _by_frame,
    "trial_table": _by_trial,
    "rate": _in_bins,
}
_COUNTING = (*_COUNTERS, "settle", "photodiode", "window", "average", "width", "during")
_FINDING = ("edges", "every", "channel", "bit", "threshold", "debounce")


def _frames(stimuli: NamedStimuli) -> list[Stream]:
    """The streams that have no time stamps of their own."""
    return [each for each in _streams(stimuli) if not is_on_recording_clock(each)]


def _streams(stimuli: NamedStimuli) -> list[Stream]:
    return [each for each in stimuli.values() if isinstance(each, Stream)]


@dataclass(frozen=True)
class SpikeFiles:
    """Each is read once, however many runs it holds."""

    usual_settle: float
    matched: dict[str, Spikes] = field(default_factory=dict)
    """By `key`, those that have been given the cells of all sessions."""
    _read: dict[str, Spikes] = field(default_factory=dict)

    def __getitem__(self, source: Input) -> Spikes:
        return self.matched.get(self.key(source)) or self.read(source)

    def key(self, source: Input) -> str:
        return repr((source.paths, _reading(source)))

    def read(self, source: Input) -> Spikes:
        """With the file's own units."""
        if (key := self.key(source)) not in self._read:
            self._read[key] = replace(source, reader="spikes", options=_reading(source)).read()
        return self._read[key]


def _reading(source: Input) -> dict[str, Any]:
    return {k: v for k, v in source.options.items() if k not in (*_COUNTING, "matches")}


def read_counts(source: Input, stimuli: NamedStimuli, files: SpikeFiles) -> Counted:
    counting = {key: value for key, value in source.options.items() if key in _COUNTING}
    ways = [key for key in _COUNTERS if key in counting]
    if len(ways) != 1:
        problem = "give `frame_times` to count them by frame, a `trial_table`, or else a `rate`"
        raise SettingError(source.table, f"holds spikes: {problem}")
    if ways == ["rate"]:
        counting.pop("settle", None)  # even bins drop no frames
    elif ways == ["frame_times"] and not _frames(stimuli):
        raise SettingError(f"{source.table}.{ways[0]}", "needs frames; otherwise give a `rate`")
    if ways == ["frame_times"]:
        counting.setdefault("settle", files.usual_settle)
    count = _COUNTERS[ways[0]]
    arguments(count, counting, source.table, without=("spikes", "stimuli"))
    return count(files[source], stimuli, **counting)
