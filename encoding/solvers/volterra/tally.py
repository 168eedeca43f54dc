"""The progress of boosting."""

import time
from threading import Lock

import numpy as np

from streams.compute.progress import Progress


class Tally:
    """Progress in orders, as a whole group can take minutes. Any thread may report."""

    def __init__(self, progress: Progress | None, orders: int) -> None:
        self.progress, self.orders, self.lock = progress, orders, Lock()
        self.running: dict[int, int] = {}
        self.resumed = self.done = self.total = 0
        self.reported = -np.inf

    def __call__(self, stage: str, done: int, total: int) -> None:
        self.resumed = self.resumed if self.total else done
        self.done, self.total = done, total
        self._report()

    def within(self, group: int, orders_done: int) -> None:
        if self.running.get(group, 0) < orders_done or time.monotonic() > self.reported + 1:
            self._report({group: orders_done})

    def _report(self, news: dict[int, int] | None = None) -> None:
        with self.lock:
            self.running |= news or {}
            self.reported = time.monotonic()
            # A group's last order counts once its result is stored.
            count = self.resumed * (self.orders - 1) + sum(self.running.values()) + self.done
            if self.progress:
                whole = self.done * self.orders
                self.progress("Boosting", max(count, whole), self.total * self.orders)
