"""The shapes on which ridge is hardest to make fast, on simulated data. R² is on held-out samples.

`--seed` draws the shapes of "wide" and "nystrom", so that nothing can be tuned to them.
"""

import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import ridge
import synthetic
from harness import Report, parser, timed
from kernel_ridge import simulate

import calcarine as cal
from encoding.solvers.ridge.weightings import default_candidates

# The least and the most of: samples, columns, targets and runs.
WIDE = (2400, 2400, 10_000, 8), (3600, 4800, 24_000, 12)
# Likewise of: samples, features, centres and targets.
NYSTROM = (100_000, 16, 2000, 1), (240_000, 64, 3500, 16)


def drawn(bounds: Any, options: Any) -> list[list[int]]:
    shapes = np.random.default_rng(options.seed).integers(*bounds, (3, 4), endpoint=True)
    return shapes[: 1 if options.quick else options.shapes].tolist()


def as_runs(stimuli: Sequence[Any], responses: Sequence[Any]) -> list[cal.Run]:
    def stream(values: Any) -> Any:
        if isinstance(values, dict):
            return {name: stream(each) for name, each in values.items()}
        return cal.Stream.from_array(values, rate=1)

    return [cal.Run(*map(stream, pair)) for pair in zip(stimuli, responses, strict=True)]


def beside_scikit_learn(report: Report, name: str, seconds: float, peer: float, goal: int) -> None:
    figure = f"{seconds:.2f} s, scikit-learn {peer:.2f} s: {peer / seconds:.2f}x"
    report.row(name, figure, f"{goal}x", peer >= goal * seconds)


def one_cell(report: Report, options: Any) -> None:
    """The peer is given the lagged design, and the penalty that we chose."""
    from sklearn.linear_model import Ridge

    n, width, lags = (600, 8, range(13)) if options.quick else (26_000, 256, range(13))
    rng = np.random.default_rng(options.seed)
    stimuli = [synthetic.features(rng, count, width) for count in (n, n // 5)]
    design = np.concatenate([synthetic.lagged(each, lags) for each in stimuli])
    y = synthetic.responses(rng, design, np.float32([0.7]))
    train, test = as_runs(stimuli, np.split(y, [n]))
    plain = {"cleaning": cal.Cleaning(None, "shared", False), "standardize": False}
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, lags[-1]), **plain)
    seconds, model = timed(lambda: encoder.fit([train], device=options.device), 3)
    peer, theirs = timed(lambda: Ridge(float(model.alpha[0])).fit(design[:n], y[:n]), 3)
    beside_scikit_learn(report, f"one cell, {n} x ({width} x 13 lags)", seconds, peer, 1)
    predicted = np.asarray(model.predict(test.stimulus)), theirs.predict(design[n:]).reshape(-1, 1)
    ridge.accuracy(report, y[n:], *predicted)


def _nystrom(report: Report, options: Any, shape: Sequence[int], goal: int) -> None:
    """The peer is given our centres, and the median of our penalties."""
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge

    n, width, m, v = (3000, shape[1], 100, min(shape[3], 30)) if options.quick else shape
    X, Y = simulate(n + 5000, width, v, options.seed)
    gamma = 1 / float(X.var(axis=0).sum())
    model = cal.KernelRidgeCV("rbf", gamma=gamma, n_centers=m, device=options.device)
    seconds, _ = timed(lambda: model.fit(X[:n], Y[:n]))
    centres = (model.solution_.regressor.centres + model.solution_.mean_row).astype(np.float32)
    mapping = Nystroem(gamma=gamma, n_components=len(centres), random_state=0)
    theirs = Ridge(float(np.median(model.alpha_)), copy_X=False)
    with warnings.catch_warnings(action="ignore"):  # it reports float32 systems as ill-conditioned
        peer, _ = timed(lambda: theirs.fit(mapping.fit(centres).transform(X[:n]), Y[:n]))
    name = f"Nyström, {n} x {width}, {m} centres, {v} targets"
    beside_scikit_learn(report, name, seconds, peer, goal)
    predicted = model.predict(X[n:]), theirs.predict(mapping.transform(X[n:])).reshape(-1, v)
    ridge.accuracy(report, Y[n:], *predicted)


def many_targets(report: Report, options: Any) -> None:
    _nystrom(report, options, (50_000, 100, 3000, 2000), 1)


def nystrom(report: Report, options: Any) -> None:
    for shape in drawn(NYSTROM, options):
        _nystrom(report, options, shape, 5)


def wide(report: Report, options: Any) -> None:
    for shape in drawn(WIDE, options):
        ridge.wide(report, options.device, shape=shape, goal=12)


def folds(report: Report, options: Any) -> None:
    n, width, v = (300, 20, 50) if options.quick else (3000, 800, 8000)
    rng = np.random.default_rng(options.seed)
    stimuli = [synthetic.features(rng, n // 10, width) for _ in range(10)]
    design = np.concatenate([synthetic.lagged(each, range(1, 5)) for each in stimuli])
    runs = as_runs(
        stimuli, np.split(synthetic.responses(rng, design, synthetic.strengths(rng, v)), 10)
    )
    encoder = cal.Encoder(cal.Raw(), cal.Lags(1, 4))
    once, _ = timed(lambda: encoder.fit(runs, device=options.device))
    seconds, _ = timed(lambda: cal.cross_validate(encoder, runs, device=options.device))
    figure = f"{seconds:.1f} s, one fit {once:.1f} s: {seconds / once:.1f} fits"
    name = f"cross_validate, {n} x ({width} x 4 lags) x {v}, 10 runs"
    report.row(name, figure, "at most 3", seconds <= 3 * once)


def spaces_study(count: int, n: int, width: int, v: int, seed: int) -> list[cal.Run]:
    """Five runs and one to test. Spaces share half their variance, and a few drive each target."""
    rng = np.random.default_rng(seed)
    common = synthetic.features(rng, total := n + n // 5, width)
    bands = [common + synthetic.features(rng, total, width) for _ in range(count)]
    shares = np.sqrt(rng.dirichlet([1.5 / count] * count, v).T).astype(np.float32)
    pairs = zip(bands, shares * synthetic.strengths(rng, v), strict=True)
    Y = sum(synthetic.responses(rng, *pair, noise=False) for pair in pairs)
    Y += synthetic.features(rng, total, v, decay=0)
    names, parts = (
        [f"space {index}" for index in range(count)],
        np.split(np.array(bands), 6, axis=1),
    )
    return as_runs([dict(zip(names, each, strict=True)) for each in parts], np.split(Y, 6))


def spaces(report: Report, options: Any) -> None:
    n, width, v = (200, 2, 10) if options.quick else (2000, 20, 200)
    times = {}
    for count in (5, 10) if options.quick else (5, 10, 20, 50):
        *runs, test = spaces_study(count, n, width, v, options.seed)
        encoder = partial(cal.Encoder, dict.fromkeys(test.stimulus, cal.Raw()), cal.Lags(0, 0))
        times[count], model = timed(partial(encoder().fit, runs, device=options.device), 3)
        plain = encoder(cal.RidgeCV()).fit(runs, device=options.device)
        banded_r2, plain_r2 = (each.score([test]).r2.mean() for each in (model, plain))
        figure = f"{times[count]:.2f} s, R² {banded_r2:.4f}, plain ridge {plain_r2:.4f}"
        report.row(f"banded, {n} x ({count} spaces of {width}) x {v}", figure)
        if options.listed:
            regressor = cal.BandedRidgeCV(n_candidates=default_candidates(count))
            r2 = encoder(regressor).fit(runs, device=options.device).score([test]).r2.mean()
            report.row("  with a list of weightings", f"R² {r2:.4f}")
    power = np.log(times[count] / times[5]) / np.log(count / 5)
    report.row("  growth, as a power of the number of spaces", f"{power:.2f}", "1.5", power <= 1.5)


CASES = {
    "one-cell": one_cell,
    "many-targets": many_targets,
    "cross-validate": folds,
    "spaces": spaces,
    "wide": wide,
    "nystrom": nystrom,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument(
        "--shapes", type=int, choices=[1, 2, 3], default=3, help="of those drawn"
    )
    arguments.add_argument("--listed", action="store_true", help="banded ridge's other search too")
    options = arguments.parse_args(argv)
    cal.KernelRidgeCV(gamma=1, n_centers=5, device=options.device).fit(np.eye(20), np.eye(20))
    report = Report("Slow paths of ridge, simulated", options.quick)
    for name in options.only:
        CASES[name](report, options)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
