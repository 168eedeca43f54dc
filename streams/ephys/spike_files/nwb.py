"""Units and trials from Neurodata Without Borders files."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.ephys.spikes import Spikes
from streams.ephys.store import RaggedCodes, SpikeStore
from streams.ephys.trains import unit_name
from streams.errors import InputError, import_extra, listed
from streams.events import EventTable
from streams.io.arrays import read_array
from streams.io.binary import damaged, parsing
from streams.signals.bins import merged
from streams.storage.files import PathLike, existing


@contextmanager
def opened_nwb(path: Path) -> Iterator[Any]:
    pynwb = import_extra("pynwb", "ephys", "Reading NWB files")
    with parsing(path), warnings.catch_warnings():
        # They are about old schemas and missing metadata, and mean nothing to a reader.
        warnings.simplefilter("ignore")
        with pynwb.NWBHDF5IO(str(path), "r") as file:
            yield file.read()


def _plain_columns(table: Any) -> dict[str, NDArray[Any]]:
    """The columns that hold one number or one text a row."""
    columns = {}
    for name in table.colnames:
        column = table[name]
        if type(column).__name__ == "VectorData" and len(column.data.shape) == 1:
            values = np.asarray(column.data[:])
            if values.dtype.kind in "biuf":
                columns[name] = values
            elif all(isinstance(value, str | bytes) for value in values):
                columns[name] = np.array(
                    [v.decode() if isinstance(v, bytes) else v for v in values]
                )
    return columns


def read_nwb(path: Path, sample_rate: float | None) -> Spikes:
    """The units table. Its spike times are read later, straight from the HDF5 file."""
    with opened_nwb(path) as nwb:
        units = nwb.units
        if units is None or "spike_times" not in units.colnames or not len(units):
            raise InputError(f"{path} has no units with spike times; sort or detect spikes first")
        names = tuple(map(unit_name, units.id[:]))
        ends, properties = np.asarray(units["spike_times"].data[:], np.int64), _plain_columns(units)
        observed: tuple[NDArray[np.float64], ...] = ()
        if "obs_intervals" in units.colnames:
            observed = tuple(
                merged(each) / (sample_rate or 1) for each in units["obs_intervals"][:]
            )
    times = read_array(path, 1, key="units/spike_times").source if ends[-1] else None
    if (np.diff(ends) < 0).any() or (times is not None and times.shape != (ends[-1],)):
        raise damaged(path, "the index of its spike times does not match them")
    store = SpikeStore.scan(times, RaggedCodes(ends), sample_rate or 1.0)
    if sample_rate is None:
        store.require_seconds(str(path))
    return Spikes(store, np.arange(len(names)), names, str(path), None, properties, observed)


def read_trials(
    path: PathLike, stimulus: str | None = None, *, table: str = "trials", onset: str = "start_time"
) -> EventTable:
    """The trials of an NWB file, as events whose type is the column `stimulus`.

    `table` names one of the file's tables of intervals, and `onset` the column to align to.
    """
    found = existing(path, "NWB file")
    with opened_nwb(found) as nwb:
        if table not in nwb.intervals:
            others = listed(list(nwb.intervals)) or "none"
            raise InputError(f"{found} has no table {table!r}; choose with table=: it has {others}")
        columns = _plain_columns(nwb.intervals[table])
    for name in (onset, stimulus):
        if name is not None and name not in columns:
            raise InputError(
                f"{found}: {table!r} has no column {name!r}; it has {listed(list(columns))}"
            )
    types = "event" if stimulus is None else list(map(unit_name, columns[stimulus]))
    durations = np.fmax(columns["stop_time"] - columns[onset], 0)
    return EventTable(columns[onset], durations, types, name=str(found))
