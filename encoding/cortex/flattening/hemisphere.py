"""From a closed hemisphere to its flat map."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from encoding.cortex.flattening.anatomy import Anatomy, Overlay
from encoding.cortex.flattening.cuts import anatomical_cuts, patch_without, radial_cuts
from encoding.cortex.flattening.patch import flatten
from encoding.cortex.flattening.result import FlatHemisphere
from encoding.cortex.flattening.sources import find_files, marked_vertices, patch_faces
from encoding.cortex.flattening.topology import Floats, Mask, Topology
from encoding.cortex.surfaces.surface import SIDES, Surface, refuse_other_side
from streams.compute.progress import Progress
from streams.errors import InputError
from streams.storage.files import PathLike

VertexChoice = ArrayLike | PathLike

_SPECKS = 0.1  # a wall's stray parts stay in the cortex, up to this share of its vertices
_SCRAPS = 0.01  # loose pieces of a surface are left out, up to this share of its faces


def flatten_hemisphere(
    surface: Surface | PathLike | tuple[ArrayLike, ArrayLike],
    side: str | None = None,
    *,
    wall: VertexChoice | None = None,
    cuts: VertexChoice | None = None,
    patch: PathLike | None = None,
    progress: Progress | None = None,
) -> FlatHemisphere:
    """Remove a hemisphere's medial wall, make the relaxation cuts, and lay it flat.

    Parameters
    ----------
    surface : path, name or (vertices, faces)
        A GIFTI or FreeSurfer surface, or any subject that `read_surface` takes or returns.
        Of a subject, the surface midway from white to pial is flattened.
        Coordinates run right, anterior and superior. An open surface counts as cut already.
    side : "left" or "right"
        Needed for a subject. Otherwise it is taken from the file's name, or from the shape.
    wall : mask, vertex numbers or path, optional
        The medial wall: a .label, .annot, .gii or .npy file may mark it or the cortex. By default
        it comes from FreeSurfer's cortex label, from the cortex's thickness, or from fsaverage5.
    cuts : mask, vertex numbers or path, optional
        Vertices to cut away, in lines that reach the wall; `[]` for none. By default, the five
        usual cuts are found.
    patch : path or "own", optional
        In place of `wall` and `cuts`, those of a flat GIFTI surface or a FreeSurfer .patch.3d
        file; "own" is the subject's. Only its faces are used, not its coordinates.
    progress : callable, optional
        Called with a stage's name, the steps done, and the steps in all.
    """
    if side is not None and side not in SIDES:
        raise InputError(f"side must be 'left' or 'right', not {side!r}")
    if patch is not None and (wall is not None or cuts is not None):
        raise InputError("a patch has its wall and cuts already; give either, not both")
    files = find_files(surface, side) if isinstance(surface, Surface | str | os.PathLike) else None
    if patch == "own" and (patch := files.flat if files else None) is None:
        raise InputError("this surface has no flat patch of its own; name a file, or give no patch")
    for marks in (wall, cuts, patch):
        if isinstance(marks, str | os.PathLike) and (known := files.side if files else side):
            refuse_other_side(Path(marks).expanduser(), known)
    with _naming(files.layers[0] if files else None):
        if files is None:
            cutter = _Cutter(Topology.of_manifold(*_pair(surface)), side, None)
        else:
            folded, thickness = files.read()
            cutter = _Cutter(
                Topology.of_manifold(folded.points, folded.faces), files.side, thickness
            )
            wall = files.cortex_label if wall is None else wall
        if progress is not None:
            progress("Cutting", 0, 1)
        if patch is None:
            cut, wall_origin, cuts_origin = cutter.cut(wall, cuts)
        else:
            cut = cutter.mesh.keeping(patch_faces(patch, cutter.mesh))
            wall_origin = cuts_origin = _origin(patch)
        if progress is not None:
            progress("Cutting", 1, 1)
        flat = flatten(cut.points, cut.faces, progress=progress).astype(np.float32)
    whole = cutter.mesh.as_mesh()
    side = cutter.side or SIDES[int(cut.face_normals[:, 0].sum() > 0)]
    return FlatHemisphere(flat, cut.faces.astype(np.int32), whole, side, wall_origin, cuts_origin)


def _pair(surface: object) -> tuple[ArrayLike, ArrayLike]:
    if not isinstance(surface, tuple | list) or len(surface) != 2:
        raise InputError("surface must be a path, a subject's name, or a pair (vertices, faces)")
    return surface[0], surface[1]


@contextmanager
def _naming(path: Path | None) -> Iterator[None]:
    """Put the file before a defect's place."""
    try:
        yield
    except InputError as error:
        if path is None or str(error).startswith(str(path)):
            raise
        raise InputError(f"{path}: {error}") from error


def _origin(marks: VertexChoice) -> str:
    return f"from {Path(marks).name}" if isinstance(marks, str | os.PathLike) else "as given"


class _Cutter:
    """Chooses the wall and the cuts, and does no more anatomy than the choice needs."""

    def __init__(self, mesh: Topology, side: str | None, thickness: Floats | None) -> None:
        if np.mean(mesh.pieces > 0) > _SCRAPS:
            raise InputError(
                f"the surface is in {mesh.pieces.max() + 1} pieces, the second of them at "
                f"{mesh.place(mesh.faces[mesh.pieces == 1][0, 0])}; give one hemisphere at a time"
            )
        self.is_open = bool((mesh.twins.reshape(-1, 3)[mesh.pieces == 0] < 0).any())
        # Wound inwards, the map would be a mirror image.
        inwards = not self.is_open and mesh.as_mesh().winding < 0
        self.mesh = Topology(mesh.points, mesh.faces[:, ::-1]) if inwards else mesh
        self.side, self._thickness = side, thickness

    @cached_property
    def _anatomy(self) -> Anatomy:
        main = self.mesh.keeping(self.mesh.pieces == 0)
        return Anatomy(Topology(np.where(main.used[:, None], main.points, 0), main.faces))

    @cached_property
    def _overlay(self) -> Overlay:
        overlays = (Overlay(self._anatomy, side) for side in SIDES)
        best = min(overlays, key=lambda overlay: overlay.misfit)
        if best.fits and self.side not in (None, best.side):
            raise InputError(
                f"it is given as a {self.side} hemisphere but has the shape of a {best.side} one; "
                "give the true side, and check that x runs from left to right"
            )
        return best

    def cut(
        self, wall: VertexChoice | None, cuts: VertexChoice | None
    ) -> tuple[Topology, str, str]:
        """The patch, and where its wall and its cuts came from."""
        count = len(self.mesh.points)
        cut = None if cuts is None else marked_vertices(cuts, count, "cuts")
        cuts_origin = "none" if cuts is None else _origin(cuts)
        if wall is None and self.is_open:
            self._refuse_torn()
            patch = self.mesh if cut is None else patch_without(self.mesh, cut)
            return patch, "none: the surface is open", cuts_origin
        removed, wall_origin = self._found_wall() if wall is None else self._given_wall(wall)
        if cut is None and self._overlay.fits:
            cut, cuts_origin = anatomical_cuts(self._overlay, removed), "the usual five"
        elif cut is None:
            cut = radial_cuts(self._anatomy, removed)
            cuts_origin = "five evenly spaced, since the shape does not match fsaverage5"
        return patch_without(self.mesh, removed | cut), wall_origin, cuts_origin

    def _refuse_torn(self) -> None:
        """A hemisphere that lacks a few faces is no cut patch, though it may be a disc."""
        border = self.mesh.borders[0]
        width = np.linalg.norm(np.ptp(self.mesh.points[border], axis=0))
        if width < 0.2 * np.linalg.norm(np.ptp(self.mesh.points[self.mesh.used], axis=0)):
            raise InputError(
                f"the surface is neither closed nor cut open: it has a hole of {len(border)} edges "
                f"at {self.mesh.place(border[0])}; fill it"
            )

    def _given_wall(self, wall: VertexChoice) -> tuple[Mask, str]:
        marked = marked_vertices(wall, len(self.mesh.points), "medial wall") & self.mesh.used
        if not marked.any():
            raise InputError(f"the medial wall ({_origin(wall)}) has no vertex; mark some")
        main = self._anatomy.largest(marked)
        return main if main.sum() >= (1 - _SPECKS) * marked.sum() else marked, _origin(wall)

    def _found_wall(self) -> tuple[Mask, str]:
        if self._thickness is not None:
            wall = self._anatomy.wall_from_thickness(self._thickness)
            if wall is not None:
                return wall, "where white and pial surfaces meet"
        if not self._overlay.fits:
            raise InputError(
                "the medial wall cannot be found: the surface does not match a human hemisphere "
                "with x to the right, y to the front and z up; turn it so, or give the wall"
            )
        return self._overlay.wall(), "matched from fsaverage5"
