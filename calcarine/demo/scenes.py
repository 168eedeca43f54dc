"""Generated movies with things in them: textured shapes that drift over a background."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SHOT_SECONDS = (2, 8)
_TEXTURE_SIDE = 512


def generate_scenes(
    seconds: int, rng: np.random.Generator, rate: int, pixels: int, *, plain: bool = False
) -> NDArray[np.uint8]:
    """(frames, rows, columns) of grey levels, in shots of a few seconds.

    A shot has one to four shapes of any brightness over a panning, shaded background. A `plain`
    one has one light shape over a still, faint background, so that the eye can judge a likeness.
    """
    frequency = np.hypot(np.fft.fftfreq(_TEXTURE_SIDE)[:, None], np.fft.rfftfreq(_TEXTURE_SIDE))
    spectrum = np.fft.rfft2(rng.standard_normal((_TEXTURE_SIDE, _TEXTURE_SIDE)))
    blur = np.exp(-((frequency / 0.35) ** 4))  # as of a lens
    texture = np.fft.irfft2(spectrum * blur / np.maximum(frequency, 4 / pixels))
    texture = np.tile(texture / texture.std(), (2, 2)).astype(np.float32)
    frames, first = np.empty((seconds * rate, pixels, pixels), np.uint8), 0
    while first < len(frames):
        shot = frames[first : first + round(rng.uniform(*_SHOT_SECONDS) * rate)]
        times = np.arange(len(shot))[:, None] / rate
        _background(shot, times, texture, rng, plain)
        for _ in range(1 if plain else rng.integers(1, 5)):
            _shape(shot, times, texture, rng, plain)
        first += len(shot)
    return frames


def _patch(texture: NDArray[Any], side: int, rng: np.random.Generator) -> NDArray[Any]:
    row, column = rng.integers(_TEXTURE_SIDE, size=2)
    return texture[row : row + side, column : column + side]


def _background(
    shot: NDArray[Any], times: NDArray[Any], texture: Any, rng: np.random.Generator, plain: bool
) -> None:
    pixels = shot.shape[1]
    speed = rng.uniform(-0.15, 0.15, 2) * (not plain and rng.random() < 0.5)
    path = (times * speed * pixels).round().astype(int)
    path -= path.min(axis=0)
    side = pixels + path.max()
    level, contrast = (100, 4) if plain else (rng.uniform(70, 180), rng.uniform(3, 22))
    slopes = rng.normal(0, 0 if plain else 30, (2, 1)) * (np.arange(side) - side / 2) / pixels
    world = level + slopes[0][:, None] + slopes[1] + contrast * _patch(texture, side, rng)
    windows = np.lib.stride_tricks.sliding_window_view(_bytes(world), shot.shape[1:])
    shot[:] = windows[path[:, 0], path[:, 1]]


def _shape(
    shot: NDArray[Any], times: NDArray[Any], texture: Any, rng: np.random.Generator, plain: bool
) -> None:
    pixels = shot.shape[1]
    side = round(pixels * rng.uniform(0.28 if plain else 0.2, 0.45 if plain else 0.55))
    y, x = np.indices((side, side)) * 2 / (side - 1) - 1
    turned = np.exp(1j * rng.uniform(0, np.pi)) * (x + 1j * y)
    inside = np.hypot(turned.real, turned.imag / rng.uniform(0.55, 1)) < 1
    level, contrast = (190, 35) if plain else (rng.uniform(20, 235), rng.uniform(5, 45))
    picture = _bytes(level + contrast * _patch(texture, side, rng))
    # It bounces off the edges of the screen.
    travel = rng.uniform(0, 2, 2) + times * rng.normal(0, 0.1 if plain else 0.2, 2)
    corners = (np.abs(travel % 2 - 1) * (pixels - side)).round().astype(int)
    for frame, (row, column) in zip(shot, corners.tolist(), strict=True):
        np.copyto(frame[row : row + side, column : column + side], picture, where=inside)


def _bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(values.clip(0, 255), np.uint8)
