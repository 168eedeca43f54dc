"""Finding a cell's field with small squares, so that the other probes land on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from encoding.tuning.experiments.rig import Rig
from encoding.tuning.probes.stimuli import Picture, Place

_SQUARES = 16
# A square is small, so it takes more contrast than the other probes.
_BOOST = 2.5
_SMALLEST_RADIUS = 3.0


@dataclass(frozen=True, eq=False)
class FieldMap:
    """Where squares change the response, up or down. In pixels, from the top left pixel's centre.

    `radius` is that of a disc that spreads as far as the map. If no square changes the response,
    the field is the whole frame.
    """

    row: float
    column: float
    radius: float
    sensitivity: NDArray[np.float64]
    """The root mean square change in response, for each pixel's square."""

    @property
    def place(self) -> Place:
        rows, columns = self.sensitivity.shape
        return Place((rows, columns), self.row, self.column, self.radius)


def map_field(rig: Rig) -> FieldMap:
    size = rig.screen.size
    side = math.ceil(math.sqrt(size[0] * size[1]) / _SQUARES)
    # A cell with a threshold may ignore small squares.
    while (energy := _energy(rig, side)).max() <= (1e-3 * rig.floor) ** 2:
        side *= 2
        if side >= min(size):
            return FieldMap((size[0] - 1) / 2, (size[1] - 1) / 2, min(size) / 2, np.zeros(size))
    # Noise in a fit's weights lies everywhere, and would pull the field to the frame's middle.
    sensitivity = np.sqrt(energy)
    noise = np.clip(1.5 * np.median(sensitivity) / sensitivity.max(), 0.1, 0.6)
    weights = np.maximum(sensitivity - noise * sensitivity.max(), 0)
    places = np.indices(size).reshape(2, -1)
    centre = np.average(places, axis=1, weights=weights.ravel())
    spread = np.average(((places.T - centre) ** 2).sum(axis=1), weights=weights.ravel())
    radius = max(math.sqrt(2 * spread), _SMALLEST_RADIUS)
    return FieldMap(float(centre[0]), float(centre[1]), radius, sensitivity)


def _energy(rig: Rig, side: int) -> NDArray[np.float64]:
    screen = rig.screen
    axes = np.array([[1, 1, 1], [1, -1, 0], [-0.5, -0.5, 1]] if screen.is_colour else [[1]])
    colours = screen.background + _BOOST * screen.contrast * np.vstack([axes, -axes])
    rows, columns = np.indices(screen.size) // side

    def squares() -> Iterator[Picture]:
        for top in range(0, screen.size[0], side):
            for left in range(0, screen.size[1], side):
                for colour in colours:
                    picture = np.full(screen.shape, screen.background, np.float32)
                    picture[top : top + side, left : left + side] = colour
                    yield picture

    evoked = rig.respond(squares()).reshape(rows.max() + 1, columns.max() + 1, -1) - rig.blank
    return np.asarray(np.mean(evoked**2, axis=2)[rows, columns])
