"""Simulated regression problems and movies."""

import numpy as np
from numpy.typing import NDArray
from scipy.signal import lfilter

Floats = NDArray[np.float32]


def features(rng: np.random.Generator, n: int, p: int, decay: float = 1.0) -> Floats:
    """AR(1) in time, with variance falling as 1 / index ** decay."""
    white = rng.standard_normal((n, p), np.float32)
    smooth = lfilter(np.float32([0.8]), np.float32([1, -0.6]), white, axis=0)
    return np.ascontiguousarray(smooth * (np.arange(1, p + 1) ** (-decay / 2)).astype(np.float32))


def strengths(rng: np.random.Generator, v: int) -> Floats:
    """Each target's signal, in noise standard deviations. Many are near zero."""
    return (1.5 * rng.random(v) ** 3).astype(np.float32)


def responses(rng: np.random.Generator, X: Floats, strength: Floats, noise: bool = True) -> Floats:
    weights = rng.standard_normal((X.shape[1], len(strength)), np.float32)
    Y = X @ (weights * (strength / np.sqrt(X.var(axis=0).sum())))
    return Y + rng.standard_normal(Y.shape, np.float32) if noise else Y


def lagged(X: Floats, lags: range) -> Floats:
    """The design that a peer needs: (samples, lags x features), zero before the run."""
    padded = np.pad(X, ((lags[-1], 0), (0, 0)))
    return np.hstack([padded[lags[-1] - lag :][: len(X)] for lag in lags])


def r2(measured: Floats, predicted: Floats) -> NDArray[np.float64]:
    return 1 - ((measured - predicted) ** 2).mean(axis=0, dtype=float) / measured.var(axis=0)


def drifting_scene(count: int, rows: int, columns: int, seed: int = 0) -> Floats:
    """Luminance from 0 to 100 with a natural (1/f) spectrum, seen through a wandering window."""
    rng = np.random.default_rng(seed)
    side = 2 * max(rows, columns)
    radius = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side
    scene = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(side, side))) / radius)
    scene = np.clip(50 + 20 * (scene - scene.mean()) / scene.std(), 0, 100).astype(np.float32)
    corners = (side / 4 * (1 + np.sin(np.arange(count)[:, None] / [23, 37]))).astype(int)
    return np.stack([scene[y : y + rows, x : x + columns] for y, x in corners])
