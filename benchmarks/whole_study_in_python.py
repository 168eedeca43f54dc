"""The study of whole_study.py as a user of calcarine would write it."""

import sys
from pathlib import Path

import numpy as np

import calcarine as cal


def main(folder: Path, count: int) -> None:
    runs = [
        cal.Run(
            cal.read_video(folder / f"movie-{run}.mp4"),
            cal.read_fmri(folder / f"bold-{run}.nii.gz", mask=folder / "mask.nii.gz", tr=1),
        )
        for run in range(1, count + 1)
    ]
    scores = cal.Encoder(cal.MotionEnergy(size=96), cal.Lags(3, 6)).fit(runs[:-1]).score(runs[-1])
    cal.flatmap(scores, "S1", transform="fullhead", rois=False).savefig(Path("map.png"))
    print(np.nanmean(scores.r))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
