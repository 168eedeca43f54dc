"""Check every GPU code path against the CPU, and time both, on simulated data.

The peers' CUDA back ends are timed by the other benchmarks, with `--device cuda`.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import synthetic
from harness import Report, parser, timed

import calcarine as cal
from streams.compute.devices import resolve_device

Job = Callable[[Any], Any]
"""Takes a device, and returns an array."""


def regression(estimator: Any, n: int, p: int, v: int) -> Job:
    rng = np.random.default_rng(0)
    X = synthetic.features(rng, n + 100, p)
    Y, groups = synthetic.responses(rng, X, synthetic.strengths(rng, v)), np.arange(n) * 12 // n
    return lambda device: (
        estimator.set_params(device=device).fit(X[:n], Y[:n], groups=groups).predict(X[n:])
    )


def lagged(n: int) -> Job:
    rng = np.random.default_rng(0)
    X = synthetic.features(rng, n, 64)
    Y = synthetic.responses(rng, X, synthetic.strengths(rng, 100))
    pairs = zip(np.split(X, 10), np.split(Y, 10), strict=True)
    runs = [cal.Run(*(cal.Stream.from_array(a, rate=1) for a in pair)) for pair in pairs]
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 15))
    return lambda device: encoder.fit(runs, device=device).predict(runs[0], device=device)


def filters(space: Any, frames: int) -> Job:
    movie = np.random.default_rng(0).random((frames, 96, 96), np.float32)
    return lambda device: space(cal.Stream.from_array(movie, rate=15), device=device)


def categories(n: int) -> Job:
    rng = np.random.default_rng(0)
    X = synthetic.features(rng, n + 100, n // 2)
    labels = synthetic.responses(rng, X, np.full(n // 20, 2, np.float32)) > 1
    decoder = cal.HierarchicalDecoder({column: [column // 2 - 1] for column in range(2, n // 20)})
    return lambda device: (
        decoder.set_params(device=device).fit(X[:n], labels[:n]).predict_proba(X[n:])
    )


def similarity(n: int) -> Job:
    rng = np.random.default_rng(0)
    X = synthetic.features(rng, n, 2 * n)
    responses = [synthetic.responses(rng, X, np.full(50, s, np.float32)) for s in (0.3, 1, 3)]
    return lambda device: [cal.cka(X, Y, device=device) for Y in responses]


def jobs(k: int) -> dict[str, Callable[[], Job]]:
    """Every solver and filter bank, with sizes divided by `k`."""
    n, v = 2400 // k, 8000 // k
    return {
        "ridge, dual": lambda: regression(cal.RidgeCV(), n, 2 * n, v),
        "ridge, primal": lambda: regression(cal.RidgeCV(), n, n // 2, v),
        "ridge, moments of lagged runs": lambda: lagged(400_000 // k**2),
        "ridge, iterative": lambda: regression(cal.RidgeCV(solver="iterative"), 2 * n, n, 32),
        "banded ridge": lambda: regression(
            cal.BandedRidgeCV([n // 2, 60]), n // 2, n // 2 + 60, v // 4
        ),
        "kernel ridge, exact": lambda: regression(cal.KernelRidgeCV(kernel="rbf"), n, 20, v // 2),
        "kernel ridge, Nyström": lambda: regression(
            cal.KernelRidgeCV(kernel="rbf", n_centers=n // 2), 20 * n, 20, 16
        ),
        "boosted Volterra": lambda: regression(
            cal.BoostedVolterra(order=2, random_state=0), 20 * n, 20, 4
        ),
        "hierarchical decoder": lambda: categories(n),
        "CKA": lambda: similarity(2 * n),
        "motion energy": lambda: filters(cal.MotionEnergy.nishimoto(), 9000 // k**2),
        "Gabors": lambda: filters(cal.Gabors(), 4000 // k**2),
    }


def compare(report: Report, device: Any) -> None:
    for name, make in jobs(10 if report.quick else 1).items():
        job = make()
        here, expected = timed(lambda job=job: np.asarray(job("cpu")))
        # The first call compiles kernels.
        there, found = timed(lambda job=job: np.asarray(job(device)), 1 if report.quick else 2)
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(axis=0))
        figure = f"CPU {here:.2f} s, GPU {there:.2f} s: {here / there:.1f}x, differs by {error:.0e}"
        report.row(name, figure, "agrees", error < 0.02)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.set_defaults(device="cuda")
    options = arguments.parse_args(argv)
    try:
        device = resolve_device(options.device)
    except cal.InputError as error:
        arguments.exit(2, f"{error}\n")
    report = Report(f"{device.name} against the CPU, simulated", options.quick)
    compare(report, device)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
