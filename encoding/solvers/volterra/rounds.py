"""Stochastic gradient boosting for a few targets at once, one order after another.

Each round fits a network f to the residuals of a subsample, finds the best step ρ along it there,
and adds learning_rate · ρ · f. Volterra terms are not orthogonal, so each order is boosted afresh,
from the first network of the order below. It then takes that order's place as far as the stopping
set bears it out. Later rounds take turns: one looks for new directions from a random start, and the
next works in those of the first network. An order ends when both have failed.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.volterra.descent import TOLERANCE, Learner, Networks, with_rows
from encoding.solvers.volterra.losses import LineSearch, Loss
from encoding.solvers.volterra.network import Parameters
from encoding.solvers.volterra.samples import TRAIN
from streams.compute.devices import HOST, Array, rows_of, to_host
from streams.matrices import Flags, Indices, Values

# Standard errors by which a target's first network, and a later one, must match the stopping set.
_FIRST_EVIDENCE, _EVIDENCE = 3.0, 2.0
_SMALL_START = 0.1  # from which the strongest directions are learnt first
_EXACT = 1e-7  # an error below this share of the variance is as small as float32 can tell


@dataclass(frozen=True)
class Settings:
    order: int
    units: int
    learning_rate: float
    subsample: float
    max_rounds: int
    components: int | None
    seed: int
    share: bool = False
    poisson: bool = False


@dataclass(eq=False)
class Target:
    """One target's ensemble as it grows, on the host. It fits the response in units of `spread`."""

    spread: float
    networks: list[Parameters] = field(default_factory=list)
    own: list[float] = field(default_factory=list)
    """What each network of the present order is multiplied by."""
    steps: list[NDArray[np.float64]] = field(default_factory=list)
    """For each finished order, what each network so far is multiplied by."""
    means: list[float] = field(default_factory=list)
    starting_means: list[float] = field(default_factory=list)
    """Of the earlier fit's part in each order, if it carries on from one."""
    scores: list[float] = field(default_factory=list)
    """The share of the stopping set's loss that is explained."""
    trust: list[float] = field(default_factory=list)
    """How much each order counts, against that of the shared networks."""


class Booster:
    """Some `targets`, which share only their minibatches, and their series on the device."""

    def __init__(self, learner: Learner, loss: Loss, settings: Settings):
        self.learner, self.loss, self.settings = learner, loss, settings
        self.device, xp, count = learner.device, learner.device.xp, len(loss.spreads)
        self.targets = [Target(spread) for spread in loss.spreads.tolist()]
        self.below, self.fit = xp.zeros_like(loss.response), xp.zeros_like(loss.response)
        self.open = (loss.trained > 0) & (loss.total > 0)
        """Whether there is anything left to fit."""
        self.rival: Callable[[int], Array] | None = None
        """Another fit's series at each order, with which this one's will be mixed."""
        self.first: Array | None = None
        """The first network of each target's latest order above 1, with outputs for every order."""
        self.has_first, self.keeps_first = np.zeros((2, count), bool)
        self.earlier: Callable[[int], Array] | None = None
        self.carried = np.zeros((count, settings.order), bool)

    def carry_on(
        self, earlier: Callable[[int], Array], carried: Flags, first: list[Parameters | None]
    ) -> None:
        """Start each order from the series that an `earlier` fit gives for it.

        `carried` is (targets, orders): whether that fit had found anything. Networks will start
        from the layers in `first`.
        """
        self.earlier, self.carried = earlier, carried
        self.keeps_first = np.array([each is not None for each in first])
        rows = [Networks.of(each, HOST).values[0] for each in first if each is not None]
        if rows:
            values = np.zeros(
                (len(first), len(rows[0]) + self.settings.order * self.settings.units)
            )
            values[self.keeps_first, : len(rows[0])] = rows
            self.first, self.has_first = (
                self.device.put(values, np.float32),
                self.keeps_first.copy(),
            )

    def _column(self, values: Array) -> Array:
        return self.device.put(values[:, None], np.float32)

    def boost(self) -> Iterator[None]:
        """Grow the ensembles. It pauses every so often."""
        for order in range(1, self.settings.order + 1):
            failures = np.zeros(len(self.targets), int)
            if self.earlier is not None:
                self._start_from(self.earlier(order))
            for number in range(self.settings.max_rounds):
                active = np.flatnonzero(self.open & (failures < min(order, 2)))
                if not len(active):
                    break
                gained = yield from self._round(active, order, number)
                failures[active] = np.where(gained, 0, failures[active] + 1)
            self._finish_order(order)

    def _start_from(self, predicted: Array) -> None:
        self.fit = predicted / self._column(np.array([each.spread for each in self.targets]))
        for each, mean in zip(self.targets, self.loss.levels(self.fit), strict=True):
            each.starting_means.append(float(mean))

    def _round(self, active: Indices, order: int, number: int) -> Generator[None, None, Flags]:
        """Fit a network to each `active` target's residuals. Returns which gained much."""
        fitted, values, search = yield from self.attempt(active, order, number)
        known = self.carried[active, -1] | [bool(self.targets[each].networks) for each in active]
        taken = self.borne_out(search, active, np.where(known, _EVIDENCE, _FIRST_EVIDENCE))
        self.open[active] = ~(taken & (search.after < _EXACT * self.loss.total[active]))
        if (steps := np.where(taken, search.steps, 0)).any():
            self._add(active, fitted, values, steps)
        return taken & (search.after < search.before * (1 - TOLERANCE))

    def borne_out(
        self, search: LineSearch, active: Indices, evidence: Any = _FIRST_EVIDENCE
    ) -> Flags:
        """Which networks help on the stopping set, and match it by so many standard errors."""
        needed = np.minimum(evidence, 0.8 * np.sqrt(self.loss.held[active]))
        return np.asarray((search.after < search.before) & (search.evidence > needed))

    def attempt(
        self, active: Indices, order: int, number: int
    ) -> Generator[None, None, tuple[Networks, Array, LineSearch]]:
        """Networks for what is left of the `active` targets, their series, and the line search."""
        learner, device = self.learner, self.device
        samples, training = learner.samples, learner.samples.holding(TRAIN)
        generator = np.random.default_rng([self.settings.seed, order, number])
        count = max(1, round(self.settings.subsample * len(training)))
        sample, anew = generator.permutation(training)[:count], number % 2 == 1
        # Powers above 2 vanish at a small start, so a search for them needs a large one.
        fresh = learner.network.random(generator, 1.0 if anew and order > 2 else _SMALL_START)
        observed, left = (
            rows_of(self.loss.observed, active, device),
            self.loss.left(self.fit, active),
        )
        start, searching = self._grown(active, fresh, order, anew), anew or number == 0
        fitted = yield from learner.fit(
            start, left, observed, sample, generator, searching and order > 1
        )
        values = learner.predict(fitted.layers(device), samples.segments)
        sampled = samples.where(
            samples.training, device.put(np.isin(samples.segments, sample)[None])
        )
        rate = self.settings.learning_rate
        return fitted, values, self.loss.search(left, values, active, sampled, rate)

    def _grown(self, active: Indices, fresh: Parameters, order: int, anew: bool) -> Networks:
        """Networks with the directions of each target's first, and room for new ones.

        One that is to fit the whole response, and not residuals, starts with its outputs too.
        """
        device, units = self.device, self.settings.units
        start = Networks.of(fresh | {"outputs": np.zeros((1, order, units))}, HOST)
        grows = self.has_first[active] & (order > 1 and not anew)
        values = device.put(start.values, np.float32) * self._column(np.where(grows, 0.2, 1))
        if self.first is not None and grows.any():
            first = rows_of(self.first, active, device)[:, : values.shape[1]]
            whole = grows & [not self.targets[each].own for each in active]
            cut = values.shape[1] - order * units
            values[:, :cut] += first[:, :cut] * self._column(grows)
            values[:, cut:] += first[:, cut:] * self._column(whole)
        return Networks(values, start.shapes)

    def _add(self, active: Indices, fitted: Networks, values: Array, steps: Values) -> None:
        device, taken = self.device, np.flatnonzero(steps)
        moved = rows_of(self.fit, active, device) + self._column(steps) * values
        self.fit = with_rows(self.fit, active[taken], moved, taken, device)
        self._keep(active, fitted, steps)

    def _keep(self, active: Indices, fitted: Networks, steps: Values) -> None:
        device, taken = self.device, np.flatnonzero(steps)
        firsts = taken[[not self.targets[each].own for each in active[taken]]]
        firsts = firsts[~self.keeps_first[active[firsts]]]
        order, units = fitted.shapes["outputs"]
        if order > 1 and len(firsts):
            unused = device.zeros((len(active), (self.settings.order - order) * units), np.float32)
            new = device.xp.concat([fitted.values, unused], axis=1)
            old = device.zeros((len(self.targets), new.shape[1]), np.float32)
            old = old if self.first is None else self.first
            self.first = with_rows(old, active[firsts], new, firsts, device)
            self.has_first[active[firsts]] = True
        layers = Networks(to_host(fitted.values), fitted.shapes).layers(HOST)
        for index in taken:
            target = self.targets[active[index]]
            target.networks.append({name: each[index].copy() for name, each in layers.items()})
            target.own.append(float(steps[index]))

    def _finish_order(self, order: int) -> None:
        loss, change = self.loss, self.fit - self.below
        shares = loss.share_of(change, self.below)
        for index, each in enumerate(self.targets):
            if not (each.own and each.steps and each.steps[-1].any()):
                shares[index] = bool(each.own)
        shares[self.carried[:, order - 1]] = 1  # the earlier networks count as they did
        self.below += self._column(shares) * change
        self.fit = self.device.xp.zeros_like(change)
        del change
        mixed, trust = self.below, np.ones(len(shares))
        if self.rival is not None:
            mixed = self.rival(order)
            trust = loss.share_of(self.below - mixed, mixed)
            mixed += self._column(trust) * (self.below - mixed)
        figures = shares, trust, loss.levels(self.below), loss.explained(mixed)
        for each, share, trusted, mean, score in zip(self.targets, *figures, strict=True):
            earlier = each.steps[-1] if each.steps else np.zeros(0)
            each.steps.append(np.concatenate([(1 - share) * earlier, share * np.array(each.own)]))
            each.means.append(float(mean))
            each.scores.append(float(score))
            each.trust.append(float(trusted))
            each.own = []
