"""Held-out counts set against their expected values: log-likelihood, bits per spike, pseudo-R²."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.baselines import group_sums
from encoding.results import Maps
from encoding.scores import COUNT_METRICS, Paired, block_values
from encoding.solvers.noise import CountNoise, refuse_cleaned
from streams.cleaning import SHARED
from streams.compute.devices import HOST
from streams.errors import InputError
from streams.matrices import Flags, Indices, Values
from streams.sources import spans


@dataclass(frozen=True, eq=False)
class Counted:
    """A response of counts, its first prediction as their expected values, and their noise.

    Runs with a baseline of their own, as each day has, are compared with their own mean rate. The
    prediction is scaled to that mean too, just as R² leaves such baselines out.
    """

    paired: Paired
    noise: CountNoise
    history: bool = False
    """Whether the prediction has seen the measured spikes before each sample."""

    def blocks(self) -> Iterator[tuple[int, slice, NDArray[Any], Values, Values, Flags]]:
        """A run, some samples, their counts, expected counts and mean, and which of them count."""
        paired, every = self.paired, slice(None)
        means, levels = (paired.baselines(series, every) for series in (0, 1))
        for run, each in enumerate(paired.inputs):
            refuse_cleaned(each.name, each.nuisance, each.standardize)
            gain = means[run] / np.where(levels[run] > 0, levels[run], 1)
            measured, predicted = (paired.series[series][run].values for series in (0, 1))
            assert measured is not None and predicted is not None
            for span in spans(0, len(measured), max(1, block_values(HOST) // 4 // paired.width)):
                rows = slice(*span)
                counts, expected = np.asarray(measured[rows]), np.array(predicted[rows], np.float64)
                used = np.isfinite(counts) & (paired.counts[run] > 0) & paired.usable
                if each.valid is not None:
                    used &= each.valid[rows, None]
                counts, expected = np.where(used, counts, 0), np.where(used, expected, 0)
                self.noise.check(counts, each.name, rows.start, range(paired.width))
                if expected.min() < 0:
                    raise InputError(
                        f"{each.name}: a prediction is {expected.min():.3g}, and a likelihood "
                        "needs expected counts of 0 or more; fit a PoissonGLM, or compare by r"
                    )
                if each.group != SHARED and self.noise.name == "bernoulli":
                    expected *= gain / np.maximum(1 + (gain - 1) * expected, 1e-30)  # its odds
                elif each.group != SHARED:
                    expected *= gain
                yield run, rows, counts, expected, means[run], used

    def sums(self, labels: Sequence[Indices] | None = None, count: int = 1) -> "Likelihoods":
        """In each of `count` blocks. `labels` has each run's samples' blocks."""
        noise, sums = self.noise, np.zeros((4, count, self.paired.width))
        for run, rows, counts, expected, mean, used in self.blocks():
            constant = noise.constant(counts)
            terms = [
                (noise.log_likelihood(counts, e) + constant) * used
                for e in (expected, mean, counts)
            ]
            for total, values in zip(sums, [*terms, counts], strict=True):
                if labels is None:
                    total[0] += values.sum(axis=0, dtype=np.float64)
                else:
                    found = group_sums(values, labels[run][rows])
                    total[: len(found)] += found
        sums[..., ~self.paired.usable] = np.nan
        return Likelihoods(*sums)


@dataclass(frozen=True, eq=False)
class Likelihoods:
    """Sums by block and channel: the log-likelihoods of the model, of the mean rate, and of
    expecting every count as it came, and the spikes."""

    model: Values
    null: Values
    saturated: Values
    spikes: Values

    def against(self, other: "Likelihoods") -> "Likelihoods":
        """On the scale of another model, whose noise may differ."""
        return replace(other, model=self.model)

    def score(self, metric: str, weights: Values | None = None) -> Values:
        """(draws, channels), for `weights` of shape (draws, blocks). By default all count once."""
        weights = np.ones((1, len(self.model))) if weights is None else weights
        if metric == "log_likelihood":
            return weights @ self.model
        bits = metric == "bits_per_spike"
        scale = weights @ (np.log(2) * self.spikes if bits else self.saturated - self.null)
        return np.asarray(
            weights @ (self.model - self.null) / np.where(scale > 1e-9, scale, np.nan)
        )


def count_scores(alone: Counted, with_history: Counted | None) -> Maps:
    """From the prediction by the stimulus alone, and any that has seen the measured spikes."""
    plain = alone.sums()
    whole = plain if with_history is None else with_history.sums()
    scores = {metric: whole.score(metric)[0] for metric in COUNT_METRICS}
    if with_history is not None:
        scores["stimulus_bits_per_spike"] = plain.score("bits_per_spike")[0]
    return scores
