"""Decoder: an encoding model run backwards, through a Gaussian likelihood."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from decoding.likelihood.calibration import Calibration, calibrate
from decoding.likelihood.identification import Distractors, Identification, identify
from decoding.prior.library import Prior
from decoding.reconstruction.choice import Method
from decoding.reconstruction.result import Reconstruction, reconstruct
from decoding.responses import Preparation, Response, as_run, channel_flags, clean, fitted
from decoding.saving import save_decoder
from decoding.unseen import on_unseen
from encoding.design.bands import reach_of
from encoding.design.recipe import as_runs
from encoding.holdout.record import leaves_out_repeats, none_seen, trained_on, without
from encoding.holdout.recordings import refuse_seen
from encoding.holdout.showings import Flags, Reach
from encoding.model import Model, refuse_seen_stimuli
from streams.clock import Clock, Number
from streams.compute.devices import Device, resolve_device, to_host
from streams.compute.progress import Progress
from streams.errors import InputError, check_count
from streams.frames import Size
from streams.matrices import Matrix
from streams.run import Run, Stimuli
from streams.storage.files import PathLike

MOST_CHANNELS = 10_000


class Decoder:
    """The likelihood of a response y under a stimulus s: y ~ N(model(s), Σ).

    Everything is given whitened, so that log p(y | s) = −½‖whitened(y) − predict(s)‖² + constant.

    Parameters
    ----------
    model : Model
    n_channels : int
        At most this many of the best-predicted channels are used.
    among : indices or flags
        The channels to choose from, such as a region's. By default all.
    regressor : scikit-learn regressor
        What is refitted to measure the noise. By default one like the model's.

    Attributes
    ----------
    channels : (chosen,) indices into the model's channels, rising.
    r : (chosen,) their cross-validated correlations on the training runs.
    whitener : W, (chosen, chosen), with W Wᵀ = Σ⁻¹.
    autocorrelation : of the whitened noise at 0, 1, … 16 samples, pooled over channels.
    """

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
        self.device = resolve_device(device)
        self._allowed = channel_flags(among, len(model.channels))
        self._calibration: Calibration | None = None

    def __repr__(self) -> str:
        chosen = "not fitted" if self._calibration is None else f"{len(self.channels):,} channels"
        return f"Decoder({self.model!r}, {chosen})"

    def fit(
        self,
        runs: Run | Sequence[Run],
        *,
        memory: str | float | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """Choose channels and estimate their noise, by cross-validation on the training `runs`."""
        self.model.check_subject(runs := as_runs(runs))
        self._calibration = calibrate(
            self.model,
            runs,
            self.n_channels,
            self._allowed,
            self.regressor,
            self.device,
            memory,
            progress,
        )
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

    def check_held_out(self, runs: Sequence[Run]) -> None:
        """Refuse responses that were fitted, and stimuli that a feature space was trained on."""
        refuse_seen(runs, self.calibration.seen + self.model.seen, "decoder")
        refuse_seen_stimuli(self.model.feature_spaces, runs)

    def trained_on(
        self, runs: Sequence[Run], repeats: str | None = None, reach: Reach | None = None
    ) -> list[Flags]:
        """For each run, the samples that show what the model or the decoder was trained on."""
        design = self.model.design
        if not leaves_out_repeats(repeats, design.tracks_repeats):
            return none_seen(runs)
        records = self.model.runs + list(self.calibration.runs)
        return trained_on(runs, records, reach or reach_of(design.bands))

    def unseen(self, runs: Sequence[Run], repeats: str | None = None) -> tuple[dict[int, Run], int]:
        """Held-out runs by number, less the samples that show training stimuli, and how many."""
        self.check_held_out(runs)
        return without(runs, self.trained_on(runs, repeats), self.model.design.cleaning)

    def reconstruct(
        self,
        response: Response,
        prior: Prior,
        *,
        method: Method = "joint",
        top: int = 100,
        shown: Stimuli | None = None,
        exclude_shown: bool = True,
        size: Size | None = None,
        progress: Progress | None = None,
    ) -> Reconstruction:
        """The stimulus behind one run's `response`, made from the `top` clips of a `prior`.

        Parameters
        ----------
        method : {"joint", "average", "map"}
            "joint" decodes neighbouring samples together and weights the clips. The others decode
            each sample alone, and take the plain average of the likeliest clips, or the likeliest.
        shown : Stream
            The true stimulus, by default a Run's. It is never decoded from: it serves to keep its
            own clips out (unless `exclude_shown` is false), to score, and to draw.
        size : int or (int, int)
            Rows, or (rows, columns), to draw at. By default the stimulus's, up to 128 rows.
        """
        return reconstruct(self, response, prior, method, top, shown, exclude_shown, size, progress)

    def whiten(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """(..., chosen) values in cleaned response units, times the whitener."""
        put = self.device.put
        return to_host(put(values, np.float32) @ put(self.whitener))

    def whitened(self, response: Response) -> NDArray[np.float32]:
        """A response's chosen channels, cleaned as the model's were, centred and whitened.

        The result is (samples, chosen), and zero at a Run's invalid samples. A Run's stimulus is
        not looked at. Other channels or another rate than the model's are refused.
        """
        design, known = self.model.design, self.calibration
        level = known.level if known.shared else None
        prepare = Preparation(design.channels, design.rate, design.cleaning, self.channels, level)
        self.model.check_subject([run := as_run(response)])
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
            clock = self.clock(stimulus, duration)
            return self.predict_features(design.features(stimulus, clock, self.device))
        features = design.features(stimulus.stimulus, stimulus.response.clock, self.device)
        level = np.zeros(len(self.channels)) if self.calibration.shared else None
        predicted = self.predict_features(features, name=str(stimulus))
        return clean(predicted, stimulus, design.cleaning, level, scale=False)

    def clock(self, stimulus: Stimuli, duration: Number | None = None) -> Clock:
        """The samples that a stimulus's prediction has."""
        return self.model.predict(stimulus, duration=duration, device=self.device).clock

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
        weights = self.model.weights(space, channels=self.channels, device=self.device)
        return self.whiten(weights.values)

    def identify(
        self,
        runs: Run | Sequence[Run],
        tolerance: float = 0.0,
        *,
        distractors: Distractors | None = None,
        allow_fitted: bool = False,
        repeats: str | None = None,
    ) -> Identification:
        """Pick, for each sample of held-out `runs`, the stimulus that most likely caused it.

        A candidate is a moment of a stimulus with all that the lags reach. Samples whose lags
        reach outside their run are left out, and a stimulus that is repeated is one candidate.

        Parameters
        ----------
        tolerance : float
            A choice is right if it was shown within this many seconds of the true moment.
        distractors : stimulus, or any iterable of them
            More candidates, besides those shown. They are read in tiles, so any number will do.
        allow_fitted : bool
            Take runs that the decoder or its model was fitted on, for a training score.
        repeats : {"together", "apart"}
            "apart" also identifies stimuli that were trained on. By default the Encoder's.
        """
        find = partial(identify, self, tolerance=tolerance, distractors=distractors)
        return on_unseen(find, self, as_runs(runs), allow_fitted, repeats)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder for `load_decoder`, with the model but none of the training responses."""
        save_decoder(path, self.calibration, overwrite, self.model)

    @classmethod
    def restored(cls, model: Model, calibration: Calibration) -> Self:
        decoder = cls(model, len(calibration.channels))
        decoder._calibration = calibration
        return decoder
