"""A run's files, and opening them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from calcarine.study.file import Study
from calcarine.study.inputs import Input
from calcarine.study.kinds import SettingError
from calcarine.study.schema import ConfoundsTable
from calcarine.study.sessions import match_sessions
from calcarine.study.spikes import Counted, SpikeFiles, read_counts
from streams.channels import Channels
from streams.events import EventTable
from streams.geometry import Voxels
from streams.io.bids import runs as bids
from streams.io.bids.files import Label
from streams.io.brain.repetition import applicable_sidecars
from streams.run import Run, Stimulus
from streams.signals.bins import ROUNDING
from streams.storage.files import is_litter
from streams.stream import Stream


@dataclass(frozen=True, eq=False)
class RunFiles:
    """A run that has been found and not opened. Its files need not exist."""

    name: str
    """What it is known by, from one update to the next."""
    labels: dict[str, Label]
    response: Input
    stimuli: dict[str, Input]
    confounds: Path | None
    nuisance: ConfoundsTable
    censor: list[int]
    trim: bool
    held_out: bool
    brain_mask: Path | None = None
    sidecar: Path | None = None
    part: tuple[int, int] | None = None
    """Which part of its files it is, from 1, and of how many."""
    identity: Input | str | None = None

    @property
    def files(self) -> list[Path]:
        inputs = [path for each in (self.response, *self.stimuli.values()) for path in each.files]
        sidecar = self.sidecar if self.sidecar and self.sidecar.exists() else None
        inputs += self.identity.files if isinstance(self.identity, Input) else []
        others = [path for path in (self.confounds, self.brain_mask, sidecar) if path]
        return list(dict.fromkeys([*inputs, *others]))

    def all_read(self) -> list[Path]:
        """Every file that opening it may read: those in its folders, and masks and sidecars too."""
        mask = self.response.options.get("mask")
        masks = [m for m in (mask if isinstance(mask, list) else [mask]) if isinstance(m, Path)]
        sidecars = [each for path in self.response.paths for each in applicable_sidecars(path)]
        paths = dict.fromkeys([*self.files, *masks, *sidecars])
        within = (sorted(path.rglob("*")) if path.is_dir() else [path] for path in paths)
        return [
            file for files in within for file in files if file.is_file() and not is_litter(file)
        ]

    @property
    def complete(self) -> bool:
        return all(path.exists() for path in self.files)

    def rows(self, length: int) -> slice:
        """Its samples, of the `length` that its files have."""
        number, count = self.part or (1, 1)
        return slice((number - 1) * length // count, number * length // count)

    def open(self, mask: Any, spikes: SpikeFiles) -> Run:
        """All of its files, with `mask` for its own brain mask."""
        read: dict[str, Any] = {}
        stimuli = {}
        for name, each in self.stimuli.items():
            key = repr((each.paths, each.kind, each.options))  # a shared file is opened once
            stimuli[name] = read[key] = read[key] if key in read else each.read()
        stimuli, response, recorded = self._response(mask, stimuli, spikes)
        signals, valid, table = None, np.ones(len(response), bool), self.nuisance
        if self.confounds:
            signals, valid = bids.read_nuisance(
                self.confounds, response, table.columns, table.censor, table.max_displacement
            )
        if max(self.censor, default=0) >= len(response):
            problem = f"goes past the {len(response)} samples of {response.name}, counted from 0"
            raise SettingError("censor", problem)
        valid[self.censor] = False
        valid &= True if recorded is None else recorded
        shown = self.identity.read() if isinstance(self.identity, Input) else self.identity
        return Run(
            stimuli,
            response,
            self.labels,
            valid=valid,
            confounds=signals,
            identity=shown,
            trim=self.trim,
        )

    def _response(self, mask: Any, stimuli: dict[str, Any], spikes: SpikeFiles) -> Counted:
        source = self.response
        for each, stimulus in zip(self.stimuli.values(), stimuli.values(), strict=True):
            if not isinstance(stimulus, Stimulus):
                raise SettingError(f"{each.table}.reader", f"cannot be {each.kind!r}")
        if source.kind == "spikes":
            return read_counts(source, stimuli, spikes)
        if self.brain_mask:
            chosen = self.brain_mask if mask is None else mask
            source = replace(source, options={**source.options, "mask": chosen})
        if source.kind == "array" and not source.options.keys() & {"rate", "tr"} and self._flashed:
            source = replace(source, options={**source.options, "rate": 1})  # a row an image
        response = source.read()
        if not isinstance(response, Stream):
            raise SettingError(f"{source.table}.reader", f"cannot be {source.kind!r}")
        if source.kind == "array" and "time_axis" not in source.options:
            _refuse_on_its_side(response, stimuli, source.table)
        return stimuli, response, None

    @property
    def _flashed(self) -> bool:
        """Whether the stimuli are images with no rate."""
        return all(
            each.kind == "images" and not each.options.keys() & {"rate", "tr"}
            for each in self.stimuli.values()
        )


def _refuse_on_its_side(response: Stream, stimuli: Mapping[str, Any], table: str) -> None:
    """Units by time is as common as time by units, and `trim` would hide the mistake."""
    for each in stimuli.values():
        if isinstance(each, Stream) and response.ndim == 2:
            covered = round(each.clock.duration * response.rate)
            if response.width == covered and abs(len(response) - covered) > 1:
                raise SettingError(
                    f"{table}.time_axis",
                    f"is needed: {response.name} is {len(response)} x {response.width}, and "
                    f"{each.name} lasts {covered} of its samples. Set it to 1 if columns are "
                    "time, or to 0 if rows are",
                )


def _part_of(whole: Run, files: RunFiles) -> Run:
    assert files.part and isinstance(whole.stimulus, Mapping)
    if (length := len(whole.response)) < 2 * files.part[1]:
        raise SettingError("parts", f"is too many for the {length} samples of {whole}")
    rows = files.rows(length)
    response, stimuli = whole.response[rows], dict[str, Stimulus]()
    for name, shown in whole.stimulus.items():
        if not isinstance(shown, Stream):
            stimuli[name] = _events_during(shown, response)
            continue
        first, last = (
            (t - shown.start) * shown.rate for t in (response.start, response.clock.stop)
        )
        stimuli[name] = shown[max(0, math.floor(first)) : math.ceil(last)]
    valid, confounds = (
        None if each is None else each[rows] for each in (whole.valid, whole.confounds)
    )
    identity = whole.identity[rows] if isinstance(whole.identity, np.ndarray) else whole.identity
    return Run(stimuli, response, files.labels, valid=valid, confounds=confounds, identity=identity)


def _events_during(events: EventTable, response: Stream) -> EventTable:
    start, stop = float(response.start), float(response.clock.stop)
    begun = (events.onset >= start - ROUNDING) | (events.onset + events.duration > start + ROUNDING)
    own = begun & (events.onset < stop - ROUNDING)
    columns = (events.onset, events.duration, events.type, events.amplitude)
    name = f"{events.name} from {start:g} to {stop:g} s"
    return EventTable(*(each[own] for each in columns), name=name)


def open_runs(
    study: Study,
    found: Sequence[RunFiles],
    like: Channels | None = None,
    spikes: SpikeFiles | None = None,
) -> list[Run]:
    """Runs with brain masks get their common one, or that of the channels `like`."""
    mask: Any = like.mask if isinstance(like, Voxels) else None
    if mask is None and (masks := [run.brain_mask for run in found if run.brain_mask]):
        mask = bids.common_mask(masks)
    wholes: dict[int, Run] = {}  # parts of one recording share it
    with study.blamed():
        spikes = spikes or SpikeFiles(study.usual_settle)
        match_sessions(found, spikes, study.path.parent, like)
        for run in found:
            if id(run.response) not in wholes:
                wholes[id(run.response)] = run.open(mask, spikes)
        opened = [wholes[id(run.response)] for run in found]
        return [_part_of(w, run) if run.part else w for w, run in zip(opened, found, strict=True)]


def split(found: Sequence[RunFiles], runs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Of `runs`, which has an item for each of `found`, those to fit and those held out."""
    pairs = list(zip(found, runs, strict=True))
    return [r for f, r in pairs if not f.held_out], [r for f, r in pairs if f.held_out]
