"""The demo's last step: a new movie, reconstructed from the simulated cortex's responses."""

from pathlib import Path

import numpy as np

from calcarine.demo.anatomy import Retinotopy
from calcarine.demo.experiment import Experiment
from calcarine.demo.movie import PIXELS, RATE
from calcarine.demo.responses import TR, drive, record
from calcarine.demo.scenes import generate_scenes
from calcarine.jobs.decoding import fit_decoder
from calcarine.jobs.job import Job
from decoding.prior.library import Prior
from encoding.model import Model
from streams.compute.scratch import Scratch
from streams.stream import Stream

FILES = ("reconstruction.mp4", "reconstruction.png")

_TITLE = "Simulated: a movie decoded from a synthetic cortex"
_CHANNELS = 600


def reconstruct_movie(
    folder: Path, job: Job, model: Model, experiment: Experiment, truth: Retinotopy
) -> dict[str, float]:
    """Write `FILES`. The model was fitted on textures, and has never seen these shapes."""
    rng = np.random.default_rng(1)
    shown, library = (
        generate_scenes(seconds, rng, RATE, PIXELS, plain=True)
        for seconds in (experiment.decoded_seconds, experiment.prior_seconds)
    )
    bold = record(drive(shown, truth), truth, rng)[:, experiment.mask()]
    response = Stream.from_array(bold, 1 / TR, channels=model.channels, kind="bold")
    decoder, scratch = fit_decoder(job, model, _CHANNELS), Scratch()
    prior = Prior(Stream.from_array(library, RATE), index=scratch.path)
    stimulus = Stream.from_array(shown, RATE)
    found = decoder.reconstruct(response, prior, shown=stimulus, progress=job.progress)
    for name in FILES:
        found.save(folder / name, title=_TITLE, overwrite=True)
    return found.score().summary()
