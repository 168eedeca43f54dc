"""The words, categories or features that describe a space's axes."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from encoding.features.words.space import as_words, without_capitals
from encoding.features.words.vocabulary import VocabularySpace, bare
from encoding.semantics.features import SharedFeatures
from streams.errors import InputError
from streams.events import EventTable
from streams.io.words.corpus import corpus_files, corpus_words
from streams.storage.files import PathLike, existing

Transcripts = EventTable | PathLike | Iterable[EventTable | PathLike]

_COMMON_WORDS = 10_000


def item_names(features: SharedFeatures, words: Transcripts | None) -> list[str]:
    embedding = features.embedding
    if embedding is None:
        if words is not None:
            raise InputError("words= describes a space of word features, which this is not")
        return features.names
    if words is None:
        listed = embedding.vocabulary if isinstance(embedding, VocabularySpace) else ()
        return list(listed[:_COMMON_WORDS])
    several = isinstance(words, Iterable) and not isinstance(words, str | EventTable)
    texts: Any = words if several else [words]
    written = dict.fromkeys(word for text in texts for word in _words_of(text))
    items = list(dict.fromkeys(filter(None, map(bare, written))))
    if isinstance(embedding, VocabularySpace):
        known = np.array(items, str)[embedding.knows(items)].tolist()
        # "Dog" and "dog's" may both be looked up as "dog", which would then be listed thrice.
        entries = set(embedding.vocabulary)
        keys = [hash(vector.tobytes()) for vector in embedding.embed(known)] if known else []
        taken = {key for word, key in zip(known, keys, strict=True) if word in entries}
        items = []
        for word, key in zip(known, keys, strict=True):
            if word in entries or key not in taken:
                items.append(word)
                taken.add(key)
    if len(items) < 2:
        raise InputError("words= must hold at least two different words that have a vector")
    return items


def _words_of(text: Any) -> list[str]:
    if isinstance(text, EventTable):
        return without_capitals(as_words(text))
    # Path.is_file would raise for a text that is too long to be a name.
    if isinstance(text, str) and not ("." in text and os.path.isfile(text)):  # noqa: PTH113
        # A mistyped file's name would otherwise be placed as a word.
        return text.split() if not text.lower().endswith(".txt") else _words_of(Path(text))
    if not isinstance(text, str | os.PathLike):
        raise InputError(
            f"words= takes words, transcripts and text files, not a {type(text).__name__}"
        )
    files = corpus_files(existing(text, "text"))
    return [word for file in files for word in without_capitals(list(corpus_words(file)))]
