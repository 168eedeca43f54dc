"""Raw voltage from the ElectricalSeries of Neurodata Without Borders files."""

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.clock import exact_rate
from streams.ephys.spike_files.nwb import opened_nwb
from streams.ephys.trains import unit_name
from streams.errors import InputError
from streams.io.arrays import read_array
from streams.sources import DerivedSource, Source

_TIMES_CHECKED = 1000


@dataclass(frozen=True, eq=False)
class Series:
    """What the file says of one ElectricalSeries. Its samples are read later, from HDF5."""

    path: Path
    key: str
    names: list[str]
    gain: NDArray[np.float64]
    offset: float
    """With `gain`, to microvolts."""
    rate: float | None
    """None if its samples are not evenly spaced."""
    start: float

    def hertz(self) -> Fraction:
        if self.rate is None:
            raise InputError(
                f"{self.path}: the timestamps of {self.key} are not evenly spaced, so it cannot be "
                "filtered as one; read each stretch with read_array, and pass it to detect_spikes"
            )
        return exact_rate(self.rate)

    def source(self, columns: list[int] | None) -> Source:
        stored = read_array(self.path, 1, key=self.key).source
        if stored.shape[1:] not in ((len(self.names),), ()):
            raise InputError(
                f"{self.path}: {self.key} has the shape {stored.shape}, but must be samples by its "
                f"{len(self.names)} electrodes; read it with read_array"
            )
        return _Microvolts(stored, self, columns or list(range(len(self.names))))


def find_series(path: Path) -> dict[str, Series]:
    """By name, among those that were acquired. Processed ones are not raw."""
    with opened_nwb(path) as nwb:
        found = {
            name: _described(path, each)
            for name, each in nwb.acquisition.items()
            if each.neurodata_type == "ElectricalSeries"
        }
    if not found:
        raise InputError(
            f"{path} has no ElectricalSeries in `acquisition`; if it holds sorted units, it can be "
            "a study's response as it is, or be opened with read_spikes"
        )
    return found


def _described(path: Path, series: Any) -> Series:
    ids = np.asarray(series.electrodes.table.id[:])[series.electrodes.data[:]]
    each = 1 if series.channel_conversion is None else series.channel_conversion[:]
    gain = 1e6 * series.conversion * np.ones(len(ids)) * each
    rate, start = series.rate, series.starting_time
    if rate is None:
        rate, start = _even_rate(series.timestamps), series.timestamps[0]
    names, key = list(map(unit_name, ids)), f"acquisition/{series.name}/data"
    return Series(path, key, names, gain, 1e6 * series.offset, rate and float(rate), float(start))


def _even_rate(timestamps: Any) -> float | None:
    rows = np.unique(np.linspace(0, len(timestamps) - 1, _TIMES_CHECKED).astype(int))
    times = timestamps[rows] - timestamps[0]
    rate = rows[-1] / times[-1] if times[-1] > 0 else np.nan
    return float(rate) if np.abs(times * rate - rows).max() < 1 else None


class _Microvolts(DerivedSource):
    def __init__(self, stored: Source, series: Series, columns: list[int]) -> None:
        self.columns, self.offset = columns, np.float32(series.offset)
        self.gain = series.gain[columns].astype(np.float32)
        recipe = ("microvolts", columns, self.gain, series.offset)
        super().__init__(stored, (stored.shape[0], len(columns)), np.float32, recipe)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        raw = self.parent.read(start, stop).reshape(stop - start, -1).take(self.columns, axis=1)
        return np.asarray(np.multiply(raw, self.gain, dtype=np.float32) + self.offset)
