"""Choosing a colour scale, and painting values over curvature."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap
from numpy.typing import NDArray

from encoding.cortex.drawing.pixels import Canvas
from streams.errors import InputError

_CYCLIC_MAPS = ("twilight", "twilight_shifted", "hsv")
_GYRUS_GREY, _SULCUS_GREY = 190, 140
BARE_GREY = (_GYRUS_GREY + _SULCUS_GREY) // 2
_PERCENTILE = 99.5
ROUNDING = 1e-6
"""Values that differ by a smaller share of their size are one value to a 32-bit pixel."""


@dataclass(frozen=True)
class ColourScale:
    """A colour map and its limits. On a cyclic scale `vmin` and `vmax` are the same angle."""

    cmap: Colormap
    vmin: float
    vmax: float
    cyclic: bool = False

    @property
    def period(self) -> float | None:
        return self.vmax - self.vmin if self.cyclic else None

    def colours(self, values: NDArray[np.float32]) -> NDArray[np.uint8]:
        """(values, 4) RGBA. NaN gets an arbitrary colour."""
        count = self.cmap.N
        # Level 0 is for values below the range, and the last level for those above.
        table: NDArray[np.uint8] = self.cmap(np.arange(-1, count + 1), bytes=True)
        index = np.fmin(np.fmax(self._levels(values, count) + 1, 0), count + 1).astype(np.intp)
        return np.asarray(table.take(index, axis=0))

    def steps(self, values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
        """Which of `count` equal parts of the range each value is in, or nearest to."""
        return np.asarray(np.fmin(np.fmax(self._levels(values, count), 0), count - 1), np.intp)

    def _levels(self, values: NDArray[np.float32], count: int) -> NDArray[np.float32]:
        level = (values - np.float32(self.vmin)) / np.float32(self.vmax - self.vmin)
        if self.cyclic:
            level -= np.floor(level)
        level *= np.float32(count * (1 - 1e-6))  # vmax itself is within the range
        return level


def is_cyclic(cmap: Any, cyclic: bool | None) -> bool:
    """Whether values are angles: as the user says, or else as their colour map suggests."""
    name = str(getattr(cmap, "name", cmap))
    return name.removesuffix("_r") in _CYCLIC_MAPS if cyclic is None else cyclic


def number(setting: Any, name: str) -> float | None:
    if setting is None:
        return None
    with suppress(TypeError, ValueError):
        if not isinstance(setting, str) and not np.isnan(setting := float(setting)):
            return float(setting)
    raise InputError(f"{name} must be one number, not {setting!r}")


def choose_scale(
    values: NDArray[Any],
    cmap: str | Colormap | None,
    vmin: float | None,
    vmax: float | None,
    cyclic: bool | None,
    *,
    accuracy: bool,
) -> ColourScale:
    """Fill in what the user left open. An `accuracy` starts at zero, as less means nothing."""
    if not isinstance(cmap, Colormap | None):
        if not isinstance(cmap, str) or cmap not in colormaps:
            raise InputError(f"Matplotlib has no colour map {cmap!r}; try 'viridis' or 'RdBu_r'")
        cmap = colormaps[cmap]
    cyclic, vmin, vmax = is_cyclic(cmap, cyclic), number(vmin, "vmin"), number(vmax, "vmax")
    # Flags cannot be subtracted, and small whole numbers would wrap round.
    finite = values[np.isfinite(values)].astype(np.result_type(values, np.float32), copy=False)
    if cyclic:
        low, high = _full_turn(finite, vmin, vmax)
    else:
        low, high = _limits(finite, 0.0 if accuracy and vmin is None else vmin, vmax)
    if not (np.isfinite([low, high]).all() and low < high):
        raise InputError(f"vmin ({low:g}) must be below vmax ({high:g}), and both finite")
    if cmap is None:
        sequential = "inferno" if accuracy else "viridis"
        cmap = colormaps["twilight" if cyclic else "RdBu_r" if low == -high else sequential]
    return ColourScale(cmap, low, high, cyclic)


def _full_turn(angles: NDArray[Any], vmin: float | None, vmax: float | None) -> tuple[float, float]:
    """Radians unless the values or the limits are too large for that, and then degrees."""
    largest = max(np.abs(angles).max(initial=0), abs(vmin or 0), abs(vmax or 0))
    turn = 2 * np.pi if largest < 2.001 * np.pi else 360.0
    if vmin is None:
        vmin = vmax - turn if vmax is not None else -turn / 2 if (angles < 0).any() else 0.0
    return float(vmin), float(vmin + turn if vmax is None else vmax)


def _limits(values: NDArray[Any], vmin: float | None, vmax: float | None) -> tuple[float, float]:
    """The range without its outliers, about zero if the values have both signs."""
    if vmin is not None and vmax is not None:
        return float(vmin), float(vmax)
    # Zeros are often only the background, and would swamp the percentiles of a sparse map.
    nonzero = values[values != 0]
    low, high = np.percentile(nonzero, [100 - _PERCENTILE, _PERCENTILE]) if nonzero.size else (0, 0)
    constant = high - low <= ROUNDING * max(abs(low), abs(high))
    if nonzero.size < values.size or constant:
        low, high = min(low, 0), max(high, 0)
    if low < 0 < high:
        reach = max(-low, high)
        if vmin is None and vmax is None:
            return -float(reach), float(reach)
        if vmin is None and vmax is not None and vmax > 0:
            low = -vmax
        elif vmin is not None and vmin < 0:
            high = -vmin
    if vmax is not None:
        return float(low if low < vmax else vmax - (abs(vmax) or 1)), float(vmax)
    low = low if vmin is None else vmin
    return float(low), float(high if high > low else low + (abs(low) or 1))


def over_curvature(
    canvas: Canvas, colours: NDArray[np.uint8], opacity: NDArray[Any], curvature: bool = True
) -> NDArray[np.uint8]:
    """An RGBA image, clear off the cortex, of colours and their opacity by pixel."""
    greys = np.full((256, 4), 255, np.uint8)
    greys[:, :3] = (
        np.linspace(_GYRUS_GREY, _SULCUS_GREY, 256).round()[:, None] if curvature else BARE_GREY
    )
    # A colour is handled as one 32-bit number, which is several times faster than four bytes.
    packed = greys.view(np.uint32)[:, 0].take(canvas.sulcus)
    solid = (opacity >= 1) & (colours[:, 3] == 255)
    np.copyto(packed, colours.view(np.uint32)[:, 0], where=solid)
    partial = np.flatnonzero(~solid & (opacity > 0))
    front, back = colours[partial], greys[canvas.sulcus[partial]]
    share = (opacity[partial] * front[:, 3] / np.float32(255))[:, None]
    back[:, :3] = np.rint(share * front[:, :3] + (1 - share) * back[:, :3])
    packed[partial] = back.view(np.uint32)[:, 0]
    if len(canvas.light):
        lit = packed[:, None].view(np.uint8)
        for band in range(3):
            lit[:, band] = (lit[:, band].astype(np.uint16) * canvas.light + 255) >> 8
    clear_white = np.array([255, 255, 255, 0], np.uint8).view(np.uint32)[0]
    return canvas.image(packed, clear_white)[..., None].view(np.uint8)
