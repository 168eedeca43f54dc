"""Which frames of a stimulus repeat earlier ones: the one test of "the same stimulus".

A repeat is a distinctive image, or a stretch that would not recur by chance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.distinctive import (
    MOST_CONDITIONS,
    MOST_PLAIN_CONDITIONS,
    are_stripes,
    frame_bits,
    kind_of_values,
    like_words,
    telling_bits,
)
from encoding.holdout.exact import first_of, recurrences, repeated_stretches, tokens_of
from encoding.holdout.marks import (
    EXACT_SUMS,
    LOSSY,
    Hashes,
    Marks,
    contrast,
    hashed,
    of_some_sums,
    varying,
)
from encoding.holdout.near import COMPRESSION, repeated_clips, repeated_stills, roots
from encoding.holdout.rescaled import repeated_rescaled
from streams.compute.stash import require
from streams.matrices import Indices, Matrix
from streams.sources import spans

# What a frame of a stretch is taken to carry. Behaviour and smoothed sound change slowly.
_USUAL_BITS = {"values": 2.0, "sound": 1.0, "pictures": 4.0, "events": 4.0}
# Frames that are equal to the last bit carry more, and those of a moving shape hardly any.
_EXACT_BITS, _SHIFTED_BITS, MOST_EXACT = 8.0, 0.25, 50_000
_LONG_SEQUENCE = 96  # bits: some 30 events of ten kinds
_REGRADED_SECONDS = 3
_STRIPE_BITS = 1.5  # a second
_LEVELLED = 0.15  # of a frame's own contrast or loudness
# In seconds: frames held for less than _FLICKER are flicker, which is matched as a sequence; a
# still image lasts at least _BRIEFEST_STILL; clips are compared at frames _STRIDE apart.
_FLICKER, _BRIEFEST_STILL, _STRIDE = 0.25, 0.04, 0.2
# Bits beyond log2(scenes) that make a scene rare: 3 leaves a chance of one in eight that it recurs.
_RARE_BITS = 3
_HASHED = 2**16
INNER = slice(1, 3)
"""The sums that leave out the first and the last columns."""
# The bytes that a frame takes while its repeats are found.
_EACH_FRAME = 260


@dataclass(frozen=True, eq=False)
class Matches:
    """One entry for each frame of all runs, end to end."""

    first: Indices
    """The frame's first showing, which is itself unless it is a repeat."""
    blank: NDArray[np.bool_]

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.first < np.arange(len(self.first))))


def match(
    marks: Sequence[Marks], conditions: bool = False, trials: bool = False, since: int = 0
) -> Matches | None:
    """Runs' marks of one kind and width, compared. None if nothing is repeated.

    With `conditions`, runs that are the same throughout count too, however plain. With `trials`,
    so do conditions that are shown one a sample. Repeats among runs before `since` may be missed.
    """
    found = [_match(marks, conditions, trials, since)]
    if _may_hide_repeats(marks):
        for sums in (slice(0, 3), slice(1, 4), slice(1, 3)):
            found.append(_match([of_some_sums(each, sums) for each in marks], conditions, trials))
    wide = marks[0].kind == "values" and marks[0].width >= 2 * EXACT_SUMS
    quick = len(marks) > 1 and sum(map(len, marks)) <= MOST_EXACT
    if wide and quick and not any(found) and kind_of_values(marks) == "graded":
        # Each run may have a gain of its own.
        found.append(_match([_at_unit_size(each) for each in marks], conditions, trials))
    return max(found, key=lambda each: each.count if each else 0)


def _at_unit_size(marks: Marks) -> Marks:
    sketches = np.asarray(marks.sketches)
    sizes = contrast(marks.kind, sketches)[:, None]
    return replace(marks, sketches=sketches / np.where(sizes > 0, sizes, 1), standard=None)


def _may_hide_repeats(marks: Sequence[Marks]) -> bool:
    """Whether graded features recur more without their first and last columns, the covariates."""
    if marks[0].kind != "values" or marks[0].width < 2 * EXACT_SUMS or not sum(map(len, marks)):
        return False
    examples = np.sort(np.concatenate([np.asarray(each.examples) for each in marks[:8]]), axis=0)
    if np.median(np.count_nonzero(np.diff(examples, axis=0), axis=0)) < MOST_CONDITIONS:
        return False
    sketches = [each.sketches for each in marks]
    inner = recurrences(exact_hashes(sketches, INNER))
    if inner <= chance_recurrences(sum(map(len, marks))):
        return False
    return inner > 1.5 * recurrences(exact_hashes(sketches, slice(None)))


def chance_recurrences(count: int) -> float:
    """How many of so many frames may share their `INNER` sums, which are two float32 numbers."""
    return MOST_CONDITIONS + count**2 / 2**50


def exact_hashes(sketches: Sequence[Matrix], sums: slice) -> Hashes:
    """Of some `sums` of each frame, to the last bit."""
    hashes, done = np.empty(sum(map(len, sketches)), np.uint64), 0
    for each in sketches:
        for first, last in spans(0, len(each), _HASHED):
            part = np.asarray(each[first:last]).view(np.uint32).T
            hashes[done : (done := done + last - first)] = hashed(*part[sums])
    return hashes


def _match(
    marks: Sequence[Marks], conditions: bool, trials: bool, since: int = 0
) -> Matches | None:
    if sum(map(len, marks)) < 2:
        return None
    kind, parts = marks[0].kind, [np.asarray(each.sketches) for each in marks]
    if kind == "declared":
        sketches = np.concatenate(parts)
        first = np.where(sketches == 0, np.arange(len(sketches)), first_of(sketches))
        return _found(first, sketches == 0)

    def tokenised() -> tuple[Hashes, float]:
        return (np.concatenate(parts), np.inf) if kind == "events" else tokens_of(parts)

    centred = sum(each.standard is not None for each in marks) > 1
    if kind not in LOSSY and not centred and not recurrences(tokenised()[0]):
        return None
    count = sum(map(len, marks))
    what = f"finding the repeats among {count:,} frames"
    require(_EACH_FRAME * count, what, 'pass repeats="apart" if no stimulus is shown twice')
    tokens, resolved = tokenised()
    frames = _Frames(marks, np.concatenate(parts), tokens, resolved)
    first = np.minimum(frames.same_images(), frames.same_stretches())
    if centred:
        first = np.minimum(first, frames.rescaled())
    if kind in LOSSY and frames.count > MOST_PLAIN_CONDITIONS:
        first = np.minimum(first, frames.compressed(first == frames.places, since))
    if trials and frames.are_trials:
        first = np.minimum(first, first_of(tokens))
    if conditions:
        first = np.minimum(first, _same_runs(marks, tokens))
    return _found(first, frames.blank)


class _Frames:
    """Those of all runs, end to end. Each method gives every frame's first showing by one rule.

    A visit is a frame for as long as it is held. `resolved` is `tokens_of`'s.
    """

    def __init__(
        self, marks: Sequence[Marks], sketches: NDArray[Any], tokens: Hashes, resolved: float
    ) -> None:
        self.marks, self.sketches, self.tokens, self.resolved = marks, sketches, tokens, resolved
        self.kind, self.places = marks[0].kind, np.arange(len(tokens))
        self.run = np.repeat(np.arange(len(marks), dtype="i4"), [len(each) for each in marks])
        self.changes = np.append(True, (tokens[1:] != tokens[:-1]) | (np.diff(self.run) > 0))
        self.visits = np.flatnonzero(self.changes)
        self.held = np.diff(self.visits, append=len(tokens))
        _, kinds = np.unique(tokens[self.visits], return_inverse=True)
        blank = _blanks(marks[0], sketches[self.visits], kinds, self.held)
        self.blank, self.showings = np.repeat(blank, self.held), np.bincount(kinds[~blank])
        self.count = int(np.count_nonzero(self.showings))
        self.dwell = _duration(marks) / len(self.visits)
        self.flickers = self.dwell < _FLICKER
        self.stripes = self.kind == "pictures" and are_stripes(marks)
        self.values = kind_of_values(marks) if self.kind == "values" else ""

    @cached_property
    def are_images(self) -> bool:
        if self.kind in ("events", "sound") or self.count <= MOST_CONDITIONS:
            return False
        if self.stripes or self.values == "shifted" or like_words(self.showings):
            return False
        return frame_bits(self.marks) >= telling_bits(self.count)

    @property
    def are_trials(self) -> bool:
        """Whether conditions are shown about one a sample."""
        if self.kind == "events":
            begins = (np.floor(each.extents(np.arange(len(each)))[0]) for each in self.marks)
            steps = np.concatenate([np.diff(each) for each in begins])
            return bool(self.count > 1 and steps.all() and 2 * np.sum(steps == 1) > len(steps))
        shown = self.held[~self.blank[self.visits]]
        plain = self.count <= MOST_PLAIN_CONDITIONS or self._jump()
        return bool(self.count > 1 and plain and not self.flickers and np.median(shown) <= 2)

    def _jump(self) -> bool:
        """Whether a frame is no more like the one before than like any other."""
        values = self.sketches[self.visits[:4096]].astype(np.float64)
        return bool(np.sum(np.diff(values, axis=0) ** 2) > 1.4 * len(values) * values.var(0).sum())

    def same_images(self) -> Indices:
        if self.kind == "events":
            telling = _telling_scenes(self.marks, self.tokens, self.changes)
            return np.where(telling, first_of(self.tokens), self.places)
        if self.are_images and self.resolved >= telling_bits(self.count) - 4:
            return np.where(self.blank, self.places, first_of(self.tokens))
        few_columns = self.values == "graded" and 2 < self.marks[0].width < 12 and not self.flickers
        if (
            few_columns
            and self.count > MOST_PLAIN_CONDITIONS
            and not like_words(self.showings)
            and self._jump()
        ):
            return np.where(self.blank, self.places, first_of(self._exact()))
        return self.places

    def _exact(self) -> Hashes:
        return hashed(*(self.sketches + 0).view(np.uint32).T)

    def same_stretches(self) -> Indices:
        if self.count < 2:
            return self.places
        usual, least = _USUAL_BITS[self.kind], 0
        few = self.count <= MOST_PLAIN_CONDITIONS and not (self.are_images or self.flickers)
        if few or self.values == "shifted":  # the order of a few blocks may well be fixed
            usual, least = math.log2(self.count) if few else _SHIFTED_BITS, _LONG_SEQUENCE
        elif self.stripes:  # a drifting grating is a condition, and minutes of bars are a film
            usual, least = _STRIPE_BITS * min(self.dwell, 1), _LONG_SEQUENCE
        first = self._stretches(self.tokens, usual, least)
        if self.values == "graded" and not few and len(first) <= MOST_EXACT:
            first = np.minimum(first, self._stretches(self._exact(), _EXACT_BITS, 0))
        return first

    def _stretches(self, tokens: Hashes, usual_bits: float, least_bits: float) -> Indices:
        # An event's place in its sequence is enough. How long a frame is held is part of it.
        visits, held = self.visits, self.held
        shown = tokens[visits] if self.kind == "events" else hashed(tokens[visits], held)
        wanders = self.kind == "values"
        earlier = repeated_stretches(shown, self.run[visits], usual_bits, wanders, least_bits)
        last = np.repeat(held[earlier], held) - 1
        within = np.minimum(self.places - np.repeat(visits, held), last)
        moved = np.repeat(earlier < np.arange(len(visits)), held)
        return np.where(moved, np.repeat(visits[earlier], held) + within, self.places)

    def rescaled(self) -> Indices:
        first = self.places.copy()
        if self.values in ("graded", "mixed") and self.marks[0].width >= 2 * EXACT_SUMS:
            centred = {at: m.standard for at, m in enumerate(self.marks) if m.standard is not None}
            places = np.flatnonzero(np.isin(self.run, list(centred)))
            earlier = repeated_rescaled([np.asarray(each) for each in centred.values()])
            counts = np.bincount(roots(earlier))
            if np.count_nonzero(counts) > MOST_PLAIN_CONDITIONS and not like_words(counts):
                first[places] = np.where(self.blank[places], places, places[earlier])
        return first

    def compressed(self, new: NDArray[np.bool_], since: int) -> Indices:
        """Among the `new` frames, and then again at any brightness, contrast or loudness."""
        most, frame = np.inf, self.marks[0].step * self.marks[0].seconds
        if self.kind == "pictures":
            most = COMPRESSION * max(np.abs(np.asarray(each.examples)).max() for each in self.marks)
        spread, sketches = contrast(self.kind, self.sketches), self.sketches
        levelled: Any = (
            varying(self.kind, sketches)
            / np.maximum(spread, np.median(spread) / 4 + 1e-30)[:, None]
        )
        changing = np.mean(np.any(sketches[1:] != sketches[:-1], axis=1))
        if self.are_images and changing < frame / _BRIEFEST_STILL:
            stills = repeated_stills(sketches, spread, ~self.blank, most)
            if stills is not None:
                return stills
        if self.stripes:
            return self.places
        stride = max(1, round(_STRIDE / frame))
        first = repeated_clips(sketches, self.run, new, stride, most, since)
        new = new & (first == self.places) & ~self.blank
        # A glimpse at another contrast may be a condition of the design.
        shortest = round(_REGRADED_SECONDS / frame) * (self.kind == "pictures")
        regraded = repeated_clips(levelled, self.run, new, stride, _LEVELLED, since, shortest)
        return np.minimum(first, regraded)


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


def _same_runs(marks: Sequence[Marks], tokens: Hashes) -> Indices:
    """Each frame's place in the first run that is the same as its own throughout."""
    starts, known = np.cumsum([0, *map(len, marks)]), dict[tuple[bytes, bytes], int]()
    first = np.arange(len(tokens))
    for each, start, stop in zip(marks, starts, starts[1:], strict=False):
        times = b"" if each.times is None else np.asarray(each.times).round(3).tobytes()
        first[start:stop] += known.setdefault((tokens[start:stop].tobytes(), times), start) - start
    return first
