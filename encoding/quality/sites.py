"""Visual drive, rank reliability and selectivity of recording sites, and which to keep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from encoding.results import Quantities, Quantity, Result, titled
from streams.channels import Channels, Columns
from streams.ephys.trials import mean_of_repeats
from streams.errors import InputError, check_count
from streams.matrices import Values
from streams.sources import spans

if TYPE_CHECKING:
    import pandas as pd

Names = Channels | Sequence[str] | None

_VALUES_AT_ONCE = 2**19


@dataclass(frozen=True, eq=False, repr=False)
class SiteQuality(Result):
    """One value a site, which is NaN where it is not defined."""

    drive: Values
    """d′ of all responses to stimuli against the blank."""
    drive_p: Values
    """Two-sided, by Welch's t-test, so a site that stimuli suppress is driven too."""
    reliability: Values
    selectivity: Values
    verdict: NDArray[np.str_]
    """Either "included", or why not."""
    names: list[str]
    _drive_tested: bool

    quantities: ClassVar[Quantities] = {
        "drive": Quantity("drive", "d′"),
        "drive_p": Quantity("p-value of the drive", scale="p"),
        **titled(reliability="reliability", selectivity="selectivity", verdict="verdict"),
    }

    @property
    def included(self) -> NDArray[np.bool_]:
        return np.asarray(self.verdict == "included")

    @property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._columns(), index=pd.Index(self.names, name="site"))

    def __repr__(self) -> str:
        note = "" if self._drive_tested else "; no blank, so drive was not tested"
        return f"SiteQuality({self.included.sum()} of {len(self.names)} sites included{note})"


def site_quality(
    responses: ArrayLike,
    blank: ArrayLike | None = None,
    *,
    names: Names = None,
    splits: int = 50,
    significance: float = 0.05,
    min_reliability: float = 0.6,
    min_selectivity: float = 1.0,
    random_state: int | None = 0,
) -> SiteQuality:
    """The measures and the inclusion rule of Dapello et al.

    With d′(a, b) = (mean a − mean b) / √((var a + var b) / 2):

    - drive is d′(all trials, blank).
    - reliability is 2ρ / (1 + ρ), where ρ is the rank correlation over stimuli between the means
      of two random halves of the trials, averaged over `splits`.
    - selectivity is d′(best, worst), with the stimuli picked on one half and d′ measured on the
      other, averaged over `splits`.

    Parameters
    ----------
    responses : array, (repeats, stimuli, sites)
        With NaN for missing trials, as `Trials.rates` and `stack_repeats` give.
    blank : array, (..., sites)
        Responses to a blank screen, in the same units. Without it, drive is not tested.
    """
    values = checked_repeats(responses, "responses", "stimuli")
    count = values.shape[2]
    check_count("splits", splits, 1)
    seed = int(np.random.default_rng(random_state).integers(2**63))
    drive, p_values, reliability, selectivity = np.full((4, count), np.nan)
    for first, last in spans(0, count, max(1, _VALUES_AT_ONCE // values[..., 0].size)):
        some = values[..., first:last]
        reliability[first:last], selectivity[first:last] = _split_measures(some, splits, seed)
    trials = values.reshape(-1, count)
    if blank is not None:
        drive, p_values = _drive(trials, blank)
    variance = _statistics(trials)[1]
    failures = {
        "no trials": np.isnan(trials).all(axis=0),
        "silent": ~np.nan_to_num(trials).any(axis=0),
        "constant": variance == 0,
        "too few trials": (np.isfinite(values).sum(axis=0) >= 3).sum(axis=0) < 2,
        "not driven": (blank is not None) & ~(p_values < significance),
        "unreliable": ~(reliability > min_reliability),
        "unselective": ~(selectivity > min_selectivity),
    }
    verdict = np.select(list(failures.values()), list(failures), "included")
    named = site_names(names, count)
    return SiteQuality(drive, p_values, reliability, selectivity, verdict, named, blank is not None)


def checked_repeats(repeats: ArrayLike, what: str, middle: str) -> Values:
    """(repeats, `middle`, sites) as floats, with NaN for what is missing."""
    values = np.ma.filled(np.ma.asarray(repeats, np.float64), np.nan)
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim != 3 or min(values.shape[:2]) < 2 or not values.size:
        raise InputError(
            f"{what} must have shape (repeats, {middle}, sites), with at least two repeats and "
            f"two {middle}, not {values.shape}"
        )
    if np.isinf(values).any():
        raise InputError(f"{what} has infinite values; use NaN for what is missing")
    return np.asarray(values)


def site_names(names: Names, count: int) -> list[str]:
    known = Columns(count, {}) if names is None else names
    if len(known) != count:
        raise InputError(f"there are {count} sites along the last axis, but {len(known)} names")
    if isinstance(known, Channels):
        return list(map(str, known.describe().get("name", range(count))))
    return list(map(str, known))


def halves(present: NDArray[np.bool_], splits: int, seed: int) -> Iterator[NDArray[np.bool_]]:
    """Random halves, rounded down, of each stimulus's trials. No site affects another's."""
    generator = np.random.default_rng(seed)
    half = present.sum(axis=0) // 2
    for _ in range(splits):
        order = generator.random(present.shape[:2]).argsort(axis=0)[..., None]
        shuffled = np.take_along_axis(present, order, axis=0)
        chosen = np.empty_like(present)
        np.put_along_axis(chosen, order, shuffled & (shuffled.cumsum(axis=0) <= half), axis=0)
        yield chosen


def _split_measures(values: Values, splits: int, seed: int) -> tuple[Values, Values]:
    present, sites = np.isfinite(values), np.arange(values.shape[2])
    # Measuring d′ takes two trials, and picking the stimulus one more.
    paired, enough = present.sum(axis=0) >= 2, present.sum(axis=0) >= 3
    correlations, separations = [], []
    shuffler = np.random.default_rng(seed + 1)
    for chosen in halves(present, splits, seed):
        others = np.where(chosen, np.nan, values)
        means = [mean_of_repeats(np.where(chosen, values, np.nan)), mean_of_repeats(others)]
        # Equal counts must tie, though their rates were summed in another order.
        picking, testing = (np.where(paired, mean, np.nan).astype(np.float32) for mean in means)
        correlations.append(_rank_correlation(picking, testing))
        order = shuffler.permutation(values.shape[1])  # ties go to any of the stimuli
        best = order[np.where(enough, picking, -np.inf)[order].argmax(axis=0)]
        worst = order[np.where(enough, picking, np.inf)[order].argmin(axis=0)]
        separation = _d_prime(others[:, best, sites], others[:, worst, sites])
        separations.append(np.where(enough.sum(axis=0) >= 2, separation, np.nan))
    rho, found = mean_of_repeats(np.array(correlations)), np.array(separations)
    # A few counts can all be equal by chance. Only a noiseless site is infinitely selective.
    selectivity = mean_of_repeats(np.where(np.isinf(found), np.nan, found))
    with np.errstate(divide="ignore"):
        return 2 * rho / (1 + rho), np.where((found == np.inf).all(axis=0), np.inf, selectivity)


def _rank_correlation(first: NDArray[Any], second: NDArray[Any]) -> Values:
    missing = np.isnan(first)
    ranks = [stats.rankdata(np.where(missing, np.inf, each), axis=0) for each in (first, second)]
    middle = ((~missing).sum(axis=0) + 1) / 2
    x, y = (np.where(missing, 0, each - middle) for each in ranks)
    with np.errstate(invalid="ignore"):
        return np.asarray((x * y).sum(axis=0) / np.sqrt((x**2).sum(axis=0) * (y**2).sum(axis=0)))


def _statistics(trials: Values) -> tuple[Values, Values, NDArray[np.intp]]:
    """The mean, the unbiased variance and the number of the trials that are there."""
    count, mean = np.isfinite(trials).sum(axis=0), mean_of_repeats(trials)
    squares = np.nansum((trials - mean) ** 2, axis=0)
    squares[squares < 1e-24 * count * mean**2] = 0  # only the mean's rounding
    return mean, squares / np.where(count > 1, count - 1, np.nan), count


def _d_prime(first: Values, second: Values) -> Values:
    (high, high_variance, _), (low, low_variance, _) = _statistics(first), _statistics(second)
    with np.errstate(invalid="ignore", divide="ignore"):
        separation = (high - low) / np.sqrt((high_variance + low_variance) / 2)
    return np.where(np.isclose(high, low, rtol=1e-12, atol=0), 0, separation)


def _drive(trials: Values, blank: ArrayLike) -> tuple[Values, Values]:
    rest = np.ma.filled(np.ma.asarray(blank, np.float64), np.nan)
    rest = rest.reshape(-1, 1) if trials.shape[1] == 1 else rest
    if rest.ndim < 2 or rest.shape[-1] != trials.shape[1] or np.isinf(rest).any():
        raise InputError(
            f"blank must hold finite single trials, of shape (trials, {trials.shape[1]} sites), "
            f"not {rest.shape}"
        )
    rest = rest.reshape(-1, trials.shape[1])
    (mean, variance, count), (level, spread, blanks) = _statistics(trials), _statistics(rest)
    with np.errstate(invalid="ignore", divide="ignore"):
        test = stats.ttest_ind_from_stats(
            mean, np.sqrt(variance), count, level, np.sqrt(spread), blanks, equal_var=False
        )
    return _d_prime(trials, rest), np.asarray(test.pvalue)
