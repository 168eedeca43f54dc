"""A simulated network of units whose connections are known. It shares no code with the GLM."""

from dataclasses import dataclass

import numpy as np

import calcarine as cal

RATE, REACH = 200, 10
"""Bins a second, and the lags of the true filters."""


@dataclass
class Network:
    """Units of 5 to 15 Hz with stimulus filters, refractory periods, and sparse coupling."""

    baselines: np.ndarray
    tuning: np.ndarray
    """(lags, features, units)."""
    filters: np.ndarray
    """(source, lags, target), with each unit's history on the diagonal."""
    connected: np.ndarray

    @classmethod
    def drawn(cls, units: int, inputs: float = 5, seed: int = 0) -> "Network":
        """A unit has about so many `inputs`. Their peaks, of either sign, are 0.4 to 1."""
        generator, lags = np.random.default_rng(seed), np.arange(1.0, REACH + 1)
        connected = (generator.random((units, units)) < inputs / units) & ~np.eye(units, dtype=bool)
        peaks = generator.uniform(0.4, 1, connected.shape) * generator.choice(
            [-1, 1], connected.shape
        )
        scaled = lags[:, None] / generator.uniform(1, 3, (units, 1, units))
        filters = (peaks * connected)[:, None] * scaled * np.exp(1 - scaled)
        filters[range(units), :, range(units)] = -4 * np.exp(1 - lags) - 0.4 * np.exp(-lags / 5)
        tuning = generator.standard_normal((4, 5, units)) * 0.12
        return cls(
            np.log(generator.uniform(5, 15, units) / RATE) - 0.15, tuning, filters, connected
        )

    def run(self, seconds: float, seed: int, **labels: object) -> cal.Run:
        generator, length = np.random.default_rng([seed, 1]), round(seconds * RATE)
        stimulus = generator.standard_normal((length, self.tuning.shape[1]), np.float32)
        drive = np.tile(self.baselines, (length + REACH, 1))
        for lag, weights in enumerate(self.tuning):
            drive[lag : length + lag] += stimulus @ weights
        counts = np.zeros((length, len(self.baselines)), np.uint8)
        for time, drawn in enumerate(counts):
            drawn[:] = generator.poisson(np.exp(np.minimum(drive[time], 1)))
            for unit in drawn.nonzero()[0]:
                drive[time + 1 : time + 1 + REACH] += drawn[unit] * self.filters[unit]
        response = cal.Stream.from_array(counts, RATE, kind="counts")
        return cal.Run(cal.Stream.from_array(stimulus, RATE), response, labels)


def encoder(**settings: object) -> cal.Encoder:
    return cal.Encoder(cal.Raw(), cal.Lags(0, 3 / RATE), cal.PoissonGLM(**settings))


def intervals(counts: np.ndarray, longest: int = 200) -> np.ndarray:
    """(longest + 1, units): the share of each unit's intervals that are at most so many bins."""
    shares = []
    for train in np.asarray(counts).astype(int).T:
        gaps = np.diff(np.repeat(np.arange(len(train)), train)).clip(max=longest)
        shares.append(np.bincount(gaps, minlength=longest + 1).cumsum() / len(gaps))
    return np.transpose(shares)
