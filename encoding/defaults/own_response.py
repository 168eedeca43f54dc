"""A response that is given as a feature is seen only from its past, one sample back or more."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from encoding.defaults.copies import FEWEST_TURNS, holds_copy
from encoding.defaults.excerpts import read_excerpt
from encoding.design.recipe import Design, Space, stimulus_for
from encoding.lags import HRF, Delays, lags_in_samples
from streams.compute.devices import Device
from streams.ephys.counts import CountSource
from streams.errors import InputError
from streams.events import EventTable
from streams.matrices import Indices, Values, as_matrix
from streams.resampling import Resampled
from streams.run import Run
from streams.signals.bins import ROUNDING, EvenBins
from streams.sources import FilteredSource, SlicedSource, Source
from streams.stream import Stream

# Limits on the sample in which a stimulus is compared with the response, value by value.
_RUNS, _VALUES, _FEWEST_ROWS, _MOST_BINS = 3, 2**16, 64, 100
_CONFIRMING = 16


def earliest_lags(design: Design, runs: Sequence[Run], device: Device) -> dict[str, int]:
    """For each feature space made of the response, the first lag that sees only its past."""
    runs = list({id(run): run for run in runs}.values())
    compared = sorted(runs, key=lambda run: -len(run.response))[:_RUNS]
    found: dict[str, int] = {}
    for name, space in design.spaces.items():
        for run in runs:
            lag = _earliest_lag(name, space, run, run in compared, device)
            if lag is not None:
                found[name] = max(lag, found.get(name, lag))
    return found


def from_the_past(name: str, lags: Delays, earliest: int, rate: Fraction) -> Delays:
    """`lags` without those before `earliest` samples."""
    samples = lags.samples(rate)
    if samples[0] + isinstance(lags, HRF) >= earliest:  # an HRF is zero at lag 0
        return lags
    if isinstance(lags, HRF) or samples[-1] < min(0, earliest):
        raise InputError(
            f"the features {name!r} are made of the response, so {lags!r} would predict it from "
            f"itself; give them lags of {float(earliest / rate):g} s or more"
        )
    kept = lags_in_samples(earliest, max(earliest, samples[-1]), rate)
    return replace(lags, first=kept.first, last=kept.last)


def _earliest_lag(name: str, space: Space, run: Run, compare: bool, device: Device) -> int | None:
    stimulus, response = stimulus_for(name, run.stimulus), run.response
    if isinstance(stimulus, EventTable):
        return 1 if compare and _are_its_spikes(stimulus, response) else None
    shown, recorded = _Origin.of(stimulus), _Origin.of(response)
    early, copied = recorded.start - shown.start, False
    if shown.shares_data(recorded) and not recorded.filtered and early < response.duration:
        early += recorded.reach
    elif compare and (ahead := _copy_ahead(stimulus, run, early)) is not None:
        early, copied = ahead - shown.reach, True
    else:
        return None
    features = space.features.on_clock(stimulus, response.clock, device)
    if copied and features.width < stimulus.width and _is_simulated(features, run):
        return None
    early += max(shown.reach, _Origin.of(features).reach)
    return 1 + math.ceil(float(early * response.rate) - 1e-6)


@dataclass(frozen=True)
class _Origin:
    """What a stream is cut, filtered or resampled from."""

    source: Source
    start: float
    """When that source's time begins, on the stream's clock."""
    reach: float
    """How many seconds beyond its own end a sample of the stream has seen."""
    filtered: bool

    @classmethod
    def of(cls, stream: Stream) -> "_Origin":
        source, rate, start, reach, filtered = stream.source, stream.rate, stream.start, 0.0, False
        while isinstance(source, SlicedSource | FilteredSource | Resampled):
            if isinstance(source, SlicedSource):
                start -= source.first / rate
            elif isinstance(source, FilteredSource):
                reach, filtered = reach + float(source.margin[1] / rate), True
            else:
                rate *= source.step
                start -= source.offset / rate
                beyond = source.reach + float(1 - source.step) / 2
                reach += float((-source.offset % 1 if source.step == 1 else beyond) / rate)
            source = source.parent
        since = source.bins.extent[0] if isinstance(source, CountSource) else 0
        return cls(source, float(start) - since, reach, filtered)

    def shares_data(self, other: "_Origin") -> bool:
        mine, theirs = self.source, other.source
        if isinstance(mine, CountSource) and isinstance(theirs, CountSource):
            same_units = set(mine.spikes.names) & set(theirs.spikes.names)
            even = isinstance(mine.bins, EvenBins) and isinstance(theirs.bins, EvenBins)
            return even and mine.spikes.store is theirs.spikes.store and bool(same_units)
        return mine is theirs


def _is_alone(run: Run) -> bool:
    return not isinstance(run.stimulus, Mapping) or len(set(map(id, run.stimulus.values()))) == 1


def _is_simulated(features: Stream, run: Run) -> bool:
    """Whether all that is taken from a lone stimulus is the response in other units."""
    if not _is_alone(run) or _holds_response(features, run, alone=True):
        return False
    return _holds_response(features, run, alone=False)


def _copy_ahead(stimulus: Stream, run: Run, early: float) -> float | None:
    """By how many seconds a copy of the response in `stimulus` is ahead of it, if there is one.

    It is looked for at the nearest samples, and row for row, which would make it `early`.
    """
    fine = max(stimulus.rate, run.response.rate)
    offset = (run.response.start - stimulus.start) * fine
    for rows in sorted({math.floor(offset), math.ceil(offset), round(offset - early * fine)}):
        ahead = (offset - rows) / fine
        if _holds_response(stimulus.starting_at(stimulus.start + ahead), run, _is_alone(run)):
            return float(ahead)
    return None


def _holds_response(stimulus: Stream, run: Run, alone: bool) -> bool:
    """Whether a stimulus column is a copy of the response, in the same bins or others."""
    response = run.response
    if stimulus.ndim > 2 and stimulus.shape[1:] != response.shape[1:]:
        return False
    slower = min(stimulus, response, key=lambda each: each.rate)
    rate, begin = slower.rate, max(stimulus.start, response.start)
    begin += (slower.start - begin) % (1 / rate)
    steps = [each.rate / rate for each in (stimulus, response)]
    firsts = [(begin - each.start) * each.rate for each in (stimulus, response)]
    if any(each.denominator != 1 for each in steps) or max(steps) > _MOST_BINS:
        return False
    length = int((min(stimulus.clock.stop, response.clock.stop) - begin) * rate)
    valid = np.ones(len(response), bool) if run.valid is None else run.valid
    valid = valid[int(firsts[1]) :][: max(length, 0) * int(steps[1])]
    kept = np.flatnonzero(valid.reshape(-1, int(steps[1])).all(axis=1))
    count = _rows(int(stimulus.width * steps[0] + response.width * steps[1]))

    def read(rows: Indices) -> list[Values]:
        sides = zip((stimulus, response), firsts, steps, strict=True)
        return [_binned(each, rows, int(first), int(step)) for each, first, step in sides]

    # Neurons may be silent at first. Voxels never are, and their files are slow to seek in.
    for at in (0, len(kept) // 2)[: 1 + (len(kept) > count and response.kind != "bold")]:
        parts = np.split(
            kept[at : at + _CONFIRMING * count], range(count, _CONFIRMING * count, count)
        )
        if len(parts[0]) > FEWEST_TURNS and holds_copy(map(read, filter(len, parts)), alone):
            return True
    return False


def _binned(stream: Stream, bins: Indices, first: int, step: int) -> Values:
    """The sums over some `bins` of `step` samples, counted from sample `first`."""
    rows = first + (bins[:, None] * step + np.arange(step)).ravel()
    dtype = np.result_type(stream.dtype, np.float32) if step == 1 else np.float64
    values = read_excerpt(as_matrix(stream), rows, stream.width, dtype)
    return values if step == 1 else np.asarray(values.reshape(len(bins), step, -1).sum(axis=1))


def _are_its_spikes(events: EventTable, response: Stream) -> bool:
    """Whether the events of some type, counted by sample, are a channel of the response."""
    if response.kind == "bold" or len(events) < FEWEST_TURNS:
        return False
    types, which = np.unique(events.type, return_inverse=True)
    count = min(len(response), _rows(len(types) + response.width))
    samples = np.floor((events.onset - float(response.start) + ROUNDING) * float(response.rate))
    counts, inside = np.zeros((count, len(types))), (samples >= 0) & (samples < count)
    np.add.at(counts, (samples[inside].astype(int), which[inside]), 1)
    return holds_copy(iter([[counts, _binned(response, np.arange(count), 0, 1)]]), alone=False)


def _rows(width: int) -> int:
    return max(_FEWEST_ROWS, _VALUES // width)
