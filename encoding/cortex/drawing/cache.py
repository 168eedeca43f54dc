"""Pixel lookups kept on disk, keyed by what they were made from."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from streams.storage.files import atomic, cache_folder
from streams.storage.fingerprints import fingerprint
from streams.storage.pruning import cache_limit, prune

Arrays = dict[str, NDArray[Any]]

# Raise this whenever a lookup is computed or stored differently.
_VERSION = 2
_MOST_BYTES = 10**9


def cached(key: tuple[Any, ...], build: Callable[[], Arrays]) -> Arrays:
    """What `build` returns. A damaged entry is made again; a read-only cache only costs time.

    The least recently used entries go once all pass 1 GB, or `CALCARINE_CACHE_LIMIT` if less.
    """
    path = cache_folder() / "flatmaps" / f"{fingerprint(_VERSION, key)}.npz"
    with suppress(OSError, ValueError, EOFError, BadZipFile), path.open("rb") as file:
        with suppress(OSError):
            os.utime(path)
        return dict(np.load(file))
    arrays: dict[str, Any] = build()
    room = min(_MOST_BYTES, cache_limit()) - sum(array.nbytes for array in arrays.values())
    if room >= 0:
        with suppress(OSError), atomic(path, overwrite=True, durable=False) as draft:
            prune(path.parent, "*.npz", room)
            np.savez(draft, **arrays)
    return arrays
