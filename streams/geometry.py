"""Channels that have a place in the brain."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.channels import Channels
from streams.records import storable


@storable("voxels")
@dataclass(frozen=True, eq=False)
class Voxels(Channels):
    """The voxels of a mask, in the order of `volume[mask]`, with nibabel's i-j-k axes."""

    mask: NDArray[np.bool_]
    affine: NDArray[np.float64]
    space: int = 2
    """The NIfTI code of the space that the affine leads to."""

    def __len__(self) -> int:
        return int(np.count_nonzero(self.mask))

    def describe(self) -> dict[str, NDArray[Any]]:
        return dict(zip("ijk", np.nonzero(self.mask), strict=True))

    def unmask(self, values: NDArray[Any]) -> NDArray[Any]:
        """(..., channels) values as an (i, j, k, ...) array, with NaN outside the mask."""
        dtype = np.result_type(values.dtype, np.float32)
        volume = np.full(self.mask.shape + values.shape[:-1], np.nan, dtype)
        volume[self.mask] = np.moveaxis(values, -1, 0)
        return volume


@storable("vertices")
@dataclass(frozen=True, eq=False)
class Vertices(Channels):
    """Vertices of one or more surfaces, one surface after the other.

    `masks` maps "left", "right" or, where the file does not say, "unknown" to one flag a vertex.
    """

    masks: dict[str, NDArray[np.bool_]]

    def __len__(self) -> int:
        return sum(int(np.count_nonzero(mask)) for mask in self.masks.values())

    def describe(self) -> dict[str, NDArray[Any]]:
        vertices = [np.flatnonzero(mask) for mask in self.masks.values()]
        sides = np.repeat(list(self.masks), [len(found) for found in vertices])
        return {"hemisphere": sides, "vertex": np.concatenate(vertices)}

    def unmask(self, values: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """(..., channels) values as (..., vertices) for each surface, with NaN outside the mask."""
        dtype = np.result_type(values.dtype, np.float32)
        surfaces, first = {}, 0
        for side, mask in self.masks.items():
            last = first + int(np.count_nonzero(mask))
            surfaces[side] = np.full(values.shape[:-1] + mask.shape, np.nan, dtype)
            surfaces[side][..., mask] = values[..., first:last]
            first = last
        return surfaces
