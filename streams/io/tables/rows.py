"""A table's rows, whatever their separator and quoting, in one form.

pandas pads short rows without a word, and does not say which line a row came from. So the rows
are measured here, and pandas only parses the columns that are asked of a large table.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError
from streams.io.tables.cells import FAILED_FORMULA, TIME_COLUMN, is_number, plain

SAMPLE_LINES = 50
_SEPARATORS = "\t;,| "
_COMMENTS = re.compile(rf"(?:(?:[^\S\n]*|(?!{FAILED_FORMULA.pattern})#.*)\n)*")
# What ends a cell and a row. Unlike a comma or a line feed, no cell holds them.
_CUT, _END = "\x1f", "\r"
# Below this, pandas saves less time than it takes to import.
_LARGE_BYTES = 4 * 2**20


@dataclass(frozen=True, eq=False)
class Rows:
    """Some of the rows that lie in `data`, as UTF-8 without quoting."""

    data: bytes
    bounds: NDArray[np.intp]
    """Where every row of `data` begins, and the last ends."""
    places: NDArray[np.intp]
    """Which rows these are, in rising order."""
    lines: NDArray[np.intp]
    """Where each begins in the file, from 1."""

    @classmethod
    def of(cls, rows: Iterable[Iterable[str]]) -> "Rows":
        """Of the cells in each row."""
        return cls.joined("".join(_CUT.join(row).replace(_END, "\n") + _END for row in rows))

    @classmethod
    def joined(cls, text: str, first_line: int = 0) -> "Rows":
        data = text.encode()
        bounds = np.append(0, 1 + np.flatnonzero(np.frombuffer(data, np.uint8) == ord(_END)))
        places = np.arange(len(bounds) - 1)
        return cls(data, bounds, places, first_line + places)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Rows":
        return replace(self, places=self.places[rows], lines=self.lines[rows])

    def row(self, at: int) -> list[str]:
        start, stop = self.bounds[self.places[at] :][:2]
        return list(map(str.strip, self.data[start:stop].decode().split(_CUT)))

    def sizes(self) -> NDArray[np.intp]:
        """(2, rows): how many cells each has, and how many up to the last that is filled."""
        codes = np.frombuffer(self.data, np.uint8)
        counts, stops = np.diff(self._cells_before)[self.places], self.bounds[self.places + 1]
        extents = counts.copy()
        # Only a row that ends in a space, a separator or a byte beyond ASCII can end unfilled.
        unsure = np.flatnonzero(codes.take(stops - 2, mode="clip").view(np.int8) <= ord(" "))
        spans = zip(self.bounds[self.places[unsure]].tolist(), stops[unsure].tolist(), strict=True)
        filled = (self.data[start:stop].decode().rstrip() for start, stop in spans)
        extents[unsure] = [text.count(_CUT) + bool(text) for text in filled]
        return np.stack([counts, extents])

    def matrix(self, width: int) -> NDArray[np.object_]:
        """The first `width` cells of rows that all have so many."""
        return np.asarray(self._cells[self._cells_before[self.places, None] + np.arange(width)])

    @cached_property
    def _cells(self) -> NDArray[np.object_]:
        texts = self.data.decode().replace(_END, _CUT).split(_CUT)
        return np.fromiter(map(str.strip, texts), object, len(texts))

    @cached_property
    def _cells_before(self) -> NDArray[np.intp]:
        cuts = np.flatnonzero(np.frombuffer(self.data, np.uint8) == ord(_CUT))
        return np.searchsorted(cuts, self.bounds) + np.arange(len(self.bounds))

    @property
    def is_large(self) -> bool:
        return len(self) > 0 and len(self.data) > _LARGE_BYTES

    def parse(self, columns: Sequence[int], **options: Any) -> NDArray[Any]:
        """(rows, columns), of columns that all of these rows have, with `read_csv`'s options."""
        import pandas as pd

        wanted, order = np.unique(columns, return_inverse=True)
        first, last = self.places[[0, -1]]
        # A last row of zeros keeps pandas from taking a column of True and False for numbers.
        zeros = _CUT.join("0" * (wanted[-1] + 1)).encode()
        frame = pd.read_csv(
            io.BytesIO(self.data[self.bounds[first] : self.bounds[last + 1]] + zeros),
            sep=_CUT,
            lineterminator=_END,
            quoting=csv.QUOTE_NONE,
            header=None,
            usecols=wanted.tolist(),
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            low_memory=False,
            **options,
        )
        values: NDArray[Any] = frame.to_numpy()
        values = values[:-1] if len(self) == last + 1 - first else values[self.places - first]
        return values if np.array_equal(wanted, columns) else values[:, order]


def split_rows(path: Path, text: str) -> tuple[Rows, str]:
    """The rows after any comments, and the separator that cuts most into as many cells."""
    comments = next(_COMMENTS.finditer(f"{text}\n"))[0].split("\n")[:-1]
    body = text[sum(map(len, comments)) + len(comments) :]
    lines = (line[0] for line in re.finditer(".+", body))
    sample = list(islice(filter(str.strip, lines), SAMPLE_LINES))
    separator = max(_SEPARATORS, key=lambda separator: _agreement(sample, separator))
    if comments and _names_times(comments[-1].lstrip("#"), sample, separator):
        body = f"{comments.pop().lstrip('#')}\n{body}"
    if '"' in body:
        return _quoted(path, body.split("\n"), separator, len(comments)), separator
    if separator == " ":
        body = _END.join(map(_CUT.join, map(str.split, body.split("\n"))))
    return Rows.joined(
        body.replace(separator, _CUT).replace("\n", _END) + _END, len(comments) + 1
    ), separator


def _reader(lines: list[str], separator: str) -> Any:
    if separator == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    return csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)


def _sampled(lines: list[str], separator: str) -> Iterator[list[str]]:
    with suppress(csv.Error):  # under a wrong separator, a long line is one enormous cell
        yield from _reader(lines, separator)


def _agreement(sample: list[str], separator: str) -> float:
    counts = Counter(map(len, _sampled(sample, separator)))
    most = max((lines for cells, lines in counts.items() if cells > 1), default=0)
    # Text has spaces in it, so they separate cells only where nothing else comes close.
    if separator == " ":
        return 0.6 * most if 2 * most > len(sample) else 0
    return most


def _names_times(comment: str, sample: list[str], separator: str) -> bool:
    """Whether a comment is a header. Prose can have a word a column, so the times must rise."""
    names = next(_sampled([comment], separator), [])
    filled = [cells for cells in _sampled(sample, separator) if any(map(str.strip, cells))]
    if not filled or any(len(cells) != len(names) for cells in filled):
        return False
    for at in (at for at, name in enumerate(names) if TIME_COLUMN.fullmatch(plain(name))):
        with suppress(ValueError):
            return bool((np.diff([float(cells[at]) for cells in filled]) > 0).all())
    return False


def _quoted(path: Path, lines: list[str], separator: str, skipped: int) -> Rows:
    """Quotation marks may hold separators and line breaks within a cell."""
    reader, rows, firsts = _reader(lines, separator), [], [0]
    try:
        for cells in reader:
            if reader.line_num > firsts[-1] + 1:
                _check_quotation(lines[firsts[-1] : reader.line_num], separator)
            rows.append(_CUT.join(cells))
            firsts.append(reader.line_num)
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + firsts[-1] + 1}: {error}") from None
    return replace(Rows.joined(_END.join(rows) + _END), lines=skipped + 1 + np.array(firsts[:-1]))


def _check_quotation(lines: list[str], separator: str) -> None:
    """A transcript's `"Hello` and a later `there"` would make one cell of every row between."""
    if "".join(lines).count('"') % 2:
        raise csv.Error("a quotation mark is never closed; close it, or remove it")
    rows = [line.split(separator) for line in lines if line.strip()]
    alike = len(rows) > 1 and len(set(map(len, rows))) == 1
    if alike and any(all(map(is_number, column)) for column in zip(*rows, strict=True)):
        raise csv.Error("a quotation mark takes in the rows below it; remove such marks")
