"""Static Gabor energy: a model of complex cells, for still images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.checks import distinct_numbers, spatial_frequencies
from encoding.features.framewise import FramewiseSource, device_for, require_frames
from encoding.features.pyramid import Pyramid, amplitudes, pyramid_shape
from streams.channels import Columns
from streams.compute.devices import Array, Device
from streams.errors import InputError
from streams.frames import Size, checked_size
from streams.storage.records import storable
from streams.stream import Stream


@storable("gabors")
@dataclass(frozen=True)
class Gabors(FeatureSpace):
    """√|z|, where z is the projection of a frame's luminance on each of a pyramid of Gabor filters.

    The filters are `MotionEnergy`'s spatial ones, more densely placed. The defaults give 1,836
    columns for square frames, ordered by frequency, orientation, x and then y.

    Parameters
    ----------
    spatial_frequencies : sequence of float
        Cycles a frame height. Zero adds a plain Gaussian at each position of each other scale.
    orientations : sequence of float
        In degrees anticlockwise, where 0 is vertical stripes.
    spacing : float
        Between neighbouring filters, in standard deviations of their envelope.
    size : int or (int, int), optional
        As for `MotionEnergy`.
    """

    spatial_frequencies: Sequence[float] = (0, 2, 4, 8, 16)
    orientations: Sequence[float] = (0, 22.5, 45, 67.5, 90, 112.5, 135, 157.5)
    spacing: float = 2.0
    size: Size | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.spacing, int | float | np.number) or not 0.5 <= self.spacing <= 10:
            raise InputError(f"spacing must be from 0.5 to 10 filter widths, not {self.spacing!r}")
        checked = {
            "spatial_frequencies": spatial_frequencies(self.spatial_frequencies),
            "orientations": distinct_numbers(self.orientations, "orientations", below=180),
            "spacing": float(self.spacing),
            "size": None if self.size is None else checked_size(self.size),
        }
        for key, value in checked.items():
            object.__setattr__(self, key, value)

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
        shape = pyramid_shape(stream, self, self.size, self.spatial_frequencies)
        pyramid = Pyramid(shape, self.spatial_frequencies, self.orientations, self.spacing)
        gaussian = [None] if 0 in self.spatial_frequencies else []
        columns, names, rows = [], [], []
        for scale in pyramid.scales:
            for angle in [*self.orientations, *gaussian]:
                columns.append(pyramid.places[scale.frequency, angle].ravel())
                title, properties = scale.describe(angle)
                names += [f"{title} {label}" for label in scale.labels]
                rows += [(*centre, *properties) for centre in scale.centres]
        keys = ("x", "y", "width", "frequency", "orientation")
        table = Columns.of(name=names, **dict(zip(keys, np.array(rows).T, strict=True)))
        energy = partial(_energy, pyramid, np.concat(columns))
        source = FramewiseSource(stream, shape, energy, len(table), (self, shape), where)
        return Stream(source, stream.rate, stream.start, table, chunk=stream.chunk)


def _energy(pyramid: Pyramid, columns: NDArray[np.int64], frames: Array, device: Device) -> Array:
    return device.xp.sqrt(amplitudes(pyramid.project(frames, device), columns, device))
