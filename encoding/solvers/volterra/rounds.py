"""Stochastic gradient boosting for a few targets at once, one order after another.

Each round fits a network f to the residuals of a subsample, finds ρ = ⟨residual, f⟩ / ⟨f, f⟩ there,
and adds learning_rate · ρ · f. Volterra terms are not orthogonal, so each order is boosted afresh,
from the first network of the order below. It then takes that order's place as far as the stopping
set bears it out. Later rounds take turns: one looks for new directions from a random start, and the
next works in those of the first network. An order ends when both have failed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.volterra.descent import TOLERANCE, Learner
from encoding.solvers.volterra.network import Parameters
from encoding.solvers.volterra.nuisance import Nuisance
from encoding.solvers.volterra.samples import STOP, TRAIN, Samples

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


@dataclass(eq=False)
class Target:
    """One target's ensemble as it grows, with its response in units of `spread`."""

    response: NDArray[np.float32]
    spread: float
    observed: NDArray[np.bool_]
    samples: Samples
    nuisance: Nuisance
    networks: list[Parameters] = field(default_factory=list)
    steps: list[NDArray[np.float64]] = field(default_factory=list)
    """For each finished order, what each network so far is multiplied by."""
    means: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    """R² on the stopping set."""

    def __post_init__(self) -> None:
        self.training = self.observed & (self.samples.role == TRAIN)
        self.stopping = self.observed & (self.samples.role == STOP)
        self.below, self.fit = np.zeros_like(self.response), np.zeros_like(self.response)
        self.own: list[float] = []
        self.exact, self.failures = False, 0
        self.first: Parameters | None = None
        self.total = self._error(self.fit)

    def _cleaned(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        return self.nuisance.removed(values, self.observed)

    def _error(self, fit: NDArray[np.float32]) -> float:
        errors = self._cleaned(self.response - fit)[self.stopping]
        return _dot(errors, errors)

    def residuals(self) -> NDArray[np.float32]:
        """Scaled to unit variance, so that every round is the same problem to the learner."""
        values = self._cleaned(self.response - self.fit)
        spread = np.sqrt(_dot(values, values) / self.observed.sum())
        return values / np.float32(spread or 1)

    def add(
        self,
        network: Parameters,
        values: NDArray[np.float32],
        sample: NDArray[np.intp],
        rate: float,
    ) -> bool:
        """Take a step along a network if the stopping set gains. Returns whether much did."""
        residuals = self._cleaned(self.response - self.fit)
        centred, sample = self._cleaned(values), sample[self.training[sample]]
        power = _dot(centred[sample], centred[sample])
        if not power > 0:
            return False
        step = rate * _dot(residuals[sample], centred[sample]) / power
        held, offered = residuals[self.stopping], centred[self.stopping]
        before, after = _dot(held, held), self._error(self.fit + np.float32(step) * values)
        chance = np.sqrt(before * _dot(offered, offered) / max(len(held), 1))
        needed = min(_EVIDENCE if self.networks else _FIRST_EVIDENCE, 0.8 * len(held) ** 0.5)
        if not (after < before and abs(_dot(held, offered)) > needed * chance):
            return False
        self.fit += np.float32(step) * values
        self.first = self.first if self.own else network
        self.networks.append(network)
        self.own.append(step)
        self.exact = after < _EXACT * self.total
        return after < before * (1 - TOLERANCE)

    def finish_order(self) -> None:
        change = self._cleaned(self.fit - self.below)[self.stopping]
        left = self._cleaned(self.response - self.below)[self.stopping]
        share = 1.0 if self.own else 0.0
        if self.own and self.below.any():
            share = float(np.clip(_dot(left, change) / (_dot(change, change) or 1), 0, 1))
        earlier = self.steps[-1] if self.steps else np.zeros(0)
        self.steps.append(np.concatenate([(1 - share) * earlier, share * np.array(self.own)]))
        self.below += np.float32(share) * (self.fit - self.below)
        self.means.append(float(self.below[self.observed].mean(dtype=float)))
        self.scores.append(1 - self._error(self.below) / self.total if self.total else np.nan)
        self.fit, self.own, self.failures = np.zeros_like(self.fit), [], 0


def boost(learner: Learner, targets: list[Target], settings: Settings) -> Iterator[None]:
    """Grow the targets' ensembles, which share only their minibatches. It pauses every so often."""
    network, samples = learner.network, learner.samples
    training = samples.holding(TRAIN)
    count = max(1, round(settings.subsample * len(training)))
    for order in range(1, settings.order + 1):
        active = [each for each in targets if each.training.any() and each.total > 0]
        for number in range(settings.max_rounds):
            active = [t for t in active if not t.exact and t.failures < min(order, 2)]
            if not active:
                break
            generator = np.random.default_rng([settings.seed, order, number])
            sample = generator.permutation(training)[:count]
            anew = number % 2 == 1
            # Powers above 2 vanish at a small start, so a search for them needs a large one.
            fresh = network.random(generator, 1.0 if anew and order > 2 else _SMALL_START)
            starts = [_grown(None if anew else t.first, fresh, order, not t.own) for t in active]
            fitted = yield from learner.fit(
                {name: np.concatenate([each[name] for each in starts]) for name in starts[0]},
                np.array([each.residuals() for each in active]),
                np.array([each.observed for each in active]),
                sample,
                generator,
                searching=order > 1 and (anew or number == 0),
            )
            rows = samples.rows_of(sample).ravel()
            for index, values in enumerate(learner.predict(fitted, samples.segments)):
                own = {name: each[index].copy() for name, each in fitted.items()}
                gained = active[index].add(own, values, rows, settings.learning_rate)
                active[index].failures = 0 if gained else active[index].failures + 1
        for each in targets:
            each.finish_order()


def _grown(first: Parameters | None, fresh: Parameters, order: int, whole: bool) -> Parameters:
    """A network with the directions of `first`, and room for new ones.

    One that is to fit the `whole` response, and not residuals, starts with its outputs too.
    """
    outputs = np.zeros((1, order, fresh["units"].shape[1]))
    if first is None or len(first["outputs"]) == 1:
        return fresh | {"outputs": outputs}
    if whole:
        outputs[0, : len(first["outputs"])] = first["outputs"]
    return {name: first[name] + 0.2 * each for name, each in fresh.items()} | {"outputs": outputs}


def _dot(a: NDArray[np.float32], b: NDArray[np.float32]) -> float:
    return float(np.sum(a * b, dtype=np.float64))
