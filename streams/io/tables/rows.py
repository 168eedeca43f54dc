"""Cutting the lines of a table into cells."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError
from streams.io.tables.cells import FAILED_FORMULA, TIME_COLUMN, is_number, plain

SAMPLE_LINES = 50
_SEPARATORS = "\t;,| "


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows of any lengths, whose `cells` lie end to end: a list for each takes ten times longer."""

    cells: NDArray[np.object_]
    starts: NDArray[np.intp]
    counts: NDArray[np.intp]
    extents: NDArray[np.intp]
    """How many cells each has, up to the last that is filled."""
    lines: NDArray[np.intp]
    """Where each begins in the file, from 1."""

    @classmethod
    def of(cls, texts: list[str], counts: Any, lines: Any) -> "Rows":
        cells = np.fromiter(map(str.strip, texts), object, len(texts))
        starts = np.cumsum(counts, dtype=np.intp) - counts
        reach = np.maximum.reduceat(np.arange(1, len(cells) + 1) * (cells != ""), starts)
        return cls(cells, starts, counts, np.maximum(reach - starts, 0), lines)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> "Rows":
        parts = (self.starts, self.counts, self.extents, self.lines)
        return Rows(self.cells, *(part[rows] for part in parts))

    def row(self, at: int) -> list[str]:
        return list(self.cells[self.starts[at] : self.starts[at] + self.counts[at]])

    def matrix(self, width: int) -> NDArray[np.object_]:
        """The first `width` cells of rows that all have so many."""
        return np.asarray(self.cells[self.starts[:, None] + np.arange(width)])


def split_rows(path: Path, text: str) -> tuple[Rows, str]:
    """The rows after any comments, and the separator that cuts most into as many cells."""
    lines = text.split("\n")
    skipped = next((at for at, line in enumerate(lines) if not _is_comment(line)), len(lines) - 1)
    sample = list(islice(filter(str.strip, islice(lines, skipped, None)), SAMPLE_LINES))
    separator = max(_SEPARATORS, key=lambda separator: _agreement(sample, separator))
    if skipped and _names_times(heading := lines[skipped - 1].lstrip("#"), sample, separator):
        skipped -= 1
        lines[skipped] = heading
    if _is_comment(lines[skipped]):  # there is nothing else
        lines[skipped] = ""
    body = lines[skipped:]
    if '"' in text:
        return _quoted(path, body, separator, skipped), separator
    if separator == " ":
        body, cut = list(map("\t".join, map(str.split, body))), "\t"
    else:
        cut = separator
    counts = 1 + np.fromiter(map(str.count, body, repeat(cut)), np.intp, len(body))
    return Rows.of(cut.join(body).split(cut), counts, skipped + 1 + np.arange(len(body))), separator


def _is_comment(line: str) -> bool:
    return not line.strip() or (line.startswith("#") and not FAILED_FORMULA.match(line))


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
    reader, texts, counts, firsts = _reader(lines, separator), list[str](), [], [0]
    try:
        for cells in reader:
            if reader.line_num > firsts[-1] + 1:
                _check_quotation(lines[firsts[-1] : reader.line_num], separator)
            texts += cells or [""]
            counts.append(len(cells) or 1)
            firsts.append(reader.line_num)
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + firsts[-1] + 1}: {error}") from None
    return Rows.of(texts, np.array(counts), skipped + 1 + np.array(firsts[:-1]))


def _check_quotation(lines: list[str], separator: str) -> None:
    """A transcript's `"Hello` and a later `there"` would make one cell of every row between."""
    if "".join(lines).count('"') % 2:
        raise csv.Error("a quotation mark is never closed; close it, or remove it")
    rows = [line.split(separator) for line in lines if line.strip()]
    alike = len(rows) > 1 and len(set(map(len, rows))) == 1
    if alike and any(all(map(is_number, column)) for column in zip(*rows, strict=True)):
        raise csv.Error("a quotation mark takes in the rows below it; remove such marks")
