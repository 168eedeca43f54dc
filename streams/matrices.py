"""Lazy matrices: they slice like NumPy arrays, so code need not know where the values are."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streams.compute.spool import brief_spool, in_one_pass
from streams.errors import InputError
from streams.sources import (
    ArraySource,
    MappedSource,
    Origins,
    Picks,
    Source,
    block_bytes,
    gather,
    picked,
    spans,
)
from streams.stream import Stream

Values = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]


class LazyMatrix:
    """`matrix[rows, columns]` with slices, and `np.asarray(matrix)`, read the values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    seeks_columns: bool = True
    spooled: bool = False

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        raise NotImplementedError

    def pick(self, rows: Indices, columns: Picks = slice(None), gap: int = 0) -> NDArray[Any]:
        """As `Source.pick`."""
        return picked(self.read, rows, columns, rows_a_block(self), gap)

    def origins(self, start: int, stop: int) -> Origins:
        """As `Source.origins`, for a matrix that reads a source."""
        return iter(())

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | tuple[slice, slice]) -> NDArray[Any]:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        start, stop, _ = rows.indices(len(self))
        if stop <= start:
            return np.empty((0, *self.shape[1:]), self.dtype)[:, columns]
        return self.read(start, stop, columns)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)


Matrix: TypeAlias = NDArray[Any] | LazyMatrix
"""(rows, columns), in memory or read on demand."""


class Flattened(LazyMatrix):
    """A stream as (samples, channels)."""

    def __init__(self, stream: Stream) -> None:
        self.source = stream.source
        self.shape, self.dtype = (len(stream), stream.width), stream.dtype
        self.seeks_columns, self.spooled = self.source.seeks_columns, self.source.spooled

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        return gather(
            lambda first, last: self.source.read_columns(first, last, columns),
            start,
            stop,
            stop - start if self.seeks_columns else self.source.block,
        )

    def pick(self, rows: Indices, columns: Picks = slice(None), gap: int = 0) -> NDArray[Any]:
        return self.source.pick(rows, columns, gap)

    def origins(self, start: int, stop: int) -> Origins:
        return self.source.origins(start, stop)


class NpyFile(LazyMatrix):
    """An array in a .npy file that calcarine wrote. `keeper` keeps a scratch folder in being."""

    def __init__(self, path: Path, keeper: object = None) -> None:
        self.path, self.keeper = path, keeper
        mapped = self._mapped()
        self.shape, self.dtype = mapped.shape, mapped.dtype

    def _mapped(self) -> Any:
        return np.load(self.path, mmap_mode="r", allow_pickle=False)

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        try:
            part = self._mapped()[start:stop, columns]
        except FileNotFoundError:
            raise InputError(
                f"{self.path} was removed while in use; save a model before deleting its checkpoint"
            ) from None
        if part.size == 0:
            return np.empty(part.shape, part.dtype)
        return MappedSource(part).read(0, stop - start)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle the values, as a pickle may outlive the file. Steps for workers use `as_path`.
        return np.asarray, (self[:],)

    def as_path(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.shape, self.dtype)


def _reopen(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NpyFile:
    file = NpyFile.__new__(NpyFile)
    file.path, file.keeper, file.shape, file.dtype = path, None, shape, dtype
    return file


class MatrixSource(Source):
    """A lazy matrix, as the source of a stream."""

    seeks_columns = seeks_rows = True

    def __init__(self, matrix: LazyMatrix, name: str) -> None:
        self.matrix, self.name, self.shape, self.dtype = matrix, name, matrix.shape, matrix.dtype

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.matrix[start:stop]

    def read_columns(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        return self.matrix[start:stop, columns]


def as_matrix(stream: Stream) -> Matrix:
    """A stream as (samples, channels): its own array where that is in memory."""
    source = stream.source
    if type(source) is ArraySource and type(source.array) is np.ndarray and stream.ndim <= 2:
        # A card knows what it holds by identity, so a matrix is not wrapped in a new view.
        return source.array if stream.ndim == 2 else source.array.reshape(len(stream), -1)
    return Flattened(stream)


def rows_a_block(matrix: Matrix, size: int | None = None) -> int:
    """How many rows fill a block of `size` bytes, or one that suits the job's budget."""
    size = block_bytes() if size is None else size
    return max(1, int(size // max(1, math.prod(matrix.shape[1:]) * matrix.dtype.itemsize)))


def row_blocks(matrix: Matrix) -> Iterator[NDArray[Any]]:
    steps = spans(0, len(matrix), rows_a_block(matrix))
    return in_one_pass(matrix[first:last] for first, last in steps)


def copy_to_memory(matrix: Matrix) -> NDArray[Any]:
    values = np.empty(matrix.shape, matrix.dtype)
    with brief_spool().opened():
        for first, last in spans(0, len(matrix), rows_a_block(matrix)):
            values[first:last] = matrix[first:last]
    return values


def transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """A copy of `matrix.T`, made in tiles that fit the processor's cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    step = max(256, 2**16 // max(1, min(matrix.shape)))
    for top, bottom in spans(0, matrix.shape[0], step):
        for left, right in spans(0, matrix.shape[1], step):
            result[left:right, top:bottom] = matrix[top:bottom, left:right].T
    return result


def write_npy(path: Path, matrix: Matrix | Stream) -> None:
    """Write by blocks, and not through a memory map, so that a full disk is an ordinary error."""
    header = {
        "descr": np.lib.format.dtype_to_descr(matrix.dtype),
        "fortran_order": False,
        "shape": tuple(map(int, matrix.shape)),
    }
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block in matrix.blocks() if isinstance(matrix, Stream) else row_blocks(matrix):
            file.write(np.ascontiguousarray(block, matrix.dtype).reshape(-1).view(np.uint8).data)


def stored_rows(
    blocks: Sequence[Matrix], wanted: NDArray[np.intp]
) -> Iterator[tuple[Any, NDArray[Any]]]:
    """Where among the `wanted` rows, and the rows that go there, from consecutive blocks."""
    first = 0
    for block in blocks:
        if len(where := np.flatnonzero((wanted >= first) & (wanted < first + len(block)))):
            rows = wanted[where] - first
            stored = block[rows.min() : rows.max() + 1]
            if np.all(np.diff(where) == 1) and np.all(np.diff(rows) == 1):
                yield slice(where[0], where[-1] + 1), stored
            else:
                yield where, stored[rows - rows.min()]
        first += len(block)
