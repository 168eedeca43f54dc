"""Nyström, Volterra and cross-validation, simulated: clusters, kills, and adding a day.

The data are read from compressed Zarr. Those of "days" take 4 GB of space.
"""

import os
import sys
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import synthetic
import zarr
from harness import Report, parser, timed
from scale import apart, difference, peak_gigabytes
from sklearn.base import clone

import calcarine as cal

FEATURES, LAGS, CHUNK = 8, 4, 10_000


@dataclass(frozen=True)
class Recordings:
    """`days` runs of `length` samples, of units that square some filters of the stimulus."""

    folder: Path
    days: int
    length: int
    units: int
    features: int = FEATURES
    validated: bool = False
    """Whether the job on them is a cross-validation, and not a fit."""

    def write(self) -> "Recordings":
        rng = np.random.default_rng(0)
        filters = rng.standard_normal((LAGS * self.features, 6), np.float32)
        filters /= 4
        mixing = rng.standard_normal((12, self.units), np.float32) / 4
        for day in range(self.days):
            x = synthetic.features(rng, self.length, self.features)
            drive = synthetic.lagged(x, range(LAGS)) @ filters
            y = rng.standard_normal((self.length, self.units), np.float32)
            y += np.hstack([drive, drive**2]) @ mixing + np.float32(day)
            for name, values in {"x": x, "y": y}.items():
                path, chunks = self.folder / f"{name}{day}.zarr", (CHUNK, values.shape[1])
                zarr.create_array(path, data=values, chunks=chunks)
        return self

    def runs(self, length: int | None = None) -> list[Any]:
        def read(name: str) -> Any:
            return cal.read_array(self.folder / f"{name}.zarr", rate=1)[:length]

        days = range(self.days)
        return [cal.Run(read(f"x{day}"), read(f"y{day}"), labels={"day": day}) for day in days]

    def job(self, encoder: Any, length: int | None = None, **settings: Any) -> Any:
        """A model, or the scores of a cross-validation."""
        if not self.validated:
            return encoder.fit(self.runs(length), **settings)
        scores = cal.cross_validate(encoder, self.runs(length), **settings)
        return np.column_stack([scores.r, scores.r2])

    def sample(self, model: Any) -> Any:
        """Some predictions, or the scores, by which to compare two jobs."""
        if self.validated:
            return model
        return np.asarray(model.predict(self.runs()[0].stimulus[:200], device="cpu"))


def encoder_of(regressor: Any) -> Any:
    cleaning = cal.Cleaning(None, "day", False)
    return cal.Encoder(cal.Raw(), cal.Lags(0, LAGS - 1), regressor, cleaning=cleaning)


def problem(name: str, folder: Path, share: float) -> tuple[Recordings, Any]:
    """With this `share` of the samples that keep one worker busy for about half a minute."""
    length, units, regressor = {
        "nystrom": (200_000, 32, cal.KernelRidgeCV(n_centers=600, solver="direct", gamma="scale")),
        "iterative": (
            120_000,
            8,
            cal.KernelRidgeCV(n_centers=600, solver="iterative", gamma="scale"),
        ),
        "volterra": (25_000, 32, cal.BoostedVolterra(order=2)),
        "volterra-apart": (2000, 32, cal.BoostedVolterra(order=2, share=False)),
        "folds": (30_000, 32, cal.KernelRidgeCV(n_centers=300, solver="direct", gamma="scale")),
        "ridge-folds": (30_000, 200, cal.RidgeCV()),
    }[name]
    features = (200 if share > 0.25 else 40) if name == "ridge-folds" else FEATURES
    data = Recordings(folder, 10, int(share * length), units, features, name.endswith("folds"))
    return data.write(), encoder_of(regressor)


def smaller(name: str, folder: Path, share: float) -> tuple[Recordings, Any]:
    """Boosting takes nearly as long on few samples, so it gets smaller networks."""
    least = {"volterra": 0.02, "volterra-apart": 0.25, "ridge-folds": 0.05}
    data, encoder = problem(name, folder, max(share, least.get(name, 0)))
    if name.startswith("volterra"):
        encoder.regressor.set_params(n_units=8, max_rounds=1)
    return data, encoder


@contextmanager
def cluster_of(count: int) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=count, threads_per_worker=1, memory_limit="4GB", **options) as one,
        Client(one) as client,
    ):
        yield client


def warm_up(data: Recordings, encoder: Any, device: str) -> None:
    """The workers import their libraries."""
    regressor = clone(encoder.regressor)
    if isinstance(regressor, cal.BoostedVolterra):
        regressor.set_params(order=1, n_units=2, max_rounds=1)
    replace(data, days=3).job(encoder_of(regressor), 100, device=device)


def own_child(pid: int) -> Any:
    """A process that this one started. Its `kill` cannot reach another that inherits its number."""
    process = psutil.Process(pid)
    if psutil.Process() not in process.parents():
        raise RuntimeError(f"process {pid} was not started by this benchmark")
    return process


def kill(process: Any) -> bool:
    """Whether it was still running."""
    try:
        process.kill()
    except psutil.NoSuchProcess:
        return False
    return True


def workers(name: str, report: Report, folder: Path, options: Namespace) -> None:
    data, encoder = (
        smaller(name, folder, 0.02) if report.quick else problem(name, folder, options.share)
    )
    settings = {"memory": "2GB", "device": options.device}

    def on_cluster(count: int) -> tuple[float, Any]:
        with cluster_of(count):
            warm_up(data, encoder, options.device)
            seconds, model = timed(lambda: data.job(encoder, **settings))
        return seconds, data.sample(model)

    (one, expected), (two, found) = on_cluster(1), on_cluster(2)
    error = difference(found, expected)
    report.row(
        f"{name}, {data.days * data.length:,} x {data.units}: two workers against one",
        f"{two:.1f} s against {one:.1f} s: {one / two:.2f}x, differs by {error:.0e}",
        "1.7x, same result",
        one >= 1.7 * two and error < 1e-4,
    )


def fit_and_save(data: Recordings, encoder: Any, out: Path, device: str) -> None:
    steps = out.with_suffix(".steps")
    found = data.job(encoder, device=device, checkpoint=steps)
    if data.validated:
        np.save(out.with_suffix(".npy"), found)
        out.with_suffix(".npy").rename(out)
    else:
        found.save(out)


def saved(data: Recordings, out: Path) -> Any:
    return np.load(out) if data.validated else data.sample(cal.load(out))


def killed_processes(name: str, report: Report, folder: Path, options: Namespace) -> None:
    """Each fit is killed once, and then run again."""
    data, encoder = smaller(name, folder, 0.02)
    context = get_context("forkserver")
    context.set_forkserver_preload(
        [
            "encoding.statistics.validation",
            type(encoder.regressor).__module__,
            "zarr",
            "scipy.signal",
        ]
    )

    def start(out: Path) -> Any:
        process = context.Process(target=fit_and_save, args=(data, encoder, out, options.device))
        process.start()
        return process

    start(folder / "warm").join()
    seconds, _ = timed(start(folder / "whole").join)
    expected, same, resumed = saved(data, folder / "whole"), 0, 0
    moments = np.random.default_rng(0).uniform(0, 1, 2 if report.quick else 20) * seconds
    for index, moment in enumerate(moments):
        process = start(out := folder / f"try{index}")
        child = own_child(process.pid)
        time.sleep(moment)
        kill(child)
        process.join()
        if not out.exists():
            resumed += any(out.with_suffix(".steps").glob("*/[a-z]*"))
            start(out).join()
        same += np.array_equal(saved(data, out), expected)
    figure = f"{same} of {len(moments)} end the same to the bit, {resumed} from kept steps"
    met = same == len(moments) and resumed > 0
    report.row(f"{name}: kill -9 at random moments", figure, "all", met)


def killed_workers(name: str, report: Report, folder: Path, options: Namespace) -> None:
    """One a third of the way through a fit, and the other two thirds of the way through another."""
    data, encoder = smaller(name, folder, 0.02 if report.quick else 0.25 * options.share)
    kills: list[bool] = []

    def fit(victim: int = 0, after: float | None = None) -> tuple[float, Any]:
        """On a cluster of its own, as Dask does not always replace a lost worker."""
        with cluster_of(2) as client:
            warm_up(data, encoder, options.device)
            child = own_child(sorted(client.run(os.getpid).values())[victim])
            timer = threading.Timer(after or 0, lambda: kills.append(kill(child)))
            if after is not None:
                timer.start()
            seconds, model = timed(lambda: data.job(encoder, device=options.device))
            timer.cancel()
        return seconds, data.sample(model)

    seconds, expected = fit()
    errors = [difference(fit(each, (1 + each) * seconds / 3)[1], expected) for each in (0, 1)]
    figure = f"differs by at most {max(errors):.0e} after {sum(kills)} kills"
    report.row(f"{name}: a worker killed", figure, "same result", any(kills) and max(errors) < 1e-4)


def measured(data: Recordings, centres: int, job: str, device: str) -> tuple[float, float, float]:
    """Seconds and peak gigabytes, and the R² of what it has saved."""
    encoder, runs = encoder_of(cal.KernelRidgeCV(n_centers=centres, gamma="scale")), data.runs()
    settings = {"memory": "2GB", "device": device}
    seconds, model = timed(
        {
            "nine": lambda: encoder.fit(runs[:9], **settings),
            "ten": lambda: encoder.fit(runs[:10], **settings),
            "added": lambda: cal.load(data.folder / "nine").update(runs[9], **settings),
        }[job]
    )
    model.save(data.folder / job)
    peak = peak_gigabytes()
    return seconds, peak, float(model.score(data.runs(20_000)[10], device=device).r2.mean())


def days(report: Report, folder: Path, options: Namespace) -> None:
    """An eleventh day is held out."""
    samples, centres = (30_000, 50) if report.quick else (options.samples, options.centres)
    data = Recordings(folder, 11, samples // 10, 200).write()
    run = partial(apart, measured, data, centres)
    (refit, most, fresh), _, (seconds, peak, updated) = (
        run(job, options.device) for job in ("ten", "nine", "added")
    )
    name = f"Nyström, {samples:,} x 200, {centres:,} centres, under 2 GB"
    report.row(name, f"{refit:.1f} s, {most:.2f} GB, R² {fresh:.4f}", "2.2 GB", most <= 2.2)
    figure = f"{seconds:.1f} s ({seconds / refit:.0%}), {peak:.2f} GB, R² {updated:.4f}"
    met = seconds <= refit / 4 and peak <= 2.2 and updated > fresh - 0.01
    report.row("  adding the tenth day to a saved model", figure, "25%", met)


MODELS = ("nystrom", "iterative", "volterra", "volterra-apart", "folds", "ridge-folds")
CASES = {
    **{name: partial(workers, name) for name in MODELS},
    **{f"{name}-kills": partial(killed_processes, name) for name in MODELS},
    **{f"{name}-lost-worker": partial(killed_workers, name) for name in MODELS},
    "days": days,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--share", type=float, default=1, help="of the samples, on clusters")
    arguments.add_argument("--samples", type=int, default=5_000_000, help="over the ten days")
    arguments.add_argument("--centres", type=int, default=1000, help="for the ten days")
    options = arguments.parse_args(argv)
    report = Report("Nonlinear models of long recordings, simulated", options.quick)
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](report, Path(folder), options)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
