"""The lags of a fit when none are given: what the responses' kind implies, or else what shows."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from encoding.defaults.excerpts import (
    Excerpt,
    Flags,
    Indices,
    Values,
    about_mean,
    in_own_order,
    valid_rows,
)
from encoding.defaults.scan import Delay, find_delay
from encoding.lags import Lags
from encoding.solvers.lagged import Band
from encoding.solvers.recording import Inputs
from streams.cleaning import kind_of
from streams.errors import InputError
from streams.run import Run

_HAEMODYNAMIC, _NEURAL = Lags(2, 8), Lags(0, 0.2)
# In Hz. Counts in longer bins may be trials, or follow something slow.
_FAST_COUNTS = 10
# How far the scan looks.
_SECONDS, _FEWEST_LAGS, _MOST_LAGS = 20, 8, 512
# The window that is fitted if no delay shows.
_FEWEST_BLIND_LAGS, _MOST_BLIND_LAGS = 5, 40
_FEATURES, _CHANNELS, _VALUES = 1024, 256, 2**21
_STRETCH, _MOST_SAMPLES = 4096, 2**17


def lags_of_kind(runs: Sequence[Run]) -> Lags | None:
    """The lags that go with what a reader or the user has said of the responses, if any do."""
    kind, rate = kind_of(runs), runs[0].response.rate
    if kind == "counts" and rate >= _FAST_COUNTS:
        longest = max(len(run.response) for run in runs)
        return _NEURAL if _NEURAL.samples(rate)[-1] < longest else Lags.of(0, longest - 1, rate)
    return {"bold": _HAEMODYNAMIC, "trials": Lags(0, 0)}.get(kind)


def measure_delays(
    inputs: Sequence[Inputs], bands: Sequence[Band], rate: Fraction
) -> dict[str, Delay | None]:
    """The delay of the responses after each band's features, by the band's name."""
    longest = max(len(each.response) for each in inputs)
    reach = min(max(math.ceil(_SECONDS * rate), _FEWEST_LAGS), _MOST_LAGS, (longest - 1) // 2)
    if not reach:
        return {band.name: Delay(0, 0, 0) for band in bands}
    excerpts = _excerpts(inputs)
    valid = np.concatenate([each.valid for each in excerpts])
    Y = _cleaned(excerpts, [each.response for each in excerpts], [e.valid for e in excerpts])
    Y = _scaled(Y, "each").clip(-8, 8)  # so that one artefact is not a delay
    everywhere = [np.ones(len(each.rows), bool) for each in excerpts]
    found = {}
    for index, band in enumerate(bands):
        X = _cleaned(excerpts, [each.features[index] for each in excerpts], everywhere)
        X = _scaled(X, "together" if band.scaling == "together" else "each")
        found[band.name] = find_delay(X, Y, valid, reach)
    return found


def lags_from(
    delays: dict[str, Delay | None], runs: Sequence[Run], risk: str | None = None
) -> tuple[dict[str, Lags], str]:
    """Each feature space's lags, and how they were arrived at, in words.

    `risk` says why a fit must not go ahead if no delay shows.
    """
    rate = runs[0].response.rate
    blind = blind_lags(runs).samples(rate)[-1]
    windows = {
        name: (each.first, each.last) if each.certain else (0, max(each.last, blind))
        for name, each in delays.items()
        if each and each.peak >= 0
    }
    if not windows:
        for name, each in delays.items():
            if each:
                raise InputError(
                    f"the responses come {_seconds(-each.peak, rate)} s before the features "
                    f"{name!r}, and not after; check the clocks or, if that is meant, give "
                    "negative `lags`"
                )
        if kind_of(runs) == "counts":
            return dict.fromkeys(delays, _NEURAL), "no delay showed, so the default for counts"
        if risk:
            raise InputError(
                f"no delay showed between the features and the responses of the training runs, "
                f"and {risk}; give `lags` in seconds: Lags(0, 0) for trials, or such as "
                "Lags(0, 0.2) for neurons and Lags(2, 8) for fMRI"
            )
        note = (
            f"no delay showed in the training runs, so 0 to {_seconds(blind, rate)} s were fitted"
        )
        return dict.fromkeys(delays, Lags.of(0, blind, rate)), note
    others = (
        min(first for first, _ in windows.values()),
        max(last for _, last in windows.values()),
    )
    lags, notes = {}, []
    for name, each in delays.items():
        first, last = windows.get(name, others)
        lags[name] = Lags.of(first, last, rate)
        text = f"{_seconds(first, rate)}{f' to {_seconds(last, rate)}' * (last > first)} s"
        if each is None or name not in windows:
            text += " like the others, as no delay showed"
        elif last > first:
            text += f", strongest at {_seconds(each.peak, rate)} s"
        notes.append(f"{name} {text}" if len(delays) > 1 else text)
    return lags, f"measured on the training runs: {'; '.join(notes)}"


def blind_lags(runs: Sequence[Run]) -> Lags:
    """A short window from 0, for when nothing says where to look."""
    rate, longest = runs[0].response.rate, max(len(run.response) for run in runs)
    last = np.clip(math.floor(rate / 5), _FEWEST_BLIND_LAGS, _MOST_BLIND_LAGS)
    return Lags.of(0, min(int(last), longest // 4), rate)


def _seconds(samples: int, rate: Fraction) -> str:
    return f"{float(samples / rate):.4g}"


def _excerpts(inputs: Sequence[Inputs]) -> list[Excerpt]:
    """Unbroken stretches from all over the runs: all of them, if they are small."""
    columns = sum(min(each.shape[1], _FEATURES) for each in inputs[0].features)
    columns += min(inputs[0].response.shape[1], _CHANNELS)
    wanted = min(max(_VALUES // columns, _STRETCH), _MOST_SAMPLES)
    stretches: list[tuple[Inputs, Indices]] = []
    for run in in_own_order(inputs):
        valid = valid_rows(run)
        rows = np.arange(0 if run.count == len(run.response) else valid[0], valid[-1] + 1)
        for part in np.array_split(rows, math.ceil(len(rows) / _STRETCH)):
            if run.valid is None or run.valid[part].any():
                stretches.append((run, part))
    count = math.ceil(len(stretches) * min(1, wanted / sum(len(rows) for _, rows in stretches)))
    chosen = (np.arange(count) + 0.5) * len(stretches) / count
    return [Excerpt.of(*stretches[int(at)], _FEATURES, _CHANNELS) for at in chosen]


def _cleaned(excerpts: list[Excerpt], blocks: list[Values], valid: list[Flags]) -> Values:
    """The excerpts' `blocks` end to end, cleaned as in a fit, and zero where not `valid`."""
    values, flags = np.concatenate(blocks), np.concatenate(valid)
    sizes = [len(block) for block in blocks]
    groups = np.repeat(np.unique([e.run.group for e in excerpts], return_inverse=True)[1], sizes)
    values[~flags] = 0
    for group in np.unique(groups):
        rows = np.flatnonzero(flags & (groups == group))
        values[rows] = about_mean(values[rows])
    for each, block in zip(excerpts, np.split(values, np.cumsum(sizes)[:-1]), strict=True):
        if each.run.nuisance is not None:
            known = each.valid
            signals = each.run.nuisance[each.rows[known]]
            block[known] -= signals @ np.linalg.lstsq(signals, block[known], rcond=1e-3)[0]
            block[~known] = 0
    return values


def _scaled(values: Values, how: str) -> Values:
    """The columns that vary, with unit variance "each" or "together"."""
    values = values[:, values.any(axis=0)]
    if not values.size:
        return values
    return np.asarray(values / np.sqrt(np.mean(values**2, axis=0 if how == "each" else None)))
