"""KernelRidgeCV() with its defaults against ridge, on every real data set that ridge fits.

The figure is the mean held-out r of the channels. With --develop, part of each set's training data
is scored, and no test data are. Sets that have no training part are then left out.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import auditory
import complex_cell
import numpy as np
import pandas as pd
import stories
from decoding_real import SHARED, image_r
from harness import Report, parser, timed
from scipy import io, signal
from sklearn.neural_network import MLPRegressor

import calcarine as cal

NOW = cal.Lags(0, 0)
MARGIN = 0.005
TARGETS = {"complex_cell": 0.48, "ferret": 0.50}
LOCALIZERS = (
    ("subj0_bold_session0", "subj0_parcellation"),
    ("real_data_vol_4_regions_BOLD", "real_data_vol_4_regions_mask"),
)

Splits = Iterator[tuple[dict[str, Any], Any, Any]]
"""An Encoder's arguments, the runs that it fits, and those that it scores."""


def run_of(stimulus: Any, response: Any, rate: float = 1, **options: Any) -> Any:
    streams = (cal.Stream.from_array(np.asarray(each, "f4"), rate) for each in (stimulus, response))
    return cal.Run(*streams, **options)


def cut(X: np.ndarray, Y: np.ndarray, rate: float, first: int, last: int) -> tuple[list, Any]:
    """The samples before and after a stretch, and that stretch."""
    parts = [part for part in (slice(0, first), slice(last, len(X))) if part.stop > part.start]
    return [run_of(X[p], Y[p], rate) for p in parts], run_of(X[first:last], Y[first:last], rate)


def fifths(X: np.ndarray, Y: np.ndarray, rate: float, **encoder: Any) -> Splits:
    for fifth in range(5):
        yield encoder, *cut(X, Y, rate, len(X) * fifth // 5, len(X) * (fifth + 1) // 5)


def cell(data: Path, develop: bool) -> Splits:
    fitted, count = (11, 14) if develop else (14, 18)
    runs = complex_cell.read_blocks(data / complex_cell.FILE, count, complex_cell.BLOCK)
    lags = cal.Lags(0, (complex_cell.LAGS - 1) / complex_cell.RATE)
    yield {"features": cal.Raw(), "lags": lags}, runs[:fitted], runs[fitted:]


def ferret(data: Path, develop: bool) -> Splits:
    encoder = {"features": auditory.FEATURES, "lags": auditory.LAGS}
    yield encoder, *auditory.read_runs(data / auditory.FOLDER, develop)


def v4(data: Path, develop: bool) -> Splits:
    """Gabors of photographs. The last quarter of a day is scored."""
    folder = data / "v4_cowley2023"
    for day in ("190923", "190925") if develop else ("210225", "210621"):
        X = np.asarray(cal.Gabors()(cal.read_images(folder / f"images_{day}.zip", rate=1)))
        Y = np.load(folder / f"responses_{day}.npy").T
        yield {"features": cal.Raw(), "lags": NOW}, *cut(X, Y, 1, 3 * len(X) // 4, len(X))


def haxby(data: Path, develop: bool) -> Splits:
    folder = data / "haxby2001"
    files = zip(sorted(folder.glob("events/*")), sorted(folder.glob("runs/*.nii.gz")), strict=True)
    runs = [
        cal.Run(cal.read_events(events), cal.read_fmri(bold, mask=folder / "mask.nii.gz"))
        for events, bold in files
    ]
    fitted, count = (7, 9) if develop else (9, 12)
    yield {"features": cal.Events(), "lags": cal.Lags(0, 10)}, runs[:fitted], runs[fitted:count]


def story(data: Path, develop: bool) -> Splits:
    """GPT-2's token embeddings, as 64 components, and the word rate."""
    parts = stories.read_stories(data / "stories_lebel2023" / "uts03.npz", develop, False)
    fitted, scored = ([run for run, _ in part] for part in parts)
    with tempfile.TemporaryDirectory() as folder:
        meaning = stories.static_embedding(fitted + scored, fitted, 64, Path(folder))
        features = {"meaning": meaning, "rate": cal.WordRate()}
        yield {"features": features, "lags": stories.LAGS}, fitted, scored


def bar(data: Path, develop: bool) -> Splits:
    """From the aperture's pixels, with a fifth of the run held out at a time."""
    folder, rate = data / "prf_szinte2024", 1 / 1.317025
    if not develop:
        frames = np.asarray(cal.read_array(folder / "dm_gazecenter.npz", rate=rate))
        bold = np.asarray(cal.read_array(folder / "mask-v1_bold.tsv.gz", rate=rate, kind="bold"))
        yield from fifths(
            frames, bold, rate, features=cal.Raw(), lags=cal.Lags(2, 8), cleaning=SHARED
        )


def figures(data: Path, develop: bool, mixed: bool = False) -> Splits:
    """Pixels from voxels, with one figure held out at a time.

    Each figure is a run, and so a fold. If they are `mixed` in one run, the folds share figures.
    """
    file = io.loadmat(data / "miyawaki2008" / "V1_mean_figure.mat")
    pixels, voxels = file["I2"].T, file["R2"].T
    which = np.unique(pixels, axis=0, return_inverse=True)[1]
    runs = [run_of(voxels[which == each], pixels[which == each]) for each in range(10)]
    for figure, held in enumerate(() if develop else runs):
        others = [run for run in runs if run is not held]
        others = [run_of(voxels[which != figure], pixels[which != figure])] if mixed else others
        yield {"features": cal.Raw(), "lags": NOW, "cleaning": SHARED}, others, held


def film(data: Path, develop: bool) -> Splits:
    """The group's mean in six regions, from one run's annotations to the other's."""
    folder = data / "sherlock_chen2017"
    table = pd.read_csv(folder / "segments.tsv", sep="\t")
    named = table[["Space-In/Outdoor", "Camera Angle", "Music Presence", "Name - Speaking"]]
    marks = pd.get_dummies(named.apply(lambda column: column.str.strip()))
    marks = marks.loc[:, marks.sum() >= 10].assign(
        arousal=table.filter(like="Arousal").mean(axis=1)
    )
    with np.load(folder / "roi_means.npz") as file:
        Y = np.column_stack([np.nanmean(file[name], axis=1) for name in file])
    X = np.zeros((len(Y), marks.shape[1]))
    times = table[["Start Time (TRs, 1.5s)", "End Time (TRs, 1.5s)"]].dropna().astype(int)
    for row, (first, last) in zip(times.index, times.to_numpy(), strict=True):
        X[first - 1 : last] = marks.loc[row].astype(float).fillna(0)
    sensory = pd.read_csv(folder / "sensory.tsv", sep="\t", skip_blank_lines=False)
    X = np.hstack([X, sensory.fillna(sensory.mean())])
    encoder = {"features": cal.Raw(), "lags": cal.Lags(-1.5, 4.5)}
    for first, last in () if develop else ((0, 946), (946, len(Y))):
        yield encoder, *cut(X, Y, 1 / 1.5, first, last)


def place(data: Path, develop: bool) -> Splits:
    """Position along the track from spikes in 250 ms bins."""
    with np.load(data / "place_cells_nelpy" / "linear_track.npz") as file:
        edges = file["position_time"][0] + np.arange(3601) / 4
        X = np.histogram2d(file["spike_time"], file["spike_unit"], [edges, np.arange(32)])[0]
        x = np.interp(edges[:-1] + 0.125, file["position_time"], file["position_xy"][:, 0])
    if not develop:
        yield from fifths(
            X, x[:, None], 4, features=cal.Raw(), lags=cal.Lags(-1, 1), cleaning=SHARED
        )


def localizer(data: Path, develop: bool) -> Splits:
    folder = data / "localizer_pyhrf"
    table = pd.read_csv(folder / "paradigm_loc.csv", sep=" ", header=None)
    for name, mask in () if develop else LOCALIZERS:
        bold = cal.read_fmri(folder / f"{name}.nii.gz", mask=folder / f"{mask}.nii.gz", tr=2.4)
        X = np.zeros((len(bold), 10))
        np.add.at(X, ((table[2] // 2.4).astype(int), pd.factorize(table[1])[0]), 1)
        Y = signal.detrend(np.asarray(bold), axis=0)
        yield from fifths(X, Y, 1 / 2.4, features=cal.Raw(), lags=cal.Lags(2, 10), cleaning=SHARED)


SETS = {
    "complex_cell": cell,
    "ferret": ferret,
    "v4": v4,
    "haxby": haxby,
    "stories": story,
    "bar": bar,
    "miyawaki": figures,
    "miyawaki_mixed": partial(figures, mixed=True),
    "sherlock": film,
    "place_cells": place,
    "localizer": localizer,
}


def mean_r(name: str, model: Any, scored: Any) -> float:
    if not name.startswith("miyawaki"):
        return float(np.nanmean(model.score(scored, allow_fitted=True).r))
    # A figure's pixels are the same in all its trials, so r is taken across the pixels.
    made, shown = np.asarray(model.predict(scored)), np.asarray(scored.response)
    fitted = np.isfinite(made[0])
    return float(image_r(made[:, fitted], shown[:, fitted]).mean())


def against_mlp(report: Report, data: Path, develop: bool, device: str) -> None:
    """The complex cell as arrays, timed beside the peer, and with a control."""
    ((_, fitted, scored),) = cell(data, develop)
    (X, y), (X_test, y_test) = map(complex_cell.as_arrays, (fitted, scored))

    def row(name: str, model: Any, targets: np.ndarray, limit: float | None = None) -> float:
        seconds, predicted = timed(lambda: model.fit(X, targets))[0], model.predict(X_test)
        figure = f"r {np.corrcoef(predicted, y_test)[0, 1]:.3f}, {seconds:.1f} s"
        report.row(name, figure, "the MLP's time" * bool(limit), seconds <= (limit or np.inf))
        return seconds

    mlp = MLPRegressor(hidden_layer_sizes=64, batch_size=512, early_stopping=True, random_state=0)
    limit = row("  as arrays: scikit-learn's MLP, 64 units", mlp, y)
    row("  as arrays: KernelRidgeCV()", cal.KernelRidgeCV(device=device), y, limit)
    row("  spikes shifted in time", cal.KernelRidgeCV(device=device), np.roll(y, len(y) // 2))


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("sets", nargs="*", help=f"among {', '.join(SETS)}; by default all")
    arguments.add_argument("--data", default=os.environ.get("CALCARINE_DATA"))
    arguments.add_argument("--develop", action="store_true", help="score no test data")
    options = arguments.parse_args(argv)
    if not options.data or not Path(options.data).exists():
        print("Skipped: --data or CALCARINE_DATA must name the folder of real recordings")
        return 0
    develop = options.develop or options.quick
    report = Report("A learned kernel against ridge", develop)
    for name in options.sets or (["haxby"] if options.quick else SETS):
        rows = []
        for encoder, fitted, scored in SETS[name](Path(options.data), develop):
            for regressor in (None, cal.KernelRidgeCV()):
                fit = cal.Encoder(**encoder, regressor=regressor).fit
                seconds, model = timed(partial(fit, fitted, device=options.device))
                rows.append((mean_r(name, model, scored), seconds))
        if rows:
            (ridge, _), (ours, seconds) = np.reshape(rows, (-1, 2, 2)).mean(axis=0)
            least = max(ridge - MARGIN, TARGETS.get(name, -1))
            figure = f"r {ours:.3f}, {seconds:.1f} s a fit; ridge {ridge:.3f}"
            report.row(name, figure, f"{least:.3f}", ours >= least)
        if name == "complex_cell":
            against_mlp(report, Path(options.data), develop, options.device)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
