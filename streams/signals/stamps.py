"""From samples with their own time stamps to an even clock."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streams.clock import Clock, Number, exact, exact_rate
from streams.compute.devices import to_host
from streams.errors import InputError, first_true
from streams.signals.bins import Bins, EvenBins
from streams.signals.retimed import Retimed
from streams.sources import Source

# In usual steps between stamps. A tracker that drops a frame or two has not lost the animal.
_LONGEST_STEP = 5
# A stamp that is far from the rest must not make a clock too long to hold.
_MOST_SAMPLES = 2**31


def on_even_clock(
    values: Source, times: ArrayLike, rate: Number | str | None, max_gap: float | None
) -> tuple[Retimed, Clock]:
    """Each of the `values` holds from its time to the next, unless that is `max_gap` away."""
    stamps = _checked(times, values)
    steps = np.diff(stamps)
    usual = float(np.median(steps[steps > 0]))
    regular = steps[np.abs(steps - usual) < usual / 2]
    period = float(regular.mean()) if len(regular) else usual
    if max_gap is not None and not max_gap > 0:
        raise InputError(f"max_gap must be seconds above 0, not {max_gap!r}")
    longest = _LONGEST_STEP * period if max_gap is None else max(max_gap, 1.5 * period)
    stops = np.r_[np.where(steps > longest, stamps[:-1] + period, stamps[1:]), stamps[-1] + period]
    own = Fraction(1 / period).limit_denominator(math.ceil(2000 * max(1, period)))
    hertz, first = own if rate is None else exact_rate(rate), exact(float(stamps[0]))
    length = math.floor((stops[-1] - stamps[0]) * hertz + 1e-3)
    if not 0 < length < _MOST_SAMPLES:
        raise InputError(
            f"{values.name}: times from {stamps[0]:g} to {stamps[-1]:g} s make {length:,} samples "
            f"at {float(hertz):g} Hz; check the first and last of them, and the rate"
        )
    clock = Clock(hertz, first, length)
    return Retimed(values, Bins(stamps, stops), EvenBins(clock)), clock


def _checked(times: ArrayLike, values: Source) -> NDArray[np.float64]:
    given: NDArray[Any] = to_host(times)
    name, count = values.name, values.shape[0]
    if given.dtype.kind not in "iuf":
        raise InputError(f"{name}: times must be numbers of seconds, not {given.dtype}")
    if given.size != count or max(given.shape, default=0) != count:
        raise InputError(
            f"{name} has {count} samples, but its times have shape {given.shape}; give one time "
            "for each row"
        )
    stamps = given.astype(np.float64).ravel()
    if (at := first_true(~np.isfinite(stamps))) is not None:
        raise InputError(f"{name}: sample {at} has the time {stamps[at]}; leave that sample out")
    if (at := first_true(np.diff(stamps) < 0)) is not None:
        raise InputError(
            f"{name}: sample {at + 1} is at {stamps[at + 1]:g} s, before sample {at} at "
            f"{stamps[at]:g} s; sort the samples, or split them where the clock started again"
        )
    if 2 * np.count_nonzero(np.diff(stamps)) < count:
        raise InputError(
            f"{name}: most of its {count} times are equal to the one before; give times that "
            "rise, with all their digits"
        )
    return stamps
