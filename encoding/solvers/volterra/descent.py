"""Fitting one weak learner for each target by backpropagation, with a stopping set."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.volterra.network import Parameters, VolterraNetwork, monomials
from encoding.solvers.volterra.nuisance import Nuisance, RunningNuisance
from encoding.solvers.volterra.samples import BATCH, STOP, TRAIN, Batch, Samples
from streams.compute.devices import Array, to_host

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

    network: VolterraNetwork
    samples: Samples
    nuisance: Nuisance

    def _put(self, values: Any) -> Array:
        return self.network.device.put(values, np.float32)

    def predict(self, layers: Parameters, segments: NDArray[np.intp]) -> NDArray[np.float32]:
        """(targets, rows), with zeros outside `segments`."""
        layers = {name: self._put(values) for name, values in layers.items()}
        hermite = self._put(monomials(layers["outputs"].shape[1]))
        values = np.zeros((layers["units"].shape[0], len(self.samples)), np.float32)
        for batch in self.samples.in_order(segments):
            values[:, batch.rows] = to_host(self.network.forward(layers, batch, hermite).values)
        return values

    def _predict_cleaned(
        self, layers: Parameters, segments: NDArray[np.intp], observed: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        """Right within `segments`. Drift and confounds can only be told from whole runs."""
        if not self.nuisance.bases:
            return self.predict(layers, segments)
        return self.nuisance.without_signals(self.predict(layers, self.samples.segments), observed)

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
                used = training.take(batch.rows, axis=1)[active]
                descent.step(batch, residuals.take(batch.rows, axis=1)[active], used)
            yield
            predicted = self._predict_cleaned(descent.averages, held, observed[active])[:, rows]
            errors = residuals[np.ix_(active, rows)] - predicted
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

    The result is a running average of the parameters over the last `window` steps. All layers lie
    end to end, as (targets, parameters), since a step would otherwise be mostly small calls.
    """

    def __init__(self, learner: Learner, start: Parameters, decay: float, window: int) -> None:
        self.network, self.device = learner.network, learner.network.device
        self.decay, self.window, self.steps = decay, window, 0
        put, targets = self.device.put, len(start["units"])
        self.hermite = put(monomials(start["outputs"].shape[1]), np.float32)
        sizes = [each[0].size for each in start.values()]
        self.places = {
            name: (slice(last - each[0].size, last), (-1, *each.shape[1:]))
            for (name, each), last in zip(start.items(), accumulate(sizes), strict=True)
        }
        self.membership = put(np.repeat(np.eye(len(sizes), dtype=np.float32), sizes, axis=1))
        self.strides = put([_OUTPUT_STEP if n == "outputs" else _STEP for n in start], np.float32)
        flat = np.hstack([each.reshape(targets, -1) for each in start.values()])
        self.weights = self.means = put(flat, np.float32)
        self.momenta = self.device.zeros(flat.shape, np.float32)
        self.powers = self.device.zeros((targets, len(sizes)), np.float32)
        self.nuisance = RunningNuisance(learner.nuisance, targets)
        self.rates = np.ones(targets, np.float32)

    def _layers(self, flat: Array) -> Parameters:
        reshape = self.device.xp.reshape
        return {name: reshape(flat[:, at], shape) for name, (at, shape) in self.places.items()}

    @property
    def averages(self) -> Parameters:
        return self._layers(self.means)

    def step(self, batch: Batch, residuals: NDArray[np.float32], used: NDArray[np.bool_]) -> None:
        xp, put = self.device.xp, self.device.put
        layers, shown = self._layers(self.weights), used.astype(np.float32)
        counts = shown.sum(axis=1, keepdims=True)
        seen = self.network.forward(layers, batch, self.hermite)
        errors, shares = seen.values - put(residuals), put(shown / np.maximum(counts, 1))
        if self.nuisance.needed:
            errors = put(self.nuisance.removed(to_host(errors), shown, batch))
        errors = (errors - xp.vecdot(errors, shares)[:, None]) * shares
        gradient = self.network.backward(layers, batch, self.hermite, seen, errors)
        # A target that the batch does not show stays where it is.
        rates = put(self.rates[:, None] * (counts > 0))
        self._move([xp.reshape(gradient[name], (len(used), -1)) for name in layers], rates)

    def _move(self, slopes: list[Array], rates: Array) -> None:
        xp = self.device.xp
        power = xp.stack([xp.vecdot(each, each) for each in slopes], axis=1)
        usual = self.powers / max(1 - 0.98**self.steps, 0.02)
        self.steps += 1
        # High powers of natural stimuli have heavy tails, and one batch must not undo the rest.
        limited = xp.where(usual > 0, xp.minimum(power, _CLIP**2 * usual), power)
        weight = (0.1 * xp.sqrt(limited / (power + 1e-30))) @ self.membership
        self.momenta = 0.9 * self.momenta + weight * xp.concat(slopes, axis=1)
        self.powers = 0.98 * self.powers + 0.02 * limited
        stride = self.strides * rates / (xp.sqrt(self.powers / (1 - 0.98**self.steps)) + 1e-20)
        kept = 1 - _STEP * self.decay * rates
        self.weights = kept * self.weights - (stride @ self.membership) * self.momenta
        share = max(1 / self.window, 3 / (self.steps + 3))
        self.means = (1 - share) * self.means + share * self.weights

    def keep(self, targets: NDArray[np.intp]) -> None:
        self.rates, chosen = self.rates[targets], self.device.put(targets)
        self.nuisance.keep(targets)
        self.weights, self.means, self.momenta, self.powers = (
            self.device.xp.take(each, chosen, axis=0)
            for each in (self.weights, self.means, self.momenta, self.powers)
        )


def _variance(
    values: NDArray[Any], used: NDArray[np.bool_], groups: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Each target's, about its baselines, over the values that are `used`."""
    cells = ((groups.max() + 1) * np.arange(len(values))[:, None] + groups)[used]
    means = np.bincount(cells, values[used]) / np.maximum(np.bincount(cells), 1)
    centred = np.zeros(values.shape)
    centred[used] = values[used] - means[cells]
    return np.asarray(np.sum(centred**2, axis=1) / np.maximum(used.sum(axis=1), 1))
