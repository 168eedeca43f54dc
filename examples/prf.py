"""Map V1's population receptive fields from the weights of a linear model on pixels.

    python examples/prf.py

The model is fitted once through Python and once through the command line with prf.toml. Its
field centres are set against those of the Gaussian fits that come with the data, where those
explain over half the variance. As a control, the stimulus's frames are put in a random order.

Data: Szinte (2024), from the braincoder repository (MIT).
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import calcarine as cal

TR = 1.317025


def agreement(model: cal.Model, pixels: pd.DataFrame, shipped: pd.DataFrame) -> list[float]:
    """The correlation of our centres with the well-fitted shipped ones, in x and in y."""
    fields = cal.receptive_fields(model, x=pixels.x, y=pixels.y)
    ours = pd.DataFrame({"x": fields.x, "y": fields.y}, index=shipped.index)
    return [ours[axis].corr(shipped[axis][shipped.r2 > 0.5]) for axis in "xy"]


def by_command_line(folder: Path) -> cal.Model:
    cal.fetch_dataset("prf_szinte2024", folder)
    study = shutil.copy(Path(__file__).with_suffix(".toml"), folder)
    subprocess.run([sys.executable, "-m", "calcarine", "fit", study], check=True)
    return cal.load(folder / "prf-results" / "model.zarr")


def main(shuffles: int = 10) -> dict[str, list[float]]:
    data = cal.fetch_dataset("prf_szinte2024")
    bar = cal.read_array(data / "dm_gazecenter.npz", rate=1 / TR)
    bold = cal.read_array(data / "mask-v1_bold.tsv.gz", rate=1 / TR, kind="bold")
    pixels = pd.read_csv(data / "grid_coordinates.tsv", sep="\t")
    shipped = pd.read_csv(data / "gauss_parameters.tsv", sep="\t")
    encoder = cal.Encoder(cal.Raw())
    with tempfile.TemporaryDirectory() as folder:
        figures = {
            "Python": agreement(encoder.fit(cal.Run(bar, bold)), pixels, shipped),
            "command line": agreement(by_command_line(Path(folder)), pixels, shipped),
        }

    # Neighbouring voxels are alike, so a single shuffle can agree with the map by chance.
    good, random, controls = shipped.r2 > 0.5, np.random.default_rng(0), []
    compared = cal.Stream.from_array(np.asarray(bold)[:, good], 1 / TR, kind="bold")
    for _ in range(shuffles):
        mixed = cal.Stream.from_array(random.permutation(np.asarray(bar)), 1 / TR)
        controls.append(agreement(encoder.fit(cal.Run(mixed, compared)), pixels, shipped[good]))
    figures["shuffled mean"] = np.mean(controls, axis=0).tolist()
    figures["shuffled best"] = np.max(controls, axis=0).tolist()
    print("\nCorrelation with the shipped centres, on the data of Szinte (2024):")
    for name, (x, y) in figures.items():
        print(f"  {name:<15}x {x:6.3f}   y {y:6.3f}")
    return figures


if __name__ == "__main__":
    main()
