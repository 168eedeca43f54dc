"""Running a Dask graph in this process, a batch of its chunks at a time.

Each batch would compute again whatever it shares with the last: the mean of the whole array, or
the neighbours that it overlaps. So intermediate results are kept from one batch for the next.
"""

import threading
import uuid
from collections import OrderedDict
from functools import partial
from typing import Any

import numpy as np

from streams.compute.spool import Box, Spool
from streams.compute.threads import core_count
from streams.sources import BLOCK_BYTES

_WORTH_A_FILE = 2**18
_ENTRY_BYTES = 200


class _Latest:
    """Results by key, each with its size."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Any, tuple[Any, int]] = OrderedDict()
        self.size = 0

    def add(self, key: Any, result: Any, size: int, room: int) -> None:
        if size <= room:
            self.size += size - self.entries.pop(key, (None, 0))[1]
            self.entries[key] = (result, size)
        while self.size > room:
            self.size -= self.entries.popitem(last=False)[1][1]


class LocalGraphs:
    """Runs a job's graphs, and remembers their intermediate results.

    The latest stay in memory, where reductions have room of their own, as they spare the most. Once
    a large one is needed again, all of its array's chunks go to the spool's files.
    """

    def __init__(self) -> None:
        self._reductions, self._others = _Latest(), _Latest()
        self._seen: set[Any] = set()
        self._reused: set[Any] = set()
        self._stored: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def run(self, graph: Any, keys: list[Any], spool: Spool, chunk: int) -> list[Any]:
        """The results of `keys`, which join chunks of about `chunk` bytes."""
        import dask.local
        import dask.threaded
        from dask.callbacks import Callback
        from dask.core import get_dependencies

        whole = dict(graph)
        with self._lock:
            tasks = self._needed(whole, keys)
        # The spool itself keeps these.
        last = {*keys, *(each for key in keys for each in get_dependencies(whole, key))}

        def remember(key: Any, result: Any, *_: Any) -> None:
            if key not in last and key not in self._stored:
                with self._lock:
                    self._remember(key, result, spool, chunk)

        callbacks = [*Callback.active, (None, None, None, remember, None)]
        if (cores := core_count()) == 1:
            return list(dask.local.get_sync(tasks, keys, callbacks=callbacks))
        return list(dask.threaded.get(tasks, keys, num_workers=cores, callbacks=callbacks))

    def _needed(self, graph: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
        """The graph, cut off wherever a result is known."""
        from dask.core import get_dependencies

        tasks, waiting = {}, [(key, False) for key in keys]
        while waiting:
            key, below_reused = waiting.pop()
            if key in tasks:
                continue
            if known := self._reductions.entries.get(key) or self._others.entries.get(key):
                tasks[key] = (partial(_first, known),)
            elif key in self._stored:
                tasks[key] = (self._stored[key],)
            else:
                tasks[key], again = graph[key], key in self._seen
                if again and not below_reused:
                    self._reused.add(_array_of(key))
                waiting += [(each, below_reused or again) for each in get_dependencies(graph, key)]
        return tasks

    def _remember(self, key: Any, result: Any, spool: Spool, chunk: int) -> None:
        from dask.sizeof import sizeof

        own = sizeof(result)
        if type(result) is np.ndarray and own > _WORTH_A_FILE and not result.dtype.hasobject:
            self._seen.add(key)
            reused = _array_of(key) in self._reused
            if reused and (file := spool.write(uuid.uuid4().hex, Box(0, 1, 0, 1), result)):
                self._stored[key] = partial(_read, file, result.dtype, result.shape)
                return
        # A view holds on to the whole of its base.
        size = max(own, getattr(getattr(result, "base", None), "nbytes", 0))
        latest = self._reductions if 4 * size <= chunk else self._others
        latest.add(key, result, size + _ENTRY_BYTES, min(spool.room // 4, BLOCK_BYTES))


def _array_of(key: Any) -> Any:
    return key[0] if isinstance(key, tuple) else key


def _first(entry: tuple[Any, int]) -> Any:
    return entry[0]


def _read(file: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    return np.fromfile(file, dtype).reshape(shape)
