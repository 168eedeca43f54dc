"""Spike times as a study's response: counted by frame, by trial, or in even bins."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from calcarine.study.inputs import Input
from calcarine.study.kinds import SettingError, arguments
from streams.ephys.spikes import Spikes
from streams.ephys.trials import Trials
from streams.errors import InputError, first_true
from streams.io.tables.table import read_table
from streams.io.tables.times import column_seconds
from streams.run import Stimulus
from streams.stream import Stream

Counted = tuple[dict[str, Stimulus], Stream, NDArray[np.bool_] | None]
"""The stimuli, the counts on their clock, and which of those are valid."""
NamedStimuli = Mapping[str, Stimulus]


def _by_frame(
    spikes: Spikes, stimuli: NamedStimuli, frame_times: float | Path, settle: float
) -> Counted:
    run = spikes.run(_streams(stimuli)[0], frame_times, settle=settle)
    return dict(stimuli), run.response, run.valid


def _in_bins(spikes: Spikes, stimuli: NamedStimuli, rate: float) -> Counted:
    shown = _streams(stimuli)
    counts = spikes.bin(rate, *((shown[0].start, shown[0].clock.stop) if shown else ()))
    return dict(stimuli), counts, counts.source.observed()  # type: ignore[attr-defined]


def trials_of(spikes: Spikes, trial_table: Path) -> Trials:
    table = read_table(trial_table, "table of trials")
    onset, image = (table.column(name, ". Trials need `onset` and `image`") for name in _TRIAL)
    onsets, images = column_seconds(table, onset), table.numbers(image)
    table.require_finite(onsets, onset, "give the trial an onset, or delete its row")
    if (row := first_true(~(images % 1 == 0))) is not None:
        raise InputError(f"{table.where(row, image)}: give the image's number, counted from 0")
    return spikes.trials(onsets, images.astype(int))


def _by_trial(
    spikes: Spikes,
    stimuli: NamedStimuli,
    trial_table: Path,
    window: tuple[float, float],
    average: bool = False,
) -> Counted:
    trials = trials_of(spikes, trial_table)
    try:
        runs = [trials.run(each, *window, average=average) for each in _streams(stimuli)]
    except InputError as error:
        raise InputError(f"{trial_table}: {error}") from None
    shown = [run.stimulus for run in runs if isinstance(run.stimulus, Stream)]
    return dict(zip(stimuli, shown, strict=True)), runs[0].response, runs[0].valid


_TRIAL = ("onset", "image")
_COUNTERS: dict[str, Callable[..., Counted]] = {
    "frame_times": _by_frame,
    "trial_table": _by_trial,
    "rate": _in_bins,
}
_COUNTING = (*_COUNTERS, "settle", "window", "average")


def _streams(stimuli: NamedStimuli) -> list[Stream]:
    return [each for each in stimuli.values() if isinstance(each, Stream)]


@dataclass(frozen=True)
class SpikeFiles:
    """Each is read once, however many runs it holds."""

    usual_settle: float
    _read: dict[str, Spikes] = field(default_factory=dict)

    def __getitem__(self, source: Input) -> Spikes:
        reading = {key: value for key, value in source.options.items() if key not in _COUNTING}
        if (key := repr((source.paths, reading))) not in self._read:
            self._read[key] = replace(source, reader="spikes", options=reading).read()
        return self._read[key]


def read_counts(source: Input, stimuli: NamedStimuli, files: SpikeFiles) -> Counted:
    counting = {key: value for key, value in source.options.items() if key in _COUNTING}
    ways = [key for key in _COUNTERS if key in counting]
    if len(ways) != 1:
        problem = "give `frame_times` to count them by frame, a `trial_table`, or else a `rate`"
        raise SettingError(source.table, f"holds spikes: {problem}")
    if ways == ["rate"]:
        counting.pop("settle", None)  # even bins drop no frames
    elif len(_streams(stimuli)) < (1 if ways == ["frame_times"] else len(stimuli)):
        raise SettingError(f"{source.table}.{ways[0]}", "needs frames; for events give a `rate`")
    if ways == ["frame_times"]:
        counting.setdefault("settle", files.usual_settle)
    count = _COUNTERS[ways[0]]
    arguments(count, counting, source.table, without=("spikes", "stimuli"))
    return count(files[source], stimuli, **counting)
