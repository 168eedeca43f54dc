"""Reading a hemisphere, and the files that say where to cut it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from encoding.cortex.flattening.topology import Floats, Mask, Topology
from encoding.cortex.surfaces.annotations import names_a_region, read_annotation, read_label
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.surfaces.freesurfer import is_patch, read_patch
from encoding.cortex.surfaces.meshfiles import MeshFiles, ribbon_kinds
from encoding.cortex.surfaces.surface import SIDES, Mesh, Surface, side_of_file
from streams.errors import InputError
from streams.io.binary import parsing
from streams.storage.files import PathLike, existing

SHORT = {"left": "lh", "right": "rh"}


@dataclass(frozen=True)
class Files:
    """A hemisphere's files. The surface to flatten is the mean of `layers`."""

    layers: tuple[Path, ...]
    side: str | None
    flat: Path | None = None
    cortex_label: Path | None = None

    def read(self) -> tuple[Mesh, Floats | None]:
        """The surface, and the cortex's thickness if there are two layers."""
        first, *others = map(Mesh.read, self.layers)
        if not others:
            return first, None
        second = others[0]
        if first.points.shape != second.points.shape:
            raise InputError(
                f"it has {len(first.points):,} vertices, but {self.layers[1].name} has "
                f"{len(second.points):,}; the two must be layers of one mesh"
            )
        return first.midway_to(second), np.linalg.norm(first.points - second.points, axis=1)


def is_one_hemisphere(surface: Surface | PathLike) -> bool:
    return not isinstance(surface, Surface) and Path(surface).expanduser().is_file()


def find_files(surface: Surface | PathLike, side: str | None) -> Files:
    """From a surface file, or anything that a flatmap can be drawn on."""
    if not isinstance(surface, Surface) and is_one_hemisphere(surface):
        path = Path(surface).expanduser()
        named = side_of_file(path)
        return Files((path,), side or (named if named in SIDES else None))
    subject = open_surface(surface)
    if side is None:
        raise InputError(f"{subject.name} has two hemispheres; pass side='left' or side='right'")
    pairs, folder = (
        (subject.files, subject.folder) if isinstance(subject, MeshFiles) else ({}, None)
    )
    files = {kind: file for kind, pair in pairs.items() if (file := pair[SIDES.index(side)])}
    kinds = dict.fromkeys(ribbon_kinds(files))
    if not set(kinds) <= set(files):
        raise InputError(
            f"{folder or subject.name} has no {side} white, pial or midthickness surface to "
            "flatten; choose the other side, or give a surface file"
        )
    labels = folder.glob(f"label/{SHORT[side]}.cortex.label") if folder else iter(())
    return Files(tuple(files[k] for k in kinds), side, files.get("flat"), next(labels, None))


def marked_vertices(marks: ArrayLike | PathLike, count: int, what: str) -> Mask:
    """From a mask, vertex numbers, or a file. A file that marks most vertices marks the cortex."""
    if isinstance(marks, str | os.PathLike):
        path = existing(marks, f"file of the {what}")
        with parsing(path):
            values = _read_marks(path)
        mask = _as_mask(values, count, str(path))
        return ~mask if mask.mean() > 0.5 else mask
    mask = _as_mask(np.asarray(marks), count, f"the {what}")
    if mask.mean() > 2 / 3:
        raise InputError(
            f"the {what} would remove {mask.mean():.0%} of the vertices; mark those to remove, "
            "not those to keep"
        )
    return mask


def _as_mask(values: Any, count: int, name: str) -> Mask:
    if values.shape == (count,) and np.isin(values, (0, 1)).all():
        return np.asarray(values, bool)
    numbers = values.ndim == 1 and (values.dtype.kind in "iu" or not values.size)
    if not numbers or values.min(initial=0) < 0 or values.max(initial=0) >= count:
        raise InputError(
            f"{name}: must be a mask of the surface's {count:,} vertices, or their numbers from 0, "
            f"but holds {values.shape} {values.dtype}; is it for another hemisphere or mesh?"
        )
    return np.isin(np.arange(count), values)


def _read_marks(path: Path) -> Any:
    if path.suffix.lower() == ".label":
        return read_label(path)
    if path.suffix == ".npy":
        with parsing(path):
            return np.load(path)
    if path.suffix not in (".annot", ".gii"):
        raise InputError(f"{path}: vertices are read from a .label, .annot, .gii or .npy file")
    labels, names = read_annotation(path)
    if path.suffix == ".gii" and len(np.unique(labels)) <= 2:
        return labels != labels.min()
    cortex = [
        k for k, name in names.items() if names_a_region(name) and "callosum" not in name.lower()
    ]
    if not cortex:
        raise InputError(f"{path} is neither a mask nor an annotation with named regions")
    return ~np.isin(labels, cortex)


def patch_faces(path: PathLike, mesh: Topology) -> Mask:
    """Which faces are in a flat GIFTI surface, or in a FreeSurfer patch."""
    file = existing(path, "patch")
    flat = read_patch(file, mesh.as_mesh()) if is_patch(file) else Mesh.read(file)
    listed = np.sort(np.concatenate([mesh.faces, flat.faces]), axis=1)
    own, theirs = np.split(np.unique(listed, axis=0, return_inverse=True)[1], [len(mesh.faces)])
    if not np.isin(theirs, own).all():
        raise InputError(
            f"{file}: its faces are not those of the surface; is it for another hemisphere or mesh?"
        )
    return np.isin(own, theirs)
