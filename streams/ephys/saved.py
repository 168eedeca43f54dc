"""calcarine's own file of spikes: HDF5, written a batch at a time."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from streams.ephys.counts import UnitTimes
from streams.ephys.coverage import Span
from streams.ephys.store import ZONE, Batch, SpikeStore
from streams.errors import InputError
from streams.io.arrays import read_array
from streams.io.binary import parsing
from streams.storage.files import PathLike, atomic, existing
from streams.storage.records import decode, encode

T = TypeVar("T", bound=UnitTimes)

MARK, VERSION = "calcarine spikes", 1


def write_spikes(
    path: PathLike,
    batches: Iterable[Batch],
    names: tuple[str, ...],
    span: Span | None,
    properties: Mapping[str, NDArray[Any]],
    observed: tuple[NDArray[np.float64] | None, ...],
    overwrite: bool,
    sorting: str | None = None,
) -> Path:
    import h5py

    if Path(path).expanduser().is_dir():
        raise InputError(f"{path} is a folder; name a file for the spikes, such as spikes.h5")
    with atomic(path, overwrite=overwrite) as draft, h5py.File(draft, "w") as file:
        columns = [
            file.create_dataset(key, (0,), dtype, maxshape=(None,), chunks=(ZONE,))
            for key, dtype in (("times", "f8"), ("units", "i4"))
        ]
        for batch in batches:
            for column, values in zip(columns, batch, strict=True):
                column.resize((len(column) + len(values),))
                column[len(column) - len(values) :] = values
        record = encode([names, span, properties, observed], lambda a: [a.tolist(), a.dtype.str])
        file["record"], file.attrs[MARK] = json.dumps(record), VERSION
        if sorting is not None:
            file.attrs["sorting"] = sorting
    return existing(path, "file of spikes")


def read_saved(path: Path, kind: type[T]) -> T:
    import h5py

    with parsing(path), h5py.File(path, "r") as file:
        if file.attrs[MARK] != VERSION:
            raise InputError(f"{path} was written by a later calcarine; upgrade calcarine")
        record = decode(json.loads(file["record"][()]), lambda stored: np.array(*stored))
        names, span, properties, observed = record
        sorting = file.attrs.get("sorting")
        empty = not len(file["times"])
    times, units = (
        None if empty else read_array(path, 1, key=k).source for k in ("times", "units")
    )
    store = SpikeStore.scan(times, units, 1.0)
    observed = tuple(None if each is None else each.reshape(-1, 2) for each in observed)
    return kind(store, np.arange(len(names)), names, str(path), span, properties, observed, sorting)
