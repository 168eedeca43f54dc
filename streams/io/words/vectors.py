"""Word vectors in word2vec, fastText and GloVe files. Only the words asked for are parsed."""

import functools
import gzip
import mmap
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError
from streams.io.binary import damaged, parsing
from streams.storage.files import PathLike, cache_folder, composed, existing, explaining_full_disk
from streams.storage.fingerprints import fingerprint_file

_HEADER = re.compile(rb"\s*(\d+)[ \t]+(\d+)\s*")
_WORD_AND_NUMBERS = re.compile(rb"(\S+)[ \t]-?\d+\.\d\S*[ \t]-?\d")
_BOM = b"\xef\xbb\xbf"
_LONGEST_WORD = 2**12


def open_vectors(path: PathLike) -> "VectorFile":
    """The file's index, which is made once for as long as its bytes stay the same."""
    found = existing(path, "file of word vectors")
    if found.is_dir():
        raise InputError(f"{found} is a folder; give the word2vec or GloVe file in it")
    return _indexed(found, fingerprint_file(found))


@functools.lru_cache(maxsize=4)
def _indexed(path: Path, digest: str) -> "VectorFile":
    with parsing(path):
        return VectorFile(path, digest)


class VectorFile:
    """`index` gives the place in the file of each word's `width` numbers, in the file's order."""

    def __init__(self, path: Path, digest: str) -> None:
        self.path, self.digest, self.data = path, digest, _mapped(path)
        start = len(_BOM) if self.data[: len(_BOM)] == _BOM else 0
        first = self._line(start)
        header = _HEADER.fullmatch(first)
        if header:
            start, self.width = start + len(first) + 1, int(header[2])
        else:
            self.width = len(first.split()) - 1
        self.binary = bool(header) and not _is_text_row(self._line(start), self.width)
        if self.width < 1 or not (header or _is_text_row(first, self.width)):
            raise InputError(
                f"{path} is not a word2vec or GloVe file, whose lines each hold a word and then "
                "its numbers, between spaces. From gensim, write one with save_word2vec_format; "
                "from fastText, use the .vec file"
            )
        self.index: dict[str, int] = {}
        count = 0
        for word, place in self._binary_rows(start) if self.binary else self._text_rows(start):
            # word2vec cuts long words by bytes, even in the middle of a letter.
            text = composed(word.decode("utf-8", "replace"))
            self.index.setdefault(text, place)
            count += 1
        if not count or (header and count != int(header[1])):
            raise damaged(path, f"it holds {count:,} words, but its first line is {first!r}")
        self.read(np.array([place]))  # an unfinished download ends in the middle of a row
        if hasattr(mmap, "MADV_DONTNEED"):
            self.data.madvise(mmap.MADV_DONTNEED)

    def _end_of_line(self, start: int) -> int:
        end = self.data.find(b"\n", start)
        return len(self.data) if end < 0 else end

    def _line(self, start: int) -> bytes:
        return self.data[start : min(self._end_of_line(start), start + 2**22)]

    def _text_rows(self, start: int) -> Iterator[tuple[bytes, int]]:
        while start < len(self.data):
            end = self._end_of_line(start)
            if plain := _WORD_AND_NUMBERS.match(self.data, start, end):
                yield plain[1], plain.end(1)
            elif line := self.data[start:end].rstrip():
                # GloVe has a few entries with spaces in them, such as ". . .".
                head = line.rsplit(None, self.width)[0]
                yield head.strip(), start + len(head)
            start = end + 1

    def _binary_rows(self, start: int) -> Iterator[tuple[bytes, int]]:
        while (space := self.data.find(b" ", start, start + _LONGEST_WORD)) >= 0:
            yield self.data[start:space].lstrip(b"\n"), space + 1
            start = space + 1 + 4 * self.width

    def _where(self, place: int) -> str:
        if self.binary:
            return f"the row at byte {place:,}"
        steps = range(0, place, 2**24)
        breaks = sum(self.data[at : min(place, at + 2**24)].count(b"\n") for at in steps)
        return f"line {breaks + 1}"

    def read(self, places: NDArray[np.intp]) -> NDArray[np.float32]:
        """(places, width)."""
        vectors = np.empty((len(places), self.width), np.float32)
        for row, place in enumerate(places.tolist()):
            try:
                if self.binary:
                    values = np.frombuffer(self.data[place : place + 4 * self.width], "<f4")
                else:
                    values = np.array(self._line(place).split(), np.float32)
            except ValueError:
                values = np.empty(0, np.float32)
            if len(values) != self.width or not np.isfinite(values).all():
                problem = f"{self._where(place)} is not a word and {self.width} finite numbers"
                raise damaged(self.path, problem)
            vectors[row] = values
        return vectors


def _is_text_row(line: bytes, width: int) -> bool:
    cells = line.split()
    try:
        return len(cells) > width and len(np.array(cells[-width:], np.float32)) == width
    except ValueError:
        return False


def _mapped(path: Path) -> mmap.mmap:
    """The file's bytes. Packed ones go to a nameless file first, as rows are read in any order."""
    with ExitStack() as files:
        file: IO[bytes]
        packed: Any = None
        if path.suffix.lower() == ".gz":
            packed = files.enter_context(gzip.open(path))
        elif path.suffix.lower() == ".zip":
            archive = files.enter_context(zipfile.ZipFile(path))
            if len(names := archive.namelist()) != 1:
                raise InputError(f"{path} holds {names[:8]}; unpack it, and give one of them")
            packed = files.enter_context(archive.open(names[0]))
        if packed is None:
            file = files.enter_context(path.open("rb"))
        else:
            cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
            with explaining_full_disk(cache_folder()):
                file = files.enter_context(tempfile.TemporaryFile(dir=cache_folder()))
                shutil.copyfileobj(packed, file, 2**22)
                file.flush()
        if not file.seek(0, 2):
            raise InputError(f"{path} is empty")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
