"""Spike times from NWB files, Phy folders, tables and arrays."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from streams.clock import exact_rate
from streams.ephys.coverage import Span
from streams.ephys.saved import MARK, read_saved
from streams.ephys.sessions import with_units
from streams.ephys.spike_files.nwb import read_nwb
from streams.ephys.spike_files.phy import read_phy
from streams.ephys.spikes import Spikes
from streams.ephys.trials import as_labels
from streams.errors import InputError, first_true, listed
from streams.io.binary import parsing
from streams.io.containers import Hdf5, open_container
from streams.io.tables.cells import MISSING, TIME_NAMES, named_unit, plain, time_name
from streams.io.tables.table import Table, is_table, read_table
from streams.storage.files import PathLike, existing
from streams.storage.fingerprints import fingerprint

_TIMES = time_name(f"(?:spike_?)?{name}" for name in TIME_NAMES)
_TRIALS = ("trial", "trials", "trial_id", "trial_number", "sweep")
_UNITS = (
    "unit",
    "units",
    "unit_id",
    "cluster",
    "clusters",
    "cluster_id",
    "neuron",
    "cell",
    "channel",
)


def read_spikes(
    path: PathLike,
    *,
    units: Sequence[str | int] | None = None,
    absent: Literal["error", "nan"] = "error",
    labels: str | Sequence[str] | None = None,
    sample_rate: float | None = None,
    span: Span | None = None,
    sorting: str | None = None,
) -> Spikes:
    """The spikes in an NWB file, a Phy or Kilosort folder, a table, or a file of arrays.

    A table has a column `time` and perhaps a column `unit`. In a NumPy, MATLAB or HDF5 file, each
    array holds one unit's times.

    Parameters
    ----------
    units
        The names of those to keep, in order.
    absent
        With "nan", one of `units` that this recording lacks counts as NaN, so that a fit uses the
        days of the same `sorting` that have it.
    labels
        The Phy labels to keep, such as "good". By default all but "noise".
    sample_rate
        How many of the file's time units make a second: 1000 for milliseconds. Phy's is in
        params.py, which is never run. Other times are seconds, and are refused if they do not
        look it.
    span
        When the recording started and stopped, in seconds. By default the spikes show it.
    sorting
        A name that files share if they were sorted together. By default each file of numbered
        units is a sorting of its own, and one model takes several only through `match_units`.
    """
    found = existing(path, "file or folder of spikes")
    if absent not in ("error", "nan"):
        raise InputError(f'absent must be "error" or "nan", not {absent!r}')
    rate = None if sample_rate is None else float(exact_rate(sample_rate))
    if found.name in ("params.py", "spike_times.npy") and _is_phy(found.parent):
        found = found.parent
    if found.is_dir():
        spikes = _numbered(read_phy(found, rate))
        if labels is not None or units is None:
            spikes = _with_labels(spikes, labels)
    elif labels is not None:
        raise InputError(f"{found} is not a Phy folder, so it has no labels; choose with units=")
    elif is_table(found):
        spikes = _from_table(read_table(found, "table of spikes"), rate)
    else:
        spikes = _from_arrays(found, rate, units if absent == "error" else None)
    if units is not None:
        spikes = spikes.select(units) if absent == "error" else with_units(spikes, units)
    if sorting is not None:
        spikes = replace(spikes, sorting=str(sorting))
    return spikes if span is None else replace(spikes, span=span)


def _is_phy(folder: Path) -> bool:
    return any((folder / f"spike_{name}.npy").exists() for name in ("clusters", "templates"))


def _with_labels(spikes: Spikes, labels: str | Sequence[str] | None) -> Spikes:
    given = spikes.properties["label"]
    wanted = None if labels is None else np.char.lower(np.atleast_1d(labels))
    kept = given != "noise" if wanted is None else np.isin(given, wanted)
    if not kept.any():
        raise InputError(
            f"{spikes.name} has no cluster to keep: choose with labels= from "
            + listed(np.unique(given).tolist())
        )
    return spikes.select(kept)


def _first_column(table: Table, names: Sequence[str]) -> int | None:
    return next((at for at in map(table.find, names) if at is not None), None)


def _time_column(table: Table) -> int | None:
    """Of several, the one in seconds."""
    names = table.names or []
    return min(table.like(_TIMES), key=lambda at: named_unit(names[at]) == "ms", default=None)


def _from_table(table: Table, rate: float | None) -> Spikes:
    time, unit = _time_column(table), _first_column(table, _UNITS)
    if table.width == 1 and unit is None:
        time = 0
    elif time is None or unit is None:
        raise InputError(
            f"{table.path} needs the columns `time` and `unit`, or times alone: {table.contents}"
        )
    if table.names and named_unit(table.names[time]) == "ms":
        rate = rate or 1000.0
    times = table.numbers(time)
    table.require_finite(times, time, "give the spike a time, or delete its row")
    names = None
    if unit is not None:
        texts, which = table.distinct(unit)
        if (
            row := first_true(np.array([t.casefold() in MISSING for t in texts])[which])
        ) is not None:
            raise InputError(
                f"{table.where(row, unit)} is empty or n/a; give the spike a unit, or delete it"
            )
        names = as_labels(np.array(texts))[which]
    _require_one_clock(table, times)
    spikes = Spikes.from_times(times, names, sample_rate=rate, name=str(table.path))
    return spikes if unit in (None, table.find("channel")) else _numbered(spikes)


def _require_one_clock(table: Table, times: NDArray[np.float64]) -> None:
    """Times that start again with each trial would pile every trial onto the first."""
    if (at := _first_column(table, _TRIALS)) is None:
        return
    trials, which = table.distinct(at)
    starts, stops = np.full(len(trials), np.inf), np.full(len(trials), -np.inf)
    np.minimum.at(starts, which, times)
    np.maximum.at(stops, which, times)
    if len(trials) > 1 and np.sum(stops - starts) > 1.5 * np.ptp(times):
        raise InputError(
            f"{table.path}: its trials overlap in time, so the times seem to count from each "
            "trial's start; add each trial's onset to them, or delete the column of trials"
        )


def _from_arrays(path: Path, rate: float | None, units: Sequence[str | int] | None) -> Spikes:
    container = open_container(path)
    if type(container) is Hdf5:
        import h5py

        with parsing(path), h5py.File(path, "r") as file:
            marks = set(file.attrs)
        if "nwb_version" in marks:
            return _numbered(read_nwb(path, rate))
        if MARK in marks:
            return read_saved(path, Spikes)
    trains = {}
    with parsing(path):
        keys = container.keys()
        wanted = [key for key in keys if units is not None and key in map(str, units)]
        for key in wanted or keys:
            with container.open(key) as array:
                trains[key or path.stem] = array if isinstance(array, np.ndarray) else array[...]
    if not trains:
        raise InputError(
            f"{path} holds no arrays of numbers; load its cell array or struct yourself, and pass "
            "the times to Spikes.from_times"
        )
    paired = len(keys) > 1 and any(
        _TIMES.fullmatch(plain(key)) or plain(key) in _UNITS for key in keys
    )
    # One number under a name such as `fs` is a setting, and not a unit that fired once.
    settings = any(a.size == 1 and not any(map(str.isdigit, key)) for key, a in trains.items())
    if units is None and (paired or settings):
        raise InputError(
            f"{path} holds {listed(keys)}, which do not look like one array a unit; name those "
            "that are with units=, or load them and pass them to Spikes.from_times(times, units)"
        )
    spikes = Spikes.from_times(trains, sample_rate=rate, name=str(path))
    return spikes if keys == [""] else _numbered(spikes)


def _numbered(spikes: Spikes) -> Spikes:
    """Known by a hash of its spikes, if its units are numbered. It may then be moved or copied."""
    if not any(map(str.isdigit, "".join(spikes.names))):
        return spikes
    store = spikes.store
    ends = np.round([store.zones.min(initial=np.inf), store.zones.max(initial=-np.inf)], 6)
    return replace(spikes, sorting=fingerprint(store.known, store.totals, ends))
