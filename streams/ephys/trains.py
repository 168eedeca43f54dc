"""Spike trains in the many shapes that arrays of them come in."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streams.clock import exact_rate
from streams.ephys.store import RaggedCodes, SpikeStore
from streams.errors import InputError
from streams.sources import ArraySource, MappedSource


def store_trains(
    times: Any, units: ArrayLike | None, sample_rate: float | None, name: str
) -> tuple[SpikeStore, tuple[str, ...]]:
    """The arguments of `Spikes.from_times` as a store, and the name of each of its codes."""
    if units is not None:
        flat, labels = _flat_times(times, name), np.asarray(units).ravel()
        if len(labels) != len(flat):
            raise InputError(f"{name} has {len(flat)} times, but {len(labels)} units for them")
        if (labels != labels).any():
            raise InputError(f"{name}: some spikes have NaN for a unit; remove them")
        distinct, codes = np.unique(labels, return_inverse=True)
        keys = list(distinct)
        coded: Any = ArraySource(codes.astype(np.int32))
    else:
        if isinstance(times, np.ndarray) and times.dtype == object:  # a MATLAB cell array
            times = list(np.atleast_1d(times.squeeze()))
        if not isinstance(times, Mapping):
            several = isinstance(times, list | tuple) and any(np.ndim(t) for t in times[:1])
            times = dict(enumerate(times if several else [times]))
        trains = [_flat_times(train, f"{name}, unit {key}") for key, train in times.items()]
        if not trains:
            raise InputError(f"{name} has no units")
        keys, flat = list(times), trains[0] if len(trains) == 1 else np.concatenate(trains)
        coded = RaggedCodes(np.cumsum([len(train) for train in trains]))
    source = (MappedSource if MappedSource.accepts(flat) else ArraySource)(flat, name)
    ticks = float(exact_rate(1 if sample_rate is None else sample_rate))
    store = SpikeStore.scan(source, coded, ticks)
    if sample_rate is None:
        store.require_seconds(name)
    return store, tuple(map(unit_name, keys))


def unit_name(key: Any) -> str:
    """Unit 7 has one name, whether it was stored as 7, 7.0 or "7"."""
    return str(int(key) if isinstance(key, float | np.floating) and key.is_integer() else key)


def _flat_times(times: Any, where: str) -> NDArray[Any]:
    array = np.asanyarray(times.compressed() if np.ma.isMaskedArray(times) else times)
    if array.dtype.kind not in "iuf" or sum(side > 1 for side in array.shape) > 1:
        raise InputError(
            f"{where} must be a vector of times, not {array.dtype} of shape {array.shape}; give "
            "one vector a unit, or `times` and `units` apart. Counts go in Stream.from_array"
        )
    return array.reshape(-1)
