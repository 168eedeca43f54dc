"""Features that lie on a grid over the frame."""

from dataclasses import dataclass

from streams.storage.records import storable


@storable("feature map")
@dataclass(frozen=True)
class FeatureMap:
    """Consecutive features, by channel, then row, then column. One cell stands for no place.

    `aspect` is the frame's width over its height.
    """

    name: str
    channels: int
    rows: int = 1
    columns: int = 1
    aspect: float = 1.0

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    @property
    def width(self) -> int:
        return self.channels * self.cells
