"""From video and NIfTI files to a flatmap: calcarine beside pymoten, himalaya and pycortex.

The movies and the responses of pycortex's S1 are simulated. Each side runs in a fresh process with
empty caches, imports included, and fits all runs but the last, which it scores and draws.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from harness import Report, parser, run_measured
from synthetic import drifting_scene, strengths

import calcarine as cal
from encoding.cortex.surfaces.catalogue import open_surface

RATE, RUNS = 15, 6
STUDY = f"""
held_out = [{RUNS}]
lags = [3, 6]
stimulus = "movie-{{run}}.mp4"
response = {{ path = "bold-{{run}}.nii.gz", mask = "mask.nii.gz", tr = 1 }}
flatmap = {{ surface = "S1", transform = "fullhead", rois = false }}

[features.motion_energy]
size = 96
"""


def simulate(folder: Path, seconds: int, side: int, voxels: int | None) -> None:
    """Movies, and 16-bit volumes whose cortex follows their motion energy 4 s later."""
    rng, subject = np.random.default_rng(0), open_surface("S1")
    grid = subject.transform("fullhead")
    points = np.concatenate([mesh.points for mesh in subject.ribbon()])
    places = np.unique(nib.affines.apply_affine(grid.to_voxels, points).round().astype(int), axis=0)
    mask = np.zeros(grid.shape, bool)
    mask[tuple(places[((places >= 0) & (places < grid.shape)).all(axis=1)][:voxels].T)] = True
    nib.save(nib.Nifti1Image(mask.astype(np.uint8), grid.affine), folder / "mask.nii.gz")
    count = int(mask.sum())
    filters, strength = rng.integers(1380, size=count), 0.1 + strengths(rng, count)
    for run in range(1, RUNS + 1):
        movie = folder / f"movie-{run}.mp4"
        cal.write_video(movie, _shots(rng, seconds, side), RATE)
        energy = np.asarray(cal.MotionEnergy(size=96)(cal.read_video(movie)))
        energy = np.roll(energy.reshape(seconds, RATE, -1).mean(axis=1), 4, axis=0)
        signal = ((energy - energy.mean(axis=0)) / energy.std(axis=0))[:, filters] * strength
        volumes = np.zeros((*mask.shape, seconds), np.int16, order="F")
        volumes[mask] = (1000 + 20 * (signal + rng.standard_normal(signal.shape, np.float32))).T
        image = nib.Nifti1Image(volumes, grid.affine)
        image.header.set_xyzt_units("mm", "sec")
        nib.save(image, folder / f"bold-{run}.nii.gz")
    (folder / "study.toml").write_text(STUDY)


def _shots(rng: np.random.Generator, seconds: int, side: int):
    """Two-second shots of a new scene, each at its own place, angle, speed and contrast."""
    scene = drifting_scene(900, side, side, rng.integers(2**32))
    for _ in range(seconds // 2):
        start, step = rng.integers(len(scene) - 6 * RATE), rng.integers(1, 4)
        shot = np.rot90(scene[start::step][: 2 * RATE], rng.integers(4), (1, 2))
        yield from (128 + rng.uniform(0.8, 2.5) * (shot - 50)).astype(np.uint8)


def measure(folder: Path, command: Sequence[str]) -> tuple[float, int, float]:
    """Seconds, peak bytes and the mean held-out r, with S1 in a filestore of its own."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        unwanted = shutil.ignore_patterns("cache", "curvature*")
        shutil.copytree(open_surface("S1").folder, home / "db" / "S1", ignore=unwanted)
        (home / "pycortex").mkdir()
        (home / "pycortex" / "options.cfg").write_text(f"[basic]\nfilestore = {home / 'db'}\n")
        settings = {"XDG_CONFIG_HOME": name, "CALCARINE_CACHE": name, "MPLBACKEND": "agg"}
        seconds, peak, printed = run_measured(command, cwd=home, env=os.environ | settings)
        if (summary := home / "out" / "summary.json").exists():
            return seconds, peak, json.loads(summary.read_text())["scores"]["r"]["mean"]
    return seconds, peak, float(printed.split()[-1])


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--folder", type=Path, help="keep the simulated files here")
    options = arguments.parse_args(argv)
    report, here = Report("A whole movie study, simulated", options.quick), Path(__file__).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).resolve()
        if not (folder / "study.toml").exists():
            folder.mkdir(parents=True, exist_ok=True)
            simulate(folder, *((30, 96, 500) if options.quick else (300, 256, None)))
        ours = {
            "Python": [here.with_name("whole_study_in_python.py"), folder, str(RUNS)],
            "calcarine fit": ["-m", "calcarine", "fit", folder / "study.toml", "--out", "out"],
        }
        results = {name: measure(folder, [sys.executable, *ours[name]]) for name in ours}
        by_hand = [sys.executable, here.with_name("whole_study_by_hand.py"), folder, str(RUNS)]
        peer, their_peak, their_r = measure(folder, by_hand)
    report.row("by hand", f"{peer:.1f} s, {their_peak / 1e9:.2f} GB, mean r {their_r:.3f}")
    for name, (seconds, peak, r) in results.items():
        figure = f"{seconds:.1f} s, {peak / 1e9:.2f} GB, mean r {r:.3f}: {peer / seconds:.1f}x"
        report.row(name, figure, "10x, less memory", peer >= 10 * seconds and peak < their_peak)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
