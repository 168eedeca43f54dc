"""The whole fit of a batch of units: from the stimulus alone, with history, and with coupling."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.design.plan import TooCoarseError
from encoding.solvers.glm import search
from encoding.solvers.glm.coupling import THRESHOLDS, USUAL_THRESHOLD, GroupLasso
from encoding.solvers.glm.descent import Known, minimise
from encoding.solvers.glm.metric import Spectrum, StepMetric
from encoding.solvers.glm.passes import Passes
from encoding.solvers.glm.samples import CountSamples
from encoding.solvers.glm.settings import GLMSettings, WeightLayout
from streams.matrices import Flags, Indices, Values

# Weak penalties on the filters of past spikes, whatever the stimulus needs. They keep a refractory
# period finite, at a factor of about e⁻⁶, and expect a spike to do less to other units.
_HISTORY_PENALTY, _COUPLING_PENALTY, _EXCLUDED = 0.1, 1.0, 1e12
# In a search, a unit with few spikes or no use for its history can take a stronger one.
_HISTORY_PENALTIES = _HISTORY_PENALTY * np.logspace(0, 4, 5)
# A few spikes can favour a penalty so weak that the rate explodes at a new stimulus. So one that
# lets the drive vary by more than 1 must gain this many nats for each factor e in that.
_CAUTION = 4.0
# How far above its least value the loss may stay, in nats a spike.
_TOLERANCE = {"float32": 1e-9, "float64": 1e-13}
_DISPERSIONS, _DISPERSION_ROUNDS = np.logspace(-4, 3, 15), 3
# A loss that has become this many times flatter in some direction falls on along it for ever.
_FLATTENED = 1e8


def fit_batch(
    design: LazyDesign,
    settings: GLMSettings,
    spectrum: Spectrum,
    units: slice,
    rows: int,
    room: int,
) -> dict[str, NDArray[Any]]:
    """What is learnt of some `units`. Every array has a row for each."""
    batch = _Batch(CountSamples(design, settings, units, rows, room), spectrum)
    whole = batch.samples.layout
    found = {"alone": batch.from_stimulus(), "cv_r2": batch.cv_r2}
    found["alone_dispersion"] = batch.passes.dispersion
    if whole.n_history:
        found["whole"] = batch.with_history()
    if whole.n_coupling:
        found["whole"], found["statistic"] = batch.with_coupling()
    if batch.diverged.any() and batch.samples.dtype == np.float32:
        raise TooCoarseError
    return found | {
        "alpha": batch.alphas[batch.places],
        "dispersion": batch.passes.dispersion,
        "diverged": batch.diverged,
        "most": batch.samples.most,
        "number": batch.samples.number.sum(axis=0),
        "spikes": batch.samples.spikes.sum(axis=0),
    }


class _Batch:
    """Each model starts from the `weights` of the one before, and from its `places` in `alphas`."""

    def __init__(self, samples: CountSamples, spectrum: Spectrum) -> None:
        self.samples, self.spectrum, settings = samples, spectrum, samples.settings
        self.units, self.everything = np.arange(samples.n_units), samples.roles.everything
        # Half decades, about the mean variance of a column.
        usual = (spectrum[0].mean() or 1.0) * np.logspace(-4, 9, 27)
        self.alphas = usual if settings.alphas is None else settings.alphas
        self.costs = np.zeros(len(self.alphas))
        if settings.alphas is None:
            self.costs = _CAUTION * np.log(np.maximum(spectrum[0].sum() / usual, 1)) / 2
        self.places, self.history_places = np.zeros((2, samples.n_units), np.intp)
        self.diverged, self.cv_r2 = (
            np.zeros(samples.n_units, bool),
            np.full(samples.n_units, np.nan),
        )
        spikes, number = samples.spikes.sum(axis=0), samples.number.sum(axis=0)
        self.tolerance = _TOLERANCE[samples.dtype.name] * np.maximum(spikes.sum(axis=1), 100)
        layout = replace(samples.layout, n_coupling=0, n_history=0)
        self.passes = Passes(
            samples, layout, settings.family, np.full(len(spikes), _DISPERSIONS[0])
        )
        self.weights = np.zeros((samples.n_units, 1, layout.size))
        self.baselines = settings.family.drive_for(spikes / number.clip(1))
        self.weights[:, 0, layout.baselines] = self.baselines
        self.metric = StepMetric(self.passes, spectrum, self.weights)

    def from_stimulus(self) -> Values:
        known = self.passes.gradient(self.weights, self.units, self.everything)
        if self.passes.family.link == "exp" and self.passes.family.noise != "bernoulli":
            mass = self.metric.mass.sum(axis=1, keepdims=True)
            self.metric.centres = -known[1][:, 0, self.passes.layout.stimulus] / mass
        self.places = self.metric.likely_alphas(known[1], self.alphas)
        self.cv_r2 = self._fit_and_search(known)
        return self.weights[:, 0]

    def with_history(self) -> Values:
        self._widen(replace(self.samples.layout, n_coupling=0))
        self._fit_and_search()
        return self.weights[:, 0]

    def with_coupling(self) -> tuple[Values, Values]:
        """The weights, and each connection's statistic."""
        self._widen(self.samples.layout)
        loose = np.full(len(self.units), search.TOLERANCE)
        self._fit(loose)
        self.metric.measure(self.weights, self.units, exact=True)
        lasso = GroupLasso(self.metric, self._penalties(self.units, self.places))
        statistics, folds = lasso.statistics(self.weights), self.samples.roles.train

        def solve(weights: Values, units: Indices, places: Indices) -> Values:
            return lasso.minimise(weights, units, folds, THRESHOLDS[places], 10 * loose[units])[0]

        def refit(places: Indices, tolerance: Values) -> None:
            self.weights, converged = lasso.minimise(
                self.weights, self.units, self.everything, THRESHOLDS[places], tolerance
            )
            self.diverged |= ~converged

        start = np.full(len(self.units), USUAL_THRESHOLD)
        refit(start, 500 * loose)
        places, self.weights, _ = search.walk(
            self.passes, solve, self.weights, start, 0 * THRESHOLDS
        )
        refit(places, loose / 10)
        if self.passes.family.noise == "negative_binomial":
            self._fit_dispersion()
            refit(places, loose / 10)
        return self.weights[:, 0], statistics

    def _widen(self, layout: WeightLayout) -> None:
        """Go on to a model with more weights, which start at zero."""
        before, weights = self.passes.layout, np.zeros((len(self.units), 1, layout.size))
        weights[..., : before.stimulus.stop] = self.weights[..., : before.stimulus.stop]
        if before.n_history:
            weights[..., layout.history] = self.weights[..., before.history]
        self.weights, self.passes, earlier = (
            weights,
            replace(self.passes, layout=layout),
            self.metric,
        )
        self.metric = StepMetric(self.passes, self.spectrum, weights)
        self.metric.mass, self.metric.centres = earlier.mass, earlier.centres
        del earlier
        if self.metric.allows_own:
            self.metric.measure(weights, self.units)

    def _penalties(self, units: Indices, places: Indices, of_history: bool = False) -> Values:
        """With the stimulus's or the history's at `places`, and the other as it stands."""
        past = places if of_history else self.history_places[units]
        places = self.places[units] if of_history else places
        layout = self.passes.layout
        penalties = np.zeros((len(units), layout.size))
        penalties[:, layout.stimulus] = self.alphas[places, None]
        penalties[:, layout.history] = _HISTORY_PENALTIES[past, None]
        if layout.n_coupling:  # a unit's own spikes are in its history
            sources = np.arange(layout.n_coupling) % len(self.samples.channels)
            itself = sources == self.samples.units.start + units[:, None]
            penalties[:, layout.coupling] = np.where(itself, _EXCLUDED, _COUPLING_PENALTY)
        return penalties

    def _fit(self, tolerance: Values, known: Known | None = None) -> Flags:
        """To all the samples. Returns which units converged."""
        penalties = self._penalties(self.units, self.places)
        self.weights, converged, _ = minimise(
            self.metric, self.weights, self.units, self.everything, penalties, tolerance, known
        )
        return converged

    def _fit_and_search(self, known: Known | None = None) -> Values:
        """Returns the held-out R²."""
        cv_r2, loose = np.full(len(self.units), np.nan), np.full(len(self.units), search.TOLERANCE)
        dispersed = self.passes.family.noise == "negative_binomial"
        if dispersed:
            self._fit(loose, known)
            self._fit_dispersion()
            known = None

        if self.samples.settings.searches:
            self._fit(loose / 10, known)
            if self.passes.layout.n_history:
                solve, free = self._solver(loose, of_history=True), 0 * _HISTORY_PENALTIES
                self.history_places, self.weights, _ = search.walk(
                    self.passes, solve, self.weights, self.history_places, free
                )
            self.places, self.weights, cv_r2 = search.walk(
                self.passes, self._solver(loose), self.weights, self.places, self.costs
            )
            known = None
        for _ in range(_DISPERSION_ROUNDS - 1 if dispersed else 0):
            self._fit(loose)
            self._fit_dispersion()
        self.diverged |= ~self._fit(self.tolerance, known)
        self._find_endless()
        return cv_r2

    def _solver(self, tolerance: Values, of_history: bool = False) -> search.Solve:
        """A walk goes on from a penalty that it has tried, where the gradients are known."""
        tried: dict[tuple[int, int], Known] = {}

        def solve(weights: Values, units: Indices, places: Indices) -> Values:
            folds, penalties = self.samples.roles.train, self._penalties(units, places, of_history)
            keys, known = list(zip(units.tolist(), places.tolist(), strict=True)), None
            if tried:
                near = [tried.get((unit, at - 1)) or tried[unit, at + 1] for unit, at in keys]
                known = np.array([each[0] for each in near]), np.array([each[1] for each in near])
            found, _, (losses, gradients) = minimise(
                self.metric, weights, units, folds, penalties, tolerance[units], known
            )
            for (unit, at), loss, gradient in zip(keys, losses, gradients, strict=True):
                tried[unit, at] = loss, gradient.copy()
                for side in (-2, 2):  # a walk turns only at its first step
                    tried.pop((unit, at + side), None)
            return found

        return solve

    def _fit_dispersion(self) -> None:
        """By maximum likelihood: on a wide grid, and then by parabolas through finer ones."""
        wide = np.tile(_DISPERSIONS, (len(self.units), 1))
        dispersion = _DISPERSIONS[self.passes.by_dispersion(self.weights, wide).argmax(axis=1)]
        for spacing, count in ((0.3, 3), (0.05, 1)):
            logs = np.log(dispersion)[:, None] + spacing * np.arange(-count, count + 1)
            values = self.passes.by_dispersion(self.weights, np.exp(logs))
            best = values.argmax(axis=1).clip(1, 2 * count - 1)
            low, top, high = (values[self.units, best + side] for side in (-1, 0, 1))
            shift = (high - low) / np.maximum(2 * (2 * top - low - high), 1e-12)
            dispersion = np.exp(logs[self.units, best] + spacing * shift.clip(-1, 1))
        factor = self._usual_curvature()
        self.metric.passes = self.passes = replace(self.passes, dispersion=dispersion)
        self.metric.mass = self.metric.mass * self._usual_curvature() / factor
        if self.metric.own:
            measured = np.array(sorted(self.metric.own))
            self.metric.measure(self.weights[measured], measured)

    def _usual_curvature(self) -> Values:
        drive = self.passes.family.drive_for(self.samples.design.level[self.samples.units, None])
        return self.passes.family.curvature(drive, self.passes.dispersion[:, None])

    def _find_endless(self) -> None:
        """With no penalty, a feature that only ever comes without spikes has no finite weight."""
        free = np.flatnonzero((self.alphas[self.places] == 0) & ~self.diverged)
        if not len(free) or not self.metric.allows_own:
            return
        start, penalties = (
            np.zeros_like(self.weights[free]),
            self._penalties(free, self.places[free]),
        )
        start[:, 0, self.passes.layout.baselines] = self.baselines[free]
        factors = []
        for weights in (start, self.weights[free]):
            self.metric.measure(weights, free, exact=True)
            factors.append(
                [
                    self.metric.factor(u, p, 1.0)
                    for u, p in zip(free.tolist(), penalties, strict=True)
                ]
            )
        for unit, before, after in zip(free, *factors, strict=True):
            self.diverged[unit] = np.sum(np.linalg.solve(before.T, after.T) ** 2) > _FLATTENED
