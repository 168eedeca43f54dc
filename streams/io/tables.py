"""Text tables, as people and spreadsheets save them. Every reader of text starts here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError, listed
from streams.files import PathLike, existing
from streams.io.binary import parsing
from streams.io.cells import (
    MISSING,
    TIME_COLUMN,
    is_number,
    plain,
    unguarded,
)
from streams.io.table_layout import _check_widths, _extent, _has_header, _split, _without_titles
from streams.io.text import text_lines

_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_INDEX = {"", "unnamed_0", "index"}
_INDEX_IF_RISING = {"t", "tr", "frame", "sample", "volume", "scan"}


@dataclass(frozen=True)
class Table:
    """Cells as text, with the line that each row came from."""

    path: Path
    names: list[str] | None
    """The header, if there is one."""
    width: int
    rows: list[list[str]]
    lines: list[int]
    gaps: list[int]
    """Lines left out that could be either spacing or rows of missing values."""

    def find(self, name: str) -> int | None:
        """The column of that name, whatever its letter case and its spaces."""
        names = self.names or []
        found = [at for at, other in enumerate(names) if other == name]
        found = found or [at for at, other in enumerate(names) if plain(other) == plain(name)]
        if len(found) > 1:
            raise InputError(f"{self.path} has {len(found)} columns named {name!r}; rename one")
        return found[0] if found else None

    def column(self, name: str, advice: str = "") -> int:
        """Like `find`, for a column that has to be there."""
        if (found := self.find(name)) is None:
            raise InputError(f"{self.path} has no column {name!r}: {self.contents}{advice}")
        return found

    def like(self, pattern: re.Pattern[str]) -> list[int]:
        """The columns whose `plain` names match."""
        return [at for at, name in enumerate(self.names or []) if pattern.fullmatch(plain(name))]

    def one_like(self, pattern: re.Pattern[str]) -> int | None:
        found, names = self.like(pattern), self.names or []
        if len(found) > 1:
            raise InputError(
                f"{self.path}: the columns {listed([names[at] for at in found])} seem to say the "
                "same thing; delete or rename all but one"
            )
        return found[0] if found else None

    def select(self, rows: Sequence[int]) -> "Table":
        return replace(
            self, rows=[self.rows[row] for row in rows], lines=[self.lines[row] for row in rows]
        )

    @property
    def contents(self) -> str:
        if self.names is None:
            return "it has no header row"
        return f"its columns are {listed(self.names)}"

    def where(self, row: int, column: int) -> str:
        label = repr(self.names[column]) if self.names else column + 1
        return f"{self.path}, line {self.lines[row]}, column {label}"

    def texts(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def numbers(self, column: int) -> NDArray[np.float64]:
        """A column, with NaN for what is missing."""
        try:
            return np.array(self.texts(column), np.float64)
        except ValueError:
            return np.array([self._number(row, column) for row in range(len(self.rows))])

    def require_finite(self, values: NDArray[np.float64], column: int, advice: str) -> None:
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            found = self.rows[row][column]
            raise InputError(f"{self.where(row, column)}: {found!r} is not a value; {advice}")

    def series(self, columns: Sequence[int]) -> NDArray[np.float64]:
        """Columns as (rows, columns), where a row is a sample and so none may go missing."""
        if not self.rows:
            raise InputError(f"{self.path} has a header but no rows")
        if self.gaps:
            raise InputError(
                f"{self.path}, line {self.gaps[0]} is empty, and may or may not stand for a "
                "sample; delete it, or fill it with n/a"
            )
        values = np.empty((len(self.rows), len(columns)))
        for at, column in enumerate(columns):
            values[:, at] = self.numbers(column)
        return values

    @cached_property
    def index_columns(self) -> list[int]:
        """The columns that count the rows or give their times."""
        found: list[int] = []
        for at, name in enumerate(map(plain, self.names or [])):
            leading = at == len(found)
            if TIME_COLUMN.fullmatch(name) or (leading and self._counts_rows(at, name)):
                found.append(at)
        return found if len(found) < self.width else []

    @property
    def value_columns(self) -> list[int]:
        return [at for at in range(self.width) if at not in self.index_columns]

    def _counts_rows(self, column: int, name: str) -> bool:
        if name in _INDEX_IF_RISING:
            return bool((np.diff(self.numbers(column)) > 0).all())
        return name in _INDEX

    def _number(self, row: int, column: int) -> float:
        cell = self.rows[row][column].replace("\N{MINUS SIGN}", "-")
        if cell.casefold() in MISSING:
            return np.nan
        if _DECIMAL_COMMA.fullmatch(cell):
            if not self._has_decimal_commas:
                raise InputError(
                    f"{self.where(row, column)}: the comma in {cell!r} could mark decimals or "
                    "thousands; write numbers as 1234.5"
                )
            cell = cell.replace(",", ".")
        try:
            return float(cell)
        except ValueError:
            raise InputError(
                f"{self.where(row, column)}: {cell!r} is not a number; write one as 1234.5, or n/a"
            ) from None

    @cached_property
    def _has_decimal_commas(self) -> bool:
        cells = [cell for row in self.rows for cell in row]
        sure = any(_DECIMAL_COMMA.fullmatch(c) and not _THOUSANDS.fullmatch(c) for c in cells)
        return sure and not any("." in cell and is_number(cell) for cell in cells)


def is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".tsv", ".csv", ".txt", ".1d"))


def read_table(path: PathLike, what: str = "table", *, header: bool | None = None) -> Table:
    """A UTF-8 table, plain or gzipped, separated by tabs, semicolons, commas, bars or spaces.

    Blank lines, leading `#` comments and titles above the header are left out. Unless `header`
    says, the first row is a header if it names its columns. So is a last comment that names a
    column of times, which is how `numpy.savetxt` writes a header.
    """
    found = existing(path, what)
    with parsing(found):
        rows, separator = _split(text_lines(found))
    filled = [(line, cells) for line, cells in rows if any(cells)]
    if not filled:
        raise InputError(f"{found} is empty")
    filled = _without_titles(filled)
    if header is None:
        header = _has_header(found, filled)
    width = max(_extent(cells) for _, cells in filled)
    _check_widths(found, filled, width, header, separator)
    body = filled[1:] if header else filled
    names = [unguarded(name) for name in filled[0][1][:width]] if header else None
    gaps = [
        line
        for line, cells in rows
        if body and body[0][0] < line < body[-1][0] and not any(cells) and len(cells) >= width
    ]
    lines = [line for line, _ in body]
    return Table(found, names, width, [cells[:width] for _, cells in body], lines, gaps)
