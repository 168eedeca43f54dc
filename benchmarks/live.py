"""The live decoder's latency for each bin of simulated spike counts, against scikit-learn's."""

import sys
import time

import numpy as np
from harness import Report, parser
from sklearn.linear_model import Ridge

import calcarine as cal

RATE, UNITS, FEATURES, LAGS = 100, 200, 8, 11


def simulate(length: int, seed: int) -> cal.Run:
    """Poisson units that follow the features 50 ms later."""
    rng, tuning = (
        np.random.default_rng(seed),
        np.random.default_rng(0).normal(0, 0.2, (FEATURES, UNITS)),
    )
    x = rng.standard_normal((length, FEATURES))
    counts = rng.poisson(0.3 * np.exp(np.roll(x, 5, axis=0) @ tuning))
    return cal.Run(cal.Stream.from_array(x, RATE), cal.Stream.from_array(counts, RATE))


def latencies(step, samples) -> tuple[np.ndarray, list]:
    """Milliseconds for each call, and what the calls returned."""
    times, results = [], []
    for sample in samples:
        started = time.perf_counter()
        results.append(step(sample))
        times.append(time.perf_counter() - started)
    return 1e3 * np.array(times), results


def describe(times: np.ndarray) -> str:
    median, high = np.percentile(times, [50, 99])
    return f"median {median:.3f} ms, 99th percentile {high:.3f} ms, worst {times.max():.2f} ms"


def main(argv: list[str] | None = None) -> int:
    options = parser(__doc__).parse_args(argv)
    length, lags = (300, 6) if options.quick else (3000, LAGS)
    runs, test = [simulate(length, seed) for seed in (1, 2)], simulate(4 * length, 3)
    report = Report(f"Live decoding of {UNITS} simulated units in 10 ms bins", options.quick)
    # The costliest cleaning: a running baseline and a running scale.
    decoder = cal.LiveDecoder(
        lags=cal.Lags(0, (lags - 1) / RATE), cleaning=cal.Cleaning(), device=options.device
    ).fit(runs)
    counts = np.asarray(test.response)
    times, live = latencies(decoder.start().push, counts)
    name = f"push, {lags} lags, {FEATURES} features, {len(counts):,} bins"
    report.row(name, describe(times), "99th under 1 ms", np.percentile(times, 99) < 1)

    window = np.zeros((2, lags * UNITS))
    peer = Ridge().fit(window, np.zeros((2, FEATURES)))
    times, _ = latencies(lambda _: peer.predict(window[:1]), counts)
    report.row("scikit-learn's Ridge.predict of that size, no cleaning", describe(times))

    offline = np.asarray(decoder.predict(test.response))[: 1 - lags]
    gap = np.abs(np.array(live[lags - 1 :]) - offline).max()
    report.row("largest difference from offline", f"{gap:.1e}", "under 1e-4", gap < 1e-4)
    report.row("delay", f"{1e3 * decoder.delay:g} ms")
    mixed = cal.Stream.from_array(np.random.default_rng(0).permutation(counts), RATE)
    r = [decoder.score(run).r.mean() for run in (test, cal.Run(test.stimulus, mixed))]
    report.row("held-out mean r", f"{r[0]:.3f} (shuffled {r[1]:.3f})")
    return report.status


if __name__ == "__main__":
    sys.exit(main())
