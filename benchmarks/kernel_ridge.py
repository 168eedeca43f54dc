"""KernelRidgeCV against scikit-learn's Nystroem plus Ridge and against himalaya, in simulation."""

import sys
import tracemalloc
import warnings
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import synthetic
from harness import Report, parser, timed

import calcarine as cal

# Fits that differ only by rounding or by a solver's tolerance differ by less than this in R².
SAME_R2 = 5e-4


def simulate(n: int, width: int, targets: int, seed: int) -> tuple[Any, Any]:
    """Each target sums rectified random projections of the features, and has its own noise."""
    rng = np.random.default_rng(seed)
    X = synthetic.features(rng, n, width)
    filters = rng.standard_normal((width, 24), np.float32) / np.sqrt(X.var(axis=0).sum())
    signal = np.abs(X @ filters + rng.standard_normal(24, np.float32) / 2)
    signal = signal @ rng.standard_normal((24, targets), np.float32)
    signal *= rng.uniform(0.3, 2, targets).astype(np.float32) / signal.std(axis=0)
    return X, signal + rng.standard_normal(signal.shape, np.float32)


def long_problem(options: Any) -> tuple[Any, Any, Any, Any, int]:
    """Training and test samples, and the number of centres."""
    n, m = (6_000, 200) if options.quick else (200_000, options.centres)
    X, Y = simulate(n + n // 10, 32, options.targets, options.seed)
    return X[:n], Y[:n], X[n:], Y[n:], m


def bounded(report: Report, options: Any) -> None:
    X, Y, _, _, m = long_problem(options)
    model = cal.KernelRidgeCV(
        "rbf", n_centers=m, device=options.device, memory="600MB", gamma="scale"
    )
    tracemalloc.start()
    seconds, peak = timed(lambda: model.fit(X, Y))[0], tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    figure = f"{seconds:.1f} s, peak {peak:.0f} MB"
    report.row('The Nyström fit with memory="600MB"', figure, "within it", peak < 600)


def nystrom(report: Report, options: Any) -> None:
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge

    X, Y, X_new, Y_new, m = long_problem(options)
    n = len(X)
    report.row("Nyström, RBF", f"{n:,} x 32, {m:,} centres, {options.targets} targets")
    model = cal.KernelRidgeCV("rbf", n_centers=m, device=options.device, gamma="scale")
    seconds, _ = timed(lambda: model.fit(X, Y), repeats=2)
    accuracy = synthetic.r2(Y_new, model.predict(X_new)).mean()
    report.row(
        f"calcarine ({model.solver_}), with its search", f"{seconds:.1f} s, R² {accuracy:.4f}"
    )

    # The peer gets our centres and our gamma, so that luck in the draw decides nothing.
    centres = (model.solution_.regressor.centres + model.solution_.mean_row).astype(np.float32)
    mapping = Nystroem(gamma=model.gamma_, n_components=len(centres), random_state=0)
    mapped_in, features = timed(lambda: mapping.fit(centres).transform(X))
    new = mapping.transform(X_new)

    def search() -> Any:
        """Five penalties on the last fifth. Copies of the targets let one Gram matrix serve all."""
        alphas, cut = np.logspace(-2, 2, 5), n - n // 5
        copies = Ridge(np.repeat(alphas, Y.shape[1])).fit(features[:cut], np.tile(Y[:cut], 5))
        errors = ((copies.predict(features[cut:]) - np.tile(Y[cut:], 5)) ** 2).sum(axis=0)
        return alphas[errors.reshape(5, -1).argmin(axis=0)]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it reports float32 systems as ill-conditioned
        searched_in, alphas = timed(search)
        searched = timed(lambda: Ridge(alphas).fit(features, Y))
        told = timed(lambda: Ridge(model.alpha_, copy_X=False).fit(features, Y))
    for name, extra, (fitted_in, peer) in (
        ("told our penalties", 0, told),
        ("validating 5 penalties", searched_in, searched),
    ):
        total = mapped_in + extra + fitted_in
        theirs = synthetic.r2(Y_new, peer.predict(new).reshape(Y_new.shape)).mean()
        report.row(f"scikit-learn, {name}", f"{total:.1f} s, R² {theirs:.4f}")
        report.row("  speed-up", f"{total / seconds:.1f}x", "4x", total >= 4 * seconds)
        gain = accuracy - theirs
        report.row("  our R² less its", f"{gain:+.5f}", "no lower", gain > -SAME_R2)


def millions(report: Report, options: Any) -> None:
    """Run on a card, or with --only."""
    n, m = (12_000, 200) if options.quick else (10_000_000, options.centres)
    X, Y = simulate(n + 20_000, 32, options.targets, options.seed)
    model = cal.KernelRidgeCV("rbf", n_centers=m, device=options.device, gamma="scale")
    for count in (n // 50, n):
        seconds, _ = timed(partial(model.fit, X[:count], Y[:count]))
        accuracy = synthetic.r2(Y[n:], model.predict(X[n:])).mean()
        shape = f"Nyström ({model.solver_}), {count:,} x 32, {m:,} centres"
        report.row(shape, f"{seconds:.1f} s, R² {accuracy:.4f}")


def exact(report: Report, options: Any) -> None:
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import KernelRidgeCV

    n, targets = (240, 50) if options.quick else (3_000, 2_000)
    X, Y = simulate(n + 600, 64, targets, options.seed)
    X, Y, X_new, Y_new = X[:n], Y[:n], X[n:], Y[n:]
    runs, alphas = np.arange(n) * options.runs // n, np.logspace(-3, 4, 20)
    shape = f"{n:,} x 64, {targets:,} targets, {options.runs} runs, 20 penalties"
    report.row("Exact, RBF", shape)
    model = cal.KernelRidgeCV("rbf", alphas=alphas, device=options.device, gamma="scale")
    seconds, _ = timed(lambda: model.fit(X, Y, groups=runs), repeats=2)
    accuracy = synthetic.r2(Y_new, model.predict(X_new)).mean()
    report.row("calcarine", f"{seconds:.2f} s, R² {accuracy:.4f}")

    folds = [(np.flatnonzero(runs != run), np.flatnonzero(runs == run)) for run in np.unique(runs)]
    on_card = options.device != "cpu"

    def with_backend(name: str) -> tuple[float, float, str]:
        backend = set_backend(name)
        peer = KernelRidgeCV(alphas, "rbf", {"gamma": model.gamma_}, fit_intercept=True, cv=folds)
        try:
            # A card compiles on its first fit, and has finished only when a result is fetched.
            total, _ = timed(lambda: backend.to_numpy(peer.fit(X, Y).best_alphas_), 1 + on_card)
            return total, synthetic.r2(Y_new, backend.to_numpy(peer.predict(X_new))).mean(), name
        finally:
            set_backend("numpy")

    backends = {"torch_cuda": "torch", "cupy": "cupy"} if on_card else {"torch": "torch"}
    total, theirs, name = min(with_backend(b) for b, needs in backends.items() if find_spec(needs))
    goal = 10 if on_card else 6
    report.row(f"himalaya on {name}", f"{total:.2f} s, R² {theirs:.4f}")
    report.row("  speed-up", f"{total / seconds:.1f}x", f"{goal}x", total >= goal * seconds)
    gain = accuracy - theirs
    report.row("  our R² less its", f"{gain:+.5f}", "no lower", gain > -SAME_R2)


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=["nystrom", "bounded", "exact", "millions"])
    arguments.add_argument("--centres", type=int, default=3_000)
    arguments.add_argument("--targets", type=int, default=4, help="of the Nyström fit")
    arguments.add_argument("--runs", type=int, default=12, help="of the exact fit")
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args(argv)
    report = Report("Kernel ridge, on simulated data; R² is on held-out samples", options.quick)
    for part in (nystrom, bounded, exact, millions):
        usual = part is not millions or options.device != "cpu" or options.quick
        if options.only == part.__name__ or (options.only is None and usual):
            part(report, options)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
