"""What a step's arguments become on their way to a cluster's workers.

Only small things go through the scheduler. Stored results travel as their paths, and Dask arrays
apart. Large arrays and long pickles are written once to a file that the workers map, so each
reads only the part that it uses.
"""

import io
import mmap
import pickle
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

import numpy as np

from streams.chunked.graphs import DaskSource
from streams.chunked.source import ChunkedSource
from streams.errors import InputError
from streams.matrices import NpyFile
from streams.sources import SlicedSource, Source
from streams.storage.files import explaining_full_disk
from streams.storage.staging import clear_abandoned, staging_folder

_LARGE = 2**15
_ALIGNMENT = 64
_APART: ContextVar[list[DaskSource]] = ContextVar("sources sent apart")


def not_shared(folder: Path | None) -> InputError:
    return InputError(
        f"the workers do not share the folder {folder} with this process; set "
        "CALCARINE_CACHE, or `checkpoint`, to a folder that every machine sees"
    )


class Outbox(ExitStack):
    """A file in a shared `folder`, for as long as it is open. It is made only if it is needed."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.file: IO[bytes] | None = None
        # By address. Each buffer is kept, so that no other gets its address.
        self._written: dict[tuple[int, int], tuple[slice, memoryview]] = {}

    def put(self, data: memoryview) -> tuple[Path, slice]:
        """Where these bytes are."""
        key = np.frombuffer(data, np.uint8).ctypes.data, len(data)
        with explaining_full_disk(self.folder):
            if self.file is None:
                self.folder.mkdir(parents=True, exist_ok=True)
                clear_abandoned(self.folder)
                path = self.enter_context(staging_folder(self.folder)) / "arguments"
                self.file = self.enter_context(path.open("wb"))
            if key not in self._written:
                self.file.write(bytes(-self.file.tell() % _ALIGNMENT))
                first = self.file.tell()
                self._written[key] = slice(first, first + self.file.write(data)), data
                self.file.flush()
        return Path(self.file.name), self._written[key][0]


class Packet:
    """A pickled value. Without an `outbox` it holds all its own bytes.

    Attributes
    ----------
    reads : Each Dask array in it, with the samples that it has of that.
    sources : What stands for each of those on the worker.
    chunked : Whether it holds any source that goes through a spool.
    """

    def __init__(self, value: Any, outbox: Outbox | None = None) -> None:
        import cloudpickle

        self.reads: list[tuple[DaskSource, tuple[int, int]]] = []
        self.sources: list[DaskSource] = []
        self.chunked = False
        self.file: Path | None = None
        self.arrays: list[slice] = []

        def by_reference(value: Any) -> Any:
            if isinstance(value, NpyFile):
                return value.as_path()
            root, first = value, 0
            while isinstance(root, SlicedSource):
                first, root = first + root.first, root.parent
            self.chunked |= isinstance(root, ChunkedSource)
            if not isinstance(root, DaskSource):
                return None
            self.reads.append((root, (first, first + value.shape[0])))
            return _sent_apart, (len(self.reads) - 1, first, value.shape[0])

        class ByReference(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                return by_reference(value) or super().reducer_override(value)

        def stays_inside(array: pickle.PickleBuffer) -> bool:
            if outbox is None or len(array.raw()) < _LARGE:
                return True
            self.file, place = outbox.put(array.raw())
            self.arrays.append(place)
            return False

        buffer = io.BytesIO()
        ByReference(buffer, 5, stays_inside).dump(value)
        self.pickled: bytes | slice = buffer.getvalue()
        if outbox is not None and buffer.tell() >= _LARGE:
            self.file, self.pickled = outbox.put(memoryview(buffer.getvalue()))

    def open(self) -> Any:
        """A private copy of the value."""
        stored = memoryview(b"")
        if self.file is not None:
            if not self.file.exists():
                raise not_shared(self.file.parents[1])
            with self.file.open("rb") as file:
                stored = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        _APART.set(self.sources)
        pickled = stored[self.pickled] if isinstance(self.pickled, slice) else self.pickled
        return pickle.loads(pickled, buffers=(stored[place] for place in self.arrays))


def _sent_apart(number: int, first: int, length: int) -> Source:
    source = _APART.get()[number]
    return source if length == source.shape[0] else SlicedSource(source, first, length)
