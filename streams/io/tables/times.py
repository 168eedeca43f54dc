"""Columns of times in tables: their names, their units and their values."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError, listed
from streams.io.tables.cells import MISSING, named_unit
from streams.io.tables.table import Table

TIME = r"(?:\d+:)?\d+:\d{1,2}(?:[.,]\d+)?"
# The plainest names come first.
ONSETS = ("onset", "start", "begin", "xmin", "tmin", "from", "time", "timestamp", "t")
OFFSETS = ("offset", "end", "stop", "xmax", "tmax", "to")
DURATIONS = ("duration", "dur")
UNITS = {"s": 1.0, "ms": 1e-3}


def seconds(stamp: str) -> float:
    """Of [hours:]minutes:seconds."""
    parts = stamp.replace(",", ".").split(":")
    return float(sum(float(part) * 60**place for place, part in enumerate(reversed(parts))))


def column_seconds(table: Table, column: int, unit: str = "s") -> NDArray[np.float64]:
    """Clock times, or numbers in the header's unit or else in `unit`. NaN for what is missing."""
    cells = table.texts(column)
    if all(re.fullmatch(TIME, cell) or cell.casefold() in MISSING for cell in cells):
        return np.array([seconds(cell) if ":" in cell else np.nan for cell in cells], np.float64)
    named = named_unit(table.names[column]) if table.names else None
    return table.numbers(column) / (1 / UNITS[named or unit])


def refuse_several_runs(table: Table, columns: Sequence[int], onset: NDArray[np.float64]) -> None:
    """Parts that follow one another are one run. Those whose times start again are not."""
    for column in columns:
        names, which = table.distinct(column)
        times = [onset[which == at] for at, name in enumerate(names) if name]
        extents = sorted((each.min(), each.max()) for each in times)
        if any(later[0] <= earlier[1] for earlier, later in pairwise(extents)):
            raise InputError(
                f"{table.path}: the column {(table.names or [])[column]!r} has "
                f"{listed(names, 3)}, whose times overlap; give each run a table of its "
                "own, or delete that column if they are one run"
            )
