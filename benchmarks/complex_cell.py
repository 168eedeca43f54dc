"""BoostedVolterra on a real macaque complex cell (Rust et al. 2005), against an MLP and STC.

The stimulus is 24 flickering bars, seen at 14 lags. The first 14 blocks are fitted and the last 4
scored. With --develop, blocks 1 to 11 are fitted and 12 to 14 scored, and the last 4 are not read.
"""

import os
import sys
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from harness import Report, parser, timed
from scipy.signal import hilbert
from sklearn.neural_network import MLPRegressor

import calcarine as cal

BLOCK, LAGS, RATE = 16_384, 14, 100
FILE = "v1_rust2005/544l029.p21_stc.mat"


def read_blocks(path: Path, count: int, length: int) -> list[Any]:
    def stream(values: np.ndarray) -> Any:
        return cal.Stream.from_array(np.ascontiguousarray(values, np.float32), rate=RATE)

    blocks = [slice(index * BLOCK, index * BLOCK + length) for index in range(count)]
    with h5py.File(path) as file:
        bars, spikes = file["stim"], file["spikes_per_frm"]
        return [cal.Run(stream(bars[:, block].T), stream(spikes[block])) for block in blocks]


def as_arrays(runs: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    def lagged(bars: np.ndarray) -> np.ndarray:
        return np.hstack([np.pad(bars, ((lag, 0), (0, 0)))[: len(bars)] for lag in range(LAGS)])

    X = np.vstack([lagged(np.asarray(run.stimulus)) for run in runs])
    return X, np.concatenate([np.asarray(run.response)[:, 0] for run in runs])


def stc(X: np.ndarray, y: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Least squares on the average's filter, and the squares of 16 spike-triggered eigenvectors."""
    weighted = X * (y - y.mean())[:, None]
    values, vectors = np.linalg.eigh(weighted.T @ X)
    filters, average = vectors[:, np.argsort(-np.abs(values))[:16]], weighted.mean(axis=0)

    def features(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([(rows @ filters) ** 2, rows @ average, np.ones(len(rows))])

    return features(test) @ np.linalg.lstsq(features(X), y)[0]


def quadrature(first: np.ndarray, second: np.ndarray) -> float:
    """How well one (lags, bars) filter matches the other shifted by 90° of spatial phase."""
    shifted = hilbert(first, axis=1).imag
    return float(abs(np.vdot(shifted, second)) / np.linalg.norm(shifted) / np.linalg.norm(second))


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--data", default=os.environ.get("CALCARINE_DATA"), help=f"holds {FILE}")
    arguments.add_argument("--develop", action="store_true", help="leave the test blocks unread")
    arguments.add_argument("--figures", type=Path, help="a folder for the plots")
    options = arguments.parse_args(argv)
    if not options.data or not (path := Path(options.data) / FILE).exists():
        print(f"Skipped: --data or CALCARINE_DATA must name the folder that holds {FILE}")
        return 0
    fitted, count = (2, 3) if options.quick else (11, 14) if options.develop else (14, 18)
    runs = read_blocks(path, count, BLOCK // 2 if options.quick else BLOCK)
    (X, y), (X_test, y_test) = as_arrays(runs[:fitted]), as_arrays(runs[fitted:])
    report = Report(
        f"Complex cell: {X.shape[0]:,} x {X.shape[1]}", options.quick or options.develop
    )

    def r(predicted: np.ndarray) -> float:
        return float(np.corrcoef(predicted, y_test)[0, 1]) if np.ptp(predicted) else 0.0

    def boosted(order: int, targets: np.ndarray = y) -> Any:
        return cal.BoostedVolterra(order, device=options.device).fit(X, targets)

    mlp = MLPRegressor(hidden_layer_sizes=64, batch_size=512, early_stopping=True, random_state=0)
    limit = timed(lambda: mlp.fit(X, y))[0]
    report.row("scikit-learn's MLP, 64 units", f"r {r(mlp.predict(X_test)):.3f}, {limit:.1f} s")
    baseline = stc(X, y, X_test)
    report.row("16 STC filters and the average", f"r {r(baseline):.3f}")
    seconds, second = timed(lambda: boosted(2))
    score = r(second.predict(X_test))
    report.row("Order 2", f"r {score:.3f}", "0.48", score >= 0.48)
    figure = f"{seconds:.1f} s, {seconds / limit:.2f} of the MLP's"
    report.row("Order 2, time", figure, "at most 2", seconds <= 2 * limit)
    seconds, fourth = timed(lambda: boosted(4))
    orders = cal.score_orders(fourth, X_test, y_test)
    scores = orders.r[:, 0]
    figure = "r " + ", ".join(f"{each:.3f}" for each in scores) + f", {seconds:.1f} s"
    report.row("Orders 1 to 4", figure, "no fall over 0.005", np.diff(scores).min() >= -0.005)
    report.row("Order 4", f"r {scores[3]:.3f}", "0.495", scores[3] >= 0.495)
    by_run = [np.split(p[:, None], count - fitted) for p in (fourth.predict(X_test), baseline)]
    report.row(
        "Order 4 less STC, with its 95% interval", str(cal.compare(*by_run, runs[fitted:]).mean)
    )
    shifted = r(boosted(2, np.roll(y, len(y) // 2)).predict(X_test))
    report.row("Order 2 on spikes shifted in time", f"r {shifted:.3f}", "chance", shifted < 0.02)
    components = cal.volterra(second, shape=(LAGS, X.shape[1] // LAGS)).components(2, 12)
    for kind in ("excitatory", "suppressive"):
        vectors = getattr(components, kind).vectors
        pairs = [quadrature(*vectors[i : i + 2]) for i in (0, 2) if i + 2 <= len(vectors)]
        figure = ", ".join(f"{each:.2f}" for each in pairs)
        target = "0.8" if kind == "excitatory" else ""
        report.row(f"Quadrature of {kind} pairs", figure, target, min(pairs, default=0) >= 0.8)
    if options.figures:
        options.figures.mkdir(parents=True, exist_ok=True)
        orders.plot().savefig(options.figures / "complex_cell_orders.png")
        if len(components):
            components.plot().savefig(options.figures / "complex_cell_components.png")
    return report.status


if __name__ == "__main__":
    sys.exit(main())
