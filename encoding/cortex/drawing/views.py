"""What is in the picture: the flat cortex or the inflated one, whole or in part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.drawing.raster import Raster, rasterise
from encoding.cortex.surfaces.surface import SIDES, Mesh, Surface
from streams.errors import InputError

Bounds = tuple[float, float, float, float]
"""Left, right, bottom and top, in millimetres."""

# The directions that point right and up in the picture, for the left hemisphere.
_ANGLES = {
    "lateral": ((0, -1, 0), (0, 0, 1)),
    "medial": ((0, 1, 0), (0, 0, 1)),
    "dorsal": ((1, 0, 0), (0, 1, 0)),
    "ventral": ((-1, 0, 0), (0, 1, 0)),
    "posterior": ((1, 0, 0), (0, 0, 1)),
    "anterior": ((-1, 0, 0), (0, 0, 1)),
}
_FROM_THE_SIDE = ("lateral", "medial")
_GAP = 0.04  # of a hemisphere's length
_LIGHT = np.array([0, 0.26, 0.966])  # from the viewer, and a little above
_AMBIENT = 0.5


@dataclass(frozen=True)
class View:
    angles: tuple[str, ...] = ()
    """From where the inflated cortex is seen. With none, the cortex is flat."""
    hemisphere: str | None = None
    window: Bounds | None = None

    @classmethod
    def of(cls, view: str | Sequence[str], hemisphere: str | None) -> "View":
        if hemisphere not in (None, *SIDES):
            raise InputError(f'hemisphere is "left" or "right", not {hemisphere!r}')
        names: list[Any] = list(view) if isinstance(view, list | tuple | np.ndarray) else [view]
        if names == ["flat"]:
            return cls((), hemisphere)
        angles = [a for name in names for a in (_FROM_THE_SIDE if name == "inflated" else [name])]
        if not angles or not set(angles) <= set(_ANGLES):
            choices = ", ".join(["inflated", *_ANGLES])
            raise InputError(f"view is flat, or one or more of {choices}; not {view!r}")
        return cls(tuple(dict.fromkeys(angles)), hemisphere)

    @property
    def sides(self) -> tuple[str, ...]:
        return (self.hemisphere,) if self.hemisphere else SIDES


FLAT = View()


@dataclass(frozen=True, eq=False)
class ViewPixels:
    """The pixels of a view."""

    raster: Raster
    page: NDArray[np.float64]
    """The window that would hold everything."""
    light: NDArray[np.uint8]
    """By pixel, from 0 in the dark to 255. Empty for the flat cortex."""
    marks: NDArray[np.float64]
    """For each inflated hemisphere: x and y of an empty corner, and 0 if left or 1 if right."""


def project(surface: Surface, view: View, height: int) -> ViewPixels:
    if view.angles:
        return _inflated(surface, view, height)
    mesh, window = surface.flat(), view.window
    page = _bounds(mesh.points)
    if view.hemisphere:
        is_left = mesh.faces[:, 0] < surface.counts()[0]
        mesh = Mesh(mesh.points, mesh.faces[is_left == (view.hemisphere == "left")])
        if not len(mesh.faces):
            raise InputError(f"{surface.name} has no flat {view.hemisphere} hemisphere")
        window = window or _bounds(mesh.points[mesh.used])
    raster = rasterise(mesh, height, window or page)
    return ViewPixels(raster, np.array(page), np.zeros(0, np.uint8), np.zeros((0, 3)))


def _bounds(points: NDArray[np.float32]) -> Bounds:
    x, y = points[:, 0], points[:, 1]
    return float(x.min()), float(x.max()), float(y.min()), float(y.max())


@dataclass(eq=False)
class _Tile:
    """A hemisphere from one angle, with only the faces turned to the viewer, the farthest first."""

    side: int
    mesh: Mesh
    light: NDArray[np.float32]

    @classmethod
    def of(cls, mesh: Mesh, normals: NDArray[np.float32], side: int, angle: str) -> "_Tile":
        right, up = np.array(_ANGLES[angle], np.float32)
        right = -right if side and angle in _FROM_THE_SIDE else right
        axes = np.stack([right, up, np.cross(right, up)], axis=1)
        points, turned = mesh.points @ axes, normals @ axes
        faces = mesh.faces[(turned[:, 2] > -0.2)[mesh.faces].any(axis=1)]
        faces = faces[np.argsort(points[:, 2][faces].sum(axis=1))]
        light = _AMBIENT + (1 - _AMBIENT) * np.clip(turned @ _LIGHT, 0, 1)
        corner = points[:, :2].min(axis=0)
        return cls(side, Mesh(points[:, :2] - corner, faces), light.astype(np.float32))

    @property
    def size(self) -> NDArray[np.float32]:
        return np.asarray(self.mesh.points.max(axis=0))

    def empty_corner(self, inset: float) -> NDArray[np.float32]:
        """Of the two lower corners, the one with more room."""
        corners = np.array([[inset, inset], [self.size[0] - inset, inset]], np.float32)
        room = [np.hypot(*(self.mesh.points - corner).T).min() for corner in corners]
        return np.asarray(corners[np.argmax(room)])


def _inflated(surface: Surface, view: View, height: int) -> ViewPixels:
    shown = {
        side: (mesh, mesh.normals())
        for side, mesh in enumerate(surface.inflated())
        if SIDES[side] in view.sides and len(mesh.faces)
    }
    if not shown:
        raise InputError(f"{surface.name} has no inflated {view.hemisphere} hemisphere")
    rows = {}
    for angle in view.angles:
        facing = angle in ("ventral", "anterior")  # the left hemisphere is then on the right
        rows[angle] = [_Tile.of(*shown[s], s, angle) for s in sorted(shown, reverse=facing)]
    # Lateral and medial views stand one above the other, and the rest beside them.
    stacked = [rows.pop(angle) for angle in view.angles if angle in _FROM_THE_SIDE]
    columns = [list(tiles) for tiles in zip(*stacked, strict=True)]
    columns += [[tile] for row in rows.values() for tile in row]
    gap = _GAP * max(np.ptp(mesh.points[:, 1]) for mesh, _ in shown.values())

    whole, left = Mesh(np.zeros((0, 2), np.float32), np.zeros((0, 3), np.int32)), 0.0
    vertices, lights, marks = [], [], []
    for column in columns:
        bottom = (sum(tile.size[1] + gap for tile in column) + gap) / 2
        for tile in column:
            bottom -= tile.size[1] + gap
            corner = np.array([left, bottom], np.float32)
            whole = whole.joined(Mesh(tile.mesh.points + corner, tile.mesh.faces))
            vertices.append(np.arange(len(tile.light)) + tile.side * surface.counts()[0])
            lights.append(tile.light)
            marks.append([*corner + tile.empty_corner(gap), tile.side])
        left += max(tile.size[0] for tile in column) + gap
    page = _bounds(whole.points)
    raster = rasterise(whole, height, view.window or page)
    light = np.rint(255 * raster.blend(np.concatenate(lights)).clip(0, 1)).astype(np.uint8)
    corners = np.concatenate(vertices).astype(np.int32)[raster.corners]
    return ViewPixels(replace(raster, corners=corners), np.array(page), light, np.array(marks))
