"""Signals with their own time stamps, from tables, files of arrays and NWB files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from streams.clock import Number
from streams.errors import InputError, listed
from streams.io.arrays import read_array
from streams.io.binary import parsing
from streams.io.tables.cells import TIME_COLUMN
from streams.io.tables.table import is_table, read_table
from streams.io.tables.times import column_seconds
from streams.storage.files import PathLike, existing
from streams.stream import Stream


def read_signal(
    path: PathLike,
    columns: str | Sequence[str] | None = None,
    *,
    key: str | None = None,
    times: str | None = None,
    rate: Number | str | None = None,
    max_gap: float | None = None,
) -> Stream:
    """A signal with its own time stamps, such as position, as `Stream.from_samples` makes it.

    Parameters
    ----------
    path
        A table with a column of times, an NWB file, or a .npz, HDF5 or MATLAB file.
    columns
        The columns of a table to take. By default all but its times. For arrays, what to call
        their columns.
    key
        The array of values. In an NWB file, the name or the path of a time series.
    times
        The column or the array of times, in seconds. A table's is by default found by its name.
    rate, max_gap
        As for `Stream.from_samples`.
    """
    found = existing(path, "file of a signal")
    names = [columns] if isinstance(columns, str) else columns and list(columns)
    if is_table(found):
        if key is not None:
            raise InputError(f"{found} is a table; choose with columns=, and leave out key=")
        values, stamps, names = _from_table(found, names, times)
    elif found.suffix.lower() == ".nwb":
        values, stamps = _from_nwb(found, key)
    elif key is None or times is None:
        raise InputError(f"{found}: name its array of values with key=, and its times with times=")
    else:
        values, stamps = (np.asarray(read_array(found, 1, key=each)) for each in (key, times))
        values = values.T if len(values) == 1 else values  # MATLAB's vectors are rows
    name = str(found) if key is None else f"{found} [{key}]"
    options: dict[str, Any] = {"rate": rate, "max_gap": max_gap, "channels": names or None}
    return Stream.from_samples(values, stamps, name=name, **options)


def _from_table(path: Path, names: Any, times: str | None) -> tuple[Any, Any, list[str]]:
    table = read_table(path, "table of a signal", header=True)
    at = table.one_like(TIME_COLUMN) if times is None else table.column(times)
    at = table.find("t") if at is None else at
    if at is None:
        raise InputError(
            f"{path} needs a column `time`, or another that times= names: {table.contents}. If its "
            "rows are evenly spaced, read it as an array with a `rate`"
        )
    chosen = (
        list(map(table.column, names)) if names else [k for k in table.value_columns if k != at]
    )
    if not chosen or len(table) < 2:
        raise InputError(f"{path} needs two rows or more, with values beside their times")
    stamps = column_seconds(table, at)
    table.require_finite(stamps, at, "give the row a time, or delete it")
    values = np.column_stack([table.numbers(column) for column in chosen])
    return values, stamps, [(table.names or [])[column] for column in chosen]


def _from_nwb(path: Path, key: str | None) -> tuple[Any, Any]:
    """A time series is a group with `data`, and either `timestamps` or a `starting_time`."""
    import h5py

    series: list[str] = []

    def note(name: str, item: Any) -> None:
        timed = isinstance(item, h5py.Group) and {"timestamps", "starting_time"} & set(item)
        if timed and "data" in item:
            series.append(name)

    with parsing(path), h5py.File(path, "r") as file:
        file.visititems(note)
        chosen = [each for each in series if f"/{each}".endswith(f"/{str(key).strip('/')}")]
        if len(chosen) != 1:
            choices = listed(chosen or series) or "none"
            raise InputError(f"{path}: choose one of its time series with key=; it has {choices}")
        group = file[chosen[0]]
        data = group["data"]
        values = data[...] * data.attrs.get("conversion", 1.0) + data.attrs.get("offset", 0.0)
        if "timestamps" in group:
            return values, group["timestamps"][...]
        start = group["starting_time"]
        return values, start[()] + np.arange(len(values)) / float(start.attrs["rate"])
