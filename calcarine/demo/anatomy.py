"""The truth that the demo plants: retinotopic maps around fsaverage5's calcarine sulcus."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.drawing.regions import Region
from encoding.cortex.surfaces.catalogue import open_surface

AREAS = ("V1", "V2", "V3", "higher")
FOVEA_MM = -20.0
"""The height of the occipital pole on the flat surface."""

# The flat surface is cut along the calcarine sulcus, which is V1's horizontal meridian. With
# distance from the cut, the angle swings to the vertical meridian and back, once an area.
_BORDERS_MM = np.array([0.0, 17, 31, 44, 64])
_DEGREES_FROM_HORIZONTAL = np.array([0.0, 88, 2, 88, 2])
_REACH_MM = 68.0
# Receptive fields' growth with eccentricity, and the share of variance that the movie drives.
_GROWTH = np.array([0.08, 0.11, 0.15, 0.22])
_RELIABILITY = np.array([0.7, 0.6, 0.48, 0.34, 0.1])


@dataclass(frozen=True, eq=False)
class Retinotopy:
    """Receptive fields at each vertex, left then right. NaN outside visual cortex."""

    centre: NDArray[np.complex128]
    """x + iy in degrees from fixation, with x to the right and y up."""
    size: NDArray[np.float64]
    """The standard deviation of a Gaussian, in degrees."""
    reliability: NDArray[np.float64]
    area: NDArray[np.intp]
    """An index into `AREAS`, or -1."""
    regions: list[Region]
    """The outer borders of V1, V2 and V3, to draw."""

    @property
    def visual(self) -> NDArray[np.bool_]:
        return self.area >= 0


def plant_retinotopy() -> Retinotopy:
    """Each hemisphere sees the opposite half of the screen, and ventral cortex the upper field."""
    flat = open_surface("fsaverage5").flat()
    x, y = flat.points.astype(float).T
    on_map = flat.used
    along, depth, regions = y - FOVEA_MM, np.empty(len(x)), []
    for sign in (-1, 1):
        side = np.sign(x) == sign
        cut = _cut(np.abs(x[side & on_map]), y[side & on_map])
        depth[side] = np.abs(x[side]) - cut(y[side])
        regions += [_region(area, cut, sign) for area in range(3)]
    # The maps end in a rounded edge, towards which they fade.
    outward = np.hypot((along / _REACH_MM) ** 2, (depth / _BORDERS_MM[-1]) ** 2)
    visual = on_map & (outward < 1)

    area = np.digitize(depth, _BORDERS_MM[1:-1])
    eccentricity = 0.5 + 5 * np.expm1(np.abs(along) / 72)
    elevation = -np.sign(along) * np.radians(
        np.interp(depth, _BORDERS_MM, _DEGREES_FROM_HORIZONTAL)
    )
    centre = eccentricity * (-np.sign(x) * np.cos(elevation) + 1j * np.sin(elevation))
    size = 0.8 + 0.1 * area + _GROWTH[area] * eccentricity
    reliability = np.interp(depth, _BORDERS_MM, _RELIABILITY) * np.clip(1.2 - outward**4, 0, 1)
    outside = np.where(visual, 0, np.nan)
    area = np.where(visual, area, -1)
    return Retinotopy(centre + outside, size + outside, reliability + outside, area, regions)


def _cut(x: NDArray[np.float64], y: NDArray[np.float64]) -> np.polynomial.Polynomial:
    """A smooth curve x(y) along the edge of a hemisphere that is nearest the midline."""
    heights = FOVEA_MM + np.linspace(-_REACH_MM, _REACH_MM, 18)
    return np.polynomial.Polynomial.fit(heights, [x[abs(y - at) < 4].min() for at in heights], 2)


def _region(area: int, cut: np.polynomial.Polynomial, sign: int) -> Region:
    inner, outer = _BORDERS_MM[area : area + 2]
    reach = _REACH_MM * (1 - (outer / _BORDERS_MM[-1]) ** 4) ** 0.25
    y = FOVEA_MM + np.linspace(-reach, reach)
    name_y = FOVEA_MM + _REACH_MM + 6
    place = [sign * (cut(name_y) + (inner + outer) / 2), name_y]
    outline = np.stack([sign * (cut(y) + outer), y], axis=1)
    return Region(AREAS[area], outline, np.array([place]), 2 * reach * (outer - inner))
