"""Sums of squares and products in each block, from which any draw of blocks is scored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from encoding.scores import Paired, Span
from encoding.statistics.overlap import Overlap, overlap_sums, ratio
from encoding.statistics.resampling import LONGEST_READ, Draws, Scored, filled
from streams.cleaning import SHARED
from streams.compute.algebra import column_dots, column_sums
from streams.compute.devices import Array, add_up, to_host
from streams.matrices import Values
from streams.sources import spans

_MOST_LEVERAGE = 0.5
# The exponent of the correction for leverage. 1 would suit white noise, but real noise has more
# than its share of power at the slow frequencies that cleaning removes.
_SMOOTHNESS = 1.5


class BlockSums:
    """Some channels' sums, for one model or for two whose difference in `metric` is wanted.

    The series are y as r weights it by day, y itself, and each model's ŷ. With one day, the first
    two are one.
    """

    def __init__(
        self, draws: Draws, models: Sequence[Paired], columns: slice, metric: str = "r"
    ) -> None:
        self.draws, self.models, self.columns = draws, models, columns
        self.device, self._known = draws.held.device, dict[int, Array]()
        paired, first = models[0], draws.blocks[: draws.distinct]
        self.plain = int(paired.days.any())
        self.predicted = range(self.plain + 1, self.plain + 1 + len(models))
        wanted = {(y, other) for y in (0, self.plain) for other in (y, *self.predicted)}
        self.pairs = sorted(wanted | {(each, each) for each in self.predicted})
        powers = [_power(paired, 0, columns), *(_power(each, 1, columns) for each in models)]
        self.gains = paired.gains(powers[0], columns)
        self.lengths = np.sqrt(np.sum(powers, axis=1))
        if metric == "r2":  # to which a prediction's scale matters
            self.lengths[1:] = self.lengths[1:].max(axis=0)
        self._scales = self.device.put(ratio(1, self.lengths))
        present = draws.layers.present(draws.blocks, columns)
        self.counts = present * np.array([[float(block.count)] for block in draws.blocks])
        self.samples = present[: len(first)] * np.array([[draws.layers.weight(b)] for b in first])
        self.totals, products, self.unseen, self.inflation = self._read()
        parts = draws.levels.split(self.counts, self.totals, products, np.transpose(self.pairs))
        usable = np.all([each.usable[columns] for each in models], axis=0)
        self.sums = dict(zip(self.pairs, np.hstack(parts) * usable, strict=True))

    def _series(self, wanted: list[Span]) -> Iterator[list[Array]]:
        read = (  # the models share their response
            each.blocks(self.columns, np.float64, wanted, self.device, slice(bool(index), None))
            for index, each in enumerate(self.models)
        )
        for (run, (y, predicted)), *others in zip(*read, strict=True):
            weighted = [y * self.device.put(self.gains[run])] if self.plain else []
            yield [*weighted, y, predicted, *(other for _, (other,) in others)]

    def _tested(self, series: list[Array]) -> list[Array]:
        """y, and ŷ or the difference of two, from series of unit length."""
        xp = self.device.xp
        y, predicted, *other = (
            xp.astype(each * self._scales[index, :], xp.float32)
            for index, each in enumerate(series[self.plain :])
        )
        return [y, predicted - other[0] if other else predicted]

    def _read(self) -> tuple[Values, Values, Values, Values]:
        """The blocks' totals and products, and the variance to add to theirs and to multiply it by.

        Drift and confounds were removed from whole runs, which ties a run's blocks together. What
        the blocks then lack is the share of each, on its own, that cleaning would remove again.
        """
        layers, blocks, columns = self.draws.layers, self.draws.blocks, self.columns
        owners, pieces = zip(
            *(
                (index, replace(block, first=first, last=last))
                for index, block in enumerate(blocks)
                for first, last in spans(block.first, block.last, LONGEST_READ)
            ),
            strict=True,
        )
        device, xp = self.device, self.device.xp
        sums = device.zeros((self.predicted.stop + len(self.pairs), *self.counts.shape), np.float64)
        present = device.put(self.counts > 0, np.float64)
        overlaps, loadings = dict[int, Any](), dict[int, Any]()
        recorded = self._series(layers.spans_for(pieces, LONGEST_READ))
        read, inflation = layers.rotated(recorded, pieces, columns, self._tested)
        for index, piece, series in zip(owners, pieces, read, strict=True):
            totals = [column_sums(each, device) for each in series]
            products = [column_dots(series[a], series[b], device) for a, b in self.pairs]
            sums[:, index, :] += xp.stack(totals + products)
            tested = self._tested(series)
            overlap = overlap_sums(tested[0], tested[1], device)
            overlap[0, ...] *= present[index, :]
            overlaps[piece.layer] = overlaps.get(piece.layer, 0) + overlap
            if (nuisance := layers.nuisance(piece)) is not None:
                basis = device.put(nuisance.T, np.float32)
                loadings[index] = loadings.get(index, 0) + xp.stack([basis @ e for e in tested])
        squares = [xp.sum(each**2, axis=1) for each in loadings.values()]
        removed = to_host(add_up(squares)) if squares else 0
        overlaps = {layer: to_host(each) for layer, each in overlaps.items()}
        leverage = ratio(removed, sum(each[1:3, 0] for each in overlaps.values()))
        inflation = inflation / np.prod(1 - leverage.clip(max=_MOST_LEVERAGE), 0) ** _SMOOTHNESS
        unseen = np.sum([Overlap.of(each).unseen() for each in overlaps.values()], axis=0)
        found = to_host(sums)
        return found[: self.predicted.stop], found[self.predicted.stop :], unseen, inflation

    def scored(self, metric: str) -> tuple[Scored, list[Values]]:
        """The one model's score or the two's difference, and each model's score."""
        scores = [self._scores(metric, index) for index in range(len(self.models))]
        unseen = self.unseen
        if metric == "r2":  # R² = (2 Σ y·ŷ − Σ ŷ² − the baseline's error) / Σ y²
            y, predicted = self.lengths[:2]
            unseen = ratio(unseen * (2 * predicted * y) ** 2 + self._baseline_by_run(), y**4)
        values = scores[0] if len(scores) == 1 else scores[0] - scores[1]
        whole = [np.array(to_host(each[0, :])) for each in scores]
        return Scored(values, unseen, self.inflation, self.samples), whole

    def _scores(self, metric: str, model: int) -> Array:
        """(draws, channels), NaN where a draw holds nothing of a channel."""
        y, p = self.plain if metric == "r2" else 0, self.predicted[model]
        sums, yy = self.sums, self._squares(y, np.nan)
        if metric == "r2":
            explained = 2 * sums[y, p] - sums[p, p]
            explained[: self.draws.distinct] -= np.add(*self._baseline(model))
            scores, below = self._drawn(explained), yy
        else:
            below = yy * self._squares(p, np.inf)
            below **= 0.5
            scores = self._drawn(sums[y, p])
        scores /= below
        return scores

    def _drawn(self, sums: Values) -> Array:
        return self.draws.weights @ self.device.put(sums)

    def _squares(self, series: int, instead: float) -> Array:
        """Each draw's sum of squares, with `instead` for those that are only rounding."""
        if series not in self._known:
            squares = self._drawn(self.sums[series, series])
            self._known[series] = filled(
                squares, squares <= 1e-12 * squares[0, :], instead, self.device
            )
        return self._known[series]

    def _baseline(self, model: int) -> tuple[Values, Values]:
        """What the error of a predicted baseline adds to each block's: evenly, and by chance."""
        paired, first = self.models[model], slice(self.draws.distinct)
        runs = [block.run for block in self.draws.blocks[first]]
        shared = np.array([[paired.inputs[run].group == SHARED] for run in runs])
        samples = self.samples * shared if shared.any() else self.samples
        share, offsets = ratio(samples, samples.sum(axis=0)), paired.offsets(self.columns)
        errors = (self.totals[self.plain] - self.totals[self.predicted[model]])[first]
        crossed = 2 * offsets[runs] * errors * np.sqrt(ratio(self.samples, self.counts[first]))
        whole = np.sum(paired.counts[:, self.columns] * offsets**2, axis=0)
        return share * whole, crossed - share * crossed.sum(axis=0)

    def _baseline_by_run(self) -> Values:
        """How much more that error varies if each run's offset is one draw, not one a block.

        One run cannot show how its level varies. If it drifts, the level is taken to vary as a
        random walk's does: 3.3 times as much as its slowest cosine.
        """
        first, *other = (self._baseline(model)[1] for model in range(len(self.models)))
        by_block = first - other[0] if other else first
        runs = np.array([block.run for block in self.draws.blocks[: self.draws.distinct]])
        if not np.ptp(runs):
            wave = np.cos(np.pi * (np.arange(len(runs)) + 0.5) / len(runs))
            steady = (
                np.sum(np.diff(by_block, axis=0) ** 2, axis=0) * len(runs) / (len(runs) - 1) / 2
            )
            return np.asarray(np.pi**2 / 3 * np.maximum(2 * (wave @ by_block) ** 2 - steady, 0))
        by_run = (runs == np.unique(runs)[:, None]) @ by_block
        between = np.sum(by_run**2, axis=0) * len(by_run) / max(len(by_run) - 1, 1)
        return np.asarray(np.maximum(between - np.sum(by_block**2, axis=0), 0))


def _power(paired: Paired, series: int, columns: slice) -> Values:
    """Each run's sum of squares about its baseline, (runs, channels)."""
    runs = paired.series[series]
    within = [each.summary.variance[columns] * each.scale(columns) ** 2 for each in runs]
    levels = np.array([each.level(columns) for each in runs]) - paired.baselines(series, columns)
    return np.asarray(paired.counts[:, columns] * np.nan_to_num(within + levels**2))
