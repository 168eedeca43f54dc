"""What the columns of a stream are."""

from abc import ABC, abstractmethod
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


MATCHED = "matched"
"""The sorting of units whose names say which cell they are."""


@storable("units")
@dataclass(frozen=True, eq=False)
class Units(Columns):
    """Sorted units, whose names mean something only within one `sorting`."""

    sorting: str

    def difference(self, other: Channels) -> str | None:
        if isinstance(other, Units) and other.sorting != self.sorting:
            return (
                "they come from two sortings, in which equal cluster numbers are not one cell. "
                "Join the sessions with `match_units`, or if they were sorted together, give "
                "`read_spikes` the same `sorting` for each"
            )
        return super().difference(other)
