"""Writing tables that spreadsheets and `read_table` both read."""

import csv
import gzip
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.io.tables.cells import (
    FORMULA,
    is_number,
)
from streams.io.text import format_of

# As text, a number takes about 200 bytes.
_ROWS_AT_ONCE = 2048


def write_table(path: Path, names: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a .csv, or else a tab-separated file."""
    _write(path, names, (map(_cell, row) for row in rows))


def write_columns(path: Path, names: Sequence[str], columns: Iterable[NDArray[Any]]) -> None:
    """`write_table` for arrays, and quicker."""
    whole = list(columns)
    blocks = (
        zip(*(_cells(column[first : first + _ROWS_AT_ONCE]) for column in whole), strict=True)
        for first in range(0, max(map(len, whole), default=0), _ROWS_AT_ONCE)
    )
    _write(path, names, chain.from_iterable(blocks))


def write_frame(path: Path, frame: Any) -> None:
    """`write_table` for a pandas DataFrame, without its index."""
    write_table(path, list(frame.columns), frame.itertuples(index=False))


def _write(path: Path, names: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    separator = "," if format_of(path) == ".csv" else "\t"
    with opener(path, "wt", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(map(_cell, names))
        writer.writerows(rows)


def _cells(column: NDArray[Any]) -> Any:
    if column.dtype.kind == "f":  # as text, or single precision would gain digits
        return np.where(np.isnan(column), "n/a", column.astype(str)).tolist()
    return column.tolist() if column.dtype.kind in "biu" else map(_cell, column)


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "n/a" if value != value else str(value)
    return f"'{value}" if FORMULA.match(value) and not is_number(value) else value
