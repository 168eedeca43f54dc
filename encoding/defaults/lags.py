"""The lags of a fit when none are given: those usual for the responses' kind, or what shows."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from encoding.defaults.excerpts import about_mean, in_own_order, read_excerpt, valid_rows
from encoding.defaults.nonlinear import with_nonlinear_lags
from encoding.defaults.scan import Delay, find_delay
from encoding.defaults.windows import Window, spanning
from encoding.design.bands import Band
from encoding.design.recording import Inputs
from encoding.holdout.marks import of_rows
from encoding.holdout.matching import match
from encoding.lags import Lags, lags_in_samples
from streams.cleaning import kind_of
from streams.ephys.trials import trial_seconds
from streams.errors import InputError
from streams.matrices import Flags, Indices, Values
from streams.run import Run

Excerpt = tuple[Inputs, Indices]
"""A run, and consecutive samples of it."""

NO_DELAY, AHEAD = "no delay showed", "the responses come"

_HAEMODYNAMIC, _NEURAL = Lags(2, 8), Lags(0, 0.2)
# In Hz. Counts in longer bins may be trials, or follow something slow.
_FAST_COUNTS = 10
# The scan looks this many seconds back, within these bounds on the number of lags.
_SECONDS, _FEWEST_LAGS, _MOST_LAGS = 20, 8, 512
# The window that is fitted if no delay shows, or only a faint one.
_FEWEST_BLIND_LAGS, _MOST_BLIND_LAGS = 5, 40
_FEATURES, _CHANNELS, _VALUES = 1024, 256, 2**21
_STRETCH, _MOST_SAMPLES = 4096, 2**17
_SHORTEST_CLIP = 8
# A delay that explains less than this share of the responses' variance is faint.
_FAINT = 0.02


def lags_of_kind(runs: Sequence[Run]) -> Lags | None:
    """The lags that the responses' kind leaves no doubt of, so that nothing is measured."""
    trials = kind_of(runs) == "trials" or all(trial_seconds(run.response) for run in runs)
    return Lags(0, 0) if trials else None


def usual_window(runs: Sequence[Run]) -> Window | None:
    """The lags that go with the responses' kind, and stand unless the runs show others."""
    kind, rate = kind_of(runs), runs[0].response.rate
    if kind == "counts" and rate >= _FAST_COUNTS:
        lags = _NEURAL.samples(rate)
    elif kind == "bold" and rate * _HAEMODYNAMIC.last >= 1:
        lags = _HAEMODYNAMIC.samples(rate)
    else:
        return None
    most = max(len(run.response) for run in runs) - 1
    return min(lags[0], most), min(lags[-1], most)


def measure_delays(
    inputs: Sequence[Inputs],
    bands: Sequence[Band],
    rate: Fraction,
    usual: Window | None,
    nonlinear: bool = False,
) -> dict[str, Delay | None]:
    """The delay of the responses after each band's features, by the band's name."""
    longest = max(len(each.response) for each in inputs)
    reach = min(max(math.ceil(_SECONDS * rate), _FEWEST_LAGS), _MOST_LAGS, (longest - 1) // 2)
    if not reach:
        return {band.name: None if usual else Delay(0, 0, 0) for band in bands}
    stretches = _stretches(inputs)
    valid = np.concatenate([_valid(*each) for each in stretches])
    responses = [read_excerpt(run.response, rows, _CHANNELS) for run, rows in stretches]
    Y = _cleaned(stretches, np.where(valid[:, None], np.concatenate(responses), np.nan))
    Y = _scaled(Y, together=False).clip(-8, 8)  # so that one artefact is not a delay
    found = {}
    for index, band in enumerate(bands):
        features = [read_excerpt(run.features[index], rows, _FEATURES) for run, rows in stretches]
        first = _first_showings(features, rate)
        X = _scaled(_cleaned(stretches, np.concatenate(features)), band.scaling == "together")
        del features
        scanned = (*_without_repeats(X, Y, valid, first), reach, usual)
        delay = find_delay(*scanned)
        found[band.name] = with_nonlinear_lags(delay, *scanned) if nonlinear else delay
    return found


def lags_from(
    delays: dict[str, Delay | None], runs: Sequence[Run], risk: str | None = None
) -> tuple[dict[str, Lags], str]:
    """Each feature space's lags, and how they were arrived at, in words.

    `risk` says why a fit must not go ahead if no delay shows. Where the usual lags of the
    responses' kind stand, there is nothing to say.
    """
    rate = runs[0].response.rate
    if usual := usual_window(runs):
        return _usual_or_shown(delays, usual, rate, keep=bool(risk))
    blind = blind_lags(runs).samples(rate)[-1]
    windows = {
        name: (each.first, each.last) if each.evidence == "clear" else (0, max(each.last, blind))
        for name, each in delays.items()
        if each and each.peak >= 0 and each.evidence != "hint"
    }
    if not windows:
        if ahead := _ahead(delays, rate):
            raise InputError(ahead)
        if kind_of(runs) == "counts":
            return dict.fromkeys(delays, _NEURAL), f"{NO_DELAY}, so the default for counts"
        if risk:
            raise _ask(NO_DELAY, risk)
        hinted = [each.last for each in delays.values() if each]
        last = 0 if hinted and not any(hinted) else max([blind, *hinted])
        window = f"0 to {_seconds(last, rate)} s" if last else "0 s, which did best"
        note = f"{NO_DELAY} in the training runs, so the fit is at {window}"
        return dict.fromkeys(delays, lags_in_samples(0, last, rate)), note
    # A complex cell's slight linear part shows only some of the lags that it has.
    found = [each for name in windows if (each := delays[name])]
    if risk and any(d.last for d in found) and max(d.explained for d in found) < _FAINT:
        raise _ask(f"only a faint delay of {_seconds(found[0].peak, rate)} s showed", risk)
    if risk and any(d.last and d.hidden for d in found):
        raise _ask("two-valued features hide the lags of any products", risk)
    return _described(delays, windows, spanning(windows.values()), rate)


def _usual_or_shown(
    delays: dict[str, Delay | None], usual: Window, rate: Fraction, keep: bool
) -> tuple[dict[str, Lags], str]:
    """The `usual` lags, but for spaces that show others. With `keep`, those get both."""
    shown = {name: d for name, d in delays.items() if d and d.peak >= 0 and d.evidence != "hint"}
    moved = {name: (d.first, d.last) for name, d in shown.items() if d.leaves(usual)}
    if not moved:
        return dict.fromkeys(delays, lags_in_samples(*usual, rate)), "" if shown else _ahead(
            delays, rate
        )
    if keep:
        moved = {name: spanning([usual, window]) for name, window in moved.items()}
    others = spanning([usual, *moved.values()])
    return _described(delays, dict.fromkeys(shown, usual) | moved, others, rate)


def _ahead(delays: dict[str, Delay | None], rate: Fraction) -> str:
    """What to say if the responses come before some features."""
    for name, each in delays.items():
        if each and each.peak < 0:
            return (
                f"{AHEAD} {_seconds(-each.peak, rate)} s before the features {name!r}, and not "
                "after; check the clocks or, if that is meant, give negative `lags`"
            )
    return ""


def _described(
    delays: dict[str, Delay | None], windows: dict[str, Window], others: Window, rate: Fraction
) -> tuple[dict[str, Lags], str]:
    """As `lags_from`. Spaces that are not in `windows` get the `others`."""
    lags, notes = {}, []
    for name, each in delays.items():
        first, last = windows.get(name, others)
        lags[name] = lags_in_samples(first, last, rate)
        text = f"{_seconds(first, rate)}{f' to {_seconds(last, rate)}' * (last > first)} s"
        if each is None or name not in windows:
            text += f" like the others, as {NO_DELAY}"
        elif last > first:
            text += f", strongest at {_seconds(each.peak, rate)} s"
        notes.append(f"{name} {text}" if len(delays) > 1 else text)
    return lags, f"measured on the training runs: {'; '.join(notes)}"


def _ask(finding: str, risk: str) -> InputError:
    return InputError(
        f"{finding} between the features and the responses of the training runs, and {risk}; give "
        "`lags` in seconds: Lags(0, 0) for trials, or such as Lags(0, 0.2) for neurons and "
        "Lags(2, 8) for fMRI"
    )


def blind_lags(runs: Sequence[Run]) -> Lags:
    """The usual window, or else a short one from 0, for when nothing shows where to look."""
    rate, longest = runs[0].response.rate, max(len(run.response) for run in runs)
    if usual := usual_window(runs):
        return lags_in_samples(*usual, rate)
    last = np.clip(math.floor(rate / 5), _FEWEST_BLIND_LAGS, _MOST_BLIND_LAGS)
    return lags_in_samples(0, min(int(last), longest // 4), rate)


def _seconds(samples: int, rate: Fraction) -> str:
    return f"{float(samples / rate):.4g}"


def _stretches(inputs: Sequence[Inputs]) -> list[Excerpt]:
    """Unbroken stretches from all over the runs: all of them, if they are small."""
    columns = min(max(each.shape[1] for each in inputs[0].features), _FEATURES)
    columns += min(inputs[0].response.shape[1], _CHANNELS)
    wanted = min(max(_VALUES // columns, _STRETCH), _MOST_SAMPLES)
    spans = []
    for run in in_own_order(inputs):
        first, last = valid_rows(run)[[0, -1]].tolist()
        edges = np.linspace(first, last + 1, math.ceil((last + 1 - first) / _STRETCH) + 1)
        for start, stop in pairwise(edges.astype(int).tolist()):
            if run.valid is None or run.valid[start:stop].any():
                spans.append((run, start, stop))
    count = math.ceil(len(spans) * min(1, wanted / sum(stop - start for _, start, stop in spans)))
    chosen = (spans[int((at + 0.5) * len(spans) / count)] for at in range(count))
    return [(run, np.arange(start, stop)) for run, start, stop in chosen]


def _valid(run: Inputs, rows: Indices) -> Flags:
    return np.ones(len(rows), bool) if run.valid is None else run.valid[rows]


def _cleaned(stretches: list[Excerpt], values: Values) -> Values:
    """The stretches' `values`, end to end, cleaned in place as in a fit, and zero if missing."""
    sizes = [len(rows) for _, rows in stretches]
    groups = np.repeat(np.unique([r.group for r, _ in stretches], return_inverse=True)[1], sizes)
    for rows in np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1]):
        values[rows] = about_mean(values[rows])
    for (run, rows), block in zip(stretches, np.split(values, np.cumsum(sizes)[:-1]), strict=True):
        if run.nuisance is not None:
            signals = run.nuisance[rows]
            block -= signals @ np.linalg.lstsq(signals, block, rcond=1e-3)[0]
            block[~_valid(run, rows)] = 0
    return values


def _scaled(values: Values, together: bool) -> Values:
    """The columns that vary, each with unit variance, or else `together`."""
    powers = np.einsum("ij,ij->j", values, values) / len(values)
    values, powers = values[:, powers > 0], powers[powers > 0]
    values /= np.sqrt(powers.mean() if together and len(powers) else powers)
    return values


def _first_showings(features: list[Values], rate: Fraction) -> Indices:
    """Where each sample is first shown as part of a clip.

    An image that comes again in a new order has other neighbours, and so is no repeat here.
    """
    own = np.arange(sum(map(len, features)))
    matches = match([of_rows(each, seconds=float(1 / rate)) for each in features])
    if matches is None:
        return own
    clips = np.cumsum(np.diff(matches.first - own, prepend=0) != 0)
    return np.where(np.bincount(clips)[clips] >= _SHORTEST_CLIP, matches.first, own)


def _without_repeats(
    X: Values, Y: Values, valid: Flags, first: Indices
) -> tuple[Values, Values, Flags]:
    """Each sample once, with the mean of its responses.

    A response that is locked to a repeated clip would otherwise seem to follow it at every lag.
    """
    new, which = np.unique(first, return_inverse=True)
    if len(new) == len(first):
        return X, Y, valid
    sums = np.stack([np.bincount(which, column) for column in Y.T], axis=1)
    counts = np.bincount(which, valid)
    return about_mean(X[new]), sums / np.maximum(counts, 1)[:, None], counts > 0
