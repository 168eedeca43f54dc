"""What boosting minimises: the squared error, or the Poisson deviance of counts.

A `Loss` holds some targets' responses, and judges sums of networks against them. What such a sum
has `Left` to fit is what one descent works on. Series are (targets, samples), on the device, and
networks predict in units of each target's `spread`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from encoding.solvers.volterra.nuisance import Baselines, Nuisance, inner
from encoding.solvers.volterra.samples import Samples
from streams.compute.devices import Array, Device, rows_of, to_host
from streams.matrices import Indices, Values


class Left(ABC):
    """What is left to fit, scaled so that a constant has slopes of about unit variance."""

    is_linear = False
    """Whether a baseline only shifts the `slopes`."""

    @abstractmethod
    def of_samples(self, pick: Callable[[Array], Array]) -> Self:
        """With `pick` applied to each of its series."""

    @abstractmethod
    def of_targets(self, chosen: Array) -> Self: ...

    @abstractmethod
    def slopes(self, values: Array) -> Array:
        """The loss's derivative at each sample, where a network gives these `values`."""

    @abstractmethod
    def total(
        self, values: Array | None, used: Array, baselines: Baselines, shares: Array
    ) -> Array:
        """Each target's loss on the samples that are `used`, with the best baselines for them."""


class LineSearch(NamedTuple):
    """A line search along each target's network, and what the stopping set says of it."""

    steps: Values
    before: Values
    after: Values
    """The loss without the step, and with it."""
    evidence: Values
    """Standard errors by which the network matches what was left."""


class Loss(ABC):
    """For the series in `response`, which are float64, where they are `observed`.

    Attributes
    ----------
    counts, trained, held : Each target's samples: all, those for training, and the stopping set's.
    total : Its loss on the stopping set, if it is predicted by its baselines alone.
    """

    spreads: Values
    total: Values
    response: Array

    def __init__(self, samples: Samples, nuisance: Nuisance, response: Array, observed: Array):
        self.samples, self.nuisance, self.device = samples, nuisance, samples.device
        xp = self.device.xp
        self.observed, self.stopping = observed, observed & samples.stopping
        masks = observed, observed & samples.training, self.stopping
        self.counts, self.trained, self.held, self.squares = self._on_host(
            *(xp.sum(xp.astype(each, xp.float32), axis=1, dtype=xp.float64) for each in masks),
            xp.vecdot(response, response),
        )

    @abstractmethod
    def left(self, fit: Array, active: Indices) -> Left:
        """Of the `active` targets, beyond the series in `fit`."""

    @abstractmethod
    def search(
        self, left: Left, values: Array, active: Indices, sampled: Array, rate: float
    ) -> LineSearch:
        """`rate` times the best step along `values` on the `sampled` samples. It uses up `left`."""

    @abstractmethod
    def share_of(self, change: Array, fit: Array) -> Values:
        """From 0 to 1, how much of a `change` to `fit` the stopping set bears out."""

    @abstractmethod
    def levels(self, fit: Array) -> Values:
        """What to take from `fit`, for one baseline to suit all the runs."""

    @abstractmethod
    def explained(self, fit: Array) -> Values:
        """The share of the `total` that `fit` removes."""

    def _dot(self, a: Array, b: Array) -> Array:
        return inner(a, b, self.device)

    def _on_host(self, *columns: Array) -> Values:
        """For one wait."""
        return to_host(self.device.xp.stack(columns))

    def _evidence(self, match: Values, left: Values, size: Values, active: Indices) -> Values:
        chance = np.sqrt(left * size / np.maximum(self.held[active], 1))
        return np.asarray(np.abs(match) / np.where(chance > 0, chance, np.inf))

    def _share_removed(self, loss: Array) -> Values:
        return np.asarray(1 - to_host(loss) / np.where(self.total > 0, self.total, np.nan))


@dataclass(frozen=True, eq=False)
class Residuals(Left):
    """The residuals are `values` times each target's `spreads`."""

    values: Array
    spreads: Array
    device: Device

    is_linear = True

    def of_samples(self, pick: Callable[[Array], Array]) -> "Residuals":
        return Residuals(pick(self.values), self.spreads, self.device)

    def of_targets(self, chosen: Array) -> "Residuals":
        return self.of_samples(lambda values: self.device.xp.take(values, chosen, axis=0))

    def slopes(self, values: Array) -> Array:
        return values - self.values

    def total(
        self, values: Array | None, used: Array, baselines: Baselines, shares: Array
    ) -> Array:
        errors = self.values if values is None else self.values - values
        errors = baselines.removed(errors, used, shares)
        return inner(errors, errors, self.device)


class SquaredLoss(Loss):
    """For responses that come cleaned, and about their baselines."""

    def __init__(self, samples: Samples, nuisance: Nuisance, response: Array, observed: Array):
        super().__init__(samples, nuisance, response, observed)
        self.spreads = np.where(self.squares > 0, np.sqrt(self.squares / self.counts), 1)
        xp = self.device.xp
        self.response = xp.astype(response / self.device.put(self.spreads[:, None]), xp.float32)
        self.total = to_host(self._dot(left := self._held(self.response), left))

    def _held(self, values: Array) -> Array:
        """Series cleaned, and zero outside the stopping set."""
        cleaned = self.nuisance.removed(values, self.observed)
        return self.device.xp.where(self.stopping, cleaned, 0.0)

    def left(self, fit: Array, active: Indices) -> Residuals:
        device, xp = self.device, self.device.xp
        residuals = rows_of(self.response - fit, active, device)
        residuals = self.nuisance.removed(residuals, rows_of(self.observed, active, device))
        # At unit variance, every round is the same problem to the learner.
        spreads = xp.sqrt(self._dot(residuals, residuals) / device.put(self.counts[active]))
        spreads = xp.astype(xp.where(spreads > 0, spreads, 1.0), xp.float32)[:, None]
        residuals /= spreads
        return Residuals(residuals, spreads, device)

    def search(
        self, left: Left, values: Array, active: Indices, sampled: Array, rate: float
    ) -> LineSearch:
        assert isinstance(left, Residuals)
        xp, stopping, residuals = self.device.xp, self.samples.stopping, left.values
        residuals *= left.spreads
        offered = self.nuisance.removed(values, rows_of(self.observed, active, self.device))
        seen = xp.where(sampled, offered, 0.0)
        power, steps = self._dot(seen, seen), self._dot(seen, residuals)
        del seen
        steps *= rate / xp.where(power > 0, power, xp.inf)
        offered, held = xp.where(stopping, offered, 0.0), xp.where(stopping, residuals, 0.0)
        sums = self._dot(held, held), self._dot(offered, offered), self._dot(held, offered)
        held -= xp.astype(steps, xp.float32)[:, None] * offered
        steps, before, size, match, after = self._on_host(steps, *sums, self._dot(held, held))
        return LineSearch(steps, before, after, self._evidence(match, before, size, active))

    def share_of(self, change: Array, fit: Array) -> Values:
        left, offered = self._held(self.response - fit), self._held(change)
        match, size = self._on_host(self._dot(left, offered), self._dot(offered, offered))
        return np.asarray(np.clip(match / np.where(size > 0, size, 1), 0, 1))

    def levels(self, fit: Array) -> Values:
        xp = self.device.xp
        sums = xp.sum(xp.where(self.observed, fit, 0.0), axis=1, dtype=xp.float64)
        return np.asarray(to_host(sums) / self.counts)

    def explained(self, fit: Array) -> Values:
        return self._share_removed(self._dot(left := self._held(self.response - fit), left))
