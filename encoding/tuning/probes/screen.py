"""The screen that a model was trained on: its frames, its range of values, and its colours."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.recipe import Layout
from encoding.tuning.probes.stimuli import Picture, direction
from streams.errors import InputError
from streams.frames import LAB_KNEE, RGB_TO_XYZ, luminance


@dataclass(frozen=True)
class ProbeScreen:
    """Levels are from 0 to 1, which stand for the stimulus values `black` and `white`."""

    layout: Layout
    black: float
    white: float
    background: float
    contrast: float
    """How far a probe is from the background."""

    @classmethod
    def of(cls, layout: Layout, contrast: float, background: float | None) -> "ProbeScreen":
        if not layout.spread > 0:
            raise InputError("the first training run shows a blank screen; put another run first")
        if not 0 < contrast < np.inf:
            raise InputError(f"contrast must be above 0, not {contrast!r}")
        if background is not None and not layout.low <= background <= layout.high:
            raise InputError(
                f"background must be a stimulus value, from {layout.low:g} to {layout.high:g}, "
                f"not {background!r}"
            )
        black, white = layout.low, layout.high
        if layout.dtype == "uint8" or (black >= 0 and 100 < white <= 255):
            black, white = 0, 255
        elif black >= 0 and white <= 1:
            black, white = 0, 1
        grey = ((layout.mean if background is None else background) - black) / (white - black)
        return cls(layout, black, white, grey, contrast * layout.spread / (white - black))

    @property
    def size(self) -> tuple[int, int]:
        return self.layout.shape[0], self.layout.shape[1]

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, 3 if self.layout.shape[2:] == (3,) else 1)

    @property
    def is_colour(self) -> bool:
        return self.shape[2] == 3

    @property
    def limits(self) -> tuple[float, float]:
        """The training stimulus's lowest and highest levels."""
        low, high = self.levels(np.array([self.layout.low, self.layout.high]))
        return float(low), float(high)

    def levels(self, values: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray((values.astype(np.float32) - self.black) / (self.white - self.black))

    def frame(self, picture: Picture | float) -> NDArray[Any]:
        """A picture as the model takes it: within the training range, and of the training type."""
        values = np.broadcast_to(np.float32(picture), self.shape) * (self.white - self.black)
        values = np.clip(values + self.black, self.layout.low, self.layout.high)
        values = values if np.dtype(self.layout.dtype).kind == "f" else np.rint(values)
        return np.asarray(values.astype(self.layout.dtype).reshape(self.layout.shape))

    def painted(self, mask: Picture, colour: Picture, ground: Picture | None = None) -> Picture:
        behind = np.float32(self.background) if ground is None else ground
        return np.asarray(behind + mask * (np.float32(colour) - behind))

    @cached_property
    def lightness(self) -> float:
        """The background's CIE L*."""
        return _lightness(self.background)

    @cached_property
    def chroma(self) -> float:
        """The step in CIE L*a*b* that `contrast` amounts to, if every hue is in range at it."""
        step = (
            _lightness(self.background + self.contrast)
            - _lightness(self.background - self.contrast)
        ) / 2
        low, high = self.limits
        while step > 2:
            circle = srgb(
                self.light(np.pad(step * direction(np.arange(0, 360, 5)), ((0, 0), (1, 0))))
            )
            if low <= circle.min() and circle.max() <= high:
                break
            step *= 0.95
        return step

    def light(self, offsets: NDArray[Any]) -> NDArray[np.float64]:
        """Linear RGB of colours that differ from the background by (..., 3) L*, a* and b*."""
        lightness, a, b = np.moveaxis(offsets, -1, 0)
        y = (self.lightness + lightness + 16) / 116
        roots = np.stack([y + a / 500, y, y - b / 200], axis=-1)
        xyz = np.where(roots**3 > LAB_KNEE, roots**3, (roots - 16 / 116) / 7.787)
        return np.asarray(xyz @ np.linalg.inv(RGB_TO_XYZ.astype(float)).T)

    def hues(self, angles: NDArray[Any], saturation: float = 1.0) -> NDArray[np.float64]:
        """Linear RGB around the hue circle, at the background's luminance."""
        plane = saturation * self.chroma * direction(angles)
        return self.light(np.concatenate([0 * plane[..., :1], plane], axis=-1))

    def greys(self) -> NDArray[np.float64]:
        """A light and a dark level, (2, planes), as far from the background as the hues are."""
        if self.is_colour:
            return srgb(self.light(self.chroma * np.array([[1.0, 0, 0], [-1, 0, 0]])))
        return np.array([[self.background + self.contrast], [self.background - self.contrast]])


def srgb(light: NDArray[Any]) -> NDArray[np.float64]:
    """Linear RGB as sRGB levels. What the screen cannot show lies outside 0 to 1."""
    curved = 1.055 * np.maximum(light, 0) ** (1 / 2.4) - 0.055
    return np.asarray(np.where(light > 0.0031308, curved, 12.92 * light))


def _lightness(level: float) -> float:
    return float(luminance(np.full((1, 1, 1, 3), level))[0, 0, 0])
