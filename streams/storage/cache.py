"""The disk cache, for features, a language model's states and the pixels of flatmaps."""

import math
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from streams.compute.memory import cache_limit, format_size
from streams.compute.spool import SPOOL
from streams.matrices import Flattened, LazyMatrix, Matrix, NpyFile, write_npy
from streams.storage.files import atomic, cache_folder, explaining_full_disk, no_room
from streams.storage.fingerprints import code_fingerprint, fingerprint
from streams.stream import Stream

T = TypeVar("T")


class DiskCache:
    """A folder of the cache, with a file for each entry that is named by a hash of its key.

    The least recently used entries go once all pass `CALCARINE_CACHE_LIMIT`, or `most` bytes if
    that is less. Entries that are `durable` are worth the wait for the disk.
    """

    def __init__(
        self, name: str, suffix: str = ".npy", most: float = math.inf, durable: bool = True
    ) -> None:
        self.folder, self.suffix, self.durable = cache_folder() / name, suffix, durable
        self.limit = min(most, cache_limit())

    def path(self, *key: Any) -> Path:
        return self.folder / f"{fingerprint(*key)}{self.suffix}"

    def read(self, path: Path, reader: Callable[..., T], *arguments: Any) -> T | None:
        """`reader(path, *arguments)`. None if the entry was never made, pruned or cut short."""
        with suppress(OSError, ValueError, EOFError, BadZipFile):
            found = reader(path, *arguments)
            with suppress(OSError):
                os.utime(path)
            return found
        return None

    def write(
        self, path: Path, what: str, size: int, writer: Callable[..., Any], value: Any
    ) -> bool:
        """Make room for `size` bytes, then `writer(file, value)`. False if they pass the limit."""
        if size > self.limit:
            return False
        with explaining_full_disk(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._prune(self.limit - size)
        try:
            self._write(path, what, size, writer, value)
        except PermissionError:
            if not path.exists():  # otherwise another process has made it, and has it open
                raise
        return True

    def _write(
        self, path: Path, what: str, size: int, writer: Callable[..., Any], value: Any
    ) -> None:
        with atomic(path, overwrite=True, durable=self.durable) as draft:
            total, _, free = shutil.disk_usage(self.folder)
            if total and size > free:  # now, and not after hours of computing
                needed = f"{what} take {format_size(size)}"
                raise no_room(path, f"{needed}, and {format_size(free)} are free")
            writer(draft, value)

    def _prune(self, room: float) -> None:
        files = []
        for path in self.folder.glob(f"*{self.suffix}"):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        for _, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0:
                with suppress(FileNotFoundError, PermissionError):  # Windows keeps one in use
                    path.unlink()


def read_rows(path: Path, start: int, stop: int, columns: slice = slice(None)) -> NDArray[Any]:
    return NpyFile(path).read(start, stop, columns)


class CachedFeatures(Flattened):
    """A stream's values, computed whole at the first read, unless they pass the cache's limit."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.stream, self.cache = stream, DiskCache("features")
        self.size = int(np.prod(self.shape)) * self.dtype.itemsize

    pick = LazyMatrix.pick

    @cached_property
    def path(self) -> Path | None:
        content = self.source.fingerprint() if self.size <= self.cache.limit else None
        code = code_fingerprint("streams", "encoding/features", "encoding/holdout")
        return self.cache.path(content, code) if content else None

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        keyed_before = "path" in vars(self)
        # A task that reads a part must neither compute the whole, nor read it all for its key.
        part = (spool := SPOOL.get()) is not None and spool.partial
        if (part and not self.source.in_files) or self.path is None:
            return super().read(start, stop, columns)
        if (values := self.cache.read(self.path, read_rows, start, stop, columns)) is not None:
            return values
        if part:
            return super().read(start, stop, columns)
        if keyed_before:  # the stimulus or a function's settings may have changed since
            del self.path
            return self.read(start, stop, columns)
        what = f"the features of {self.stream.name}"
        self.cache.write(self.path, what, self.size, write_npy, Flattened(self.stream))
        return read_rows(self.path, start, stop, columns)


def compute_cached(matrices: Iterable[Matrix]) -> None:
    """Fill the cache now, so that others can overhear the one pass over their files."""
    for matrix in matrices:
        if isinstance(matrix, CachedFeatures):
            matrix[:1]
