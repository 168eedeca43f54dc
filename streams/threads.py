"""Small jobs spread over the processor's cores.

Where small matrix products alternate with elementwise work, BLAS's own threads help only with the
products. So whole jobs go to threads instead, each with BLAS on one core.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from streams.devices import Device

T = TypeVar("T")
Job = Callable[[], None]

# BLAS's thread count belongs to the whole process, so only one caller at a time may lower it.
_CORES = threading.Lock()
# The count before it was lowered, for the thread that did so, or 1 in a thread that runs jobs.
_OWN_COUNT: ContextVar[int] = ContextVar("cores", default=0)
_HOST = Device()


def core_count(device: Device = _HOST) -> int:
    """BLAS's count, which respects OMP_NUM_THREADS, and is one on a cluster's workers."""
    if not device.is_host:
        return 1
    counts = (library.num_threads for library in _blas().lib_controllers)
    return _OWN_COUNT.get() or int(max(counts, default=1))


def side_by_side(jobs: Sequence[Callable[[], T]], most: int | None = None) -> Iterator[T]:
    """The results of jobs that read or decode, and so leave BLAS alone. `most` run at once."""
    threads = min(len(jobs), most or len(jobs))
    if threads < 2 or (cores := core_count()) == 1:
        yield from (job() for job in jobs)
        return
    with _pool(min(threads, cores)) as pool:
        yield from pool.map(lambda job: job(), jobs)


def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, initializer=_OWN_COUNT.set, initargs=(1,))


def run_jobs(batches: Iterable[Sequence[Job]], device: Device) -> None:
    """Run every job. The next batch is drawn (read, decoded) while the last one runs."""
    if not device.is_host or not _CORES.acquire(blocking=False):
        return _run_in_turn(batches)
    before = _OWN_COUNT.get()
    try:
        cores = core_count(device)
        if cores == 1:
            return _run_in_turn(batches)
        _OWN_COUNT.set(cores)
        with _blas().limit(limits=1), _pool(cores) as pool:
            running: deque[list[Future[None]]] = deque()
            for batch in batches:
                running.append([pool.submit(job) for job in batch])
                # Two batches at a time bound the memory, unless that would leave cores idle.
                while sum(map(len, running)) - len(running[0]) >= cores:
                    _finish(running.popleft())
            _finish(future for futures in running for future in futures)
    finally:
        _OWN_COUNT.set(before)
        _CORES.release()


def _run_in_turn(batches: Iterable[Sequence[Job]]) -> None:
    for batch in batches:
        for job in batch:
            job()


def _finish(futures: Iterable[Future[None]]) -> None:
    for future in futures:
        future.result()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
