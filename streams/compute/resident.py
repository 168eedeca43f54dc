"""Matrices that go up to a card once, and stay there between a job's steps.

`fetch` reads any matrix on a device, and `keep` makes a step's result of an array that lies there.
Both use the device's shelf while it has room, and go through the host when it has none, so the same
code serves the processor, a card that holds the data, and a card that the data stream through.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import HOST, Array, Device, dtype_of, is_on_card, to_host
from streams.matrices import LazyMatrix, Matrix, as_matrix, rows_a_block
from streams.sources import ArraySource, spans
from streams.stream import Stream

# Copies of the host's matrices leave the rest of a shelf to results, which are read more often.
_COPIED_SHARE = 0.7
_PACED_BYTES = 2**22


class DeviceMatrix(LazyMatrix):
    """A matrix whose values are held or made on a card, and so need no upload."""

    def read_on(self, device: Device, start: int, stop: int, columns: slice) -> Array:
        raise NotImplementedError

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        return self.read_on(HOST, start, stop, columns)


class Resident(DeviceMatrix):
    """An array of two or more dimensions on a card. It is stored and pickled as NumPy's."""

    def __init__(self, array: Array) -> None:
        self.array, self.shape, self.dtype = array, tuple(array.shape), dtype_of(array)

    def read_on(self, device: Device, start: int, stop: int, columns: slice) -> Array:
        return device.put(_part(self.array, start, stop, columns), self.dtype)

    def bring_home(self) -> None:
        self.array = to_host(self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)


def resident_matrix(stream: Stream) -> Matrix:
    """As `as_matrix`, but a stream that wraps an array on a card is left there."""
    source = stream.source
    if type(source) is ArraySource and is_on_card(source.array):
        return Resident(source.array.reshape(len(stream), -1))
    return as_matrix(stream)


def _size(array: Array) -> int:
    return math.prod(array.shape) * dtype_of(array).itemsize


def can_keep(array: Array, device: Device) -> bool:
    """Whether `keep` would leave it on a card."""
    return device.shelf is not None and device.shelf.holds(_size(array))


def keep(array: Array, device: Device) -> Matrix:
    """An array on `device` as a step's result: there if the shelf has room, or else on the host."""
    if device.shelf is None or not can_keep(array, device):
        return to_host(array)
    kept = Resident(array)
    device.shelf.add(kept, _size(array), None, Resident.bring_home)
    return kept


def fetch(
    matrix: Matrix,
    device: Device,
    rows: slice = slice(None),
    columns: slice = slice(None),
    dtype: Any = None,
) -> Array:
    """`matrix[rows, columns]` on `device`. It may share memory, and must not be changed."""
    if device.is_host:
        return np.asarray(matrix[rows, columns], dtype)
    start, stop, _ = rows.indices(len(matrix))
    if start < stop:
        if isinstance(matrix, DeviceMatrix):
            values = matrix.read_on(device, start, stop, columns)
        elif (copy := _copy_on(device, matrix)) is not None:
            values = _part(copy, start, stop, columns)
        else:
            values = device.put(matrix[rows, columns], dtype)
            if _size(values) >= _PACED_BYTES:
                # This block was read while the last was computed. With no wait, the host would
                # queue up more blocks than its budget holds.
                to_host(values[:1, :1, ...])
            return values
        return values if dtype is None else device.put(values, dtype)
    return device.put(matrix[rows, columns], dtype)


def _copy_on(device: Device, matrix: Matrix) -> Array | None:
    """The whole of a matrix, which is uploaded when it is first asked for, if there is room."""
    if (shelf := device.shelf) is None:
        return None
    copy, size = shelf.get(matrix), math.prod(matrix.shape) * matrix.dtype.itemsize
    if copy is None and shelf.holds(size, _COPIED_SHARE):
        if (step := rows_a_block(matrix)) >= len(matrix):
            copy = device.put(matrix[:])
        else:
            copy = device.empty(matrix.shape, matrix.dtype.name)
            for first, last in spans(0, len(matrix), step):
                copy[first:last, ...] = device.put(matrix[first:last])
        shelf.add(matrix, size, copy)
    return copy


def _part(array: Array, start: int, stop: int, columns: slice) -> Array:
    return array[start:stop, slice(*columns.indices(array.shape[1])), ...]
