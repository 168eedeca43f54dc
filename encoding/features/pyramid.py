"""A pyramid of complex spatial Gabor filters, applied as two thin matrix products.

A filter of frequency f, orientation θ and width σ, at a distance (dx, dy) from its centre, is

    g = exp(-(dx² + dy²) / 2σ²) · exp(2πi f (-dx cos θ + dy sin θ)) = v(dy) · h(dx)

so a frame F gives z = vᵀ F h. Filters in one row of a scale share v if they share f sin θ, which
leaves 60 real vectors v for the 300 filters of the default pyramid. Lengths are in frame heights:
y runs from 0 at the top to 1, and x from 0 to the aspect ratio, both ends included.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.framewise import is_colour, require_frames, working_shape
from streams.compute.devices import Array, Device
from streams.compute.resident import fetch
from streams.errors import InputError
from streams.frames import Size, luminance

_DEFAULT_ROWS = 96


@dataclass(frozen=True)
class Scale:
    """The filters of one spatial frequency: their width, and a grid of centres."""

    frequency: float
    width: float
    xs: NDArray[np.float64]
    ys: NDArray[np.float64]

    @classmethod
    def tiling(cls, frequency: float, aspect: float, spacing: float) -> "Scale":
        """Centres `spacing` widths apart, as many as fit, with one in the middle of the frame."""
        width = min(0.6 / frequency, 0.3)
        step = spacing * width

        def along(extent: float) -> NDArray[np.float64]:
            reach = max(0, math.floor((extent - step) / step / 2))
            return extent / 2 + step * np.arange(-reach, reach + 1.0)

        return cls(frequency, width, along(aspect), along(1.0))

    @cached_property
    def centres(self) -> list[tuple[float, float]]:
        """Each (x, y), with y changing fastest."""
        return [(x, y) for x in self.xs.tolist() for y in self.ys.tolist()]

    @cached_property
    def labels(self) -> list[str]:
        return [f"at ({x:.3f}, {y:.3f})" for x, y in self.centres]

    def describe(self, angle: float | None) -> tuple[str, tuple[float, float, float]]:
        """The title and the (width, frequency, angle) of a Gabor, or of the Gaussian for None."""
        if angle is None:
            return f"{self.frequency:g}-cycle envelope", (self.width, 0, 0)
        return f"{self.frequency:g} cycles {angle:g}°", (self.width, self.frequency, angle)


class Pyramid:
    """Projects frames on every filter.

    Attributes
    ----------
    scales : list of Scale
        One for each frequency above zero. Listing zero gives each a plain Gaussian as well.
    places : dict
        For (a scale's frequency, an orientation from 0 up to 180 or None for the Gaussian), the
        (x, y) grid of those filters' positions in the result.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        frequencies: Sequence[float],
        orientations: Sequence[float],
        spacing: float,
    ) -> None:
        aspect = shape[1] / shape[0]
        self.scales = [Scale.tiling(f, aspect, spacing) for f in frequencies if f]
        self.places: dict[tuple[float, float | None], NDArray[np.int64]] = {}
        self.count = 0
        y, x = np.linspace(0, 1, shape[0]), np.linspace(0, aspect, shape[1])
        carriers = _by_vertical_frequency(orientations, gaussian=0 in frequencies)
        vertical, self._groups = [], []
        for scale in self.scales:
            for sine, cosines in carriers.items():
                v = _wavelets(y, scale.ys, scale.width, scale.frequency * sine)
                waves = [-scale.frequency * cosine for cosine in cosines.values()]
                h = np.concat([_wavelets(x, scale.xs, scale.width, wave) for wave in waves]).T
                # [Re a | Im a] @ [[Re h, Im h], [-Im h, Re h]] = [Re ah | Im ah], in real numbers.
                parts = 2 if sine else 1
                vertical.append(np.stack([v.real, v.imag][:parts], axis=1).reshape(-1, len(y)))
                horizontal = np.block([[h.real, h.imag], [-h.imag, h.real]][:parts])
                self._groups.append((len(vertical[-1]), horizontal.astype(np.float32)))
                places = np.arange(len(v) * h.shape[1]).reshape(len(v), len(cosines), -1)
                for at, orientation in enumerate(cosines):
                    self.places[scale.frequency, orientation] = self.count + places[:, at].T
                self.count += places.size
        self._vertical = np.concat(vertical).astype(np.float32)

    def project(self, frames: Array, device: Device) -> Array:
        """(n, rows, columns[, 3]) frames -> (n, 2, filters) real and imaginary parts."""
        xp, n = device.xp, frames.shape[0]
        pixels = luminance(frames, device)
        pixels = np.ascontiguousarray(pixels) if device.is_host else pixels  # or BLAS is not used
        rows = fetch(self._vertical, device) @ pixels
        parts, first = [], 0
        for count, horizontal in self._groups:
            group = xp.reshape(rows[:, first : first + count, :], (-1, len(horizontal)))
            z = xp.reshape(group @ fetch(horizontal, device), (n, -1, 2, horizontal.shape[1] // 2))
            parts.append(xp.reshape(xp.permute_dims(z, (0, 2, 1, 3)), (n, 2, -1)))
            first += count
        return xp.concat(parts, axis=2)


def amplitudes(parts: Array, columns: NDArray[np.int64], device: Device) -> Array:
    """(n, 2, filters) real and imaginary parts -> (n, columns) moduli. Overwrites `parts`."""
    parts *= parts
    energy = parts[:, 0, :] + parts[:, 1, :]
    return device.xp.sqrt(device.xp.take(energy, device.put(columns), axis=1))


def pyramid_shape(
    stimulus: Stimulus, space: FeatureSpace, size: Size | None, frequencies: Sequence[float]
) -> tuple[int, int]:
    """The frame size to filter at. Frames that are luminance already keep theirs by default."""
    stream = require_frames(stimulus, space)
    is_picture = is_colour(stream) or stream.dtype == np.uint8
    shape = working_shape(stream, size, _DEFAULT_ROWS if is_picture else stream.shape[1])
    if (highest := max(frequencies)) > shape[0] / 2:
        raise InputError(
            f"{type(space).__name__}: {highest:g} cycles a frame height is above the Nyquist "
            f"frequency of {stream.name} at {shape[0]} rows, which is {shape[0] / 2:g}; "
            f"lower spatial_frequencies, or pass size={math.ceil(2 * highest)} or more"
        )
    return shape


def _by_vertical_frequency(
    orientations: Sequence[float], gaussian: bool
) -> dict[float, dict[float | None, float]]:
    """sin θ -> {θ: cos θ}."""
    groups: dict[float, dict[float | None, float]] = {0.0: {None: 0.0}} if gaussian else {}
    for degrees in orientations:
        angle = math.radians(degrees)
        groups.setdefault(round(math.sin(angle), 12), {})[degrees] = round(math.cos(angle), 12)
    return groups


def _wavelets(
    axis: NDArray[Any], centres: NDArray[Any], width: float, frequency: float
) -> NDArray[np.complex128]:
    """(centres, pixels) one-dimensional Gabor functions."""
    distance = axis - centres[:, None]
    wave = np.exp(-(distance**2) / (2 * width**2) + 2j * np.pi * frequency * distance)
    # Far tails are below float32's rounding, and would make slow subnormal numbers.
    return np.where(np.abs(distance) < 6 * width, wave, 0)
