"""When each frame of a stimulus appeared, from a stimulus program's log or a photodiode's."""

import re

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError, first_true
from streams.io.arrays import read_array
from streams.io.tables.cells import TIME_NAMES, time_name
from streams.io.tables.table import Table, is_table, read_table
from streams.io.tables.times import column_seconds
from streams.storage.files import PathLike, existing

_TIMES = time_name(f"(?:(?:frame|flip)_?)?{name}" for name in (*TIME_NAMES, "onsets?", "second"))
_FRAMES = re.compile(r"frames?(_?(number|index|no|n))?")


def read_frame_times(path: PathLike) -> NDArray[np.float64]:
    """Seconds, from an array, a single row or column of a table, or its column `time`."""
    found = existing(path, "file of frame times")
    if not is_table(found):
        return np.asarray(read_array(found, 1), np.float64).ravel()
    table = read_table(found)
    if table.names is None and len(table) == 1:
        return table.series(range(table.width)).ravel()
    frames = table.like(_FRAMES)
    columns = table.like(_TIMES) or [at for at in table.value_columns if at not in frames]
    if len(columns) != 1:
        raise InputError(
            f"{found} needs one column of frame times, alone or named `time`: {table.contents}"
        )
    _require_every_frame(table, frames)
    table.require_every_row()
    return column_seconds(table, columns[0])


def _require_every_frame(table: Table, columns: list[int]) -> None:
    """Rows stand for frames by their order, so a log that leaves one out would shift the rest."""
    for at in columns:
        if (row := first_true(np.diff(table.numbers(at)) != 1)) is not None:
            raise InputError(
                f"{table.where(row + 1, at)}: frame {table.row(row + 1)[at]} follows frame "
                f"{table.row(row)[at]}; give each frame a row, with n/a as a skipped one's time"
            )
