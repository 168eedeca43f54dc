"""Which frames of a stimulus repeat earlier ones: the one test of "the same stimulus".

A repeat is a distinctive image, or a stretch that would not recur by chance.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.distinctive import (
    MOST_CONDITIONS,
    MOST_PLAIN_CONDITIONS,
    frame_bits,
    is_predictable,
    like_words,
    telling_bits,
)
from encoding.holdout.exact import Indices, first_of, recurs, repeated_stretches, tokens_of
from encoding.holdout.marks import EXACT_SUMS, LOSSY, Hashes, Marks, contrast, hashed, of_some_sums
from encoding.holdout.near import COMPRESSION, repeated_clips, repeated_stills, roots

# What a frame of a stretch is taken to carry. Behaviour and smoothed sound change slowly.
_USUAL_BITS = {"values": 2.0, "sound": 1.0, "pictures": 4.0, "events": 4.0}
# In seconds. A few stimuli that change faster are flicker, whose sequence is the stimulus.
_FLICKER, _BRIEFEST_STILL, _STRIDE = 0.25, 0.04, 0.2
# One in eight such scenes would recur by chance.
_RARE_BITS = 3


@dataclass(frozen=True, eq=False)
class Matches:
    """One entry for each frame of all runs, end to end."""

    first: Indices
    """The frame's first showing, which is itself unless it is a repeat."""
    blank: NDArray[np.bool_]

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.first < np.arange(len(self.first))))


def match(marks: Sequence[Marks], conditions: bool = False) -> Matches | None:
    """Runs' marks of one kind and width, compared. None if nothing is repeated.

    With `conditions`, a handful of stimuli and runs that are the same throughout count too.
    """
    found = [_match(marks, conditions)]
    if _may_hide_repeats(marks):
        for sums in (slice(0, 3), slice(1, 4), slice(1, 3)):
            found.append(_match([of_some_sums(each, sums) for each in marks], conditions))
    return max(found, key=lambda each: each.count if each else 0)


def _may_hide_repeats(marks: Sequence[Marks]) -> bool:
    """Whether graded features recur more without their first and last columns, the covariates."""
    if marks[0].kind != "values" or marks[0].width < 2 * EXACT_SUMS or not sum(map(len, marks)):
        return False
    examples = np.sort(np.concatenate([np.asarray(each.examples) for each in marks[:8]]), axis=0)
    if np.median(np.count_nonzero(np.diff(examples, axis=0), axis=0)) < MOST_CONDITIONS:
        return False
    sums = np.concatenate([np.asarray(each.sketches) for each in marks]).view(np.uint32).T
    inner = _again(hashed(*sums[1:3]))
    return inner > MOST_CONDITIONS and inner > 1.5 * _again(hashed(*sums))


def _again(hashes: Hashes) -> int:
    return int(np.count_nonzero(np.diff(np.sort(hashes)) == 0))


def _match(marks: Sequence[Marks], conditions: bool) -> Matches | None:
    kind, lengths = marks[0].kind, [len(each) for each in marks]
    if sum(lengths) < 2:
        return None
    sketches = np.concatenate([np.asarray(each.sketches) for each in marks])
    frames = np.arange(len(sketches))
    if kind == "declared":
        return _found(np.where(sketches == 0, frames, first_of(sketches)), sketches == 0)
    tokens, resolved = (sketches, np.inf) if kind == "events" else tokens_of(sketches)
    lossy, run = (
        kind in LOSSY,
        np.repeat(np.arange(len(marks), dtype="i4"), lengths),
    )
    if not lossy and not recurs(tokens):
        return None
    changes = np.append(True, (tokens[1:] != tokens[:-1]) | (run[1:] != run[:-1]))
    heads = np.flatnonzero(changes)
    held = np.diff(heads, append=len(tokens))
    _, kinds = np.unique(tokens[heads], return_inverse=True)
    blank = np.repeat(_blanks(marks[0], sketches[heads], kinds, held), held)
    count, dwell = len(np.unique(tokens[~blank])), _duration(marks) / len(heads)
    first, images = frames, False
    if kind == "events":
        first = np.where(_telling_scenes(marks, tokens, changes), first_of(tokens), frames)
    elif kind != "sound" and count > MOST_CONDITIONS:
        visits_of_each = np.bincount(kinds[~blank[heads]])
        images = not like_words(visits_of_each) and frame_bits(marks) >= telling_bits(count)
    if kind != "events" and (
        (images and resolved >= telling_bits(count) - 4)
        or (conditions and _are_trials(count, held[~blank[heads]], dwell))
    ):
        first = np.where(blank & (not conditions), frames, first_of(tokens))
    if images or count > MOST_PLAIN_CONDITIONS or dwell < _FLICKER:
        # An event's place in its sequence is enough. How long a frame is held is part of it.
        visits = tokens[heads] if kind == "events" else hashed(tokens[heads], held)
        earlier = repeated_stretches(visits, run[heads], _USUAL_BITS[kind], kind == "values")
        if kind == "values":
            again = np.unique(run[heads[earlier < np.arange(len(heads))]])
            plain = [at for at in again if is_predictable(np.asarray(marks[at].sketches))]
            earlier = np.where(np.isin(run[heads], plain), np.arange(len(heads)), earlier)
        within = np.minimum(frames - np.repeat(heads, held), np.repeat(held[earlier], held) - 1)
        moved = np.repeat(earlier < np.arange(len(heads)), held)
        first = np.minimum(first, np.where(moved, np.repeat(heads[earlier], held) + within, frames))
    if lossy and count > MOST_PLAIN_CONDITIONS:
        first = np.minimum(first, _near(marks, sketches, run, first == frames, blank, images))
    if conditions:
        first = np.minimum(first, _same_runs(marks, tokens))
    return _found(first, blank)


def _found(first: Indices, blank: NDArray[np.bool_]) -> Matches | None:
    return Matches(roots(first), blank) if np.any(first < np.arange(len(first))) else None


def _duration(marks: Sequence[Marks]) -> float:
    """Of all the runs' frames, in seconds."""
    ends = (each.extents(np.array([0, len(each) - 1])) for each in marks if len(each))
    return float(sum(np.ptp(each) for each in ends) * marks[0].seconds)


def _telling_scenes(
    marks: Sequence[Marks], tokens: Hashes, changes: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Sets of labels too unlikely to recur by chance or, if most of those do, somewhat unlikely."""
    bits = np.concatenate([np.asarray(each.examples) for each in marks])
    rare = bits >= np.log2(len(tokens)) + _RARE_BITS
    counts = np.unique(tokens[rare & changes], return_counts=True)[1]
    if len(counts) > MOST_PLAIN_CONDITIONS and np.mean(counts > 1) > 0.5:
        return np.asarray(np.isin(tokens, tokens[rare]))
    return np.asarray(bits >= telling_bits(len(tokens)))


def _are_trials(count: int, held: Indices, dwell: float) -> bool:
    """Whether a handful of stimuli are shown, one a frame."""
    few = 1 < count <= MOST_PLAIN_CONDITIONS and dwell >= _FLICKER
    return bool(few and np.median(held) <= 2)


def _blanks(
    like: Marks, sketches: NDArray[np.generic], kinds: Indices, held: Indices
) -> NDArray[np.bool_]:
    """Which visits show nothing: zeros, an even grey, or the one frame that fills the pauses."""
    if like.kind == "events":
        return np.zeros(len(kinds), bool)
    spread = contrast(like.kind, np.asarray(sketches, np.float32))
    blank = spread <= (0.02 * np.percentile(spread, 90) if like.kind != "values" else 0)
    shown = np.bincount(kinds, held)
    usual = kinds == shown.argmax()
    if len(shown) > 1 and shown.max() > 3 * np.partition(shown, -2)[-2]:
        long = held[usual].mean() >= 3 * np.median(held[~usual])
        blank |= usual & (long or shown.max() >= 0.1 * shown.sum())
    return np.asarray(blank)


def _near(
    marks: Sequence[Marks],
    sketches: NDArray[np.float32],
    run: NDArray[np.integer],
    new: NDArray[np.bool_],
    blank: NDArray[np.bool_],
    images: bool,
) -> Indices:
    most, frame = np.inf, marks[0].step * marks[0].seconds
    if marks[0].kind == "pictures":
        most = COMPRESSION * max(np.abs(np.asarray(each.examples)).max() for each in marks)
    if images and np.mean(np.any(sketches[1:] != sketches[:-1], axis=1)) < frame / _BRIEFEST_STILL:
        stills = repeated_stills(sketches, contrast("pictures", sketches), ~blank, most)
        if stills is not None:
            return stills
    return repeated_clips(sketches, run, new, max(1, round(_STRIDE / frame)), most)


def _same_runs(marks: Sequence[Marks], tokens: Hashes) -> Indices:
    """Each frame's place in the first run that is the same as its own throughout."""
    starts, known = np.cumsum([0, *map(len, marks)]), dict[tuple[bytes, bytes], int]()
    first = np.arange(len(tokens))
    for each, start, stop in zip(marks, starts, starts[1:], strict=False):
        times = b"" if each.times is None else np.asarray(each.times).round(3).tobytes()
        first[start:stop] += known.setdefault((tokens[start:stop].tobytes(), times), start) - start
    return first
