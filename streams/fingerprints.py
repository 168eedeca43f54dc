"""Hashes of content, which key cached features and checkpoints."""

import functools
import hashlib
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.records import encode

# A file this young could change again without its time stamps changing.
_SETTLED_SECONDS = 2.0


def _hasher() -> Any:
    import xxhash

    return xxhash.xxh3_128()


def fingerprint(*parts: Any) -> str:
    """A hash of plain data, arrays and storable objects."""
    data = encode(list(parts), lambda array: [list(array.shape), fingerprint_blocks([array])])
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:32]


def fingerprint_blocks(blocks: Iterable[NDArray[Any]]) -> str:
    """A hash of an array's values, the same however it is cut along its first axis."""
    hasher, dtype = _hasher(), ""
    for block in blocks:
        hasher.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8))
        dtype = block.dtype.str
    return f"{dtype}{hasher.hexdigest()}"


def fingerprint_file(path: Path) -> str:
    """A hash of a file's bytes. A file that has not changed is read only once."""
    status = path.stat()
    if time.time() - status.st_ctime < _SETTLED_SECONDS:
        return _hash_file(path)
    stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _hash_settled_file(path.resolve(), stamp)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, _hasher).hexdigest())


@functools.lru_cache(maxsize=65536)
def _hash_settled_file(path: Path, stamp: tuple[int, ...]) -> str:
    return _hash_file(path)


@functools.cache
def code_fingerprint(*packages: str) -> str:
    """A hash of our own source files, so that no upgrade reuses what older code computed."""
    root = Path(__file__).parents[1]
    files = sorted(path for package in packages for path in (root / package).rglob("*.py"))
    return fingerprint([_hash_file(path) for path in files])
