"""Finding a table's separator, its header and its rows among the lines of a file."""

import csv
import re
from collections import Counter
from contextlib import suppress
from itertools import dropwhile, islice
from pathlib import Path

import numpy as np

from streams.errors import InputError
from streams.io.cells import (
    FAILED_FORMULA,
    TIME_COLUMN,
    is_number,
    is_text,
    plain,
)

_SEPARATORS = "\t;,| "
_SAMPLE_LINES = 50
Row = tuple[int, list[str]]
"""A line's number, and its cells."""


def _split(lines: list[str]) -> tuple[list[Row], str]:
    """The rows under the separator that cuts most lines into the same number of cells."""
    body = list(dropwhile(_is_comment, lines))
    sample = list(islice(filter(str.strip, body), _SAMPLE_LINES))

    def agreement(separator: str) -> float:
        counts = Counter(len(cells) for _, cells in _cells(sample, separator, 0, strict=False))
        most = max((lines for cells, lines in counts.items() if cells > 1), default=0)
        # Text has spaces in it, so they separate cells only where nothing else comes close.
        if separator == " ":
            return 0.6 * most if 2 * most > len(sample) else 0
        return most

    separator = max(_SEPARATORS, key=agreement)
    skipped = len(lines) - len(body)
    rows = _cells(body, separator, skipped, strict=True)
    if skipped and rows:
        comment = _cells([lines[skipped - 1].lstrip("#")], separator, skipped - 1, strict=False)
        rows = [row for row in comment if _names_times(row[1], rows[:_SAMPLE_LINES])] + rows
    return rows, separator


def _is_comment(line: str) -> bool:
    return not line.strip() or (line.startswith("#") and not FAILED_FORMULA.match(line))


def _names_times(names: list[str], rows: list[Row]) -> bool:
    """Whether a comment is a header. Prose can have a word a column, so the times must rise."""
    filled = [cells for _, cells in rows if any(cells)]
    if any(len(cells) != len(names) for cells in filled):
        return False
    for at in (at for at, name in enumerate(names) if TIME_COLUMN.fullmatch(plain(name))):
        with suppress(ValueError):
            return bool((np.diff([float(cells[at]) for cells in filled]) > 0).all())
    return False


def _cells(lines: list[str], separator: str, skipped: int, *, strict: bool) -> list[Row]:
    if separator == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: list[Row] = []
    line = skipped + 1
    try:
        for cells in reader:
            last = skipped + reader.line_num
            if (
                strict
                and last > line
                and "".join(lines[line - skipped - 1 : last - skipped]).count('"') % 2
            ):
                raise csv.Error("a quotation mark is never closed")
            rows.append((line, [cell.strip() for cell in cells] or [""]))
            line = last + 1
    except csv.Error as error:
        if strict:
            raise csv.Error(f"line {line}: {error}") from None
    return rows


def _extent(cells: list[str]) -> int:
    """How many cells there are, up to the last that is filled."""
    count = len(cells)
    while count and not cells[count - 1]:
        count -= 1
    return count


def _names_columns(cells: list[str]) -> bool:
    """Whether a row reads as a header, rather than as numbers with a slip among them."""
    texts = [cell for cell in cells if is_text(cell) and not FAILED_FORMULA.fullmatch(cell)]
    measured = any(is_number(cell) and not cell.isdigit() for cell in cells)
    # Above measured values, such as frequencies, only a first cell of words makes a header.
    worded = cells[0] in ("", *texts) and not re.search(r"\d[.,]?\d|^\W?\d", cells[0])
    return bool(texts) and (worded or not measured)


def _without_titles(rows: list[Row]) -> list[Row]:
    """Drop short rows of text, if a header follows them."""
    usual = Counter(_extent(cells) for _, cells in rows[:_SAMPLE_LINES])
    width = max(usual, key=lambda extent: (usual[extent], extent))
    for at, (_, cells) in enumerate(rows):
        if _extent(cells) >= width:
            is_header = is_text(cells[0]) or not cells[0]
            return rows[at:] if is_header and _names_columns(cells) else rows
        if not is_text(cells[0]):
            break
    return rows


def _has_header(path: Path, rows: list[Row]) -> bool:
    line, cells = rows[0]
    if _names_columns(cells):
        return True
    # pandas numbers the columns of a bare array, and leaves the name of its index blank.
    numbered = cells[1:] if not cells[0] else cells
    if numbered != [str(at) for at in range(len(numbered))] or len(cells) < 2:
        return False
    if not cells[0] or any("." in cell for _, row in rows[1:_SAMPLE_LINES] for cell in row):
        return True
    raise InputError(
        f"{path}, line {line} counts up from 0, so it could be a header or a sample; "
        "name the columns, or pass header=True or header=False"
    )


def _check_widths(path: Path, rows: list[Row], width: int, header: bool, separator: str) -> None:
    first, top = rows[0]
    for line, cells in rows:
        if _extent(cells) > (_extent(top) if header else len(top)):
            count, expected = _extent(cells), _extent(top)
        elif len(cells) < width <= len(top) and (not header or width == _extent(top)):
            count, expected = len(cells), width
        else:
            continue
        raise InputError(
            f"{path}, line {line} has {count} cells separated by {separator!r}, but line {first} "
            f"has {expected}; give each row one cell a column, and remove any title or note"
        )
