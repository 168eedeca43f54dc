"""Channels that have a place in the brain."""

import itertools
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streams.channels import Channels
from streams.errors import InputError
from streams.storage.records import storable

# In voxels: well above the rounding of a header, and well below any real misregistration.
_SAME_PLACE = 0.02

Grid = tuple[tuple[int, ...], NDArray[np.float64]]
"""The shape of a volume, and the affine from its indices to millimetres."""


def grid_difference(grid: Grid, other: Grid) -> str | None:
    """In words, how the `other` grid differs. None if each voxel is in the same place."""
    (shape, affine), (other_shape, other_affine) = grid, other
    if tuple(shape) != tuple(other_shape):
        return f"a grid of {_by(other_shape)} voxels against {_by(shape)}"
    corners = np.array(list(itertools.product(*((-0.5, size - 0.5) for size in shape), [1])))
    apart = np.linalg.norm(corners @ (other_affine - affine).T, axis=1).max()
    sizes, other_sizes = (np.linalg.norm(a[:3, :3], axis=0) for a in (affine, other_affine))
    if apart <= _SAME_PLACE * sizes.min():
        return None
    if not np.allclose(sizes, other_sizes, rtol=1e-3):
        return f"an affine with voxels of {_by(other_sizes)} mm against {_by(sizes)} mm"
    return f"another affine, which puts the same voxels up to {apart:.3g} mm apart"


def _by(sizes: Any) -> str:
    return " x ".join(f"{size:g}" for size in sizes)


def _mask_difference(mask: NDArray[np.bool_], other: NDArray[np.bool_], unit: str) -> str | None:
    if np.array_equal(mask, other):
        return None
    return (
        f"a mask of {other.sum()} {unit} against one of {mask.sum()}, "
        f"with {(mask & other).sum()} in both"
    )


def _mesh_difference(sizes: dict[str, int], other: dict[str, int]) -> str | None:
    def words(meshes: dict[str, int]) -> str:
        return " and ".join(f"{size} ({name})" for name, size in meshes.items()) or "no"

    if list(sizes.items()) == list(other.items()):
        return None
    return f"surfaces of {words(other)} vertices against {words(sizes)}"


class Geometry(Channels):
    """Channels that can be put back in their places."""

    def difference(self, other: Channels) -> str | None:
        if not isinstance(other, Geometry):
            return super().difference(other)
        if type(other) is not type(self):
            return f"{type(other).__name__.lower()} against {type(self).__name__.lower()}"
        return self._moved(other)

    @abstractmethod
    def _moved(self, other: Self) -> str | None: ...


@storable("voxels")
@dataclass(frozen=True, eq=False)
class Voxels(Geometry):
    """The voxels of a mask, in the order of `volume[mask]`, with nibabel's i-j-k axes."""

    mask: NDArray[np.bool_]
    affine: NDArray[np.float64]
    space: int = 2
    """The NIfTI code of the space that the affine leads to. With 0, it is only a guess."""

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

    @property
    def grid(self) -> Grid:
        return self.mask.shape, self.affine

    def _moved(self, other: "Voxels") -> str | None:
        moved = grid_difference(self.grid, other.grid)
        return moved or _mask_difference(self.mask, other.mask, "voxels")


@storable("vertices")
@dataclass(frozen=True, eq=False)
class Vertices(Geometry):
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

    def _moved(self, other: "Vertices") -> str | None:
        sizes = ({side: len(mask) for side, mask in v.masks.items()} for v in (self, other))
        mine, theirs = (np.concatenate(list(v.masks.values())) for v in (self, other))
        return _mesh_difference(*sizes) or _mask_difference(mine, theirs, "vertices")


@storable("grayordinates")
@dataclass(frozen=True, eq=False)
class Grayordinates(Geometry):
    """The vertices and voxels of a CIFTI file, one brain structure after the other.

    `structures` maps a name such as "cortex_left" to its vertices (n,) or voxels (n, 3). `meshes`
    gives the number of vertices of each whole surface, and `grid` is that of the voxels.
    """

    structures: dict[str, NDArray[np.intp]]
    meshes: dict[str, int]
    grid: Grid | None = None

    def __len__(self) -> int:
        return sum(len(places) for places in self.structures.values())

    def _spans(self) -> dict[str, slice]:
        edges = np.cumsum([0, *map(len, self.structures.values())])
        return dict(zip(self.structures, map(slice, edges, edges[1:]), strict=False))

    def describe(self) -> dict[str, NDArray[Any]]:
        """A voxel's vertex is -1, and so are a vertex's i, j and k."""
        vertex, voxel = np.full(len(self), -1), np.full((len(self), 3), -1)
        for name, span in self._spans().items():
            (vertex if name in self.meshes else voxel)[span] = self.structures[name]
        names = np.repeat(list(self.structures), [len(at) for at in self.structures.values()])
        return {"structure": names, "vertex": vertex, **dict(zip("ijk", voxel.T, strict=True))}

    def select(self, keep: NDArray[np.bool_]) -> "Grayordinates":
        """The channels that `keep` flags."""
        kept = {
            name: self.structures[name][keep[span]]
            for name, span in self._spans().items()
            if keep[span].any()
        }
        meshes = {name: size for name, size in self.meshes.items() if name in kept}
        grid = self.grid if len(meshes) < len(kept) else None
        return replace(self, structures=kept, meshes=meshes, grid=grid)

    def cortex(self, values: NDArray[Any]) -> tuple[NDArray[Any], Vertices]:
        """The part of (..., channels) values that lies on the cortical surfaces, left first."""
        spans, parts, masks = self._spans(), [], {}
        for side in ("left", "right"):
            if (name := f"cortex_{side}") in self.meshes:
                masks[side] = np.zeros(self.meshes[name], bool)
                masks[side][self.structures[name]] = True
                parts.append(values[..., spans[name]][..., np.argsort(self.structures[name])])
        if not parts:
            raise InputError(f"none of these is a cortical surface: {', '.join(self.structures)}")
        return np.concatenate(parts, axis=-1), Vertices(masks)

    def _moved(self, other: "Grayordinates") -> str | None:
        moved = _mesh_difference(self.meshes, other.meshes)
        if not moved and self.grid and other.grid:
            moved = grid_difference(self.grid, other.grid)
        return moved or Channels.difference(self, other)
