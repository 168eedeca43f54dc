"""A design with the lags and the cleaning that nobody gave filled in."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from encoding.defaults.cleaning import measure_cleaning, measures_cleaning
from encoding.defaults.lags import (
    AHEAD,
    NO_DELAY,
    blind_lags,
    lags_from,
    measure_delays,
    usual_window,
)
from encoding.defaults.own_response import earliest_lags, from_the_past
from encoding.defaults.scan import Delay
from encoding.design.bands import Band
from encoding.design.recipe import Design, Space, channels_of, stimulus_for
from encoding.features.base import FeatureSpace
from encoding.lags import Delays, Lags
from streams.cleaning import Cleaning, kind_of, usual_cleaning
from streams.compute.cluster import current_client
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.compute.work import Workspace, on_cluster
from streams.matrices import Flattened
from streams.run import Run
from streams.storage.cache import compute_cached

_OWN_PAST = "made of the response, so it is seen only from its past"
_LOG = logging.getLogger("calcarine")


class Measures(NamedTuple):
    """Whether the `cleaning` and the `lags` are to be measured. `risk` is as for `lags_from`.

    If the runs are `vetted`, no feature is looked for in the response unless lags are measured.
    """

    cleaning: bool
    lags: bool
    risk: str | None
    vetted: bool = False


def completed(
    design: Design,
    runs: Sequence[Run],
    device: Device,
    wanted: Measures,
    planning: bool = False,
    progress: Progress | None = None,
) -> Design:
    """`design` with what is `wanted` measured. On a cluster, only workers compute its features."""
    work = Workspace()
    if (wanted.cleaning or wanted.lags) and current_client() is not None:
        features = [each for run in design.inputs(runs, device) for each in run.features]
        if any(isinstance(each, Flattened) and each.source.computed for each in features):
            work = on_cluster(progress)
        if work.client is not None and not planning:
            compute_cached(features, work)
    lags, cleaning, notes = work.call(_measured, design, runs, device, wanted)
    return replace(design.with_lags(lags), cleaning=cleaning, notes=notes)


def _measured(
    design: Design, runs: Sequence[Run], device: Device, wanted: Measures
) -> tuple[dict[str, Delays], Cleaning, dict[str, str]]:
    found = with_measured_cleaning(design, runs, device) if wanted.cleaning else design
    if wanted.lags or not wanted.vetted:
        found = with_safe_lags(found, runs, device, wanted.lags, wanted.risk)
    lags = {n: s.lags for n, s in found.spaces.items() if s is not design.spaces[n]}
    return lags, found.cleaning, found.notes


def with_measured_cleaning(design: Design, runs: Sequence[Run], device: Device) -> Design:
    """`design` with the cleaning that `runs` show a need of."""
    cleaning, note = measure_cleaning(runs, design.inputs(runs, device))
    return _noted(replace(design, cleaning=cleaning), {"why this cleaning": note})


def with_safe_lags(
    design: Design, runs: Sequence[Run], device: Device, measure: bool, risk: str | None = None
) -> Design:
    """`design` with no lag at which the response would see itself.

    With `measure`, its lags give way to those that `runs` show. `risk` is as for `lags_from`.
    """
    earliest = earliest_lags(design, runs, device)
    lags: dict[str, Delays] = {name: space.lags for name, space in design.spaces.items()}
    notes: dict[str, str] = {}
    if measure:
        lags |= dict.fromkeys(earliest, blind_lags(runs))
        others = {name: space for name, space in design.spaces.items() if name not in earliest}
        if others:
            scanned = replace(design, spaces=others)
            inputs, usual = scanned.inputs(runs, device), usual_window(runs)
            delays = measure_delays(inputs, scanned.bands, design.rate, usual, bool(risk))
            found, note = lags_from(delays, runs, risk)
            lags |= found
            notes |= {"lags": note} if note else {}
    for name, first in earliest.items():
        lags[name] = from_the_past(name, lags[name], first, design.rate)
        notes[f"lags of {name}"] = _OWN_PAST
    return _noted(design.with_lags(lags), notes) if measure or notes else design


def delay_after(
    name: str, features: FeatureSpace, runs: Sequence[Run], device: Device
) -> Delay | None:
    """How long the responses come after `features`, which have learnt already. For decoders."""
    response, stimulus = runs[0].response, stimulus_for(name, runs[0].stimulus)
    columns = channels_of(features.on_clock(stimulus, response.clock, device))
    band = Band(
        name, len(columns), scaling="together" if features.shares_scale(stimulus) else "each"
    )
    spaces = {name: Space(features, Lags(0, 0), columns, band)}
    design = Design(spaces, usual_cleaning(kind_of(runs)), response.rate, channels_of(response), {})
    if measures_cleaning(runs):
        design = with_measured_cleaning(design, runs, device)
    return measure_delays(design.inputs(runs, device), [band], design.rate, usual_window(runs))[
        name
    ]


def announce(design: Design) -> None:
    """Log how the settings were arrived at: as a warning, if the fit is not what was expected."""
    for name, note in design.notes.items():
        unexpected = note.startswith((NO_DELAY, AHEAD)) or note == _OWN_PAST
        _LOG.log(logging.WARNING if unexpected else logging.INFO, "%s: %s.", name, note)


def _noted(design: Design, notes: Mapping[str, str]) -> Design:
    return replace(design, notes={**design.notes, **notes})
