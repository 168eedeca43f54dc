"""Knowing a recording again, however it was opened or cut, so that none is counted twice."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError
from streams.run import Run
from streams.sources import SlicedSource, Source
from streams.storage.fingerprints import fingerprint

Stretch = tuple[str, int, int]
"""A recording's hash, and consecutive samples of it that a run uses."""

NOT_HELD_OUT = (
    "its scores would not be held-out; pass other runs, or allow_fitted=True for a training score"
)

_HEAD, _COLUMNS, _MOST_VALUES = 32, 512, 2**24
# Trials with a few spikes can be equal by chance, so a stretch identifies a recording only if it
# changes direction _TELLING_TURNS times, or _VARIED_TURNS with over _TELLING_SAMPLES distinct rows.
_TELLING_TURNS, _TELLING_SAMPLES, _VARIED_TURNS = 64, 8, 12
_MOST_STRETCHES = 4096


def stretches_of(run: Run) -> tuple[Stretch, ...]:
    """Its valid samples, in the recording it was cut from and as a recording of its own."""
    own = whole = run.response.source
    first = 0
    while isinstance(whole, SlicedSource):
        first, whole = first + whole.first, whole.parent
    found = [(_beginning(whole), first)]
    if first:
        found.append((_beginning(own), 0))
    used = [(0, len(run.response))] if run.valid is None else _valid_spans(run.valid)
    return tuple((name, at + a, at + b) for name, at in found if name for a, b in used)


def _valid_spans(valid: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Past the limit, the longest stand for all. Filling the gaps would refuse an honest split."""
    edges = np.flatnonzero(np.diff(valid, prepend=False, append=False)).reshape(-1, 2)
    ties = np.random.default_rng(0).random(len(edges))
    longest = np.sort(np.argsort(edges[:, 0] - edges[:, 1] + ties)[:_MOST_STRETCHES])
    return [(first, last) for first, last in edges[longest].tolist()]


def all_stretches(runs: Iterable[Run]) -> tuple[Stretch, ...]:
    return tuple(each for run in runs for each in stretches_of(run))


def _beginning(source: Source) -> str:
    """A hash of the fewest first samples that tell a recording, or nothing if it is too plain."""
    length, width, count = source.shape[0], math.prod(source.shape[1:]), _HEAD
    columns = slice(None, None, math.ceil(width / _COLUMNS))
    while True:
        head = source.read_columns(0, min(length, count), columns).astype(np.float32)
        varied = count == _HEAD and len({row.tobytes() for row in head}) > _TELLING_SAMPLES
        if _turns(head) >= (_VARIED_TURNS if varied else _TELLING_TURNS):
            return fingerprint(head)
        if count >= length:
            return ""
        count *= 2
        if min(length, count) * width > _MOST_VALUES:
            return source.fingerprint() or ""


def _turns(head: NDArray[np.float32]) -> int:
    """How often a channel changes direction: three times a lone spike, smoothed or not."""
    series = head if len(head) > 2 else head.T
    slopes = (series[1:] > series[:-1]).astype(np.int8) - (series[1:] < series[:-1])
    return int(np.count_nonzero(slopes[1:] != slopes[:-1]))


def first_seen(runs: Sequence[Run], seen: Iterable[Stretch]) -> Run | None:
    """The first of `runs` that has a sample in common with what was `seen`."""
    spans: dict[str, list[tuple[int, int]]] = {}
    for recording, first, last in seen:
        spans.setdefault(recording, []).append((first, last))
    edges = {recording: np.transpose(each) for recording, each in spans.items()}
    for run in runs if spans else ():
        for recording, first, last in stretches_of(run):
            if recording in edges:
                starts, stops = edges[recording]
                if np.any((starts < last) & (first < stops)):
                    return run
    return None


def refuse_overlap(runs: Sequence[Run]) -> None:
    """Refuse runs that share samples, which a cross-validation would both fit and score."""
    marks = sorted((*each, at) for at, run in enumerate(runs) for each in stretches_of(run))
    for (recording, _, last, one), (following, first, _, other) in pairwise(marks):
        if recording == following and first < last and one != other:
            raise InputError(
                f"runs {one} ({runs[one]}) and {other} ({runs[other]}) hold the same recorded "
                "samples, so their scores would not be held-out; pass each sample once"
            )


def refuse_seen(
    runs: Sequence[Run], seen: Iterable[Stretch], fitted: str, harm: str = NOT_HELD_OUT
) -> None:
    """`seen` are the stretches of what the `fitted` model or decoder was fitted on."""
    if (run := first_seen(runs, seen)) is not None:
        raise InputError(f"the {fitted} was fitted on samples of {run}, so {harm}")
