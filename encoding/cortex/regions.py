"""Regions of interest on a flatmap: their outlines, and the places where a name could stand."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from encoding.cortex.overlay import Points, read_outlines
from encoding.cortex.pixels import Canvas
from encoding.cortex.surface import Surface
from streams.errors import InputError
from streams.fingerprints import fingerprint_file

_GRID = 24
_PLACES = 12


@dataclass(frozen=True, eq=False)
class Region:
    """One patch of a named region, in the flatmap's millimetres."""

    name: str
    outline: Points
    """NaN where it leaves the cortex."""
    places: Points
    """Points inside, the farthest from the border first."""
    area: float


def regions_of(surface: Surface, canvas: Canvas, chosen: bool | Sequence[str]) -> list[Region]:
    """All of a surface's regions, none, or those named."""
    if chosen is False:
        return []
    path = surface.overlay()
    regions = _read(path, fingerprint_file(path), canvas) if path else []
    if chosen is True:
        return regions
    names = [chosen] if isinstance(chosen, str) else list(chosen)
    known = sorted({region.name for region in regions})
    for name in names:
        if name not in known:
            raise InputError(
                f"{surface.name} has no outline of {name!r}; it has {', '.join(known) or 'none'}"
            )
    return [region for region in regions if region.name in names]


@functools.lru_cache(maxsize=4)
def _read(path: Path, content: str, canvas: Canvas) -> list[Region]:
    left, right, bottom, top = canvas.bounds
    regions = (
        _region(name, line * [right - left, top - bottom] + [left, bottom], canvas)
        for name, lines in read_outlines(path).items()
        for line in lines
    )
    return [region for region in regions if region.area > 0]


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
    places: list[list[float]] = []
    while len(places) < _PLACES and depth.max(initial=0) > 0:
        best = points[depth.argmax()]
        places.append([best.real, best.imag])
        depth[np.abs(points - best) <= size.max() / 8] = 0
    outline = np.where(canvas.covers(line)[:, None], line, np.nan)
    return Region(name, outline, np.array(places), float(inside.sum() * size.prod()) / _GRID**2)
