"""Motion energy: the amplitudes of spatiotemporal Gabor filters (Nishimoto et al. 2011)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.checks import distinct_numbers, spatial_frequencies
from encoding.features.framewise import FramewiseSource, device_for, require_frames
from encoding.features.pyramid import Pyramid, amplitudes, pyramid_shape
from streams.channels import Columns
from streams.compute.devices import Array, Device
from streams.compute.resident import fetch
from streams.compute.sources import DeviceSource, job_length
from streams.compute.threads import run_jobs
from streams.errors import InputError
from streams.frames import Size, checked_size
from streams.sources import spans
from streams.storage.records import storable
from streams.stream import Stream

_SPACING = 3.5
_FLOOR = 1e-5
# Outputs of one banded product. More would multiply more zeros, and fewer would starve BLAS.
_TILE = 8


@storable("motion_energy")
@dataclass(frozen=True)
class MotionEnergy(FeatureSpace):
    """ln(|r| + 1e-5) for each of a bank of space-time Gabor filters, as pymoten defines them.

    With z[t] the projection of frame t's luminance on a spatial Gabor, and T = ⌊2/3 · rate⌋ taps,

        r[t] = Σ_k h_k · z[t - k + ⌈T/2⌉ - 1],    u_k = k/T - 1/2,
        h_k = exp(-u_k² / 2τ²) · exp(2πi · f_t · u_k · T / rate),    τ = min(10 / f_t, 0.3).

    The defaults give 1,380 columns for square frames, in pymoten's order.

    Parameters
    ----------
    spatial_frequencies : sequence of float
        Cycles a frame height. Zero adds a plain Gaussian at each position of each other scale.
    temporal_frequencies : sequence of float
        In Hz. Zero gives static filters.
    directions : sequence of float
        In degrees, where motion comes from, as in pymoten: 0 prefers leftward, and 90 downward.
    size : int or (int, int), optional
        Rows, or (rows, columns), to scale frames to. By default, video and uint8 or colour frames
        are scaled down to 96 rows. Other frames are luminance already, and keep their size.
    padding : {"zero", "edge"}
        What lies beyond the ends of the movie: black, as in pymoten, or its first and last frames.
    """

    spatial_frequencies: Sequence[float] = (0, 2, 4, 8, 16)
    temporal_frequencies: Sequence[float] = (0, 2, 4)
    directions: Sequence[float] = (0, 45, 90, 135, 180, 225, 270, 315)
    size: Size | None = None
    padding: Literal["zero", "edge"] = "zero"

    def __post_init__(self) -> None:
        checked = {
            "spatial_frequencies": spatial_frequencies(self.spatial_frequencies),
            "temporal_frequencies": distinct_numbers(
                self.temporal_frequencies, "temporal_frequencies"
            ),
            "directions": distinct_numbers(self.directions, "directions", below=360),
            "size": None if self.size is None else checked_size(self.size),
        }
        for key, value in checked.items():
            object.__setattr__(self, key, value)
        if self.padding not in ("zero", "edge"):
            raise InputError(f'padding must be "zero" or "edge", not {self.padding!r}')
        if not self._kinds():
            raise InputError("static filters need directions below 180; add one, or let them move")

    @classmethod
    def nishimoto(cls, **settings: Any) -> Self:
        """The bank of Nishimoto et al. 2011: 6,555 columns for square frames."""
        return cls(spatial_frequencies=(0, 2, 4, 8, 16, 32), **settings)

    @property
    def costly(self) -> bool:
        return True

    @property
    def scale_floor(self) -> float:
        # Standardising must not magnify a filter that the training stimuli hardly drove.
        return 0.1

    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        stream = require_frames(stimulus, self)
        where = device_for(stream, device)
        if (highest := max(self.temporal_frequencies)) > stream.rate / 2:
            raise InputError(
                f"MotionEnergy: a {highest:g} Hz filter would alias on {stream.name}, whose "
                f"{float(stream.rate):g} frames/s carry at most {float(stream.rate / 2):g} Hz; "
                "lower temporal_frequencies, or use Gabors() for still images"
            )
        shape = pyramid_shape(stream, self, self.size, self.spatial_frequencies)
        orientations = list(dict.fromkeys(direction % 180 for direction in self.directions))
        pyramid = Pyramid(shape, self.spatial_frequencies, orientations, _SPACING)
        spatial = FramewiseSource(stream, shape, pyramid.project, 2 * pyramid.count, shape, where)
        frequencies, columns, table = self._layout(pyramid)
        taps = _taps(frequencies, stream.rate)
        source = _Temporal(spatial, taps, columns, self.padding, (self, stream.rate), where)
        return Stream(source, stream.rate, stream.start, table, chunk=stream.chunk)

    def _kinds(self) -> dict[float, list[tuple[bool, float]]]:
        """For each direction, the (is a Gabor, temporal frequency) of the filters at a position."""
        kinds: dict[float, list[tuple[bool, float]]] = {}
        for direction in self.directions:
            twins = (True, False) if direction == 0 and 0 in self.spatial_frequencies else (True,)
            for hertz in self.temporal_frequencies:
                if hertz or direction < 180:  # opposite static filters are the same filter
                    kinds.setdefault(direction, []).extend((gabor, hertz) for gabor in twins)
        return kinds

    def _layout(self, pyramid: Pyramid) -> tuple[list[float], NDArray[np.int64], Columns]:
        """Signed temporal frequencies, each column's place in (those, filters), and its table.

        The opposite direction's spatial filter is the conjugate, which has the same amplitude as
        the filter itself at the negated temporal frequency.
        """
        signed: dict[float, int] = {}
        columns, names, rows = [], [], []
        for scale in pyramid.scales:
            for direction, kinds in self._kinds().items():
                places, titles, properties = [], [], []
                for gabor, hertz in kinds:
                    at = signed.setdefault(hertz if direction < 180 else -hertz, len(signed))
                    grid = pyramid.places[scale.frequency, direction % 180 if gabor else None]
                    places.append(at * pyramid.count + grid.ravel())
                    title, spatial = scale.describe(direction if gabor else None)
                    titles.append(f"{title} {hertz:g} Hz")
                    properties.append((*spatial, hertz))
                columns.append(np.stack(places, axis=1).ravel())
                names += [f"{title} {label}" for label in scale.labels for title in titles]
                centres = np.repeat(scale.centres, len(kinds), axis=0)
                rows.append(np.hstack([centres, np.tile(properties, (len(scale.centres), 1))]))
        keys = ("x", "y", "width", "frequency", "direction", "temporal_frequency")
        table = Columns.of(name=names, **dict(zip(keys, np.concat(rows).T, strict=True)))
        return list(signed), np.concat(columns), table


def _taps(frequencies: Sequence[float], rate: Fraction) -> NDArray[np.complex128]:
    """h, of shape (frequencies, taps)."""
    count = max(1, math.floor(rate * 2 / 3))
    u = np.arange(count) / count - 0.5
    hertz = np.array(frequencies)[:, None]
    tau = 10 / np.maximum(np.abs(hertz), 10 / 0.3)
    phase = 2 * np.pi * hertz * u * float(count / rate)
    return np.asarray(np.exp(-(u**2) / (2 * tau**2) + 1j * phase))


class _Temporal(DeviceSource):
    """Convolves (samples, 2 · filters) projections in time, and takes log amplitudes."""

    parent: FramewiseSource

    def __init__(
        self,
        parent: FramewiseSource,
        taps: NDArray[np.complex128],
        columns: NDArray[np.int64],
        padding: str,
        recipe: Any,
        device: Device,
    ) -> None:
        super().__init__(parent, parent.shape[0], len(columns), recipe, device)
        self.columns, self.padding = columns, padding
        self.taps = taps.shape[1]
        # One real banded matrix does the complex convolution for a tile of outputs:
        # (output time, part, frequency) by (input time, part).
        band = np.zeros((_TILE, 2, len(taps), _TILE + self.taps - 1, 2), np.float32)
        product = np.array([[taps.real, -taps.imag], [taps.imag, taps.real]])[..., ::-1]
        for time in range(_TILE):
            band[time, :, :, time : time + self.taps] = np.moveaxis(product, 1, -1)
        self.band = band.reshape(_TILE * 2 * len(taps), -1)

    @property
    def block(self) -> int:
        # Each block projects its margin again, which is cheap only if the block is much longer.
        return max(min(super().block, self.parent.block), 32 * self.taps)

    def compute(self, start: int, stop: int, device: Device) -> Array:
        values = device.empty((stop - start, self.shape[1]), self.dtype)
        length = _TILE * job_length(4 * _TILE * self.shape[1], device)

        def fill(z: Array, first: int) -> None:
            found = self._convolved(z, device)
            values[first : first + found.shape[0], :] = found

        for first, last in spans(start, stop, self.block if device.is_host else stop - start):
            z, pieces = self._with_margin(first, last, device), spans(0, last - first, length)
            jobs = [
                partial(fill, z[a : b + self.taps - 1, :], first + a - start) for a, b in pieces
            ]
            run_jobs([jobs], device)
        return values

    def _with_margin(self, start: int, stop: int, device: Device) -> Array:
        """The projections that outputs [start, stop) depend on, padded beyond the movie's ends."""
        xp, first, last = device.xp, start - self.taps // 2, stop + (self.taps - 1) // 2
        z = self.parent.compute(max(0, first), min(self.shape[0], last), device)
        missing = (max(0, -first), max(0, last - self.shape[0]))
        if not any(missing):
            return z
        ends = [
            end if self.padding == "edge" else xp.zeros_like(end) for end in (z[0, :], z[-1, :])
        ]
        before, after = (
            xp.broadcast_to(end, (count, z.shape[1]))
            for end, count in zip(ends, missing, strict=True)
        )
        return xp.concat([before, z, after])

    def _convolved(self, z: Array, device: Device) -> Array:
        """The features of each sample whose whole margin is in `z`."""
        xp, count = device.xp, z.shape[0] - self.taps + 1
        # The last tile may reach past the inputs, but only for outputs that are dropped.
        times = np.arange(0, count, _TILE)[:, None] + np.arange(_TILE + self.taps - 1)
        windows = xp.take(z, device.put(times.clip(max=z.shape[0] - 1).ravel()), axis=0)
        r = fetch(self.band, device) @ xp.reshape(windows, (len(times), self.band.shape[1], -1))
        parts = xp.reshape(r, (len(times) * _TILE, 2, -1))[:count, ...]
        moduli = amplitudes(parts, self.columns, device)
        moduli += _FLOOR
        return xp.log(moduli)
