"""Events: things that happen at given times, rather than on a clock."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streams.errors import InputError, first_true
from streams.storage.fingerprints import fingerprint


@dataclass(frozen=True, eq=False, init=False)
class EventTable:
    """Onsets and durations in seconds, with a type and an amplitude each. Any order will do.

    An event of duration zero is an impulse.
    """

    onset: NDArray[np.float64]
    duration: NDArray[np.float64]
    type: NDArray[np.str_]
    amplitude: NDArray[np.float64]
    name: str

    def __init__(
        self,
        onset: ArrayLike,
        duration: ArrayLike = 0.0,
        type: ArrayLike = "event",
        amplitude: ArrayLike = 1.0,
        *,
        name: str = "events",
    ) -> None:
        onsets = np.atleast_1d(np.asarray(onset, dtype=float))
        order = np.argsort(onsets, kind="stable")
        given = {"onset": onsets, "duration": duration, "type": type, "amplitude": amplitude}
        for key, values in given.items():
            column: NDArray[Any] = np.asarray(values, dtype=str if key == "type" else float)
            if column.ndim > 1 or (column.ndim == 1 and len(column) != len(onsets)):
                raise InputError(
                    f"{name}: {len(onsets)} onsets, but {key} has shape {column.shape}"
                )
            column = np.broadcast_to(column, onsets.shape)
            if key != "type":
                wrong = ~np.isfinite(column) | ((key == "duration") & (column < 0))
                if (at := first_true(wrong)) is not None:
                    raise InputError(f"{name}: event {at + 1} has {key} {column[at]}")
            object.__setattr__(self, key, column[order])
        object.__setattr__(self, "name", name)

    def __len__(self) -> int:
        return len(self.onset)

    def __repr__(self) -> str:
        return f"EventTable({self.name!r}, {len(self)} events of {len(self.types)} types)"

    @property
    def types(self) -> tuple[str, ...]:
        return tuple(np.unique(self.type).tolist())

    @property
    def stop(self) -> float:
        """When the last event ends."""
        return float((self.onset + self.duration).max(initial=0.0))

    def fingerprint(self) -> str:
        return fingerprint(self.onset, self.duration, self.type, self.amplitude)
