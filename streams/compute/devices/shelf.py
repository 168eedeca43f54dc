"""The account of what a job keeps on a card."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class _Entry:
    owner: weakref.ref[Any]
    size: int
    array: Any
    release: Callable[[Any], None] | None


class Shelf:
    """Up to `limit` bytes on a card. Each entry lasts as long as its owner on the host does."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._entries: dict[int, _Entry] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (self.limit,)  # a step on a cluster's worker starts with an empty one

    def holds(self, size: int, share: float = 1.0) -> bool:
        """Whether `size` more bytes would stay within a `share` of the limit."""
        return self.used + size <= share * self.limit

    def get(self, owner: Any) -> Any:
        """The array that was added for `owner`, or None."""
        entry = self._entries.get(id(owner))
        return None if entry is None else entry.array

    def add(
        self, owner: Any, size: int, array: Any, release: Callable[[Any], None] | None = None
    ) -> None:
        """`release` is called on an `owner` that outlasts the job."""
        # Weakly, or a circle of references would hold on to the card's memory.
        key, shelf = id(owner), weakref.ref(self)

        def drop(_: Any) -> None:
            if (alive := shelf()) is not None and (entry := alive._entries.pop(key, None)):
                alive.used -= entry.size

        self._entries[key] = _Entry(weakref.ref(owner, drop), size, array, release)
        self.used += size

    def clear(self) -> None:
        """Give everything back, and take nothing more."""
        entries, self._entries, self.used, self.limit = self._entries, {}, 0, -1
        for entry in entries.values():
            if entry.release is not None and (owner := entry.owner()) is not None:
                entry.release(owner)
