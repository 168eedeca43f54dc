"""Whether a response and a prediction are large at the same times.

Chance agreement is gathered where both are large: Var Σ y·ŷ = Σ E[y² ŷ²], for independent samples.
Shuffles and spectra take that to be Σ y² · Σ ŷ² / n. It is more if both vary most while a stimulus
is on, or if a rare spike happens to meet a rare event. And where the two happen never to meet, the
data show far less variance than there is, and a bootstrap sees none of it.

A meeting is a sample at which both are large. Sparse series are also skewed: their agreement is a
count of meetings, with the tail of a count.

Slow signals overlap on their own time scale, so sums of 4, 16 and 64 samples are compared as well.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammainc

from streams.compute.algebra import column_dots
from streams.compute.devices import Array, Device
from streams.matrices import Values

_SCALES = 4
_FEWEST_SUMS = 8
_POWERS = np.array([0, 2, 2, 2, 4, 3, 3, 4, 4, 8])
# A departure of fewer standard errors than this is taken for luck, and larger ones are shrunk.
_LUCK = 1.5
# Variance counts as unseen only beyond this multiple of what the data show: the bootstrap still
# covers while it sees two thirds of the expected Σ z².
_SEEN_ENOUGH = 1.5
# From this many meetings on, their Poisson count is as good as Gaussian.
_MANY_MEETINGS = 1000


def overlap_sums(measured: Array, predicted: Array, device: Device, skew: bool = False) -> Array:
    """n, Σ y², Σ ŷ², Σ yŷ and Σ y²ŷ² and, with `skew`, Σ y³, Σ ŷ³, Σ y⁴, Σ ŷ⁴ and Σ y⁴ŷ⁴.

    They are (10, scales, channels), from (samples, channels), and add over the pieces of a series.
    On the coarser scales, y is a sum of m samples over √m.
    """
    sums = device.zeros((10, _SCALES, measured.shape[1]), np.float64)
    y, p = measured, predicted
    for scale in range(_SCALES):
        if measured.shape[0] // 4**scale < (_FEWEST_SUMS if skew else 1):
            break
        if scale:
            y, p = (_in_pairs(_in_pairs(each)) for each in (y, p))
        z = y * p
        pairs = [(y, y), (p, p), (y, p), (z, z)]
        if skew:
            yy, pp, zz = y * y, p * p, z * z
            pairs += [(yy, y), (pp, p), (yy, yy), (pp, pp), (zz, zz)]
        sums[0, scale, :] = float(y.shape[0])
        for row, pair in enumerate(pairs, 1):
            sums[row, scale, :] = column_dots(*pair, device)
    sums *= device.put(0.5 ** np.outer(_POWERS, np.arange(_SCALES))[:, :, None])
    return sums


def _in_pairs(values: Array) -> Array:
    return values[:-1:2, :] + values[1::2, :]


def ratio(above: Any, below: Any) -> Values:
    """Zero where there is nothing to divide by."""
    return np.asarray(above / np.where(below > 0, below, np.inf))


@dataclass(frozen=True)
class Overlap:
    """Sums over time of powers of z = y·ŷ, each (scales, channels). Independent series' add.

    Attributes
    ----------
    total, seen : Σ z and Σ z².
    correlated : What `seen` owes to the correlation itself, in Gaussian series.
    expected, third, fourth : Σ z², Σ z³ and Σ z⁴, on average over all pairings of the samples.
    luck : The variance of `seen` − `expected` for steady Gaussian series.
    doubt : Σ z⁴, the variance of `seen` if it comes from a few meetings.
    """

    total: Values
    seen: Values
    correlated: Values
    expected: Values
    third: Values
    fourth: Values
    luck: Values
    doubt: Values

    @classmethod
    def of(cls, sums: Values) -> "Overlap":
        count, yy, pp, total, seen, y3, p3, y4, p4, z4 = sums * (sums[0] >= _FEWEST_SUMS)
        count = np.maximum(count, 1)
        expected, correlated = yy * pp / count, 2 * total**2 / count
        # Smooth series hold fewer independent values, which shows as more on the coarser scales.
        luck = 4 * expected * np.maximum.accumulate(expected[::-1])[::-1] / count
        return cls(total, seen, correlated, expected, y3 * p3 / count, y4 * p4 / count, luck, z4)

    @classmethod
    def of_nothing(cls, width: int) -> "Overlap":
        return cls.of(np.zeros((10, _SCALES, width)))

    def __add__(self, other: "Overlap") -> "Overlap":
        return Overlap(*(mine + vars(other)[name] for name, mine in vars(self).items()))

    @property
    def _counted(self) -> Values:
        """How far Σ z is a count: 1 if all meetings add the same, and 0 if as many take away."""
        return ratio(self.third.clip(0) ** 2, self.expected * self.fourth).clip(max=1)

    def inflation(self) -> Values:
        """How many times as much Σ y·ŷ varies as it would for steady series. At least 1."""
        # Meetings that raise Σ z raise Σ z² too. `tail` allows for that part, so it is left out.
        owed = ratio(self.third.clip(0), self.expected) * self.total.clip(0)
        luck = np.maximum(self.luck, self.doubt * self._counted)
        excess = _beyond(luck, self.seen - self.expected - self.correlated - owed)
        return 1 + ratio(excess, self.expected.max(axis=0))

    def tail(self, observed: Values, variance: Values) -> Values:
        """The chance of so high a Σ y·ŷ, as a Poisson count of this `variance` and the data's skew.

        It is zero where that says nothing new: with many meetings, or no skew to the right.
        """
        most = self.expected.max(axis=0)
        size = ratio(self.third.max(axis=0).clip(0) * variance, most**2)
        meetings = ratio(variance, size**2)
        # Meetings of one size tie with the observed count. Those of many sizes do so half the time.
        count = meetings + ratio(observed, size) + (1 - self._counted[0]) / 2
        few = (meetings > 0) & (meetings < _MANY_MEETINGS) & (observed > 0)
        return np.asarray(gammainc(np.where(few, count, 1), meetings * few))

    def unseen(self) -> Values:
        """The variance of Σ y·ŷ that lies in meetings which could have happened, but did not."""
        return _beyond(self.luck, self.expected - _SEEN_ENOUGH * self.seen)


def _beyond(luck: Values, difference: Values) -> Values:
    """The largest difference on any scale, shrunk by the non-negative garrote."""
    return np.asarray((difference - _LUCK**2 * ratio(luck, difference)).max(axis=0).clip(0))
