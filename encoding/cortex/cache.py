"""Pixel lookups kept on disk, keyed by what they were made from."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from streams.files import atomic, cache_folder
from streams.fingerprints import fingerprint

Arrays = dict[str, NDArray[Any]]

# Raise this whenever a lookup is computed or stored differently.
_VERSION = 1


def cached(key: tuple[Any, ...], build: Callable[[], Arrays]) -> Arrays:
    """What `build` returns. A damaged entry is made again; a read-only cache only costs time."""
    path = cache_folder() / "flatmaps" / f"{fingerprint(_VERSION, key)}.npz"
    with suppress(OSError, ValueError, EOFError, BadZipFile), path.open("rb") as file:
        return dict(np.load(file))
    arrays: dict[str, Any] = build()
    with suppress(OSError), atomic(path, overwrite=True) as draft:
        np.savez(draft, **arrays)
    return arrays
