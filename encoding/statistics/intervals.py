"""Intervals for held-out scores, and paired comparisons of two models."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from encoding.model import Model
from encoding.results import (
    STANDARD,
    Quantities,
    Result,
    given_in_words,
    of_counts,
    of_space,
    standard,
    titled,
)
from encoding.scores import COUNT_METRICS, Paired, ScoreName, scoring_on
from encoding.statistics.block_sums import BlockSums
from encoding.statistics.count_draws import CountDraws, Limits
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
    """Each channel's scores with their confidence limits, and the same for their means.

    A model of counts also has `bits_per_spike`, `bits_per_spike_low`, `bits_per_spike_high` and
    `mean_bits_per_spike`, and the same for `log_likelihood` and `pseudo_r2`. They use the measured
    spikes if `history` is true.
    """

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
    counts: dict[str, Any] = field(default_factory=dict)
    history: bool = False

    def __getattr__(self, name: str) -> Any:
        if name not in (counts := vars(self).get("counts", {})):
            raise AttributeError(f"these Intervals have no {name!r}")
        return counts[name]

    @property
    def quantities(self) -> Quantities:
        ends = {"": "", "_low": ", lower bound", "_high": ", upper bound"}
        return standard("r", "r_low", "r_high", "r2", "r2_low", "r2_high") | {
            name + end: of_counts(name, self.history, words)
            for name in (COUNT_METRICS if self.counts else ())
            for end, words in ends.items()
        }

    def __repr__(self) -> str:
        means = f"mean r {self.mean_r}, mean R² {self.mean_r2}"
        if self.counts:
            given = given_in_words(self.history)
            means += f", mean bits per spike {self.mean_bits_per_spike} given {given}"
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
    history: tuple[bool, bool] = (False, False)
    """Whether each model's score uses the measured spike history."""

    main_map = "difference"

    @property
    def given(self) -> str:
        """What the models predicted from."""
        a, b = map(given_in_words, self.history)
        return f"both given {a}" if a == b else f"a given {a}, b {b}"

    @property
    def quantities(self) -> Quantities:
        score = STANDARD[self.metric].title
        each = {
            name: of_counts(self.metric, history, f": {name}")
            if self.metric in COUNT_METRICS
            else of_space(self.metric, name)
            for name, history in zip("ab", self.history, strict=True)
        }
        return {
            **each,
            **titled(difference=f"{score}: a less b", low="lower bound", high="upper bound"),
            **standard("p", "q"),
        }

    def __repr__(self) -> str:
        better, worse = (np.sum((self.q <= 0.05) & (s * self.difference > 0)) for s in (1, -1))
        return (
            f"Comparison(mean difference in {self.metric} {self.mean}, p {self.mean.p:.2g}; "
            f"{better:,} channels better and {worse:,} worse at q ≤ 0.05"
            f"{f'; {self.given}' * (self.metric in COUNT_METRICS)}{left_out(self.n_left_out)})"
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
    history: bool = True,
    device: str | Device = "auto",
    memory: str | float | None = None,
) -> Intervals:
    """Confidence intervals for held-out scores: how they would vary over other test data.

    Parameters
    ----------
    model : Model, the result of `cross_validate`, or one prediction a run
    block : float
        In seconds. By default a tenth to a fifth of all the runs, and at most one run.
    history : bool
        Whether the scores for counts of a model with spike history use the measured spikes.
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
        counts, used = {}, False
        if _predicts_counts(model):
            options: dict[str, Any] = {"metric": "log_likelihood", "history": history}
            counted = HeldOutPairs.of(model, runs, chosen, memory, **options).counted
            assert counted is not None
            with suppress(InputError):  # means over trials still have an r
                counts, used = CountDraws(draws, seed).intervals(counted), counted.history
    r_limits = np.tanh(_fisher(r.value) + np.outer([-1, 1], r.margin))
    r2_limits = -np.expm1(_log_unexplained(r2.value) + np.outer([1, -1], r2.margin))
    limits = (r.value, r_limits[0], r_limits[1], r2.value, r2_limits[0], r2_limits[1])
    settings = held.channels, confidence, held.paired.n_left_out, counts, used
    return Intervals(*limits, r.mean(), r2.mean(), *settings)


def _predicts_counts(model: Predictor) -> bool:
    if isinstance(model, CrossValidation):
        return bool(model.counts)
    return isinstance(model, Model) and model.solution.noise is not None


@spooled
def compare(
    model_a: Predictor,
    model_b: Predictor,
    runs: Runs = None,
    *,
    metric: ScoreName = "r",
    confidence: float = 0.95,
    n_resamples: int = 1000,
    block: float | None = None,
    seed: int = 0,
    history: bool = True,
    device: str | Device = "auto",
    memory: str | float | None = None,
) -> Comparison:
    """Whether one model predicts the same held-out responses better than another.

    Each is a Model, the result of `cross_validate`, or one prediction a run (arrays or Streams).
    With a `metric` for counts each model has its own noise, or else Poisson's, and both are set
    against the first one's mean rate. The other settings are `bootstrap`'s.
    """
    if metric not in (metrics := ("r", "r2", *COUNT_METRICS)):
        raise InputError(f"metric must be one of {metrics}, not {metric!r}")
    half = f"{memory_budget(memory, HOST) // 2 / 1e3}kB"
    with scoring_on(device, memory) as chosen:
        first = HeldOutPairs.of(model_a, runs, chosen, half, model_b, metric, history=history)
        second = HeldOutPairs.of(model_b, runs, chosen, half, model_a, metric, history=history)
        _check_alike(first.paired, second.paired)
        # One model's features may not show that a stimulus repeats; go by the one that finds more.
        held = min(first, second, key=_distinct_stimuli)
        held = replace(held, inflation=max(first.inflation, second.inflation))
        draws = Draws(held, confidence, n_resamples, block, seed)
        (a, b), used = np.empty((2, first.paired.width)), (False, False)
        if first.counted and second.counted:
            drawn, used = CountDraws(draws, seed), (first.counted.history, second.counted.history)
            own = drawn.sums(first.counted)
            other = drawn.sums(second.counted).against(own)
            a, b = own.score(metric)[0], other.score(metric)[0]
            found = drawn.limits(metric, own, other)
        else:
            spread = Spread(draws)
            for columns in draws.column_blocks():
                sums = BlockSums(draws, [first.paired, second.paired], columns, metric)
                difference, (a[columns], b[columns]) = sums.scored(metric)
                spread.add(difference)
            found = Limits(spread.value, spread.margin, spread.p, spread.mean())
    value, margin, p = found.value, found.margin, found.p
    limits = (value, value - margin, value + margin, p, q_values(p))
    settings = metric, confidence, first.paired.n_left_out, used
    return Comparison(a, b, *limits, found.mean, first.channels, *settings)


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
