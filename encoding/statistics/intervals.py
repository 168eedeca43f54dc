"""Intervals for held-out scores, and paired comparisons of two models."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from encoding.results import STANDARD, Quantities, Result, of_space, standard, titled
from encoding.scores import Paired, scoring_on
from encoding.statistics.block_sums import BlockSums
from encoding.statistics.held_out import HeldOutPairs, Predictor, Runs, q_values
from encoding.statistics.resampling import Draws, Estimate, Spread, left_out
from encoding.statistics.validation import CrossValidation
from streams.channels import Channels
from streams.compute.devices import HOST, Array, Device
from streams.compute.memory import memory_budget
from streams.compute.spool import spooled
from streams.errors import InputError
from streams.matrices import Values

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, eq=False)
class Intervals(Result):
    """Each channel's scores with their confidence limits, and the same for their means."""

    r: Values
    r_low: Values
    r_high: Values
    r2: Values
    r2_low: Values
    r2_high: Values
    mean_r: Estimate
    mean_r2: Estimate
    channels: Channels
    confidence: float
    n_left_out: int = 0
    """The samples that were not scored, as they show what a model was trained on."""

    quantities: ClassVar[Quantities] = standard("r", "r_low", "r_high", "r2", "r2_low", "r2_high")

    def __repr__(self) -> str:
        means = f"mean r {self.mean_r}, mean R² {self.mean_r2}"
        return f"Intervals({self.confidence:.0%}: {means}{left_out(self.n_left_out)})"


@dataclass(frozen=True, eq=False)
class Comparison(Result):
    """The first model's score less the second's, for each channel and as their `mean`.

    `p` is two-sided, and `q` is its false discovery rate (Benjamini-Hochberg).
    """

    a: Values
    b: Values
    difference: Values
    low: Values
    high: Values
    p: Values
    q: Values
    mean: Estimate
    channels: Channels
    metric: str
    confidence: float
    n_left_out: int = 0
    """The samples that were not scored, as they show what a model was trained on."""

    main_map = "difference"

    @property
    def quantities(self) -> Quantities:
        score = STANDARD[self.metric].title
        return {
            "a": of_space(self.metric, "a"),
            "b": of_space(self.metric, "b"),
            **titled(difference=f"{score}: a less b", low="lower bound", high="upper bound"),
            **standard("p", "q"),
        }

    def __repr__(self) -> str:
        better, worse = (np.sum((self.q <= 0.05) & (s * self.difference > 0)) for s in (1, -1))
        return (
            f"Comparison(mean difference in {self.metric} {self.mean}, p {self.mean.p:.2g}; "
            f"{better:,} channels better and {worse:,} worse at q ≤ 0.05"
            f"{left_out(self.n_left_out)})"
        )


@spooled
def bootstrap(
    model: Predictor,
    runs: Runs = None,
    *,
    confidence: float = 0.95,
    n_resamples: int = 1000,
    block: float | None = None,
    seed: int = 0,
    device: str | Device = "auto",
    memory: str | float | None = None,
) -> Intervals:
    """Confidence intervals for held-out r and R²: how they would vary over other test data.

    Parameters
    ----------
    model : Model, the result of `cross_validate`, or one prediction a run
    block : float
        In seconds. By default a tenth to a fifth of all the runs, and at most one run.
    """
    with scoring_on(device, memory) as chosen:
        held = HeldOutPairs.of(model, runs, chosen, memory)
        draws = Draws(held, confidence, n_resamples, block, seed)
        r, r2, unscaled = Spread(draws), Spread(draws), None
        if isinstance(model, CrossValidation) and model.unscaled is not model.predicted:
            unscaled = HeldOutPairs.of(model, runs, chosen, memory, metric="r2").paired
        for columns in draws.column_blocks():
            sums = BlockSums(draws, [held.paired], columns)
            r.add(sums.scored("r")[0], _fisher)
            sums = sums if unscaled is None else BlockSums(draws, [unscaled], columns)
            r2.add(sums.scored("r2")[0], _log_unexplained)
    r_limits = np.tanh(_fisher(r.value) + np.outer([-1, 1], r.margin))
    r2_limits = -np.expm1(_log_unexplained(r2.value) + np.outer([1, -1], r2.margin))
    limits = (r.value, r_limits[0], r_limits[1], r2.value, r2_limits[0], r2_limits[1])
    return Intervals(
        *limits, r.mean(), r2.mean(), held.channels, confidence, held.paired.n_left_out
    )


@spooled
def compare(
    model_a: Predictor,
    model_b: Predictor,
    runs: Runs = None,
    *,
    metric: Literal["r", "r2"] = "r",
    confidence: float = 0.95,
    n_resamples: int = 1000,
    block: float | None = None,
    seed: int = 0,
    device: str | Device = "auto",
    memory: str | float | None = None,
) -> Comparison:
    """Whether one model predicts the same held-out responses better than another.

    Each is a Model, the result of `cross_validate`, or one prediction a run (arrays or Streams).
    The other settings are `bootstrap`'s.
    """
    if metric not in ("r", "r2"):
        raise InputError(f'metric must be "r" or "r2", not {metric!r}')
    half = f"{memory_budget(memory, HOST) // 2 / 1e3}kB"
    with scoring_on(device, memory) as chosen:
        first = HeldOutPairs.of(model_a, runs, chosen, half, like=model_b, metric=metric)
        second = HeldOutPairs.of(model_b, runs, chosen, half, like=model_a, metric=metric)
        _check_alike(first.paired, second.paired)
        # One model's features may not show that a stimulus repeats; go by the one that finds more.
        held = min(first, second, key=_distinct_stimuli)
        held = replace(held, inflation=max(first.inflation, second.inflation))
        draws = Draws(held, confidence, n_resamples, block, seed)
        spread, (a, b) = Spread(draws), np.empty((2, first.paired.width))
        for columns in draws.column_blocks():
            sums = BlockSums(draws, [first.paired, second.paired], columns, metric)
            difference, (a[columns], b[columns]) = sums.scored(metric)
            spread.add(difference)
    value, margin, p = spread.value, spread.margin, spread.p
    limits = (value, value - margin, value + margin, p, q_values(p))
    settings = metric, confidence, first.paired.n_left_out
    return Comparison(a, b, *limits, spread.mean(), first.channels, *settings)


def _distinct_stimuli(held: HeldOutPairs) -> float:
    if held.paired.origins is None:
        return np.inf
    origins = np.concatenate(held.paired.origins)
    return int(np.count_nonzero(origins == np.arange(len(origins))))


def _check_alike(first: Paired, second: Paired) -> None:
    def variances(paired: Paired) -> Values:
        return np.array([[c.summary.variance, c.scale()] for c in paired.series[0]])

    # Two devices may have found the means, each with its own rounding.
    rounding = 1e-8 + 1e-5 * np.sqrt(np.nan_to_num(variances(first)[:, 0]).max(axis=0))
    own, other = (each.baselines(0, slice(None)) for each in (first, second))
    if not (
        np.array_equal(first.counts, second.counts)
        and np.allclose(variances(first), variances(second), 1e-4, 0, equal_nan=True)
        and np.allclose(own, other, atol=rounding)
    ):
        raise InputError(
            "the two models are not scored on the same responses; give them the same runs, in the "
            "same order, and the same `cleaning`"
        )


def _fisher(r: Array, device: Device = HOST) -> Array:
    xp, most = device.xp, 1 - 1e-15
    return xp.atanh(xp.clip(r, -most, most))


def _log_unexplained(r2: Array, device: Device = HOST) -> Array:
    return device.xp.log(device.xp.clip(1 - r2, min=1e-30))
