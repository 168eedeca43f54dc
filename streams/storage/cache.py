"""Costly features, kept on disk under a hash of their input's content and their settings."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.memory import format_size
from streams.matrices import Flattened, Matrix, NpyFile, write_npy
from streams.storage.files import atomic, cache_folder, explaining_full_disk, no_room
from streams.storage.fingerprints import code_fingerprint, fingerprint
from streams.storage.pruning import cache_limit, prune
from streams.stream import Stream


class CachedFeatures(Flattened):
    """A stream's values, computed whole at the first read and read from the cache after that.

    The least recently used files go once the cache passes `CALCARINE_CACHE_LIMIT`. Features larger
    than that are not cached.
    """

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.stream, self.folder = stream, cache_folder() / "features"
        self.limit = cache_limit()
        self.size = int(np.prod(self.shape)) * self.dtype.itemsize

    @cached_property
    def path(self) -> Path | None:
        content = self.source.fingerprint() if self.size <= self.limit else None
        code = code_fingerprint("streams", "encoding/features", "encoding/holdout")
        return self.folder / f"{fingerprint(content, code)}.npy" if content else None

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        keyed_before = "path" in vars(self)
        if self.path is None:
            return super().read(start, stop, columns)
        # Another process may have pruned the file, or a crash left it short.
        with suppress(OSError, ValueError, EOFError):
            values = NpyFile(self.path).read(start, stop, columns)
            with suppress(OSError):
                os.utime(self.path)
            return values
        if keyed_before:  # the stimulus or a function's settings may have changed since
            del self.path
            return self.read(start, stop, columns)
        self._compute(self.path)
        return NpyFile(self.path).read(start, stop, columns)

    def _compute(self, path: Path) -> None:
        with explaining_full_disk(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        prune(self.folder, "*.npy", self.limit - self.size)
        with atomic(path, overwrite=True) as draft:
            total, _, free = shutil.disk_usage(self.folder)
            if total and self.size > free:  # now, and not after hours of computing
                needed = f"the features of {self.stream.name} take {format_size(self.size)}"
                raise no_room(path, f"{needed}, and {format_size(free)} are free")
            write_npy(draft, Flattened(self.stream))


def compute_cached(matrices: Iterable[Matrix]) -> None:
    """Fill the cache now, so that others can overhear the one pass over their files."""
    for matrix in matrices:
        if isinstance(matrix, CachedFeatures):
            matrix[:1]
