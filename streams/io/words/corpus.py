"""The words of a corpus, read as they are needed."""

import gzip
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from streams.errors import InputError
from streams.io.binary import parsing
from streams.io.text import format_of
from streams.io.words.reader import read_words

_TRANSCRIPTS = (".textgrid", ".srt", ".vtt", ".tsv", ".csv")
_DASHES = ("—", "–", "--", "…", "...")


def corpus_files(path: Path) -> list[Path]:
    """A file, or the .txt files and the transcripts anywhere in a folder."""
    if not path.is_dir():
        return [path]
    files = sorted(
        file
        for file in path.rglob("*")
        if file.is_file()
        and format_of(file) in (".txt", *_TRANSCRIPTS)
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not files:
        raise InputError(f"{path} holds no .txt file and no transcript")
    return files


def corpus_words(path: Path) -> Iterator[str]:
    """The words of a transcript, or of UTF-8 text that may be gzipped."""
    if format_of(path) in _TRANSCRIPTS:
        return map(str, read_words(path).type)
    return chain.from_iterable(_words_by_piece(path))


def _words_by_piece(path: Path) -> Iterator[list[str]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with parsing(path), opener(path, "rt", encoding="utf-8-sig") as file:
        try:
            while text := "".join(file.readlines(2**20)):
                if "\0" in text:
                    raise UnicodeError
                for dash in _DASHES:
                    text = text.replace(dash, " ")
                yield text.split()
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text; save it as that") from None
