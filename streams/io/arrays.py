"""Streams from NumPy, HDF5, MATLAB and Zarr files, and from tables of numbers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.channels import Columns
from streams.chunked.source import in_its_chunks
from streams.clock import Number, exact, exact_rate
from streams.errors import InputError, first_true, listed
from streams.io.binary import mapped_block, parsing
from streams.io.containers import Container, open_container
from streams.io.tables.table import Table, is_table, read_table
from streams.matrices import transposed
from streams.sources import MappedSource, Source, along_second_axis
from streams.storage.files import PathLike, existing
from streams.storage.fingerprints import fingerprint, fingerprint_file
from streams.stream import Kind, Stream


def read_array(
    path: PathLike,
    rate: Number | str,
    *,
    key: str | None = None,
    time_axis: int = 0,
    start: Number = 0,
    kind: Kind | None = None,
    header: bool | None = None,
) -> Stream:
    """An array in a .npy, .npz, HDF5, MATLAB or Zarr file, or a table, sampled at `rate` Hz.

    Parameters
    ----------
    key
        Which array, if the file has several: "stim", or "group/responses".
    time_axis
        The axis that is time. A MATLAB array has its axes as MATLAB shows them.
    kind
        What a response is, as for `Stream.from_array`: "bold", "counts" or "trials".
    header
        Whether a table's first row names its channels. By default it does if it holds text.
        Columns that count the rows or give their times are not channels.
    """
    found, hertz = existing(path, "array file"), exact_rate(rate)
    channels = None
    if is_table(found):
        if key is not None:
            raise InputError(f"{found} is a table, which holds one array; leave out key=")
        table = read_table(found, header=header)
        values = table.series(table.value_columns)
        source = _Stored(_TableFile(found, header), "", time_axis, values)
        if source.axes[0] == 0:
            _check_times(table, hertz)
            if table.names:
                channels = Columns.of(name=[table.names[at] for at in table.value_columns])
    else:
        with parsing(found):
            container = open_container(found)
            source = _Stored(container, _choose(container, key), time_axis)
    chunked = in_its_chunks(source, source.layout, source.axes)
    return Stream(chunked, hertz, exact(start, "start"), channels, kind or "signal")


def _choose(container: Container, key: str | None) -> str:
    path, keys = container.path, container.keys()
    if not keys:
        raise InputError(f"{path} holds no plain array of numbers; save the one you want as such")
    if key is None and len(keys) == 1:
        return keys[0]
    if key is None:
        raise InputError(f"{path} holds several arrays; choose with key=: {listed(keys)}")
    if key.strip("/") in keys:
        return key.strip("/")
    if keys == [""]:
        raise InputError(f"{path} is a single array, with no {key!r} in it; leave out key=")
    raise InputError(f"{path} has no array of numbers named {key!r}; it has {listed(keys)}")


def _check_times(table: Table, rate: Fraction) -> None:
    """A column of times is not used, but it can show that rows are missing or the rate is wrong."""
    if not table.index_columns or len(table) < 3:
        return
    at = table.index_columns[-1]
    try:
        times = table.numbers(at)
    except InputError:  # rows that are labelled with text
        return
    known = np.flatnonzero(np.isfinite(times))
    if len(known) < 3:
        return
    steps = np.diff(times[known]) / np.diff(known)
    usual, mean = np.median(steps), steps.mean()
    if (row := first_true(np.abs(steps - usual) > 0.75 * abs(usual))) is not None:
        raise InputError(
            f"{table.where(known[row + 1], at)}: a step of {steps[row]:g} where the others are "
            f"{usual:g}; rows must be evenly spaced in time, with n/a for missing values"
        )
    # A step is one row, or one period in seconds or in milliseconds.
    if usual != 1 and np.abs(mean * float(rate) / np.array([1, 1000]) - 1).min() > 0.02:
        raise InputError(
            f"{table.path}: its times step by {mean:g}, but a rate of {float(rate):g} Hz means "
            f"steps of {float(1 / rate):g} s; correct the rate, or delete that column"
        )


@dataclass(frozen=True)
class _TableFile(Container):
    header: bool | None

    def keys(self) -> list[str]:
        return [""]

    def is_read_whole(self, key: str) -> bool:
        return True

    @contextmanager
    def open(self, key: str) -> Iterator[Any]:
        table = read_table(self.path, header=self.header)
        yield table.series(table.value_columns)


class _Stored(Source):
    """An array in a file, with time moved to the front.

    One that can only be loaded whole is kept, as each block would otherwise load it again.
    """

    def __init__(self, container: Container, key: str, time_axis: int, loaded: Any = None) -> None:
        self.container, self.key, self.whole = container, key, container.is_read_whole(key)
        self.name = f"{container.path} [{key}]" if key else str(container.path)
        self._loaded, self._lock = loaded, threading.Lock()
        with self._open() as array:
            stored, self.dtype = tuple(array.shape), np.dtype(array.dtype).newbyteorder("=")
            self.layout = SimpleNamespace(
                chunks=getattr(array, "chunks", None),
                compression=getattr(array, "compression", True),
            )
        chunk = self.layout.chunks or (1,) * len(stored)
        if not -len(stored) <= time_axis < len(stored):
            raise InputError(f"{self.name} has {len(stored)} axes, so no time_axis={time_axis}")
        shown = list(range(len(stored)))[:: -1 if container.is_reversed() else 1]
        self.axes = [shown.pop(time_axis), *shown]
        self.shape = tuple(stored[axis] for axis in self.axes)
        self.stored_block = chunk[self.axes[0]]
        self.seeks_columns = len(stored) == 2 and chunk[self.axes[1]] < self.shape[1]
        self.seeks_rows = self.whole

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaded": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with parsing(self.name):
            if not self.whole:
                with self.container.open(self.key) as array:
                    yield array
                return
            with self._lock:
                if self._loaded is None:
                    with self.container.open(self.key) as array:
                        self._loaded = array
            yield self._loaded

    @property
    def block(self) -> int:
        return int(max(1, super().block // self.stored_block) * self.stored_block)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self._values(slice(start, stop), slice(None))

    def read_columns(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        plain = len(self.shape) == 2 or (len(self.shape) > 2 and self.layout.chunks)
        if not plain or columns.step not in (None, 1):
            return super().read_columns(start, stop, columns)
        across, within = along_second_axis(self.shape, columns)
        return self._values(slice(start, stop), across).reshape(stop - start, -1)[:, within]

    def _values(self, rows: slice, columns: slice) -> NDArray[Any]:
        with self._open() as array:
            if isinstance(array, np.memmap):
                values = _read_mapped(array.transpose(self.axes), rows, columns)
            else:
                wanted = dict(zip(self.axes, (rows, columns), strict=False))
                index = tuple(wanted.get(axis, slice(None)) for axis in range(len(self.axes)))
                values = _arranged(np.asarray(array[index]), self.axes)
            return np.ascontiguousarray(values, self.dtype)

    @property
    def in_files(self) -> bool:
        return not (self.container.path.is_dir() or isinstance(self.container, _TableFile))

    def fingerprint(self) -> str | None:
        if not self.in_files:
            return super().fingerprint()
        return fingerprint("array", fingerprint_file(self.container.path), self.key, self.axes)


def _arranged(stored: NDArray[Any], axes: list[int]) -> NDArray[Any]:
    values = stored if axes == sorted(axes) else stored.transpose(axes)
    by_columns = values.ndim == 2 and values.strides[0] < values.strides[1]
    return transposed(values.T) if by_columns else values


def _read_mapped(array: NDArray[Any], rows: slice, columns: slice) -> NDArray[Any]:
    if array.ndim != 2:
        return MappedSource(array).read(rows.start, rows.stop)
    if array.flags.c_contiguous:
        return mapped_block(array, range(rows.start, rows.stop), columns)
    return transposed(mapped_block(array.T, range(array.shape[1])[columns], rows))
