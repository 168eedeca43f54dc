"""PoissonGLM's optimum and speed beside scikit-learn, glum and nemos, on simulated counts.

    python benchmarks/glm_speed.py [--peers PYTHON] [--peer-units 6] [--only peers units bins both]

All times are the processor's, summed over threads, so they are those of one core. glum and nemos
need `--peers`: a Python that has them. scikit-learn and glum fit one unit at a time, so with
`--peer-units` they are timed on that many, and the time is scaled to all.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import glm_peers
import numpy as np
import synthetic
from budget import resident_peak
from harness import Report, parser
from threadpoolctl import threadpool_limits

import calcarine as cal

BINS, FEATURES, LAGS, UNITS, ALPHA, BUDGET = 150_000, 20, range(10), 60, 1.0, 500e6
# Each in float32, at the quickest settings that were found to come near 1e-6 of the loss.
PEERS = {
    "scikit-learn, L-BFGS at its usual tolerance": ("scikit_learn", {"solver": "lbfgs"}),
    "scikit-learn, Newton": ("scikit_learn", {"solver": "newton-cholesky", "tol": 1e-3}),
    "glum, L-BFGS": ("glum", {"solver": "lbfgs", "gradient_tol": 3e-5}),
    "nemos, L-BFGS on the population": ("nemos", {"tol": 1e-3}),
}
SCALES = {"units": (1, 10), "bins": (10, 1), "both": (10, 10)}


def simulated(seed: int, run: int, bins: int, units: int) -> tuple[Any, Any]:
    """Features and counts. A unit has 0.05 to 1 spike a bin, and a drive that varies 0.1 to 1."""
    rng, tuning = np.random.default_rng([seed, run, 1]), np.random.default_rng(seed)
    x = synthetic.features(rng, bins, FEATURES)
    strengths = tuning.uniform(0.1, 1, units).astype(np.float32)
    drive = synthetic.responses(tuning, synthetic.lagged(x, LAGS), strengths, noise=False)
    drive += tuning.uniform(-3, 0, units).astype(np.float32)
    return x, np.vstack([rng.poisson(np.exp(e)).astype("u2") for e in np.array_split(drive, 20)])


def losses(X: Any, Y: Any, weights: Any) -> Any:
    total = ALPHA * np.sum(weights[:, 1:] ** 2, axis=1) / 2
    for x, y in zip(np.array_split(X, 20), np.array_split(Y, 20), strict=True):
        drive = x @ weights[:, 1:].T.astype(np.float64) + weights[:, 0]
        total = total + np.sum(np.exp(drive) - y[:, : len(weights)] * drive, axis=0)
    return total


def processor_time(job: Any) -> tuple[float, Any]:
    started = time.process_time()
    result = job()
    return time.process_time() - started, result


def beside_peers(report: Report, options: Any, bins: int) -> None:
    x, Y = simulated(options.seed, 0, bins, UNITS)
    X, Y = synthetic.lagged(x, LAGS), Y.astype(np.float32)
    cal.PoissonGLM([ALPHA]).fit(X[:2000], Y[:2000])  # imports
    one, glm = processor_time(lambda: cal.PoissonGLM([ALPHA], device=options.device).fit(X, Y))
    search, _ = processor_time(lambda: cal.PoissonGLM(device=options.device).fit(X, Y))
    report.row("PoissonGLM, one penalty", f"{one:.2f} s")
    report.row("PoissonGLM, a penalty chosen for each unit", f"{search:.2f} s")
    ours, best = losses(X, Y, np.column_stack([glm.intercept_, glm.coef_])), np.inf
    for title, (name, settings) in PEERS.items():
        if name != "scikit_learn" and not options.peers:
            continue
        count = UNITS if name == "nemos" else options.peer_units
        job = name, (X, Y[:, :count], ALPHA), settings
        ((_, seconds, weights),) = glm_peers.call(options.peers or sys.executable, [job])
        seconds, gap = seconds * UNITS / count, losses(X, Y, weights) / ours[:count] - 1
        gap, least = gap * np.sign(ours[:count]), 20 if name == "scikit_learn" else 10
        figure = f"{seconds:.1f} s, {seconds / one:.1f} times ours"
        report.row(title, figure, f"{least} times", seconds >= least * one)
        figure = f"{gap.min():.1e} to {gap.max():.1e}"
        report.row("  its loss above ours, as a share", figure, "-1e-6", gap.min() > -1e-6)
        best = min(best, seconds) if name == "scikit_learn" else best
    ratio = best / search
    report.row("scikit-learn's one fit over our search", f"{ratio:.1f}", "4", ratio >= 4)


def at_scale(report: Report, options: Any, bins: int, runs: int, units: int) -> None:
    """Through an Encoder, from files."""
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, LAGS[-1] / 100), cal.PoissonGLM([ALPHA]))
    with tempfile.TemporaryDirectory() as folder:
        made = []
        for run in range(runs):
            paths = [Path(folder) / f"{name}{run}.npy" for name in "xy"]
            for path, values in zip(paths, simulated(options.seed, run, bins, units), strict=True):
                np.save(path, values)
            made.append(cal.Run(*(cal.read_array(path, rate=100) for path in paths)))
        settings = {"device": options.device, "memory": f"{BUDGET / 1e6}MB", "checkpoint": False}
        seconds, peak = processor_time(lambda: resident_peak(lambda: encoder.fit(made, **settings)))
    title = f"{runs * bins:,} bins x {units} units, within {BUDGET / 1e6:.0f} MB"
    report.row(title, f"{seconds:.1f} s, {peak / 1e6:.0f} MB", "the budget", peak <= BUDGET)


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--peers", help="a Python that has glum and nemos")
    arguments.add_argument("--peer-units", type=int, default=UNITS)
    arguments.add_argument("--only", nargs="+", choices=["peers", *SCALES])
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args(argv)
    bins, only = BINS // 50 if options.quick else BINS, options.only or ["peers", *SCALES]
    report = Report(f"Poisson GLM: {bins:,} bins x 200 columns x {UNITS} units", options.quick)
    with threadpool_limits(1):
        if "peers" in only:
            beside_peers(report, options, bins)
        for runs, times in (SCALES[name] for name in only if name != "peers"):
            at_scale(report, options, bins, runs, times * UNITS)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
