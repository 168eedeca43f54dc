"""What a flatmap needs to know of a brain, wherever its files come from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError
from streams.io.binary import parsing
from streams.io.brain.gifti import read_mesh
from streams.io.brain.scans import side_in_name

SIDES = ("left", "right")
GAP_MM = 8.0
"""Between flat hemispheres, unless they are laid out as pycortex does."""
OWN_FLAT_NAME = "Flattened by calcarine"
"""In the header of the flat meshes that we write."""
FREESURFER_MESH = b"\xff\xff\xfe"


def starts_with(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


def side_in_header(image: Any) -> str:
    """The hemisphere that a GIFTI image's header names, or "unknown"."""
    for holder in (image, *image.darrays):
        side = holder.meta.get("AnatomicalStructurePrimary", "").lower().removeprefix("cortex")
        if side in SIDES:
            return str(side)
    return "unknown"


def side_of_file(path: Path) -> str:
    """The hemisphere that a file's name gives, or else its GIFTI header."""
    import nibabel as nib

    side = side_in_name(path)
    if side != "unknown" or ".gii" not in path.suffixes or not path.is_file():
        return side
    with parsing(path):
        return side_in_header(nib.load(path))


def refuse_other_side(path: Path, side: str) -> None:
    """A template's hemispheres have equally many vertices, so nothing else would show a swap."""
    if side_of_file(path) not in (side, "unknown"):
        raise InputError(f"{path} is given as the {side} hemisphere, but is named as the other")


@dataclass(frozen=True, eq=False)
class Mesh:
    """(vertices, 2 or 3) points in millimetres, and (faces, 3) vertex numbers."""

    points: NDArray[np.float32]
    faces: NDArray[np.int32]

    @classmethod
    def read(cls, path: Path) -> "Mesh":
        """A GIFTI or FreeSurfer surface, or pycortex's NumPy archive of `pts` and `polys`."""
        import nibabel as nib
        from nibabel.freesurfer.io import read_geometry

        try:
            if path.suffix == ".npz":
                with np.load(path) as archive:
                    points, faces = archive["pts"], archive["polys"]
            elif starts_with(path, FREESURFER_MESH):
                points, faces = read_geometry(path)[:2]
            elif path.suffix == ".gii":
                points, faces = read_mesh(path)
            else:
                image: Any = nib.load(path)
                points, faces = (
                    image.get_arrays_from_intent(intent)[0].data
                    for intent in ("pointset", "triangle")
                )
        except Exception as error:  # each layer of a damaged file has an error of its own
            raise InputError(f"{path}: cannot be read as a surface ({error})") from error
        return cls.checked(points, faces, path)

    @classmethod
    def checked(cls, points: Any, faces: Any, path: Path) -> "Mesh":
        points, faces = np.array(points, np.float32), np.array(faces, np.int32)
        if points.shape[1:] not in ((2,), (3,)) or faces.shape[1:] != (3,) or not len(faces):
            raise InputError(f"{path}: {points.shape} points and {faces.shape} faces are no mesh")
        if faces.min() < 0 or faces.max() >= len(points):
            raise InputError(f"{path}: its faces name vertices beyond the {len(points)} it has")
        if not np.isfinite(points).all():
            if not np.isfinite(points[faces]).all():
                raise InputError(f"{path}: some of its faces have corners that are not finite")
            points = np.nan_to_num(points, posinf=0, neginf=0)
        return cls(points, faces)

    @property
    def used(self) -> NDArray[np.bool_]:
        """Which vertices belong to a face. On a flat surface, the others were cut away."""
        used = np.zeros(len(self.points), bool)
        used[self.faces] = True
        return used

    @property
    def winding(self) -> float:
        """Of a closed mesh: 1 if its faces run anticlockwise as seen from outside, or else -1."""
        return self._face_normals()[1]

    def normals(self) -> NDArray[np.float32]:
        """(vertices, 3) unit vectors that point out of a closed mesh."""
        (by_face, winding), corners = self._face_normals(), self.faces.ravel()
        sums = [np.bincount(corners, np.repeat(axis, 3), len(self.points)) for axis in by_face.T]
        normals = np.stack(sums, axis=1).astype(np.float32)
        normals *= winding / np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-12)
        return normals

    def _face_normals(self) -> tuple[NDArray[np.float32], float]:
        a, b, c = (self.points.take(column, axis=0) for column in self.faces.T)
        normals = np.cross(b - a, c - a)
        # The enclosed volume is negative if the faces are wound the other way.
        return normals, float(np.sign(np.einsum("fi,fi->", a, normals, dtype=np.float64)))

    def midway_to(self, other: "Mesh") -> "Mesh":
        return Mesh((self.points + other.points) / 2, self.faces)

    def joined(self, other: "Mesh") -> "Mesh":
        faces = np.concatenate([self.faces, other.faces + len(self.points)])
        return Mesh(np.concatenate([self.points, other.points]), faces)


def laid_out(left: Mesh, right: Mesh, gap: float = 0.0) -> Mesh:
    """Two flat hemispheres as one 2-D mesh, on either side of x = 0."""
    xs = [mesh.points[:, 0] if len(mesh.points) else np.zeros(1) for mesh in (left, right)]
    shifts = (-xs[0].max() - gap / 2, gap / 2 - xs[1].min())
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

    def ribbon(self, surface: "Surface") -> NDArray[np.float32]:
        """(vertices, 6): the i, j and k of the white surface, and then of the pial one."""
        linear, shift = self.to_voxels[:3, :3], self.to_voxels[:3, 3]
        ends = [mesh.points @ linear.T + shift for mesh in surface.ribbon()]
        return np.hstack(ends, dtype=np.float32)


@dataclass(frozen=True)
class Surface(ABC):
    """Both hemispheres of a cortex. Vertices are counted through the left, then the right.

    Surfaces with the same content are equal, and read their meshes only when asked, so a cached
    flatmap never touches them.
    """

    key: str
    """A hash of the content."""
    name: str = field(compare=False)
    was_scanned: ClassVar[bool] = True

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
    def inflated(self) -> tuple[Mesh, Mesh]:
        """The left and the right hemisphere."""

    @abstractmethod
    def to_scanner(self) -> NDArray[np.float64]:
        """The affine from the ribbon's points to the millimetres of the anatomical scan."""

    def to_mni(self) -> NDArray[np.float64]:
        """The affine from the ribbon's points to MNI152 millimetres, which only templates know."""
        raise InputError(
            f'transform="mni" is for fsaverage and its kin, not for {self.name}; if its meshes are '
            'themselves in MNI space, pass transform="scanner"'
        )

    def transforms(self) -> list[str]:
        """The names of the transforms that come with the surface."""
        return []

    def transform(self, name: str) -> Transform:
        raise InputError(f"no transform {name!r}: {self.transform_advice()}")

    def transform_advice(self) -> str:
        own = f"{self.name} has {', '.join(self.transforms())}; or " * bool(self.transforms())
        return (
            f'{own}pass "scanner" if the volume is aligned with the anatomy of {self.name}, or '
            "else the 4 x 4 affine that aligns it"
        )

    def annotations(self) -> dict[str, dict[str, Path]]:
        """Files that divide the cortex into regions, by name and side."""
        return {}

    def overlay(self) -> Path | None:
        """The SVG file that outlines regions on the flat surface, if there is one."""
        return None
