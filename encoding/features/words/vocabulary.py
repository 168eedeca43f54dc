"""Word spaces with one vector for each word of a vocabulary, and what becomes of other words."""

import re
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.features.words.space import Words, WordSpace, as_words, without_capitals
from streams.compute.devices import Device
from streams.errors import InputError, listed
from streams.events import EventTable
from streams.matrices import LazyMatrix, Matrix

# Fewer known words than this, in a transcript this long, means another language or a wrong file.
_LEAST_KNOWN, _LONG_ENOUGH = 0.1, 20
# Not n't: "do" is no stand-in for "don't".
_CLITIC = re.compile(r"(?<=\w)('s|'m|'d|'re|'ve|'ll)$", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class WordCoverage:
    """How many `words` there are, and how often each `unknown` one occurs, commonest first."""

    words: int
    unknown: dict[str, int]

    @property
    def share(self) -> float:
        """Of the words, how many are known."""
        return 1 - sum(self.unknown.values()) / max(1, self.words)

    def __repr__(self) -> str:
        missing = f"; unknown: {listed(list(self.unknown), 8)}" if self.unknown else ""
        known = self.words - sum(self.unknown.values())
        return f"Coverage({known:,} of {self.words:,} words known, {self.share:.1%}{missing})"


@dataclass(frozen=True)
class VocabularySpace(WordSpace):
    """A word is looked up as written, and then without its punctuation, in other letter cases,
    and without an ending such as 's. One that is still unknown has a vector of zeros.
    """

    @abstractmethod
    def _index(self) -> Mapping[str, int]:
        """For each word, the number by which `_vectors` finds it."""

    @abstractmethod
    def _vectors(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        """(rows, features)."""

    @property
    def vocabulary(self) -> tuple[str, ...]:
        """The words that have a vector."""
        return tuple(self._index())

    def _rows(self, words: Words) -> NDArray[np.intp]:
        index, given = self._index(), as_words(words)
        given = without_capitals(given) if isinstance(words, EventTable) else given
        found = {word: index[word] if word in index else _find(word, index) for word in set(given)}
        return np.array([found[word] for word in given], np.intp)

    def knows(self, words: Words) -> NDArray[np.bool_]:
        """Which of the words have a vector."""
        return self._rows(words) >= 0

    def coverage(self, words: Words | Iterable[EventTable]) -> WordCoverage:
        """Count the unknown words of one transcript, of several, or of a list."""
        items: Sequence[Any] = [words] if isinstance(words, str | EventTable) else list(words)
        if not all(isinstance(item, EventTable) for item in items):
            items = [words if isinstance(words, str) else items]
        pairs = [pair for i in items for pair in zip(as_words(i), self.knows(i), strict=True)]
        unknown = Counter(word for word, known in pairs if not known)
        return WordCoverage(len(pairs), dict(unknown.most_common()))

    def check(self, transcript: EventTable) -> None:
        found = self.coverage(transcript)
        if found.share < _LEAST_KNOWN and found.words >= _LONG_ENOUGH:
            raise InputError(
                f"{transcript.name}: {type(self).__name__} knows only {found.share:.0%} of its "
                f"words, and not {listed(list(found.unknown), 6)}; check that both are in one "
                "language, and that the transcript holds words rather than phones or sentences"
            )

    def embed(self, words: Words) -> NDArray[np.float32]:
        """(words, features), with zeros for unknown words."""
        return np.asarray(self.in_context(words))

    def in_context(self, words: Words, *, device: str | Device = "auto") -> Matrix:
        rows, which = np.unique(self._rows(words), return_inverse=True)
        known = self._vectors(rows[rows >= 0])
        return _LookedUp(np.pad(known, [(len(rows) - len(known), 0), (0, 0)]), which)


class _LookedUp(LazyMatrix):
    """Each distinct word is held once."""

    def __init__(self, vectors: NDArray[np.float32], which: NDArray[np.intp]) -> None:
        self.vectors, self.which = vectors, which
        self.shape, self.dtype = (len(which), vectors.shape[1]), vectors.dtype

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        return self.vectors[self.which[start:stop], columns]


def letters(word: str) -> slice:
    """From a word's first letter or digit to its last."""
    # Not \w, which would leave the vowel signs off the end of a Hindi or Thai word.
    kept = [at for at, letter in enumerate(word) if unicodedata.category(letter)[0] in "LMN"]
    return slice(kept[0], kept[-1] + 1) if kept else slice(0, 0)


def bare(word: str) -> str:
    """A word without the punctuation around it, and with plain apostrophes."""
    word = unicodedata.normalize("NFC", word).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return word[letters(word)]


def _find(word: str, index: Mapping[str, int]) -> int:
    core = bare(word)
    for form in (word, core, core.replace(" ", "_"), _CLITIC.sub("", core)):
        for spelling in (form, form.lower(), form.capitalize(), form.upper()):
            if spelling in index:
                return index[spelling]
    return -1
