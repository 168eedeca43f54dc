"""Regions as sets of vertices or voxels: from overlays, annotations, label maps and masks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surfaces.annotations import names_a_region, read_annotation, read_label
from encoding.cortex.surfaces.catalogue import sided_files
from encoding.cortex.surfaces.overlay import read_outlines
from encoding.cortex.surfaces.registration import Registration
from encoding.cortex.surfaces.surface import SIDES, Surface, Transform
from encoding.cortex.values import Placed, is_path, place, place_beside
from streams.channels import Channels
from streams.errors import InputError, listed
from streams.io.brain.formats import open_scan
from streams.storage.files import existing

Chosen = bool | Sequence[str] | Mapping[str, Any]
"""All regions, none, those of these names, or masks by name."""

_MOST_REGIONS = 2000


@dataclass(frozen=True, eq=False)
class Parcel:
    """A named set of vertices or, with a transform, of voxels in its grid."""

    name: str
    members: NDArray[np.intp]
    transform: Transform | None = None


class _Masks(dict[str, Any]):
    """Masks by name, even if those names are "left" and "right"."""


def are_masks(source: Any) -> bool:
    """Whether an atlas is masks by name, and not one map of two hemispheres."""
    if not isinstance(source, Mapping):
        return False
    return isinstance(source, _Masks) or not source or not set(source) <= set(SIDES)


@dataclass(frozen=True, eq=False)
class Atlas:
    """Where regions come from. With no `source`, they are the surface's own."""

    source: Any
    surface: Surface
    channels: Channels | None = None
    transform: Registration = None

    @property
    def overlay(self) -> Path | None:
        """The pycortex overlay, if the regions are outlines in one."""
        if _ends_in(self.source, ".svg"):
            return existing(self.source, "overlay")
        return self.surface.overlay() if self.source is None else None

    def parcels(self) -> list[Parcel]:
        source, annotations = self.source, self.surface.annotations()
        if self.overlay:
            return list(_enclosed(self.overlay, self.surface))
        if source is None:
            source = annotations.get("aparc", {})
        elif isinstance(source, str) and source in annotations:
            source = annotations[source]
        elif isinstance(source, str) and not Path(source).expanduser().exists():
            known = listed(list(annotations)) or "none"
            raise InputError(f"no atlas file {source!r}; {self.surface.name} has {known} by name")
        if are_masks(source):
            return [self._masked(str(name), mask) for name, mask in source.items()]
        if _ends_in(source, ".annot", ".label.gii"):
            return self._annotated(source)
        placed = place_beside(source, self.channels, self.surface, self.transform)
        return labelled(placed, _cifti_names(source))

    def _annotated(self, files: Any) -> list[Parcel]:
        """A name that both hemispheres have is one region."""
        members: dict[str, list[NDArray[np.intp]]] = {}
        for side, path in zip(SIDES, sided_files(files, "annotation"), strict=True):
            if path:
                labels, names = read_annotation(path)
                try:
                    placed = place({side: labels.astype(float)}, None, self.surface, None)
                except InputError as error:
                    raise InputError(f"{path}: {error}") from None
                for parcel in labelled(placed, names):
                    members.setdefault(parcel.name, []).append(parcel.members)
        return [Parcel(name, np.concatenate(parts)) for name, parts in members.items()]

    def _masked(self, name: str, mask: Any) -> Parcel:
        try:
            if _ends_in(mask, ".label"):
                return Parcel(name, _listed_vertices(mask, self.surface))
            placed = place_beside(mask, self.channels, self.surface, self.transform)
        except InputError as error:
            raise InputError(f"the mask of {name!r}: {error}") from None
        return Parcel(name, np.flatnonzero(np.nan_to_num(placed.values)), placed.transform)


def atlas_and_choice(atlas: Any, rois: Chosen | None) -> tuple[Any, bool | Sequence[str]]:
    """Masks may be given as `rois`, and are then the atlas."""
    if not isinstance(rois, Mapping):
        return atlas, False if rois is None else rois
    if atlas is not None:
        raise InputError("rois= picks from atlas= by name; give masks, or an atlas, but not both")
    return _Masks(rois), True


def region_names(chosen: Any) -> list[str]:
    """One name or several. The regions of a label map are named by their numbers."""
    several = isinstance(chosen, Iterable) and not isinstance(chosen, str)
    names = (
        f"{n:.0f}" if isinstance(n, float) else str(n) for n in (chosen if several else [chosen])
    )
    return list(dict.fromkeys(names))


def pick(items: Sequence[Any], chosen: bool | Sequence[str], owner: str) -> list[Any]:
    """All of some named things, none, or those of the `chosen` names, in that order."""
    if isinstance(chosen, bool | np.bool_):
        return list(items) * bool(chosen)
    names = region_names(chosen)
    known = sorted({item.name for item in items})
    for name in names:
        if name not in known:
            has = ", ".join(known[:80]) + ", ..." * (len(known) > 80) or "none"
            raise InputError(f"{owner} has no outline of {name!r}; it has {has}")
    return [item for name in names for item in items if item.name == name]


def _ends_in(files: Any, *endings: str) -> bool:
    """Whether this is a file of such a kind, or one for each hemisphere."""
    if isinstance(files, Mapping) and set(files) <= set(SIDES):
        files = list(files.values())
    paths = [f for f in files[:2] if f is not None] if isinstance(files, list | tuple) else [files]
    return bool(paths) and all(is_path(path) and str(path).endswith(endings) for path in paths)


def labelled(placed: Placed, names: Mapping[int, str]) -> list[Parcel]:
    """A parcel for each whole number. Those under 1 are the background, unless they have a name."""
    present = np.flatnonzero(np.isfinite(placed.values))
    order = present[np.argsort(placed.values[present], kind="stable")]
    labels, starts = np.unique(placed.values[order], return_index=True)
    if (labels % 1.0).any() or len(labels) > _MOST_REGIONS:
        raise InputError(
            f"an atlas holds up to {_MOST_REGIONS} whole numbers, one for each region, but this "
            f"has {len(labels)} values from {labels[0]:g} to {labels[-1]:g}"
        )
    parcels = [
        Parcel(names.get(int(label), str(int(label)) * int(label > 0)), members, placed.transform)
        for label, members in zip(labels, np.split(order, starts)[1:], strict=True)
    ]
    return [parcel for parcel in parcels if names_a_region(parcel.name)]


def _cifti_names(atlas: Any) -> dict[int, str]:
    """The names in a CIFTI label file or image. Any other atlas has none."""
    if _ends_in(atlas, ".dlabel.nii"):
        scan: Any = open_scan(atlas, "atlas")
        matrix = scan.matrix
    elif hasattr(atlas, "nifti_header"):
        matrix = atlas.header.matrix
    else:
        return {}
    tables = (each.label_table or {} for each in matrix.get_index_map(0).named_maps)
    return {int(key): label.label for key, label in next(tables, {}).items()}


def _listed_vertices(files: Any, surface: Surface) -> NDArray[np.intp]:
    """The vertices that FreeSurfer's .label files list."""
    counts, parts = surface.counts(), []
    for at, path in enumerate(sided_files(files, "label")):
        if path:
            vertices = read_label(path)
            if ((vertices < 0) | (vertices >= counts[at])).any():
                raise InputError(f"{path} lists vertices that {surface.name} lacks")
            parts.append(vertices + at * counts[0])
    return np.concatenate(parts)


def _enclosed(overlay: Path, surface: Surface) -> Iterator[Parcel]:
    """The vertices within an overlay's outlines. An outline within another is a hole."""
    from matplotlib.path import Path as Polygon

    flat = surface.flat()
    low, used = flat.points.min(axis=0), flat.used
    on_page = (flat.points - low) / np.ptp(flat.points, axis=0)
    x, y = np.ascontiguousarray(on_page.T)
    faces = surface.ribbon()[0].faces
    along_cuts = faces[~used[faces].all(axis=1)]
    for name, lines in read_outlines(overlay).items():
        inside = np.zeros(len(x), bool)
        for line in lines:
            (left, bottom), (right, top) = line.min(axis=0), line.max(axis=0)
            near = np.flatnonzero(used & (x >= left) & (x <= right) & (y >= bottom) & (y <= top))
            inside[near] ^= Polygon(line).contains_points(on_page[near])
        # Vertices that a cut removed (as through V1) belong to the region on the cut's side.
        beside = along_cuts[inside[along_cuts].any(axis=1)].ravel()
        inside[beside[~used[beside]]] = True
        if inside.any():
            yield Parcel(name, np.flatnonzero(inside))
