"""Encoding models of 73 units in ferret auditory cortex (Harper et al. 2016).

The response is the mean of 20 repeats of 20 natural sounds, in 5 ms bins, less each sound's first
250 ms. Sounds 2, 7, 12 and 17 are scored and the others fitted. With --develop, sounds 4, 9, 14
and 19 are scored in their place, and the test sounds are not read.
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from harness import Report, parser, timed

import calcarine as cal

FOLDER = "a1_ferret_harper2016"
RATE, SECONDS, ONSET = 200, 5, 0.25
SOUNDS, UNITS, REPEATS = 20, 73, 20
TEST, DEVELOPMENT = (2, 7, 12, 17), (4, 9, 14, 19)
FEATURES = cal.Spectrogram(24, 400, 22000, window=0.01, rate=RATE)
LAGS = cal.Lags(0, 0.075)


def read_counts(folder: Path) -> np.ndarray:
    """Spikes in each bin, (sounds, repeats, bins, units)."""
    shape = (SOUNDS, REPEATS, RATE * SECONDS, UNITS)
    with np.load(folder / "spikes.npz") as spikes:
        bins = (spikes["time_ms"].astype(np.float64) * RATE / 1000).astype(np.intp)
        places = np.array([spikes["sound"], spikes["repeat"], bins, spikes["unit"]])
    counts = np.zeros(shape, np.uint8)
    np.add.at(counts, tuple(places[:, bins < shape[2]]), 1)
    return counts


def read_runs(folder: Path, develop: bool = False) -> tuple[list[Any], list[Any]]:
    """The runs to fit and those to score: one a sound, with the mean count in each bin."""
    means = read_counts(folder).mean(axis=1, dtype=np.float32)

    def run(sound: int) -> Any:
        return cal.Run(
            cal.read_audio(folder / f"sound{sound:02}.wav"),
            cal.Stream.from_array(means[sound], rate=RATE),
            labels={"sound": sound},
            valid=np.arange(RATE * SECONDS) >= ONSET * RATE,
            trim=True,
        )

    scored = DEVELOPMENT if develop else TEST
    fitted = [sound for sound in range(SOUNDS) if sound not in (*TEST, *scored)]
    return list(map(run, fitted)), list(map(run, scored))


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument(
        "--data", default=os.environ.get("CALCARINE_DATA"), help=f"holds {FOLDER}"
    )
    arguments.add_argument("--develop", action="store_true", help="leave the test sounds unread")
    options = arguments.parse_args(argv)
    if not options.data or not (folder := Path(options.data) / FOLDER).exists():
        print(f"Skipped: --data or CALCARINE_DATA must name the folder that holds {FOLDER}")
        return 0
    fitted, scored = read_runs(folder, options.develop or options.quick)
    fitted = fitted[:3] if options.quick else fitted
    report = Report(
        f"Ferret auditory cortex: {len(fitted)} sounds", options.quick or options.develop
    )
    seconds, model = timed(
        lambda: cal.Encoder(FEATURES, LAGS, cal.RidgeCV()).fit(fitted, device=options.device)
    )
    report.row("Ridge", f"mean r {model.score(scored).r.mean():.3f}, {seconds:.1f} s")
    return report.status


if __name__ == "__main__":
    sys.exit(main())
