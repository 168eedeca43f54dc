"""Regions of interest on a flatmap: their outlines, and the places where a name could stand."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from encoding.cortex.atlases import Atlas, pick, region_names
from encoding.cortex.drawing.pixels import Canvas, canvas_of
from encoding.cortex.drawing.tracing import deepest, trace
from encoding.cortex.drawing.views import View
from encoding.cortex.surfaces.overlay import Points, read_outlines
from encoding.cortex.surfaces.surface import Surface
from streams.errors import InputError
from streams.storage.fingerprints import fingerprint_file

_GRID = 24
_MOST_TRACED_PIXELS = 512
# A patch smaller than this share of its region's largest is outlined, but not named.
_LEAST_NAMED_SHARE = 0.15
_ZOOM_MARGIN_MM = 8.0

Zoom = str | int | Sequence[str] | Sequence[float] | None


@dataclass(frozen=True, eq=False)
class Region:
    """One patch of a named region, in the flatmap's millimetres."""

    name: str
    outline: Points
    """NaN where it leaves the cortex."""
    places: Points
    """Points inside, the farthest from the border first."""
    area: float


def regions_of(
    surface: Surface, canvas: Canvas, chosen: bool | Sequence[str], atlas: Atlas | None = None
) -> list[Region]:
    """Of an atlas or of the surface's own regions: all, none, or those named."""
    if chosen is False:
        return []
    atlas = atlas or Atlas(None, surface)
    owner = surface.name if atlas.source is None else "the atlas"
    if (path := atlas.overlay) and not canvas.view.angles:
        regions = pick(_read(path, fingerprint_file(path), canvas), chosen, owner)
        return [region for region in regions if region.area > 0]
    parcels = pick(atlas.parcels(), chosen, owner)
    if not parcels:
        return []
    # Outlines are smooth, so more pixels would only cost time.
    coarse = canvas_of(surface, min(len(canvas.mask), _MOST_TRACED_PIXELS), canvas.view)
    regions = [Region(*patch) for patch in trace(parcels, surface, coarse)]
    largest = {region.name: region.area for region in sorted(regions, key=lambda r: r.area)}
    return [
        replace(region, places=region.places[:0])
        if region.area < _LEAST_NAMED_SHARE * largest[region.name]
        else region
        for region in regions
    ]


def zoomed(view: View, zoom: Zoom, atlas: Atlas) -> View:
    """The view within a window, or around the regions of these names."""
    if zoom is None:
        return view
    given: Any = zoom
    if np.shape(given) != (4,) or any(isinstance(name, str) for name in given):
        names = region_names(given)
        regions = regions_of(atlas.surface, canvas_of(atlas.surface, 256, view), names, atlas)
        parts = [part for r in regions if len(r.places) for part in (r.outline, r.places)]
        if not parts:
            raise InputError(f"{zoom!r} is out of sight in this view, and cannot be zoomed on")
        points = np.concatenate(parts)
        low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
        reach = (high - low) / 2 * 1.15 + _ZOOM_MARGIN_MM
        reach = np.maximum(reach, reach[::-1] * [0.8, 0.3])  # keeps the window from being thin
        given = ((low + high) / 2 + [-reach, reach]).T.ravel().round(1).tolist()
    left, right, bottom, top = map(float, given)
    if 0 < (top - bottom) / 8 <= right - left <= 8 * (top - bottom) < np.inf:
        return replace(view, window=(left, right, bottom, top))
    raise InputError(
        "zoom is one or more names of regions, or (left, right, bottom, top) in millimetres, at "
        f"most 8 times as long as wide; not {zoom!r}"
    )


@functools.lru_cache(maxsize=4)
def _read(path: Path, content: str, canvas: Canvas) -> list[Region]:
    left, right, bottom, top = canvas.page
    return [
        _region(name, line * [right - left, top - bottom] + [left, bottom], canvas)
        for name, lines in read_outlines(path).items()
        for line in lines
    ]


def _region(name: str, line: Points, canvas: Canvas) -> Region:
    from matplotlib.path import Path as Polygon

    low, size = line.min(axis=0), np.ptp(line, axis=0)
    steps = (np.arange(-1, _GRID + 1) + 0.5) / _GRID
    grid = low + size * np.stack(np.meshgrid(steps, steps), axis=-1)
    inside = Polygon(line[::3]).contains_points(grid.reshape(-1, 2)).reshape(grid.shape[:2])
    inside &= canvas.covers(grid)
    border = np.zeros_like(inside)
    for axis in (0, 1):
        border |= ~inside & (np.roll(inside, 1, axis) | np.roll(inside, -1, axis))

    points = grid[inside] @ [1, 1j]
    depth = np.abs(points[:, None] - grid[border] @ [1, 1j]).min(axis=1, initial=np.inf)
    places = deepest(grid[inside], depth, size.max() / 8)
    outline = np.where(canvas.covers(line)[:, None], line, np.nan)
    return Region(name, outline, places, float(inside.sum() * size.prod()) / _GRID**2)
