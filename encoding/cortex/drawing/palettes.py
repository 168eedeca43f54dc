"""How one, two or three values in a place become a colour."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.colors import Colormap, LinearSegmentedColormap
from numpy.typing import NDArray

from encoding.cortex.drawing.colours import ColourScale, choose_scale
from encoding.cortex.drawing.composites import RGB, Bivariate, for_each_part
from encoding.cortex.values import Placed, is_accuracy, main_map
from streams.errors import InputError

_LEVELS = 256
# Opposite colours, which add up to white and stay apart in colour blindness.
_ORANGE, _BLUE = np.array([255, 128, 0]), np.array([0, 127, 255])


@dataclass(frozen=True, eq=False)
class Palette:
    """A scale and a label for each map. Two maps index `square`; three are red, green and blue."""

    scales: Sequence[ColourScale]
    labels: Sequence[str | None]
    square: NDArray[np.uint8] | None = None
    """(y, x, 4) RGBA, with the lowest y first."""

    def colours(self, maps: Sequence[NDArray[np.float32]]) -> NDArray[np.uint8]:
        """(values, 4) RGBA. NaN gets an arbitrary colour."""
        if len(maps) == 1:
            return self.scales[0].colours(maps[0])
        if self.square is not None:
            rows, columns = self.square.shape[:2]
            x, y = self.scales[0].steps(maps[0], columns), self.scales[1].steps(maps[1], rows)
            return np.asarray(self.square.reshape(-1, 4).take(y * columns + x, axis=0))
        colours = np.full((len(maps[0]), 4), 255, np.uint8)
        for at, (scale, values) in enumerate(zip(self.scales, maps, strict=True)):
            colours[:, at] = scale.steps(values, _LEVELS)
        return colours


def choose_palette(
    values: Any,
    layers: Sequence[Placed],
    cmap: str | Colormap | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    cyclic: bool | None = None,
    label: str | None = None,
) -> Palette:
    """For `values`, whose parts are `layers`. Settings of an RGB or a Bivariate come first."""
    if not isinstance(values, RGB | Bivariate):
        scale = choose_scale(
            layers[0].values, cmap, vmin, vmax, cyclic, accuracy=is_accuracy(values)
        )
        found = main_map(values)
        return Palette([scale], [found.quantity.label if found and label is None else label])
    if label:
        raise InputError(f"name the maps with {type(values).__name__}(..., labels=), not label=")
    arrays, count = [layer.values for layer in layers], len(layers)
    lows = for_each_part(vmin if values.vmin is None else values.vmin, count, "vmin")
    highs = for_each_part(vmax if values.vmax is None else values.vmax, count, "vmax")
    limits, labels = list(zip(lows, highs, strict=True)), values.labels
    if isinstance(values, Bivariate):
        cmap = cmap if values.cmap is None else values.cmap
        scales, square = _two_scales(values, arrays, limits, cmap, cyclic)
        return Palette(scales, for_each_part(labels, count, "labels"), square)
    if cmap is not None or cyclic:
        raise InputError("an RGB map is its own colours; leave out cmap= and cyclic=")
    return Palette(_three_scales(values, arrays, limits), for_each_part(labels, count, "labels"))


def _three_scales(
    values: RGB, arrays: list[NDArray[Any]], limits: list[tuple[Any, Any]]
) -> list[ColourScale]:
    full = None  # the value of a full colour, if the maps are colours already
    # Look for bytes both before and after placing on the surface: masking turns them into
    # floats, and an image or a pair of hemispheres has no dtype until it is placed.
    kinds = (
        (getattr(p, "dtype", None), a.dtype) for p, a in zip(values.parts, arrays, strict=True)
    )
    if all(np.uint8 in kind for kind in kinds):
        full = 255
    elif not any(((array < 0) | (array > 1))[np.isfinite(array)].any() for array in arrays):
        full = 1
    scales = []
    for part, array, (low, high), hue in zip(values.parts, arrays, limits, np.eye(3), strict=True):
        if full:
            low, high = 0 if low is None else low, full if high is None else high
        ramp = LinearSegmentedColormap.from_list("ramp", [(0, 0, 0), tuple(hue)])
        scales.append(choose_scale(array, ramp, low, high, False, accuracy=is_accuracy(part)))
    return scales


def _two_scales(
    values: Bivariate,
    arrays: list[NDArray[Any]],
    limits: list[tuple[Any, Any]],
    cmap: Any,
    cyclic: bool | None,
) -> tuple[list[ColourScale], NDArray[np.uint8]]:
    fades = isinstance(cmap, str | Colormap)
    scored = [is_accuracy(part) for part in values.parts]
    if all(scored) and not fades:  # else the weaker model would look as good as the other
        arrays = [np.concatenate(arrays)] * 2
    if cyclic and cmap is None:
        cmap, fades = "twilight", True
    x = choose_scale(arrays[0], cmap if fades else None, *limits[0], cyclic, accuracy=scored[0])
    y = choose_scale(arrays[1], None, *limits[1], False, accuracy=scored[1])
    ramp, square = np.linspace(0, 1, _LEVELS), np.full((_LEVELS, _LEVELS, 4), 255, np.uint8)
    if fades:
        square[:] = x.cmap(ramp, bytes=True)
        square[..., 3] = np.rint(255 * ramp)[:, None]
    elif cmap is None:
        square[..., :3] = np.rint(ramp[:, None] * _ORANGE + ramp[:, None, None] * _BLUE)
    else:
        square = _square_of(np.asarray(cmap))
    return [x, y], square


def _square_of(image: NDArray[Any]) -> NDArray[np.uint8]:
    fractions = image.dtype.kind == "f" and bool(((image >= 0) & (image <= 1)).all())
    if image.shape[2:] not in ((3,), (4,)) or not (fractions or image.dtype == np.uint8):
        raise InputError(
            "a Bivariate's cmap is a Matplotlib colour map, or a (rows, columns, 3 or 4) image of "
            f"uint8 or of fractions, not {image.dtype} of shape {image.shape}"
        )
    square = np.full((*image.shape[:2], 4), 255, np.uint8)
    square[..., : image.shape[2]] = (np.rint(255 * image) if fractions else image)[::-1]
    return square
