"""Block bootstrap: how a held-out score varies between draws of the test data.

Whole blocks of time are drawn with replacement, the same ones for every channel and both models.
Blocks are few and long, so that they are independent; Student's t allows for their being few.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

from encoding.scores import BLOCK_VALUES, Paired, Span
from encoding.statistics.held_out import HeldOut
from streams.errors import InputError, check_count
from streams.sources import spans

Values = NDArray[np.float64]

_BLOCKS = (5, 10)
_CORRELATION_TIMES = 15
_MOST_BLOCKS = 1024
_FEWEST_BLOCKS = 4


@dataclass(frozen=True)
class Estimate:
    """A mean over channels, its interval, and the two-sided p-value of its being zero."""

    value: float
    low: float
    high: float
    p: float

    def __str__(self) -> str:
        return f"{self.value:.3g} [{self.low:.3g}, {self.high:.3g}]"


def block_sums(paired: Paired, blocks: list[Span], columns: slice) -> Values:
    """(6, blocks, channels): samples; y², yŷ and ŷ² as r weights them; y² and squared error.

    Blocks that lose one baseline are not independent: of two, one lies as far above it as the
    other below, and the product of their means counts twice. So for a block with a share h of its
    baseline's samples, that product varies 1 / √(1 − h) times as much here. Totals are unchanged.
    """
    width = columns.stop - columns.start
    step, offsets = max(1, BLOCK_VALUES // width), paired.offsets(columns)
    pieces = [
        (index, (run, *span))
        for index, (run, first, last) in enumerate(blocks)
        for span in spans(first, last, step)
    ]
    sums, totals = np.zeros((6, len(blocks), width)), np.zeros((2, len(blocks), width))
    read = paired.blocks(columns, pieces=[piece for _, piece in pieces])
    for (index, _), (run, (y, predicted)) in zip(pieces, read, strict=True):
        present = paired.counts[run, columns] > 0
        error = y - predicted + offsets[run] * present
        sums[0, index] += len(y) * present
        sums[2:, index] += [np.einsum("ij,ij->j", *pair) for pair in _pairs(y, predicted, error)]
        totals[:, index] += y.sum(axis=0), predicted.sum(axis=0)
    runs, counts = np.array([run for run, _, _ in blocks]), sums[0]
    gains = paired.gains((runs == np.arange(len(paired.inputs))[:, None]) @ sums[4], columns)[runs]
    groups = np.unique([each.group for each in paired.inputs], return_inverse=True)[1][runs]
    others = (groups[:, None] == groups) @ counts - counts
    lacking = (np.sqrt(1 + counts / np.where(others > 0, others, np.inf)) - 1) / counts.clip(1)
    added = np.zeros_like(sums)
    added[2:] = [lacking * a * b for a, b in _pairs(totals[0], totals[1], totals[0] - totals[1])]
    for each in (sums, added):
        each[1], each[2] = each[4] * gains**2, each[2] * gains
    sums += added
    # Taken back in proportion to each block's size, so that no sum of squares turns negative.
    sizes = sums.copy()
    sizes[2] = np.sqrt(sums[1] * sums[3])
    whole = sizes.sum(axis=1, keepdims=True)
    sums -= added.sum(axis=1, keepdims=True) * sizes / np.where(whole > 0, whole, np.inf)
    return np.asarray(sums * paired.usable[columns])


def _pairs(y: Values, predicted: Values, error: Values) -> list[tuple[Values, Values]]:
    return [(y, predicted), (predicted, predicted), (y, y), (error, error)]


def _default_length(paired: Paired) -> float:
    """A tenth of all samples, or up to a fifth if the responses are too smooth for that."""
    counts = [each.count for each in paired.inputs]
    run, columns = int(np.argmax(counts)), slice(None, None, math.ceil(paired.width / 256))
    head = paired.cut(run, math.ceil(counts[run] / 4096))[:1]
    ((_, (y, _)),) = paired.blocks(columns, pieces=head)
    y -= y.mean(axis=0)
    y = y[:, y.any(axis=0)]
    rho = np.median(np.sum(y[1:] * y[:-1], axis=0) / np.sum(y**2, axis=0)) if y.size else 0
    wanted = _CORRELATION_TIMES * (1 + abs(rho)) / (1 - abs(rho))
    return float(np.clip(wanted, sum(counts) / max(_BLOCKS), sum(counts) / min(_BLOCKS)))


class Draws:
    """The blocks, and how often each is drawn. The first draw is the data as they are."""

    def __init__(
        self, held: HeldOut, confidence: float, count: int, block: float | None, seed: int
    ) -> None:
        check_count("n_resamples", count, 20)
        check_count("seed", seed, 0)
        if not 0 < confidence < 1:
            raise InputError(f"confidence must lie between 0 and 1, as 0.95 does, not {confidence}")
        self.held, self.confidence = held, confidence
        counts = np.array([each.count for each in held.paired.inputs])
        length = _default_length(held.paired) if block is None else held.samples(block)
        parts = np.maximum(np.rint(counts / max(length, counts.sum() / _MOST_BLOCKS)), 1)
        while block is None and parts.sum() < _FEWEST_BLOCKS:  # as rounding may leave
            parts[np.argmax(counts / parts)] += 1
        self.blocks = [b for run, n in enumerate(parts) for b in held.paired.cut(run, int(n))]
        size = len(self.blocks)
        if size < _FEWEST_BLOCKS:
            raise InputError(
                f"the runs hold {size} blocks, and an interval needs {_FEWEST_BLOCKS}; pass more "
                "data, or a shorter `block` (in seconds)"
            )
        # Drawing one block fewer than there are makes the variance of a mean unbiased.
        drawn = np.random.default_rng(seed).multinomial(size - 1, np.full(size, 1 / size), count)
        self.weights = np.vstack([np.ones(size), drawn])

    def column_blocks(self) -> Iterator[slice]:
        width = BLOCK_VALUES // (2 * max(self.weights.shape))
        return self.held.paired.column_blocks(int(np.clip(width, 1, 1024)))

    def scores(self, sums: Values, metric: str) -> Values:
        """(draws, channels), NaN where a draw holds nothing of a channel."""
        if metric == "r2":
            total, error = self.weights @ sums[4:]
            return np.asarray(1 - error / np.where(total > 0, total, np.nan))
        yy, yp, pp = self.weights @ sums[1:4]
        return np.asarray(yp / np.sqrt(np.where(yy > 0, yy, np.nan) * np.where(pp > 0, pp, np.inf)))


class Spread:
    """Gathers, a block of channels at a time, how a score and its mean vary between draws."""

    def __init__(self, draws: Draws) -> None:
        self.draws = draws
        self.parts: list[Values] = []
        self.total, self.samples = np.zeros(len(draws.weights)), np.zeros(len(draws.blocks))

    def add(self, scores: Values, samples: Values, transform: Any = np.asarray) -> None:
        """`transform` gives the scale on which a channel's score is nearest to normal."""
        scored = np.isfinite(scores[0])
        scores = np.where(np.isnan(scores), scores[0], scores)
        self.parts.append(np.array([scores[0], *self._error(transform(scores), samples)]))
        self.total += scores @ scored if scored.all() else scores[:, scored].sum(axis=1)
        self.samples += samples @ scored

    def _error(self, scores: Values, samples: Values) -> tuple[Values, Values]:
        """The standard error and its degrees of freedom. Unequal blocks count as fewer."""
        blocks = samples.sum(axis=0) ** 2 / np.maximum(np.sum(samples**2, axis=0), 1)
        freedom = np.where(blocks > 1.5, blocks - 1, np.nan)
        variance = scores[1:].var(axis=0, ddof=1) * blocks / freedom * (1 - 1 / len(samples))
        return np.sqrt(variance * self.draws.held.inflation), freedom

    def _inferred(self, value: Values, error: Values, freedom: Values) -> tuple[Values, Values]:
        """Half the interval's width, and the p-value."""
        t = np.abs(value) / np.maximum(error, 1e-12)  # below that, a difference is rounding
        p = np.maximum(2 * stdtr(freedom, -t), np.finfo(float).tiny)
        return error * stdtrit(freedom, (1 + self.draws.confidence) / 2), p

    @property
    def value(self) -> Values:
        return np.concatenate([part[0] for part in self.parts])

    @property
    def margin(self) -> Values:
        return self._inferred(*np.hstack(self.parts))[0]

    @property
    def p(self) -> Values:
        return self._inferred(*np.hstack(self.parts))[1]

    def mean(self) -> Estimate:
        means = self.total / (np.isfinite(self.value).sum() or np.nan)
        margin, p = self._inferred(means[0], *self._error(means, self.samples))
        return Estimate(*map(float, (means[0], means[0] - margin, means[0] + margin, p)))
