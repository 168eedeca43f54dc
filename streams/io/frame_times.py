"""When each frame of a stimulus appeared, from a stimulus program's log or a photodiode's."""

import re

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError
from streams.files import PathLike, existing
from streams.io.arrays import read_array
from streams.io.cells import plain
from streams.io.tables import Table, is_table, read_table

_TIMES = re.compile(r"((frame|flip)_)?(time|timestamp|onset|second)s?(_m?s|_sec)?")
_FRAMES = ("frame", "frames", "frame_number", "frame_index")


def read_frame_times(path: PathLike) -> NDArray[np.float64]:
    """Seconds, from an array, a single row or column of a table, or its column `time`."""
    found = existing(path, "file of frame times")
    if not is_table(found):
        return np.asarray(read_array(found, 1), np.float64).ravel()
    table = read_table(found)
    if table.names is None and len(table.rows) == 1:
        return table.series(range(table.width)).ravel()
    names = [plain(name) for name in table.names or [""] * table.width]
    named = [at for at, name in enumerate(names) if _TIMES.fullmatch(name)]
    columns = named or [at for at in table.value_columns if names[at] not in _FRAMES]
    if len(columns) != 1:
        raise InputError(
            f"{found} needs one column of frame times, alone or named `time`: {table.contents}"
        )
    _require_every_frame(table, [at for at, name in enumerate(names) if name in _FRAMES])
    return table.series(columns)[:, 0] / (1000 if names[columns[0]].endswith("_ms") else 1)


def _require_every_frame(table: Table, columns: list[int]) -> None:
    """Rows stand for frames by their order, so a log that leaves one out would shift the rest."""
    for at in columns:
        for row in np.flatnonzero(np.diff(table.numbers(at)) != 1)[:1]:
            raise InputError(
                f"{table.where(row + 1, at)}: frame {table.rows[row + 1][at]} follows frame "
                f"{table.rows[row][at]}; give each frame a row, with n/a as a skipped one's time"
            )
