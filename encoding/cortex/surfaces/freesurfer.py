"""FreeSurfer's own files, and its coordinates.

Its surfaces are in "tkr" coordinates, whose origin is the centre of the anatomical volume. Taken
for the scanner's, they misplace a volume by that centre, often by centimetres.
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surfaces.surface import FREESURFER_MESH, Mesh, starts_with
from streams.errors import InputError
from streams.io.binary import parsing
from streams.io.brain.formats import open_scan

MNI305_TO_MNI152 = np.array(
    [
        [0.9975, -0.0073, 0.0176, -0.0429],
        [0.0146, 1.0009, -0.0024, 1.5496],
        [-0.0130, -0.0093, 0.9971, 1.1840],
        [0, 0, 0, 1],
    ]
)
"""From fsaverage's millimetres, as FreeSurfer's wiki gives it under CoordinateSystems."""

_PATCH, _VERTEX_VALUES = b"\xff\xff\xff\xff", b"\xff\xff\xff"
_TKR_AXES = np.array([[-1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
_SCANNER_SPACE = 1


def is_patch(path: Path) -> bool:
    return starts_with(path, _PATCH)


def read_patch(path: Path, whole: Mesh) -> Mesh:
    """A patch lists some vertices of `whole`, counted from 1, and negative on its border."""
    with parsing(path):
        content = path.read_bytes()
        record = np.dtype([("vertex", ">i4"), ("point", ">f4", 3)])
        records = np.frombuffer(content, record, int.from_bytes(content[4:8], "big"), offset=8)
    vertices, count = np.abs(records["vertex"]) - 1, len(whole.points)
    if not len(vertices) or vertices.min() < 0 or vertices.max() >= count:
        raise InputError(f"{path} is not a patch of this subject's surface of {count} vertices")
    points = np.full((count, 3), np.nan, np.float32)
    points[vertices] = records["point"]
    faces = whole.faces[np.isfinite(points[whole.faces]).all(axis=(1, 2))]
    return Mesh.checked(np.nan_to_num(points), faces, path)


def holds_vertex_values(path: Path) -> bool:
    """Whether this is a file such as lh.curv or lh.thickness."""
    return path.is_file() and starts_with(path, _VERTEX_VALUES) and not is_patch(path)


def read_vertex_values(path: Path, count: int | None = None) -> NDArray[np.float32]:
    """One value a vertex, from FreeSurfer's "curv" format, GIFTI or MGZ."""
    from nibabel.freesurfer.io import read_morph_data

    if holds_vertex_values(path):
        with parsing(path):
            values = read_morph_data(path)
    else:
        scan = open_scan(path, "map")
        values = scan.read(0, 1, np.ones(scan.shape, bool))[0]
    if count is not None and len(values) != count:
        raise InputError(f"{path} has {len(values)} values, but its hemisphere {count} vertices")
    return np.asarray(values, np.float32)


def to_scanner(path: Path, coordinates: str | None) -> NDArray[np.float64]:
    """The affine from a mesh file's points to the scanner's millimetres. It is never guessed."""
    if coordinates == "scanner":
        return np.eye(4)
    native = starts_with(path, FREESURFER_MESH)
    volume, in_scanner = (_footer(path), False) if native else _gifti_volume(path)
    if coordinates is None and not native and (volume is None or in_scanner):
        return np.eye(4)
    if volume is None:
        raise InputError(
            f"{path} does not say where its anatomical volume is centred, so no volume can be "
            "placed on it; if its points are in the scanner's coordinates, say so with "
            'read_surface(..., coordinates="scanner")'
        )
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = volume[:3].T @ _TKR_AXES.T, volume[3]
    # Converters keep these entries in a GIFTI file whether or not they move its points.
    if coordinates is None and not native and not np.allclose(affine, np.eye(4), atol=0.01):
        raise InputError(
            f"{path} may be in FreeSurfer's or the scanner's coordinates, which lie "
            f"{np.linalg.norm(volume[3]):.1f} mm apart. Say which, with read_surface(..., "
            'coordinates="tkr") after a plain mris_convert, or else coordinates="scanner"'
        )
    return affine


def _footer(path: Path) -> NDArray[np.float64] | None:
    """The directions of the volume's three axes, and its centre, as rows."""
    from nibabel.freesurfer.io import read_geometry

    with warnings.catch_warnings(), parsing(path):
        warnings.simplefilter("ignore")  # of a footer that is missing, or not in tkr coordinates
        footer = read_geometry(path, read_metadata=True)[2]
    if not footer.get("valid", "").startswith("1"):
        return None
    return np.array([footer[key] for key in ("xras", "yras", "zras", "cras")])


def _gifti_volume(path: Path) -> tuple[NDArray[np.float64] | None, bool]:
    """As `_footer`, and whether the points are declared to be in the scanner's coordinates."""
    import nibabel as nib

    if path.suffix == ".npz":
        return None, False
    with parsing(path):
        image: Any = nib.load(path)
        points = image.get_arrays_from_intent("pointset")[0]
        entries = {**image.meta, **points.meta}
        if "VolGeomC_R" not in entries:
            return None, False
        usual = dict(zip("XYZC", [*_TKR_AXES.T, np.zeros(3)], strict=True))
        volume = [
            [
                float(entries.get(f"VolGeom{row}_{to}", usual[row][at]))
                for at, to in enumerate("RAS")
            ]
            for row in usual
        ]
        return np.array(volume), points.coordsys.dataspace == _SCANNER_SPACE
