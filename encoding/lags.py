"""How far back in time a response looks, in seconds."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.features.bases.functions import Shape, check_family, over_lags
from streams.clock import exact
from streams.errors import InputError
from streams.storage.records import storable

MOST_LAGS = 10_000
# Rates are often typed with few digits, and 29.97 Hz must not lose the lag at 1.001 s.
_SLACK = Fraction(1, 10_000)
# The share of the weights' covariance left to plain ridge, so that data can overrule the rest.
_UNSTRUCTURED = 0.02


@storable("lags")
@dataclass(frozen=True)
class Lags:
    """A weight for every whole number of response samples from `first` to `last` seconds.

    Both ends are included. A positive lag has the stimulus before the response.

    Parameters
    ----------
    smoothness : float
        Expect that weights this many seconds apart are alike (Tikhonov regularisation).
    haemodynamic : bool
        Expect that the weights follow a haemodynamic response of some delay and width.

    Examples
    --------
    >>> Lags(2, 8).samples(Fraction(2, 5))
    range(1, 4)
    """

    first: float
    last: float
    smoothness: float = 0.0
    haemodynamic: bool = False

    def __post_init__(self) -> None:
        if exact(self.first, "a lag") > exact(self.last, "a lag"):
            raise InputError(
                f"lags run from the earlier to the later, not {self.first} to {self.last}"
            )
        if exact(self.smoothness, "smoothness") < 0 or (self.smoothness and self.haemodynamic):
            raise InputError("give lags a smoothness of 0 s or more, or haemodynamic=True")

    def samples(self, rate: Fraction) -> range:
        first, last = exact(self.first) * rate, exact(self.last) * rate
        lags = range(math.ceil(first - _SLACK), math.floor(last + _SLACK) + 1)
        if not 0 < len(lags) <= MOST_LAGS:
            raise InputError(
                f"lags from {self.first:g} to {self.last:g} s hold {len(lags):,} samples of a "
                f"response sampled every {float(1 / rate):g} s, and must hold 1 to {MOST_LAGS:,}; "
                "lags are in seconds"
            )
        return lags

    def basis(self, rate: Fraction) -> NDArray[np.float64] | None:
        """B, (lags, terms), such that ridge on the terms expects weights of covariance B Bᵀ."""
        times = np.array(self.samples(rate)) / float(rate)
        if self.smoothness:
            covariance = np.exp(-0.5 * ((times[:, None] - times) / self.smoothness) ** 2)
        elif self.haemodynamic:
            shapes = [_response(times, d, w) for d in (4, 5, 6, 7, 8) for w in (0.7, 1.0, 1.4)]
            covariance = np.transpose(shapes) @ np.array(shapes)
            if not covariance.any():
                raise InputError("haemodynamic=True needs lags above 0 s")
        else:
            return None
        covariance = covariance / covariance.diagonal().mean() + _UNSTRUCTURED * np.eye(len(times))
        return np.asarray(np.linalg.cholesky(covariance), np.float64)


def lags_in_samples(first: int, last: int, rate: Fraction) -> Lags:
    """The lags from `first` to `last` samples of a response."""
    return Lags(float(first / rate), float(last / rate))


@storable("lag basis")
@dataclass(frozen=True)
class LagBasis:
    """`n` smooth functions of the lag, from `first` to `last` seconds, with a weight for each.

    A long filter then takes few weights. `model.weights()` still gives it lag by lag.

    Parameters
    ----------
    shape : {"log_cosine", "raised_cosine", "spline", "circular"}
        Log cosines are narrow at `first` and wide at `last`. The others are evenly spaced.

    Examples
    --------
    >>> LagBasis(0, 0.2, n=6).basis(Fraction(100)).shape
    (21, 6)
    """

    first: float
    last: float
    n: int = 8
    shape: Shape = "log_cosine"

    def __post_init__(self) -> None:
        Lags(self.first, self.last)  # checks them
        check_family(self.shape, self.n)

    def samples(self, rate: Fraction) -> range:
        return Lags(self.first, self.last).samples(rate)

    def basis(self, rate: Fraction) -> NDArray[np.float64]:
        """(lags, terms). With no more lags than `n`, each lag is a term."""
        return over_lags(self.shape, self.n, len(self.samples(rate)))


@storable("hrf")
@dataclass(frozen=True)
class HRF:
    """A haemodynamic basis: the double-gamma response, and how it changes with delay and width.

    It has `1 + derivatives` weights a feature, however short the repetition time.
    """

    derivatives: int = 2
    length: float = 30.0

    def __post_init__(self) -> None:
        if self.derivatives not in (0, 1, 2) or not self.length >= 10:
            raise InputError("an HRF takes 0, 1 or 2 derivatives, and a length of at least 10 s")

    def samples(self, rate: Fraction) -> range:
        return Lags(0, self.length).samples(rate)

    def basis(self, rate: Fraction) -> NDArray[np.float64]:
        """(lags, terms). The derivatives keep their natural, smaller size, and so shrink sooner."""
        times = np.array(self.samples(rate)) / float(rate)
        canonical = _response(times, 6, 1)
        delay = (_response(times, 7, 1) - _response(times, 5, 1)) / 2
        width = _response(times, 6, 1.25) - _response(times, 6, 0.75)
        terms = np.column_stack([canonical, delay, width][: 1 + self.derivatives])
        if not canonical.any():
            raise InputError(
                f"a response sampled every {float(1 / rate):g} s is too slow for an HRF"
            )
        return np.asarray(terms / np.linalg.norm(canonical))


def _response(times: NDArray[Any], delay: float, width: float) -> NDArray[np.float64]:
    """A gamma density of mean `delay`, less a sixth of one of mean 16 s."""

    from scipy.special import gammaln, xlogy

    def density(mean: float, scale: float) -> Any:
        x, shape = np.maximum(times, 0) / scale, mean / scale
        return np.exp(xlogy(shape - 1, x) - x - gammaln(shape)) / scale

    return np.asarray(density(delay, width) - density(16, 1) / 6)


Delays = Lags | LagBasis | HRF
