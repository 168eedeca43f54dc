"""Ridge and banded ridge beside himalaya and scikit-learn, on simulated data.

Every time covers fitting, choosing the penalties, and predicting held-out samples.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import synthetic
from harness import Report, parser, timed

import calcarine as cal

WIDE_ALPHAS = np.logspace(1, 20, 20)
LONG_ALPHAS = np.logspace(0, 7, 15)
SIZES = [
    *((500, 50, 100), (500, 50, 1000), (500, 300, 100), (1000, 100, 200), (5000, 100, 100)),
    *((500, 1000, 500), (1500, 1500, 100), (2000, 500, 1000), (1500, 1500, 3000)),
]


def himalaya_back_ends(device: str) -> list[str]:
    from importlib.util import find_spec

    on_host = {"torch": "torch", "numpy": "numpy"}
    needs = {"torch_cuda": "torch", "cupy": "cupy"} if "cuda" in device else on_host
    return [name for name, module in needs.items() if find_spec(module)]


def on_himalaya(job: Callable[[int], Any], targets: int, device: str) -> tuple[float, Any, str]:
    """Time `job(targets)` on the back end that is fastest for a small job."""
    from himalaya.backend import set_backend

    def run(back_end: str, count: int) -> tuple[float, Any]:
        set_backend(back_end)
        with warnings.catch_warnings(action="ignore"):
            return timed(lambda: job(count))

    fastest = min(himalaya_back_ends(device), key=lambda name: run(name, 0)[0])
    return *run(fastest, targets), fastest


def as_numpy(values: Any) -> Any:
    from himalaya.backend import get_backend

    return get_backend().to_numpy(values)


def splits(groups: Any) -> list[tuple[Any, Any]]:
    return [(np.flatnonzero(groups != g), np.flatnonzero(groups == g)) for g in np.unique(groups)]


def wide(
    report: Report,
    device: str,
    own_grid: bool = False,
    shape: Sequence[int] = (3600, 3000, 20_000, 12),
    goal: int = 10,
) -> None:
    """`shape` is samples, columns, targets and runs."""
    from himalaya.kernel_ridge import KernelRidgeCV

    n, p, v, runs = (240, 200, 300, 12) if report.quick else shape
    rng = np.random.default_rng(1)
    X, strength = synthetic.features(rng, n + n // 6, p), synthetic.strengths(rng, v)
    Y, groups = synthetic.responses(rng, X, strength), np.arange(n) * runs // n

    def ours() -> tuple[Any, Any]:
        model = cal.RidgeCV(None if own_grid else WIDE_ALPHAS, device=device)
        return model.fit(X[:n], Y[:n], groups=groups).predict(X[n:]), model.alpha_

    seconds, (predicted, alpha) = timed(ours, repeats=2 if "cuda" in device else 1)
    alphas = default_grid(X[:n]) if own_grid else WIDE_ALPHAS

    def theirs(count: int) -> tuple[Any, Any]:
        step = 1 if count else 4
        batches = {"n_targets_batch": 2000, "n_alphas_batch": 5, "n_targets_batch_refit": 200}
        model = KernelRidgeCV(alphas, cv=splits(groups[::step]), solver_params=batches)
        mean, level = X[:n].mean(axis=0), Y[:n, : count or v // 20].mean(axis=0)
        model.fit((X[:n] - mean)[::step], Y[:n:step, : len(level)] - level)
        return as_numpy(model.predict(X[n:] - mean)) + level, as_numpy(model.best_alphas_)

    peer, (their_prediction, their_alpha), back_end = on_himalaya(theirs, v, device)
    name = f"wide, {n} x {p} x {v}, {runs} runs, {len(alphas)} penalties" + " (our grid)" * own_grid
    figure = f"{seconds:.1f} s, himalaya ({back_end}) {peer:.1f} s: {peer / seconds:.1f}x"
    report.row(name, figure, "" if own_grid else f"{goal}x", peer >= goal * seconds)
    accuracy(report, Y[n:], predicted, their_prediction)
    same = np.isclose(alpha, their_alpha, rtol=1e-2)[strength > 0.2].mean()
    report.row(
        "  voxels with signal that get the peer's penalty", f"{same:.1%}", "99%", same >= 0.99
    )


def default_grid(X: Any) -> Any:
    from encoding.solvers.ridge.spectrum import penalty_grid

    centred = X.astype(float) - X.mean(axis=0)
    return penalty_grid(np.linalg.eigvalsh(centred.T @ centred), interpolates=False)


def accuracy(report: Report, measured: Any, ours: Any, theirs: Any, margin: float = 5e-4) -> None:
    mine, peer = (synthetic.r2(measured, each).mean() for each in (ours, theirs))
    report.row("  held-out R²", f"{mine:.4f}, peer {peer:.4f}", "no lower", mine >= peer - margin)


def long(report: Report, device: str) -> None:
    from sklearn.linear_model import RidgeCV

    length, d, v, lags = (400, 8, 10, range(16)) if report.quick else (20_000, 64, 100, range(16))
    rng = np.random.default_rng(2)
    stimuli = [synthetic.features(rng, length, d) for _ in range(11)]
    design = np.concatenate([synthetic.lagged(each, lags) for each in stimuli])
    Y = synthetic.responses(rng, design, synthetic.strengths(rng, v))
    streams = zip(stimuli, np.split(Y, 11), strict=True)
    runs = [cal.Run(*(cal.Stream.from_array(a, rate=100) for a in pair)) for pair in streams]
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0.15), cal.RidgeCV(LONG_ALPHAS), standardize=False)
    seconds, predicted = timed(
        lambda: np.asarray(encoder.fit(runs[:10], device=device).predict(runs[10].stimulus)), 2
    )
    n, model = 10 * length, RidgeCV(LONG_ALPHAS, alpha_per_target=True)
    peer, theirs = timed(lambda: model.fit(design[:n], Y[:n]).predict(design[n:]))
    figure = f"{seconds:.2f} s, scikit-learn {peer:.1f} s: {peer / seconds:.0f}x"
    report.row(f"long, {n} x ({d} x 16 lags) x {v}, Encoder", figure, "40x", peer >= 40 * seconds)
    accuracy(report, Y[n:], predicted, theirs)


def sizes(report: Report, device: str) -> None:
    from sklearn.linear_model import RidgeCV

    alphas = np.logspace(-2, 6, 20)
    for n, p, v in SIZES[: 2 if report.quick else None]:
        rng = np.random.default_rng(4)
        X = synthetic.features(rng, n + 100, p)
        Y = synthetic.responses(rng, X, synthetic.strengths(rng, v))

        repeats = 10 if n * p * v < 2e8 else 2

        def job(model: Any, X: Any = X, Y: Any = Y, n: int = n, repeats: int = repeats) -> Any:
            return timed(lambda: model.fit(X[:n], Y[:n]).predict(X[n:]), repeats)

        seconds, predicted = job(cal.RidgeCV(alphas, device=device))
        peer, theirs = job(RidgeCV(alphas, alpha_per_target=True))
        figure = f"{seconds:.3f} s, scikit-learn {peer:.3f} s: {peer / seconds:.1f}x"
        report.row(f"{n} x {p} x {v}", figure, "2x", peer >= 2 * seconds)
        mine, other = (synthetic.r2(Y[n:], each).mean() for each in (predicted, theirs))
        report.row("  held-out R²", f"{mine:.4f}, peer {other:.4f}")


def banded(report: Report, device: str) -> None:
    from himalaya.kernel_ridge import MultipleKernelRidgeCV

    n, widths, v = (120, [100, 30, 6], 60) if report.quick else (1800, [2000, 600, 60], 3000)
    rng = np.random.default_rng(3)
    bands = [synthetic.features(rng, n + n // 3, width) for width in widths]
    shares = np.sqrt(rng.dirichlet([0.3] * 3, v).T).astype(np.float32) * synthetic.strengths(rng, v)
    Y = sum(synthetic.responses(rng, b, s, noise=False) for b, s in zip(bands, shares, strict=True))
    Y += rng.standard_normal(Y.shape, np.float32)
    X, groups = np.hstack(bands), np.arange(n) * 6 // n

    def ours(model: Any) -> Any:
        return model.fit(X[:n], Y[:n], groups=groups).predict(X[n:])

    seconds, predicted = timed(
        lambda: ours(cal.BandedRidgeCV(widths, device=device)), 2 if "cuda" in device else 1
    )

    def theirs(count: int) -> Any:
        step = 1 if count else 3
        centred = [band - band[:n].mean(axis=0) for band in bands]
        kernels = np.stack([band @ band[:n:step].T for band in centred])
        search = {"n_iter": 20 if count else 2, "alphas": WIDE_ALPHAS, "progress_bar": False}
        search |= {"n_targets_batch": 1000, "n_alphas_batch": 5, "n_targets_batch_refit": 200}
        model = MultipleKernelRidgeCV(
            "precomputed", solver_params=search, cv=splits(groups[::step]), random_state=0
        )
        level = Y[:n, : count or v // 3].mean(axis=0)
        model.fit(kernels[:, :n:step], Y[:n:step, : len(level)] - level)
        return as_numpy(model.predict(kernels[:, n:])) + level

    peer, their_prediction, back_end = on_himalaya(theirs, v, device)
    figure = f"{seconds:.1f} s, himalaya ({back_end}) {peer:.1f} s: {peer / seconds:.1f}x"
    report.row(f"banded, {n} x {widths} x {v}", figure, "10x", peer >= 10 * seconds)
    accuracy(report, Y[n:], predicted, their_prediction, margin=0)
    plain = synthetic.r2(Y[n:], ours(cal.RidgeCV(device=device))).mean()
    report.row("  held-out R² of plain ridge", f"{plain:.4f}")


CASES: dict[str, Callable[[Report, str], None]] = {
    "wide": wide,
    "wide-our-grid": lambda report, device: wide(report, device, own_grid=True),
    "wider": lambda report, device: wide(report, device, shape=(3600, 3000, 90_000, 12)),
    "sizes": sizes,
    "long": long,
    "banded": banded,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = arguments.parse_args(argv)
    # The peers warm up as their back end is chosen, so our libraries load before the clock too.
    cal.RidgeCV(device=options.device).fit(np.eye(20), np.eye(20))
    report = Report("Ridge regression, simulated", options.quick)
    for name in options.only:
        CASES[name](report, options.device)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
