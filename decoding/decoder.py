"""Decoder: an encoding model run backwards, to identify and to reconstruct."""

from collections.abc import Sequence
from functools import partial

from decoding.likelihood.identification import Distractors, Identification, identify
from decoding.likelihood.likelihood import Likelihood, exposure_of, kept_on_card
from decoding.prior.library import Prior
from decoding.reconstruction.choice import Method
from decoding.reconstruction.result import Reconstruction, reconstruct
from decoding.responses import Response
from decoding.saving import save_decoder
from encoding.design.recipe import as_runs
from streams.compute.progress import Progress
from streams.compute.spool import spooled
from streams.frames import Size
from streams.run import Run, Stimuli
from streams.storage.files import PathLike


class Decoder(Likelihood):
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
    device : str
        Where it refits, estimates the noise and scores candidates, such as "cpu" or "cuda:1".

    Attributes
    ----------
    channels : (chosen,) indices into the model's channels, rising.
    r : (chosen,) their cross-validated correlations on the training runs.
    whitener : W, (chosen, chosen), with W Wᵀ = Σ⁻¹.
    autocorrelation : of the whitened noise at 0, 1, … 16 samples, pooled over channels.
    """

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

    @spooled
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
        with kept_on_card(self) as decoder:
            find = partial(identify, decoder, tolerance=tolerance, distractors=distractors)
            return exposure_of(self).on_unseen(find, as_runs(runs), allow_fitted, repeats)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder for `load_decoder`, with the model but none of the training responses."""
        save_decoder(path, self.calibration, overwrite, self.model)
