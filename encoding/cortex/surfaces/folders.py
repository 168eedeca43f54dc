"""Surfaces found by their names in a FreeSurfer subject, or in a folder of GIFTI files."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surfaces.freesurfer import MNI305_TO_MNI152, is_patch
from encoding.cortex.surfaces.meshfiles import MeshFiles, Pair
from encoding.cortex.surfaces.surface import SIDES
from streams.errors import InputError
from streams.io.brain.scans import side_in_name

_WORDS = {
    "flat": {"flat"},
    "white": {"white", "wm"},
    "pial": {"pial", "pia"},
    "midthickness": {"midthickness", "fiducial"},
    "inflated": {"inflated", "infl"},
    "curvature": {"curv", "curvature"},
}
_FREESURFER_NAMES = {
    "white": ("white", "smoothwm"),
    "pial": ("pial", "pial.T1"),  # lh.pial is a link, which copying may have lost
    "inflated": ("inflated",),
    "curvature": ("curv",),
}


def gifti_files(folder: Path, skipped: Collection[str] = ()) -> dict[str, Pair]:
    """By the naming habits of the HCP, fMRIPrep and pycortex."""
    words = {
        path: set(re.split(r"[._]", path.name))
        for path in sorted(folder.glob("*.gii*"))
        if not path.name.startswith(".") and not path.name.endswith((".func.gii", ".label.gii"))
    }

    def plainest(kind: str, side: str) -> Path | None:
        found = [
            path for path in words if words[path] & _WORDS[kind] and side_in_name(path) == side
        ]
        best = min(found, key=lambda path: len(words[path]), default=None)
        if best and not all(words[best] <= words[path] for path in found):
            raise InputError(
                f"{folder} has several {side} {kind} files ({', '.join(p.name for p in found)}); "
                f"choose with read_surface(folder, {kind}=(left, right))"
            )
        return best

    kinds = [kind for kind in _WORDS if kind not in skipped]
    return {kind: (plainest(kind, SIDES[0]), plainest(kind, SIDES[1])) for kind in kinds}


def freesurfer_files(folder: Path) -> dict[str, Pair]:
    def first(prefix: str, names: tuple[str, ...]) -> Path | None:
        paths = (folder / "surf" / f"{prefix}.{name}" for name in names)
        return next((path for path in paths if path.is_file()), None)

    files = {kind: (first("lh", n), first("rh", n)) for kind, n in _FREESURFER_NAMES.items()}
    return {**files, "flat": (_flat_file(folder, "lh"), _flat_file(folder, "rh"))}


def _flat_file(folder: Path, prefix: str) -> Path | None:
    """What `calcarine flatten` wrote, or else the patch with the most vertices."""
    if (written := folder / "surf" / f"flat_{prefix}.gii").is_file():
        return written
    patches = [
        path
        for path in sorted(folder.glob(f"surf/{prefix}.*flat*"))
        if path.suffix in (".3d", ".flat") and path.is_file() and is_patch(path)
    ]
    return max(patches, key=lambda path: path.stat().st_size, default=None)


@dataclass(frozen=True, repr=False)
class FreeSurferSubject(MeshFiles):
    """A folder with `surf`, and perhaps annotations in `label`."""

    def annotations(self) -> dict[str, dict[str, Path]]:
        found: dict[str, dict[str, Path]] = {}
        for path in sorted(self.folder.glob("label/[lr]h.*.annot")) if self.folder else ():
            found.setdefault(path.stem[3:], {})[SIDES[path.name[0] == "r"]] = path
        return found

    def to_mni(self) -> NDArray[np.float64]:
        is_average = re.fullmatch(r"fsaverage\d?", self.name)
        return MNI305_TO_MNI152 if is_average else super().to_mni()
