"""Finding a surface by its name, its folder or its files."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from encoding.cortex.surfaces.filestore import SubjectFolder, subject_files, subject_folders
from encoding.cortex.surfaces.folders import FreeSurferSubject, freesurfer_files, gifti_files
from encoding.cortex.surfaces.meshfiles import MeshFiles, Pair
from encoding.cortex.surfaces.surface import SIDES, Surface, refuse_other_side, side_of_file
from encoding.cortex.surfaces.template import Template
from streams.errors import InputError, import_extra
from streams.storage.files import PathLike, existing

Sided = PathLike | Sequence[PathLike | None] | Mapping[str, PathLike]
"""A (left, right) pair of files, a mapping from side to file, or a file whose name has its side."""


def open_surface(surface: Surface | PathLike) -> Surface:
    """A surface, or the name or folder of one."""
    return surface if isinstance(surface, Surface) else read_surface(surface)


def read_surface(
    source: PathLike | None = None,
    *,
    flat: Sided | None = None,
    white: Sided | None = None,
    pial: Sided | None = None,
    midthickness: Sided | None = None,
    inflated: Sided | None = None,
    curvature: Sided | None = None,
    coordinates: Literal["scanner", "tkr"] | None = None,
) -> Surface:
    """A cortex to draw on. Its files are only read, and only once they are needed.

    Parameters
    ----------
    source
        "fsaverage5"; the name or folder of a pycortex or FreeSurfer subject; or a folder of GIFTI
        surfaces.
    flat, white, pial, midthickness, inflated, curvature
        GIFTI or FreeSurfer files, which add to those of `source` or replace them. Each is a
        (left, right) pair, `{"left": ...}`, or one file whose name gives its side.
    coordinates
        For volumes: whether the points are in the scanner's millimetres or in FreeSurfer's, where
        the files leave that open.
    """
    if coordinates not in (None, "scanner", "tkr"):
        raise InputError(f'coordinates is "scanner" or "tkr", not {coordinates!r}')
    named = {"flat": flat, "white": white, "pial": pial, "midthickness": midthickness}
    named |= {"inflated": inflated, "curvature": curvature}
    given = {kind: sided_files(files, kind) for kind, files in named.items() if files is not None}
    if source is None:
        if not any(map(any, given.values())):
            raise InputError("read_surface needs a subject, a folder, or files such as flat=")
        return MeshFiles.of("the surface", given, None, coordinates)
    if source == "fsaverage5":
        return Template.open(given)
    folder = _folder(source)
    if (folder / "surfaces").is_dir():
        files = subject_files(folder) | given
        found: MeshFiles = SubjectFolder.of(
            folder.name, files, folder, coordinates, "flat" not in given
        )
    elif (folder / "surf").is_dir():
        files = freesurfer_files(folder) | given
        found = FreeSurferSubject.of(folder.name, files, folder, coordinates)
    else:
        found = MeshFiles.of(folder.name, gifti_files(folder, given) | given, folder, coordinates)
    if not found.files:
        raise InputError(
            f"{folder} holds no surfaces. A pycortex subject needs surfaces/flat_lh.gii, a "
            "FreeSurfer one surf/lh.white, and GIFTI files need names such as L.flat.surf.gii"
        )
    return found


def sided_files(files: Sided, what: str) -> Pair:
    if isinstance(files, str | os.PathLike):
        files = {side_of_file(Path(files).expanduser()): files}
    elif isinstance(files, Sequence) and len(files) == 2:
        files = {side: path for side, path in zip(SIDES, files, strict=True) if path is not None}
    if not isinstance(files, Mapping) or not set(files) <= set(SIDES):
        raise InputError(f'give the {what} files as (left, right), or as {{"left": ...}}')
    for side, path in files.items():
        refuse_other_side(Path(path).expanduser(), side)
    left, right = (existing(files[s], f"{what} file") if s in files else None for s in SIDES)
    return left, right


def _folder(source: PathLike) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError("a surface is one name or folder; for files, use read_surface(flat=...)")
    folder = Path(source).expanduser()
    is_name = isinstance(source, str) and folder.name == source
    if folder.is_file():
        raise InputError(f"{source} is a file; give its folder, or use read_surface(flat=...)")
    known = subject_folders() if is_name or not folder.is_dir() else {}
    if is_name and source in known:
        return known[str(source)]
    if subjects := os.environ.get("SUBJECTS_DIR"):
        known |= {path.parent.name: path.parent for path in sorted(Path(subjects).glob("*/surf"))}
    # A folder of data is often named after its subject too.
    if is_name and source in known and not any(folder.glob("surf*")):
        return known[str(source)]
    if folder.is_dir():
        return folder.resolve()
    if source == "S1" and find_spec("cortex") is None:
        import_extra("cortex", "cortex", "The subject S1")
    names = ", ".join(dict.fromkeys(["fsaverage5", *known]))
    raise InputError(
        f"no surface {str(source)!r}: choose from {names}, or pass the folder of a pycortex or "
        "FreeSurfer subject, or of GIFTI surfaces"
    )
