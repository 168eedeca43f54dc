"""Running a job's steps, here or on a Dask cluster, with their results in memory or on disk.

On disk, each step's result appears whole or not at all, and a step that is already there is not
run again. That one rule gives bounded memory, checkpoints, and clusters on which workers hand each
other files, not data.
"""

import io
import json
import pickle
from collections import Counter
from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np

from streams.chunked.graphs import DaskSource, spool_on_cluster
from streams.chunked.source import ChunkedSource
from streams.compute.progress import Progress
from streams.compute.spool import SPOOL, Spool
from streams.compute.threads import side_by_side
from streams.errors import InputError
from streams.matrices import NpyFile, copy_to_memory, write_npy
from streams.sources import SlicedSource, Source
from streams.storage.files import atomic
from streams.storage.records import decode, encode
from streams.storage.staging import clear_abandoned

T = TypeVar("T")
Steps = Mapping[str, tuple[Any, ...]]
"""The arguments of each step, under a name that says which step of the job it is."""

_APART: ContextVar[list[DaskSource]] = ContextVar("sources sent apart")


@dataclass(frozen=True)
class Workspace:
    """Where a job runs. With no `folder`, results stay in memory."""

    folder: Path | None = None
    client: Any = None
    progress: Progress | None = None
    keeper: object = None
    durable: bool = False
    """Whether the folder is a checkpoint, which must outlast a power cut."""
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
            (place, function, arguments, self.durable)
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
            jobs = [partial(function, *arguments) for arguments in steps]
            return side_by_side(jobs, at_once, lambda count: report(stage, done + count, total))
        from distributed import as_completed

        futures = [self.client.submit(call, pure=False) for call in self._calls(function, steps)]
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
        return Workspace(client=self.client).run("", function, [arguments])[0]

    def copy(self, stage: str, matrices: Mapping[str, Any], at_once: int = 1) -> list[Any]:
        """Private copies of matrices, each read once and in order, whose columns read quickly."""
        function = copy_to_memory if self.folder is None else _copy
        steps = {name: (matrix,) for name, matrix in matrices.items()}
        return self.map(stage, function, steps, at_once)

    def _calls(self, function: Callable[..., Any], steps: list[tuple[Any, ...]]) -> list["_Step"]:
        """The steps for workers, which have first computed the Dask arrays that those read."""
        calls, spool = [_Step(function, each) for each in steps], SPOOL.get()
        wanted: dict[DaskSource, list[tuple[int, int]]] = {}
        for source, span in (each for call in calls for each in call.reads):
            wanted.setdefault(source, []).append(span)
        spooled: set[DaskSource] = set()
        if spool and any(call.chunked for call in calls) and spool.share(self.client):
            spooled = spool_on_cluster(spool, self.client, wanted)
        for call in calls:
            call.sources = [s.without_graph() if s in spooled else s for s, _ in call.reads]
            call.spool, call.reads = spool if call.chunked else None, []
        return calls

    def _next_name(self, function: Callable[..., Any], step: str) -> str:
        name = quote(f"{_name_of(function).strip('_')}-{step}", safe="")
        self._mapped[folded := name.casefold()] += 1  # as macOS and Windows compare names
        return name if self._mapped[folded] == 1 else f"{name}+{self._mapped[folded]}"

    def _load(self, place: Path) -> Any:
        def get_array(name: str) -> Any:
            array = NpyFile(place / name, self.keeper)
            return array if len(array.shape) > 1 else np.load(array.path, allow_pickle=False)

        if not place.exists():
            raise InputError(
                f"the workers do not share the folder {self.folder} with this process; set "
                "CALCARINE_CACHE, or `checkpoint`, to a folder that every machine sees"
            )
        try:
            return decode(json.loads((place / "result.json").read_bytes()), get_array)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"the checkpoint {place} is damaged ({error}); delete it") from error


class _Step:
    """A call for a worker, in which stored results travel as paths, and Dask arrays apart.

    Attributes
    ----------
    reads : Each Dask array in it, with the samples that it has of that.
    sources : What stands for each of those on the worker.
    chunked : Whether it holds any source that goes through a spool.
    """

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        import cloudpickle

        reads: list[tuple[DaskSource, tuple[int, int]]] = []
        self.reads, self.sources, self.chunked = reads, list[DaskSource](), False
        self.spool: Spool | None = None

        def by_reference(value: Any) -> Any:
            if isinstance(value, NpyFile):
                return value.as_path()
            root, first = value, 0
            while isinstance(root, SlicedSource):
                first, root = first + root.first, root.parent
            self.chunked |= isinstance(root, ChunkedSource)
            if not isinstance(root, DaskSource):
                return None
            reads.append((root, (first, first + value.shape[0])))
            return _sent_apart, (len(reads) - 1, first, value.shape[0])

        class ByReference(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                return by_reference(value) or super().reducer_override(value)

        buffer = io.BytesIO()
        ByReference(buffer).dump((function, arguments))
        self.call, self.__name__ = buffer.getvalue(), _name_of(function)

    def __call__(self) -> Any:
        return copy_context().run(self._run)

    def _run(self) -> Any:
        _APART.set(self.sources)
        SPOOL.set(self.spool)
        function, arguments = pickle.loads(self.call)
        return function(*arguments)


def passed_on(value: T) -> Callable[[], T] | None:
    """What gives a part of this worker's step on another, and opens the job's spool there.

    None if it holds a Dask graph, whose chunks the workers could not share.
    """
    step = _Step(_copy, (value,))
    step.sources, step.reads = [source for source, _ in step.reads], []
    step.spool = SPOOL.get() if step.chunked else None
    return None if any(each.array is not None for each in step.sources) else step._run


def _sent_apart(number: int, first: int, length: int) -> Source:
    source = _APART.get()[number]
    return source if length == source.shape[0] else SlicedSource(source, first, length)


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _copy(matrix: T) -> T:
    return matrix  # storing the result makes the copy


def _run_and_store(
    place: Path, function: Callable[..., Any], arguments: tuple[Any, ...], durable: bool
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
                write_npy(draft / names[-1], array)
                return names[-1]

            (draft / "result.json").write_text(json.dumps(encode(result, put_array)))
    except OSError:
        if not place.exists():  # otherwise another process finished the same step first
            raise
