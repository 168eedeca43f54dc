"""The simulated experiment, written out as the files that a real one leaves."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from calcarine.demo.anatomy import Retinotopy
from calcarine.demo.movie import RATE, generate_movie
from calcarine.demo.responses import TR, drive, record
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.surfaces.surface import SIDES
from streams.compute.progress import Progress
from streams.geometry import Vertices
from streams.io.brain.maps import write_map, write_stream
from streams.io.video.frames import write_video
from streams.stream import Stream

HEADING = "# Simulated data, written by `calcarine demo`."
_STUDY = """\
{heading} Paths are relative to this file.
stimulus = "{data}/run-{{run}}.mp4"
lags = [2, 8]  # seconds
held_out = {held_out}
output = "{output}"

[response]
path = ["{data}/run-{{run}}_hemi-L.func.gii", "{data}/run-{{run}}_hemi-R.func.gii"]
mask = ["{data}/mask_hemi-L.shape.gii", "{data}/mask_hemi-R.shape.gii"]

[features.motion]
kind = "motion_energy"
"""


@dataclass(frozen=True)
class Experiment:
    """How much is recorded. The last runs are held out."""

    runs: int
    held_out: int
    seconds: int
    decoded_seconds: int
    prior_seconds: int
    reach: float = np.inf
    """The mask keeps cortex within this many flat millimetres of the midline."""

    @property
    def held_out_volumes(self) -> int:
        return self.held_out * self.seconds // TR

    def mask(self) -> NDArray[np.bool_]:
        flat = open_surface("fsaverage5").flat()
        return np.asarray(flat.used & (np.abs(flat.points[:, 0]) < self.reach))

    def study(self, data: str, output: str) -> str:
        """The text of a study file that lies beside the folder `data`."""
        held_out = list(range(self.runs - self.held_out + 1, self.runs + 1))
        return _STUDY.format(heading=HEADING, data=data, output=output, held_out=held_out)

    def write(self, folder: Path, truth: Retinotopy, progress: Progress) -> None:
        """A mask and, for each run, an MP4 movie and a GIFTI time series a hemisphere."""
        rng = np.random.default_rng(0)
        vertices = Vertices(dict.fromkeys(SIDES, np.ones(len(truth.area) // 2, bool)))
        write_map(folder / "mask.shape.gii", self.mask(), vertices)
        for run in range(self.runs):
            progress("Simulating", run, self.runs)
            frames = generate_movie(self.seconds, rng)
            write_video(folder / f"run-{run + 1}.mp4", frames, RATE)
            bold = Stream.from_array(
                record(drive(frames, truth), truth, rng), 1 / TR, channels=vertices
            )
            write_stream(folder / f"run-{run + 1}.func.gii", bold)
        progress("Simulating", self.runs, self.runs)
