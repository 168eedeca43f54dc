"""Text tables, as people and spreadsheets save them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError, first_true, listed
from streams.io.tables.cells import MISSING, TIME_COLUMN, is_number, plain, unguarded
from streams.io.tables.layout import checked_width, count_titles, has_header
from streams.io.tables.rows import SAMPLE_LINES, Rows, split_rows
from streams.io.text import format_of, read_text
from streams.storage.files import PathLike, existing

_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SPELT_MISSING = {*MISSING, *map(str.upper, MISSING), "NaN", "None"}
_NARROW = 4
_INDEX = {"", "unnamed_0", "index"}
_INDEX_IF_RISING = {"t", "tr", "frame", "sample", "volume", "scan"}


@dataclass(frozen=True, eq=False)
class Table:
    """Columns as texts or numbers, with errors that name the line and the column."""

    path: Path
    names: list[str] | None
    """The header, if there is one."""
    width: int
    body: Rows
    gaps: list[int]
    """Lines left out that could be either spacing or rows of missing values."""

    def __len__(self) -> int:
        return len(self.body)

    @cached_property
    def rows(self) -> list[list[str]]:
        return list(self._cells.tolist())

    def row(self, at: int) -> list[str]:
        return self.body.row(at)[: self.width]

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

    def select(self, rows: Sequence[int] | NDArray[np.intp]) -> "Table":
        """The rows at these places, which must rise."""
        return replace(self, body=self.body[np.asarray(rows, np.intp)])

    @property
    def contents(self) -> str:
        if self.names is None:
            return "it has no header row"
        return f"its columns are {listed(self.names)}"

    def where(self, row: int, column: int) -> str:
        label = repr(self.names[column]) if self.names else column + 1
        return f"{self.path}, line {self.body.lines[row]}, column {label}"

    def texts(self, column: int) -> list[str]:
        # Each parse passes over the whole text, which pays only if there are few columns.
        if self.body.is_large and self.width <= _NARROW:
            cells = self.body.parse([column], dtype=object, na_filter=False)
            return list(map(str.strip, cells[:, 0].tolist()))
        return list(self._cells[:, column].tolist())

    def distinct(self, column: int) -> tuple[list[str], NDArray[np.intp]]:
        """A column's texts in the order that they first appear, and which of them each row has."""
        texts = self.texts(column)
        places = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        return list(places), np.fromiter(map(places.__getitem__, texts), np.intp, len(texts))

    def numbers(self, column: int) -> NDArray[np.float64]:
        """A column, with NaN for what is missing."""
        return self._numbers([column])[:, 0].copy()

    def require_finite(self, values: NDArray[np.float64], column: int, advice: str) -> None:
        if (row := first_true(~np.isfinite(values))) is not None:
            found = self.row(row)[column]
            raise InputError(f"{self.where(row, column)}: {found!r} is not a value; {advice}")

    def require_every_row(self) -> None:
        """Where a row is a sample, none may go missing."""
        if not len(self):
            raise InputError(f"{self.path} has a header but no rows")
        if self.gaps:
            raise InputError(
                f"{self.path}, line {self.gaps[0]} is empty, and may or may not stand for a "
                "sample; delete it, or fill it with n/a"
            )

    def series(self, columns: Sequence[int]) -> NDArray[np.float64]:
        """Columns as (samples, columns)."""
        self.require_every_row()
        return self._numbers(list(columns)).copy(order="C")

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

    @cached_property
    def _cells(self) -> NDArray[np.object_]:
        return self.body.matrix(self.width)

    def _numbers(self, columns: list[int]) -> NDArray[np.float64]:
        with suppress(ValueError):
            if self.body.is_large and columns:
                return self.body.parse(columns, dtype=np.float64, na_values=_SPELT_MISSING)
            return np.array(self._cells.take(columns, axis=1), np.float64)
        return np.column_stack([self._spelt_numbers(column) for column in columns])

    def _spelt_numbers(self, column: int) -> NDArray[np.float64]:
        """Reads the rarer spellings, and names the cell at fault."""
        cells = self._cells[:, column]
        with suppress(ValueError):
            return np.array(cells, np.float64)
        return np.array([self._number(cell, row, column) for row, cell in enumerate(cells)])

    def _number(self, cell: str, row: int, column: int) -> float:
        cell = cell.replace("\N{MINUS SIGN}", "-")
        if cell.casefold() in MISSING:
            return np.nan
        if "," in cell and _DECIMAL_COMMA.fullmatch(cell):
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
        cells = self._cells.ravel()
        sure = any(_DECIMAL_COMMA.fullmatch(c) and not _THOUSANDS.fullmatch(c) for c in cells)
        return sure and not any("." in cell and is_number(cell) for cell in cells)


def is_table(path: Path) -> bool:
    return format_of(path) in (".tsv", ".csv", ".txt", ".1d")


def read_table(path: PathLike, what: str = "table", *, header: bool | None = None) -> Table:
    """A table, plain or gzipped, separated by tabs, semicolons, commas, bars or spaces.

    Blank lines, leading `#` comments and titles above the header are left out. Unless `header`
    says, the first row is a header if it names its columns. So is a last comment that names a
    column of times, which is how `numpy.savetxt` writes a header.
    """
    found = existing(path, what)
    rows, separator = split_rows(found, read_text(found, 'save it as "CSV UTF-8", or as UTF-8 TSV'))
    counts, extents = sizes = rows.sizes()
    if not len(kept := np.flatnonzero(extents)):
        raise InputError(f"{found} is empty")
    first = kept[:SAMPLE_LINES]
    kept = kept[count_titles(rows[first], extents[first].tolist()) :]
    filled = rows[kept]
    if header is None:
        header = has_header(found, filled)
    width = checked_width(found, filled, sizes.take(kept, axis=1), header, separator)
    body = filled[1:] if header else filled
    names = [unguarded(name) for name in filled.row(0)[:width]] if header else None
    blank = rows.lines[(extents == 0) & (counts >= width)]
    gaps = blank[(body.lines[0] < blank) & (blank < body.lines[-1])].tolist() if len(body) else []
    return Table(found, names, width, body, gaps)
