"""Nyström ridge with no product of two large matrices: (ΦᵀΦ + αI) w = Φᵀy by conjugate gradients.

A step is one sweep over the tiles of K_nm, for all targets and penalties at once. ΦᵀΦ of a random
few samples a centre preconditions every penalty, and says where each target's search begins.
Penalties are compared on every fifth fold, held out together.
"""

from collections.abc import Iterator
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.kernel.function import chosen_rows
from encoding.solvers.kernel.nystrom.tiles import Span, Tiles
from encoding.solvers.ridge.search import Choice
from encoding.solvers.ridge.solver import Prepared
from encoding.solvers.ridge.spectrum import distinct_penalties, generalised_loss, penalty_grid
from streams.compute.algebra import conjugate_gradients, resolved_spectrum
from streams.compute.devices import Array, to_host
from streams.compute.work import Workspace
from streams.matrices import Flags, Indices
from streams.storage.fingerprints import fingerprint

SAMPLES_A_CENTRE = 4
PENALTIES_AT_ONCE = 8
# Penalties are told apart by far coarser solutions than the one that is kept.
_SEARCH_SLACK = 10


class Sketch(NamedTuple):
    """ΦᵀΦ ≈ gain · axesᵀ diag(values) axes, from the valid samples at `positions`."""

    values: NDArray[np.float64]
    axes: Array
    gain: float
    positions: Indices
    weights: NDArray[np.float64]


def _sketched_rows(
    tiles: Tiles, positions: Indices, weights: NDArray[np.float64]
) -> Iterator[tuple[Array, slice]]:
    """The weighted rows of K_nm at `positions`, about their mean, each lot with its place."""
    problem, device, start = tiles.problem, tiles.device, 0
    mean = device.put(tiles.mean * problem.penalties.fit_intercept, tiles.dtype)
    for rows in chosen_rows(tiles.design, problem.runs, positions):
        place = slice(start, start := start + len(rows))
        tile = tiles.basis.columns(device.put(rows))
        tile -= mean
        tile *= device.put(weights[place, None], tiles.dtype)
        yield tile, place


def _sketch(tiles: Tiles, order: Indices, n_centres: int) -> Sketch:
    """`order` is a shuffle of the valid samples of all runs, whose first ones are the centres."""
    problem, device, basis = tiles.problem, tiles.device, tiles.basis
    counts = [each.count for each in problem.recordings]
    taking_part = np.repeat(np.isin(np.arange(len(counts)), problem.runs), counts)
    centres, others = (part[taking_part[part]] for part in np.split(order, [n_centres]))
    drawn = others[: max(SAMPLES_A_CENTRE * len(basis.centres), 2000)]
    gain = max(len(others), 1) / max(len(drawn), 1)
    # A centre's row can dominate its own column, so all are taken, each standing for itself alone.
    positions = np.sort(np.concatenate([centres, drawn]))
    weights = np.where(np.isin(positions, centres), gain**-0.5, 1.0)
    positions = (np.cumsum(taking_part) - 1)[positions]
    gram = device.zeros((basis.whitening.shape[1],) * 2, tiles.dtype)
    for tile, _ in _sketched_rows(tiles, positions, weights):
        features = basis.whiten(tile)
        gram += features.T @ features
    values, axes = resolved_spectrum(gram, tiles.dtype, device)
    return Sketch(values, to_host(axes), gain, positions, weights)


def _learn_and_sketch(tiles: Tiles, order: Indices, n_centres: int) -> tuple[Any, ...]:
    tiles.learn_baselines()
    return _sketch(tiles, order, n_centres), tiles.mean, tiles.loadings


def prepare(work: Workspace, tiles: Tiles, order: Indices, n_centres: int) -> Prepared:
    step = {fingerprint(tiles.problem.runs): (tiles, order, n_centres)}
    # A worker, or an earlier attempt, may have learnt the baselines in place of these tiles.
    ((sketch, tiles.mean, tiles.loadings),) = work.map("Sketching", _learn_and_sketch, step)
    cells = np.concatenate([tiles.design.cells[run] for run in tiles.problem.runs])
    folds, split = tiles.problem.folds.among(cells[tiles.valid]), None
    if len(folds):
        fifth = slice(min(2, len(folds) - 1), None, 5)
        train, test = folds.train[fifth].all(axis=0), folds.test[fifth].any(axis=0)
        split = np.take(train, cells) & tiles.valid, np.take(test, cells) & tiles.valid
    return partial(_solve, tiles, Sketch(*sketch), split)


class _Targets:
    """Some targets among a block of columns, and the ridge systems that they pose."""

    def __init__(self, tiles: Tiles, sketch: Sketch, columns: slice, targets: Indices) -> None:
        self.tiles, self.sketch, self.columns, self.targets = tiles, sketch, columns, targets
        self.device, self.dtype, problem = tiles.device, tiles.dtype, tiles.problem
        self.whitening, self.reading = tiles.basis.on_device, Lock()
        counts = np.array([each.count for each in problem.present])
        levels = np.array([each.response.level(columns)[targets] for each in problem.present])
        offsets = problem.about_baselines(levels, np.array(problem.runs), counts)
        self.offsets = dict(zip(problem.runs, offsets.astype(self.dtype), strict=True))
        self.level = counts @ levels / counts.sum()

    def read(self, span: Span) -> NDArray[Any]:
        """The responses about their baselines, (targets, samples), and zero where invalid."""
        response = self.tiles.problem.recordings[span.run].response
        with self.reading:
            values = response.read(span.start, span.stop, self.columns, self.dtype)
        values = values[:, self.targets] + self.offsets[span.run]
        return np.where(self.tiles.valid[span.place], values.T, 0)

    def cross(self, wanted: Flags) -> Array:
        """YᵀΦ over the `wanted` samples."""
        tiles = self.tiles
        total = tiles.sum(
            lambda tile, span: tiles.only(self.device.put(self.read(span)), span, wanted) @ tile,
            wanted,
        )
        return self.device.put(total, self.dtype) @ self.whitening

    def errors(self, weights: Array, which: Indices, wanted: Flags) -> NDArray[np.float64]:
        """The squared error of each row of `weights`, whose target is in `which`."""
        tiles, dual = self.tiles, weights @ self.whitening.T

        def squares(tile: Array, span: Span) -> Array:
            residual = self.device.put(self.read(span)[which]) - dual @ tile.T
            return self.device.xp.vecdot(tiles.only(residual, span, wanted), residual)

        return to_host(tiles.sum(squares, wanted))

    def first_guess(self, alphas: NDArray[np.float64]) -> tuple[Indices, NDArray[np.float64]]:
        """From the sketch's samples: each target's best penalty, and the share left unexplained."""
        tiles, sketch, device = self.tiles, self.sketch, self.device
        sampled = np.zeros(len(tiles.valid), bool)
        sampled[np.flatnonzero(tiles.valid)[sketch.positions]] = True
        parts = [self.read(span)[:, sampled[span.place]] for span in tiles.spans]
        responses = np.concatenate(parts, axis=1) * sketch.weights.astype(self.dtype)
        cross = sum(
            device.put(responses[:, place]) @ tile
            for tile, place in _sketched_rows(tiles, sketch.positions, sketch.weights)
        )
        coordinates = to_host(cross @ self.whitening @ sketch.axes.T).astype(np.float64)
        powers = coordinates**2 / np.where(sketch.values > 0, sketch.values, np.inf)
        squares = np.square(responses, dtype=np.float64).sum(axis=1)
        fitted = (sketch.values / (sketch.values + alphas[:, None])).T
        spent = fitted.sum(axis=0) / np.sum(sketch.weights**2)
        losses = generalised_loss(squares, powers @ (fitted * (2 - fitted)), spent)
        return losses.argmin(axis=1), losses.min(axis=1) / np.where(squares > 0, squares, np.inf)

    def solve(
        self, wanted: Flags, right: Array, alpha: NDArray[np.float64], start: Array | None, tol: Any
    ) -> Array:
        """A row of weights for each row of `right`, fitted to the `wanted` samples."""
        tiles, sketch, device, xp = self.tiles, self.sketch, self.device, self.device.xp
        values = sketch.values * (sketch.gain * wanted.sum() / tiles.valid.sum())
        # Directions that the sketch could not resolve are at most as strong as its weakest.
        values = np.maximum(values, values[values > 0].min(initial=values.max()))
        shrinkage = device.put(1 / (values + alpha[:, None]), self.dtype)
        penalty = device.put(alpha[:, None], self.dtype)

        def apply(rows: Array) -> Array:
            going = np.flatnonzero(to_host(xp.any(rows != 0, axis=1)))
            dual = xp.take(rows, device.put(going), axis=0) @ self.whitening.T
            total = tiles.sum(lambda K, span: tiles.only(dual @ K.T, span, wanted) @ K, wanted)
            image = np.zeros(rows.shape, self.dtype)
            image[going] = to_host(xp.astype(total, rows.dtype) @ self.whitening)
            return device.put(image) + penalty * rows

        def precondition(rows: Array) -> Array:
            return (rows @ sketch.axes.T * shrinkage) @ sketch.axes

        tol = device.put(tol, self.dtype)
        return conjugate_gradients(apply, precondition, right, start, tol, device)


def _search(
    block: _Targets,
    split: tuple[Flags, Flags],
    alphas: NDArray[np.float64],
    guess: Indices,
    tol: NDArray[np.float64],
) -> tuple[Indices, NDArray[np.float64], NDArray[Any]]:
    """Each target's penalty, held-out R² and weights. It walks until both neighbours are worse."""
    (train, test), device, sketch = split, block.device, block.sketch
    right, everyone = to_host(block.cross(train)), np.arange(len(guess))
    penalties, losses = np.arange(len(alphas)), np.full((len(guess), len(alphas)), np.inf)
    # The sketch can miss a faint signal in weak directions, so those are always tried.
    bulk = np.searchsorted(alphas, sketch.gain * np.quantile(sketch.values, 0.75))
    planned = np.abs(penalties - guess[:, None]) <= 1
    planned |= (penalties >= bulk) & (penalties < guess[:, None]) & ((penalties - bulk) % 2 == 0)
    weights, scored, best = np.zeros_like(right), np.zeros_like(planned), guess
    wanted = planned.copy()
    while wanted.any():
        wanted &= np.cumsum(wanted, axis=1) <= PENALTIES_AT_ONCE
        which, penalty = np.nonzero(wanted)
        start = device.put(weights[which]) if scored.any() else None
        found = block.solve(train, device.put(right[which]), alphas[penalty], start, tol[which])
        losses[which, penalty] = block.errors(found, which, test)
        scored |= wanted
        best = losses.argmin(axis=1)
        won = penalty == best[which]
        weights[which[won]] = to_host(found)[won]
        wanted = ((np.abs(penalties - best[:, None]) <= 1) | planned) & ~scored
    squares = block.errors(device.put(0 * weights), everyone, test)
    return best, 1 - losses.min(axis=1) / np.where(squares > 0, squares, np.nan), weights


def _solve(
    tiles: Tiles,
    sketch: Sketch,
    split: tuple[Flags, Flags] | None,
    columns: slice,
    targets: Indices,
) -> Choice:
    sketch = sketch._replace(axes=tiles.device.put(np.asarray(sketch.axes)))
    problem, device, block = tiles.problem, tiles.device, _Targets(tiles, sketch, columns, targets)
    alphas, values = problem.penalties.alphas, sketch.values * sketch.gain
    if alphas is None:
        alphas = penalty_grid(values, interpolates=False)
    alphas = alphas[distinct_penalties(alphas, values)]
    best, unexplained = block.first_guess(alphas)
    # The solver's error must be small beside the noise too, however little of that there is.
    tol = problem.penalties.tol * np.sqrt(np.clip(4 * unexplained, 1e-4, 1))
    cv_r2, start = np.full(len(targets), np.nan), None
    if split is not None:
        best, cv_r2, start = _search(
            block, split, alphas, best, np.minimum(_SEARCH_SLACK * tol, 0.1)
        )
        start = device.put(start)
    weights = block.solve(tiles.valid, block.cross(tiles.valid), alphas[best], start, tol)
    dual = to_host(weights @ block.whitening.T)
    intercept = (block.level - dual @ tiles.mean) * problem.penalties.fit_intercept
    return Choice(alphas[best], np.zeros(len(targets), np.intp), cv_r2, intercept, dual)
