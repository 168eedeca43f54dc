"""Small jobs spread over the processor's cores.

Where small matrix products alternate with elementwise work, BLAS's own threads help only with the
products. So whole jobs go to threads instead, each with BLAS on one core.
"""

import functools
import operator
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from streams.compute.cluster import current_worker
from streams.compute.devices import HOST, Device
from streams.compute.spool import SPOOL, Spool

T = TypeVar("T")
Job = Callable[[], None]

# BLAS's thread count belongs to the whole process, so only one caller at a time may lower it.
_CORES = threading.Lock()
# The count before it was lowered, for the thread that did so, or 1 in a thread that runs jobs.
_OWN_COUNT: ContextVar[int] = ContextVar("cores", default=0)
# In a thread that runs jobs: set once nobody waits for them.
_ABANDONED: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def core_count(device: Device = HOST) -> int:
    """BLAS's count, which respects OMP_NUM_THREADS, and is one on a cluster's workers."""
    if not device.is_host:
        return 1
    counts = (library.num_threads for library in _blas().lib_controllers)
    return _OWN_COUNT.get() or int(max(counts, default=0)) or _cores_without_blas()


def _cores_without_blas() -> int:
    """For a BLAS that cannot be asked, such as Apple's Accelerate."""
    for name in ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"):
        if (count := os.environ.get(name, "").partition(",")[0].strip()).isdigit() and int(count):
            return int(count)
    if current_worker() is not None:
        return 1
    usable = getattr(os, "sched_getaffinity", None)
    return len(usable(0)) if usable else os.cpu_count() or 1


def stop_if_abandoned() -> None:
    """End a job whose caller has failed or been interrupted. Ctrl-C reaches no other thread."""
    if (abandoned := _ABANDONED.get()) is not None and abandoned.is_set():
        raise CancelledError


def _begin_thread(abandoned: threading.Event, spool: Spool | None) -> None:
    SPOOL.set(spool)
    _OWN_COUNT.set(1)
    _ABANDONED.set(abandoned)


@contextmanager
def _pool(device: Device, most: int | None = None) -> Iterator[ThreadPoolExecutor | None]:
    """Threads with BLAS on one core, or None if jobs are better run in turn."""
    cores, nested = 1 if most == 1 else core_count(device), _OWN_COUNT.get() > 0
    threads = cores if most is None else min(cores, most)
    if threads < 2 or not (nested or _CORES.acquire(blocking=False)):
        yield None
        return
    with ExitStack() as stack:
        if not nested:
            stack.callback(_CORES.release)
            stack.enter_context(_blas().limit(limits=cores // threads))
            stack.callback(_OWN_COUNT.reset, _OWN_COUNT.set(cores))
        abandoned = threading.Event()
        begin = functools.partial(_begin_thread, abandoned, SPOOL.get())
        pool = ThreadPoolExecutor(threads, initializer=begin)
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(abandoned.set)
        yield pool


@contextmanager
def steady_rounding() -> Iterator[None]:
    """BLAS on one core, as its rounding changes with its threads. Jobs still go side by side."""
    with _pool(HOST):
        yield


def side_by_side(
    jobs: Sequence[Callable[[], T]],
    most: int | None = None,
    on_done: Callable[[int], None] = lambda count: None,
) -> list[T]:
    """The results of jobs for the processor, of which `most` may run at once."""
    results = []
    with _pool(HOST, min(len(jobs), most or len(jobs))) as pool:
        for result in (pool.map if pool else map)(operator.call, jobs):
            results.append(result)
            on_done(len(results))
    return results


def run_jobs(batches: Iterable[Sequence[Job]], device: Device) -> None:
    """Run every job. The next batch is drawn (read, decoded) while the last one runs."""
    with _pool(device) as pool:
        if pool is None:
            _run_in_turn(batches)
            return
        running: deque[list[Future[None]]] = deque()
        for batch in batches:
            running.append([pool.submit(job) for job in batch])
            # Two batches at a time bound the memory, unless that would leave cores idle.
            while sum(map(len, running)) - len(running[0]) >= core_count():
                _finish(running.popleft())
        _finish(future for futures in running for future in futures)


def read_ahead(reads: Iterable[Callable[[], T]], threads: int = 1) -> Iterator[T]:
    """The result of each read, in order. The next `threads` are made while one is in use."""
    coming: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for read in reads:
            # A read has its caller's share of the cores, and stops if its caller is abandoned.
            coming.append(pool.submit(copy_context().run, read))
            if len(coming) > threads:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


def _run_in_turn(batches: Iterable[Sequence[Job]]) -> None:
    for batch in batches:
        for job in batch:
            job()


def _finish(futures: Iterable[Future[None]]) -> None:
    for future in futures:
        future.result()


def _blas() -> Any:
    # SciPy brings a BLAS of its own, and may be imported at any time.
    return _loaded_blas("scipy.linalg._fblas" in sys.modules)


@functools.cache
def _loaded_blas(with_scipy: bool) -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
