"""Subjects in a pycortex filestore.

The files are read directly. Importing pycortex would write its settings file, and asking it for a
surface would add folders to the filestore.
"""

import configparser
import json
import os
import site
import sys
import sysconfig
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from encoding.cortex.surfaces.meshfiles import MeshFiles, Pair
from encoding.cortex.surfaces.overlay import page_aspect
from encoding.cortex.surfaces.surface import OWN_FLAT_NAME, Mesh, Transform, laid_out
from streams.errors import InputError
from streams.storage.fingerprints import fingerprint

_SAME_SHAPE = 2e-4
_NAMES = {
    "flat": "flat",
    "white": "wm",
    "pial": "pia",
    "midthickness": "fiducial",
    "inflated": "inflated",
}


def subject_folders() -> dict[str, Path]:
    """Subjects by name. The user's filestore outranks the one that comes with pycortex."""
    found: dict[str, Path] = {}
    for store in _filestores():
        for surfaces in sorted(store.glob("*/surfaces")):
            found.setdefault(surfaces.parent.name, surfaces.parent)
    return found


def _filestores() -> list[Path]:
    settings = [user_settings()]
    spec = find_spec("cortex")
    if spec is not None and spec.origin is not None:
        settings.append(Path(spec.origin).with_name("defaults.cfg"))
    stores = []
    for path in settings:
        parser = configparser.ConfigParser(interpolation=None)
        try:
            parser.read(path)
        except (configparser.Error, UnicodeDecodeError) as error:
            raise InputError(
                f"{path}: pycortex's settings cannot be read ({error}); mend the file, or pass the "
                "subject's folder as `surface`"
            ) from error
        if store := parser.get("basic", "filestore", fallback=""):
            stores.append(Path(store).expanduser())
    # Some installers leave the settings pointing at a build folder that is gone.
    prefixes = (sysconfig.get_path("data"), site.getuserbase())
    return stores + [Path(prefix, "share", "pycortex", "db") for prefix in prefixes]


def user_settings() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME", "~/.config")
    if sys.platform == "darwin":
        folder = "~/Library/Application Support"
    elif sys.platform == "win32":
        folder = os.environ.get("LOCALAPPDATA", folder)
    return Path(folder, "pycortex", "options.cfg").expanduser()


def subject_files(folder: Path) -> dict[str, Pair]:
    def first(stem: str) -> Path | None:
        paths = (folder / "surfaces" / f"{stem}.{suffix}" for suffix in ("gii", "npz"))
        return next((path for path in paths if path.is_file()), None)

    return {kind: (first(f"{name}_lh"), first(f"{name}_rh")) for kind, name in _NAMES.items()}


@dataclass(frozen=True, repr=False)
class SubjectFolder(MeshFiles):
    """A subject's folder: `surfaces`, and perhaps `transforms` and `overlays.svg`."""

    folder: Path = field(compare=False)

    def flat(self) -> Mesh:
        return laid_out(*self.meshes("flat")) if self.own_flat else super().flat()

    def transforms(self) -> list[str]:
        return sorted(path.parent.name for path in self.folder.glob("transforms/*/matrices.xfm"))

    def transform(self, name: str) -> Transform:
        import nibabel as nib

        if name not in self.transforms():
            return super().transform(name)
        folder = self.folder / "transforms" / name
        try:
            matrix = json.loads((folder / "matrices.xfm").read_bytes())["coord"]
            to_voxels = np.array(matrix, np.float64).reshape(4, 4)
            reference: Any = nib.load(folder / "reference.nii.gz")
        except Exception as error:
            raise InputError(f"{folder}: cannot be read as a transform ({error})") from error
        shape = tuple(map(int, reference.shape[:3]))
        key = fingerprint(to_voxels, shape)
        return Transform(key, f"{self.name}'s {name!r}", shape, reference.affine, to_voxels)

    def overlay(self) -> Path | None:
        path = self.folder / "overlays.svg"
        if not self.own_flat or not path.is_file():
            return None
        if any(file and _is_ours(file) for file in self.files.get("flat", ())):
            # The overlay may be left over from the flat map that ours replaced.
            width, height = np.ptp(self.flat().points, axis=0)
            if abs(page_aspect(path) * height / width - 1) > _SAME_SHAPE:
                return None
        return path


def _is_ours(flat: Path) -> bool:
    with flat.open("rb") as file:
        return OWN_FLAT_NAME.encode() in file.read(2048)
