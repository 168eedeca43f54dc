"""The disk cache, for features, a language model's states and the pixels of flatmaps."""

import math
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from streams.compute.cluster import current_client
from streams.compute.memory import cache_limit, format_size
from streams.compute.progress import Progress
from streams.compute.spool import SPOOL
from streams.compute.work import HERE, Workspace, on_cluster
from streams.matrices import Flattened, LazyMatrix, Matrix, NpyFile, write_npy
from streams.storage.files import atomic, cache_folder, explaining_full_disk, no_room
from streams.storage.fingerprints import code_fingerprint, fingerprint
from streams.stream import Stream

T = TypeVar("T")
Spans = list[tuple[int, int]]

EXTRACTING = "Extracting features"
# A piece reads its margins again, so it has at least so many samples, and frames or other values.
_PIECE_SAMPLES, _PIECE_FRAMES, _PIECE_VALUES = 256, 1024, 2**24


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
        self.make_room(size)
        self.put(path, what, size, writer, value)
        return True

    def make_room(self, size: int) -> None:
        with explaining_full_disk(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._prune(self.limit - size)

    def put(self, path: Path, what: str, size: int, writer: Callable[..., Any], value: Any) -> None:
        """As `write`, once there is room."""
        try:
            self._write(path, what, size, writer, value)
        except PermissionError:
            if not path.exists():  # otherwise another process has made it, and has it open
                raise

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
    """A stream's values, computed whole at the first read, unless they pass the cache's limit.

    A long stream is computed in pieces, which a cluster's workers share and a killed job keeps.
    """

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
        self.cache.make_room(self.size)
        for span in self.lacking():
            self.compute(*span)
        self.join()
        return read_rows(self.path, start, stop, columns)

    @cached_property
    def pieces(self) -> Spans:
        count = 1
        for origin, first, last in self.source.origins(0, len(self)):
            width = math.prod(origin.shape[1:])
            least = _PIECE_FRAMES if len(origin.shape) > 2 else max(1, _PIECE_VALUES // width)
            count = max(count, min((last - first) // least, len(self) // _PIECE_SAMPLES))
        return list(pairwise(len(self) * at // count for at in range(count + 1)))

    def file_of(self, start: int, stop: int) -> Path:
        assert self.path is not None
        whole = stop - start == len(self)
        return self.path if whole else self.path.with_stem(f"{self.path.stem}-{start}-{stop}")

    def lacking(self) -> Spans:
        """The pieces that are still to be computed. The others count as just used."""

        def holds(start: int, stop: int) -> bool:
            return self.cache.read(self.file_of(start, stop), read_rows, 0, 1) is not None

        if self.path is None:
            return self.pieces
        return [] if holds(0, len(self)) else [span for span in self.pieces if not holds(*span)]

    def compute(self, start: int, stop: int) -> None:
        """Write one of its `pieces`."""
        whole = stop - start == len(self)
        self._put(start, stop, Flattened(self.stream if whole else self.stream[start:stop]))

    def join(self) -> None:
        """Replace its pieces by one file."""
        files = [self.file_of(*span) for span in self.pieces]
        if len(files) > 1 and any(file.exists() for file in files):
            self._put(0, len(self), _Pieces(self))
            for file in files:
                with suppress(OSError):
                    file.unlink()

    def _put(self, start: int, stop: int, values: Matrix) -> None:
        what, size = f"the features of {self.stream.name}", self.size // len(self) * (stop - start)
        self.cache.put(self.file_of(start, stop), what, size, write_npy, values)


class _Pieces(LazyMatrix):
    """Features from their pieces' files. One that has been pruned is computed again."""

    def __init__(self, whole: CachedFeatures) -> None:
        self.whole, self.shape, self.dtype = whole, whole.shape, whole.dtype

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        whole, parts = self.whole, []
        for first, last in whole.pieces:
            if (low := max(start, first)) < (high := min(stop, last)):
                file = whole.file_of(first, last)
                rows = whole.cache.read(file, read_rows, low - first, high - first, columns)
                parts.append(Flattened.read(whole, low, high, columns) if rows is None else rows)
        return np.concatenate(parts)


def cached_among(matrices: Iterable[Matrix]) -> list[CachedFeatures]:
    """Those that are cached, and those of which others are some columns."""
    found = (getattr(getattr(each, "source", None), "cached", each) for each in matrices)
    return [each for each in found if isinstance(each, CachedFeatures)]


def lacking(features: Iterable[CachedFeatures], work: Workspace) -> dict[CachedFeatures, Spans]:
    """The pieces that are not in the cache, once for equal features. The workers hash the files."""
    listed, found, known = list(features), {}, set()
    looked = work.quiet.run("", _look_up, [(each,) for each in listed])
    for each, (path, spans) in zip(listed, looked, strict=True):
        each.path = path
        if spans and path not in known:
            found[each] = spans
            known |= {path} if path else set()
    return found


def _look_up(features: CachedFeatures) -> tuple[Path | None, Spans]:
    return features.path, features.lacking()


def compute_cached(matrices: Iterable[Matrix], work: Workspace = HERE) -> None:
    """Fill the cache now, so that others can overhear the one pass over their files.

    On a cluster the workers do so, for as many as the cache can hold together.
    """
    features = cached_among(matrices)
    if work.client is None:
        work.run(EXTRACTING, CachedFeatures.__getitem__, [(each, slice(1)) for each in features])
        return
    wanted, size = {}, 0
    for each, spans in lacking(features, work).items():
        if each.path is not None and size + each.size <= each.cache.limit:
            wanted[each], size = spans, size + each.size
    if wanted:
        features[0].cache.make_room(size)
        steps = [(each, *span) for each, spans in wanted.items() for span in spans]
        work.run(EXTRACTING, CachedFeatures.compute, steps)
        work.quiet.run("", CachedFeatures.join, [(e,) for e in wanted if len(e.pieces) > 1])


def compute_on_workers(matrices: Iterable[Matrix], progress: Progress | None = None) -> None:
    """`compute_cached`, if there is a cluster to do it."""
    features = cached_among(matrices) if current_client() is not None else []
    if features and (work := on_cluster(progress)).client is not None:
        compute_cached(features, work)
