"""How counts scatter about their expected value, and reading counts for a fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from streams.errors import InputError
from streams.matrices import Flags, Indices, Values
from streams.storage.records import storable

NoiseName = Literal["poisson", "bernoulli", "negative_binomial"]

# Predictions are stored in float32, which rounds a probability closer than this to one.
_MOST_PROBABLE = 1 - 2.0**-24
_LEAST_EXPECTED = float(np.finfo(np.float32).tiny)


@storable("count noise")
@dataclass(frozen=True, eq=False)
class CountNoise:
    """The distribution of a count y whose mean is μ. Arrays are (samples, channels).

    Attributes
    ----------
    dispersion : For the negative binomial, each channel's φ in Var y = μ + φ μ².
    """

    name: NoiseName = "poisson"
    dispersion: Values | None = None

    @classmethod
    def typical(cls, noises: Sequence["CountNoise | None"]) -> "CountNoise | None":
        """Of several fits to the same channels: with the median of their dispersions."""
        if not (own := [each for each in noises if each is not None]):
            return None
        known = [each.dispersion for each in own if each.dispersion is not None]
        return cls(own[0].name, np.median(known, axis=0) if known else None)

    def of_channels(self, channels: Any) -> "CountNoise":
        if self.dispersion is None:
            return self
        return replace(self, dispersion=self.dispersion[channels])

    def log_likelihood(self, counts: NDArray[Any], expected: NDArray[Any]) -> Values:
        """Of each count, in nats, less the `constant` that does not depend on what is expected."""
        expected = np.maximum(expected, _LEAST_EXPECTED, dtype=np.float64)
        if self.name == "bernoulli":
            expected = np.minimum(expected, _MOST_PROBABLE)
            return np.log(np.where(counts > 0, expected, 1 - expected))
        if (phi := self.dispersion) is None:
            return counts * np.log(expected) - expected
        return counts * np.log(expected) - (counts + 1 / phi) * np.log1p(phi * expected)

    def constant(self, counts: NDArray[Any]) -> Values:
        """The rest of each count's log-likelihood. It is zero for counts of 0 and 1."""
        from scipy.special import gammaln

        terms, many = np.zeros(counts.shape), counts > 1
        y = counts[many].astype(np.float64)
        found = -gammaln(y + 1)
        if self.dispersion is not None:
            shape = 1 / np.broadcast_to(self.dispersion, counts.shape)[many]
            found += gammaln(y + shape) - gammaln(shape) - y * np.log(shape)
        terms[many] = found
        return terms

    def draw(self, expected: NDArray[Any], generator: np.random.Generator) -> NDArray[Any]:
        if self.name == "bernoulli":
            return generator.random(expected.shape) < expected
        if (phi := self.dispersion) is not None:
            expected = generator.gamma(1 / phi, phi * expected)
        return generator.poisson(expected)

    def check(self, counts: NDArray[Any], name: str, start: int, channels: Any) -> None:
        """Refuse values that it cannot give. They begin at sample `start` of the run `name`."""
        wrong = counts < 0
        if counts.dtype.kind == "f":
            wrong |= counts != np.rint(counts)
        if self.name == "bernoulli":
            wrong |= counts > 1
        if not wrong.any():
            return
        row, column = np.argwhere(wrong)[0]
        value = float(counts[row, column])
        cause = (
            "Bernoulli noise allows one spike a bin; use shorter bins, or Poisson noise"
            if value > 1 and value.is_integer()
            else "counts are whole numbers, 0 or more. Give the spikes in each bin of each trial, "
            "not rates, means over trials or z-scores"
        )
        found = f"channel {channels[column]} is {value:.8g} at sample {start + row}"
        raise InputError(f"{name}: {found}, but {cause}")


def refuse_cleaned(name: str, nuisance: Any, standardize: bool) -> None:
    """Counts with drift or confounds taken out, or in other units, are no longer counts."""
    if nuisance is not None or standardize:
        raise InputError(
            f"{name}: a model of counts needs them as they were recorded, so drift and confounds "
            "cannot be removed nor the counts standardised. Leave out `cleaning` or pass "
            'Cleaning(None, "day", False), and give confounds as a feature space'
        )


def read_counts(
    design: LazyDesign,
    run: int,
    start: int,
    stop: int,
    which: slice | Indices = slice(None),
    noise: CountNoise | None = None,
) -> tuple[NDArray[Any], Flags]:
    """Y as it was recorded, and which of it is observed, both (samples, targets) on the host.

    What is not observed is zero. With `noise`, values that it cannot give are refused.
    """
    recording, channels = design.recordings[run], np.flatnonzero(design.faults == 0)[which]
    response = recording.response
    refuse_cleaned(recording.name, response.nuisance, response.standardize)
    assert response.values is not None
    counts = np.asarray(response.values[start:stop, int(channels[0]) : int(channels[-1]) + 1])
    if len(channels) < counts.shape[1]:
        counts = counts[:, channels - channels[0]]
    observed = design.observed(run, start, stop, which)
    if not observed.all():
        counts = np.where(observed, counts, 0)
    if noise is not None:
        noise.check(counts, recording.name, start, channels)
    return counts, observed
