"""The chunks that a job has decoded or computed, kept so that it does so once.

A fit goes over its inputs several times, and in pieces that have nothing to do with their chunks.
While a spool is open, each chunk is kept when it is first made: in a small part of the budget, and
then in scratch files, which a cluster's workers share. All of it goes when the job ends, so a
later change to an input is never missed.
"""

import functools
import math
import os
import shutil
import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from streams.compute.cluster import current_client
from streams.compute.devices import HOST
from streams.compute.memory import cache_limit, memory_budget
from streams.compute.scratch import Scratch

P = ParamSpec("P")
T = TypeVar("T")

SPOOL: ContextVar["Spool | None"] = ContextVar("spool", default=None)
"""That of the job which is running here, if any."""

_HELD_SHARE, _MOST_HELD = 1 / 16, 2**28
_BRIEF_BUDGET = 2**28
# A read with a margin goes back into the chunk before.
_ALWAYS_HELD = 2
# Within a folder of the user's, as whatever is old in it gets removed.
_OWN_FOLDER = ".calcarine-chunks"


class Box(NamedTuple):
    """Chunks [top, bottom) in time, by chunks [left, right) across."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def place(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def file_name(self) -> str:
        return "-".join(map(str, self))


@dataclass(eq=False)
class Ledger:
    """Which of one source's chunks are kept.

    Attributes
    ----------
    numbers : For each chunk, the number of the box that holds it, or −1.
    boxes : By number, each with its values or its file.
    making : Held while chunks are made, so that two threads do not make the same.
    """

    key: str
    numbers: NDArray[np.int32]
    boxes: list[tuple[Box, NDArray[Any] | Path | None]] = field(default_factory=list)
    files: set[str] = field(default_factory=set)
    making: threading.Lock = field(default_factory=threading.Lock)

    @property
    def in_files(self) -> bool:
        """Whether other processes can read all that is kept."""
        return not any(isinstance(kept, np.ndarray) for _, kept in self.boxes)

    def add(self, box: Box, kept: NDArray[Any] | Path) -> int:
        self.boxes.append((box, kept))
        self.numbers[box.place] = len(self.boxes) - 1
        return len(self.boxes) - 1


class Spool:
    """For a job with this `memory`. Its files go in `place`, or else in the cache.

    One that is not `on_disk` keeps only the latest chunks, which is enough for one pass in order.
    A `partial` job reads some samples of a stream, while others read the rest.
    """

    def __init__(
        self,
        memory: str | float | None,
        place: Path | None = None,
        on_disk: bool = True,
        partial: bool = False,
    ) -> None:
        self.memory, self.place, self.on_disk, self.partial = memory, place, on_disk, partial
        self.shared: bool | None = None
        """Whether other processes read and write its files, once that is known."""
        self.in_task = partial
        """Whether it serves one of Dask's tasks, which must not wait for others."""
        self.scratch: Scratch | None = None
        self.extras: dict[str, Any] = {}
        """Whatever else a kind of source keeps for the length of a job."""
        self._ledgers: dict[str, Ledger] = {}
        self._held: OrderedDict[tuple[str, int], int] = OrderedDict()
        self._size, self._most_held, self._lock = 0, _MOST_HELD, threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_worker, (self.budget, self.disk)

    @cached_property
    def budget(self) -> int:
        return self.memory if type(self.memory) is int else memory_budget(self.memory, HOST)

    @property
    def room(self) -> int:
        """The bytes that it holds in memory."""
        return int(min(_HELD_SHARE * self.budget, self._most_held))

    def confine(self, most: int) -> None:
        """Hold no more than `most` bytes from now on, as the job needs the rest of its budget."""
        with self._lock:
            self._most_held = min(self._most_held, most)
            if self._size:
                self._trim()

    @cached_property
    def disk(self) -> tuple[Path, float] | None:
        """Its folder, and how many bytes it leaves free there. None if it cannot have one."""
        with self._lock, suppress(OSError):
            if self.on_disk:
                self.scratch = self.scratch or Scratch(root=self.place)
                free = shutil.disk_usage(self.scratch.path).free
                return self.scratch.path, free - min(free / 2, cache_limit(math.inf))
        return None

    def has_disk_for(self, size: int) -> bool:
        with suppress(OSError):
            return bool(self.disk and shutil.disk_usage(self.disk[0]).free - size >= self.disk[1])
        return False

    def share(self, client: Any) -> bool:
        """Keep all chunks in files from now on, if a cluster's workers see its folder."""
        if self.shared is None:
            seen = self.disk and client.submit(Path.is_dir, self.disk[0], pure=False).result()
            with self._lock:
                self.shared = bool(seen)
                self._trim()
        return bool(self.shared)

    def ledger(self, key: str, counts: tuple[int, int]) -> Ledger:
        """For a source with so many chunks in time and across."""
        with self._lock:
            if key not in self._ledgers:
                self._ledgers[key] = Ledger(key, np.full(counts, -1, np.int32))
            return self._ledgers[key]

    def find(self, ledger: Ledger, down: Any, across: Any) -> tuple[list[Any], NDArray[np.bool_]]:
        """The kept boxes among some chunks, and (down, across) flags for those that are missing."""
        with self._lock:
            if self.shared and (ledger.numbers[down][:, across] < 0).any():
                self._list_files(ledger)
            numbers = ledger.numbers[down][:, across]
            kept = np.unique(numbers[numbers >= 0]).tolist()
            for number in kept:
                if (ledger.key, number) in self._held:
                    self._held.move_to_end((ledger.key, number))
            return [ledger.boxes[number] for number in kept], numbers < 0

    def _list_files(self, ledger: Ledger) -> None:
        for file in (self.disk[0] / ledger.key).glob("[0-9]*") if self.disk else ():
            if file.name not in ledger.files:
                ledger.files.add(file.name)
                ledger.add(Box(*map(int, file.name.split("-"))), file)

    def keep(self, ledger: Ledger, box: Box, values: NDArray[Any]) -> None:
        with self._lock:
            self._held[ledger.key, ledger.add(box, values)] = values.nbytes
            self._size += values.nbytes
            self._trim()

    def _trim(self) -> None:
        while self._size > (0 if self.shared else self.room) and self._release_oldest():
            pass

    def _release_oldest(self) -> bool:
        key, number = oldest = next(iter(self._held))
        ledger = self._ledgers[key]
        box, values = ledger.boxes[number]
        assert isinstance(values, np.ndarray)
        if (file := self.write(key, box, values)) is None:
            if len(self._held) <= _ALWAYS_HELD or self._size <= self.room:
                return False
            numbers = ledger.numbers[box.place]
            numbers[numbers == number] = -1
        else:
            ledger.files.add(file.name)
        ledger.boxes[number] = (box, file)
        self._size -= self._held.pop(oldest)
        return True

    def write(self, key: str, box: Box, values: NDArray[Any]) -> Path | None:
        """The file that now holds a box of a source's chunks, or None if there is no room."""
        if not self.has_disk_for(values.nbytes):
            return None
        assert self.disk
        folder = self.disk[0] / key
        draft = folder / f"draft-{uuid.uuid4().hex}"
        try:
            folder.mkdir(exist_ok=True)
            with draft.open("wb") as file:
                np.ascontiguousarray(values).tofile(file)
            return draft.replace(folder / box.file_name)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            if (folder / box.file_name).exists():  # Windows replaces no file that is being read
                return folder / box.file_name
            self.disk = self.disk[0], math.inf  # as under a quota, which free space does not show
            return None

    @contextmanager
    def opened(self) -> Iterator["Spool"]:
        """Have reads go through it."""
        token = SPOOL.set(self)
        try:
            yield self
        finally:
            SPOOL.reset(token)


def _on_worker(budget: int, disk: tuple[Path, float] | None) -> Spool:
    spool = Spool(None)
    spool.budget, spool.disk, spool.shared = budget, disk, True
    spool.in_task = True
    return spool


def job_budget() -> int | None:
    """The bytes that the job which is running here may use, if there is one."""
    spool = SPOOL.get()
    return spool.budget if spool is not None and spool.on_disk else None


def brief_spool() -> Spool:
    """The job's spool, or else one for a single pass."""
    return SPOOL.get() or Spool(_BRIEF_BUDGET, on_disk=False)


def in_one_pass(reads: Iterator[T]) -> Iterator[T]:
    """Each of `reads`, which share the chunks that lie across their borders."""
    spool = brief_spool()
    while True:
        with spool.opened():
            made = list(islice(reads, 1))
        if not made:
            return
        yield made.pop()


@contextmanager
def spooling(memory: str | float | None = None, checkpoint: Any = None) -> Iterator[None]:
    """Make each chunk once in this job. A job within another shares that one's spool."""
    if (outer := SPOOL.get()) is not None and outer.on_disk:
        yield
        return
    # A cluster's machines need share only the checkpoint's folder.
    named = isinstance(checkpoint, str | os.PathLike) and current_client() is not None
    place = Path(checkpoint).expanduser().absolute() / _OWN_FOLDER if named else None
    spool = Spool(memory, place)
    try:
        with spool.opened():
            yield
    finally:
        if spool.scratch is not None:
            spool.scratch.abandon()
            if place is not None:
                with suppress(OSError):
                    spool.scratch.path.parent.rmdir()
                    place.rmdir()


def spooled(job: Callable[P, T]) -> Callable[P, T]:
    """A function as a job that is `spooling`, under its own `memory` and `checkpoint`."""

    @functools.wraps(job)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        # An estimator has its `memory` as a setting.
        own = getattr(arguments[0], "memory", None) if arguments else None
        memory: Any = options.get("memory") or (own if isinstance(own, str | int | float) else None)
        with spooling(memory, options.get("checkpoint")):
            return job(*arguments, **options)

    return run
