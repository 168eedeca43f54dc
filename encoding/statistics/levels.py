"""The slowest part of the data, taken out of the blocks that share it.

Blocks are not independent if their run has an offset of its own, or drifts like a random walk: one
chance agreement of two levels then counts in every block. So the blocks' means are rewritten as
contrasts: one half of the days against the other, then of a day's runs, and then cosines over a
run's blocks. These are nearly independent whatever the spectrum. Each is a unit of its own, with
the product c_y · c_ŷ, and the blocks keep what varies about those means. Totals are unchanged.

Cosines would spread one loud block over all of them, and a run's mean may go with its slope. So the
levels are also given one by one, and run by run. The view that shows the most variance counts.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from encoding.scores import Paired
from encoding.statistics.layers import LayerPiece
from streams.matrices import Values

# A short run is a single block, with no level of its own. Several in a row share one.
_RUNS_A_LEVEL, _MOST_LEVELS = 5, 8
_MOST_IN_A_RUN, _MOST_RUNS = 16, 256
_ENOUGH_UNITS = 4


class _BlockPlace(NamedTuple):
    """`run` is -1 for the runs that are one block each."""

    layer: int
    baseline: str
    day: int
    run: int


class Levels:
    """Consecutive blocks make a cell, which has one level.

    With `centred`, the runs that share a baseline have a mean of zero, which is then no contrast.
    """

    def __init__(self, paired: Paired, blocks: Sequence[LayerPiece], centred: bool) -> None:
        cut = np.bincount([block.run for block in blocks]) > 1
        places = [
            _BlockPlace(
                b.layer, paired.inputs[b.run].group, paired.days[b.run], b.run if cut[b.run] else -1
            )
            for b in blocks
        ]
        self.cell, self.places = np.empty(len(blocks), int), list[_BlockPlace]()
        for place, own in _stretches(sorted(range(len(blocks)), key=places.__getitem__), places):
            count = min(len(own), _MOST_IN_A_RUN)
            if place.run < 0:
                count = min(max(len(own) // _RUNS_A_LEVEL, 1), _MOST_LEVELS)
            self.cell[own] = len(self.places) + np.arange(len(own)) * count // len(own)
            self.places += [place] * count
        cells, edges = range(len(self.places)), list[tuple[int, int, int]]()
        for _, own in _stretches(cells, [place[:2] for place in self.places]):
            first, stop = own[0], own[-1] + 1
            edges += self._halves(first, stop)
            if not centred or self.places[first].day != self.places[stop - 1].day:  # against zero
                edges.append((first, stop, stop))
        self.halves = np.array(edges, int).reshape(-1, 3)
        """Cells [a, b) against [b, c), or against zero if b is c."""
        sizes = np.bincount(self.cell, [block.count for block in blocks])
        self.cosines = np.zeros((0, len(cells)))
        """(cosines, cells): what makes contrasts of the cells' totals."""
        self.singles = np.zeros((0, len(cells)))
        """The same for each cell of a run against the run's mean."""
        for place, own in _stretches(cells, self.places):
            if place.run >= 0:
                roots = np.sqrt(sizes[own])[:, None]
                self.singles = np.pad(self.singles, ((len(own), 0), (0, 0)))
                self.singles[: len(own), own] = np.eye(len(own)) / roots - roots / sizes[own].sum()
                self.cosines = np.pad(self.cosines, ((len(own) - 1, 0), (0, 0)))
                self.cosines[: len(own) - 1, own] = _cosines(sizes[own].astype(float))

        self.runs = _Runs(blocks, places)
        self.contrasts = len(self.halves) + len(self.cosines)
        self.units = self.contrasts + len(self.singles) + len(self.runs.members)

    def variance(self, drawn: Values, changes: Values) -> Values:
        """A score's variance, from that of the blocks and how it `changes` without each unit."""
        ends = np.cumsum([len(self.halves), len(self.cosines), len(self.singles)])
        halves, _, singles, runs = np.split(changes, ends)
        share = 1 - 1 / max(len(runs), 2)
        views = [
            _jackknife(changes[: ends[1]]),
            _jackknife(halves) + _jackknife(singles),
            _jackknife(runs[self.runs.cut])
            * (share if len(runs) < 3 else 1),  # two runs give only one contrast
        ]
        return np.asarray(np.maximum(drawn + np.max(views, axis=0), share * _jackknife(runs)))

    def _halves(self, first: int, stop: int) -> list[tuple[int, int, int]]:
        """Cut near the middle, between days if there are several, and never within a run."""
        cuts = [
            (before.day == after.day, abs(2 * cut - first - stop), cut)
            for cut, (before, after) in enumerate(pairwise(self.places[first:stop]), first + 1)
            if before != after or before.run < 0
        ]
        if not cuts:
            return []
        cut = min(cuts)[-1]
        return [(first, cut, stop), *self._halves(first, cut), *self._halves(cut, stop)]

    def split(
        self, counts: Values, totals: Values, products: Values, pairs: NDArray[np.intp]
    ) -> tuple[Values, Values]:
        """The `products` of `pairs` of series within the blocks, and in each of the units.

        The units are the contrasts, which add up with the blocks, and then the two other views.

        `counts` is (blocks, channels), `totals` (series, blocks, channels), `products` (pairs,
        blocks, channels) and `pairs` (2, pairs).
        """
        members = (self.cell == np.arange(len(self.places))[:, None]).astype(float)
        sizes, sums = members @ counts, members @ totals
        own = totals - counts * (sums / sizes.clip(1))[:, self.cell]
        about_own, about_cell = (
            each[pairs].prod(axis=0) / counts.clip(1) for each in (totals, own)
        )
        within = products - about_own + about_cell
        # Of two blocks, one lies as far above their level as the other below, and the product of
        # their means counts twice. So for a block with a share h of its cell, that product varies
        # 1 / √(1 − h) times as much. Taking it back in proportion to size keeps squares positive.
        others = sizes[self.cell] - counts
        added = (np.sqrt(1 + counts / np.where(others > 0, others, np.inf)) - 1) * about_cell
        within += added
        squares = {a: within[i].clip(0) for i, (a, b) in enumerate(pairs.T) if a == b}
        shares = np.sqrt([squares[a] * squares[b] for a, b in pairs.T])
        whole = shares.sum(axis=1, keepdims=True)
        within -= added.sum(axis=1, keepdims=True) * shares / np.where(whole > 0, whole, np.inf)
        by_run = self.runs.parts(counts, totals, products, about_own, pairs)
        return within, np.hstack([self._contrasts(sizes, sums)[pairs].prod(axis=0), by_run])

    def _contrasts(self, sizes: Values, sums: Values) -> Values:
        """(series, contrasts and singles, channels)."""
        cells, (a, b, c) = np.arange(len(sizes)), self.halves.T[:, :, None]
        sides = [((low <= cells) & (cells < high)).astype(float) for low, high in ((a, b), (b, c))]
        m, n = (side @ sizes for side in sides)
        difference = sides[0] @ sums / m.clip(1) - sides[1] @ sums / n.clip(1)
        halves = difference * np.sqrt(np.where(b == c, m, m * n / (m + n).clip(1)))
        return np.concatenate([halves, self.cosines @ sums, self.singles @ sums], axis=1)


class _Runs:
    """What goes with a run: its levels or, if it is one block, all of it.

    The baseline is found again without the run, or the others would still mirror its offset.
    """

    def __init__(self, blocks: Sequence[LayerPiece], places: Sequence[_BlockPlace]) -> None:
        groups = _stretches(range(len(blocks)), [(block.layer, block.run) for block in blocks])
        baselines = np.unique([str(place[:2]) for place in places], return_inverse=True)[1]
        # A run of several blocks with a baseline of its own has only the levels of the other views.
        runs = [
            own
            for _, own in (groups if len(groups) <= _MOST_RUNS else [])
            if len(own) == 1 or len(own) < np.sum(baselines == baselines[own[0]])
        ]
        self.cut = np.array([len(own) > 1 for own in runs], bool)
        self.members = np.zeros((len(runs), len(blocks)))
        for flags, own in zip(self.members, runs, strict=True):
            flags[own] = 1
        self.others = (baselines[[own[0] for own in runs], None] == baselines) - self.members

    def parts(
        self, counts: Values, totals: Values, whole: Values, levels: Values, pairs: NDArray[np.intp]
    ) -> Values:
        """(pairs, runs, channels), from the blocks' `whole` products and those of their means."""
        (m, own), (n, others) = ((e @ counts, e @ totals) for e in (self.members, self.others))
        parts = np.where(self.cut[:, None], self.members @ levels, self.members @ whole)
        difference = own / m.clip(1) - others / n.clip(1)
        apart = difference[pairs].prod(axis=0) * m * n / (m + n).clip(1)
        return np.asarray(parts + (n > 0) * (apart - own[pairs].prod(axis=0) / m.clip(1)))


def _cosines(sizes: Values) -> Values:
    """The terms of a random walk that are independent, made orthonormal for cells of any sizes."""
    middles, roots = (np.cumsum(sizes) - sizes / 2) / sizes.sum(), np.sqrt(sizes)
    waves = np.cos(np.pi * middles[:, None] * np.arange(len(sizes)))
    return np.asarray(np.linalg.qr(waves * roots[:, None])[0].T[1:] / roots)


def _stretches(indices: Iterable[int], keys: Sequence[Any]) -> list[tuple[Any, list[int]]]:
    """Consecutive indices that have one key."""
    return [(key, list(own)) for key, own in groupby(indices, keys.__getitem__)]


def _jackknife(changes: Values) -> Values:
    """The variance that some units give a score, from how it `changes` without each.

    What they all add alike is signal, where there are enough of them to tell it from chance.
    """
    squares = np.sum(changes**2, axis=0)
    if len(changes) < _ENOUGH_UNITS:
        return np.asarray(squares)
    return np.asarray(np.minimum(squares, (len(changes) + 1) * changes.var(axis=0, ddof=1)))
