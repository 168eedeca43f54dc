"""Word vectors from a word2vec, fastText or GloVe file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import Stimulus
from encoding.features.words.space import numbered_columns, require_words
from encoding.features.words.vocabulary import VocabularySpace
from streams.channels import Columns
from streams.errors import InputError, listed
from streams.io.words.vectors import VectorFile, open_vectors
from streams.storage.files import PathLike
from streams.storage.records import storable


@storable("word embedding")
@dataclass(frozen=True)
class WordEmbedding(VocabularySpace):
    """Each word's vector from a file. Unknown words are zeros, and `coverage` counts them.

    A model keeps the file's path and a hash of its bytes, and refuses a file that has changed.

    Parameters
    ----------
    path
        word2vec (text or binary), fastText `.vec` or GloVe; plain, gzipped or alone in a zip.

    Attributes
    ----------
    known : float
        In a fitted model, the share of the training words that have a vector.
    """

    path: PathLike
    known: float | None = field(default=None, kw_only=True)
    digest: str | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "path", str(Path(self.path).expanduser().absolute()))

    def _file(self) -> VectorFile:
        if self.digest is not None and not Path(self.path).exists():
            raise FileNotFoundError(
                f"{self.path}: the model's file of word vectors is gone; if it has moved, use "
                "cal.load(model, features={name: cal.WordEmbedding(new_path)})"
            )
        file = open_vectors(self.path)
        if self.digest not in (None, file.digest):
            raise InputError(
                f"{self.path} is not the file of word vectors that the model was fitted with; "
                "put that one back, or fit again"
            )
        return file

    def _index(self) -> Mapping[str, int]:
        return self._file().index

    def _vectors(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        return self._file().read(rows)

    def content(self) -> str:
        return self._file().digest

    def columns(self) -> Columns:
        return numbered_columns("dimension", self._file().width)

    def learn(self, stimuli: Sequence[Stimulus]) -> Self:
        found = self.coverage([require_words(stimulus, self) for stimulus in stimuli])
        if not found.share:
            raise InputError(
                f"{self.path} has none of the training words, such as "
                f"{listed(list(found.unknown), 6)}; check that both are in one language"
            )
        return replace(self, known=round(found.share, 4), digest=self.content())

    def moved_to(self, other: "WordEmbedding") -> Self:
        """A copy that finds the same file where `other` does."""
        moved = replace(self, path=other.path)
        moved.content()
        return moved
