"""Why a Volterra fit does not find the simulated V4 cell's suppressive pool.

Order 2 is fitted three times: to pixels and spikes, to pixels and the noiseless rate, and to spikes
and the planted filters' outputs. A fit holds the pool as far as its four most suppressive
directions explain the outputs of the pool's four filters on a new movie.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import Report, parser
from sklearn.preprocessing import PolynomialFeatures
from v4_cell import DAYS, TEST, read_day, record
from v4_simulation import RATE, Cell, day_gains

import calcarine as cal

SEED, SUBUNITS, PROBED = 1, 5, 12_000


def explained(X: np.ndarray, Y: np.ndarray) -> float:
    X, Y = (each - each.mean(axis=0, dtype=float) for each in (X, Y))
    return float(np.mean(1 - (Y - X @ np.linalg.lstsq(X, Y)[0]).var(axis=0) / Y.var(axis=0)))


def outputs(vectors: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Of (components, lags, ...) filters."""
    vectors = vectors.reshape(*vectors.shape[:2], -1).astype(np.float32)
    frames = frames.reshape(len(frames), -1) - frames.mean(dtype=np.float32)
    by_lag = (
        np.pad(frames @ v.T, ((lag, 0), (0, 0))) for lag, v in enumerate(vectors.swapaxes(0, 1))
    )
    return sum(each[: len(frames)] for each in by_lag)


def stream(values: np.ndarray) -> Any:
    return cal.Stream.from_array(values.astype(np.float32), rate=RATE)


def filtered(cell: Cell, run: Any) -> np.ndarray:
    starts = range(0, len(run.stimulus), 2000)
    return np.concatenate(
        [cell.filtered(np.asarray(run.stimulus[at : at + 2000])) for at in starts]
    )


def held(model: Any, frames: np.ndarray, pool: np.ndarray) -> str:
    found = cal.volterra(model).components(2, 40)
    drives = outputs(found.vectors, frames)
    # The kernel in the movie's own spread, so that faint directions do not outrank strong ones.
    sizes, axes = np.linalg.eigh(np.cov(drives.T))
    root = axes * np.sqrt(sizes)
    turn = np.linalg.eigh((root.T * found.values) @ root)[1]
    suppressive = drives @ (axes / np.sqrt(sizes)) @ turn[:, :4]
    return f"{explained(suppressive, pool):.0%} of the pool's outputs"


def main(argv: list[str] | None = None) -> int:
    options, cell = parser(__doc__).parse_args(argv), Cell()
    frames = 1000 if options.quick else 22_222
    report = Report(f"Simulated V4 cell's pool: {DAYS * frames:,} frames", options.quick)
    cleaning = cal.Cleaning(None, "day", False)
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0.15), cal.BoostedVolterra(), cleaning=cleaning)
    with tempfile.TemporaryDirectory() as name:
        for day, gain in enumerate([*day_gains(np.random.default_rng(SEED), DAYS), 1.0]):
            record(Path(name), cell, SEED, day, PROBED if day == TEST else frames, gain)
        *runs, test = (read_day(Path(name), day) for day in range(DAYS + 1))
        *planted, probed = (filtered(cell, run) for run in (*runs, test))
        rates = [cell.rate(each)[:, None] / RATE for each in planted]
        units = np.concatenate([cell.in_time(each) for each in planted])[::3]
        for label, some in {"subunits": units[:, :SUBUNITS], "filters": units}.items():
            terms = PolynomialFeatures(2).fit_transform(some / some.std(axis=0))
            share = explained(terms, np.concatenate(rates)[::3])
            report.row(f"The best quadratic of the planted {label}", f"{share:.1%} of the rate")
        pool, movie = cell.in_time(probed)[:, SUBUNITS:], np.asarray(test.stimulus)
        stimuli, spikes = zip(*((run.stimulus, run.response) for run in runs), strict=True)
        for label, given, responses, shown in (
            ("Pixels and spikes", stimuli, spikes, movie),
            ("Pixels and the noiseless rate", stimuli, map(stream, rates), movie),
            ("The planted filters' outputs and spikes", map(stream, planted), spikes, probed),
        ):
            pairs = enumerate(zip(given, responses, strict=True))
            own = [cal.Run(*pair, labels={"day": day}) for day, pair in pairs]
            model = encoder.fit(own, device=options.device, memory="1.5GB")
            report.row(label, held(model, shown, pool))
    return report.status


if __name__ == "__main__":
    sys.exit(main())
