"""Fitting one weak learner for each target by backpropagation, with a stopping set."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.boosting_network import Network, Parameters, monomials
from encoding.solvers.boosting_samples import BATCH, STOP, TRAIN, Batch, Samples
from streams.devices import Array, to_host

TOLERANCE = 3e-4
"""The least fall in the stopping set's error, as a share of it, that counts as progress."""

_STEP, _OUTPUT_STEP, _DECAY = 0.3, 0.1, 0.053
_CLIP = 2.0  # times the usual size of a gradient
_PATIENCE, _MOST_CHECKS = 4, 60
_SETBACK = 1.005  # an error this far above the least means that the steps are too long
_WARM_UP = 300  # steps: in many dimensions, the error stays level until a direction is found


@dataclass(frozen=True, eq=False)
class Learner:
    """Backpropagation for a network on some samples. Parameters come and go as NumPy arrays."""

    network: Network
    samples: Samples
    order: int

    def _put(self, values: Any) -> Array:
        return self.network.device.put(values, np.float32)

    def predict(self, layers: Parameters, segments: NDArray[np.intp]) -> NDArray[np.float32]:
        """(targets, the samples of `segments`)."""
        layers = {name: self._put(values) for name, values in layers.items()}
        hermite = self._put(monomials(self.order))
        parts = [
            to_host(self.network.forward(layers, batch, hermite).values)[:, batch.inside]
            for batch in self.samples.in_order(segments)
        ]
        return np.concatenate(parts, axis=1)

    def fit(
        self,
        start: Parameters,
        residuals: NDArray[np.float32],
        observed: NDArray[np.bool_],
        segments: NDArray[np.intp],
        generator: np.random.Generator,
        searching: bool,
    ) -> Generator[None, None, Parameters]:
        """Each target's parameters from when its error on the stopping set was least.

        Training is on `segments`. `residuals` are (targets, rows), of about unit variance.
        A network that is `searching` for new directions is given time to find one.
        It pauses before each look at the stopping set.
        """
        samples = self.samples
        epoch = max(1.0, len(segments) * samples.segment / BATCH)
        interval = max(30, round(epoch / 2))
        # Steps are scaled to the noise of a batch, and decay must match that of the whole sample.
        descent = _Descent(self, start, _DECAY / math.sqrt(epoch), 2 * interval)
        # Decay prunes slowly, so the longer a fit has kept gaining, the longer it may pause.
        longest_pause = max(_PATIENCE, round(1 / (_STEP * descent.decay * interval)))
        batches, held = samples.shuffled(segments, generator), samples.holding(STOP)
        rows = samples.rows_of(held).ravel()
        stopping = observed[:, rows] & (samples.role[rows] == STOP)
        training = observed & (samples.role == TRAIN)
        best = {name: np.zeros(values.shape, np.float32) for name, values in start.items()}
        groups = samples.baseline[rows]
        least = _variance(residuals[:, rows], stopping, groups)
        active, stalled = np.arange(len(residuals)), np.zeros(len(residuals), int)
        for check in range(1, _MOST_CHECKS + 1):
            for batch in islice(batches, interval):
                where = np.ix_(active, batch.rows)
                descent.step(batch, residuals[where], training[where] & batch.inside)
            yield
            errors = residuals[np.ix_(active, rows)] - self.predict(descent.averages, held)
            error = _variance(errors, stopping[active], groups)
            progress = error < least[active] * (1 - TOLERANCE)
            stalled = np.where(progress, 0, stalled + (descent.steps > _WARM_UP * searching))
            patience = np.clip((check - stalled) // 2, _PATIENCE, longest_pause)
            setback = error > _SETBACK * least[active]
            better = error < least[active]
            least[active[better]] = error[better]
            for name, values in descent.averages.items():
                best[name][active[better]] = to_host(values)[better]
            slower = setback | (stalled == 2 * patience // 3) | (check == 3 * _MOST_CHECKS // 4)
            descent.rates[slower & (descent.rates > 0.1)] *= 0.5
            going = stalled < patience
            if not going.any():
                break
            descent.keep(np.flatnonzero(going))
            active, stalled = active[going], stalled[going]
        return best


class _Descent:
    """Adam with one step size a layer, which no rotation of the input changes, and weight decay.

    The result is a running average of the parameters over the last `window` steps.
    """

    def __init__(self, learner: Learner, start: Parameters, decay: float, window: int) -> None:
        self.network, self.device = learner.network, learner.network.device
        self.decay, self.window, self.steps = decay, window, 0
        self.hermite = self.device.put(monomials(learner.order), np.float32)
        self.layers = {name: self.device.put(each, np.float32) for name, each in start.items()}
        self.averages = dict(self.layers)
        self.momenta = {name: 0 * each for name, each in self.layers.items()}
        self.powers = {name: self._power(each) for name, each in self.momenta.items()}
        self.groups = learner.samples.baseline
        self.baselines = np.zeros((len(start["units"]), self.groups.max() + 1))
        self.rates = np.ones(len(start["units"]), np.float32)

    def _power(self, values: Array) -> Array:
        """Each target's sum of squares, shaped to multiply `values`."""
        xp = self.device.xp
        flat = xp.reshape(values, (values.shape[0], -1))
        return xp.reshape(xp.vecdot(flat, flat), (-1,) + (1,) * (values.ndim - 1))

    def step(self, batch: Batch, residuals: NDArray[np.float32], used: NDArray[np.bool_]) -> None:
        xp, put = self.device.xp, self.device.put
        self.steps += 1
        seen = self.network.forward(self.layers, batch, self.hermite)
        weights = put(used / np.maximum(used.sum(axis=1, keepdims=True), 1), np.float32)
        if self.baselines.shape[1] > 1:
            groups = self.groups[batch.rows]
            left = residuals - to_host(seen.values) - self.baselines[:, groups]
            self.baselines += 0.1 * _means(left, used, groups, self.baselines.shape[1])
            residuals = residuals - self.baselines[:, groups].astype(np.float32)
        errors = seen.values - put(residuals)
        errors = (errors - xp.vecdot(errors, weights)[:, None]) * weights
        gradient = self.network.backward(self.layers, batch, self.hermite, seen, errors)
        # A target that the batch does not show stays where it is.
        rates = put(self.rates * used.any(axis=1))
        share, settled = max(1 / self.window, 3 / (self.steps + 3)), 1 - 0.98**self.steps
        before = 1 - 0.98 ** (self.steps - 1)
        for name, slope in gradient.items():
            power, usual = self._power(slope), self.powers[name] / max(before, 0.02)
            # High powers of natural stimuli have heavy tails, and one batch must not undo the rest.
            limited = xp.where(usual > 0, xp.minimum(power, _CLIP**2 * usual), power)
            weight = 0.1 * xp.sqrt(limited / (power + 1e-30))
            self.momenta[name] = 0.9 * self.momenta[name] + weight * slope
            self.powers[name] = 0.98 * self.powers[name] + 0.02 * limited
            rate = xp.reshape(rates, self.powers[name].shape)
            size = _OUTPUT_STEP if name == "outputs" else _STEP
            stride = size * rate / (xp.sqrt(self.powers[name] / settled) + 1e-20)
            kept = 1 - _STEP * self.decay * rate
            self.layers[name] = kept * self.layers[name] - stride * self.momenta[name]
            self.averages[name] = (1 - share) * self.averages[name] + share * self.layers[name]

    def keep(self, targets: NDArray[np.intp]) -> None:
        self.rates, self.baselines = self.rates[targets], self.baselines[targets]
        chosen = self.device.put(targets)
        for state in (self.layers, self.averages, self.momenta, self.powers):
            for name, values in state.items():
                state[name] = self.device.xp.take(values, chosen, axis=0)


def _means(
    values: NDArray[Any], used: NDArray[np.bool_], groups: NDArray[np.intp], count: int
) -> NDArray[np.float64]:
    """(targets, groups), over the values that are `used`."""
    cells = (count * np.arange(len(values))[:, None] + groups)[used]
    sums, sizes = (np.bincount(cells, each, count * len(values)) for each in (values[used], None))
    return np.asarray(sums / np.maximum(sizes, 1)).reshape(-1, count)


def _variance(
    values: NDArray[Any], used: NDArray[np.bool_], groups: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Each target's, about its baselines."""
    centred = values - _means(values, used, groups, groups.max() + 1)[:, groups]
    return np.asarray(np.sum(centred**2, axis=1, where=used) / np.maximum(used.sum(axis=1), 1))
