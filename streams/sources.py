"""The one lazy primitive: something that can read a range of samples."""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import dtype_of, to_host
from streams.compute.threads import stop_if_abandoned
from streams.storage.fingerprints import fingerprint, fingerprint_blocks

BLOCK_BYTES = 32 * 2**20


def spans(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """[start, stop) in pieces of at most `step`. A job on another thread can stop between them."""
    for first in range(start, stop, step):
        stop_if_abandoned()
        yield first, min(first + step, stop)


class Source(ABC):
    """Samples with time first, read on demand.

    A source can be pickled without its data if they are in a file, and read from several threads.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    name: str = "array"
    """What error messages call it: the file's path, if it has one."""
    seeks_columns: bool = False
    """Whether `read_columns` is cheaper than reading whole samples."""
    computed: bool = False
    """Whether reading may call a user's function or a network, which two threads must not share."""

    @abstractmethod
    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Samples [start, stop), with 0 <= start < stop <= length. Callers must not change them."""

    def read_columns(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        """Some columns of the flattened samples."""
        return self.read(start, stop).reshape(stop - start, -1)[:, columns]

    @property
    def block(self) -> int:
        """How many samples are best read at a time."""
        return max(1, BLOCK_BYTES // max(1, math.prod(self.shape[1:]) * self.dtype.itemsize))

    def fingerprint(self) -> str | None:
        """A hash of the content, or None where it cannot be known without computing it."""
        blocks = (self.read(*span) for span in spans(0, self.shape[0], self.block))
        return fingerprint(self.shape, fingerprint_blocks(blocks))


class ArraySource(Source):
    """Anything that can be sliced: a NumPy, Zarr, HDF5, Dask or CuPy array, or a tensor."""

    def __init__(self, array: Any, name: str = "array") -> None:
        self.array, self.name = array, name
        self.shape, self.dtype = tuple(array.shape), dtype_of(array)
        self.seeks_columns = len(self.shape) == 2 and self._stored_chunk()[1] < self.shape[1]

    def _stored_chunk(self) -> tuple[int, ...]:
        chunk = getattr(self.array, "chunksize", None) or getattr(self.array, "chunks", None)
        return tuple(chunk or (1,) * len(self.shape))

    @property
    def block(self) -> int:
        stored = self._stored_chunk()[0]
        return max(1, super().block // stored) * stored

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self._values((slice(start, stop),))

    def read_columns(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        if len(self.shape) != 2:
            return super().read_columns(start, stop, columns)
        return self._values((slice(start, stop), columns))

    @property
    def picks_columns(self) -> bool:
        """Whether `read_picked` may be used: a Dask array skips chunks that it does not need."""
        return self.seeks_columns and hasattr(self.array, "dask")

    def read_picked(self, start: int, stop: int, columns: NDArray[np.intp]) -> NDArray[Any]:
        """Some scattered columns."""
        return self._values((slice(start, stop), columns))

    def _values(self, index: tuple[Any, ...]) -> NDArray[Any]:
        part = self.array[index]
        # The reader computes its own block: sent to a cluster, it would pass through the client.
        return to_host(part.compute(scheduler="threads") if hasattr(part, "dask") else part)


class MappedSource(ArraySource):
    """A `numpy.memmap`, read without keeping its pages, and pickled as a place in its file."""

    @staticmethod
    def accepts(array: Any) -> bool:
        if not isinstance(array, np.memmap):
            return False
        # Changes to a copy-on-write map exist only in its pages.
        return array.filename is not None and array.mode != "c"

    def _root(self) -> Any:
        root = self.array
        while not isinstance(root.base, mmap.mmap):
            root = root.base
        return root

    def _values(self, index: tuple[slice, ...]) -> NDArray[Any]:
        part = self.array[index]
        values = np.empty(part.shape, part.dtype)
        for first, last in spans(0, len(part), self.block):
            values[first:last] = part[first:last]
            if hasattr(mmap, "MADV_DONTNEED"):
                self._root().base.madvise(mmap.MADV_DONTNEED)
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        root = self._root()
        offset = root.offset + self.array.ctypes.data - root.ctypes.data
        layout = (self.shape, self.dtype, offset, self.array.strides)
        return _reopen_mapped, (str(root.filename), layout, self.name)


def _reopen_mapped(path: str, layout: tuple[Any, ...], name: str) -> MappedSource:
    shape, dtype, offset, strides = layout
    return MappedSource(np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides), name)


class DerivedSource(Source):
    """A source computed from another. `recipe` is plain data that says how, or None if unknown."""

    computed = True

    def __init__(self, parent: Source, shape: tuple[int, ...], dtype: Any, recipe: Any) -> None:
        self.parent, self.recipe, self.name = parent, recipe, parent.name
        self.shape, self.dtype = shape, np.dtype(dtype)

    def fingerprint(self) -> str | None:
        origin = None if self.recipe is None else self.parent.fingerprint()
        return origin and fingerprint(origin, self.recipe, self.shape)


class SlicedSource(DerivedSource):
    """Samples [first, first + length) of another source."""

    def __init__(self, parent: Source, first: int, length: int) -> None:
        super().__init__(parent, (length, *parent.shape[1:]), parent.dtype, ("slice", first))
        self.first, self.seeks_columns = first, parent.seeks_columns
        self.computed = parent.computed

    @property
    def block(self) -> int:
        return self.parent.block

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.parent.read(self.first + start, self.first + stop)

    def read_columns(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        return self.parent.read_columns(self.first + start, self.first + stop, columns)


class FilteredSource(DerivedSource):
    """A function of each sample and its neighbours, which fetches its own margin.

    `function` gets consecutive samples and returns as many. The margin's results are dropped, and
    at the ends of the stream the margin is missing, so the function pads as it sees fit.
    """

    def __init__(
        self,
        parent: Source,
        function: Callable[[NDArray[Any]], NDArray[Any]],
        sample_shape: tuple[int, ...],
        dtype: Any,
        recipe: Any,
        margin: tuple[int, int] = (0, 0),
    ) -> None:
        super().__init__(parent, (parent.shape[0], *sample_shape), dtype, recipe)
        self.function, self.margin = function, margin

    @property
    def block(self) -> int:
        return max(min(self.parent.block, super().block), 4 * sum(self.margin))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return gather(self._compute, start, stop, self.block)

    def _compute(self, start: int, stop: int) -> NDArray[Any]:
        first, last = max(0, start - self.margin[0]), min(self.shape[0], stop + self.margin[1])
        values = self.function(self.parent.read(first, last))
        return np.asarray(values[start - first : stop - first], self.dtype)


def gather(
    read: Callable[[int, int], NDArray[Any]], start: int, stop: int, block: int
) -> NDArray[Any]:
    """`read(start, stop)`, asked for at most `block` samples at a time."""
    head = read(start, min(stop, start + block))
    if stop - start <= block:
        return head
    values = np.empty((stop - start, *head.shape[1:]), head.dtype)
    values[:block] = head
    for first, last in spans(start + block, stop, block):
        values[first - start : last - start] = read(first, last)
    return values
