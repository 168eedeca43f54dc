"""Handing freed memory back to the system.

glibc keeps freed arrays of up to 32 MB for later ones. A step whose arrays have other sizes does
not reuse them, and they would count against a small budget.
"""

import ctypes
import functools
import platform
from collections.abc import Callable
from typing import TypeVar

from streams.compute.spool import job_budget

T = TypeVar("T")

# Pages that are handed back must be cleared again, so that is done only after this much growth.
_GROWTH_SHARE = 1 / 8


class _Heap:
    def __init__(self) -> None:
        import psutil

        self.process, self.trim = psutil.Process, ctypes.CDLL(None).malloc_trim
        self.least = self.resident()

    def resident(self) -> int:
        return int(self.process().memory_info().rss)

    def release(self, growth: float) -> None:
        now = self.resident()
        self.least = min(self.least, now)
        if now - self.least > growth:
            self.trim(0)
            self.least = self.resident()


@functools.cache
def _heap() -> _Heap | None:
    return _Heap() if platform.libc_ver()[0] == "glibc" else None


def release_freed() -> None:
    """If this process has grown by a good part of the running job's budget."""
    if (budget := job_budget()) and (heap := _heap()):
        heap.release(_GROWTH_SHARE * budget)


def after_release(step: Callable[..., T], *arguments: object) -> T:
    release_freed()
    return step(*arguments)
