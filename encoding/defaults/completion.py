"""A design with the lags and the cleaning that nobody gave filled in."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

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
from streams.cleaning import kind_of, usual_cleaning
from streams.compute.devices import Device
from streams.run import Run

_OWN_PAST = "made of the response, so it is seen only from its past"
_LOG = logging.getLogger("calcarine")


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
