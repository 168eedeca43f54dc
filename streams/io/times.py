"""Columns of times in tables of words and labels: their names, their units and their values."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError, listed
from streams.io.cells import MISSING, plain
from streams.io.tables import Table

TIME = r"(?:\d+:)?\d+:\d{1,2}(?:[.,]\d+)?"
# The plainest names come first.
ONSETS = ("onset", "start", "begin", "xmin", "tmin", "from", "time", "timestamp", "t")
OFFSETS = ("offset", "end", "stop", "xmax", "tmax", "to")
DURATIONS = ("duration", "dur")
UNITS = {"s": 1.0, "ms": 1e-3}

# ELAN writes "Begin Time - ss.msec", which is in seconds.
_UNIT = r"(?P<s>s|secs?|seconds|(?:hh_mm_)?ss_ms(?:ec)?)|(?P<ms>ms|msecs?|milliseconds)"


def seconds(stamp: str) -> float:
    """Of [hours:]minutes:seconds."""
    parts = stamp.replace(",", ".").split(":")
    return float(sum(float(part) * 60**place for place, part in enumerate(reversed(parts))))


def time_name(names: Iterable[str]) -> re.Pattern[str]:
    """Matches the `plain` form of such a header as "End time (in ms)", for the name `end`."""
    return re.compile(rf"(?:{'|'.join(names)})(?:_?time)?(?:_in)?(?:_(?:{_UNIT}))?")


def named_unit(header: str) -> str | None:
    """The one of `UNITS` that a header ends in."""
    found = re.search(rf"_(?:{_UNIT})$", plain(header))
    return found.lastgroup if found else None


def column_seconds(table: Table, column: int, unit: str = "s") -> NDArray[np.float64]:
    """Clock times, or numbers in the header's unit or else in `unit`. NaN for what is missing."""
    cells = [None if cell.casefold() in MISSING else cell for cell in table.texts(column)]
    if any(cells) and all(re.fullmatch(TIME, cell) for cell in cells if cell):
        return np.array([seconds(cell) if cell else np.nan for cell in cells])
    named = named_unit(table.names[column]) if table.names else None
    return table.numbers(column) / (1 / UNITS[named or unit])


def refuse_several_runs(table: Table, columns: Sequence[int], onset: NDArray[np.float64]) -> None:
    """Parts that follow one another are one run. Those whose times start again are not."""
    for column in columns:
        names, which = np.unique(table.texts(column), return_inverse=True)
        times = [onset[which == at] for at, name in enumerate(names) if name]
        extents = sorted((each.min(), each.max()) for each in times)
        if any(later[0] <= earlier[1] for earlier, later in pairwise(extents)):
            raise InputError(
                f"{table.path}: the column {(table.names or [])[column]!r} has "
                f"{listed(names.tolist(), 3)}, whose times overlap; give each run a table of its "
                "own, or delete that column if they are one run"
            )
