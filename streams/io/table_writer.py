"""Writing tables that spreadsheets and `read_table` both read."""

import csv
import gzip
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from streams.io.cells import (
    FORMULA,
    is_number,
)
from streams.io.text import format_of


def write_table(path: Path, names: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a .csv, or else a tab-separated file, which spreadsheets and `read_table` both read."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    separator = "," if format_of(path) == ".csv" else "\t"
    with opener(path, "wt", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(map(_cell, names))
        writer.writerows(map(_cell, row) for row in rows)


def write_frame(path: Path, frame: Any) -> None:
    """`write_table` for a pandas DataFrame, without its index."""
    write_table(path, list(frame.columns), frame.itertuples(index=False))


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "n/a" if value != value else str(value)
    return f"'{value}" if FORMULA.match(value) and not is_number(value) else value
