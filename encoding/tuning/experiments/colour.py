"""Colour tuning, and colour constancy."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from encoding.tuning.experiments.rig import Responses, Rig
from encoding.tuning.probes.screen import srgb
from encoding.tuning.probes.stimuli import Picture, Place, mondrian

HUES = np.arange(0.0, 360, 15)
# The least strength of a hue preference. A colour-blind cell that averages red, green and blue
# reaches 0.2, as that mean is not CIE luminance.
_TUNED = 0.25
_ILLUMINANTS = np.array([0.0, 90, 180, 270])
_SHIFTS = np.linspace(-0.5, 1.5, 5)
_MONDRIAN_PAIRS = 2


@dataclass(frozen=True, eq=False)
class Patch:
    """The disc and the colour or grey that drive a cell most."""

    place: Place
    colour: NDArray[np.float64]
    responses: Responses
    """To that disc in light grey, in dark grey and, on a colour screen, in each of `HUES`."""


def find_patch(rig: Rig, field: Place) -> Patch:
    """A disc that fills the field cancels in a cell with opposed parts, so try smaller ones."""
    screen = rig.screen
    places = [field.moved(0, 0, scale) for scale in (1.3, 1, 0.7, 0.45)]
    places += [field.moved(angle, 0.5, 0.6) for angle in range(0, 360, 45)]
    colours = np.vstack([screen.greys(), *([srgb(screen.hues(HUES))] if screen.is_colour else [])])
    masks = (place.disc() for place in places)
    responses = rig.respond(screen.painted(mask, colour) for mask in masks for colour in colours)
    responses = responses.reshape(len(places), -1)
    peaks = responses.max(axis=1) - rig.blank
    if peaks.max() <= rig.floor:  # a cell that is only ever suppressed
        peaks = rig.blank - responses.min(axis=1)
    best = int(peaks.argmax())
    return Patch(places[best], colours[responses[best].argmax()], responses[best])


@dataclass(frozen=True, eq=False)
class ColourTuning:
    """Responses to a disc around the hue circle, at the background's luminance.

    Attributes
    ----------
    hue : float
        The preferred CIE L*a*b* hue angle: about 30° for red, 100° for yellow, 150° for green and
        280° for blue. NaN if the cell is not tuned.
    rgb : array
        That colour, in sRGB from 0 to 1.
    strength : float
        The range of responses over hues, as a share of that plus the range over greys that are as
        far from the background. It is 0 for luminance alone, and 1 for colour alone.
    """

    hue: float
    rgb: NDArray[np.float64]
    strength: float
    hues: NDArray[np.float64]
    colours: NDArray[np.float64]
    responses: Responses


def colour_tuning(rig: Rig, patch: Patch) -> ColourTuning:
    responses, screen = patch.responses[2:], rig.screen
    by_hue, by_grey = np.ptp(responses), np.ptp([*patch.responses[:2], rig.blank])
    strength = float(by_hue / (by_hue + by_grey)) if by_hue > rig.floor else 0.0
    hue = peak_angle(HUES, responses) if strength > _TUNED else np.nan
    rgb = srgb(screen.hues(np.array(hue)))
    return ColourTuning(hue, rgb, strength, HUES, srgb(screen.hues(HUES)), responses)


def peak_angle(angles: NDArray[np.float64], responses: Responses) -> float:
    """The middle of the highest lobe of a curve around a circle, from its top third."""
    shift = len(angles) // 2 - responses.argmax()
    excess = np.roll(responses - responses.max() + np.ptp(responses) / 3, shift)
    lobes = np.cumsum(excess <= 0)
    weights = np.where(lobes == lobes[len(angles) // 2], np.maximum(excess, 0), 0)
    return float(
        np.angle(weights @ np.exp(1j * np.radians(np.roll(angles, shift))), deg=True) % 360
    )


@dataclass(frozen=True, eq=False)
class Constancy:
    """How far tuning follows the light that falls on a Mondrian around the disc.

    Attributes
    ----------
    index : float
        The shift in tuning over the shift in illuminant, from -0.5 to 1.5. At 0 the cell responds
        to the light from the disc, and at 1 to its surface. NaN if it is not tuned to colour,
        or if the disc hides the Mondrian.
    neutral : array, (hues,)
        Responses to the surfaces under white light.
    same_surface, same_light : array, (illuminants, hues)
        Under each illuminant: to those surfaces, and to discs that send the light they first did.
    scenes : array
        One picture under each illuminant.
    """

    index: float
    hues: NDArray[np.float64]
    illuminants: NDArray[np.float64]
    neutral: Responses
    same_surface: Responses
    same_light: Responses
    shifts: NDArray[np.float64]
    mismatch: NDArray[np.float64]
    """The root mean square difference from `neutral`, if discs move by each of `shifts`."""
    scenes: Picture


def colour_constancy(
    rig: Rig, patch: Patch, tuned: bool, generator: np.random.Generator
) -> Constancy:
    """An illuminant scales linear red, green and blue by g. The disc is scaled by g to the power s.

    The index is the s that best restores the responses under white light.
    """
    screen, mask, hues = rig.screen, patch.place.disc(), HUES[::3]
    surfaces = screen.hues(hues, 0.5)
    gains = screen.hues(_ILLUMINANTS, 0.5) / screen.light(np.zeros(3))
    side = max(2.0, 0.8 * patch.place.radius, min(screen.size) / 16)
    patterns = [mondrian(screen.size, side, generator) for _ in range(_MONDRIAN_PAIRS)]
    # Each comes with its complement, so that the surround is grey on average.
    steps = screen.chroma * np.array([0.6, 0.35, 0.35])
    walls = [screen.light(sign * steps * pattern) for pattern in patterns for sign in (1, -1)]

    def respond(lights: NDArray[np.float64], shifts: NDArray[np.float64]) -> Responses:
        grounds = ((gain, srgb(wall * gain)) for gain in lights for wall in walls)
        responses = rig.respond(
            screen.painted(mask, srgb(surface * gain**shift), ground)
            for gain, ground in grounds
            for shift, surface in product(shifts, surfaces)
        )
        return np.asarray(responses.reshape(len(lights), len(walls), len(shifts), -1).mean(axis=1))

    neutral, lit = respond(np.ones((1, 3)), np.zeros(1))[0, 0], respond(gains, _SHIFTS)
    shifts = np.linspace(_SHIFTS[0], _SHIFTS[-1], 201)
    mismatch = np.sqrt(np.mean((CubicSpline(_SHIFTS, lit, axis=1)(shifts) - neutral) ** 2, (0, 2)))
    defined = tuned and np.ptp(neutral) > rig.floor / 2 and mask.mean() < 0.9
    index = float(shifts[mismatch.argmin()]) if defined else np.nan
    shown = surfaces[neutral.argmax()]
    scenes = np.array([screen.painted(mask, srgb(shown * g), srgb(walls[0] * g)) for g in gains])
    surface, light = (lit[:, _SHIFTS.tolist().index(shift)] for shift in (1, 0))
    return Constancy(index, hues, _ILLUMINANTS, neutral, surface, light, shifts, mismatch, scenes)
