"""How a score for counts varies between draws of the test data, by a bootstrap of long blocks.

A log-likelihood is a sum over samples, so each draw is a weighted sum of the blocks' sums. Later
showings of a stimulus belong to the block of its first, as they share the model's error there.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from encoding.counts import Counted, Likelihoods
from encoding.scores import COUNT_METRICS
from encoding.statistics.resampling import Draws, Estimate
from streams.matrices import Indices, Values


@dataclass(frozen=True, eq=False)
class Limits:
    """A score for each channel, half its interval's width, its p-value, and the channels' mean."""

    value: Values
    margin: Values
    p: Values
    mean: Estimate


class CountDraws:
    """Of the blocks of first showings in `draws`."""

    def __init__(self, draws: Draws, seed: int) -> None:
        self.draws, self.size = draws, draws.distinct
        chances = np.full(self.size, 1 / self.size)
        drawn = np.random.default_rng(seed).multinomial(self.size - 1, chances, draws.count)
        # Drawing one block fewer than there are makes the variance of a mean unbiased.
        self.weights = np.vstack([np.ones(self.size), drawn * self.size / (self.size - 1)])
        self.labels = self._labels()

    def _labels(self) -> list[Indices]:
        paired = self.draws.held.paired
        starts = np.cumsum([0, *(len(each.response) for each in paired.inputs)])
        labels = np.zeros(starts[-1], np.intp)
        for index, block in enumerate(self.draws.blocks[: self.size]):
            labels[starts[block.run] + block.first : starts[block.run] + block.last] = index
        if paired.origins is not None:
            origins = np.concatenate(paired.origins)
            # A first showing that is invalid leaves the first valid one to stand for it.
            valid = np.concatenate(
                [starts[r] + self.draws.layers.times(r, 0) for r in range(len(starts) - 1)]
            )
            by_origin = np.zeros_like(labels)
            by_origin[origins[valid]] = labels[valid]
            labels = by_origin[origins]
        return np.split(labels, starts[1:-1])

    def sums(self, counted: Counted) -> Likelihoods:
        return counted.sums(self.labels, self.size)

    def intervals(self, counted: Counted) -> dict[str, Values | Estimate]:
        """Each score with its limits and its mean, under their names in `Intervals`."""
        sums, found = self.sums(counted), dict[str, Values | Estimate]()
        for name in COUNT_METRICS:
            own = self.limits(name, sums)
            found[name], found[f"mean_{name}"] = own.value, own.mean
            found[f"{name}_low"], found[f"{name}_high"] = (
                own.value - own.margin,
                own.value + own.margin,
            )
        return found

    def limits(self, metric: str, first: Likelihoods, second: Likelihoods | None = None) -> Limits:
        """Of one model's score, or of the first's less the second's."""
        scores = first.score(metric, self.weights)
        if second is not None:
            scores = scores - second.score(metric, self.weights)
        scores = np.where(np.isnan(scores), scores[0], scores)
        scored = np.isfinite(scores[0])
        # A unit that fires in few of the blocks has as few draws to go by.
        spikes = np.nan_to_num(first.spikes)
        margin, p = self._inferred(scores, spikes)
        means = scores[:, scored].sum(axis=1, keepdims=True) / (scored.sum() or np.nan)
        (half,), (chance,) = self._inferred(means, spikes.sum(axis=1, keepdims=True))
        value = float(means[0, 0])
        return Limits(scores[0], margin, p, Estimate(value, value - half, value + half, chance))

    def _inferred(self, scores: Values, spikes: Values) -> tuple[Values, Values]:
        blocks = spikes.sum(axis=0) ** 2 / np.maximum(np.sum(spikes**2, axis=0), 1)
        freedom = np.where(blocks > 1.5, blocks - 1, np.nan)
        variance = scores[1:].var(axis=0, ddof=1) * blocks / freedom * (1 - 1 / self.size)
        error = np.sqrt(variance * self.draws.held.inflation)
        p = 2 * stdtr(freedom, -np.abs(scores[0]) / np.maximum(error, 1e-12))
        margin = error * stdtrit(freedom, (1 + self.draws.confidence) / 2)
        return margin, np.maximum(p, np.finfo(float).tiny)
