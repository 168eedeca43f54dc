"""Every GPU code path against the CPU, and beside himalaya and pymoten on the same card.

The data are simulated and start on the host, and each time ends with a NumPy result. It is the
better of two calls, as the first compiles kernels. A peer's is that of its fastest back end.
The exit status is 1 if a result differs from the CPU's. A missed speed target is only marked.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import kernel_ridge
import numpy as np
import ridge
import synthetic
from harness import Report, parser, timed

import calcarine as cal
from streams.compute.devices import resolve_device

TARGET, TOLERANCE = 10, 0.02


@dataclass(frozen=True)
class Job:
    """`run` takes a device and returns an array. Each of the `peers` is one way to do the same."""

    run: Callable[[Any], Any]
    peers: Callable[[Any], dict[str, Callable[[], Any]]] = field(default=lambda device: {})


def himalaya(job: Callable[[], Any]) -> Callable[[Any], dict[str, Callable[[], Any]]]:
    def on(back_end: str) -> Any:
        from himalaya.backend import set_backend

        try:
            return set_backend(back_end).to_numpy(job())
        finally:
            set_backend("numpy")

    return lambda device: {
        f"himalaya, {name}": partial(on, name) for name in ridge.himalaya_back_ends(device.name)
    }


def problem(n: int, p: int, v: int, runs: int = 12) -> tuple[Any, Any, Any, Any]:
    """Features, responses, runs, and new features."""
    rng = np.random.default_rng(0)
    X = synthetic.features(rng, n + min(600, n // 6), p)
    Y = synthetic.responses(rng, X[:n], synthetic.strengths(rng, v))
    return X[:n], Y, np.arange(n) * runs // n, X[n:]


def regression(estimator: Any, X: Any, Y: Any, groups: Any, new: Any) -> Job:
    return Job(lambda d: estimator.set_params(device=d).fit(X, Y, groups=groups).predict(new))


def wide(n: int, p: int, v: int) -> Job:
    X, Y, groups, new = data = problem(n, p, v)

    def peer() -> Any:
        from himalaya.kernel_ridge import KernelRidgeCV

        # All the targets at once is its fastest, and five penalties of them need 3 GB.
        options = {"cv": ridge.splits(groups), "solver_params": {"n_alphas_batch": 5}}
        return KernelRidgeCV(ridge.WIDE_ALPHAS, **options).fit(X, Y).predict(new)

    return Job(regression(cal.RidgeCV(ridge.WIDE_ALPHAS), *data).run, himalaya(peer))


def banded(n: int, widths: list[int], v: int) -> Job:
    X, Y, groups, new = data = problem(n, sum(widths), v, runs=6)

    def peer() -> Any:
        from himalaya.backend import get_backend
        from himalaya.kernel_ridge import MultipleKernelRidgeCV

        backend, cuts = get_backend(), np.cumsum(widths)[:-1]
        bands = map(backend.asarray, np.split(np.vstack([X, new]), cuts, axis=1))
        kernels = backend.stack([band @ band[:n].T for band in bands])
        search = {"n_iter": 20, "alphas": ridge.WIDE_ALPHAS, "progress_bar": False}
        options = {"solver_params": search, "cv": ridge.splits(groups), "random_state": 0}
        model = MultipleKernelRidgeCV("precomputed", **options)
        return model.fit(kernels[:, :n], Y).predict(kernels[:, n:])

    return Job(regression(cal.BandedRidgeCV(widths), *data).run, himalaya(peer))


def kernel(n: int, v: int) -> Job:
    X, Y = kernel_ridge.simulate(n + n // 5, 64, v, seed=0)
    X, Y, new, groups = X[:n], Y[:n], X[n:], np.arange(n) * 12 // n
    alphas, gamma = np.logspace(-3, 4, 20), 0.1

    def peer() -> Any:
        from himalaya.kernel_ridge import KernelRidgeCV

        options = {"fit_intercept": True, "cv": ridge.splits(groups)}
        return KernelRidgeCV(alphas, "rbf", {"gamma": gamma}, **options).fit(X, Y).predict(new)

    ours = cal.KernelRidgeCV("rbf", gamma=gamma, alphas=alphas)
    return Job(regression(ours, X, Y, groups, new).run, himalaya(peer))


def motion(count: int, side: int) -> Job:
    frames = synthetic.drifting_scene(count, side, side)

    def peers(device: Any) -> dict[str, Callable[[], Any]]:
        if not (find_spec("moten") and find_spec("torch")):
            return {}
        from motion_energy import Peer

        back_end, doubles = "torch_cuda" if "cuda" in device.name else "torch", frames.astype(float)
        return {
            f"pymoten, {size} filters a batch": partial(
                Peer(back_end, size, None), cal.MotionEnergy(), doubles
            )
            for size in (512, 1380)
        }

    return Job(lambda d: cal.MotionEnergy()(cal.Stream.from_array(frames, 15), device=d), peers)


def lagged(n: int) -> Job:
    rng = np.random.default_rng(0)
    X = synthetic.features(rng, n, 64)
    Y = synthetic.responses(rng, X, synthetic.strengths(rng, 100))
    pairs = zip(np.split(X, 10), np.split(Y, 10), strict=True)
    runs = [cal.Run(*(cal.Stream.from_array(a, rate=1) for a in pair)) for pair in pairs]
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 15))
    return Job(lambda device: encoder.fit(runs, device=device).predict(runs[0], device=device))


def filters(space: Any, frames: int) -> Job:
    movie = np.random.default_rng(0).random((frames, 96, 96), np.float32)
    return Job(lambda device: space(cal.Stream.from_array(movie, rate=15), device=device))


def categories(n: int) -> Job:
    rng = np.random.default_rng(0)
    X = synthetic.features(rng, n + 100, n // 2)
    labels = synthetic.responses(rng, X, np.full(n // 20, 2, np.float32)) > 1
    decoder = cal.HierarchicalDecoder({column: [column // 2 - 1] for column in range(2, n // 20)})
    return Job(lambda d: decoder.set_params(device=d).fit(X[:n], labels[:n]).predict_proba(X[n:]))


def similarity(n: int) -> Job:
    rng = np.random.default_rng(0)
    X = synthetic.features(rng, n, 2 * n)
    responses = [synthetic.responses(rng, X, np.full(50, s, np.float32)) for s in (0.3, 1, 3)]
    return Job(lambda device: [cal.cka(X, Y, device=device) for Y in responses])


def jobs(k: int) -> dict[str, Callable[[], Job]]:
    """Every solver and filter bank, with sizes divided by `k`."""
    n, v = 2400 // k, 8000 // k

    def fit(estimator: Any, *sizes: int) -> Callable[[], Job]:
        return lambda: regression(estimator, *problem(*sizes))

    return {
        "ridge, wide": lambda: wide(3600 // k, 3000 // k, 20_000 // k**2),
        "banded ridge": lambda: banded(1800 // k, [2000 // k, 600 // k, 60 // k], 3000 // k),
        "kernel ridge, exact": lambda: kernel(3000 // k, 2000 // k),
        "motion energy": lambda: motion(9000 // k**2, 96 if k == 1 else 32),
        "ridge, dual": fit(cal.RidgeCV(), n, 2 * n, v),
        "ridge, long": fit(cal.RidgeCV(), 10 * n, 1000 // k, v // 4),
        "ridge, lagged runs": lambda: lagged(400_000 // k**2),
        "ridge, iterative": fit(cal.RidgeCV(solver="iterative"), 2 * n, n, 32),
        "kernel ridge, Nyström": fit(
            cal.KernelRidgeCV("rbf", n_centers=n // 2, gamma="scale"), 20 * n, 20, 16
        ),
        "boosted Volterra": fit(cal.BoostedVolterra(order=2, random_state=0), 20 * n, 20, 4),
        "hierarchical decoder": lambda: categories(n),
        "CKA": lambda: similarity(2 * n),
        "Gabors": lambda: filters(cal.Gabors(), 4000 // k**2),
    }


def beside_peers(job: Job, device: Any, seconds: float, repeats: int) -> str:
    with warnings.catch_warnings(action="ignore"):
        times = [(timed(peer, repeats)[0], name) for name, peer in job.peers(device).items()]
    if not times:
        return ""
    peer, name = min(times)
    return f"{peer:6.2f} {peer / seconds:5.1f}x{' *'[peer < TARGET * seconds]} {name}"


def compare(report: Report, device: Any, peers: bool = False, only: Sequence[str] = ()) -> bool:
    """Print a row for each job. Returns whether they all agree with the CPU."""
    repeats, agrees = 1 if report.quick else 2, True
    for name, make in jobs(10 if report.quick else 1).items():
        if only and not any(part in name for part in only):
            continue
        job = make()
        here, expected = timed(lambda job=job: np.asarray(job.run("cpu")))
        there, found = timed(lambda job=job: np.asarray(job.run(device)), repeats)
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(axis=0))
        peer = beside_peers(job, device, there, repeats) if peers else ""
        agrees &= bool(error < TOLERANCE)
        print(f"  {name:<24}{here:6.2f} {there:7.3f} {peer:<46}{error:.0e}", flush=True)
    return agrees


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.set_defaults(device="cuda")
    arguments.add_argument("--only", nargs="+", default=(), help="parts of the jobs' names")
    options = arguments.parse_args(argv)
    try:
        device = resolve_device(options.device)
    except cal.InputError as error:
        arguments.exit(2, f"{error}\n")
    report = Report(f"{device.name} against the CPU, simulated", options.quick)
    print(f"  {'seconds':<24}{'CPU':>6} {'card':>7} {'peer':>6}{'':<40}differs from the CPU by")
    agrees = compare(report, device, peers=True, only=options.only)
    print(f"  * less than {TARGET} times as fast as the peer")
    print(f"  {'All' if agrees else 'NOT all'} agree with the CPU to within {TOLERANCE:.0%}.")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
