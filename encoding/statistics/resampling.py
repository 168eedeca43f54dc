"""Block bootstrap: how a held-out score varies between draws of the test data.

Whole blocks of time are drawn with replacement, the same ones for every channel and both models.
Blocks are few and long, so that they are independent; Student's t allows for their being few.
What blocks have in common is not drawn with them: a stimulus that is shown again (see `layers`),
and slow levels (see `levels`), whose variance is found by leaving out each in turn.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtr, stdtrit

from encoding.scores import BLOCK_VALUES, Paired
from encoding.statistics.held_out import HeldOutPairs
from encoding.statistics.layers import LayerPiece, ShowingLayers
from encoding.statistics.levels import Levels
from streams.compute.algebra import zeroed
from streams.compute.devices import HOST, Array, Device, to_host
from streams.errors import InputError, check_count
from streams.matrices import Values

_BLOCKS = (5, 10)
_CORRELATION_TIMES = 15
_MOST_BLOCKS = 1024
_FEWEST_BLOCKS = 4
LONGEST_READ = 2**12


@dataclass(frozen=True)
class Estimate:
    """A mean over channels, its interval, and the two-sided p-value of its being zero."""

    value: float
    low: float
    high: float
    p: float

    def __str__(self) -> str:
        return f"{self.value:.3g} [{self.low:.3g}, {self.high:.3g}]"


def left_out(count: int) -> str:
    """The end of a result's repr."""
    return f"; {count:,} samples left out as repeats" if count else ""


def _default_length(paired: Paired, samples: int) -> float:
    """A tenth of the `samples`, or up to a fifth if the responses are too smooth for that."""
    counts = [each.count for each in paired.inputs]
    run, columns = int(np.argmax(counts)), slice(None, None, math.ceil(paired.width / 256))
    head = paired.cut(run, math.ceil(counts[run] / 4096))[:1]
    ((_, (y, _)),) = paired.blocks(columns, pieces=head)
    y -= y.mean(axis=0)
    y = y[:, y.any(axis=0)]
    rho = np.median(np.sum(y[1:] * y[:-1], axis=0) / np.sum(y**2, axis=0)) if y.size else 0
    wanted = _CORRELATION_TIMES * (1 + abs(rho)) / (1 - abs(rho))
    return float(np.clip(wanted, samples / max(_BLOCKS), samples / min(_BLOCKS)))


class Draws:
    """The blocks, and how much each block and each unit of their levels weighs in each draw.

    The first draw is the data as they are. Then come `count` resamples of the blocks, and last one
    draw without each unit of the levels.
    """

    def __init__(
        self, held: HeldOutPairs, confidence: float, count: int, block: float | None, seed: int
    ) -> None:
        check_count("n_resamples", count, 20)
        check_count("seed", seed, 0)
        if not 0 < confidence < 1:
            raise InputError(f"confidence must lie between 0 and 1, as 0.95 does, not {confidence}")
        self.held, self.confidence, self.count = held, confidence, count
        self.layers = ShowingLayers(held.paired, held.device)
        by_layer = [self._cut(layer, block) for layer in range(len(self.layers.counts))]
        self.blocks, self.distinct = [each for own in by_layer for each in own], len(by_layer[0])
        if self.distinct < _FEWEST_BLOCKS:
            once = ", with repeats of a stimulus counted once" * (len(by_layer) > 1)
            raise InputError(
                f"the runs hold {self.distinct} blocks{once}, and an interval needs "
                f"{_FEWEST_BLOCKS}; pass more data, or a shorter `block` (in seconds)"
            )
        self.levels = Levels(held.paired, self.blocks, centred=len(by_layer) == 1)
        generator, size = np.random.default_rng(seed), len(self.blocks)
        # The other units repeat the contrasts, so they weigh nothing until one is taken away.
        slow = self.levels.units
        weights = np.ones((1 + count + slow, size + slow))
        weights[:, size + self.levels.contrasts :] = 0
        weights[1 + count :, size:] -= np.eye(slow)
        drawn = [_drawn(generator, len(own), count) for own in by_layer]
        weights[1 : 1 + count, :size] = np.hstack(drawn)
        self.weights = held.device.put(weights)

    def _cut(self, layer: int, block: float | None) -> list[LayerPiece]:
        total, weights = self.layers.counts[layer].sum(), self.layers.weights[layer]
        held = self.held
        length = _default_length(held.paired, total) if block is None else held.samples(block)
        wanted = min(total / length, _MOST_BLOCKS) * weights / weights.sum()
        parts = np.maximum(np.rint(wanted), weights > 0)
        while (block is None or layer) and parts.sum() < _FEWEST_BLOCKS:  # rounding lost some
            parts[np.argmax(weights / parts.clip(1))] += 1
        return [b for run, n in enumerate(parts) for b in self.layers.cut(run, layer, int(n))]

    def column_blocks(self) -> Iterator[slice]:
        longest = min(max(block.last - block.first for block in self.blocks), LONGEST_READ)
        rows = max(2 * max(self.weights.shape), longest)
        # The blocks' sums are split into levels on the host, whatever a card has room for.
        on_host = max(1, BLOCK_VALUES // (2 * self.weights.shape[1]))
        return self.held.paired.column_blocks(min(self.layers.most_columns(rows), on_host))


def _drawn(generator: np.random.Generator, size: int, count: int) -> Values:
    """Drawing one block fewer than there are makes the variance of a mean unbiased."""
    drawn = max(size - 1, 1)
    return generator.multinomial(drawn, np.full(size, 1 / size), count) * size / drawn


def filled(values: Array, flags: Array, instead: Any, device: Device) -> Array:
    """`values`, with `instead` where flagged. The processor looks first, as flags are rare."""
    if device.is_host and not flags.any():
        return values
    return device.xp.where(flags, instead, values)


@dataclass(frozen=True)
class Scored:
    """A score in each draw, (draws, channels), and the variance of it that no draw can show."""

    values: Array
    """On the device."""
    unseen: Values
    inflation: Values | float
    """How many times as much the score varies as the draws do."""
    samples: Values
    """In each block of first showings, (blocks, channels)."""


class Spread:
    """Gathers, a block of channels at a time, how a score and its mean vary between draws."""

    def __init__(self, draws: Draws) -> None:
        self.draws = draws
        self.parts: list[Values] = []
        self.total, self.samples = np.zeros(draws.weights.shape[0]), np.zeros(draws.distinct)
        self.unseen, self.inflation = 0.0, 0.0

    def add(
        self, found: Scored, transform: Callable[[Array, Device], Array] = lambda scores, _: scores
    ) -> None:
        """`transform` gives the scale on which a channel's score is nearest to normal."""
        device, samples = self.draws.held.device, found.samples
        xp, value = device.xp, np.array(to_host(found.values[0, :]))
        scores, scored = found.values, np.isfinite(value)
        scores = filled(scores, xp.isnan(scores), scores[0, :], device)
        moved = value - np.copysign(np.sqrt(found.unseen), value)
        unseen = (transform(value, HOST) - transform(moved, HOST)) ** 2
        error, freedom = self._error(transform(scores, device), unseen, samples, device)
        self.parts.append(np.array([value, error * np.sqrt(found.inflation), freedom]))
        self.inflation += np.sum(found.inflation * scored)
        self.total += to_host(xp.sum(zeroed(scores, ~scored, device, axis=1), axis=1))
        self.samples += samples @ scored
        self.unseen += found.unseen[scored].sum()

    def _error(
        self, scores: Array, unseen: Any, samples: Values, device: Device = HOST
    ) -> tuple[Values, Values]:
        """The standard error and its degrees of freedom. Unequal blocks count as fewer."""
        blocks = samples.sum(axis=0) ** 2 / np.maximum(np.sum(samples**2, axis=0), 1)
        freedom, last = np.where(blocks > 1.5, blocks - 1, np.nan), 1 + self.draws.count
        drawn = to_host(device.xp.var(scores[1:last, ...], axis=0, correction=1))
        variance = drawn * blocks / freedom * (1 - 1 / len(samples))
        variance = self.draws.levels.variance(
            variance, to_host(scores[last:, ...] - scores[0, ...])
        )
        return np.sqrt((variance + unseen) * self.draws.held.inflation), freedom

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
        count = np.isfinite(self.value).sum() or np.nan
        means = self.total / count
        error, freedom = self._error(means, self.unseen / count**2, self.samples)
        margin, p = self._inferred(means[0], error * np.sqrt(self.inflation / count), freedom)
        return Estimate(*map(float, (means[0], means[0] - margin, means[0] + margin, p)))
