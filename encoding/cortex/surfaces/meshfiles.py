"""A cortex whose meshes are in files, one for each hemisphere and kind of surface."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surfaces.curvature import smooth, smooth_curvature
from encoding.cortex.surfaces.freesurfer import is_patch, read_patch, read_vertex_values, to_scanner
from encoding.cortex.surfaces.surface import GAP_MM, SIDES, Mesh, Surface, laid_out
from streams.errors import InputError
from streams.storage.fingerprints import fingerprint, fingerprint_file

Pair = tuple[Path | None, Path | None]
"""The left and the right file. None for a hemisphere that is not there."""

_FOLDED = ("white", "pial", "midthickness")
_SHAPES = ("flat", *_FOLDED, "inflated")


def ribbon_kinds(kinds: Collection[str]) -> tuple[str, str]:
    """The inner and the outer border of the ribbon. Without both, there is one sheet."""
    if "white" in kinds and "pial" in kinds:
        return "white", "pial"
    kind = next((kind for kind in ("midthickness", *_FOLDED) if kind in kinds), "white")
    return kind, kind


@dataclass(frozen=True)
class MeshFiles(Surface):
    """`files` has any of flat, white, pial, midthickness, inflated and curvature."""

    files: Mapping[str, Pair] = field(compare=False)
    folder: Path | None = field(compare=False)
    hashes: Mapping[str, list[Any]] = field(compare=False)
    """Of each file, when the surface was opened."""
    coordinates: str | None = None
    """What the points are in, "scanner" or "tkr", if not what the files say."""
    own_flat: bool = False
    """Whether the flat meshes came with the subject, laid out as its overlays expect."""

    @classmethod
    def of(
        cls,
        name: str,
        files: Mapping[str, Pair],
        folder: Path | None,
        coordinates: str | None,
        own_flat: bool = False,
    ) -> Self:
        kept = {kind: pair for kind, pair in sorted(files.items()) if any(pair)}
        hashes = {k: [path and fingerprint_file(path) for path in pair] for k, pair in kept.items()}
        key = fingerprint(cls.__name__, hashes, own_flat)
        return cls(key, name, kept, folder, hashes, coordinates, own_flat)

    def __repr__(self) -> str:
        return f"Surface({self.name!r}: {', '.join(self.files)})"

    def counts(self) -> tuple[int, int]:
        return _counts(self)

    def flat(self) -> Mesh:
        left, right = map(_centred, self.meshes("flat"))
        return laid_out(left, right, GAP_MM)

    def curvature(self) -> NDArray[np.float32]:
        folded = any(kind in self.files for kind in _FOLDED)
        parts = []
        for at, count in enumerate(self.counts()):
            mesh = self._middle(at) if folded else None
            mesh = mesh if mesh is not None and len(mesh.faces) else None
            values = smooth_curvature(mesh) if mesh else np.zeros(count, np.float32)
            if self.files.get("curvature", (None, None))[at]:
                given = read_vertex_values(_unchanged(self, "curvature", at), count)
                # FreeSurfer's sulci are positive, and the Human Connectome Project's negative.
                given = -given if given @ values < 0 else given
                values = smooth(mesh, given) if mesh else given
            parts.append(values)
        return np.concatenate(parts)

    def ribbon(self) -> tuple[Mesh, Mesh]:
        inner, outer = (Mesh.joined(*self.meshes(kind)) for kind in ribbon_kinds(self.files))
        return inner, outer

    def inflated(self) -> tuple[Mesh, Mesh]:
        return self.meshes("inflated")

    def to_scanner(self) -> NDArray[np.float64]:
        return _to_scanner(self)

    def meshes(self, kind: str) -> tuple[Mesh, Mesh]:
        """A hemisphere without a file has its vertices, but no faces."""
        if kind not in self.files:
            make = "; `calcarine flatten` makes one" * (kind == "flat")
            raise InputError(
                f"{self.folder or self.name} has no {kind} surface{make}. Name its files with "
                f"read_surface(..., {kind}=(left, right))"
            )
        meshes = []
        for at, (path, count) in enumerate(zip(self.files[kind], self.counts(), strict=True)):
            empty = Mesh(np.zeros((count, 3), np.float32), np.zeros((0, 3), np.int32))
            meshes.append(_read(self, kind, at) if path else empty)
            if len(meshes[at].points) != count:
                raise InputError(
                    f"{path} has {len(meshes[at].points)} vertices, but the other {SIDES[at]} "
                    f"surfaces of {self.name} have {count}; all must be of one mesh"
                )
        return meshes[0], meshes[1]

    def _middle(self, at: int) -> Mesh:
        inner, outer = (self.meshes(kind)[at] for kind in ribbon_kinds(self.files))
        return inner.midway_to(outer)


def _unchanged(surface: MeshFiles, kind: str, at: int) -> Any:
    """A file's path. What is made from it is cached under the content that it had at first."""
    path: Any = surface.files[kind][at]
    if fingerprint_file(path) != surface.hashes[kind][at]:
        raise InputError(f"{path} has changed since it was opened; call read_surface again")
    return path


def _whole_kind(surface: MeshFiles, at: int, kinds: tuple[str, ...]) -> str | None:
    """The first of `kinds` whose file for that hemisphere lists all its vertices."""
    paths = ((kind, surface.files.get(kind, (None, None))[at]) for kind in kinds)
    return next((kind for kind, path in paths if path and not is_patch(path)), None)


@functools.lru_cache(maxsize=32)
def _counts(surface: MeshFiles) -> tuple[int, int]:
    kinds = [_whole_kind(surface, at, _SHAPES) for at in (0, 1)]
    left, right = (len(_read(surface, k, at).points) if k else 0 for at, k in enumerate(kinds))
    if not left + right:
        raise InputError(f"{surface.name} has no whole mesh; a FreeSurfer patch needs white= too")
    return left, right


@functools.lru_cache(maxsize=8)
def _read(surface: MeshFiles, kind: str, at: int) -> Mesh:
    path = _unchanged(surface, kind, at)
    if kind != "flat":
        return Mesh.read(path)
    if not is_patch(path):
        return _in_plane(Mesh.read(path), path)
    whole = _whole_kind(surface, at, ("inflated", *_FOLDED))
    if whole is None:
        raise InputError(f"{path}: a FreeSurfer patch has no faces of its own; give white= too")
    solid = _read(surface, whole, at)
    return _upright(_in_plane(read_patch(path, solid), path), solid, SIDES[at])


@functools.lru_cache(maxsize=32)
def _to_scanner(surface: MeshFiles) -> NDArray[np.float64]:
    surface.ribbon()
    paths = {path for kind in ribbon_kinds(surface.files) for path in surface.files[kind] if path}
    first, *others = (to_scanner(path, surface.coordinates) for path in sorted(paths))
    if not all(np.allclose(first, other, atol=0.01) for other in others):
        names = ", ".join(path.name for path in sorted(paths))
        raise InputError(f"{names} are not in the same coordinates; convert them all in one way")
    return first


def _in_plane(mesh: Mesh, path: Path) -> Mesh:
    """Without the axis along which a flat mesh has no extent."""
    extent = np.ptp(mesh.points[mesh.used], axis=0)
    if len(extent) == 2:
        return mesh
    if extent.min() > 0.05 * extent.max():
        sizes = " x ".join(f"{size:.0f}" for size in extent)
        raise InputError(f"{path} is not flat: it spans {sizes} mm. `calcarine flatten` flattens")
    return Mesh(np.delete(mesh.points, extent.argmin(), axis=1), mesh.faces)


def _upright(flat: Mesh, solid: Mesh, side: str) -> Mesh:
    """A patch seen from outside, and turned to match the hemisphere seen from its own side."""
    points = flat.points[:, 0] + 1j * flat.points[:, 1]
    a, b, c = points[flat.faces.T]
    if (np.conj(b - a) * (c - a)).imag.sum() * solid.winding < 0:
        points = np.conj(points)
    seen = solid.points[:, 1] * (-1 if side == "left" else 1) + 1j * solid.points[:, 2]
    used = flat.used
    points *= np.exp(1j * np.angle(np.vdot(points[used] - points[used].mean(), seen[used])))
    return Mesh(np.stack([points.real, points.imag], axis=1).astype(np.float32), flat.faces)


def _centred(flat: Mesh) -> Mesh:
    """About the origin, where the vertices that were cut away go too, so that they take no room."""
    used = flat.used
    kept = flat.points[used] if used.any() else np.zeros((1, flat.points.shape[1]), np.float32)
    middle = (kept.min(axis=0) + kept.max(axis=0)) / 2
    return Mesh(np.where(used[:, None], flat.points - middle, np.float32(0)), flat.faces)
