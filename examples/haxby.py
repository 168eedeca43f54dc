"""Predict ventral temporal fMRI from the category of object on the screen.

    python examples/haxby.py

The raw runs 1-9 are fitted and runs 10-12 held out, once through Python and once through the
command line with haxby.toml. As a control, each run's events are moved to a random time.

Data: Haxby et al. (2001), subject 1: one slice from PyMVPA (CC BY-SA 3.0), with events from
OpenNeuro ds000105 (CC0).
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import calcarine as cal

SHUFFLES = 5


def read_runs(data: Path) -> list[cal.Run]:
    return [
        cal.Run(
            cal.read_events(data / f"events/sub-1_task-objectviewing_run-{run:02}_events.tsv"),
            cal.read_fmri(data / f"runs/run-{run:02}_bold.nii.gz", mask=data / "mask.nii.gz"),
        )
        for run in range(1, 13)
    ]


def held_out_r(runs: list[cal.Run]) -> float:
    model = cal.Encoder(cal.Events(), lags=cal.Lags(0, 10)).fit(runs[:9])
    return float(model.score(runs[9:]).r.mean())


def shuffled(run: cal.Run, random: np.random.Generator) -> cal.Run:
    events, length = run.stimulus, run.response.duration
    onset = (events.onset + random.uniform(0, length)) % length
    return cal.Run(cal.EventTable(onset, events.duration, events.type), run.response)


def by_command_line(folder: Path) -> float:
    cal.fetch_dataset("haxby2001", folder)
    study = shutil.copy(Path(__file__).with_suffix(".toml"), folder)
    subprocess.run([sys.executable, "-m", "calcarine", "fit", study], check=True)
    summary = json.loads((folder / "haxby-results" / "summary.json").read_bytes())
    return summary["scores"]["r"]["mean"]


def main() -> dict[str, float]:
    runs, random = read_runs(cal.fetch_dataset("haxby2001")), np.random.default_rng(0)
    controls = [held_out_r([shuffled(run, random) for run in runs]) for _ in range(SHUFFLES)]
    with tempfile.TemporaryDirectory() as folder:
        figures = {
            "Python": held_out_r(runs),
            "command line": by_command_line(Path(folder)),
            "shuffled": float(np.mean(controls)),
        }
    print("\nMean held-out r over 530 voxels, on the data of Haxby et al. (2001):")
    for name, r in figures.items():
        print(f"  {name:<14}{r:6.3f}")
    return figures


if __name__ == "__main__":
    main()
