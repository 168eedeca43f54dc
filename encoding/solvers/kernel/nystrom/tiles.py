"""K_nm a tile at a time, with baselines, drift and confounds out of its columns."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from encoding.design.lazy import LazyDesign
from encoding.solvers.kernel.function import joined
from encoding.solvers.kernel.nystrom.direct import CentreBasis
from encoding.solvers.ridge.problem import Problem
from streams.compute.crew import crew
from streams.compute.devices import Array, add_up, to_host
from streams.compute.devices.shelf import Shelf
from streams.compute.resident import fetch
from streams.compute.threads import Job, run_jobs
from streams.matrices import Flags, Matrix
from streams.sources import spans

T = TypeVar("T")

_A_WORKER = 2**24  # the fewest entries whose sweep repays asking another worker


class Stretch(NamedTuple):
    """Consecutive samples of one run."""

    run: int
    start: int
    stop: int
    place: slice
    """Where they are among those of the runs that take part, end to end."""
    within: slice
    """Where they are in their tile."""


@dataclass(frozen=True, eq=False)
class Span:
    """The samples of a tile. On a card, short runs share one."""

    stretches: list[Stretch]

    @property
    def place(self) -> slice:
        return slice(self.stretches[0].place.start, self.stretches[-1].place.stop)

    @property
    def height(self) -> int:
        return int(self.stretches[-1].within.stop)


def _cut(problem: Problem, height: int) -> list[Span]:
    shared = 0 if problem.device.is_host else height  # the cache prefers a short tile
    found: list[Span] = []
    done = 0
    for run in problem.runs:
        for start, stop in spans(0, problem.recordings[run].length, height):
            count = stop - start
            top = found[-1].height if found else height
            if top + count > shared:
                found.append(Span([]))
                top = 0
            places = slice(done, done + count), slice(top, top + count)
            found[-1].stretches.append(Stretch(run, start, stop, *places))
            done += count
    return found


class Tiles:
    """Tiles of up to `height` rows. As many as fit are kept, and the rest made again.

    They are kept on a card's shelf, or else in `room` bytes. Flags for the samples are columns,
    (samples, 1), so that they too go up to a card once. On a cluster, up to `workers` share the
    sweeps, and each makes and keeps only its `own` spans' tiles.
    """

    def __init__(
        self,
        design: LazyDesign,
        problem: Problem,
        basis: CentreBasis,
        height: int,
        room: int,
        alone: bool,
    ) -> None:
        self.design, self.problem, self.basis = design, problem, basis
        self.device, self.dtype = problem.device, problem.dtype
        self.valid = np.concatenate([each.flags() for each in problem.present])[:, None]
        self.spans, self.shelf = _cut(problem, height), self.device.shelf or Shelf(room)
        self.own, worth = self.spans, len(self.valid) * len(basis.centres) // _A_WORKER
        self.workers = min(worth, len(self.spans)) if alone else 1
        self.kept: dict[Span, Array] = {}
        self.mean = np.zeros(len(basis.centres))
        self.loadings: dict[int, Matrix] = {}
        """For each group of runs, what its signals contribute to each column."""

    def part(self, which: slice) -> Self:
        self.own = self.spans[which]
        return self

    def _heights(self) -> dict[int, int]:
        """How many rows each group of runs has in `_products`."""
        bases = [each.response.nuisance for each in self.problem.present]
        pairs = zip(self.problem.groups[self.problem.runs], bases, strict=True)
        return {group: 1 + (0 if basis is None else basis.shape[1]) for group, basis in pairs}

    def _products(self) -> Array:
        """For each group, the sum of its valid rows, and then their products with any signals."""
        problem, device, xp = self.problem, self.device, self.device.xp
        size = len(self.basis.centres)
        products = {g: device.zeros((h, size), np.float64) for g, h in self._heights().items()}

        def project(tile: Array, stretch: Stretch) -> Array:
            signals = [fetch(self.valid, device, stretch.place, dtype=self.dtype)]
            if (nuisance := self._nuisance(stretch)) is not None:
                signals.append(nuisance)
            return joined(signals, device, axis=1).T @ tile[stretch.within, :]

        def add(parts: list[Array], span: Span) -> None:
            for part, stretch in zip(parts, span.stretches, strict=True):
                products[problem.groups[stretch.run]] += xp.astype(part, xp.float64)

        self._sweep(lambda K, span: [project(K, each) for each in span.stretches], add, self.valid)
        return xp.concat(list(products.values()))

    def learn_baselines(self) -> None:
        """Find `mean` and `loadings`, by regressing the columns on each group's signals.

        Those are what is unpenalised: orthogonal columns, each zero where a sample is invalid.
        """
        problem, heights = self.problem, self._heights()
        squares: dict[int, Any] = defaultdict(float)
        with crew(self.part, self.workers) as tiles:
            products = add_up(map(to_host, tiles.ask(Tiles._products)))
        parts = np.split(products, np.cumsum(list(heights.values()))[:-1])
        for run, each in zip(problem.runs, problem.present, strict=True):
            nuisance = each.response.nuisance
            if nuisance is not None:
                squares[problem.groups[run]] += np.square(nuisance).sum(axis=0)[:, None]
            elif problem.penalties.fit_intercept:
                squares[problem.groups[run]] += np.full((1, 1), each.count)
        for group, part in zip(heights, parts, strict=True):
            if group in squares:
                own = part[-len(squares[group]) :]
                self.loadings[group] = (own / squares[group]).astype(self.dtype)
        for span, tile in self.kept.items():
            self._clean(tile, span)
        self.mean = np.sum([part[0] for part in parts], axis=0) / np.count_nonzero(self.valid)

    def _nuisance(self, stretch: Stretch) -> Array | None:
        nuisance = self.problem.recordings[stretch.run].response.nuisance
        rows = slice(stretch.start, stretch.stop)
        return None if nuisance is None else fetch(nuisance, self.device, rows, dtype=self.dtype)

    def _clean(self, tile: Array, span: Span) -> Array:
        for stretch in span.stretches:
            if (found := self.loadings.get(self.problem.groups[stretch.run])) is not None:
                loadings, signals = fetch(found, self.device), self._nuisance(stretch)
                part = tile[stretch.within, :]
                part -= loadings if signals is None else signals @ loadings
        return tile

    def _has_room(self, span: Span) -> bool:
        """Whether its tile can be kept, for which the room is then taken."""
        row = len(self.basis.centres) * self.dtype.itemsize
        size, spare = span.height * row, 0
        if self.shelf is self.device.shelf:  # the sketch, which comes later, is read more often
            spare = len(self.basis.centres) * row
        if has_room := self.shelf.holds(size + spare):
            self.shelf.add(span, size, None)
        return has_room

    def having(self, wanted: Flags) -> list[Span]:
        """Its own spans with a `wanted` sample."""
        return [span for span in self.own if wanted[span.place].any()]

    def _sweep(
        self, function: Callable[[Array, Span], T], add: Callable[[T, Span], None], wanted: Flags
    ) -> None:
        """`function` of each tile that has a `wanted` sample, on all cores. `add` gets the results
        in order, so that sums do not depend on the threads."""
        chosen = self.having(wanted)
        results: dict[Span, T] = {}
        waiting = chosen[::-1]

        def job(span: Span, rows: list[Array], keeps: bool) -> None:
            if (tile := self.kept.get(span)) is None:
                tile = self._clean(self.basis.columns(joined(rows, self.device)), span)
                if keeps:
                    self.kept[span] = tile
            results[span] = function(tile, span)

        def collect() -> None:
            while waiting and waiting[-1] in results:
                add(results.pop(waiting[-1]), waiting.pop())

        def jobs() -> Iterator[list[Job]]:
            # Features are read here, in order and by one thread, as their sources may need.
            for span in chosen:
                missing = [] if span in self.kept else span.stretches
                rows = [self.design.rows(*each[:3], self.dtype) for each in missing]
                yield [partial(job, span, rows, bool(missing) and self._has_room(span))]
                collect()

        run_jobs(jobs(), self.device)
        collect()

    def sum(self, function: Callable[[Array, Span], Array], wanted: Flags) -> Array | None:
        """Σ function(tile, span) in float64, over its own tiles with a `wanted` sample, if any."""
        xp = self.device.xp
        total: Any = 0.0

        def add(part: Array, _: Span) -> None:
            nonlocal total
            total += xp.astype(part, xp.float64)

        self._sweep(function, add, wanted)
        return None if isinstance(total, float) else cast(Array, total)

    def only(self, values: Array, span: Span, wanted: Flags) -> Array:
        """`values`, (anything, samples), with zeros at the span's samples that are not `wanted`."""
        if wanted[span.place].all():
            return values
        return values * fetch(wanted, self.device, span.place, dtype=self.dtype).T
