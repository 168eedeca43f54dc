"""A link and a noise: how a linear drive η gives expected counts, and what a count then costs.

With m = link(η), the loss of a count y is, up to a constant,

    Poisson              m − y log m                        E y = m
    negative binomial    (y + 1/φ) log(1 + φ m) − y log m   E y = m
    Bernoulli            log(1 + m) − y log m               E y = m / (1 + m)
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from encoding.solvers.noise import NoiseName
from streams.compute.devices import Array
from streams.matrices import Values
from streams.storage.records import storable

Link = Literal["exp", "softplus"]

# Within these, no count's square overflows float32 and no expected count is zero.
LOWEST_DRIVE, _HIGHEST_DRIVE = -60.0, 30.0


@storable("family")
@dataclass(frozen=True)
class Family:
    """Arrays may be on any device, whose namespace is `xp`. φ is `dispersion`."""

    link: Link = "exp"
    noise: NoiseName = "poisson"

    def expected(self, drive: Array, xp: Any = np) -> Array:
        if self.link == "softplus":
            return _softplus(xp.clip(drive, LOWEST_DRIVE, None), xp)
        mean = xp.exp(xp.clip(drive, LOWEST_DRIVE, _HIGHEST_DRIVE))
        return mean / (1 + mean) if self.noise == "bernoulli" else mean

    def drive_for(self, expected: Values) -> Values:
        """The inverse of `expected`."""
        expected = np.maximum(expected, np.exp(LOWEST_DRIVE / 2))
        if self.link == "softplus":
            return expected + np.log(-np.expm1(-expected))
        if self.noise == "bernoulli":
            return np.log(expected / np.maximum(1 - expected, np.exp(LOWEST_DRIVE / 2)))
        return np.log(expected)

    def loss(self, drive: Array, counts: Array, dispersion: Array, xp: Any) -> tuple[Array, Array]:
        """Each count's loss, and its derivative by the drive. They may overflow."""
        if self.noise == "bernoulli":
            cost = _softplus(drive, xp)
            return cost - counts * drive, xp.exp(drive - cost) - counts
        mean, log_mean, gain = self._linked(drive, xp)
        cost, slope = mean, mean - counts
        if self.noise == "negative_binomial":
            excess = dispersion * mean
            cost, slope = (counts + 1 / dispersion) * xp.log1p(excess), slope / (1 + excess)
        return cost - counts * log_mean, slope if gain is None else slope * gain

    def curvature(self, drive: Array, dispersion: Array, xp: Any = np) -> Array:
        """The loss's second derivative, averaged over the counts that the drive gives."""
        if self.noise == "bernoulli":
            return xp.exp(drive - 2 * _softplus(drive, xp))
        mean, _, gain = self._linked(drive, xp)
        if self.noise == "negative_binomial":
            mean = mean / (1 + dispersion * mean)
        return mean if gain is None else mean * gain * gain

    def _linked(self, drive: Array, xp: Any) -> tuple[Array, Array, Array | None]:
        """m, log m, and the derivative of log m unless that is one."""
        if self.link == "exp":
            return xp.exp(drive), drive, None
        drive = xp.clip(drive, LOWEST_DRIVE, None)
        mean = _softplus(drive, xp)
        return mean, xp.log(mean), xp.exp(drive - mean) / mean


def _softplus(values: Array, xp: Any) -> Array:
    size = xp.abs(values)
    return (values + size) * 0.5 + xp.log1p(xp.exp(-size))
