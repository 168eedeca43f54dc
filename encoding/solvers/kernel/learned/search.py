"""The search for a kernel. Each change is kept only if it lowers the held-out error."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from encoding.solvers.kernel.function import Kernel
from encoding.solvers.kernel.learned import descent, moments
from encoding.solvers.kernel.learned.sample import ROUNDING, Sample
from encoding.solvers.kernel.learned.terms import LearnedKernel, Term
from encoding.solvers.kernel.learned.trial import Trial, try_kernel
from streams.compute.algebra import eigh
from streams.compute.devices import Array, add_up, to_host
from streams.matrices import Indices, Values

FIRST_GAMMA = 1 / 3
MOST_KERNELS = 4
LINEAR = Kernel("linear", 1, 1.0, 0.0, np.zeros(0))

_WIDTH_STEP, _WIDTH_STEPS, _ROUNDS, _DESCENTS = 3.0, 6, 4, 3
_POWER = 0.75  # of the gradients' outer product, as a metric
_FINER, _FINE_WEIGHT = 9.0, 0.2  # the γ and the weight of a term's narrow twin, over its own
_RANKS = (moments.MOST_RANK, 12, 3)
_MOST_DIRECTIONS, _FRAME, _SIGNATURE = 128, 512, 32
_POINTS, _MIXTURES = 1000, 16
_FAINT = 1e-6  # of the largest eigenvalue: a direction that is dropped
_OFF = 1e-3  # of the prediction's variance: a term that is dropped
_WORTH_A_KERNEL = 0.03  # the gain for which targets are split, as a share of what is at stake
# Directions must gain this much of the unexplained variance, over the number of held-out samples:
# the cost of choosing penalties on those alone, and what the search can gain on one noise target.
_CHOOSING, _LUCK = 2, 14
# If twice the centres gain less than this share in a trial, the whole fit takes so many.
_ENOUGH_CENTRES = {0.015: 500, 0.04: 1000, 0.08: 2000}


@dataclass(frozen=True, eq=False)
class KernelSearch:
    """Trials of kernels like `family` on one sample.

    Attributes
    ----------
    spaces : Each feature space's columns.
    units : What each column is multiplied by, for distances that favour none.
    centres : Of a trial.
    """

    sample: Sample
    family: Kernel
    spaces: list[slice]
    units: Values
    centres: int
    alphas: Values | None

    @cached_property
    def _points(self) -> Array:
        return self.sample.some_rows(_POINTS)

    def term(self, kernel: Kernel, start: int, metric: Values, weight: float = 1.0) -> Term:
        """With the `metric` scaled to a total variance of 1."""
        device = self.sample.device
        seen = Term.of(kernel, start, metric).view(self._points, device)
        total = float(device.xp.sum(device.xp.var(seen, axis=0)))
        if total <= ROUNDING**2 * (size := float(device.xp.sum(seen * seen)) / seen.shape[0]):
            total = max(size, 1.0)  # sparse features can be constant at all these points
        return Term.of(kernel, start, metric / np.sqrt(total), weight)

    def trial(self, terms: list[Term], more: bool = False) -> Trial:
        """A linear part needs `more` centres, as it uses some up."""
        kernel = LearnedKernel.of(terms)
        count = self.centres * (2 if more or kernel.has_linear_part else 1)
        return try_kernel(self.sample, kernel, count, self.alphas)

    def _climb(self, best: Trial, move: Callable[[Trial], list[Term]], steps: int) -> Trial:
        for _ in range(steps):
            if not (moved := self.trial(move(best))).beats(best):
                break
            best = moved
        return best

    def earns_directions(self, turned: Trial, plain: Trial) -> bool:
        """Whether its lead is more than many trials on the same held-out samples give by chance."""
        test = self.sample.test
        cost = (_CHOOSING + _LUCK / test.independent_targets) / len(test)
        return bool(turned.r2 - plain.r2 > (1 - turned.r2) * np.expm1(cost))

    def with_width(self, start: Trial) -> Trial:
        """Wider for as long as that helps, or else narrower."""
        for factor in (1 / _WIDTH_STEP, _WIDTH_STEP):

            def move(trial: Trial, factor: float = factor) -> list[Term]:
                return [_with_gamma(term, factor) for term in trial.kernel.terms]

            if (best := self._climb(start, move, _WIDTH_STEPS)) is not start:
                break
        return best

    def from_moments(self, values: Values, axes: Values) -> Trial | None:
        """Of ever lower rank, for as long as that helps."""
        best = None
        for rank in sorted({min(rank, len(values)) for rank in _RANKS} - {0}, reverse=True):
            metric = moments.metric_of_rank(values, axes, rank)
            found = self.trial([self.term(self.family, 0, metric)])
            if best and not found.beats(best):
                break
            best = found
        return best

    def with_directions(self, start: Trial) -> Trial:
        """Each term's metric becomes a power of its gradients' mean outer product."""

        def move(trial: Trial) -> list[Term]:
            mixed = self._mixed(trial)
            terms = trial.kernel.terms
            return [each if each.is_linear else self._turned(each, trial, mixed) for each in terms]

        return self._climb(start, move, _ROUNDS)

    def with_descent(self, start: Trial) -> Trial:
        """Gauss-Newton steps on the directions. If they help, the rest is learnt again."""

        def move(trial: Trial) -> list[Term]:
            mixing = self._mixing(trial, descent.MIXTURES)

            def moved(term: Term) -> Term:
                units = self.units[term.start : term.stop]
                metric = descent.stepped(self.sample, trial, term, mixing, units)
                return self.term(term.kernel, term.start, metric, term.weight)

            return [moved(each) if each.has_directions else each for each in trial.kernel.terms]

        for _ in range(_DESCENTS * start.kernel.has_directions):
            if not (moved := self._climb(start, move, _ROUNDS)).beats(start, 1):
                return moved
            start = self.with_width(self.with_directions(moved))
        return start

    def _mixing(self, trial: Trial, most: int) -> Array:
        """(targets, mixtures): the predictions' leading principal components."""
        device, count = self.sample.device, trial.duals.shape[1]
        if count <= most:
            return device.put(np.eye(count))
        predicted = self._predicted(trial.kernel, trial)
        return eigh(predicted.T @ predicted, device)[1][count - most :, :].T

    def _mixed(self, trial: Trial) -> Array:
        return trial.duals @ self._mixing(trial, _MIXTURES)

    def _predicted(self, kernel: LearnedKernel, trial: Trial) -> Array:
        """What `kernel` adds to a trial's predictions at some points, about its mean."""
        device = self.sample.device
        values = kernel.against(trial.centres, device, np.float64)(self._points) @ trial.duals
        return values - device.xp.mean(values, axis=0)

    def _gradients(
        self, term: Term, trial: Trial, duals: Array, axes: Array | None
    ) -> Iterator[Array]:
        device = self.sample.device
        points, centres = term.view(self._points, device), term.view(trial.centres, device)
        return term.gradients(points, centres, duals, device, axes)

    def _outer_product(self, term: Term, trial: Trial, duals: Array) -> Values:
        """B, (the term's directions, rank), where B Bᵀ sums the gradients' outer products.

        The gradients of a wide term are taken along the principal axes of some samples.
        """
        device, frame = self.sample.device, None
        if term.metric.shape[-1] > _FRAME:
            seen = term.view(self._points, device)
            values, vectors = eigh(seen @ seen.T, device)
            first = len(values) - min(_FRAME, max(1, int(np.sum(values > _FAINT * values[-1]))))
            lengths = np.sqrt(np.where(values > 0, values, np.inf))[first:, None]
            frame = vectors[first:, :] @ seen / device.put(lengths)
        gradients = self._gradients(term, trial, duals, None if frame is None else frame.T)
        values, vectors = eigh(add_up(each.T @ each for each in gradients), device)
        return to_host(vectors if frame is None else vectors @ frame).T * np.sqrt(values.clip(0))

    def _turned(self, term: Term, trial: Trial, duals: Array) -> Term:
        units = self.units[term.start : term.stop, None]
        factor = term.back(self._outer_product(term, trial, duals).T, term.stop)[:, term.start :].T
        factor = factor / np.where(units > 0, units, np.inf)
        values, vectors = np.linalg.eigh(factor.T @ factor)
        kept = np.flatnonzero(values > _FAINT * values[-1])[::-1][:_MOST_DIRECTIONS]
        if not len(kept):
            return term
        metric = units * (factor @ vectors[:, kept]) * values[kept] ** ((_POWER - 1) / 2)
        return self.term(term.kernel, term.start, metric, term.weight)

    def _spread(self, term: Term) -> float:
        """The variance that the term, without its weight, expects of a response."""
        device = self.sample.device
        seen = term.view(self.sample.some_rows(200), device)
        among = to_host(term.kernel.against(seen, device, np.float64)(seen))
        return abs(float(among.diagonal().mean() - among.mean())) or np.inf

    def _sharing(self, terms: list[Term], shares: Iterable[float]) -> list[Term]:
        """Weighted to expect these `shares` of the variance. The heaviest has a weight of 1."""
        weights = np.array([s / self._spread(t) for t, s in zip(terms, shares, strict=True)])
        if not weights.any():
            return terms
        pairs = zip(terms, (weights / weights.max()).tolist(), strict=True)
        return [replace(term, weight=weight) for term, weight in pairs]

    def with_weights(self, start: Trial) -> Trial:
        """Each term is given the share of the variance that it has in the predictions."""

        def move(trial: Trial) -> list[Term]:
            terms, xp = trial.kernel.terms, self.sample.device.xp
            parts = (self._predicted(LearnedKernel.of([term]), trial) for term in terms)
            shares = np.array([float(xp.sum(each * each)) for each in parts])
            kept = shares >= _OFF * shares.sum()
            kept[np.argmax(np.where([term.is_linear for term in terms], -1, shares))] = True
            return self._sharing([terms[i] for i in np.flatnonzero(kept)], shares[kept])

        return self._climb(start, move, _ROUNDS * (len(start.kernel.terms) > 1))

    def refined(self, start: Trial, turning: bool) -> Trial:
        best = self.with_weights(start)
        best = self.with_directions(best) if turning else best
        return self.with_width(best)

    def by_space(self, joint: Trial) -> Trial:
        """A term for each feature space, with its part of the `joint` kernel's metric."""
        (whole,) = joint.kernel.terms
        terms = [self.term(whole.kernel, at.start, whole.metric[at]) for at in self.spaces]
        return self.refined(self.trial(self._sharing(terms, [1.0] * len(terms))), False)

    def linear_terms(self, units: Values) -> list[Term]:
        return [self.term(LINEAR, at.start, units[at]) for at in self.spaces]

    def with_linear_part(
        self, start: Trial, ridge: Trial, units: Values
    ) -> tuple[Trial, int | None]:
        """With a linear term for each space if that helps, and how many centres are enough."""
        terms, linear = start.kernel.terms, self.linear_terms(units)
        fuller = start if self.centres >= len(self.sample.train) else self.trial(terms, more=True)
        gain = (fuller.r2 - start.r2) / fuller.stake
        enough = next((count for most, count in _ENOUGH_CENTRES.items() if gain < most), None)
        if ridge.r2 < _OFF * start.stake:
            return start, enough
        shares = np.nan_to_num([term.weight * self._spread(term) for term in terms], posinf=0)
        both = self._sharing(terms + linear, [*shares, *[shares.sum() / len(linear)] * len(linear)])
        if not (found := self.trial(both)).beats(fuller, 1):
            return start, enough
        found = self.refined(found, start.kernel.has_directions)
        return found, enough and enough + len(units) * found.kernel.has_linear_part

    def with_fine_part(self, start: Trial) -> Trial:
        """Each RBF term gains a narrow twin, which serves where the samples are dense."""
        best, terms = start, start.kernel.terms
        for factor in (1, _FINER**-0.5) if self.family.name == "rbf" else ():
            wide = [_with_gamma(term, factor) for term in terms]
            fine = [
                replace(_with_gamma(term, _FINER), weight=_FINE_WEIGHT * term.weight)
                for term in wide
                if not term.is_linear
            ]
            best = found if (found := self.trial(wide + fine)).beats(best) else best
        return best

    def _halves(self, trial: Trial) -> list[Indices]:
        """The predictable targets, in two groups whose gradients lie along other directions."""
        device, r2 = self.sample.device, -trial.errors.sum(axis=0)
        targets = np.flatnonzero(r2 > 0.1 * max(r2.max(), 0))
        if len(targets) < 2:
            return []
        duals, mixed = device.xp.take(trial.duals, device.put(targets), axis=1), self._mixed(trial)
        signatures = []
        for term in (each for each in trial.kernel.terms if not each.is_linear):
            axes = self._outer_product(term, trial, mixed)[:, -_SIGNATURE:]
            frame = device.put(axes / np.maximum(np.linalg.norm(axes, axis=0), 1e-300))
            along = self._gradients(term, trial, duals, frame)
            products = to_host(device.xp.stack([each.T @ each for each in along]))
            signatures.append(products.reshape(len(targets), -1))
        found = np.hstack(signatures)
        found /= np.maximum(np.linalg.norm(found, axis=1, keepdims=True), 1e-300)
        found -= found.mean(axis=0)
        side = np.linalg.eigh(found @ found.T)[1][:, -1]
        side = side * np.sign(side[np.abs(side).argmax()]) > 0
        return [] if side.all() or not side.any() else [targets[side], targets[~side]]

    def by_group(self, shared: Trial, room: int = MOST_KERNELS) -> list[Trial]:
        """`shared`, or up to `room` kernels if groups of targets do clearly better apart."""
        differ = shared.kernel.has_directions or len(self.spaces) > 1
        if room < 2 or not differ or not (halves := self._halves(shared)):
            return [self.with_fine_part(shared)]
        searches = [replace(self, sample=self.sample.of_targets(each)) for each in halves]
        device, found = self.sample.device, []
        for search, targets in zip(searches, halves, strict=True):
            duals = device.xp.take(shared.duals, device.put(targets), axis=1)
            own = replace(shared, errors=shared.errors[:, targets], duals=duals)
            found.append(search.with_descent(search.refined(own, turning=True)))
        before = replace(shared, errors=shared.errors[:, np.concatenate(halves)])
        after = replace(shared, errors=np.hstack([each.errors for each in found]))
        if not after.beats(before, 2) or after.r2 - before.r2 < _WORTH_A_KERNEL * before.stake:
            return [self.with_fine_part(shared)]
        if not shared.kernel.has_directions and any(each.kernel.has_directions for each in found):
            used = replace(self, sample=self.sample.of_targets(np.concatenate(halves)))
            if not used.earns_directions(after, before):
                return [self.with_fine_part(shared)]
        pairs = zip(searches, found, strict=True)
        return [each for search, own in pairs for each in search.by_group(own, room // 2)]


def _with_gamma(term: Term, factor: float) -> Term:
    if term.is_linear:
        return term
    return replace(term, kernel=replace(term.kernel, gamma=term.kernel.gamma * factor))
