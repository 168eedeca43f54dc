"""Exact time. Rates and starts are fractions, so that nothing drifts in hours."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError

Number = float | int | Fraction


def exact(value: Number | str, what: str = "a time") -> Fraction:
    """The simplest fraction that a number stands for: 0.1 is 1/10, and `1 / 1.5` is 2/3."""
    try:
        if isinstance(value, Fraction | int | str):
            return Fraction(value)
        rounded = Fraction(float(value))
    except (TypeError, ValueError, OverflowError, ZeroDivisionError):
        raise InputError(f"{what} must be a finite number, not {value!r}") from None
    precision = 2e-7 if np.asarray(value).dtype == np.float32 else 1e-15
    for digits in range(1, 16):
        simple = rounded.limit_denominator(10**digits)
        if abs(simple - rounded) <= precision * abs(rounded):
            return simple
    return rounded


def exact_rate(rate: Number | str) -> Fraction:
    """A positive rate in Hz, as a fraction. Text such as "30000/1001" works too."""
    value = exact(rate, "a rate")
    if value <= 0:
        raise InputError(f"a rate must be above 0 Hz, not {rate!r}")
    return value


@dataclass(frozen=True)
class Clock:
    """`length` samples, of which sample k covers [start + k / rate, start + (k + 1) / rate)."""

    rate: Fraction
    start: Fraction
    length: int

    @classmethod
    def covering(cls, start: Fraction, stop: Fraction, rate: Fraction) -> "Clock":
        """The samples from `start` of which at least half lies before `stop`."""
        return cls(rate, start, max(0, math.floor((stop - start) * rate + Fraction(1, 2))))

    @property
    def duration(self) -> Fraction:
        return self.length / self.rate

    @property
    def stop(self) -> Fraction:
        return self.start + self.duration

    @property
    def times(self) -> NDArray[np.float64]:
        """When each sample begins, in seconds."""
        return float(self.start) + np.arange(self.length) / float(self.rate)
