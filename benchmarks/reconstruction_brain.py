"""A simulated visual cortex for the reconstruction benchmark. It has no Gabor filter in it.

A voxel sums rectified image gradients, the products of those with changes in time, and a little
brightness, under a Gaussian field. The sum is compressed, and delayed by the voxel's own
haemodynamic response. Noise is partly shared between voxels, and persists in time.
"""

import numpy as np
from scipy.signal import fftconvolve, lfilter
from scipy.stats import gamma

RATE, PIXELS = 15, 96
CELLS = 12
ANGLES = np.arange(4) * np.pi / 4


def halved(frames):
    rows = frames[..., ::2, :] + frames[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) / 4


def pooled(values):
    """(seconds, frames, rows, columns) -> (seconds, cells)."""
    pool = np.repeat(np.eye(CELLS, dtype="f"), values.shape[-1] // CELLS, axis=1)
    return (pool @ values.mean(axis=1) @ pool.T).reshape(len(values), -1) / pool[0].sum() ** 2


def local_signals(frames):
    """(seconds, 17, cells): four orientations and four directions at two scales, and light."""
    pieces = []
    for block in np.array_split(frames.reshape(-1, RATE, PIXELS, PIXELS), len(frames) // 300 + 1):
        now, later = (block[:, first::5].astype("f") for first in (2, 3))
        signals = []
        for _ in range(2):
            now, later = halved(now), halved(later)
            down, across = np.gradient(now + later, axis=(2, 3))
            for angle in ANGLES.tolist():
                signals.append(
                    pooled(
                        np.abs(down * np.sin(angle, dtype="f") + across * np.cos(angle, dtype="f"))
                    )
                )
            for slope in (down, -down, across, -across):
                signals.append(2 * pooled(np.sqrt(np.maximum(slope * (now - later), 0))))
        pieces.append(np.stack([*signals, pooled(now) / 25], axis=1))
    return np.concatenate(pieces)


class Brain:
    """`reliability` is the mean share of a voxel's variance that the movie drives."""

    def __init__(self, voxels, reliability, rng):
        self.rng = rng
        centres = 0.5 * rng.random(voxels) ** 0.7 * np.exp(2j * np.pi * rng.random(voxels))
        sizes = (0.035 + 0.12 * np.abs(centres)) * rng.lognormal(0, 0.3, voxels)
        axis = (np.arange(CELLS) + 0.5) / CELLS - 0.5
        fields = np.exp(
            -0.5 * (abs((axis + 1j * axis[:, None]).reshape(-1, 1) - centres) / sizes) ** 2
        )
        tuning = rng.gamma(0.7, size=(17, voxels))
        self.weights = (
            (tuning[:, None] * fields / fields.sum(axis=0)).reshape(-1, voxels).astype("f")
        )
        seconds = np.arange(24)[:, None]
        self.kernels = (
            gamma.pdf(seconds, rng.uniform(4.5, 6.5, voxels)) - gamma.pdf(seconds, 14) / 6
        )
        self.shares = reliability * rng.uniform(0.5, 1.5, voxels)
        # Half of the shared noise is local, like the signal, and so cannot simply be projected out.
        local = rng.standard_normal((CELLS**2, CELLS**2)) @ fields
        sources = [local, rng.standard_normal((20, voxels))]
        self.mixing = np.vstack([s * np.sqrt(0.15 / np.sum(s**2, axis=0)) for s in sources])

    def record(self, frames):
        """(seconds, voxels)."""
        signals = local_signals(frames)
        neural = np.sqrt(signals.reshape(len(signals), -1) @ self.weights)
        bold = fftconvolve(neural - neural.mean(axis=0), self.kernels, axes=0)[: len(neural)]
        noise = np.sqrt(0.7) * self.rng.standard_normal(bold.shape)
        noise += self.rng.standard_normal((len(bold), len(self.mixing))) @ self.mixing
        noise = lfilter([np.sqrt(1 - 0.3**2)], [1, -0.3], noise, axis=0)
        signal = bold / bold.std(axis=0) * np.sqrt(self.shares)
        return (signal + noise * np.sqrt(1 - self.shares)).astype("f")
