"""Whether a unit is still the same cell: its PSTH to a repeated clip, compared across days."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage, stats

from encoding.quality.sites import Names, checked_repeats, site_names
from encoding.results import Quantities, Quantity, Result, titled
from streams.clock import Number, exact_rate
from streams.ephys.repeats import Repeats
from streams.ephys.trials import mean_of_repeats
from streams.errors import InputError, listed
from streams.matrices import Values

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_BLOCKS = 20
_CONFIDENCE = 0.99


@dataclass(frozen=True, eq=False, repr=False)
class Fingerprints(Result):
    """Each day's PSTH against the unit's reference day. Arrays are (days, units).

    Attributes
    ----------
    psths : array, (days, frames, units)
        Smoothed, in spikes/s.
    similarity : array
        The correlation of the two PSTHs, corrected for their noise: about 1 for the same cell,
        whatever its gain. `low` and `high` are its one-sided 99% bounds.
    verdict : array of str
        "reference", "same", "changed", "unclear" (too noisy to tell), "unreliable" (no repeatable
        response that day), "silent" or "absent".
    """

    days: list[Any]
    names: list[str]
    rate: float
    psths: Values
    similarity: Values
    low: Values
    high: Values
    verdict: NDArray[np.str_]
    threshold: float

    quantities: ClassVar[Quantities] = {
        **titled(similarity="similarity to the reference day", verdict="verdict"),
        **titled(low="lower bound", high="upper bound"),
        "rate": Quantity("mean rate", "spikes/s"),
    }

    @property
    def same(self) -> NDArray[np.bool_]:
        """(days, units): where a unit can be taken for the cell of its reference day."""
        return np.isin(self.verdict, ("reference", "same"))

    @property
    def flagged(self) -> dict[str, dict[Any, str]]:
        """For each unit that is not the same throughout, those days and their verdicts."""
        return {
            name: {self.days[day]: str(self.verdict[day, at]) for day in np.flatnonzero(~same)}
            for at, (name, same) in enumerate(zip(self.names, self.same.T, strict=True))
            if not same.all()
        }

    @property
    def table(self) -> "pd.DataFrame":
        """One row for each unit and day."""
        import pandas as pd

        columns = {key: getattr(self, key).T.ravel() for key in ("similarity", "low", "high")}
        columns |= {"rate": mean_of_repeats(self.psths.swapaxes(0, 1)).T.ravel()}
        index = pd.MultiIndex.from_product([self.names, self.days], names=["unit", "day"])
        return pd.DataFrame(columns | {"verdict": self.verdict.T.ravel()}, index=index)

    def __repr__(self) -> str:
        units = f"{len(self.names)} units on {len(self.days)} days"
        return f"Fingerprints({units}, {len(self.flagged)} flagged)"

    def plot(self, unit: str | int | None = None) -> "Figure":
        """The PSTHs of the unit of that name, one line a day, and how alike they are.

        By default the first unit that is flagged, or else the first.
        """
        from encoding.quality.identity.figure import draw

        unit = next(iter(self.flagged), self.names[0]) if unit is None else unit
        if str(unit) not in self.names:
            raise InputError(f"there is no unit {str(unit)!r}; there are {listed(self.names)}")
        at = self.names.index(name := str(unit))
        labels = [f"{day}: {self.verdict[row, at]}" for row, day in enumerate(self.days)]
        similarity = np.column_stack([self.low[:, at], self.similarity[:, at], self.high[:, at]])
        psths = self.psths[..., at]
        return draw(name, labels, self.same[:, at], psths, self.rate, similarity, self.threshold)


def compare_days(
    repeats: Mapping[Any, ArrayLike],
    rate: Number | str | None = None,
    *,
    names: Names = None,
    smoothing: float = 0.02,
    threshold: float = 0.75,
) -> Fingerprints:
    """Flag units whose response to a repeated clip is no longer what it first was.

    A unit's reference is the first day on which it responds repeatably. Another day's similarity
    is cov(a, b) / √(P_a P_b), where a and b are the PSTHs and P is a PSTH's variance less the part
    that is noise. Its error comes from leaving out each twentieth of the clip in turn. The unit
    has "changed" if the similarity is surely below `threshold`, and is the "same" if it is at
    least that and surely above zero.

    Parameters
    ----------
    repeats : mapping of arrays by day, in order
        (repeats, frames, units) counts with NaN for gaps, as `Spikes.repeats` gives.
    rate : float
        Frames a second. It and `names` are by default those that `Spikes.repeats` recorded.
    smoothing : float
        The standard deviation of a Gaussian, in seconds.
    """
    if not isinstance(repeats, Mapping) or len(repeats) < 2:
        raise InputError("give the repeats of two or more days, as {day: repeats}")
    recorded_rate, recorded_names = _recorded(repeats)
    if rate is None and recorded_rate is None:
        raise InputError("give `rate`, the clip's frames a second")
    hertz = float(exact_rate(recorded_rate if rate is None else rate))
    if not 0 <= smoothing <= 1:
        raise InputError(f"smoothing is from 0 to 1 s, not {smoothing!r}")
    days, psths, noises = list(repeats), list[Values](), list[Values]()
    for day, counts in repeats.items():
        values = checked_repeats(counts, f"day {day}", "frames")
        if psths and values.shape[1:] != psths[0].shape:
            raise InputError(
                f"day {day} has (frames, units) {values.shape[1:]}, but day {days[0]} has "
                f"{psths[0].shape}; use one clip and the same units, with NaN for what is missing"
            )
        psth, noise = _psth_and_noise(hertz * values, smoothing * hertz)
        psths.append(psth)
        noises.append(noise)
    signal, noise = np.array(psths), np.array(noises)
    if signal.shape[1] < 2 * _BLOCKS:
        raise InputError(f"a clip needs {2 * _BLOCKS} frames or more, not {signal.shape[1]}")
    power, error = _jackknife(_sums(signal, noise, signal, noise), "power")
    reach = stats.t.ppf(_CONFIDENCE, _BLOCKS - 1)
    reliable = power > reach * error
    first = reliable.argmax(axis=0)
    base = [np.take_along_axis(each, first[None, None], axis=0) for each in (signal, noise)]
    similarity, error = _jackknife(_sums(signal, noise, *base), "similarity")
    is_reference = reliable & (np.arange(len(days))[:, None] == first)
    similarity = np.where(is_reference, 1, np.where(reliable, similarity, np.nan))
    low, high = (similarity + side * reach * np.where(is_reference, 0, error) for side in (-1, 1))
    verdicts = {
        "absent": np.isnan(signal).all(axis=1),
        "silent": ~np.nan_to_num(signal).any(axis=1),
        "unreliable": ~reliable,
        "reference": is_reference,
        "changed": high < threshold,
        "same": (similarity >= threshold) & (low > 0),
    }
    verdict = np.select(list(verdicts.values()), list(verdicts), "unclear")
    named = site_names(recorded_names if names is None else names, signal.shape[2])
    return Fingerprints(days, named, hertz, signal, similarity, low, high, verdict, threshold)


def _recorded(repeats: Mapping[Any, ArrayLike]) -> tuple[Any, tuple[str, ...] | None]:
    """The rate and the units' names, where the counts know them. The days must agree."""
    known = [(d, each) for d, each in repeats.items() if isinstance(each, Repeats) and each.names]
    if not known:
        return None, None
    (first_day, first), *others = known
    for day, counts in others:
        if counts.names != first.names:
            raise InputError(
                f"day {day} has the units {listed(counts.names or (), 8)}, but day {first_day} "
                f"has {listed(first.names or (), 8)}; give the days one list of units with "
                'match_units, or with read_spikes(..., units=[...], absent="nan"). If the '
                "columns do match, pass np.asarray(counts)"
            )
    return first.rate, first.names


def _psth_and_noise(rates: Values, width: float) -> tuple[Values, Values]:
    """The mean over repeats, and the variance of that mean, for each frame and unit."""
    present = np.isfinite(rates)
    if width:
        total, weight = (
            ndimage.gaussian_filter1d(each, width, axis=1)
            for each in (np.nan_to_num(rates), present.astype(float))
        )
        rates = total / np.where(present, weight, np.nan)
    psth, count = mean_of_repeats(rates), present.sum(axis=0)
    # A repeat that is higher throughout moves no part of the PSTH against another.
    residuals = rates - psth
    residuals -= mean_of_repeats(residuals.swapaxes(0, 1))[:, None]
    squares = np.nansum(residuals**2, axis=0)
    return psth, squares / np.where(count > 1, count * (count - 1), np.nan)


def _sums(a: Values, a_noise: Values, b: Values, b_noise: Values) -> Values:
    """(6, days, blocks, units) sums over the frames that both days have."""
    both = np.isfinite(a_noise) & np.isfinite(b_noise)
    starts = np.linspace(0, a.shape[1], _BLOCKS, endpoint=False).astype(int)
    terms = (1.0, a, b, a * a - a_noise, b * b - b_noise, a * b)
    return np.array([np.add.reduceat(np.where(both, term, 0), starts, axis=1) for term in terms])


def _jackknife(sums: Values, measure: str) -> tuple[Values, Values]:
    """A measure of the whole clip, and its standard error."""
    whole = sums.sum(axis=2, keepdims=True)
    count, *totals = np.concatenate([whole, whole - sums], axis=2)
    with np.errstate(invalid="ignore", divide="ignore"):
        a, b, aa, bb, ab = totals / count
        if measure == "power":
            # As a share of the PSTH's variance, which a few strong peaks do not make uncertain.
            values = (aa - a * a) / (ab - a * a)
        else:
            values = (ab - a * b) / np.sqrt((aa - a * a) * (bb - b * b))
    return values[:, 0], np.sqrt((_BLOCKS - 1) * values[:, 1:].var(axis=1))
