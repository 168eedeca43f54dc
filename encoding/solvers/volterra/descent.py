"""Fitting one weak learner for each target by backpropagation, with a stopping set."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from itertools import accumulate, groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np

from encoding.solvers.volterra.losses import Left
from encoding.solvers.volterra.network import Parameters, VolterraNetwork
from encoding.solvers.volterra.nuisance import Baselines, Nuisance, RunningNuisance, Share
from encoding.solvers.volterra.samples import BATCH, STOP, Batch, Samples
from streams.compute.devices import Array, Device, to_host
from streams.matrices import Indices, Values
from streams.sources import spans

TOLERANCE = 3e-4
"""The least fall in the stopping set's error, as a share of it, that counts as progress."""

_STEP, _OUTPUT_STEP, _DECAY = 0.3, 0.1, 0.053
_CLIP = 2.0  # times the usual size of a gradient
_PATIENCE, _MOST_CHECKS = 4, 60
_SETBACK = 1.005  # an error this far above the least means that the steps are too long
_NO_POWER = 1e-27
_WARM_UP = 300  # batches: in many dimensions, the error stays level until a direction is found
GATHERED = 2**17
"""Numbers that the processor gathers at once, for as many steps as they last."""


@dataclass(frozen=True, eq=False)
class Networks:
    """Networks with their layers end to end, as a step would otherwise be mostly small calls."""

    values: Array
    """(targets, parameters)."""
    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, layers: Parameters, device: Device) -> "Networks":
        rows = [device.xp.reshape(each, (each.shape[0], -1)) for each in layers.values()]
        return cls(device.xp.concat(rows, axis=1), {n: v.shape[1:] for n, v in layers.items()})

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    def layers(self, device: Device) -> Parameters:
        """As views."""
        triples = zip(self.shapes.items(), self.sizes, accumulate(self.sizes), strict=True)
        return {
            name: device.xp.reshape(self.values[:, last - size : last], (-1, *shape))
            for (name, shape), size, last in triples
        }


class Learner:
    """Backpropagation for a network on some samples. All that is large stays on their device."""

    def __init__(self, network: VolterraNetwork, samples: Samples, nuisance: Nuisance) -> None:
        self.network, self.samples, self.nuisance = network, samples, nuisance
        self.device, self.held = samples.device, samples.holding(STOP)
        """The stopping set's segments."""
        self._held, self._baselines = samples.numbers(self.held), Baselines(samples, self.held)
        small = len(self.held) * samples.segment * network.widest(1) <= self.device.tile(0)
        self._held_batch = samples.batches(self.held[None])[0] if small else None
        """A card keeps the stopping set's frames at hand, if they are few."""

    def predict(self, layers: Parameters, segments: Indices) -> Array:
        """Series that hold those `segments`."""
        samples, xp, outputs = self.samples, self.device.xp, layers["outputs"]
        targets = outputs.shape[0] * outputs.shape[2] // self.network.units
        fitting = self.device.tile(0) // (samples.segment * self.network.widest(targets))
        parts = []
        for first, last in spans(0, len(segments), max(samples.per_batch, fitting)):
            batch = self._held_batch if segments is self.held and fitting >= len(segments) else None
            batch = batch or samples.batches(segments[None, first:last])[0]
            values = self.network.forward(layers, batch).values
            parts.append(
                xp.reshape(xp.reshape(values, (targets, -1, last - first)).mT, (targets, -1))
            )
        return parts[0] if len(parts) == 1 else xp.concat(parts, axis=1)

    def _predict_held(self, layers: Parameters, observed: Array) -> Array:
        """Drift and confounds can only be told from whole runs."""
        if not self.nuisance.bases:
            return self.predict(layers, self.held)
        whole = self.predict(layers, self.samples.segments)
        return self.samples.part(self.nuisance.without_signals(whole, observed), self._held)

    def fit(
        self,
        start: Networks,
        left: Left,
        observed: Array,
        segments: Indices,
        generator: np.random.Generator,
        searching: bool,
    ) -> Generator[None, None, Networks]:
        """Each target's parameters from when its error on the stopping set was least.

        Training is on `segments`. A shared network is judged by all its targets' errors together.
        A network that is `searching` for new directions is given time to find one.
        It pauses before each look at the stopping set, which is the only time that a card waits.
        """
        samples, device, xp = self.samples, self.device, self.device.xp
        count = start.values.shape[0]
        best = device.zeros(start.values.shape, np.float32)
        # Times are counted in usual batches, of which a step is worth so many.
        worth = max(1.0, samples.per_batch * samples.segment / BATCH)
        epoch = max(1.0, len(segments) * samples.segment / BATCH / worth)
        interval, warm_up = round(max(30 / worth, epoch / 2)), _WARM_UP * searching / worth
        # Steps are scaled to the noise of a batch, and decay must match that of the whole sample.
        # Large batches were measured to need a little more.
        decay = _DECAY * worth**0.25 / math.sqrt(epoch)
        descent = _Descent(self, start, left, observed.shape[0], decay, 2 * interval, worth)
        # Decay prunes slowly, so the longer a fit has kept gaining, the longer it may pause.
        longest_pause = max(_PATIENCE, round(1 / (_STEP * descent.decay * interval)))
        batches, training = samples.shuffled(segments, generator), observed & samples.training
        wanted = left.of_samples(lambda series: samples.part(series, self._held))
        stopping = samples.part(observed & samples.stopping, self._held)
        shares = self._baselines.shares(stopping)

        def errors(values: Array | None) -> Values:
            totals = to_host(wanted.total(values, stopping, self._baselines, shares))
            return np.asarray(totals.reshape(len(descent.rates), -1).sum(axis=1))

        least = errors(None)
        active, stalled = np.arange(count), np.zeros(count, int)
        for check in range(1, _MOST_CHECKS + 1):
            for _, equal in groupby(islice(batches, interval), len):
                descent.run(np.array(list(equal)), left, training)
            yield
            averages = Networks(descent.means, start.shapes).layers(device)
            error = errors(self._predict_held(averages, observed))
            descent.primed = descent.primed or bool(xp.min(descent.powers) > _NO_POWER)
            progress = error < least[active] * (1 - TOLERANCE)
            stalled = np.where(progress, 0, stalled + (descent.steps > warm_up))
            patience = np.clip((check - stalled) // 2, _PATIENCE, longest_pause)
            setback = error > _SETBACK * least[active]
            if (better := error < least[active]).any():
                least[active[better]] = error[better]
                best = with_rows(
                    best, active[better], descent.means, np.flatnonzero(better), device
                )
            slower = setback | (stalled == 2 * patience // 3) | (check == 3 * _MOST_CHECKS // 4)
            descent.rates[slower & (descent.rates > 0.1)] *= 0.5
            going = np.flatnonzero(stalled < patience)
            if not len(going):
                break
            if len(going) < len(active):
                descent.keep(going)
                active, stalled, chosen = active[going], stalled[going], device.put(going)
                left, wanted = left.of_targets(chosen), wanted.of_targets(chosen)
                observed, training, stopping, shares = (
                    xp.take(each, chosen, axis=0) for each in (observed, training, stopping, shares)
                )
        return Networks(best, start.shapes)


def with_rows(old: Array, places: Indices, new: Array, rows: Indices, device: Device) -> Array:
    """A copy of `old` with `new[rows]` at `places`, which the standard cannot assign to."""
    sources = np.arange(old.shape[0])
    sources[places] = old.shape[0] + rows
    return device.xp.take(device.xp.concat([old, new]), device.put(sources), axis=0)


class _Descent:
    """Adam with one step size a layer, which no rotation of the input changes, and weight decay.

    The result is a running average of the parameters over the last `window` steps.
    """

    def __init__(
        self,
        learner: Learner,
        start: Networks,
        left: Left,
        series: int,
        decay: float,
        window: int,
        worth: float,
    ) -> None:
        self.network, self.samples, self.device = learner.network, learner.samples, learner.device
        self.decay, self.window, self.steps, self.shapes = decay, window, 0, start.shapes
        self.inertia, self.memory = 0.9**worth, 0.98**worth
        """What a step keeps of the momenta, and of the powers."""
        self.primed = False
        """Whether every layer is known to have had a gradient."""
        device, xp, (targets, size) = self.device, self.device.xp, start.values.shape
        # Each parameter's layer is found on the device, as wide frames have millions.
        edges = device.put(np.cumsum([0, *start.sizes])[:, None])
        places = xp.cumulative_sum(device.zeros((size,), np.int64) + 1)
        self.membership = xp.astype((places > edges[:-1, :]) & (places <= edges[1:, :]), xp.float32)
        self.readers = series // targets
        """The targets that each network serves."""
        stride = _OUTPUT_STEP * math.sqrt(self.readers)
        self.strides = np.array([stride if n == "outputs" else _STEP for n in start.shapes])
        self.weights, self.means = (xp.astype(start.values, xp.float32) for _ in range(2))
        self.momenta = device.zeros((targets, size), np.float32)
        self.powers = device.zeros((targets, len(start.sizes)), np.float32)
        self.nuisance = RunningNuisance(learner.nuisance, series)
        self.follows = self.nuisance.needed or not left.is_linear
        self.rates = np.ones(targets, np.float32)

    def run(self, batches: Indices, left: Left, training: Array) -> None:
        """A step for each row of segments. What they need is gathered for several at once."""
        samples, targets = self.samples, training.shape[0]
        rows = batches.shape[1] * (samples.segment + samples.overhang)
        columns = sum(samples.widths) + 4 * targets + self.nuisance.loadings.shape[2]
        at_once = max(1, self.device.tile(GATHERED) // (rows * columns))
        for first, last in spans(0, len(batches), at_once):
            self._steps(batches[first:last], left, training)

    def _steps(self, segments: Indices, left: Left, training: Array) -> None:
        samples, device, xp = self.samples, self.device, self.device.xp
        there, shape = samples.numbers(segments), (training.shape[0], len(segments), -1)
        places = samples.places_of(there)
        wanted = left.of_samples(lambda series: xp.reshape(xp.take(series, places, axis=1), shape))
        used = xp.astype(xp.reshape(xp.take(training, places, axis=1), shape), xp.float32)
        counts = xp.sum(used, axis=2, keepdims=True)
        shown = counts > 0
        shares = used / xp.where(shown, counts, 1.0)
        shown = xp.any(shown, axis=0, keepdims=True) if self.readers > 1 else shown
        numbers, rates = self.steps + 1 + np.arange(len(segments)), self.rates[:, None, None]
        # Momenta and powers are sums, which these factors turn into means.
        strides = (1 - self.inertia) * np.outer(np.sqrt(self._summed(numbers)), self.strides)
        # A target that a batch does not show stays where it is.
        strides = xp.where(shown, device.put(rates * strides, np.float32), 0.0)
        kept = xp.where(shown, device.put(1 - _STEP * self.decay * rates, np.float32), 1.0)
        # What is left at the end of the running average, and of each step's part in it.
        news = np.maximum(1 / self.window, 3 / (numbers + 3))
        rest = np.cumprod(np.append(1 - news, 1)[::-1])[::-1]
        self.means *= float(rest[0])
        parts = (news * rest[1:]).tolist()
        nuisance = self.nuisance.shares(there, used) if self.follows else None
        layers = Networks(self.weights, self.shapes).layers(device)
        for step, batch in enumerate(samples.batches(segments, there)):
            own = wanted.of_samples(itemgetter((slice(None), step, slice(None))))
            known = own, shares[:, step, :], nuisance[step] if nuisance else None
            self._move(self._slopes(layers, batch, *known), strides[:, step, :], kept[:, step, :])
            self.means += parts[step] * self.weights

    def _slopes(
        self, layers: Parameters, batch: Batch, wanted: Left, shares: Array, told: Share | None
    ) -> Array:
        """The gradient of the mean loss, in which each sample has one of the `shares`."""
        xp, seen = self.device.xp, self.network.forward(layers, batch)
        if told is None or wanted.is_linear:
            errors = wanted.slopes(seen.values)
        else:  # the baselines act within the link, and are taken from these errors again below
            levels = self.nuisance.levels(told)
            errors = wanted.slopes(seen.values - levels) + levels
        if told is not None:
            errors = self.nuisance.removed(errors, told)
        errors *= shares
        errors -= xp.sum(errors, axis=1, keepdims=True) * shares
        gradient = self.network.backward(layers, batch, seen, errors)
        count = len(self.rates)
        return xp.concat([xp.reshape(gradient[name], (count, -1)) for name in layers], axis=1)

    def _summed(self, steps: Any) -> Any:
        """The total weight of so many steps in the `powers`."""
        return (1 - self.memory**steps) / (1 - self.memory)

    def _move(self, slopes: Array, strides: Array, kept: Array) -> None:
        xp = self.device.xp
        power = (slopes * slopes) @ self.membership.T + _NO_POWER / 100
        # High powers of natural stimuli have heavy tails, and one batch must not undo the rest.
        limited = xp.minimum(power, self.powers * (_CLIP**2 / self._summed(max(self.steps, 1))))
        if not self.primed:
            limited = xp.where(self.powers > _NO_POWER, limited, power)
        self.steps += 1
        slopes *= xp.sqrt(limited / power) @ self.membership
        self.momenta *= self.inertia
        self.momenta += slopes
        self.powers *= self.memory
        self.powers += limited
        self.weights *= kept
        self.weights -= (strides / xp.sqrt(self.powers)) @ self.membership * self.momenta

    def keep(self, targets: Indices) -> None:
        self.rates, chosen = self.rates[targets], self.device.put(targets)
        self.nuisance.keep(chosen)
        self.weights, self.means, self.momenta, self.powers = (
            self.device.xp.take(each, chosen, axis=0)
            for each in (self.weights, self.means, self.momenta, self.powers)
        )
