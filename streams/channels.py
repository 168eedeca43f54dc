"""What the columns of a stream are."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streams.errors import first_true
from streams.storage.records import storable

if TYPE_CHECKING:
    import pandas as pd


class Channels(ABC):
    """A description of each column: voxels in a mask, vertices, units or named features."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def describe(self) -> dict[str, NDArray[Any]]:
        """Properties by name, each with one value a channel."""

    def difference(self, other: "Channels") -> str | None:
        """In words, how `other` differs from these channels. None if they are the same."""
        if len(other) != len(self):
            return f"{len(other)} channels against {len(self)}"
        mine, theirs = self.describe(), other.describe()
        for key in mine.keys() & theirs.keys():
            both_nan = (mine[key] != mine[key]) & (theirs[key] != theirs[key])
            if (at := first_true((mine[key] != theirs[key]) & ~both_nan)) is not None:
                return f"channel {at} has {key} {theirs[key][at]} against {mine[key][at]}"
        return None

    @property
    def table(self) -> "pd.DataFrame":
        """One row a channel."""
        import pandas as pd

        return pd.DataFrame(self.describe(), index=pd.RangeIndex(len(self), name="channel"))


@storable("columns")
@dataclass(frozen=True, eq=False)
class Columns(Channels):
    """Channels described by a table, such as units or features. It may have no properties."""

    count: int
    properties: dict[str, NDArray[Any]]

    @classmethod
    def of(cls, **properties: Any) -> "Columns":
        """`Columns.of(name=["left", "right"], x=[0.2, 0.8])`."""
        arrays = {key: np.asarray(values) for key, values in properties.items()}
        return cls(len(next(iter(arrays.values()))), arrays)

    def __len__(self) -> int:
        return self.count

    def describe(self) -> dict[str, NDArray[Any]]:
        return self.properties


_MATCHED = "matched "


def matched_sorting(sortings: Mapping[str, str | None]) -> str:
    """The sorting of units whose names say which cell they are, from each session's own."""
    return _MATCHED + json.dumps(dict(sortings), sort_keys=True)


def matched_sessions(sorting: str | None) -> dict[str, str | None]:
    """What `matched_sorting` was given. Empty for any other sorting."""
    if sorting is None or not sorting.startswith(_MATCHED + '{"'):
        return {}
    return dict(json.loads(sorting.removeprefix(_MATCHED)))


@storable("units")
@dataclass(frozen=True, eq=False)
class Units(Columns):
    """Sorted units, whose names mean something only within one `sorting`."""

    sorting: str

    def difference(self, other: Channels) -> str | None:
        sorted_apart = isinstance(other, Units) and self.conflict(other.sorting)
        return sorted_apart or super().difference(other)

    def conflict(self, sorting: str) -> str | None:
        """In words, why equal names in another `sorting` are not these cells."""
        mine, theirs = matched_sessions(self.sorting), matched_sessions(sorting)
        if mine and theirs:
            other = [k for k in mine if mine[k] and theirs.get(k) not in (None, mine[k])]
            if not other:
                return None
            return (
                f"session {other[0]} stands for two sortings, in which equal cluster numbers are "
                "not one cell. Give each a name of its own, or fit again if it was sorted anew. If "
                "they are one, give `read_spikes` the same `sorting` for each"
            )
        if sorting == self.sorting:
            return None
        return (
            "they come from two sortings, in which equal cluster numbers are not one cell. "
            "Join the sessions with `match_units`, or if they were sorted together, give "
            "`read_spikes` the same `sorting` for each"
        )
