"""Running a job's steps, here or on a Dask cluster, with their results in memory or on disk.

On disk, each step's result appears whole or not at all, and a step that is already there is not
run again. That one rule gives bounded memory, checkpoints, and clusters on which workers hand each
other files, not data.
"""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np

from streams.chunked.graphs import DaskSource, spool_on_cluster
from streams.compute.cluster import current_client
from streams.compute.heap import after_release
from streams.compute.packets import Outbox, Packet, not_shared
from streams.compute.progress import Progress
from streams.compute.scratch import Scratch, seen_by_workers
from streams.compute.spool import SPOOL, Spool
from streams.compute.threads import side_by_side
from streams.errors import InputError
from streams.matrices import NpyFile, copy_to_memory, write_npy
from streams.storage.files import atomic, cache_folder
from streams.storage.records import decode, encode
from streams.storage.staging import clear_abandoned

T = TypeVar("T")
Steps = Mapping[str, tuple[Any, ...]]
"""The arguments of each step, under a name that says which step of the job it is."""

_LOG = logging.getLogger("calcarine")


@dataclass(frozen=True)
class Workspace:
    """Where a job runs. With no `folder`, results stay in memory."""

    folder: Path | None = None
    client: Any = None
    progress: Progress | None = None
    keeper: object = None
    durable: bool = False
    """Whether the folder is a checkpoint, which must outlast a power cut."""
    post: Path | None = None
    """Without a `folder`, another that the workers see, for the steps' large arguments."""
    _mapped: Counter[str] = field(default_factory=Counter, repr=False, compare=False)

    def map(
        self, stage: str, function: Callable[..., T], steps: Steps, at_once: int = 1
    ) -> list[T]:
        """`function(*arguments)` for each step, in order. This process runs `at_once` at a time.

        Results must be storable. From a folder, arrays of two or more dimensions come back lazy.
        A step is known by its function, its name and how often it was mapped before, so a job that
        is resumed must map the same steps in the same order.
        """
        if self.folder is None:
            return self.run(stage, function, list(steps.values()), at_once=at_once)
        clear_abandoned(self.folder)  # once, as the folder may hold thousands of steps
        places = [self.folder / self._next_name(function, name) for name in steps]
        waiting = [
            (place, function, self.durable, *arguments)
            for place, arguments in zip(places, steps.values(), strict=True)
            if not place.exists()
        ]
        self.run(stage, _run_and_store, waiting, len(steps) - len(waiting), at_once)
        return [self._load(place) for place in places]

    def run(
        self,
        stage: str,
        function: Callable[..., T],
        steps: list[tuple[Any, ...]],
        done: int = 0,
        at_once: int = 1,
    ) -> list[T]:
        """As `map`, for small results that are not worth keeping."""
        total = done + len(steps)
        report = self.progress if self.progress is not None and total else lambda *_: None
        report(stage, done, total)
        if self.client is None:
            jobs = [partial(after_release, function, *arguments) for arguments in steps]
            return side_by_side(jobs, at_once, lambda count: report(stage, done + count, total))
        if not steps:
            return []
        from distributed import as_completed

        post = self.folder or self.post
        with nullcontext() if post is None else Outbox(post) as outbox:
            calls = self._calls(function, steps, outbox)
            futures = [self.client.submit(call, pure=False) for call in calls]
            try:
                for count, future in enumerate(as_completed(futures), done + 1):
                    if future.status == "error":
                        future.result()
                    report(stage, count, total)
                return list(self.client.gather(futures))
            finally:
                self.client.cancel(futures)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """One small result, made where the steps run, as only there is the device at hand."""
        return self.quiet.run("", function, [arguments])[0]

    @property
    def quiet(self) -> "Workspace":
        return replace(self, progress=None)

    def on_scratch(self) -> "Workspace":
        """With a private folder, which lasts as long as it or any of its results does."""
        scratch = Scratch()
        return Workspace(scratch.path, self.client, self.progress, keeper=scratch)

    @property
    def workers(self) -> int:
        """How many steps run at once."""
        return 1 if self.client is None else max(1, sum(self.client.nthreads().values()))

    def copy(self, stage: str, matrices: Mapping[str, Any], at_once: int = 1) -> list[Any]:
        """Private copies of matrices, each read once and in order, whose columns read quickly."""
        function = copy_to_memory if self.folder is None else _copy
        steps = {name: (matrix,) for name, matrix in matrices.items()}
        return self.map(stage, function, steps, at_once)

    def _calls(
        self, function: Callable[..., Any], steps: list[tuple[Any, ...]], outbox: Outbox | None
    ) -> list["_Step"]:
        """The steps for workers, which have first computed the Dask arrays that those read.

        Arguments that all steps have in common are pickled once.
        """
        alike = [all(each is own[0] for each in own) for own in zip(*steps, strict=False)]
        common = {at: steps[0][at] for at, same in enumerate(alike) if same}
        shared, spool = Packet((function, common), outbox), SPOOL.get()
        own = [{at: a for at, a in enumerate(each) if at not in common} for each in steps]
        packets = [shared, *(Packet(each, outbox) for each in own)]
        wanted: dict[DaskSource, list[tuple[int, int]]] = {}
        for source, span in (each for packet in packets for each in packet.reads):
            wanted.setdefault(source, []).append(span)
        spooled: set[DaskSource] = set()
        if spool and any(each.chunked for each in packets) and spool.share(self.client):
            spooled = spool_on_cluster(spool, self.client, wanted)
        for each in packets:
            each.sources = [s.without_graph() if s in spooled else s for s, _ in each.reads]
            each.reads = []
        name = _name_of(common.get(1, function) if function is _run_and_store else function)
        return [
            _Step(name, shared, each, spool if shared.chunked or each.chunked else None)
            for each in packets[1:]
        ]

    def _next_name(self, function: Callable[..., Any], step: str) -> str:
        name = quote(f"{_name_of(function).strip('_')}-{step}", safe="")
        self._mapped[folded := name.casefold()] += 1  # as macOS and Windows compare names
        return name if self._mapped[folded] == 1 else f"{name}+{self._mapped[folded]}"

    def _load(self, place: Path) -> Any:
        def get_array(name: str) -> Any:
            array = NpyFile(place / name, self.keeper)
            return array if len(array.shape) > 1 else np.load(array.path, allow_pickle=False)

        if not place.exists():
            raise not_shared(self.folder)
        try:
            return decode(json.loads((place / "result.json").read_bytes()), get_array)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"the checkpoint {place} is damaged ({error}); delete it") from error


HERE = Workspace()
"""In this process, with results in memory and no progress shown."""


def on_cluster(progress: Progress | None = None, folder: Path | None = None) -> Workspace:
    """On the cluster in scope if its workers see `folder`, by default the cache. Otherwise here."""
    client, folder = current_client(), folder or cache_folder()
    if client is not None and not seen_by_workers(client, folder):
        _LOG.warning("Some work stays in this process, as the workers do not see %s.", folder)
        client = None
    return Workspace(None, client, progress, post=folder)


class _Step:
    """A call for a worker: the function and the `shared` arguments, and then its `own`."""

    def __init__(self, name: str, shared: Packet, own: Packet, spool: Spool | None) -> None:
        self.__name__, self.shared, self.own, self.spool = name, shared, own, spool

    def __call__(self) -> Any:
        return copy_context().run(self._run)

    def _run(self) -> Any:
        SPOOL.set(self.spool)
        function, arguments = self.shared.open()
        arguments |= self.own.open()
        return function(*(arguments[at] for at in range(len(arguments))))


def passed_on(value: T) -> Callable[[], T] | None:
    """What gives a part of this worker's step on another, and opens the job's spool there.

    None if it holds a Dask graph, whose chunks the workers could not share.
    """
    packet = Packet((_copy, {0: value}))
    packet.sources, packet.reads = [source for source, _ in packet.reads], []
    step = _Step("copy", packet, Packet({}), SPOOL.get() if packet.chunked else None)
    return None if any(each.array is not None for each in packet.sources) else step._run


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _copy(matrix: T) -> T:
    return matrix  # storing the result makes the copy


def _write_or_link(path: Path, array: Any) -> None:
    """Our own files never change, so a second name for one is as good as a copy."""
    if isinstance(array, NpyFile):
        with suppress(OSError):
            return os.link(array.path, path)
    return write_npy(path, array)


def _run_and_store(
    place: Path, function: Callable[..., Any], durable: bool, *arguments: Any
) -> None:
    if place.exists():
        return
    result = function(*arguments)
    names: list[str] = []
    try:
        with atomic(place, durable=durable, tidy=False) as draft:
            draft.mkdir()

            def put_array(array: Any) -> str:
                names.append(f"{len(names)}.npy")
                _write_or_link(draft / names[-1], array)
                return names[-1]

            (draft / "result.json").write_text(json.dumps(encode(result, put_array)))
    except OSError:
        if not place.exists():  # otherwise another process finished the same step first
            raise
