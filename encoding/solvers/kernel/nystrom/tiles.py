"""K_nm a tile at a time, with baselines, drift and confounds out of its columns."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.solvers.kernel.nystrom.direct import Basis
from encoding.solvers.ridge.problem import Problem
from streams.compute.devices import Array, to_host
from streams.compute.threads import Job, run_jobs
from streams.matrices import Flags, Matrix
from streams.sources import spans


class Span(NamedTuple):
    run: int
    start: int
    stop: int
    place: slice
    """Where its samples are among those of the runs that take part, end to end."""


class Tiles:
    """Tiles of `height` rows. As many as fit in `room` bytes are kept, and the rest made again."""

    def __init__(
        self, design: LazyDesign, problem: Problem, basis: Basis, height: int, room: int
    ) -> None:
        self.design, self.problem, self.basis = design, problem, basis
        self.device, self.dtype = problem.device, problem.dtype
        self.valid = np.concatenate([each.flags() for each in problem.present])
        edges = np.cumsum([0, *(each.length for each in problem.present)]).tolist()
        self.spans = [
            Span(run, start, stop, slice(edge + start, edge + stop))
            for run, edge in zip(problem.runs, edges, strict=False)
            for start, stop in spans(0, problem.recordings[run].length, height)
        ]
        self.n_kept = room // (height * len(basis.centres) * self.dtype.itemsize)
        self.kept: dict[int, Array] = {}
        self.mean = np.zeros(len(basis.centres))
        self.loadings: dict[int, Matrix] = {}
        """For each group of runs, what its signals contribute to each column."""

    def _signals(self, span: Span) -> NDArray[Any]:
        """What is unpenalised, (samples, signals): orthogonal columns, each zero where invalid."""
        nuisance = self.problem.recordings[span.run].response.nuisance
        if nuisance is None:
            return self.valid[span.place, None].astype(self.dtype)
        return np.asarray(nuisance[span.start : span.stop], self.dtype)

    def learn_baselines(self) -> None:
        """Find `mean` and `loadings`, by regressing the columns on each group's signals."""
        device, groups = self.device, self.problem.groups
        products: dict[int, Any] = defaultdict(float)
        squares: dict[int, Any] = defaultdict(float)
        total = np.zeros(len(self.basis.centres))

        def project(tile: Array, span: Span) -> Array:
            return (
                device.put(np.vstack([self.valid[span.place], self._signals(span).T]), self.dtype)
                @ tile
            )

        def add(part: Array, span: Span) -> None:
            part = to_host(part).astype(np.float64)
            total[:] += part[0]
            products[groups[span.run]] += part[1:]
            squares[groups[span.run]] += np.square(self._signals(span), dtype=float).sum(axis=0)

        self._sweep(project, add, self.valid)
        for run in self.problem.runs:
            group, nuisance = groups[run], self.problem.recordings[run].response.nuisance
            if self.problem.penalties.fit_intercept or nuisance is not None:
                self.loadings[group] = (products[group] / squares[group][:, None]).astype(
                    self.dtype
                )
        for index, tile in self.kept.items():
            self._clean(tile, self.spans[index])
        self.mean = total / self.valid.sum()

    def _clean(self, tile: Array, span: Span) -> Array:
        if (found := self.loadings.get(self.problem.groups[span.run])) is not None:
            loadings = self.device.put(np.asarray(found))
            plain = self.problem.recordings[span.run].response.nuisance is None
            tile -= loadings if plain else self.device.put(self._signals(span)) @ loadings
        return tile

    def _sweep(
        self,
        function: Callable[[Array, Span], Array],
        add: Callable[[Array, Span], None],
        wanted: Flags,
    ) -> None:
        """`function` of each tile that has a `wanted` sample, on all cores. `add` gets the results
        in order, so that sums do not depend on the threads."""
        indices = [index for index, span in enumerate(self.spans) if wanted[span.place].any()]
        results: dict[int, Array] = {}
        waiting = indices[::-1]

        def job(index: int, rows: Any) -> None:
            span, tile = self.spans[index], self.kept.get(index)
            if tile is None:
                tile = self._clean(self.basis.columns(rows), span)
                if index < self.n_kept:
                    self.kept[index] = tile
            results[index] = function(tile, span)

        def collect() -> None:
            while waiting and waiting[-1] in results:
                add(results.pop(waiting[-1]), self.spans[waiting.pop()])

        def jobs() -> Iterator[list[Job]]:
            # Features are read here, in order and by one thread, as their sources may need.
            for index in indices:
                span = self.spans[index]
                rows = None if index in self.kept else self.design.rows(*span[:3], self.dtype)
                yield [partial(job, index, rows)]
                collect()

        run_jobs(jobs(), self.device)
        collect()

    def sum(self, function: Callable[[Array, Span], Array], wanted: Flags) -> Array:
        """Σ function(tile, span) in float64, over the tiles that have a `wanted` sample."""
        xp = self.device.xp
        total: Any = 0.0

        def add(part: Array, _: Span) -> None:
            nonlocal total
            total += xp.astype(part, xp.float64)

        self._sweep(function, add, wanted)
        return cast(Array, total)

    def only(self, values: Array, span: Span, wanted: Flags) -> Array:
        """`values`, (anything, samples), with zeros at the span's samples that are not `wanted`."""
        flags = wanted[span.place]
        return values if flags.all() else values * self.device.put(flags, self.dtype)
