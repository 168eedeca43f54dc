"""From placed values to the coloured pixels of a picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.drawing.colours import ROUNDING, number, over_curvature
from encoding.cortex.drawing.palettes import Palette
from encoding.cortex.drawing.pixels import Canvas, Sampler
from streams.errors import InputError


@dataclass(frozen=True, eq=False)
class Painter:
    """All that a picture needs but its values, so that it can paint the frames of a movie too."""

    canvas: Canvas
    samplers: Sequence[Sampler]
    palette: Palette
    threshold: float | None
    opacity: NDArray[np.float32] | None
    """By pixel, or for all. None is solid."""
    curvature: bool

    def __post_init__(self) -> None:
        for scale in self.palette.scales:
            reach, span = max(abs(scale.vmin), abs(scale.vmax)), scale.vmax - scale.vmin
            if not (max(ROUNDING * reach, 1e-36) < span and reach < 1e36):
                raise InputError(
                    f"values from {scale.vmin:.9g} to {scale.vmax:.9g} cannot be told apart in "
                    "32 bits; subtract their mean, rescale them, or draw their logarithm"
                )
        hides = number(self.threshold, "threshold") is not None
        if hides and (self.palette.scales[0].cyclic or len(self.samplers) > 1):
            what = "angles have" if len(self.samplers) == 1 else "a map of several values has"
            raise InputError(f"{what} no threshold; hide some with NaN, alpha= or significance=")

    def image(self, maps: Sequence[NDArray[Any]]) -> NDArray[np.uint8]:
        """RGBA, from the `Placed.values` of each of the palette's scales."""
        scales = self.palette.scales
        shown = [
            sampler(values, scale.period)
            for sampler, values, scale in zip(self.samplers, maps, scales, strict=True)
        ]
        visible: NDArray[Any] = np.logical_and.reduce([np.isfinite(part) for part in shown])
        if self.threshold is not None:
            visible = (np.abs(shown[0]) if scales[0].vmin < 0 else shown[0]) >= self.threshold
        opacity = visible if self.opacity is None else visible * self.opacity
        return over_curvature(self.canvas, self.palette.colours(shown), opacity, self.curvature)
