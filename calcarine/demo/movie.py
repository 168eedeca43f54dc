"""A generated movie: textures with a natural spectrum, which drift and fade patch by patch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

RATE = 10
"""Frames a second."""
PIXELS = 72
DEGREES = 20.0
"""The side of the square screen, as the simulated viewer sees it."""

_SHOT_SECONDS = 4
_LAYERS = 2
_PATCH_SIZE = 0.05  # the standard deviation of a patch, in frame heights
_FASTEST = 1.5  # pixels a frame


def generate_movie(seconds: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """(frames, rows, columns) of grey levels.

    Each shot lays two drifting 1/f textures over each other. Each shows through its own random
    patches, so distant places differ in contrast and in motion, and can be told apart by a model.
    """
    length = _SHOT_SECONDS * RATE
    frames = np.empty((seconds * RATE, PIXELS, PIXELS), np.uint8)
    for first in range(0, len(frames), length):
        shot = frames[first : first + length]
        contrast = sum(_layer(len(shot), rng) for _ in range(_LAYERS))
        shot[:] = 128 + 127 * np.tanh(contrast)
    return frames


def _layer(length: int, rng: np.random.Generator) -> NDArray[np.float32]:
    frequency = np.hypot(np.fft.fftfreq(PIXELS)[:, None], np.fft.rfftfreq(PIXELS)) * PIXELS
    blur = np.exp(-((frequency / 28) ** 4))  # as of a lens
    texture = _noise(blur / np.maximum(frequency, 4), rng)
    patches = _noise(np.exp(-2 * (np.pi * _PATCH_SIZE * frequency) ** 2), rng)
    visibility = 0.03 + 0.6 / (1 + np.exp(2 - 3 * patches))
    # The texture repeats, so every shift of it is a window on four copies.
    windows = np.lib.stride_tricks.sliding_window_view(np.tile(texture, (2, 2)), texture.shape)
    path = np.arange(length)[:, None] * rng.uniform(-_FASTEST, _FASTEST, 2)
    rows, columns = path.round().astype(int).T % PIXELS
    return np.asarray(windows[rows, columns] * visibility, np.float32)


def _noise(amplitude: NDArray[Any], rng: np.random.Generator) -> NDArray[np.float32]:
    """An image of unit variance with that amplitude spectrum."""
    image = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((PIXELS, PIXELS))) * amplitude)
    return np.asarray((image - image.mean()) / image.std(), np.float32)
