"""What a flatmap needs to know of a brain, wherever its files come from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError

SIDES = ("left", "right")


@dataclass(frozen=True, eq=False)
class Mesh:
    """(vertices, 2 or 3) points in millimetres, and (faces, 3) vertex numbers."""

    points: NDArray[np.float32]
    faces: NDArray[np.int32]

    @classmethod
    def read(cls, path: Path) -> "Mesh":
        """A GIFTI surface, or pycortex's NumPy archive of `pts` and `polys`."""
        import nibabel as nib

        try:
            if path.suffix == ".npz":
                with np.load(path) as archive:
                    points, faces = archive["pts"], archive["polys"]
            else:
                image: Any = nib.load(path)
                points, faces = (
                    image.get_arrays_from_intent(intent)[0].data
                    for intent in ("pointset", "triangle")
                )
        except Exception as error:  # each layer of a damaged file has an error of its own
            raise InputError(f"{path}: cannot be read as a surface ({error})") from error
        return cls(np.array(points, np.float32), np.array(faces, np.int32))

    @property
    def used(self) -> NDArray[np.bool_]:
        """Which vertices belong to a face. On a flat surface, the others were cut away."""
        return np.bincount(self.faces.ravel(), minlength=len(self.points)) > 0

    def joined(self, other: "Mesh") -> "Mesh":
        faces = np.concatenate([self.faces, other.faces + len(self.points)])
        return Mesh(np.concatenate([self.points, other.points]), faces)


def side_by_side(left: Mesh, right: Mesh, gap: float = 0.0) -> Mesh:
    """Two flat hemispheres as one 2-D mesh, on either side of x = 0."""
    shifts = (-left.points[:, 0].max() - gap / 2, gap / 2 - right.points[:, 0].min())
    left, right = (
        Mesh(mesh.points[:, :2] + np.array([shift, 0], np.float32), mesh.faces)
        for mesh, shift in zip((left, right), shifts, strict=True)
    )
    return left.joined(right)


@dataclass(frozen=True)
class Transform:
    """A voxel grid, and where the surface lies in it."""

    key: str
    """A hash of the content."""
    name: str = field(compare=False)
    shape: tuple[int, ...] = field(compare=False)
    affine: NDArray[np.float64] = field(compare=False)
    """From i-j-k to the scanner's millimetres."""
    to_voxels: NDArray[np.float64] = field(compare=False)
    """From the surface's millimetres to i-j-k."""


@dataclass(frozen=True)
class Surface(ABC):
    """Both hemispheres of a cortex. Vertices are counted through the left, then the right.

    Surfaces with the same content are equal, and read their meshes only when asked, so a cached
    flatmap never touches them.
    """

    key: str
    """A hash of the content."""
    name: str = field(compare=False)

    @abstractmethod
    def counts(self) -> tuple[int, int]:
        """The number of vertices in each hemisphere."""

    @abstractmethod
    def flat(self) -> Mesh:
        """The flattened hemispheres, side by side. Vertices that were cut away have no faces."""

    @abstractmethod
    def curvature(self) -> NDArray[np.float32]:
        """One value a vertex, positive in sulci."""

    @abstractmethod
    def ribbon(self) -> tuple[Mesh, Mesh]:
        """The white and the pial surface."""

    @abstractmethod
    def transform(self, name: str | None) -> Transform:
        """The transform of that name, or an error that lists the choices."""

    def overlay(self) -> Path | None:
        """The SVG file that outlines regions on the flat surface, if there is one."""
        return None
