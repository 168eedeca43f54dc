"""Any source as a Dask array, whose tasks can run side by side on a cluster."""

import operator
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streams.chunked.graphs import DaskSource
from streams.chunked.source import ChunkedSource
from streams.compute.spool import Box, Spool
from streams.sources import Source, spans

if TYPE_CHECKING:
    import dask.array

# A task computes from at most this many blocks of a file.
_BLOCKS_A_TASK = 8


def as_dask(source: Source, chunk: int | None = None) -> "dask.array.Array":
    """Chunked in time alone. Each task reads its own samples.

    One that is computed from Dask arrays depends on their chunks, so each of those is computed
    once, and a cluster sends the task to where they lie.
    """
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph

    rest = tuple((size,) for size in source.shape[1:])
    if isinstance(source, DaskSource):
        whole: da.Array = source.array.rechunk((chunk or source.array.chunks[0], *rest))
        return whole
    name, arrays = f"stream-{uuid.uuid4().hex}", {}
    # The source has a key of its own, so that it is sent once and not with each task.
    tasks: dict[Any, Any] = {f"source-{name}": (partial(_itself, source),)}
    edges = list(spans(0, source.shape[0], chunk or _samples_a_task(source)))
    for at, (start, stop) in enumerate(edges):
        given, keys = [], []
        for origin, first, last in source.origins(start, stop):
            if not isinstance(origin, DaskSource):
                continue
            arrays[origin.key], counts = origin.array, origin.counts
            for box in origin.boxes_of(first, last):
                keys.append((f"chunks-{name}", origin.key, *box))
                tasks[keys[-1]] = origin.task(box)
                given.append((origin.key, counts, box))
        tasks[name, at, *(0,) * len(rest)] = (
            partial(_read, start, stop, given),
            f"source-{name}",
            keys,
        )
    graph = HighLevelGraph.from_collections(name, tasks, list(arrays.values()))
    chunks = (tuple(stop - start for start, stop in edges), *rest)
    array: da.Array = da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), source.dtype))
    return array


def map_rows(
    function: Callable[[NDArray[Any]], Any], array: Any, width: int, dtype: Any
) -> "dask.array.Array":
    """A lazy `function` of each chunk of a Dask matrix's rows, which gives `width` columns."""
    import dask
    import dask.array as da

    rows, name = DaskSource(array).array.rechunk({1: -1}), uuid.uuid4().hex
    # Named, so that Dask neither hashes what the function holds nor sends it with each task.
    held = dask.delayed(function, name=f"function-{name}", traverse=False)  # type: ignore[attr-defined]
    mapped: da.Array = da.map_blocks(
        operator.call,
        held,
        rows,
        name=f"rows-{name}",
        chunks=(rows.chunks[0], (width,)),
        meta=np.empty((0, 0), dtype),
    )
    return mapped


def _samples_a_task(source: Source) -> int:
    """A block, or fewer if those are made from much input, as a prediction's few columns are."""
    most, length = source.block, source.shape[0]
    for origin, first, last in source.origins(0, length):
        blocks = 1 if isinstance(origin, ChunkedSource) else _BLOCKS_A_TASK
        block = origin.chunk_length if isinstance(origin, DaskSource) else origin.block
        most = min(most, max(1, blocks * block * length // (last - first)))
    return most


def _itself(source: Source) -> Source:
    return source


def _read(
    start: int,
    stop: int,
    given: Sequence[tuple[str, tuple[int, int], Box]],
    source: Source,
    chunks: Sequence[NDArray[Any]],
) -> NDArray[Any]:
    spool = Spool(None, on_disk=False, partial=True)
    for (key, counts, box), values in zip(given, chunks, strict=True):
        spool.ledger(key, counts).add(box, values)
    with spool.opened():
        return source.read(start, stop)
