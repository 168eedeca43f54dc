"""The pictures that experiments show: textures, discs, curved shapes, gratings and Mondrians.

Pictures are (rows, columns, planes) floats, with black at 0 and white at 1. Masks and patterns are
(rows, columns, 1). Angles are in degrees, anticlockwise from rightwards as a picture is seen.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

Picture = NDArray[Any]

# A curved tip goes on straight once it has turned this far, in radians, on either side.
_TURN = np.radians(55)
# The radius of the disc that closes a shape, in field radii.
_BODY = 1.6


@dataclass(frozen=True)
class Place:
    """A disc on frames of `size`, in pixels. The top left pixel's centre is row 0, column 0."""

    size: tuple[int, int]
    row: float
    column: float
    radius: float

    @cached_property
    def _axes(self) -> tuple[Picture, Picture]:
        rows, columns = np.indices((*self.size, 1), np.float32)[:2]
        radius = np.float32(self.radius)
        return (columns - np.float32(self.column)) / radius, (np.float32(self.row) - rows) / radius

    def turned(self, angle: float) -> tuple[Picture, Picture]:
        """Each pixel's distance along and across a direction, in radii."""
        (x, y), cos, sin = self._axes, *map(float, direction(angle))
        return x * cos + y * sin, y * cos - x * sin

    def moved(self, angle: float, distance: float, scale: float = 1.0) -> "Place":
        right, up = direction(angle) * distance * self.radius
        return Place(self.size, self.row - up, self.column + right, scale * self.radius)

    def disc(self, scale: float = 1.0) -> Picture:
        return self._filled(np.hypot(*self._axes) - scale)

    def window(self, inner: float, outer: float) -> Picture:
        """One out to `inner` radii, falling smoothly to zero at `outer`."""
        fall = np.clip((np.hypot(*self._axes) - inner) / (outer - inner), 0, 1)
        return np.asarray(np.cos(fall * np.pi / 2) ** 2 * (fall < 1), np.float32)

    def shape(self, curvature: float, angle: float, cover: float = 0.5) -> Picture:
        """A closed shape that covers a share of the disc, and whose edge across it faces `angle`.

        That edge has `curvature`, in inverse radii: convex above zero, and concave below.
        """
        along, across = self.turned(angle)
        edge = _beyond_edge(along - _advance(float(curvature), cover), across, float(curvature))
        body = np.hypot(along, across) - _BODY
        # A soft maximum, so that the two outlines meet in no sharp corner of their own.
        overlap = np.maximum(0.4 - np.abs(edge - body), 0)
        return self._filled(np.maximum(edge, body) + overlap**2 / 1.6)

    def grating(self, kind: str, frequency: float, form: float) -> Picture:
        """A complex wave: each phase of the grating is the real part of a multiple of it.

        `frequency` is in cycles a radius. `form` is the direction of a Cartesian or hyperbolic
        grating's axis, and a polar grating's number of arms.
        """
        along, across = self.turned(0 if kind == "polar" else form)
        if kind == "polar":
            phase = frequency * np.hypot(along, across) + form * np.arctan2(across, along) / (
                2 * np.pi
            )
        elif kind == "hyperbolic":
            # Along the diagonals this has the frequency of the others.
            phase = frequency * np.sqrt(2 * np.abs(along * across))
        else:
            phase = frequency * along
        return np.asarray(np.exp(2j * np.pi * phase), np.complex64)

    def _filled(self, outside: Picture) -> Picture:
        """Where a signed distance in radii is negative, with edges one pixel soft."""
        return np.asarray(np.clip(0.5 - outside * self.radius, 0, 1), np.float32)


def _beyond_edge(along: Picture, across: Picture, curvature: float) -> Picture:
    """The signed distance from an edge whose tip is at the origin: a wedge with a round point."""
    if not curvature:
        return along
    sign, tip = np.sign(curvature), 1 / abs(curvature)
    ahead, aside = sign * along + tip, np.abs(across)
    flank = ahead * np.cos(_TURN) + aside * np.sin(_TURN)
    rounded = np.arctan2(aside, ahead) < _TURN
    return np.asarray(sign * (np.where(rounded, np.hypot(ahead, aside), flank) - tip))


@cache
def _advance(curvature: float, cover: float) -> float:
    """Where the tip goes. Shapes cover equal areas, or summing would pass for tuning."""
    x, y = Place((101, 101), 50, 50, 50).turned(0)
    x, y = x[np.hypot(x, y) < 1], y[np.hypot(x, y) < 1]
    return float(
        brentq(lambda at: np.mean(_beyond_edge(x - at, y, curvature) < 0) - cover, -4, 4, xtol=1e-3)
    )


def direction(angle: Any) -> NDArray[np.float64]:
    """The cosine and the sine of degrees, along a last axis."""
    return np.stack([np.cos(np.radians(angle)), np.sin(np.radians(angle))], axis=-1)


def texture(shape: tuple[int, int, int], generator: np.random.Generator) -> Picture:
    """Noise of mean 0 and variance 1, with a 1/f spectrum and planes that mostly agree."""
    white = generator.normal(size=(*shape[:2], 1)) + 0.6 * generator.normal(size=shape)
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1]))
    spectrum = np.fft.rfft2(white, axes=(0, 1)) / np.maximum(frequency, 2 / shape[0])[..., None]
    noise = np.fft.irfft2(spectrum, shape[:2], axes=(0, 1))
    return np.asarray(noise / np.sqrt(np.mean(noise**2)), np.float32)


def mondrian(size: tuple[int, int], side: float, generator: np.random.Generator) -> Picture:
    """Overlapping rectangles about `side` pixels across, each with three values from -1 to 1."""
    picture = np.zeros((*size, 3), np.float32)
    for _ in range(int(4 * (size[0] / side + 1) * (size[1] / side + 1))):
        extent = generator.uniform(0.5 * side, 1.5 * side, 2)
        corner = generator.uniform(-extent, size)
        (top, left), (bottom, right) = np.maximum([corner, corner + extent], 0).astype(int)
        picture[top:bottom, left:right] = generator.uniform(-1, 1, 3)
    return picture
