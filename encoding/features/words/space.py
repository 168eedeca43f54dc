"""Timed words as features: a vector a word, summed onto a clock through a Lanczos filter."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.checks import require_events
from encoding.features.events import check_overlap
from streams.channels import Columns
from streams.clock import Clock, Number, exact_rate
from streams.compute.devices import Device
from streams.errors import InputError
from streams.events import EventTable
from streams.lanczos import LOBES, impulse_weights
from streams.matrices import Matrix
from streams.sources import Source, gather
from streams.storage.fingerprints import fingerprint
from streams.storage.records import storable
from streams.stream import Stream

Words = str | Iterable[str] | EventTable


@dataclass(frozen=True)
class WordSpace(FeatureSpace):
    """A vector for each word of a transcript, times its amplitude, low-pass filtered onto a clock.

    Vectors are summed and not averaged, so silence is zero and faster speech gives larger values.

    Parameters
    ----------
    at : {"middle", "onset"}
        The moment of a word at which it counts.
    """

    at: str = field(default="middle", kw_only=True)

    def __post_init__(self) -> None:
        if self.at not in ("middle", "onset"):
            raise InputError(
                f'{type(self).__name__}: at must be "middle" or "onset", not {self.at!r}'
            )

    @abstractmethod
    def embed(self, words: Words) -> NDArray[np.float32]:
        """(words, features): each word by itself, with no context."""

    @abstractmethod
    def columns(self) -> Columns:
        """What each feature is."""

    def in_context(self, words: Words, *, device: str | Device = "auto") -> Matrix:
        """(words, features) for running text. It may be lazy: `np.asarray` gives the values."""
        return self.embed(words)

    def content(self) -> str | None:
        """A hash of what the vectors come from, where that lies outside the settings."""
        return None

    def check(self, transcript: EventTable) -> None:
        """Refuse a transcript for which the features would mean nothing."""

    def __call__(
        self, stimulus: Stimulus, *, device: str | Device = "auto", rate: Number | str = 1
    ) -> Stream:
        """The features at `rate` Hz, from time zero (or any earlier word) to the last word."""
        table, hertz = require_words(stimulus, self), exact_rate(rate)
        first = math.floor(min(table.onset[0], 0) * hertz)
        length = max(math.ceil(table.stop * hertz), math.floor(table.onset[-1] * hertz) + 1) - first
        return self._stream(table, Clock(hertz, Fraction(first) / hertz, length), device)

    def on_clock(self, stimulus: Stimulus, clock: Clock, device: Device) -> Stream:
        table = require_words(stimulus, self)
        check_overlap(table, clock)
        return self._stream(table, clock, device)

    def _stream(self, table: EventTable, clock: Clock, device: str | Device) -> Stream:
        self.check(table)
        columns = self.columns()
        source = _Summed(self, table, clock, len(columns), device)
        return Stream(source, clock.rate, clock.start, columns)


def word_positions(space: WordSpace, transcript: EventTable, clock: Clock) -> NDArray[np.float64]:
    """When each word counts, in samples from the start of `clock`."""
    times = transcript.onset + transcript.duration * (0.5 if space.at == "middle" else 0)
    return (times - float(clock.start)) * float(clock.rate)


@storable("word rate")
@dataclass(frozen=True)
class WordRate(WordSpace):
    """One column: how many words each sample holds.

    As a band of its own it takes the responses to speech as such, which embeddings would claim.
    """

    def embed(self, words: Words) -> NDArray[np.float32]:
        return np.ones((len(as_words(words)), 1), np.float32)

    def columns(self) -> Columns:
        return Columns.of(name=["word rate"])


class _Summed(Source):
    computed = True

    def __init__(
        self, space: WordSpace, table: EventTable, clock: Clock, width: int, device: str | Device
    ) -> None:
        self.space, self.table, self.device = space, table, device
        self.name, self.shape, self.dtype = table.name, (clock.length, width), np.dtype(np.float32)
        self.positions = word_positions(space, table, clock)

    @cached_property
    def vectors(self) -> Matrix:
        return self.space.in_context(self.table, device=self.device)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "vectors"}

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return gather(self._compute, start, stop, self.block)

    def _compute(self, start: int, stop: int) -> NDArray[Any]:
        near = np.flatnonzero((self.positions > start - LOBES) & (self.positions < stop + LOBES))
        if not len(near):
            return np.zeros((stop - start, self.shape[1]), self.dtype)
        words = slice(near[0], near[-1] + 1)
        weights = impulse_weights(self.positions[words], start, stop) * self.table.amplitude[words]
        return np.asarray(weights.tocsr().astype(self.dtype) @ self.vectors[words], self.dtype)

    def fingerprint(self) -> str:
        words = self.table.fingerprint()
        return fingerprint(self.space, self.space.content(), words, self.positions, self.shape)


def require_words(stimulus: Any, space: FeatureSpace) -> EventTable:
    """`stimulus`, if it is a transcript with words in it."""
    need = f"{type(space).__name__} needs timed words, as read_words gives"
    table = require_events(stimulus, need, or_raw=False)
    if not len(table):
        raise InputError(f"{table.name} is an empty transcript: it holds no words")
    return table


def as_words(words: Words) -> list[str]:
    """A transcript's words, the words of a text, or a list as it is."""
    if isinstance(words, EventTable):
        return list(words.type.tolist())
    return words.split() if isinstance(words, str) else [str(word) for word in words]


def without_capitals(words: list[str]) -> list[str]:
    """Forced aligners write words in capitals, which no embedding has learnt from.

    A word is lowered if most words up to it are in capitals, so no later one has a say.
    """
    votes = [0 if w in ("I", "A") or w == w.swapcase() else 1 if w.isupper() else -1 for w in words]
    return [w.lower() if lead > 0 else w for w, lead in zip(words, accumulate(votes), strict=True)]


def numbered_columns(prefix: str, count: int) -> Columns:
    return Columns.of(name=[f"{prefix} {column}" for column in range(count)])
