"""The Gaussian likelihood of a response under a stimulus, in whitened units."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from decoding.likelihood.calibration import Calibrating, Calibration
from decoding.responses import Clean, Preparation, Response, as_run, channel_flags, fitted
from decoding.unseen import Exposure
from encoding.design.bands import reach_of
from encoding.design.recipe import as_runs
from encoding.design.resources import Checkpoint, device_here
from encoding.holdout.shown import marked
from encoding.model import Model
from encoding.scorer import Scorer, refuse_seen_stimuli
from streams.clock import Clock, Number
from streams.compute.cluster import current_client
from streams.compute.devices import Device, resolve_device, to_host
from streams.compute.memory import with_room
from streams.compute.progress import Progress
from streams.compute.resident import fetch
from streams.compute.spool import spooled
from streams.compute.stages import JobPlan, planned_by
from streams.errors import InputError, check_count
from streams.matrices import Matrix
from streams.run import Run, Stimuli
from streams.sources import spans

MOST_CHANNELS = 10_000
_WHITENED_VALUES = 2**22


class Likelihood:
    """The part of a `Decoder` that identification and reconstruction are built on."""

    def __init__(
        self,
        model: Model,
        n_channels: int = 2000,
        *,
        among: Any = None,
        regressor: Any = None,
        device: str | Device = "auto",
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"a Decoder takes a fitted Model, not a {type(model).__name__}")
        check_count("n_channels", n_channels, 1)
        if n_channels > MOST_CHANNELS:
            raise InputError(
                f"the covariance of {n_channels:,} channels is too large to estimate; ask for at "
                f"most {MOST_CHANNELS:,}"
            )
        self.model, self.n_channels, self.regressor = model, int(n_channels), regressor
        self._asked = device
        if current_client() is None:
            self.device = resolve_device(device)
        self._allowed = channel_flags(among, len(model.channels))
        self._calibration: Calibration | None = None

    def __repr__(self) -> str:
        chosen = "not fitted" if self._calibration is None else f"{len(self.channels):,} channels"
        return f"Decoder({self.model!r}, {chosen})"

    @cached_property
    def device(self) -> Device:
        """Where this process decodes. A cluster's client may lack its workers' card."""
        return device_here(self._asked)

    @property
    def step_device(self) -> str | Device:
        """Where its steps run: on a cluster, the device that was named for the workers."""
        return self.device if current_client() is None else self._asked

    def _calibrating(self, runs: Run | Sequence[Run], memory: str | float | None) -> Calibrating:
        Scorer.of(self.model).check_subject(runs := as_runs(runs))
        runs = list(map(self.model.design.without_gaps, runs))
        settings = self.n_channels, self._allowed, self.regressor, self.step_device, memory
        return Calibrating(self.model, marked(runs, self.model.design.spaces), *settings)

    @spooled
    def _plan(self, runs: Run | Sequence[Run], *, memory: str | float | None) -> JobPlan:
        return self._calibrating(runs, memory).plan()

    @planned_by(_plan)
    @spooled
    def fit(
        self,
        runs: Run | Sequence[Run],
        *,
        memory: str | float | None = None,
        checkpoint: Checkpoint = None,
        progress: Progress | None = None,
    ) -> Self:
        """Choose channels and estimate their noise, by cross-validation on the training `runs`.

        The settings are `Encoder.fit`'s. With a cluster in scope, its workers do both.
        """
        self._calibration = self._calibrating(runs, memory).run(checkpoint, progress)
        return self

    @property
    def calibration(self) -> Calibration:
        return fitted(self._calibration, self)

    @property
    def channels(self) -> NDArray[np.intp]:
        return self.calibration.channels

    @property
    def r(self) -> NDArray[np.float64]:
        return self.calibration.r

    @property
    def whitener(self) -> NDArray[np.float32]:
        return np.asarray(self.calibration.whitener)

    @property
    def autocorrelation(self) -> NDArray[np.float64]:
        return self.calibration.autocorrelation

    def whiten(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """(..., chosen) values in cleaned response units, times the whitener."""
        matrix = self.calibration.whitener
        device = with_room(self.device, 8 * len(matrix) ** 2)
        values = to_host(values)
        rows, whitening = values.reshape(-1, values.shape[-1]), fetch(matrix, device)
        found = np.empty(rows.shape, np.float32)
        for first, last in spans(0, len(rows), device.tile(_WHITENED_VALUES) // len(matrix)):
            found[first:last] = to_host(device.put(rows[first:last], np.float32) @ whitening)
        return found.reshape(values.shape)

    def whitened(self, response: Response) -> NDArray[np.float32]:
        """A response's chosen channels, cleaned as the model's were, centred and whitened.

        The result is (samples, chosen), and zero at a Run's invalid samples. A Run's stimulus is
        not looked at. Other channels or another rate than the model's are refused.
        """
        design, known = self.model.design, self.calibration
        level = known.level if known.shared else None
        prepare = Preparation(design.channels, design.rate, design.cleaning, self.channels, level)
        Scorer.of(self.model).check_subject([run := as_run(response)])
        return self.whiten(prepare(run))

    def predict(
        self, stimulus: Stimuli | Run, *, duration: Number | None = None
    ) -> NDArray[np.float32]:
        """The whitened prediction, (samples, chosen), about the training mean.

        Given a Run, it is on that run's clock, and loses what cleaning takes from the run's
        response (baseline, drift and confounds), so that it compares with `whitened(run)`.
        """
        design = self.model.design
        if not isinstance(stimulus, Run):
            clock = clock_of(self, stimulus, duration)
            return self.predict_features(design.features(stimulus, clock, self.device))
        features = design.features(stimulus.stimulus, stimulus.response.clock, self.device)
        level = np.zeros(len(self.channels)) if self.calibration.shared else None
        predicted = self.predict_features(features, name=str(stimulus))
        return np.asarray(Clean(predicted, stimulus, design.cleaning, level, scale=False))

    def predict_features(
        self,
        features: Sequence[Matrix],
        start: int = 0,
        stop: int | None = None,
        *,
        name: str = "the stimulus",
    ) -> NDArray[np.float32]:
        """Samples [start, stop) of the whitened prediction, from features at the response's rate.

        `features` holds one unlagged (samples, features) matrix for each feature space.
        """
        stop = len(features[0]) if stop is None else stop
        chosen: Any = self.channels
        values = self.model.solution.predict(features, start, stop, self.device, chosen, None, name)
        return self.whiten(values - self.calibration.level)

    def filters(self, space: str | None = None) -> NDArray[np.float32]:
        """A linear model's whitened weights, (lags, features, chosen).

        Sample t is predicted as Σ_k (features[t − lags[k]] − centre) @ filters[k], with the
        `lags` of `model.design.bands` and the centre in `model.solution.centres`.
        """
        return self.whiten(self.linear_weights(space))

    def linear_weights(self, space: str | None = None) -> NDArray[Any]:
        """(lags, features, chosen). The weights of a model with a link or a curve are refused."""
        model = self.model
        weights = model.weights(space, channels=self.channels, device=self.device)
        if not model.solution.is_linear:
            raise InputError(
                "this needs a linear model, but this one's prediction passes through a link or a "
                "nonlinearity; fit one by ridge, without nonlinearity=True"
            )
        return weights.values


@contextmanager
def kept_on_card(likelihood: Likelihood) -> Iterator[Likelihood]:
    """A copy whose whitener and weights go up to a card once. Half its room is the caller's."""
    own = copy(likelihood)
    with likelihood.device.keeping(likelihood.device.room // 2) as own.device:
        yield own


def clock_of(likelihood: Likelihood, stimulus: Stimuli, duration: Number | None = None) -> Clock:
    """The samples that a stimulus's prediction has."""
    return likelihood.model.predict(stimulus, duration=duration, device=likelihood.device).clock


def exposure_of(likelihood: Likelihood) -> Exposure:
    """What the model was trained on, and what its noise was measured on."""
    model, calibration = likelihood.model, likelihood.calibration
    return Exposure(
        calibration.seen + Scorer.of(model).seen,
        model.runs + list(calibration.runs),
        model.design.tracks_repeats,
        reach_of(model.design.bands),
        model.design.cleaning,
        partial(refuse_seen_stimuli, model.design.feature_spaces),
    )
