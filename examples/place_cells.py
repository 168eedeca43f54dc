"""Map hippocampal place fields with a Poisson GLM on a two-dimensional basis.

    python examples/place_cells.py DATA [--out place-cells]

A rat runs on a linear track for 15 minutes, of which the last 3 are held out. The model is fitted
once through Python, and once from place_cells.toml on the tables that this writes into the output
folder. As a control, the positions are moved in time by 5 minutes. The scores are not blind: the
penalty at which the GLM's search starts was given a floor after they had been seen.

DATA/place_cells_nelpy/linear_track.npz holds `spike_time` and `spike_unit`, and `position_time` and
`position_xy` in camera pixels. They are from the linear track of nelpy's example data (MIT).
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

import calcarine as cal

RATE, START, SPLIT, STOP = 4, 4430, 5150, 5330
FEWEST_SPIKES = 100


def fit_and_score(spikes: cal.Spikes, position: cal.Stream) -> tuple[cal.Model, cal.Scores]:
    train = cal.Run(position, spikes.bin(RATE, START, SPLIT))
    encoder = cal.Encoder(cal.Basis(n=(12, 12)), cal.Lags(0, 0), cal.PoissonGLM())
    model = encoder.fit(train)
    return model, model.score(cal.Run(position, spikes.bin(RATE, SPLIT, STOP)))


def main(argv: list[str] | None = None) -> dict[str, np.ndarray]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("place-cells"))
    options = parser.parse_args(argv)
    with np.load(options.data / "place_cells_nelpy/linear_track.npz") as file:
        fired = pd.DataFrame({"unit": file["spike_unit"], "time": file["spike_time"]})
        times, xy = file["position_time"], file["position_xy"].astype(float)
    (out := options.out).mkdir(parents=True)

    # Units are chosen by the training time alone.
    counts = fired.unit[fired.time.between(START, SPLIT)].value_counts()
    fired = fired[fired.unit.isin(counts.index[counts >= FEWEST_SPIKES])]
    spikes = cal.Spikes.from_times(fired.time, fired.unit)
    position = cal.Stream.from_samples(xy, times, channels=["x", "y"])
    model, scores = fit_and_score(spikes, position)
    maps = cal.tuning_curves(model, cal.Run(position, spikes.bin(RATE, START, SPLIT)))
    maps.plot().savefig(out / "place_fields.png")

    fired.to_csv(out / "spikes.csv", index=False)
    pd.DataFrame({"time": times, "x": xy[:, 0], "y": xy[:, 1]}).to_csv(out / "xy.csv", index=False)
    cal.fit_study(shutil.copy(Path(__file__).with_suffix(".toml"), out))
    table = pd.read_csv(out / "place_cells-results/scores.tsv", sep="\t")

    running = (times >= START) & (times < STOP)
    moved = cal.Stream.from_samples(np.roll(xy[running], running.sum() // 3, 0), times[running])
    figures = {
        "Python": scores.bits_per_spike,
        "study file": table.bits_per_spike.to_numpy(),
        "shifted": fit_and_score(spikes, moved)[1].bits_per_spike,
    }
    print(f"\nHeld-out bits per spike of {len(spikes.names)} units:")
    for name, bits in figures.items():
        print(f"  {name:<12}mean {np.nanmean(bits):6.3f}   median {np.nanmedian(bits):6.3f}")
    return figures


if __name__ == "__main__":
    main()
