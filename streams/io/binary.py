"""Ranges of bytes from plain or gzipped files, with no file held open between reads."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from streams.errors import InputError
from streams.sources import MappedSource

_GZIP = b"\x1f\x8b"
_INPUT_BYTES = 2**16
_OUTPUT_BYTES = 2**20
# A place costs about 100 kB to remember, and a study has thousands of files.
_LANDMARKS = 12
_LANDMARK_BYTES = 16 * 2**20
_RECENT = 3


def damaged(path: object, cause: object) -> InputError:
    return InputError(f"{path} is truncated or corrupt: {cause}. Copy or export it again")


@contextmanager
def parsing(path: object) -> Iterator[None]:
    """Blame the file for what a parser raises: each library has many errors for bad bytes."""
    try:
        yield
    except (InputError, MemoryError, ImportError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise damaged(path, str(error).rstrip(". ") or type(error).__name__) from error


def mapped_block(matrix: NDArray[Any], rows: range, columns: slice) -> NDArray[Any]:
    """Part of a memory-mapped matrix, read in the order that it is stored in."""
    return MappedSource(matrix).read_columns(rows.start, rows.stop, columns)


@dataclass
class _Place:
    """A point in a gzip stream, from which inflating can go on."""

    position: int = 0
    consumed: int = 0
    inflater: Any = field(default_factory=lambda: zlib_ng.decompressobj(31))

    def copy(self) -> "_Place":
        return replace(self, inflater=self.inflater.copy())

    def inflate(self, file: BinaryIO, most: int) -> bytes:
        """The next bytes, up to `most`. None are left when the result is empty."""
        while True:
            file.seek(self.consumed)
            data = file.read(_INPUT_BYTES)
            if self.inflater.eof:
                if not data.startswith(_GZIP):
                    return b""
                self.inflater = zlib_ng.decompressobj(31)  # parallel compressors join many streams
            output: bytes = self.inflater.decompress(data, most)
            left = self.inflater.unused_data if self.inflater.eof else self.inflater.unconsumed_tail
            self.consumed += len(data) - len(left)
            self.position += len(output)
            if output:
                return output
            if not data and not self.inflater.eof:
                raise EOFError(f"the compressed data stop early, after {self.position:,} bytes")


class FileBytes:
    """The content of a file, inflated if it is gzipped.

    Gzip can only be read forwards, so the state of the inflater is kept at a few landmarks and
    around the latest reads. Reading in order inflates each byte once.
    """

    def __init__(self, path: Path, size: int | None = None) -> None:
        self.path, self.size = path, size
        with path.open("rb") as file:
            self.compressed = file.read(2) == _GZIP
        self._landmarks: list[_Place] = []
        self._recent: deque[_Place] = deque(maxlen=_RECENT)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return FileBytes, (self.path, self.size)

    def require(self, size: int) -> None:
        """Refuse a file that holds fewer bytes than its header promises."""
        self.size, stored = size, self.path.stat().st_size
        if not self.compressed:
            if stored < size:
                raise damaged(self.path, f"it has {stored:,} of {size:,} bytes")
            return
        with self.path.open("rb") as file:
            file.seek(-4, 2)
            declared = int.from_bytes(file.read(4), "little")
        # A whole gzip file ends with its length modulo 2^32. Joined streams do not, so make sure.
        if (declared - size) % 2**32 > _OUTPUT_BYTES:
            self.array(size - 1, 1, np.dtype(np.uint8))

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes: fewer if the content ends first."""
        buffer = bytearray(count)
        return bytes(buffer[: self._fill(offset, memoryview(buffer))])

    def array(self, offset: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Exactly `count` values."""
        values = np.empty(count, dtype)
        if self._fill(offset, values.view(np.uint8).data) < values.nbytes:
            raise damaged(self.path, "it holds less data than its header says")
        return values

    def _fill(self, offset: int, buffer: memoryview) -> int:
        with parsing(self.path), self.path.open("rb") as file:
            if self.compressed:
                with self._lock:
                    return self._inflate(file, offset, buffer)
            file.seek(offset)
            return file.readinto(buffer)

    def _inflate(self, file: BinaryIO, offset: int, buffer: memoryview) -> int:
        behind = (at for at in (*self._landmarks, *self._recent) if at.position <= offset)
        place = max(behind, key=lambda at: at.position, default=_Place()).copy()
        spacing = max(_LANDMARK_BYTES, (self.size or 0) // _LANDMARKS)
        stop = offset + len(buffer)
        while (first := place.position) < stop:
            goal = offset if first < offset else stop
            output = place.inflate(file, min(goal - first, _OUTPUT_BYTES))
            if not output:
                break
            if first >= offset:
                buffer[first - offset : place.position - offset] = output
            if place.position >= spacing * (len(self._landmarks) + 1):
                self._landmarks.append(place.copy())
        filled = max(0, place.position - offset)
        if stop == self.size:
            while place.inflate(file, _OUTPUT_BYTES):  # the checksum comes last
                pass
            self._recent.clear()
        elif self.size:
            self._recent.append(place)
        return filled
