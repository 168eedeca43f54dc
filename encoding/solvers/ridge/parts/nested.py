"""The fits of a nested cross-validation, from one factorisation of all the runs.

`pairs` gives exact fits and held-out errors at a few penalties, the anchors, a decade apart. Every
fit is linear in its filter λ / (λ + α), and the filter of any other penalty is within a few percent
of a mixture of the anchors'. So the same mixture of their fits stands for that penalty, and its
held-out loss follows exactly from the inner products of their errors.

A search goes down from the strongest anchor until its loss rises and an estimate promises no second
dip. As in a separate fit, that estimate also shortlists the weightings. Neither sees the outer
fold's responses. The features' scales, the weightings and the penalties are those of all the runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from encoding.solvers.ridge.from_samples import (
    Factored,
    baseline_rows,
    run_edges,
    stacked_responses,
)
from encoding.solvers.ridge.leave_out import SampleFactor
from encoding.solvers.ridge.parts.pairs import Elimination, OuterFold, eliminate, filter_of, taken
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.sample_scoring import MOST_FIT, estimated_losses
from encoding.solvers.ridge.search import SHORTLIST, Choice, shortlisted
from streams.compute.devices import Array, add_up, rows_of, to_host, with_rows
from streams.compute.resident import fetch
from streams.compute.threads import core_count, side_by_side
from streams.compute.work import Workspace
from streams.matrices import Indices, Values

_DECADE = 10.01
# The first anchor is at about the largest eigenvalue, above which filters are nearly straight.
_FIRST = 0.99
# Every search goes on until a fit spends this share of the degrees of freedom, or of the rank.
_OF_FREEDOM, _OF_RANK = 0.2, 0.7
_FEWEST_A_CORE = 200
# An estimate below this share of the best so far is a reason to go on.
_PROMISING = 0.99


@dataclass(frozen=True, eq=False)
class Anchors:
    """`alphas` descend, and every search takes the first `fewest`.

    If baselines have to be predicted, the first is so strong that it fits only those.
    """

    alphas: list[float]
    fewest: int
    has_baselines: bool

    @classmethod
    def of(cls, problem: Problem, factor: SampleFactor) -> "Anchors":
        values, offered = _spectrum(factor), factor.alphas
        top = values.max(initial=0)
        alphas = [float(offered[min(int(offered.searchsorted(_FIRST * top)), len(offered) - 1)])]
        while len(weaker := offered[offered < alphas[-1]]):
            at = min(int(weaker.searchsorted(alphas[-1] / _DECADE)), len(weaker) - 1)
            alphas.append(float(weaker[at]))
        enough = min(_OF_FREEDOM * problem.freedom, _OF_RANK * len(values))
        short = sum(float(np.sum(values / (values + alpha))) < enough for alpha in alphas[:-1])
        shared = problem.penalties.fit_intercept and len(set(problem.groups)) < len(problem.runs)
        return cls([1e20 * max(top, alphas[0])] * shared + alphas, 1 + shared + short, shared)

    def mixtures(self, factor: SampleFactor, count: int) -> tuple[Values, Values]:
        """The penalties that the first `count` anchors reach, descending, and a row for each."""
        values, own = _spectrum(factor), np.array(self.alphas[self.has_baselines : count])
        offered, rows = factor.alphas[factor.alphas >= own[-1]][::-1], []
        for alpha in offered:
            # What an error in the filter costs, among the samples and beyond them.
            weights = (values + alpha) / np.sqrt(values * alpha)
            basis = (weights * values)[:, None] / (values[:, None] + own)
            wanted = weights * values / (values + alpha)
            rows.append(own == alpha if alpha in own else np.linalg.lstsq(basis, wanted)[0])
        shares = np.array(rows, float)
        rest = 1 - shares.sum(axis=1, keepdims=True)
        return offered, np.hstack([rest, shares]) if self.has_baselines else shares


def _spectrum(factor: SampleFactor) -> Values:
    return factor.values[np.isfinite(factor.values) & (factor.values > 0)]


@dataclass(frozen=True, eq=False)
class Nested:
    """The factors of all the runs, with `anchors` for each. Eliminations are kept in `folder`."""

    whole: Factored
    outer: list[OuterFold]
    anchors: list[Anchors]
    folder: Path

    def eliminations(
        self, work: Workspace, wanted: list[tuple[int, int]]
    ) -> list[list[Elimination]]:
        """Of each outer fold, for pairs of a weighting and an anchor. Each is made once."""
        factors, device = self.whole.factors, self.whole.problem.device
        steps = {
            f"{index}-{at}": (factors[index], self.anchors[index].alphas[at], self.outer, device)
            for index, at in wanted
        }
        kept = Workspace(self.folder, work.client, work.progress, work.keeper, work.durable)
        return kept.map("Preparing folds", eliminate, steps)

    def fit(self, targets: Indices, work: Workspace) -> list[Choice]:
        """For each outer fold, with no intercept."""
        shares = np.clip(len(targets) // _FEWEST_A_CORE, 1, core_count(self.whole.problem.device))
        jobs = [partial(self._fit, some, work) for some in np.array_split(targets, shares)]
        found = side_by_side(jobs)
        return found[0] if shares == 1 else list(map(_joined, zip(*found, strict=True)))

    def _fit(self, targets: Indices, work: Workspace) -> list[Choice]:
        whole, problem, count = self.whole, self.whole.problem, len(targets)
        levels = np.array([each.response.level()[targets] for each in problem.present])
        counts = np.diff(run_edges(problem))
        offsets = problem.about_baselines(levels, np.array(problem.runs), counts)
        columns = slice(int(targets[0]), int(targets[-1]) + 1)
        responses = stacked_responses(problem, columns, targets - targets[0], offsets)
        choices, least = [], np.full((len(self.outer), count), np.inf)
        for fold in self.outer:
            alpha, cv_r2 = np.full((2, count), np.nan)
            fitted = np.empty((count, self.width(fold)), problem.dtype)
            choices.append(Choice(alpha, np.zeros(count, np.intp), cv_r2, np.zeros(count), fitted))
        indices, folds = range(len(whole.factors)), range(len(self.outer))
        tried = np.ones((len(indices), *least.shape), bool)
        if len(indices) > SHORTLIST:
            searches = (_AnchorSearch(self, index, responses, work) for index in indices)
            tried = shortlisted([[s.estimate(at).min(axis=1) for at in folds] for s in searches])
        for index in np.flatnonzero(tried.any(axis=(1, 2))).tolist():
            own = np.flatnonzero(tried[index].any(axis=0))
            search = _AnchorSearch(self, index, rows_of(responses, own, problem.device), work)
            for number, (fold, choice) in enumerate(zip(self.outer, choices, strict=True)):
                wanted = np.flatnonzero(tried[index, number, own])
                for rows, alpha, loss, found in search.walk(number, wanted, least[number, own]):
                    some = own[rows]
                    least[number, some], choice.alpha[some] = loss, alpha
                    choice.weighting[some] = index
                    found = to_host(whole.without_drift(found))
                    if whole.found.design is None:
                        found = np.hstack([found[:, each] for each in fold.trained(len(found.T))])
                    np.asarray(choice.coefficients)[some] = found
        return choices

    def width(self, fold: OuterFold) -> int:
        """How many coefficients a target has in a fold's fit."""
        problem, dual = self.whole.problem, self.whole.found.design is None
        return run_edges(problem)[-1] - len(fold.samples) if dual else problem.size


def _joined(choices: tuple[Choice, ...]) -> Choice:
    return Choice(
        *map(np.concatenate, zip(*(vars(each).values() for each in choices), strict=True))
    )


class _AnchorSearch:
    """One weighting, applied to `responses` (targets, samples) that are about their baselines."""

    def __init__(self, nested: Nested, index: int, responses: Array, work: Workspace) -> None:
        self.nested, self.index, self.responses, self.work = nested, index, responses, work
        self.factor, self.anchors = nested.whole.factors[index], nested.anchors[index]
        self.device, self.dtype = nested.whole.problem.device, nested.whole.problem.dtype
        self.vectors = fetch(self.factor.vectors, self.device)
        self.coordinates = responses @ self.vectors.T
        self.known: list[dict[str, Any]] = []

    def estimate(self, number: int) -> Values:
        """(targets, penalties), with an outer fold's responses put at the others' baselines."""
        device, problem, dtype = self.device, self.nested.whole.problem, self.dtype
        samples, baselines = self.nested.outer[number].samples, baseline_rows(problem)
        kept = np.ones(baselines.shape[1])
        kept[samples] = 0
        sizes = np.maximum(baselines**2 @ kept, 1e-30)
        levels = self.responses @ device.put((baselines * kept).T / sizes, dtype)
        centred = self.responses - levels @ device.put(baselines, dtype)
        lost = taken(centred, samples, device) @ taken(self.vectors, samples, device).T
        centred *= device.put(kept, dtype)
        return estimated_losses(
            self.factor, centred, self.coordinates - lost, problem.freedom, device
        )

    def _anchor(self, at: int, targets: Indices) -> dict[str, Any]:
        """Its eliminations and mixtures, and U diag(t) Uᵀ y for at least these targets."""
        device = self.device
        if at == len(self.known):
            shift, gains = filter_of(self.factor, self.anchors.alphas[at])
            complete = at + 1 >= self.anchors.fewest
            self.known.append(
                {
                    "folds": self.nested.eliminations(self.work, [(self.index, at)])[0],
                    "mixtures": self.anchors.mixtures(self.factor, at + 1) if complete else None,
                    "shift": shift,
                    "gains": device.put(gains, self.dtype),
                    "lacking": np.ones(self.responses.shape[0], bool),
                    "filtered": device.empty(self.responses.shape, self.dtype),
                }
            )
        own = self.known[at]
        if len(new := targets[own["lacking"][targets]]):
            used, own["lacking"][new] = own["gains"].shape[0], False
            weighted = rows_of(self.coordinates[:, :used], new, device) * own["gains"]
            found = weighted @ self.vectors[:used, :]
            own["filtered"] = with_rows(own["filtered"], new, found, device)
        return own

    def _at_anchor(self, at: int, number: int, targets: Indices, responses: Array) -> list[Array]:
        """Without an outer fold: the held-out errors less y, then r′, and (G_aa)⁻¹ r_a.

        Nothing if rounding would decide them. Errors less y keep their precision at any penalty.
        """
        device, outer, own = self.device, self.nested.outer[number], self._anchor(at, targets)
        if own["folds"][number] is None:
            return []
        carried, corrections = (fetch(each, device) for each in own["folds"][number])
        filtered, shift = rows_of(own["filtered"], targets, device), own["shift"]
        held = [taken(each, outer.samples, device) for each in (filtered, responses)]
        change = (-held[0] - shift * held[1]) @ carried
        missed = -taken(change, outer.samples, device)
        change += filtered
        residuals, parts, top = change + responses if shift else change, [], 0
        for fold in outer.rest.folds:
            tested, rows = fold.samples[fold.scored], slice(top, top := top + len(fold.samples))
            excess = taken(residuals, fold.samples, device) @ corrections[rows, : len(tested)]
            excess += taken(change, tested, device)
            parts.append(excess if shift else excess - taken(responses, tested, device))
        return [device.xp.concat(parts, axis=1), residuals, missed]

    def walk(
        self, number: int, targets: Indices, least: Values
    ) -> Iterator[tuple[Indices, Values, Values, Array]]:
        """The `targets` whose loss beats `least`, with their penalties, losses and coefficients."""
        if not len(targets):
            return
        device, xp, anchors = self.device, self.device.xp, self.anchors
        responses, estimate = rows_of(self.responses, targets, device), self.estimate(number)
        scored = [fold.samples[fold.scored] for fold in self.nested.outer[number].rest.folds]
        tested = xp.concat([taken(responses, each, device) for each in scored], axis=1)
        # Inner products of y and each anchor's errors less y.
        products = np.zeros((len(targets), *[1 + len(anchors.alphas)] * 2))
        products[:, 0, 0] = to_host(xp.sum(device.put(tested, np.float64) ** 2, axis=1))
        found: list[list[Array]] = []
        for at in range(len(anchors.alphas)):
            if new := self._at_anchor(at, number, targets, responses):
                found.append(new)
                sums = [xp.vecdot(each, new[0]) for each in (tested, *(each[0] for each in found))]
                products[:, at + 1, : at + 2] = to_host(xp.stack(sums, axis=1))
                products[:, : at + 2, at + 1] = products[:, at + 1, : at + 2]
            if len(found) < anchors.fewest:
                if new:
                    continue
                return
            offered, shares = self.known[len(found) - 1]["mixtures"]
            rows, size = np.hstack([np.ones((len(shares), 1)), shares]), 1 + len(found)
            losses = np.einsum("pi,tij,pj->tp", rows, products[:, :size, :size], rows)
            best, loss = losses.argmin(axis=1), losses.min(axis=1)  # ties go to the stronger
            # A signal in weak directions pays only once the strong ones have been overfitted.
            ahead, behind = np.split(estimate[targets], [estimate.shape[1] - len(offered)], axis=1)
            going = ahead.min(axis=1, initial=np.inf) < _PROMISING * behind.min(axis=1)
            going |= losses[:, -1] < losses[:, -2] if len(offered) > 1 else True
            going &= bool(new) & (at + 1 < len(anchors.alphas))
            if len(done := np.flatnonzero(~going & (loss < least[targets]))):
                fitted = self._mixed(number, found, done, targets[done], shares[best[done]])
                yield targets[done], offered[best[done]], loss[done], fitted
            if not len(left := np.flatnonzero(going)):
                return
            found = [[rows_of(each, left, device) for each in own] for own in found]
            responses, tested = (rows_of(each, left, device) for each in (responses, tested))
            targets, products = targets[left], products[left]

    def _mixed(
        self, number: int, found: list[list[Array]], rows: Indices, targets: Indices, shares: Values
    ) -> Array:
        """The coefficients of a mixture of the anchors' fits, for some `rows` of those."""
        device, factor, alphas = self.device, self.factor, self.anchors.alphas[: len(found)]
        used = range(self.anchors.has_baselines, len(found))
        if factor.to_weights is None and _spectrum(factor).max(initial=0) < MOST_FIT * alphas[-1]:
            gains = device.put(shares / alphas, self.dtype)  # a = r′ / α
            return add_up(
                rows_of(found[at][1], rows, device) * gains[:, at : at + 1] for at in used
            )
        # A fit to all the runs, with the fold's as the others predict them, is the fit without it.
        coordinates, gains = (
            rows_of(self.coordinates, targets, device),
            device.put(shares, self.dtype),
        )
        own = taken(self.vectors, self.nested.outer[number].samples, device).T
        filtered = add_up(
            (coordinates - rows_of(found[at][2], rows, device) @ own)
            * gains[:, at : at + 1]
            * device.put((factor.values > 0) / (factor.values + alphas[at]), self.dtype)
            for at in used
        )
        basis = self.vectors if factor.to_weights is None else fetch(factor.to_weights, device)
        return filtered @ basis
