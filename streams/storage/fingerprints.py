"""Hashes of content, which key cached features and checkpoints."""

import functools
import hashlib
import json
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.storage.records import encode

# A file this young could change again without its time stamps changing.
_SETTLED_SECONDS = 2.0
_FINE_TICK_SECONDS = 0.02

_HASHES: dict[str, tuple[str, bool]] = {}
"""By a file's stamp: its hash, and whether it had settled by then."""
_MOST_HASHES = 2**18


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


def file_stamp(path: Path) -> str:
    """What changes when a file does, found without reading it.

    Tools such as `cp -p` and `rsync` put the time of modification back, but none can set ctime.
    """
    status = path.stat()
    # Not every file system numbers its files.
    which = status.st_ino or str(path.absolute())
    parts = (path.name, which, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _changed_ns(path: Path) -> int:
    """When a file last changed. On Windows, ctime is when it was made."""
    status = path.stat()
    postdated = status.st_mtime_ns > time.time_ns() + _SETTLED_SECONDS * 1e9
    return status.st_ctime_ns if postdated else max(status.st_ctime_ns, status.st_mtime_ns)


def outwait_tick(paths: Iterable[Path]) -> None:
    """Return once any further change to these files would change their stamps."""
    ready = 0.0
    for changed in (_changed_ns(path) for path in paths):
        # A file system that keeps fractions of a second has a much faster clock.
        tick = _FINE_TICK_SECONDS if changed % 10**9 else _SETTLED_SECONDS
        ready = max(ready, min(changed / 1e9, time.time()) + tick)
    time.sleep(max(0.0, ready - time.time()))


def fingerprint_file(path: Path) -> str:
    """A hash of a file's bytes. A file that has not changed is read only once."""
    stamp = file_stamp(path)
    digest, settled = _HASHES.get(stamp, ("", False))
    if not settled:
        settled = time.time() - _changed_ns(path) / 1e9 >= _SETTLED_SECONDS
        digest = _hash_file(path)
        if len(_HASHES) >= _MOST_HASHES:
            _HASHES.clear()
        _HASHES[stamp] = (digest, settled)
    return digest


def known_hashes(stamps: Iterable[str]) -> dict[str, str]:
    """The hashes of those files that this process has hashed, by their stamps."""
    return {stamp: known[0] for stamp in stamps if (known := _HASHES.get(stamp))}


def recall_hashes(hashes: Mapping[str, str]) -> None:
    """Take `known_hashes` from an earlier process, so that those files are not read again."""
    _HASHES.update({stamp: (digest, True) for stamp, digest in hashes.items()})


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, _hasher).hexdigest())


@functools.cache
def code_fingerprint(*packages: str) -> str:
    """A hash of our own source files, so that no upgrade reuses what older code computed."""
    root = Path(__file__).parents[2]
    files = sorted(path for package in packages for path in (root / package).rglob("*.py"))
    return fingerprint([_hash_file(path) for path in files])
