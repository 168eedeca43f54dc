"""Tuning to form: the curvature of a shape's edge, and families of gratings."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from encoding.results import Quantities, Quantity, Result, titled
from encoding.tuning.experiments.colour import peak_angle
from encoding.tuning.experiments.rig import Responses, Rig
from encoding.tuning.probes.stimuli import Picture, Place

if TYPE_CHECKING:
    import pandas as pd

CURVATURES = np.array([-4, -2, -1, -0.5, 0, 0.5, 1, 2, 4])
ANGLES = np.arange(0, 360, 22.5)
KINDS = ("cartesian", "polar", "hyperbolic")

# Each edge is tried at the places where its shape covers these shares of the field.
_COVERS = (0.3, 0.45, 0.6, 0.75)
_FINE_COVERS = np.linspace(0.25, 0.8, 12)
_FINE_CURVATURES = np.interp(np.arange(25) / 3, np.arange(len(CURVATURES)), CURVATURES)
# Every kind has a nearly uniform member, so that a cell that only sums prefers none of them.
_FREQUENCIES = np.r_[0.05, 0.25, 0.5 * np.sqrt(2) ** np.arange(7)]
_PHASES = np.exp(2j * np.pi * np.arange(6) / 6)
_APERTURE = 1.3
_FINEST_PIXELS = 2.5
# The share of the best response by which it must stand out.
_SHAPE_TUNED, _KIND_TUNED = 1 / 3, 0.1


@dataclass(frozen=True, eq=False)
class ShapeTuning:
    """Responses to closed shapes, by the curvature of one part of the edge and the way it faces.

    Attributes
    ----------
    curvature, angle : float
        The preferred ones, or NaN if the cell is not tuned. The curvature is in inverse field
        radii, and convex above zero. The angle is that part's position about the shape, in degrees
        anticlockwise from rightwards.
    strength : float
        The range of responses over angles at the best curvature, as a share of the largest.
    responses : array, (curvatures, angles)
        Each is the best of a few positions.
    """

    curvature: float
    angle: float
    strength: float
    curvatures: NDArray[np.float64]
    angles: NDArray[np.float64]
    responses: Responses
    picture: Picture


def shape_tuning(rig: Rig, field: Place, colour: NDArray[np.float64]) -> ShapeTuning:
    def draw(curvature: float, angle: float, cover: float) -> Picture:
        return rig.screen.painted(field.shape(curvature, angle, cover), colour)

    conditions = list(product(CURVATURES, ANGLES, _COVERS))
    each = rig.respond(draw(*condition) for condition in conditions)
    responses = each.reshape(len(CURVATURES), len(ANGLES), -1).max(axis=2)
    best = responses[responses.max(axis=1).argmax()]
    strength = _share(np.ptp(best), best, rig)
    if strength <= _SHAPE_TUNED:
        picture = draw(*conditions[each.argmax()])
        return ShapeTuning(np.nan, np.nan, strength, CURVATURES, ANGLES, responses, picture)
    # On the coarse grid, a curve that happens to lie on the field beats the right one beside it.
    angle = peak_angle(ANGLES, best)
    conditions = list(product(_FINE_CURVATURES, [angle], _FINE_COVERS))
    peak = conditions[rig.respond(draw(*condition) for condition in conditions).argmax()]
    return ShapeTuning(float(peak[0]), angle, strength, CURVATURES, ANGLES, responses, draw(*peak))


def _share(difference: float, responses: Responses, rig: Rig) -> float:
    """A difference as a share of how far the responses reach from the blank's."""
    return float(difference / np.ptp([*responses, rig.blank])) if difference > rig.floor else 0.0


@dataclass(frozen=True, eq=False)
class GratingTuning(Result):
    """Responses to Cartesian, polar and hyperbolic gratings, each at its best phase.

    Attributes
    ----------
    preferred : str or None
        The kind whose best grating beats the other kinds' by a tenth of its response.
    peaks, pictures : dict
        The best response to each kind, and the grating that gave it.
    index : float
        (n − c) / (|n| + |c|), of the best non-Cartesian and Cartesian responses above the blank's.
    """

    preferred: str | None
    index: float
    peaks: dict[str, float]
    pictures: dict[str, Picture]
    conditions: list[tuple[str, float, float]]
    responses: Responses

    quantities: ClassVar[Quantities] = {
        **titled(kind="kind", form="form", response="response"),
        "frequency": Quantity("frequency", "cycles a field radius"),
    }

    @property
    def table(self) -> "pd.DataFrame":
        """One row a grating, best first. `frequency` is in cycles a field radius.

        `form` is the direction in which a Cartesian grating varies, that of a hyperbolic one's
        axis, or a polar one's number of arms: 0 is concentric, and the sign gives a spiral's turn.
        """
        import pandas as pd

        table = pd.DataFrame(self.conditions, columns=["kind", "frequency", "form"])
        table["response"] = self.responses
        return table.sort_values("response", ascending=False, ignore_index=True)


def grating_tuning(rig: Rig, field: Place, colour: NDArray[np.float64]) -> GratingTuning:
    frequencies = _FREQUENCIES[field.radius / _FREQUENCIES >= _FINEST_PIXELS].tolist()
    conditions: list[Any] = [
        *product(["cartesian"], frequencies, range(0, 180, 15)),
        *product(["polar"], frequencies, (0, 2, -2, 4, -4, 6, -6)),
        *product(["polar"], [0.0], (2, 3, 4, 5, 6, 8)),
        *product(["hyperbolic"], frequencies, range(0, 90, 15)),
    ]
    aperture = field.disc(_APERTURE)

    def phases(condition: tuple[str, float, float]) -> Iterator[Picture]:
        wave = field.grating(*condition) * aperture
        return (rig.screen.painted((wave * complex(phase)).real, colour) for phase in _PHASES)

    each = rig.respond(picture for condition in conditions for picture in phases(condition))
    each = each.reshape(len(conditions), -1)
    responses, peaks, pictures = each.max(axis=1), {}, {}
    for kind in KINDS:
        best = int(np.where([c[0] == kind for c in conditions], responses, -np.inf).argmax())
        peaks[kind] = float(responses[best])
        pictures[kind] = list(phases(conditions[best]))[each[best].argmax()]
    first, second, _ = sorted(KINDS, key=peaks.__getitem__, reverse=True)
    tuned = _share(peaks[first] - peaks[second], np.array(list(peaks.values())), rig) > _KIND_TUNED
    curved, plain = max(peaks["polar"], peaks["hyperbolic"]), peaks["cartesian"]
    total = abs(curved - rig.blank) + abs(plain - rig.blank)
    index = (curved - plain) / total if total > rig.floor else np.nan
    return GratingTuning(first if tuned else None, index, peaks, pictures, conditions, responses)
