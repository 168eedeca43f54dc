"""The samples on which a kernel is learnt, and the held-out ones on which it is judged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from encoding.design.baselines import group_means
from encoding.design.lazy import LazyDesign
from encoding.design.plan import Shape
from encoding.holdout.folds import BLOCKS, Folds
from encoding.solvers.kernel.function import joined
from streams.compute.devices import Array, Device, rows_of
from streams.matrices import Flags, Indices, Values
from streams.sources import spans

MOST_TARGETS = 128
CENTRES = 400
"""Of a trial fit."""

ROUNDING = 1e-9
"""Values whose spread is below this share of their size are constant."""

_A_CENTRE, _FEWEST_ROWS = 45, 2400
_STRETCHES = 10
_MOST_VALUES = 2**24
_BLOCK_VALUES = 2**19


def held_out_folds(design: LazyDesign, seen: Flags | None = None) -> Folds:
    """A fifth of the folds, evenly spread among those that test no cell which has been `seen`.

    More are taken for targets that are absent or silent in those, as they could not be judged.
    """
    folds = design.folds
    free = np.arange(len(folds))
    if seen is not None and not (tested := (folds.test & seen).any(axis=1)).all():
        free = free[~tested]
    count = min(len(free), max(1, round(len(folds) / BLOCKS)))
    chosen = free[(2 * np.arange(count) + 1) * len(free) // max(2 * count, 1)]
    chosen = _testing_every_target(design, chosen, free)
    return Folds(folds.train[chosen], folds.test[chosen])


def _testing_every_target(design: LazyDesign, chosen: Indices, free: Indices) -> Indices:
    """`chosen`, and the `free` folds that test the most others, up to half of all the folds."""
    folds, fitted = design.folds, design.faults == 0
    varies = np.array([each.response.summary.variance[fitted] > 0 for each in design.recordings])
    if varies.all() or not len(chosen):
        return chosen
    holds = np.zeros((folds.test.shape[1], len(varies)), bool)
    for run, cells in enumerate(design.cells):
        holds[cells[cells >= 0], run] = True
    tests = folds.test @ holds @ varies

    def trained(held: Indices) -> Flags:
        return np.asarray(folds.train[held].all(axis=0) @ holds @ varies)

    while 2 * len(chosen) < len(folds):
        untested, kept = ~tests[chosen].any(axis=0), trained(chosen)
        harmless = [trained(np.r_[chosen, each])[kept].all() for each in free]
        if not (gains := tests[free][:, untested].sum(axis=1) * harmless).any():
            break
        chosen = np.sort(np.r_[chosen, free[gains.argmax()]])
    return chosen


def together(folds: Folds) -> Folds:
    """One fold that holds out what any of them does."""
    if not len(folds):
        return folds
    return Folds(np.atleast_2d(folds.train.all(axis=0)), np.atleast_2d(folds.test.any(axis=0)))


def positions_in(design: LazyDesign, cells: Flags) -> Indices:
    """The places, among the valid samples of all runs, of those in some `cells`."""
    return np.flatnonzero(np.concatenate([cells[each[each >= 0]] for each in design.cells]))


def sample_size(shape: Shape, centres: int) -> int:
    """How many samples are held while learning, for trial fits with so many `centres`."""
    wanted = min(_A_CENTRE * centres, _MOST_VALUES // shape.columns)
    return min(shape.samples, max(wanted, _FEWEST_ROWS))


def drawn(design: LazyDesign, positions: Indices, which: slice) -> Iterator[tuple[Array, Values]]:
    """X on the device, and Y of `which` targets on the host, at ascending `positions`."""
    device, seen = design.resources.device, 0
    height = max(64, device.tile(_BLOCK_VALUES) // max(design.shape[1], len(design.faults)))
    for run, recording in enumerate(design.recordings):
        low, high = np.searchsorted(positions, [seen, seen + recording.count])
        own = np.flatnonzero(recording.flags())[positions[low:high] - seen]
        seen += recording.count
        for first, last in spans(0, recording.length, height):
            low, high = np.searchsorted(own, [first, last])
            if high > low:
                first, last = int(own[low]), int(own[high - 1]) + 1
                rows = rows_of(design.rows(run, first, last), own[low:high] - first, device)
                targets = design.targets(run, first, last, np.float64, which)
                yield rows, targets[own[low:high] - first]


@dataclass(frozen=True, eq=False)
class Portion:
    """Samples in their order in time: X on the device, Y, and the baseline that each belongs to."""

    rows: Array
    targets: Values
    groups: Indices
    device: Device

    @classmethod
    def read(cls, design: LazyDesign, positions: Indices, which: slice) -> "Portion":
        rows, targets = zip(*drawn(design, positions, which), strict=True)
        ends = np.cumsum([each.count for each in design.recordings])
        groups = design.groups[np.searchsorted(ends, positions, side="right")]
        groups = np.unique(groups, return_inverse=True)[1]
        device = design.resources.device
        return cls(joined(rows, device), np.concatenate(targets), groups, device)

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def independent_targets(self) -> float:
        """How many uncorrelated targets would have as steady a mean R²."""
        lengths = np.linalg.norm(self.targets, axis=0)
        alike = self.targets[:, lengths > 0] / lengths[lengths > 0]
        return float(alike.shape[1] ** 2 / np.sum((alike.T @ alike) ** 2)) if alike.size else 1.0

    @cached_property
    def targets_there(self) -> Array:
        return self.device.put(self.targets)

    @cached_property
    def pieces(self) -> tuple[Indices, Indices, Indices]:
        """Of the samples that share a stretch of time and a baseline: each sample's piece, and each
        piece's stretch and baseline."""
        stretches = np.arange(len(self)) * min(_STRETCHES, len(self)) // len(self)
        found, places = np.unique(stretches * len(self) + self.groups, return_inverse=True)
        return places, *np.divmod(found, len(self))

    @cached_property
    def _numbers(self) -> tuple[Array, Array]:
        return self.device.put(np.arange(len(self.pieces[1]))), self.device.put(self.pieces[0])

    def membership(self, rows: slice) -> Array:
        """(pieces, `rows`) on the device. A product with it sums each piece."""
        every, own = self._numbers
        return self.device.put(every[:, None] == own[rows], np.float64)

    def about_baselines(self, values: Values) -> Values:
        return np.asarray(values - group_means(values, np.ones((len(self), 1)), self.groups))


@dataclass(frozen=True, eq=False)
class Sample:
    """Samples to `train` on and to `test` on, with targets about their baselines.

    Attributes
    ----------
    spreads : What each target has been divided by.
    order : Of the training samples, in which they serve as centres.
    """

    train: Portion
    test: Portion
    spreads: Values
    order: Indices
    device: Device

    @classmethod
    def draw(
        cls, design: LazyDesign, train: Indices, test: Indices, which: slice, size: int
    ) -> "Sample":
        """At most `size` of those at the positions `train` and `test`."""
        rng = np.random.default_rng(design.plan.seed)
        tested = min(len(test), size // 3)
        parts = [
            Portion.read(design, np.sort(rng.choice(each, count, replace=False)), which)
            for each, count in ((train, min(len(train), size - tested)), (test, tested))
        ]
        centred = [each.about_baselines(each.targets) for each in parts]
        # Taking a baseline from a silent target leaves rounding, which is not to be magnified.
        centred = [
            y * (y.std(axis=0) > ROUNDING * np.abs(p.targets).max(axis=0))
            for p, y in zip(parts, centred, strict=True)
        ]
        spreads = np.where(centred[0].any(axis=0), centred[0].std(axis=0), np.inf)
        fitted, held = (
            replace(p, targets=y / spreads) for p, y in zip(parts, centred, strict=True)
        )
        return cls(fitted, held, spreads, rng.permutation(len(fitted)), design.resources.device)

    def of_targets(self, targets: Indices) -> "Sample":
        train, test = (replace(p, targets=p.targets[:, targets]) for p in (self.train, self.test))
        return replace(self, train=train, test=test, spreads=self.spreads[targets])

    def some_rows(self, count: int) -> Array:
        """Random training rows. A greater `count` adds to them."""
        return rows_of(self.train.rows, np.sort(self.order[:count]), self.device)
