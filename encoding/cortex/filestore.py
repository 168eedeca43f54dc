"""Subjects in a pycortex filestore.

The files are read directly. Importing pycortex would write its settings file, and asking it for a
surface would add folders to the filestore.
"""

import configparser
import functools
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
from numpy.typing import NDArray

from encoding.cortex.curvature import smooth_curvature
from encoding.cortex.surface import Mesh, Surface, Transform, side_by_side
from streams.errors import InputError
from streams.fingerprints import fingerprint, fingerprint_file


def subject_folders() -> dict[str, Path]:
    """Subjects by name. The user's filestore outranks the one that comes with pycortex."""
    found: dict[str, Path] = {}
    for store in _filestores():
        for surfaces in sorted(store.glob("*/surfaces")):
            found.setdefault(surfaces.parent.name, surfaces.parent)
    return found


def _filestores() -> list[Path]:
    settings = [_user_settings()]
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


def _user_settings() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME", "~/.config")
    if sys.platform == "darwin":
        folder = "~/Library/Application Support"
    elif sys.platform == "win32":
        folder = os.environ.get("LOCALAPPDATA", folder)
    return Path(folder, "pycortex", "options.cfg").expanduser()


def _mesh_files(folder: Path, *kinds: str) -> tuple[Path, Path]:
    """The left and right files of the first of `kinds` that the subject has."""
    for kind in kinds:
        for suffix in ("gii", "npz"):
            left, right = (folder / "surfaces" / f"{kind}_{side}.{suffix}" for side in ("lh", "rh"))
            if left.is_file() and right.is_file():
                return left, right
    raise InputError(
        f"{folder}: a pycortex subject needs surfaces/{kinds[0]}_lh and {kinds[0]}_rh, as .gii or "
        ".npz files, and they are not both there"
    )


@dataclass(frozen=True)
class Subject(Surface):
    """A subject's folder: `surfaces`, and perhaps `transforms` and `overlays.svg`."""

    folder: Path = field(compare=False)
    files: dict[str, tuple[Path, Path]] = field(compare=False)

    @classmethod
    def open(cls, folder: Path) -> "Subject":
        files = {
            "flat": _mesh_files(folder, "flat"),
            "white": _mesh_files(folder, "wm", "fiducial"),
            "pial": _mesh_files(folder, "pia", "fiducial"),
        }
        key = fingerprint([fingerprint_file(path) for pair in files.values() for path in pair])
        return cls(key, folder.name, folder, files)

    def counts(self) -> tuple[int, int]:
        left, right = _meshes(self, "flat")
        return len(left.points), len(right.points)

    def flat(self) -> Mesh:
        return side_by_side(*_meshes(self, "flat"))

    def curvature(self) -> NDArray[np.float32]:
        pairs = zip(_meshes(self, "white"), _meshes(self, "pial"), strict=True)
        middles = (Mesh((white.points + pial.points) / 2, white.faces) for white, pial in pairs)
        return np.concatenate([smooth_curvature(mesh) for mesh in middles])

    def ribbon(self) -> tuple[Mesh, Mesh]:
        return Mesh.joined(*_meshes(self, "white")), Mesh.joined(*_meshes(self, "pial"))

    def transform(self, name: str | None) -> Transform:
        import nibabel as nib

        known = sorted(path.parent.name for path in self.folder.glob("transforms/*/matrices.xfm"))
        if name not in known:
            problem = "volume data need transform=" if name is None else f"no transform {name!r}"
            raise InputError(f"{problem}: {self.name} has {', '.join(known) or 'none'}")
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
        return path if path.is_file() else None


@functools.lru_cache(maxsize=3)
def _meshes(subject: Subject, kind: str) -> tuple[Mesh, Mesh]:
    left, right = map(Mesh.read, subject.files[kind])
    if kind != "flat" and (len(left.points), len(right.points)) != subject.counts():
        raise InputError(
            f"{subject.folder}: the {kind} surfaces have {len(left.points)} and "
            f"{len(right.points)} vertices, but the flat ones {subject.counts()}"
        )
    return left, right
