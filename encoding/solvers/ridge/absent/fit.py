"""Fitting targets that lack runs, whichever those are, by `elimination`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

import numpy as np

from encoding.solvers.ridge.absent.elimination import Eliminator, RunSet
from encoding.solvers.ridge.from_samples import Factored, run_means, stacked_responses
from encoding.solvers.ridge.leave_out import SampleFactor, spectral_filter
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.sample_scoring import SampleCandidate
from encoding.solvers.ridge.search import Choice, choose
from streams.compute.devices import Array, rows_of, to_host
from streams.matrices import Indices, Values

Lacking = tuple[list[int], Indices]
"""Some runs, and the targets that were recorded in just those."""


class _PatternCandidate:
    """A factor of all the runs, applied to `responses` that are zero outside their `patterns`."""

    validated = True

    def __init__(
        self,
        whole: Factored,
        factor: SampleFactor,
        patterns: list[RunSet],
        responses: Array,
        squares: Values,
        room: int,
    ) -> None:
        self.whole, self.factor, self.patterns, self.room = whole, factor, patterns, room
        self.alphas, self.squares, self.device = factor.alphas, squares, whole.problem.device
        self.plain = self._as_if_complete(responses)

    def _as_if_complete(self, responses: Array) -> SampleCandidate:
        freedom = self.whole.problem.freedom
        return SampleCandidate(self.factor, [], responses, self.squares, freedom, self.device)

    def estimate(self) -> Values:
        return self.plain.estimate()

    def _by_penalty(self, penalties: Indices) -> Iterator[tuple[Eliminator, Indices]]:
        vectors, folds = self.plain.vectors, self.whole.folds
        for penalty in np.unique(penalties).tolist():
            alpha, count = self.alphas[penalty], vectors.shape[1]
            form = spectral_filter(self.factor.values, alpha, count, self.plain.dtype)
            pairs = np.flatnonzero(penalties == penalty)
            yield Eliminator(vectors, form, folds, self.room, self.device), pairs

    def _by_pattern(self, targets: Indices) -> Iterator[tuple[RunSet, slice]]:
        stop = 0
        for pattern, alike in groupby(self.patterns[target] for target in targets):
            yield pattern, slice(stop, stop := stop + len(list(alike)))

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        losses, device = np.full(len(targets), np.inf), self.device
        for eliminator, pairs in self._by_penalty(penalties):
            responses = rows_of(self.plain.responses, targets[pairs], device)
            coordinates = rows_of(self.plain.coordinates, targets[pairs], device)
            residuals = eliminator.residuals(responses, coordinates)
            for pattern, own in self._by_pattern(targets[pairs]):
                with suppress(np.linalg.LinAlgError):
                    eliminator.take_out(pattern.gaps)
                    found = eliminator.held_out_loss(pattern, responses[own, :], residuals[own, :])
                    losses[pairs[own]] = to_host(found)
        return losses

    def coefficients(self, penalties: Indices, targets: Indices) -> Array:
        device, parts = self.device, []
        for eliminator, pairs in self._by_penalty(penalties):
            responses = rows_of(self.plain.responses, targets[pairs], device)
            for pattern, own in self._by_pattern(targets[pairs]):
                eliminator.take_out(pattern.gaps)
                parts.append(eliminator.filled(responses[own, :]))
        order = np.argsort(np.argsort(penalties, kind="stable"))
        filled = device.xp.take(device.xp.concat(parts), device.put(order), axis=0)
        return self._as_if_complete(filled).coefficients(penalties, np.arange(len(targets)))


def fit_lacking(
    whole: Factored, labels: list[Indices], lacking: Sequence[Lacking], width: int, room: int
) -> Choice:
    """The targets of each pattern in turn. At most `width` columns are read at a time."""
    problem, device = whole.problem, whole.problem.device
    patterns: list[RunSet] = []
    for runs, own in lacking:
        patterns += [RunSet.of(problem, whole.folds, labels, runs)] * len(own)
    targets = np.concatenate([own for _, own in lacking])
    levels = np.array([each.response.level()[targets] for each in problem.recordings])
    counts = np.array([each.count for each in problem.recordings])
    offsets, shares, stop = np.zeros(levels.shape), np.zeros(levels.shape), 0
    for runs, own in lacking:
        at = slice(stop, stop := stop + len(own))
        offsets[runs, at] = problem.about_baselines(levels[runs, at], np.array(runs), counts[runs])
        shares[runs, at] = (counts[runs] / counts[runs].sum())[:, None]
    responses = _scattered_responses(problem, targets, offsets, width)
    squares = np.array(
        [
            sum(np.square(row[f.samples[f.scored]], dtype=float).sum() for f in pattern.folds)
            for row, pattern in zip(to_host(responses), patterns, strict=True)
        ]
    )

    def candidate(index: int, some: Indices) -> _PatternCandidate:
        own = [patterns[each] for each in some], rows_of(responses, some, device), squares[some]
        return _PatternCandidate(whole, whole.factors[index], *own, room)

    chosen = choose(candidate, len(whole.factors), len(targets), problem.screened, device)
    alpha, weighting, loss, coefficients = chosen
    coefficients = whole.without_drift(coefficients)
    predicted = whole.mean_predictions(coefficients, weighting, run_means(problem, whole.found))
    intercept = (shares * (levels - predicted.T)).sum(axis=0) * problem.penalties.fit_intercept
    cv_r2 = 1 - loss / np.where(squares > 0, squares, np.nan)
    return Choice(alpha, weighting, cv_r2, intercept, to_host(coefficients))


def _scattered_responses(problem: Problem, targets: Indices, offsets: Values, width: int) -> Array:
    """As `stacked_responses`, for `targets` in any order. They are zero where they are absent."""
    order, parts, device = np.argsort(targets), [], problem.device
    for some in np.split(order, np.flatnonzero(np.diff(targets[order] // width)) + 1):
        first, last = targets[some[[0, -1]]].tolist()
        columns = slice(first, last + 1)
        parts.append(stacked_responses(problem, columns, targets[some] - first, offsets[:, some]))
    return device.xp.take(device.xp.concat(parts), device.put(np.argsort(order)), axis=0)
