"""Boosting under the Poisson loss.

    expected count = unit · softplus(drive),  softplus(z) = log(1 + eᶻ)

The drive is the polynomial, with a baseline for each group of runs. Softplus keeps a rate positive
as an exponential would, but the exponential of a square overflows on a natural stimulus's tails. A
target's `unit` makes a drive of zero its mean count, so that the curve has the same shape whatever
the rate and the bin.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from encoding.solvers.family import Family
from encoding.solvers.volterra.losses import Left, LineSearch, Loss
from encoding.solvers.volterra.nuisance import Baselines, Nuisance, inner
from encoding.solvers.volterra.samples import Samples
from streams.compute.devices import Array, Device, rows_of, to_host
from streams.matrices import Indices, Values

FAMILY = Family("softplus")
AT_REST = math.log(2)
"""softplus(0)."""
_NO_EXCESS = np.zeros(())  # dispersion
_SLOPE = 0.5  # of softplus at zero
_LEAST = 1e-12  # added to what is divided by, or whose logarithm is taken
_LONGEST = 2.0  # of a baseline's step, and of a line search's result


@dataclass(frozen=True, eq=False)
class Counts(Left):
    """`counts` in their unit, and the `drive` so far, to which networks add `gains` times f."""

    counts: Array
    drive: Array
    gains: Array
    device: Device

    def of_samples(self, pick: Callable[[Array], Array]) -> "Counts":
        return replace(self, counts=pick(self.counts), drive=pick(self.drive))

    def of_targets(self, chosen: Array) -> "Counts":
        parts = self.counts, self.drive, self.gains
        counts, drive, gains = (self.device.xp.take(each, chosen, axis=0) for each in parts)
        return Counts(counts, drive, gains, self.device)

    def plus(self, values: Array) -> "Counts":
        return replace(self, drive=self.drive + self.gains * values)

    def errors(self) -> Array:
        """The loss's derivative by the drive."""
        return FAMILY.loss(self.drive, self.counts, _NO_EXCESS, self.device.xp)[1]

    def derivatives(self) -> tuple[Array, Array]:
        """The `errors`, and the mean of their own derivative."""
        return self.errors(), FAMILY.curvature(self.drive, _NO_EXCESS, self.device.xp)

    def slopes(self, values: Array) -> Array:
        return self.plus(values).errors() * (AT_REST / _SLOPE**2 / self.gains)

    def levelled(self, used: Array, baselines: Baselines, steps: int = 3) -> "Counts":
        """With the baselines that suit the `used` samples, by so many `steps` of Fisher scoring."""
        xp, found = self.device.xp, self
        for _ in range(steps):
            first, second = (baselines.sums(each, used) for each in found.derivatives())
            step = xp.clip(first / (second + _LEAST), min=-_LONGEST, max=_LONGEST)
            found = replace(found, drive=baselines.less(found.drive, step))
        return found

    def deviance(self, used: Array) -> Array:
        xp, counts = self.device.xp, self.counts
        least = counts - counts * xp.log(counts + _LEAST)
        each = FAMILY.loss(self.drive, counts, _NO_EXCESS, xp)[0] - least
        return 2 * xp.sum(xp.where(used, each, 0.0), axis=1, dtype=xp.float64)

    def total(
        self, values: Array | None, used: Array, baselines: Baselines, shares: Array
    ) -> Array:
        found = self if values is None else self.plus(baselines.removed(values, used, shares))
        return found.levelled(used, baselines).deviance(used)


class PoissonLoss(Loss):
    """For a `response` of counts in their units."""

    def __init__(self, samples: Samples, nuisance: Nuisance, response: Array, observed: Array):
        super().__init__(samples, nuisance, response, observed)
        xp = self.device.xp
        variances = (
            self.squares / self.counts - (to_host(xp.sum(response, axis=1)) / self.counts) ** 2
        )
        self.spreads = np.where(variances > 0, np.sqrt(np.abs(variances)) / _SLOPE, 1)
        self.response = xp.astype(response, xp.float32)
        self.total = to_host(self._whole(xp.zeros_like(self.response)).deviance(self.stopping))

    def _whole(self, fit: Array) -> Counts:
        return self.left(fit, np.arange(len(self.spreads)))

    def left(self, fit: Array, active: Indices) -> Counts:
        device, baselines = self.device, self.nuisance.baselines
        counts, fit, observed = (
            rows_of(each, active, device) for each in (self.response, fit, self.observed)
        )
        gains = device.put(self.spreads[active, None], np.float32)
        drive = gains * baselines.removed(fit, observed)
        return Counts(counts, drive, gains, device).levelled(observed, baselines, 6)

    def _best_step(self, left: Counts, offered: Array, observed: Array, used: Array) -> Array:
        """By Fisher scoring from a step of 1, while the baselines follow."""
        xp, steps = self.device.xp, self.device.xp.ones_like(left.gains)
        for _ in range(3):
            moved = left.plus(steps * offered).levelled(observed, self.nuisance.baselines, 2)
            first, second = (xp.where(used, each, 0.0) for each in moved.derivatives())
            mean = self._dot(second, offered) / (xp.sum(second, axis=1, dtype=xp.float64) + _LEAST)
            along = left.gains * (offered - xp.astype(mean, xp.float32)[:, None])
            change = self._dot(first, along) / (self._dot(second, along * along) + _LEAST)
            steps = xp.clip(steps - xp.astype(change, xp.float32)[:, None], min=0.0, max=_LONGEST)
        return steps

    def search(
        self, left: Left, values: Array, active: Indices, sampled: Array, rate: float
    ) -> LineSearch:
        assert isinstance(left, Counts)
        xp, baselines = self.device.xp, self.nuisance.baselines
        observed = rows_of(self.observed, active, self.device)
        offered, stopping = baselines.removed(values, observed), observed & self.samples.stopping
        steps = rate * self._best_step(left, offered, observed, observed & sampled)
        after = left.plus(steps * offered).levelled(observed, baselines).deviance(stopping)
        slopes, offered = (xp.where(stopping, each, 0.0) for each in (left.errors(), offered))
        pairs = (slopes, offered), (slopes, slopes), (offered, offered)
        found, before, after, match, power, size = self._on_host(
            xp.astype(steps[:, 0], xp.float64),
            left.deviance(stopping),
            after,
            *(inner(a, b, self.device) for a, b in pairs),
        )
        return LineSearch(found, before, after, self._evidence(match, power, size, active))

    def share_of(self, change: Array, fit: Array) -> Values:
        offered = self.nuisance.baselines.removed(change, self.observed)
        steps = self._best_step(self._whole(fit), offered, self.observed, self.stopping)
        return np.minimum(to_host(steps)[:, 0], 1, dtype=float)

    def levels(self, fit: Array) -> Values:
        xp, one = self.device.xp, Baselines(self.samples, self.samples.segments, pooled=True)
        gains = self.device.put(self.spreads[:, None], np.float32)
        start = Counts(self.response, gains * one.removed(fit, self.observed), gains, self.device)
        moved = fit - start.levelled(self.observed, one, 8).drive / gains
        sums = xp.sum(xp.where(self.observed, moved, 0.0), axis=1, dtype=xp.float64)
        return np.asarray(to_host(sums) / self.counts)

    def explained(self, fit: Array) -> Values:
        return self._share_removed(self._whole(fit).deviance(self.stopping))
