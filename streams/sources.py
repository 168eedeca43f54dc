"""The one lazy primitive: something that can read a range of samples."""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import dtype_of, to_host
from streams.compute.spool import brief_spool, in_one_pass, job_budget
from streams.compute.threads import stop_if_abandoned
from streams.storage.fingerprints import fingerprint, fingerprint_blocks

BLOCK_BYTES = 32 * 2**20

Picks = slice | NDArray[np.intp]
"""Ascending columns of flattened samples."""
Origins = Iterator[tuple["Source", int, int]]
"""Sources that are computed from no other, each with samples [first, last) of it."""

# The margin that a source is taken to need if it does not say.
_LIKELY_MARGIN = 256
# What the system may map at one touch of a file.
_READ_AROUND = 2**21


def block_bytes(budget: int | None = None) -> int:
    """The size of a block under a `budget`, by default the running job's.

    A job has several in hand, so a small budget makes them smaller.
    """
    budget = budget or job_budget()
    return BLOCK_BYTES if budget is None else max(2**20, min(BLOCK_BYTES, budget // 32))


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
    spooled: bool = False
    """Whether a job keeps all that it reads of it, and so needs no other copy."""
    seeks_rows: bool = False
    """Whether one sample can be read as cheaply as any of a block."""

    @abstractmethod
    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Samples [start, stop), with 0 <= start < stop <= length. Callers must not change them."""

    def read_columns(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        """Some columns of the flattened samples."""
        return self.read(start, stop).reshape(stop - start, -1)[:, columns]

    def pick(
        self, rows: NDArray[np.intp], columns: Picks = slice(None), gap: int = 0
    ) -> NDArray[Any]:
        """Ascending `rows` of the flattened samples, in some `columns`.

        Up to `gap` samples between two rows may be read for nothing, if that spares a seek.
        """
        if not self.seeks_rows:
            return picked(self.read_columns, rows, columns, self.block, gap)
        block = max(1, self.block * block_bytes() // BLOCK_BYTES)
        return picked(self.read_columns, rows, columns, block, 0)

    def origins(self, start: int, stop: int) -> Origins:
        """About what reading these samples reads. It guides a cluster, and changes no result."""
        yield self, start, stop

    @property
    def in_files(self) -> bool:
        """Whether its fingerprint is of files, which are quicker to hash than to decode."""
        return type(self).fingerprint is not Source.fingerprint

    @property
    def block(self) -> int:
        """How many samples are best read at a time."""
        return max(1, BLOCK_BYTES // max(1, math.prod(self.shape[1:]) * self.dtype.itemsize))

    def fingerprint(self) -> str | None:
        """A hash of the content, or None where it cannot be known without computing it."""
        blocks = (self.read(*span) for span in spans(0, self.shape[0], self.block))
        return fingerprint(self.shape, fingerprint_blocks(in_one_pass(blocks)))


class ArraySource(Source):
    """Anything that can be sliced: a NumPy, Zarr, HDF5 or CuPy array, or a tensor."""

    def __init__(self, array: Any, name: str = "array") -> None:
        self.array, self.name = array, name
        self.shape, self.dtype = tuple(array.shape), dtype_of(array)
        self.seeks_columns = len(self.shape) == 2 and self._stored_chunk()[1] < self.shape[1]
        self.seeks_rows = self._stored_chunk()[0] == 1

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
        if len(self.shape) < 2:
            return super().read_columns(start, stop, columns)
        across, within = along_second_axis(self.shape, columns)
        return self._values((slice(start, stop), across)).reshape(stop - start, -1)[:, within]

    def _values(self, index: tuple[slice, ...]) -> NDArray[Any]:
        return to_host(self.array[index])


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
        # A few columns of each row bring in the pages around them too.
        row = max(values[:1].nbytes, min(abs(part.strides[0]), _READ_AROUND), 1)
        for first, last in spans(0, len(part), max(1, block_bytes() // row)):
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

    @property
    def in_files(self) -> bool:
        return self.parent.in_files

    def origins(self, start: int, stop: int) -> Origins:
        length = self.parent.shape[0]
        first, last = (edge * length // self.shape[0] for edge in (start, stop))
        margin = _LIKELY_MARGIN * math.ceil(length / self.shape[0])
        margin = min(margin, self.parent.block)
        return self.parent.origins(max(0, first - margin), min(length, last + margin))

    def fingerprint(self) -> str | None:
        origin = None if self.recipe is None else self.parent.fingerprint()
        return origin and fingerprint(origin, self.recipe, self.shape)


class SlicedSource(DerivedSource):
    """Samples [first, first + length) of another source."""

    def __init__(self, parent: Source, first: int, length: int) -> None:
        super().__init__(parent, (length, *parent.shape[1:]), parent.dtype, ("slice", first))
        self.first, self.seeks_columns = first, parent.seeks_columns
        self.computed, self.spooled = parent.computed, parent.spooled

    @property
    def block(self) -> int:
        return self.parent.block

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.parent.read(self.first + start, self.first + stop)

    def read_columns(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        return self.parent.read_columns(self.first + start, self.first + stop, columns)

    def pick(
        self, rows: NDArray[np.intp], columns: Picks = slice(None), gap: int = 0
    ) -> NDArray[Any]:
        return self.parent.pick(self.first + rows, columns, gap)

    def origins(self, start: int, stop: int) -> Origins:
        return self.parent.origins(self.first + start, self.first + stop)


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

    def origins(self, start: int, stop: int) -> Origins:
        return self.parent.origins(*self._with_margin(start, stop))

    def _with_margin(self, start: int, stop: int) -> tuple[int, int]:
        return max(0, start - self.margin[0]), min(self.shape[0], stop + self.margin[1])

    def _compute(self, start: int, stop: int) -> NDArray[Any]:
        first, last = self._with_margin(start, stop)
        values = self.function(self.parent.read(first, last))
        return np.asarray(values[start - first : stop - first], self.dtype)


def gather(
    read: Callable[[int, int], NDArray[Any]], start: int, stop: int, block: int
) -> NDArray[Any]:
    """`read(start, stop)`, asked for at most `block` samples at a time."""
    if stop - start <= block:
        return read(start, stop)
    with brief_spool().opened():
        head = read(start, start + block)
        values = np.empty((stop - start, *head.shape[1:]), head.dtype)
        values[:block] = head
        del head
        for first, last in spans(start + block, stop, block):
            values[first - start : last - start] = read(first, last)
    return values


def picked(
    read: Callable[[int, int, slice], NDArray[Any]],
    rows: NDArray[np.intp],
    columns: Picks,
    block: int,
    gap: int,
) -> NDArray[Any]:
    """`Source.pick`, by reads of at most `block` samples."""
    borders = (np.diff(rows // block) > 0) | (np.diff(rows) > 1 + gap)
    parts = []
    with brief_spool().opened():
        for group in np.split(rows, np.flatnonzero(borders) + 1):
            stop_if_abandoned()
            values = read(int(group[0]), int(group[-1]) + 1, slice(None))
            values = values if len(values) == len(group) else values[group - group[0]]
            parts.append(values[:, columns])
    return np.concatenate(parts)


def along_second_axis(shape: tuple[int, ...], columns: slice) -> tuple[slice, slice]:
    """The part of the second axis that holds some flat `columns`, and where they are in it."""
    inner, wanted = math.prod(shape[2:]), range(math.prod(shape[1:]))[columns]
    if wanted.step < 0 or not wanted:
        return slice(None), columns
    first, last = wanted[0] // inner, wanted[-1] // inner + 1
    if inner == 1:
        return slice(first, last, wanted.step), slice(None)
    return slice(first, last), slice(
        wanted[0] - first * inner, wanted[-1] + 1 - first * inner, wanted.step
    )
