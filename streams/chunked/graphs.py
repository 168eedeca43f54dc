"""Dask arrays as sources. Their graphs run here or, with a client in scope, on its workers."""

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.chunked.local import LocalGraphs
from streams.chunked.source import ChunkedSource, Kept
from streams.compute.cluster import current_client, current_worker
from streams.compute.devices import to_host
from streams.compute.spool import SPOOL, Box, Spool, brief_spool
from streams.compute.threads import stop_if_abandoned
from streams.errors import InputError
from streams.sources import BLOCK_BYTES, ArraySource

Spans = Sequence[tuple[int, int]]

# A few chunks that need this share of a graph depend on all of it, as a z-score's do.
_ENTANGLED = 1 / 4
_SMALL_BYTES = 2**20


def is_dask(array: Any) -> bool:
    return hasattr(array, "dask") and hasattr(array, "numblocks")


class DaskSource(ChunkedSource):
    def __init__(self, array: Any, name: str = "array") -> None:
        if any(math.isnan(length) for length in array.shape):
            raise InputError(
                f"{name} has chunks of unknown size; call its compute_chunk_sizes() first"
            )
        if array.ndim and all(array.shape) and any(0 in each for each in array.chunks):
            array = array.rechunk(tuple(tuple(filter(None, each)) for each in array.chunks))
        super().__init__(ArraySource(array, name), array.chunks or [1])
        self.array = array

    @cached_property
    def is_persisted(self) -> bool:
        """Whether some of its graph's results lie on a cluster."""
        if current_client() is None and current_worker() is None:
            return False
        from distributed import futures_of

        return bool(futures_of(self.array))

    def read_columns(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        if (columns.step or 1) < 0:
            return self.read_columns(start, stop, slice(None))[:, columns]
        if SPOOL.get() is None and current_client() is not None:
            return self.plain.read_columns(start, stop, columns)  # only these samples come back
        with brief_spool().opened():
            return super().read_columns(start, stop, columns)

    @cached_property
    def chunk_length(self) -> int:
        """Samples in a chunk, or in as many small ones as are worth a task."""
        size = self._longest * int(self.across[-1]) * self.dtype.itemsize
        return max(1, _SMALL_BYTES // size) * self._longest

    @cached_property
    def _longest(self) -> int:
        return int(np.diff(self.down).max())

    def boxes_of(self, start: int, stop: int) -> list[Box]:
        """Those that hold some samples. They are the same for any samples that they hold."""
        step = self.chunk_length // self._longest
        first, last = self.down.searchsorted([start, stop - 1], "right").tolist()
        tops, (down, across) = range((first - 1) // step * step, last, step), self.counts
        return [Box(top, min(top + step, down), 0, across) for top in tops]

    def without_graph(self) -> "DaskSource":
        """For a worker, once the spool has the chunks that it will read."""
        light = copy(self)
        light.array, light.plain = None, ArraySource(np.empty(0, self.dtype))
        return light

    def task(self, box: Box, then: Any = None) -> tuple[Any, ...]:
        """For a graph: a box's (samples, flat columns), or what `then` makes of them."""

        def keys(before: tuple[Any, ...], axes: Sequence[range]) -> Any:
            return [keys((*before, at), axes[1:]) for at in axes[0]] if axes else before

        axes = [range(box.top, box.bottom), range(box.left, box.right)][: len(self.shape)]
        axes += map(range, self.array.numblocks[2:])
        join = partial(_joined, self.name, tuple(map(len, self.extent(box))), self.dtype, then)
        return join, keys((self.array.name,), axes)

    def make(self, spool: Spool, boxes: Sequence[Box]) -> Iterator[Kept]:
        if self.array is None and boxes:
            raise InputError(
                f"{self.name}: its computed chunks were removed from the cache while in use"
            )
        if boxes and (client := _client_of(spool)) is not None and spool.share(client):
            whole = self._is_entangled(boxes) and spool.has_disk_for(self.array.nbytes)
            wanted = self.lacking(spool, [(0, self.shape[0])]) if whole else boxes
            if spool.has_disk_for(sum(map(self.size_of, wanted))):
                client.get(*_graph({self: wanted}, spool))
            found = [spool.find(self.ledger(spool), *box.place) for box in boxes]
            yield from {each[0]: each for kept, _ in found for each in kept}.values()
            boxes = [box for box, (_, missing) in zip(boxes, found, strict=True) if missing.any()]
        most, batch, size = self.batch_bytes(spool), [], 0
        for box, following in zip(boxes, [*boxes[1:], None], strict=False):
            batch.append(box)
            size += self.size_of(box)
            if following is None or size + self.size_of(following) > most:
                stop_if_abandoned()
                made = self._computed(spool, batch)
                while made:
                    yield self.kept(spool, batch.pop(0), made.pop(0))
                size = 0

    def lacking(self, spool: Spool, spans: Spans) -> list[Box]:
        """The boxes that the spool would need, to hold these samples."""
        missing = self.missing(spool, spans)
        down, across = map(np.arange, missing.shape)
        return list(self.boxes(down, across, missing, BLOCK_BYTES))

    def _is_entangled(self, boxes: Sequence[Box]) -> bool:
        graph, _ = _graph({self: boxes})
        return len(graph) > _ENTANGLED * len(self.array.dask) + len(boxes)

    def _computed(self, spool: Spool, boxes: Sequence[Box]) -> list[NDArray[Any]]:
        graph, keys = _graph({self: boxes})
        if (client := _client_of(spool)) is not None:
            return list(client.get(graph, keys))
        if self.is_persisted:
            from distributed import worker_client

            with worker_client() as client:
                return list(client.get(graph, keys))
        chunk = self.array.nbytes // math.prod(self.array.numblocks)
        graphs: LocalGraphs = spool.extras.setdefault("dask", LocalGraphs())
        return graphs.run(graph, keys, spool, chunk)


def _client_of(spool: Spool) -> Any:
    return None if spool.in_task else current_client()


def _joined(name: str, shape: tuple[int, ...], dtype: Any, then: Any, nested: Any) -> Any:
    def on_host(part: Any) -> Any:
        return [on_host(each) for each in part] if isinstance(part, list) else _plain(part)

    single = nested
    while isinstance(single, list) and len(single) == 1:
        single = single[0]
    values = np.block(on_host(nested)) if isinstance(single, list) else _plain(single)
    if len(values) != shape[0] or values.size != math.prod(shape):
        raise InputError(
            f"{name}: its graph gave {values.shape} values where its chunks promise {shape[0]} "
            f"samples of {shape[1]}; give map_blocks the right `chunks`"
        )
    values = values.reshape(shape).astype(dtype, copy=False)
    return values if then is None else then(values)


def _plain(chunk: Any) -> NDArray[Any]:
    if isinstance(chunk, np.ma.MaskedArray) and chunk.dtype.kind == "f":
        return np.asarray(chunk.filled(np.nan))
    return to_host(chunk)


def _graph(
    wanted: Mapping[DaskSource, Sequence[Box]], spool: Spool | None = None
) -> tuple[Any, list[Any]]:
    """A graph of no more than the boxes need, and their keys. They go to the `spool` if given."""
    from dask.highlevelgraph import HighLevelGraph

    name, tasks = f"chunks-{uuid.uuid4().hex}", dict[Any, Any]()
    for source, boxes in wanted.items():
        for box in boxes:
            then = spool and partial(_store, spool, source.key, box)
            tasks[name, len(tasks)] = source.task(box, then)
    graph = HighLevelGraph.from_collections(name, tasks, [source.array for source in wanted])
    return graph.cull(set(tasks)), list(tasks)


def _store(spool: Spool, key: str, box: Box, values: NDArray[Any]) -> None:
    spool.write(key, box, values)


def spool_on_cluster(
    spool: Spool, client: Any, wanted: Mapping[DaskSource, Spans]
) -> set[DaskSource]:
    """Have the workers compute these samples into the spool. Return the sources that it then has.

    It is one graph, so what the sources share is computed once, and where its inputs lie.
    """
    boxes, size = {}, 0
    for source, spans in wanted.items():
        lacking = source.lacking(spool, spans)
        if lacking and spool.has_disk_for(size + (own := sum(map(source.size_of, lacking)))):
            boxes[source], size = lacking, size + own
    if boxes:
        client.get(*_graph(boxes, spool))
    return {
        source
        for source, spans in wanted.items()
        if source.ledger(spool).in_files and not source.missing(spool, spans).any()
    }
