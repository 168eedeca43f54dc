"""Simulated BOLD. The neural model is simple, and is not the one that the demo fits."""

import numpy as np
from numpy.typing import NDArray

from calcarine.demo.anatomy import Retinotopy
from calcarine.demo.movie import DEGREES, PIXELS, RATE

TR = 2
"""Seconds between volumes."""

_CELL = 3  # pixels
_NOISE_MEMORY = 0.3


def drive(frames: NDArray[np.uint8], truth: Retinotopy) -> NDArray[np.float32]:
    """(volumes, visual vertices) noise-free responses.

    Each second, a vertex sums the squared changes of brightness, across space and in time, under
    its Gaussian receptive field. The sum is compressed, and convolved with a haemodynamic response.
    """
    from scipy.signal import lfilter
    from scipy.stats import gamma

    cells = PIXELS // _CELL
    pool = np.repeat(np.eye(cells, dtype=np.float32), _CELL, axis=1)
    energy = np.empty((len(frames) // RATE, cells * cells), np.float32)
    for second, row in enumerate(energy):
        clip = frames[second * RATE : (second + 1) * RATE].astype(np.float32)
        contrast = np.square(np.gradient(clip[RATE // 2])).sum(axis=0)
        motion = np.square(np.diff(clip, axis=0)).mean(axis=0)
        row[:] = (pool @ (contrast + motion / 4) @ pool.T).ravel()

    axis = ((np.arange(cells) + 0.5) / cells - 0.5) * DEGREES
    places = (axis - 1j * axis[:, None]).reshape(-1, 1)
    fields = np.exp(
        -0.5 * (abs(places - truth.centre[truth.visual]) / truth.size[truth.visual]) ** 2
    )
    neural = (energy @ fields.astype(np.float32)) ** 0.25
    seconds = np.arange(30)
    haemodynamics = gamma.pdf(seconds, 6) - gamma.pdf(seconds, 16) / 6
    bold = lfilter(haemodynamics, 1, neural - neural.mean(axis=0), axis=0)
    return np.asarray(bold.reshape(-1, TR, bold.shape[1]).mean(axis=1), np.float32)


def record(
    signal: NDArray[np.float32], truth: Retinotopy, rng: np.random.Generator
) -> NDArray[np.float32]:
    """(volumes, all vertices) as a scanner gives them: rounded, offset, drifting and noisy."""
    shape = (len(signal), len(truth.area))
    values = rng.standard_normal(shape, np.float32)
    values[1:] *= np.float32(np.sqrt(1 - _NOISE_MEMORY**2))
    for volume in range(1, len(values)):
        values[volume] += np.float32(_NOISE_MEMORY) * values[volume - 1]
    share = truth.reliability[truth.visual]
    values[:, truth.visual] += signal / signal.std(axis=0) * np.sqrt(share / (1 - share))

    trends = np.polynomial.legendre.legvander(np.linspace(-1, 1, len(values)), 2)
    sizes = rng.normal([[1000], [0], [0]], [[40], [15], [8]], (3, shape[1]))
    return np.asarray(np.rint(trends @ sizes + 8 * values), np.float32)
