"""Word vectors from which words occur near which, after Huth et al. (2016)."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, repeat
from os import PathLike as Pathish
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import Stimulus
from encoding.features.words.space import as_words, require_words
from encoding.features.words.vocabulary import VocabularySpace, bare
from streams.channels import Columns
from streams.errors import InputError, check_count
from streams.io.words.corpus import corpus_files, corpus_words
from streams.storage.files import PathLike, existing
from streams.storage.fingerprints import fingerprint
from streams.storage.records import storable

_BLOCK_WORDS = 2**15
_MOST_CELLS = 2**28


@storable("cooccurrence")
@dataclass(frozen=True, eq=False)
class Cooccurrence(VocabularySpace):
    """How often each word comes within `window` words of each basis word.

    log(1 + count) is z-scored for each basis word, and then for each word. Letter case and
    punctuation are ignored. A model keeps the vectors, and does not need the corpus again.

    Parameters
    ----------
    corpus : path or several, optional
        UTF-8 text files, transcripts, or folders of them. No window crosses from one file to the
        next. By default the training transcripts alone.
    basis : int or list of words
        The columns: that many of the commonest words, or these.
    window : int
    size : int
        The most words in the vocabulary, commonest first.
    min_count : int
        Rarer words are unknown.
    """

    corpus: PathLike | Sequence[PathLike] | None = None
    _: KW_ONLY
    basis: int | Sequence[str] = 985
    window: int = 15
    size: int = 20000
    min_count: int = 2
    learnt: tuple[list[str], list[str], NDArray[np.float32]] | None = field(
        default=None, repr=False
    )
    """The words, the basis words, and the (words, basis words) vectors."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corpus is not None:
            given = [self.corpus] if isinstance(self.corpus, str | Pathish) else self.corpus
            paths = tuple(str(Path(path).expanduser().absolute()) for path in given)
            object.__setattr__(self, "corpus", paths)
        width: Any = self.basis
        if isinstance(width, Iterable):
            object.__setattr__(self, "basis", tuple(dict.fromkeys(_folded(as_words(width)))))
            width = len(self.basis)  # type: ignore[arg-type]
        counts = {"basis": width, "window": self.window, "size": self.size}
        for key, value in {**counts, "min_count": self.min_count}.items():
            check_count(key, value, 2 if key in ("basis", "size") else 1)
        if width * self.size > _MOST_CELLS:
            raise InputError(f"Cooccurrence: basis × size can be {_MOST_CELLS:,} at most")

    def learn(self, stimuli: Sequence[Stimulus]) -> Self:
        if self.corpus is not None:
            return replace(self, learnt=self._learnt)
        # A story that was heard twice is no more evidence about its words.
        texts = dict.fromkeys(tuple(as_words(require_words(each, self))) for each in stimuli)
        return replace(self, learnt=self._count(lambda: texts, "the training transcripts"))

    @cached_property
    def _learnt(self) -> tuple[list[str], list[str], NDArray[np.float32]]:
        if self.learnt is not None:
            return self.learnt
        if self.corpus is None:
            raise InputError(
                "Cooccurrence() has no vectors until it is fitted; use the model's, call "
                ".learn(transcripts), or give it a corpus"
            )
        paths: Any = self.corpus
        files = [file for path in paths for file in corpus_files(existing(path, "corpus"))]
        return self._count(lambda: map(corpus_words, files), ", ".join(paths))

    def _count(
        self, texts: Callable[[], Iterable[Iterable[str]]], where: str
    ) -> tuple[list[str], list[str], NDArray[np.float32]]:
        """Two passes over the texts, so that a corpus need not fit in memory."""
        written = Counter(chain.from_iterable(texts()))
        forms = {word: bare(word).lower() for word in written}
        counts: Counter[str] = Counter()
        for word, count in written.items():
            counts[forms[word]] += count
        del counts[""]
        ranked = sorted(counts, key=lambda word: (-counts[word], word))
        common = [word for word in ranked if counts[word] >= self.min_count]
        basis = list(self.basis) if isinstance(self.basis, Iterable) else common[: self.basis]
        words = common[: self.size]
        if min(len(words), len(basis)) < 2:
            raise InputError(
                f"{where}: fewer than two words occur {self.min_count} times; give more text"
            )
        if absent := [word for word in basis if word not in counts]:
            raise InputError(f"{where}: the basis words {absent[:12]} never occur; leave them out")
        # A last row and a last column take the other words, which is quicker than masking them.
        table = np.zeros((len(words) + 1, len(basis) + 1))
        rows, columns = ({word: at for at, word in enumerate(each)} for each in (words, basis))
        cells = {
            word: rows.get(form, len(words)) * table.shape[1] + columns.get(form, len(basis))
            if form
            else -1
            for word, form in forms.items()
        }
        for text in texts():
            _add_pairs(table, map(cells.get, text, repeat(-1)), self.window)
        table = np.log1p(table, out=table)[:-1, :-1]
        return words, basis, _z_scored(_z_scored(table, 0), 1).astype(np.float32)

    @cached_property
    def _rows_of_words(self) -> dict[str, int]:
        return {word: row for row, word in enumerate(self._learnt[0])}

    def _index(self) -> Mapping[str, int]:
        return self._rows_of_words

    def _vectors(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        return self._table[rows]

    @cached_property
    def _table(self) -> NDArray[np.float32]:
        return np.asarray(self._learnt[2])  # a saved model leaves it on disk

    def content(self) -> str:
        return fingerprint(self._learnt[0], self._table)

    def columns(self) -> Columns:
        return Columns.of(name=self._learnt[1])


def _folded(words: Iterable[str]) -> Iterator[str]:
    return filter(None, (bare(word).lower() for word in words))


def _add_pairs(table: NDArray[Any], cells: Iterator[int], window: int) -> None:
    """Count each pair of words of one text.

    A word's cell is where its own row and column of `table` meet, or −1 if it is only punctuation.
    """
    past, counts = np.empty(0, np.intp), table.reshape(-1)
    while len(block := np.fromiter(islice(cells, _BLOCK_WORDS), np.intp)):
        text = np.concatenate([past, block[block >= 0]])
        columns = text % table.shape[1]
        rows = text - columns
        for distance in range(1, min(window, len(text) - 1) + 1):
            first = max(len(past), distance)
            later, earlier = slice(first, None), slice(first - distance, -distance)
            np.add.at(counts, rows[later] + columns[earlier], 1.0)
            np.add.at(counts, rows[earlier] + columns[later], 1.0)
        past = text[-window:]


def _z_scored(values: NDArray[Any], axis: int) -> NDArray[Any]:
    spread = values.std(axis, keepdims=True)
    values -= values.mean(axis, keepdims=True)
    values /= np.where(spread > 1e-12, spread, np.inf)
    return values
