"""False-positive rates and interval coverage on simulated data, and the cost of permutations."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from harness import Report, parser, timed
from scipy import signal, stats

import calcarine as cal

Series = Callable[[np.random.Generator, int, int], np.ndarray]
"""Makes (samples, channels)."""


def filtered(*coefficients: float) -> Series:
    """Autoregressive noise of unit variance."""
    poles = [1, *(-each for each in coefficients)]
    gain = np.linalg.norm(signal.lfilter([1], poles, signal.unit_impulse(2000)))
    return lambda rng, n, width: signal.lfilter(
        [1 / gain], poles, rng.standard_normal((n + 300, width)), axis=0
    )[300:]


def boxcar(rng: np.random.Generator, n: int, width: int) -> np.ndarray:
    """Smoothed blocks, 10 samples on and 10 off."""
    on = (np.arange(n + 50) // 10 % 2)[:, None] * rng.standard_normal(width)
    return signal.lfilter(stats.gamma.pdf(np.arange(12) * 2, 6), [1], on, axis=0)[50:]


def slow_events(rng: np.random.Generator, n: int, width: int) -> np.ndarray:
    """Four types of event, about 12 samples apart, through a haemodynamic response."""
    onsets = np.cumsum(rng.integers(9, 16, n))
    onsets, impulses = onsets[onsets < n], np.zeros((n, width))
    impulses[onsets] = rng.standard_normal((4, width))[rng.integers(4, size=len(onsets))]
    return signal.lfilter(stats.gamma.pdf(np.arange(12) * 2, 6), [1], impulses, axis=0)


def spikes(rng: np.random.Generator, n: int, width: int) -> np.ndarray:
    return rng.poisson(0.03 * np.exp(filtered(0.8)(rng, n, width))).astype(float)


def rates(rng: np.random.Generator, n: int, width: int) -> np.ndarray:
    return np.exp(filtered(0.8)(rng, n, width))


def mixed(rng: np.random.Generator, n: int, width: int) -> np.ndarray:
    return filtered(0.95)(rng, n, width) + filtered(0.2)(rng, n, width)


AR3, AR6, AR9, WHITE = filtered(0.3), filtered(0.6), filtered(0.9), filtered()
RHYTHM = filtered(1.6, -0.9)
# The name, the runs' lengths, the response, the prediction, and how the runs are cleaned.
NULLS: list[tuple[str, list[int], Series, Series, str]] = [
    ("AR(1) 0.3, 2 x 270", [270] * 2, AR3, AR3, "mean"),
    ("AR(1) 0.6, 3 x 300", [300] * 3, AR6, AR6, "mean"),
    ("AR(1) 0.9, 2 x 270", [270] * 2, AR9, AR9, "mean"),
    ("AR(1) 0.9, 1 x 100", [100], AR9, AR9, "mean"),
    ("AR(1) 0.9, 12 x 40", [40] * 12, AR9, AR9, "mean"),
    ("AR(1) 0.9, 1 x 3,600", [3600], AR9, AR9, "mean"),
    ("slow and fast noise, 2 x 300", [300] * 2, mixed, AR9, "mean"),
    ("rhythm, 2 x 500", [500] * 2, RHYTHM, RHYTHM, "mean"),
    ("fMRI, AR(1) 0.5, 3 x 121", [121] * 3, filtered(0.5), AR9, "drift"),
    ("fMRI, AR(1) 0.9, 2 x 270", [270] * 2, AR9, AR9, "drift"),
    ("fMRI, confounds, censored, 3 x 200", [200] * 3, AR6, AR9, "confounds"),
    ("fMRI, block design, 1 x 200", [200], AR6, boxcar, "drift"),
    ("fMRI, block design, 3 x 160", [160] * 3, AR6, boxcar, "drift"),
    ("fMRI, slow events, 2 x 200", [200] * 2, AR6, slow_events, "drift"),
    ("trials, 1 x 50", [50], WHITE, WHITE, "mean"),
    ("trials, 1 x 300", [300], WHITE, WHITE, "mean"),
    ("sparse spikes, 1 x 2,000", [2000], spikes, rates, "mean"),
]


def as_runs(responses: list[np.ndarray], cleaning: str, rng: np.random.Generator) -> list[cal.Run]:
    runs = []
    for values in responses:
        n, options = len(values), {}
        if cleaning != "mean":
            values = 1000 + values + np.linspace(0, 5, n)[:, None]
        if cleaning == "confounds":
            options = {"confounds": AR9(rng, n, 12), "valid": rng.random(n) > 0.1}
        kind = "signal" if cleaning == "mean" else "bold"
        response = cal.Stream.from_array(values, 0.5, kind=kind)
        runs.append(cal.Run(cal.Stream.from_array(np.zeros(n), 0.5), response, **options))
    return runs


def independent_p(r: np.ndarray, samples: int) -> np.ndarray:
    return stats.t.sf(r * np.sqrt((samples - 2) / (1 - r**2)), samples - 2)


def null_rates(report: Report, width: int, device: str) -> None:
    print("Null data: p < 0.05 (p < 0.01; p < 0.05 if samples were independent)")
    for seed, (name, lengths, response, prediction, cleaning) in enumerate(NULLS):
        rng = np.random.default_rng(seed)
        runs = as_runs([response(rng, n, width) for n in lengths], cleaning, rng)
        predictions = [prediction(rng, n, width) for n in lengths]
        test = cal.permutation_test(predictions, runs, device=device)
        p, naive = test.p, independent_p(test.r, sum(lengths))
        rate = np.mean(p < 0.05)
        figure = f"{rate:.1%} ({np.mean(p < 0.01):.1%}; {np.mean(naive < 0.05):.1%})"
        report.row(name, figure, "4-6%", 0.04 <= rate <= 0.06)


def fitted_null_rates(report: Report, width: int, device: str) -> None:
    print("Null data through a fit, AR(1) 0.6, 6 x 200: p < 0.05")
    for features in (2, 100):
        rng = np.random.default_rng(features)
        stream = partial(cal.Stream.from_array, rate=0.5)
        runs = [
            cal.Run(stream(AR6(rng, 200, features)), stream(AR6(rng, 200, width), kind="bold"))
            for _ in range(6)
        ]
        encoder = cal.Encoder(cal.Raw())
        model = encoder.fit(runs[:4], device=device)
        rate = np.mean(cal.permutation_test(model, runs[4:], device=device).p < 0.05)
        report.row(
            f"{features} features, two runs held out", f"{rate:.1%}", "4-6%", 0.04 <= rate <= 0.06
        )
        folded = cal.cross_validate(encoder, runs, device=device)
        rate = np.mean(cal.permutation_test(folded, device=device).p < 0.05)
        report.row(
            f"{features} features, cross-validated", f"{rate:.1%}", "at most 6%", rate <= 0.06
        )


def coverage(report: Report, width: int, device: str) -> None:
    print("95% intervals that hold the true r, and R²; p < 0.05 between two equal models")
    cases = [
        ("trials, 1 x 100", [100], WHITE),
        ("AR(1) 0.6, 2 x 270", [270] * 2, AR6),
        ("AR(1) 0.9, 3 x 300", [300] * 3, AR9),
        ("AR(1) 0.9, 1 x 3,600", [3600], AR9),
    ]
    for seed, (name, lengths, series) in enumerate(cases):
        rng = np.random.default_rng(seed)
        a, b, noise = ([series(rng, n, width) for n in lengths] for _ in range(3))
        runs = as_runs(
            [x + y + 2**0.5 * e for x, y, e in zip(a, b, noise, strict=True)], "mean", rng
        )
        found = cal.bootstrap(a, runs, device=device)
        r = np.mean((found.r_low < 0.5) & (found.r_high > 0.5))
        r2 = np.mean((found.r2_low < 0.25) & (found.r2_high > 0.25))
        rate = np.mean(cal.compare(a, b, runs, device=device).p < 0.05)
        met = min(r, r2) >= 0.92 and rate <= 0.06
        report.row(name, f"{r:.1%}, {r2:.1%}; {rate:.1%}", "at least 92%; at most 6%", met)


def speed(report: Report, features: int, voxels: int, device: str) -> None:
    rng, length = np.random.default_rng(0), 30 if report.quick else 300
    print(f"{12 * length:,} samples x ({features:,} features x 4 lags) x {voxels:,} voxels, 2 GB")
    with tempfile.TemporaryDirectory() as folder:
        runs, gains = [], rng.random(voxels, np.float32) ** 4
        for index in range(15):
            x = AR6(rng, length, features).astype(np.float32)
            y = rng.standard_normal((length, voxels), np.float32)
            y[1:] += 0.5 * y[:-1] + x[:-1, np.arange(voxels) % 20] * gains
            np.save(path := Path(folder, f"{index}.npy"), y)
            response = cal.Stream.from_array(np.load(path, mmap_mode="r"), 0.5, kind="bold")
            runs.append(cal.Run(cal.Stream.from_array(x, 0.5), response))
        settings = {"device": device, "memory": "2GB"}
        fit, model = timed(lambda: cal.Encoder(cal.Raw()).fit(runs[:12], **settings))
        report.row("fit", f"{fit:.1f} s")
        # The longer test is only timed. It takes lazy predictions, as it reuses training runs.
        lazy = [model.predict(run, device=device) for run in runs[3:]]
        for predictor, tested in ((model, runs[12:]), (lazy, runs[3:])):
            seconds, _ = timed(partial(cal.permutation_test, predictor, tested, **settings))
            name = f"predicting and 1,000 permutations, {length * len(tested):,} samples"
            report.row(name, f"{seconds:.1f} s", "less than the fit", seconds < fit)
        seconds, _ = timed(lambda: cal.bootstrap(model, runs[12:], **settings))
        report.row(f"predicting and 1,000 resamples, {length * 3} samples", f"{seconds:.1f} s")


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=["calibration", "speed"])
    arguments.add_argument("--voxels", type=int, default=90_000)
    options = arguments.parse_args(argv)
    report, quick = Report("Statistics, simulated data", options.quick), options.quick
    if options.only != "speed":
        width = 20 if quick else 5000
        null_rates(report, 4 * width, options.device)
        fitted_null_rates(report, width, options.device)
        coverage(report, 2 * width, options.device)
    if options.only != "calibration":
        speed(report, 50 if quick else 6555, 200 if quick else options.voxels, options.device)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
