"""Find the spectrotemporal receptive fields of units in ferret auditory cortex.

    python examples/auditory.py DATA [--out auditory]

The response is the PSTH to each of 20 natural sounds, less its first 250 ms. Four sounds are held
out. The model is fitted once through Python, and once from auditory.toml on the files that this
writes into the output folder. As a control, each held-out PSTH is set against another sound.

DATA/a1_ferret_harper2016 holds sound00.wav to sound19.wav, and spikes.npz with each spike's `unit`,
`sound`, `repeat` and `time_ms` from the sound's onset.

Data: Harper et al. (2016), through deepSTRF. The units were not recorded together.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

import calcarine as cal

RATE, FIRST, LAST, APART = 200, 0.25, 4.9, 6.0
HELD_OUT = [2, 7, 12, 17]


def read_trials(path: Path) -> cal.Trials:
    """The trials are laid end to end on one clock."""
    with np.load(path) as file:
        sound, repeat = file["sound"].astype(int), file["repeat"].astype(int)
        sounds, place = np.unique(sound, return_inverse=True)
        times = APART * (repeat * len(sounds) + place) + file["time_ms"] / 1000
        spikes = cal.Spikes.from_times(times, file["unit"], sample_rate=1)
    shown = np.tile(sounds, repeat.max() + 1)
    return spikes.trials({"onset": APART * np.arange(len(shown)), "sound": shown}, "sound")


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("auditory"))
    options = parser.parse_args(argv)
    trials = read_trials((data := options.data / "a1_ferret_harper2016") / "spikes.npz")
    (out := options.out).mkdir(parents=True)

    psth, runs = trials.psth(FIRST, LAST, 1 / RATE), {}
    for sound, rates in zip(psth.stimuli.tolist(), psth.rates, strict=True):
        np.save(out / f"psth{sound:02}.npy", counts := np.float32(rates / RATE))
        audio = cal.read_audio(shutil.copyfile(data / (name := f"sound{sound:02}.wav"), out / name))
        mean = cal.Stream.from_array(counts, RATE, start=FIRST, channels=psth.units, kind="counts")
        runs[sound] = cal.Run(audio, mean, trim=True)
    test = [runs.pop(sound) for sound in HELD_OUT]

    bands = cal.Cochleagram(24, low=400, high=20_000, rate=RATE)
    model = cal.Encoder(bands, cal.Lags(0, 0.075)).fit(list(runs.values()))
    scores = model.score(test)
    cal.strf(model).plot().savefig(out / "receptive_fields.png")
    shown = {HELD_OUT[0]: test[0].stimulus}
    drawn = cal.rasters(trials[trials.shown == HELD_OUT[0]], 1, 2.5, model=model, shown=shown)
    drawn.plot(np.argsort(-scores.r)[:3]).savefig(out / "rasters.png")

    cal.fit_study(shutil.copy(Path(__file__).with_suffix(".toml"), out))
    table = pd.read_csv(out / "auditory-results/scores.tsv", sep="\t")

    others = [cal.Run(test[k - 1].stimulus, test[k].response, trim=True) for k in range(len(test))]
    figures = {
        "Python": float(scores.r.mean()),
        "study file": float(table.r.mean()),
        "other sounds": float(model.score(others).r.mean()),
    }
    print(f"\nMean held-out r of {len(scores.r)} units, on the data of Harper et al. (2016):")
    for name, r in figures.items():
        print(f"  {name:<14}{r:6.3f}")
    return figures


if __name__ == "__main__":
    main()
