"""Stochastic gradient boosting for a few targets at once, one order after another.

Each round fits a network f to the residuals of a subsample, finds ρ = ⟨residual, f⟩ / ⟨f, f⟩ there,
and adds learning_rate · ρ · f. Volterra terms are not orthogonal, so each order is boosted afresh,
from the first network of the order below. It then takes that order's place as far as the stopping
set bears it out.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.boosting_descent import TOLERANCE, Learner
from encoding.solvers.boosting_network import Network, Parameters
from encoding.solvers.boosting_samples import STOP, TRAIN, Samples

_EVIDENCE = 2.0  # standard errors, by which a network must correlate with the stopping set
_EXACT = 1e-7  # an error below this share of the variance is as small as float32 can tell


@dataclass(frozen=True)
class Settings:
    order: int
    units: int
    learning_rate: float
    subsample: float
    max_rounds: int
    seed: int


@dataclass(eq=False)
class Target:
    """One target's ensemble as it grows, with its response in units of `spread`."""

    response: NDArray[np.float32]
    spread: float
    observed: NDArray[np.bool_]
    samples: Samples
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
        self.first: Parameters | None = None
        self.total = self._error(self.fit)

    def _about_baselines(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Baselines are fitted beside the networks, so a day's mean drive is not lost to them."""
        groups = self.samples.baseline
        counts = np.maximum(np.bincount(groups, self.observed), 1)
        means = np.bincount(groups, values * self.observed) / counts
        return np.where(self.observed, values - means.astype(np.float32)[groups], 0)

    def _error(self, fit: NDArray[np.float32]) -> float:
        errors = self._about_baselines(self.response - fit)[self.stopping]
        return _dot(errors, errors)

    def residuals(self) -> NDArray[np.float32]:
        """Scaled to unit variance, so that every round is the same problem to the learner."""
        values = self._about_baselines(self.response - self.fit)
        spread = np.sqrt(_dot(values, values) / self.observed.sum())
        return values / np.float32(spread or 1)

    def add(
        self,
        network: Parameters,
        values: NDArray[np.float32],
        sample: NDArray[np.intp],
        rate: float,
    ) -> bool:
        """Take a step along a network if the stopping set gains. Returns whether to go on."""
        residuals = self._about_baselines(self.response - self.fit)
        centred, sample = self._about_baselines(values), sample[self.training[sample]]
        power = _dot(centred[sample], centred[sample])
        if not power > 0:
            return False
        step = rate * _dot(residuals[sample], centred[sample]) / power
        held, offered = residuals[self.stopping], centred[self.stopping]
        before, after = _dot(held, held), self._error(self.fit + np.float32(step) * values)
        chance = np.sqrt(before * _dot(offered, offered) / max(len(held), 1))
        if not (after < before and abs(_dot(held, offered)) > _EVIDENCE * chance):
            return False
        self.fit += np.float32(step) * values
        self.first = self.first if self.own else network
        self.networks.append(network)
        self.own.append(step)
        return _EXACT * self.total < after < before * (1 - TOLERANCE)

    def finish_order(self) -> None:
        change = self._about_baselines(self.fit - self.below)[self.stopping]
        left = self._about_baselines(self.response - self.below)[self.stopping]
        share = 1.0 if self.own else 0.0
        if self.own and self.below.any():
            share = float(np.clip(_dot(left, change) / (_dot(change, change) or 1), 0, 1))
        earlier = self.steps[-1] if self.steps else np.zeros(0)
        self.steps.append(np.concatenate([(1 - share) * earlier, share * np.array(self.own)]))
        self.below += np.float32(share) * (self.fit - self.below)
        self.means.append(float(self.below[self.observed].mean(dtype=float)))
        self.scores.append(1 - self._error(self.below) / self.total if self.total else np.nan)
        self.fit, self.own = np.zeros_like(self.fit), []


def boost(
    network: Network, samples: Samples, which: slice, settings: Settings, done: Callable[[], None]
) -> list[Target]:
    """Fit the design's targets `which`. They share every minibatch, and nothing else."""
    targets = []
    for values, observed in zip(*samples.responses(which), strict=True):
        spread = float(values[observed].std()) or 1.0
        targets.append(Target((values / spread).astype(np.float32), spread, observed, samples))
    training, everywhere = samples.holding(TRAIN), samples.rows_of(samples.segments).ravel()
    count = max(1, round(settings.subsample * len(training)))
    for order in range(1, settings.order + 1):
        learner = Learner(network, samples, order)
        active = [each for each in targets if each.training.any() and each.total > 0]
        for number in range(settings.max_rounds):
            if not active:
                break
            generator = np.random.default_rng([settings.seed, order, number])
            sample = generator.permutation(training)[:count]
            fresh = network.random(generator)
            starts = [_grown(each.first, fresh, order, not each.own) for each in active]
            fitted = learner.fit(
                {name: np.concatenate([each[name] for each in starts]) for name in starts[0]},
                np.array([each.residuals() for each in active]),
                np.array([each.observed for each in active]),
                sample,
                generator,
                first_round=number == 0,
            )
            rows, going = samples.rows_of(sample).ravel(), []
            for index, predicted in enumerate(learner.predict(fitted, samples.segments)):
                values = np.zeros(len(samples), np.float32)
                values[everywhere] = predicted
                own = {name: each[index].copy() for name, each in fitted.items()}
                if active[index].add(own, values, rows, settings.learning_rate):
                    going.append(active[index])
            active = going
        for each in targets:
            each.finish_order()
        done()
    return targets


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
