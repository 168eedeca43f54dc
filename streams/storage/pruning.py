"""Keeping a cache folder within its limit."""

import os
from contextlib import suppress
from pathlib import Path

from streams.compute.memory import parse_size


def cache_limit() -> float:
    """`CALCARINE_CACHE_LIMIT`, in bytes."""
    return parse_size(os.environ.get("CALCARINE_CACHE_LIMIT", "20GB"))


def prune(folder: Path, pattern: str, room: float) -> None:
    """Delete the least recently touched files that match, until the rest fit in `room` bytes."""
    files = []
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
