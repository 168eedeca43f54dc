"""A simulated V4 cell that is no polynomial, and movies with natural statistics to show it.

The movies pan across dead-leaves scenes: opaque coloured discs whose sizes follow a power law,
which gives occluding edges, a 1/f spectrum and heavy-tailed filter outputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter

RATE = 60
MEAN_RATE, SPONTANEOUS = 20.0, 2.0
# Rows: luminance, red against green, blue against yellow.
OPPONENT = np.array([[1, 1, 1], [1, -1, 0], [-1, -1, 2]]) / np.sqrt([[3], [2], [6]])
# By lag in frames: a peak at 67 ms and a rebound. Suppression comes one frame later.
TIME_COURSE = np.array([0, 0, 0, 0.5, 1.0, 0.6, -0.1, -0.3, 0])


def dead_leaves(generator: np.random.Generator, size: int) -> np.ndarray:
    """A scene in opponent colours, (size, size, 3), about mid grey."""
    scene = np.zeros((size, size, 3), np.float32)
    count = size**2 // 40
    radii = (2.0**-2 - generator.random(count) * (2.0**-2 - 100.0**-2)) ** -0.5  # density r⁻³
    colours = generator.normal(size=(count, 3)) * [60, 18, 24]
    centres = generator.uniform(0, size, (count, 2))
    for radius, (y, x), colour in zip(radii, centres, colours, strict=True):
        rows = slice(max(0, int(y - radius)), min(size, int(y + radius) + 2))
        columns = slice(max(0, int(x - radius)), min(size, int(x + radius) + 2))
        down, across = np.ogrid[rows, columns]
        scene[rows, columns][(down - y) ** 2 + (across - x) ** 2 < radius**2] = colour
    return gaussian_filter(scene, (0.7, 0.7, 0))


def movie(seed: list[int], frames: int, size: int = 32) -> Iterator[np.ndarray]:
    """Shots of 0.2 to 0.8 s, each (frames, size, size, 3) of uint8, from one scene."""
    generator = np.random.default_rng(seed)
    scene = dead_leaves(generator, 1024)
    while frames:
        length = min(frames, int(generator.integers(12, 49)))
        steps = generator.normal(0, 0.8, 2) + generator.normal(0, 0.4, (length, 2))
        path = np.cumsum(steps, axis=0).round().astype(int)
        path -= path.min(axis=0)
        height, width = path.max(axis=0) + size
        view = np.rot90(scene, generator.integers(4))[:: generator.choice([-1, 1])]
        top, left = generator.integers(0, [len(scene) - height, len(scene) - width])
        # Each shot has its own contrast, signs of the colour axes, and illuminant.
        contrast = np.exp(generator.normal(0, 0.2)) * generator.choice([-1, 1], 3)
        light = 128 + (generator.normal(size=3) * [25, 6, 10]) @ OPPONENT
        patch = view[top : top + height, left : left + width] @ (contrast[:, None] * OPPONENT)
        patch = np.clip(patch + light, 0, 255).round().astype(np.uint8)
        yield np.stack([patch[y : y + size, x : x + size] for y, x in path])
        frames -= length


@dataclass(frozen=True)
class Cell:
    """rate = spontaneous + gain · (Σ rectified subunits)^1.5 / (1 + 0.3 · suppressive energy).

    Five colour-opponent Gabors lie along an arc about the frame's centre, parallel to it. The pool
    is the energy of luminance Gabors that cross the arc.
    """

    direction: float = 45.0
    """Where the arc bulges, in degrees anticlockwise from rightwards."""
    hue: float = 0.0
    """The preferred colour, in degrees from red towards blue in the opponent plane."""
    size: int = 32

    @property
    def colour(self) -> np.ndarray:
        """The subunits' weights on red, green and blue."""
        hue = np.radians(self.hue)
        return np.array([0.15, np.cos(hue), np.sin(hue)]) @ OPPONENT

    def _gabor(self, place: float, across: bool, phase: float, colour: np.ndarray) -> np.ndarray:
        angle = np.radians(self.direction + place)
        axis = (np.arange(self.size) - (self.size - 1) / 2) * 32 / self.size
        x, y = axis[None, :] - 8 * np.cos(angle), -axis[:, None] - 8 * np.sin(angle)
        normal = angle + across * np.pi / 2
        carrier = np.cos(2 * np.pi * (x * np.cos(normal) + y * np.sin(normal)) / 12 + phase)
        return (np.exp(-(x**2 + y**2) / (2 * 3.0**2)) * carrier)[:, :, None] * colour

    @cached_property
    def filters(self) -> np.ndarray:
        """(9, size, size, 3): five subunits, then the pool's two quadrature pairs."""
        subunits = [self._gabor(at, False, np.pi / 4, self.colour) for at in (-70, -35, 0, 35, 70)]
        pool = [
            self._gabor(at, True, phase, OPPONENT[0])
            for at in (-35, 35)
            for phase in (0, np.pi / 2)
        ]
        return np.array(subunits + pool, np.float32)

    def filtered(self, frames: np.ndarray) -> np.ndarray:
        """(frames, 9)."""
        return (frames.reshape(len(frames), -1) - np.float32(128)) @ self.filters.reshape(9, -1).T

    @staticmethod
    def in_time(filtered: np.ndarray) -> np.ndarray:
        courses = [TIME_COURSE] * 5 + [np.roll(TIME_COURSE, 1)] * 4
        pairs = zip(filtered.T, courses, strict=True)
        return np.stack([np.convolve(each, course)[: len(each)] for each, course in pairs], axis=1)

    @staticmethod
    def _drive(units: np.ndarray) -> np.ndarray:
        excitation = np.maximum(units[:, :5], 0).sum(axis=1)
        return excitation**1.5 / (1 + 0.3 * np.mean(units[:, 5:] ** 2, axis=1))

    @cached_property
    def _calibration(self) -> tuple[np.ndarray, float]:
        """The filters' spreads and the gain, from a movie of their own."""
        shots = movie([99], 20_000 * 32 // self.size, self.size)
        units = self.in_time(np.concatenate([self.filtered(shot) for shot in shots]))
        spreads = units.std(axis=0)
        return spreads, (MEAN_RATE - SPONTANEOUS) / self._drive(units / spreads).mean()

    def rate(self, filtered: np.ndarray) -> np.ndarray:
        """Spikes a second, from a whole run's `filtered` frames."""
        spreads, gain = self._calibration
        return SPONTANEOUS + gain * self._drive(self.in_time(filtered) / spreads)


def day_gains(generator: np.random.Generator, days: int) -> np.ndarray:
    """A random walk of 10% a day, with a mean of 1."""
    gains = np.exp(np.cumsum(generator.normal(0, 0.1, days)))
    return gains / gains.mean()
