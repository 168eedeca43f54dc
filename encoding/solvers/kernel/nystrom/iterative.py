"""Nyström ridge with no product of two large matrices: (ΦᵀΦ + αI) w = Φᵀy by conjugate gradients.

A step is one sweep over the tiles of K_nm, for all targets and penalties at once. ΦᵀΦ of a random
few samples a centre preconditions every penalty, and says where each target's search begins.
Penalties are compared on every fifth fold, held out together.

On a cluster, a sole block of targets is solved by one worker, and all share its sweeps.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import starmap
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.solvers.kernel.function import chosen_rows, joined
from encoding.solvers.kernel.nystrom.tiles import Span, Stretch, Tiles
from encoding.solvers.ridge.search import Choice, Chooser, choose, last_minimum
from encoding.solvers.ridge.solver import Prepared
from encoding.solvers.ridge.spectrum import generalised_loss
from streams.compute.algebra import conjugate_gradients, resolved_spectrum, zeroed
from streams.compute.crew import Crew, crew
from streams.compute.devices import Array, add_up, rows_of, to_host, with_rows
from streams.compute.resident import fetch, keep
from streams.compute.work import Workspace
from streams.matrices import Flags, Indices, Matrix, Values
from streams.sources import spans
from streams.storage.fingerprints import fingerprint

SAMPLES_A_CENTRE = 4
PENALTIES_AT_ONCE = 8
# Penalties are told apart by far coarser solutions than the one that is kept.
_SEARCH_SLACK = 10
# A card multiplies a tile by this many rows in the time that it takes to read it.
_FREE_ROWS = 32


class Sketch(NamedTuple):
    """ΦᵀΦ ≈ gain · axesᵀ diag(values) axes, from the valid samples at `positions`."""

    values: NDArray[np.float64]
    axes: Matrix
    gain: float
    positions: Indices
    weights: NDArray[np.float64]


def _sketched_rows(
    tiles: Tiles, positions: Indices, weights: NDArray[np.float64]
) -> Iterator[tuple[Array, slice]]:
    """The weighted rows of K_nm at `positions`, about their mean, each lot with its place."""
    problem, device, start = tiles.problem, tiles.device, 0
    mean = device.put(tiles.mean * problem.penalties.fit_intercept, tiles.dtype)
    lot = max(1024, device.tile(0) // (2 * max(tiles.basis.centres.shape)))
    for rows in chosen_rows(tiles.design, problem.runs, positions, lot):
        place = slice(start, start := start + rows.shape[0])
        tile = tiles.basis.columns(rows)
        tile -= mean
        tile *= device.put(weights[place, None], tiles.dtype)
        yield tile, place


def shuffled(design: LazyDesign) -> Indices:
    """The valid samples of all runs, in the order in which they are drawn."""
    return np.random.default_rng(design.plan.seed).permutation(design.shape[0])


def _sketch(tiles: Tiles, centres: Indices) -> Sketch:
    """`centres` are the places, among the valid samples of all runs, of those that were drawn."""
    problem, device, basis = tiles.problem, tiles.device, tiles.basis
    counts = [each.count for each in problem.recordings]
    taking_part = np.repeat(np.isin(np.arange(len(counts)), problem.runs), counts)
    others = shuffled(tiles.design)
    others = others[~np.isin(others, centres, kind="table")]
    if not (everyone := taking_part.all()):
        centres, others = centres[taking_part[centres]], others[taking_part[others]]
    drawn = others[: max(SAMPLES_A_CENTRE * len(basis.centres), 2000)]
    gain = max(len(others), 1) / max(len(drawn), 1)
    # A centre's row can dominate its own column, so all are taken, each standing for itself alone.
    positions = np.sort(np.concatenate([centres, drawn]))
    weights = np.where(np.isin(positions, centres), gain**-0.5, 1.0)
    positions = positions if everyone else (np.cumsum(taking_part) - 1)[positions]
    gram = device.zeros((basis.whitening.shape[1],) * 2, tiles.dtype)
    for tile, _ in _sketched_rows(tiles, positions, weights):
        features = basis.whiten(tile)
        gram += features.T @ features
    values, axes = resolved_spectrum(gram, tiles.dtype, device)
    return Sketch(values, keep(axes, device), gain, positions, weights)


def _learn_and_sketch(tiles: Tiles, centres: Indices) -> tuple[Any, ...]:
    tiles.learn_baselines()
    return _sketch(tiles, centres), tiles.mean, tiles.loadings


def prepare(work: Workspace, tiles: Tiles, centres: Indices) -> Prepared:
    step = {fingerprint(tiles.problem.runs): (tiles, centres)}
    # A worker, or an earlier attempt, may have learnt the baselines in place of these tiles.
    ((sketch, tiles.mean, tiles.loadings),) = work.map("Sketching", _learn_and_sketch, step)
    cells = np.concatenate([tiles.design.cells[run] for run in tiles.problem.runs])[:, None]
    folds, sets = tiles.problem.folds.among(cells[tiles.valid]), {"all": tiles.valid}
    if len(folds):
        fifth = slice(min(2, len(folds) - 1), None, 5)
        train, test = folds.train[fifth].all(axis=0), folds.test[fifth].any(axis=0)
        sets["train"], sets["test"] = (np.take(each, cells) & tiles.valid for each in (train, test))
    return partial(_solve, tiles, Sketch(*sketch), sets)


class _Sweeps:
    """Some targets among a block of columns, and sums over a `part` of the tiles.

    A sum is over the samples that one of the `sets` flags, and is None if the part has none.
    """

    def __init__(
        self, tiles: Tiles, sets: dict[str, Flags], columns: slice, targets: Indices, part: slice
    ) -> None:
        self.tiles, self.sets, self.columns, self.targets = tiles.part(part), sets, columns, targets
        self.device, self.dtype, problem = tiles.device, tiles.dtype, tiles.problem
        self.reading, self.kept = Lock(), dict[Span, Array]()
        counts = np.array([each.count for each in problem.present])
        levels = np.array([each.response.level(columns)[targets] for each in problem.present])
        offsets = problem.about_baselines(levels, np.array(problem.runs), counts)
        self.offsets = self.device.put(offsets, self.dtype)
        # Many short runs take a card many small steps to read, so it reads them once if it can.
        shelf, size = self.device.shelf, len(tiles.valid) * len(targets) * self.dtype.itemsize
        self.keeps = shelf is not None and shelf.holds(size)
        if shelf is not None and self.keeps:
            shelf.add(self, size, None)
        self.level = counts @ levels / counts.sum()

    def read(self, span: Span) -> Array:
        """The responses about their baselines, (targets, samples), and zero where invalid."""
        if (values := self.kept.get(span)) is None:
            values = joined([self._read(each) for each in span.stretches], self.device)
            values = zeroed(values, ~self.tiles.valid[span.place, 0], self.device).T
            if self.keeps:
                self.kept[span] = values
        return values

    def _read(self, stretch: Stretch) -> Array:
        problem, (run, start, stop, *_) = self.tiles.problem, stretch
        with self.reading:
            response = problem.recordings[run].response
            values = response.read(start, stop, self.columns, self.dtype, self.device)
        values = rows_of(values.T, self.targets, self.device).T
        values += self.offsets[problem.runs.index(run), :]
        return values

    def cross(self, name: str) -> Array | None:
        """YᵀK."""
        tiles, wanted = self.tiles, self.sets[name]
        return tiles.sum(lambda K, span: tiles.only(self.read(span), span, wanted) @ K, wanted)

    def times_gram(self, name: str, dual: Array) -> Array | None:
        """dual KᵀK."""
        tiles, wanted, dual = self.tiles, self.sets[name], self.device.put(dual)
        return tiles.sum(lambda K, span: tiles.only(dual @ K.T, span, wanted) @ K, wanted)

    def _squares(self, values: Array, span: Span, name: str) -> Array:
        xp, chosen = self.device.xp, self.tiles.only(values, span, self.sets[name])
        return xp.astype(xp.vecdot(chosen, values), xp.float64)

    def squares(self, name: str) -> Array | None:
        """Each target's squared error with no fit at all."""
        own = self.tiles.having(self.sets[name])
        return add_up(self._squares(self.read(s), s, name) for s in own) if own else None

    def errors(self, name: str, dual: Array, which: Array) -> Array | None:
        """The squared error of each row of `dual`, whose target is in `which`."""
        dual, which = self.device.put(dual), self.device.put(which)

        def squares(tile: Array, span: Span) -> Array:
            residual = self.device.xp.take(self.read(span), which, axis=0) - dual @ tile.T
            return self._squares(residual, span, name)

        return self.tiles.sum(squares, self.sets[name])


class _Targets:
    """The ridge systems that the targets of some `sweeps` pose."""

    def __init__(self, sweeps: Crew[_Sweeps], sketch: Sketch) -> None:
        self.sweeps, self.tiles, self.sketch = sweeps, sweeps.own.tiles, sketch
        self.device, self.dtype = self.tiles.device, self.tiles.dtype
        self.whitening, self.axes = self.tiles.basis.on_device, fetch(sketch.axes, self.device)

    def _total(self, sweep: Callable[..., Array | None], *arguments: Any) -> Array:
        return add_up(map(self.device.put, self.sweeps.ask(sweep, *arguments)))

    def cross(self, name: str) -> Array:
        """YᵀΦ over the samples of that name."""
        return self.device.put(self._total(_Sweeps.cross, name), self.dtype) @ self.whitening

    @cached_property
    def squares(self) -> NDArray[np.float64]:
        """Each target's held-out squared error with no fit at all."""
        return to_host(self._total(_Sweeps.squares, "test"))

    def errors(self, weights: Array, which: Array) -> NDArray[np.float64]:
        """The held-out squared error of each row of `weights`, whose target is in `which`."""
        return to_host(self._total(_Sweeps.errors, "test", weights @ self.whitening.T, which))

    def _sampled(self) -> Array:
        """The weighted responses at the sketch's samples."""
        tiles, device, places = self.tiles, self.device, self.sketch.positions
        places = places if tiles.valid.all() else np.flatnonzero(tiles.valid)[places]
        parts = []
        for span in tiles.spans:
            low, high = np.searchsorted(places, [span.place.start, span.place.stop])
            if high > low:
                own = places[low:high] - span.place.start
                parts.append(rows_of(self.sweeps.own.read(span).T, own, device))
        return joined(parts, device).T * device.put(self.sketch.weights, self.dtype)

    def first_guess(self, alphas: NDArray[np.float64]) -> tuple[Values, Values]:
        """From the sketch's samples: each penalty's loss, and the least share left unexplained."""
        sketch, device, responses = self.sketch, self.device, self._sampled()
        rows = _sketched_rows(self.tiles, sketch.positions, sketch.weights)
        cross = add_up(responses[:, place] @ tile for tile, place in rows)
        coordinates = device.put(cross @ self.whitening @ self.axes.T, np.float64)
        powers = coordinates**2 / device.put(np.where(sketch.values > 0, sketch.values, np.inf))
        squares = to_host(device.xp.sum(device.put(responses, np.float64) ** 2, axis=1))
        fitted = (sketch.values / (sketch.values + alphas[:, None])).T
        spent = fitted.sum(axis=0) / np.sum(sketch.weights**2)
        explained = to_host(powers @ device.put(fitted * (2 - fitted)))
        losses = generalised_loss(squares, explained, spent)
        return losses, losses.min(axis=1) / np.where(squares > 0, squares, np.inf)

    def solve(
        self, name: str, right: Array, alpha: NDArray[np.float64], start: Array | None, tol: Any
    ) -> Array:
        """A row of weights for each row of `right`, fitted to the samples of that name."""
        tiles, sketch, device, xp = self.tiles, self.sketch, self.device, self.device.xp
        share = np.count_nonzero(self.sweeps.own.sets[name]) / np.count_nonzero(tiles.valid)
        values = sketch.values * (sketch.gain * share)
        # Directions that the sketch could not resolve are at most as strong as its weakest.
        values = np.maximum(values, values[values > 0].min(initial=values.max()))
        penalty = device.put(alpha[:, None], np.float64)
        shrinkage = device.put(1 / (device.put(values) + penalty), self.dtype)
        penalty = device.put(penalty, self.dtype)

        def times_gram(rows: Array) -> Array:
            total = self._total(_Sweeps.times_gram, name, rows @ self.whitening.T)
            return xp.astype(total, rows.dtype) @ self.whitening

        def apply(rows: Array) -> Array:
            """Rows that have converged are zero, and are left out of the sweep."""
            looks = device.is_host or rows.shape[0] > _FREE_ROWS
            if not looks or (going := to_host(xp.any(rows != 0, axis=1))).all():
                return times_gram(rows) + penalty * rows
            at = np.flatnonzero(going)
            image = times_gram(rows_of(rows, at, device))
            return with_rows(xp.zeros_like(rows), at, image, device) + penalty * rows

        def precondition(rows: Array) -> Array:
            return (rows @ self.axes.T * shrinkage) @ self.axes

        tol = device.put(tol, self.dtype)
        return conjugate_gradients(apply, precondition, right, start, tol, device)


class _Candidate:
    """Some `targets` among those of a `block`. It keeps the weights that its search found best."""

    def __init__(self, block: _Targets, targets: Indices) -> None:
        self.block, self.targets, self.device = block, targets, block.device
        problem, sketch = block.tiles.problem, block.sketch
        self.alphas = problem.alphas(sketch.values * sketch.gain, np.ones(1))
        guesses, unexplained = (each[targets] for each in block.first_guess(self.alphas))
        self.guesses: Values = guesses
        # The solver's error must be small beside the noise too, however little of that there is.
        self.tol = problem.penalties.tol * np.sqrt(np.clip(4 * unexplained, 1e-4, 1))
        self.has_fold = "test" in block.sweeps.own.sets
        # A group's best penalty may lie beyond the end of one of its targets' walks.
        self.validated = self.has_fold and problem.penalties.is_shared
        self.squares = block.squares[targets] if self.has_fold else np.full(len(targets), np.nan)
        self.best: Array | None = None

    @cached_property
    def right(self) -> Array:
        return rows_of(self.block.cross("train"), self.targets, self.device)

    def _fold(
        self, penalties: Indices, which: Indices, start: Array | None
    ) -> tuple[Array, Values]:
        """Each pair's weights on the training samples, and their held-out error."""
        block, xp, rows = self.block, self.device.xp, self.device.put(which)
        right, tol = xp.take(self.right, rows, axis=0), np.minimum(_SEARCH_SLACK * self.tol, 0.1)
        start = None if start is None else xp.take(start, rows, axis=0)
        found = block.solve("train", right, self.alphas[penalties], start, tol[which])
        return found, block.errors(found, self.device.put(self.targets[which]))

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        lots = starmap(slice, spans(0, len(targets), PENALTIES_AT_ONCE * len(self.targets)))
        return np.concatenate([self._fold(penalties[at], targets[at], None)[1] for at in lots])

    def estimate(self) -> Values:
        """It walks until both neighbours are worse. Further losses follow the sketch's."""
        if not self.has_fold:
            return self.guesses
        device, sketch, guess = self.device, self.block.sketch, self.guesses.argmin(axis=1)[:, None]
        penalties, losses = np.arange(len(self.alphas)), np.full(self.guesses.shape, np.inf)
        # The sketch can miss a faint signal in weak directions, so those are always tried.
        bulk = np.searchsorted(self.alphas, sketch.gain * np.quantile(sketch.values, 0.75))
        planned = np.abs(penalties - guess) <= 1
        planned |= (penalties >= bulk) & (penalties < guess) & ((penalties - bulk) % 2 == 0)
        scored, wanted = np.zeros_like(planned), planned.copy()
        while wanted.any():
            wanted &= np.cumsum(wanted, axis=1) <= PENALTIES_AT_ONCE
            which, penalty = np.nonzero(wanted)
            found, losses[which, penalty] = self._fold(penalty, which, self.best)
            scored |= wanted
            best = last_minimum(losses)
            won = np.flatnonzero(penalty == best[which])
            weights = device.xp.zeros_like(self.right) if self.best is None else self.best
            self.best = with_rows(weights, which[won], rows_of(found, won, device), device)
            wanted = ((np.abs(penalties - best[:, None]) <= 1) | planned) & ~scored
        rises = (self.guesses + 1e-300) / (self.guesses.min(axis=1, keepdims=True) + 1e-300)
        worst = np.max(losses, axis=1, keepdims=True, where=scored, initial=0)
        return np.where(scored, losses, np.nextafter(worst * rises, np.inf))

    def coefficients(self, penalties: Indices, targets: Indices) -> Array:
        block, device = self.block, self.device
        right = rows_of(block.cross("all"), self.targets[targets], device)
        start = None if self.best is None else rows_of(self.best, targets, device)
        return block.solve("all", right, self.alphas[penalties], start, self.tol[targets])


def _solve(
    tiles: Tiles,
    sketch: Sketch,
    sets: dict[str, Flags],
    columns: slice,
    targets: Indices,
    chooser: Chooser = choose,
) -> Choice:
    with crew(partial(_Sweeps, tiles, sets, columns, targets), tiles.workers) as sweeps:
        block = _Targets(sweeps, sketch)
        alpha, weighting, loss, weights = chooser(
            lambda _, some: _Candidate(block, some), 1, len(targets), False, tiles.device
        )
        squares = block.squares if "test" in sets else 0 * loss
    dual = to_host(weights @ block.whitening.T)
    intercept = (sweeps.own.level - dual @ tiles.mean) * tiles.problem.penalties.fit_intercept
    cv_r2 = 1 - loss / np.where(squares > 0, squares, np.nan)
    return Choice(alpha, weighting, cv_r2, intercept, dual)
