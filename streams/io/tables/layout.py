"""Telling a table's titles, header and body apart."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError, first_true
from streams.io.tables.cells import FAILED_FORMULA, is_number, is_text
from streams.io.tables.rows import SAMPLE_LINES, Rows


def count_titles(rows: Rows, extents: list[int]) -> int:
    """How many short rows of text there are above a header. `extents` are the first rows'."""
    usual = Counter(extents)
    width = max(usual, key=lambda extent: (usual[extent], extent))
    for at, extent in enumerate(extents):
        cells = rows.row(at)
        if extent >= width:
            is_header = is_text(cells[0]) or not cells[0]
            return at if is_header and _names_columns(cells) else 0
        if not is_text(cells[0]):
            break
    return 0


def has_header(path: Path, rows: Rows) -> bool:
    cells = rows.row(0)
    if _names_columns(cells):
        return True
    # pandas numbers the columns of a bare array, and leaves the name of its index blank.
    numbered = cells[1:] if not cells[0] else cells
    if numbered != [str(at) for at in range(len(numbered))] or len(cells) < 2:
        return False
    below = (cell for at in range(1, min(len(rows), SAMPLE_LINES)) for cell in rows.row(at))
    if not cells[0] or any("." in cell for cell in below):
        return True
    raise InputError(
        f"{path}, line {rows.lines[0]} counts up from 0, so it could be a header or a sample; "
        "name the columns, or pass header=True or header=False"
    )


def checked_width(
    path: Path, rows: Rows, sizes: NDArray[np.intp], header: bool, separator: str
) -> int:
    """The number of columns, which every row must have."""
    counts, extents = sizes
    width, extent, count = int(extents.max()), extents[0], counts[0]
    long = extents > (extent if header else count)
    short = (counts < width) & (width <= count and (not header or width == extent))
    if (at := first_true(long | short)) is not None:
        found, expected = (extents[at], extent) if long[at] else (counts[at], width)
        raise InputError(
            f"{path}, line {rows.lines[at]} has {found} cells separated by {separator!r}, but line "
            f"{rows.lines[0]} has {expected}; give each row one cell a column, and remove any "
            "title or note"
        )
    return width


def _names_columns(cells: list[str]) -> bool:
    """Whether a row reads as a header, rather than as numbers with a slip among them."""
    texts = [cell for cell in cells if is_text(cell) and not FAILED_FORMULA.fullmatch(cell)]
    measured = any(is_number(cell) and not cell.isdigit() for cell in cells)
    # Above measured values, such as frequencies, only a first cell of words makes a header.
    worded = cells[0] in ("", *texts) and not re.search(r"\d[.,]?\d|^\W?\d", cells[0])
    return bool(texts) and (worded or not measured)
