"""Simulated recordings that span days: memory, scaling, adding a day, clusters and resuming.

Each fit reads its data from disk, in a process of its own. The data take up to 14 GB of space.
"""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import synthetic
from harness import Report, parser, timed
from scipy.signal import oaconvolve

import calcarine as cal


@dataclass(frozen=True)
class Study:
    """`days` runs of `length` samples in `folder`, with the lags of a planted filter."""

    folder: Path
    days: int
    length: int
    features: int
    lags: int
    targets: int
    kind: Any = None

    def write(self) -> "Study":
        self.folder.mkdir()
        rng = np.random.default_rng(0)
        mixing = rng.standard_normal((16, self.targets), np.float32) / 4
        mixing *= synthetic.strengths(rng, self.targets)
        kernel = (rng.standard_normal((self.lags, 16)) / np.sqrt(self.lags)).astype(np.float32)
        for day in range(self.days):
            x = synthetic.features(rng, self.length, self.features)
            drive = oaconvolve(x[:, :16] / x[:, :16].std(axis=0), kernel, axes=0)[: self.length]
            y = rng.standard_normal((self.length, self.targets), np.float32)
            y += drive @ mixing + np.float32(day % 7)
            np.save(self.folder / f"x{day}.npy", x)
            np.save(self.folder / f"y{day}.npy", y)
        return self

    def runs(self, length: int | None = None) -> list[Any]:
        def read(name: str, kind: Any = None) -> Any:
            return cal.read_array(self.folder / f"{name}.npy", rate=1, kind=kind)[:length]

        return [
            cal.Run(read(f"x{day}"), read(f"y{day}", self.kind), labels={"day": day})
            for day in range(self.days)
        ]

    @property
    def encoder(self) -> Any:
        return cal.Encoder(cal.Raw(), cal.Lags(0, self.lags - 1))

    def sample(self, model: Any) -> Any:
        """Some predictions, by which to compare two models."""
        return np.asarray(model.predict(self.runs()[0].stimulus[:40]))


def peak_gigabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # ru_maxrss would include the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def fit(study: Study, memory: str, device: str) -> tuple[float, float, Any]:
    encoder, runs = study.encoder, study.runs()
    seconds, model = timed(lambda: encoder.fit(runs, memory=memory, device=device))
    predicted = study.sample(model)
    return seconds, peak_gigabytes(), predicted


def apart(job: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def difference(ours: Any, other: Any) -> float:
    return float(np.linalg.norm(ours - other) / np.linalg.norm(other - other.mean(axis=0)))


def bounded(report: Report, study: Study, device: str) -> float:
    seconds, peak, predicted = apart(fit, study, "2GB", device)
    free, most, expected = apart(fit, study, "1TB", device)
    name = f"{study.days * study.length:,} x ({study.features} x {study.lags}) x {study.targets:,}"
    report.row(f"{name}, under 2 GB", f"{seconds:.1f} s, {peak:.2f} GB", "2.5 GB", peak <= 2.5)
    error = difference(predicted, expected)
    figure = f"{free:.1f} s, {most:.2f} GB, differs by {error:.0e}"
    report.row("  unbounded", figure, "same result", error < 1e-3)
    return float(seconds)


def long(report: Report, folder: Path, device: str) -> None:
    length = 2000 if report.quick else 200_000
    study = Study(folder / "long", 100, length, 16 if report.quick else 64, 16, 100).write()
    ten = bounded(report, replace(study, days=10), device)
    seconds, peak, _ = apart(fit, study, "2GB", device)
    figure = f"{seconds:.1f} s ({seconds / ten:.1f} times as long), {peak:.2f} GB"
    report.row(
        "  ten times the days", figure, "11 times, 2.5 GB", seconds <= 11 * ten and peak <= 2.5
    )


def wide(report: Report, folder: Path, device: str) -> None:
    size = (40, 200, 4, 500) if report.quick else (300, 6555, 4, 90_000)
    bounded(report, Study(folder / "wide", 12, *size, kind="bold").write(), device)


def both(report: Report, folder: Path, device: str) -> None:
    size = (40, 50, 4, 4) if report.quick else (700, 2000, 4, 16)
    study = Study(folder / "both", 12, *size).write()
    (seconds, peak, iterative), (slow, most, exact) = (
        apart(held_out, study, solver, memory, device)
        for solver, memory in (("iterative", "500MB"), ("exact", "1TB"))
    )
    name = (
        f"{10 * study.length:,} x ({study.features} x 4) x {study.targets}, iterative under 0.5 GB"
    )
    report.row(name, f"{seconds:.1f} s, {peak:.2f} GB, R² {iterative:.4f}", "1 GB", peak <= 1)
    report.row("  exact", f"{slow:.1f} s, {most:.2f} GB, R² {exact:.4f}")


def held_out(study: Study, solver: str, memory: str, device: str) -> tuple[float, float, float]:
    runs, encoder = study.runs(), study.encoder
    encoder.regressor.set_params(solver=solver)
    seconds, model = timed(lambda: encoder.fit(runs[:10], memory=memory, device=device))
    return seconds, peak_gigabytes(), model.score(runs[10:]).r2.mean()


def adding(report: Report, folder: Path, device: str) -> None:
    size = (2000, 16) if report.quick else (1_000_000, 64)
    study = Study(folder / "days", 10, *size, 16, 100).write()
    runs, options = study.runs(), {"memory": "2GB", "device": device}
    study.encoder.fit(runs[:9], **options).save(folder / "nine.zarr")
    refit, fresh = timed(lambda: study.encoder.fit(runs, **options))
    seconds, updated = timed(lambda: cal.load(folder / "nine.zarr").update(runs[9], **options))
    error = difference(study.sample(updated), study.sample(fresh))
    figure = f"{seconds:.1f} s of {refit:.1f} s ({seconds / refit:.0%}), differs by {error:.0e}"
    met = seconds <= refit / 4 and error < 1e-3
    report.row(f"adding a tenth day of {study.length:,} samples", figure, "25%", met)


def workers(report: Report, folder: Path, device: str) -> None:
    from distributed import Client, LocalCluster

    size = (2000, 16) if report.quick else (500_000, 64)
    study = Study(folder / "workers", 10, *size, 16, 100).write()
    expected = fit(study, "2GB", device)[2]

    def on_cluster(count: int, kill: bool = False) -> tuple[float, float]:
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
        with (
            LocalCluster(
                n_workers=count, threads_per_worker=1, memory_limit="4GB", **options
            ) as cluster,
            Client(cluster) as client,
        ):
            study.encoder.fit(study.runs(1000), device=device)  # the workers import their libraries
            victims = list(client.run(os.getpid).values())[: int(kill)]

            def progress(stage: str, done: int, total: int) -> None:
                if stage == "Summing moments" and 2 * done >= total and victims:
                    os.kill(victims.pop(), signal.SIGKILL)

            seconds, model = timed(
                lambda: study.encoder.fit(
                    study.runs(), memory="2GB", device=device, progress=progress
                )
            )
            return seconds, difference(study.sample(model), expected)

    (one, _), (two, error) = on_cluster(1), on_cluster(2)
    figure = f"{two:.1f} s against {one:.1f} s: {one / two:.2f}x, differs by {error:.0e}"
    report.row("two one-thread workers against one", figure, "1.7x", one >= 1.7 * two)
    error = on_cluster(2, kill=True)[1]
    report.row("  with one killed half way", f"differs by {error:.0e}", "same result", error < 1e-3)


def dask_input(report: Report, folder: Path, device: str) -> None:
    """A stimulus that Dask computes, against the same from memory-mapped files."""
    import dask.array as da

    days, chunks, rows, width = 3, 8, 500 if report.quick else 50_000, 96
    computed: list[int] = []

    def chunk(day: int, block_id: Any = None) -> Any:
        computed.append(day)
        return np.random.default_rng([day, block_id[0]]).standard_normal((rows, width), np.float32)

    layout = {"chunks": ((rows,) * chunks, (width,)), "meta": np.empty((0, 0), np.float32)}
    arrays = [da.map_blocks(chunk, day, **layout) for day in range(days)]
    responses = []
    for day, array in enumerate(arrays):
        np.save(folder / f"{day}.npy", x := array.compute())
        noise = np.random.default_rng(day).standard_normal((len(x), 4), np.float32)
        responses.append(cal.Stream.from_array(x[:, :4] + noise, 100))
    mapped = [np.load(folder / f"{day}.npy", mmap_mode="r") for day in range(days)]
    one_pass, _ = timed(lambda: [array[:, 0].sum().compute() for array in arrays], 3)

    def fitted(stimuli: list[Any], memory: str) -> Any:
        computed.clear()
        streams = [cal.Stream.from_array(each, 100) for each in stimuli]
        runs = list(map(cal.Run, streams, responses))
        model = cal.Encoder(cal.Raw(), cal.Lags(0, 0.03)).fit(runs, memory=memory, device=device)
        return model.weights().values

    for memory in ("100MB", "300MB", "4GB"):
        files, expected = timed(partial(fitted, mapped, memory), 3)
        seconds, weights = timed(partial(fitted, arrays, memory), 3)
        passes = len(computed) / (days * chunks)
        ratio = seconds / (files + passes * one_pass)
        figure = (
            f"{seconds:.2f} s, with {passes:.1f} computations a chunk: {ratio:.2f}x that from "
            f"files ({files:.2f} s) plus those passes ({one_pass:.2f} s each)"
        )
        met = passes <= 2 and ratio <= 1.3 and np.allclose(weights, expected, atol=1e-4)
        name = f"{days * chunks * rows:,} x ({width} x 4) x 4 from Dask, under {memory}"
        report.row(name, figure, "2 computations, 1.3x", met)


def kills(report: Report, folder: Path, device: str) -> None:
    """Each of twenty fits through the command line is killed once, and then run again."""
    study = Study(folder / "killed", 6, 1000 if report.quick else 100_000, 32, 16, 50).write()
    runs = "".join(
        f'[[runs]]\nstimulus = {{ path = "x{day}.npy", rate = 1 }}\n'
        f'response = {{ path = "y{day}.npy", rate = 1 }}\n'
        for day in range(study.days)
    )
    (study.folder / "study.toml").write_text('lags = [0, 15]\n[features.x]\nkind = "raw"\n' + runs)

    # A short fit keeps its steps only if they do not fit in memory.
    plan = study.encoder.plan(study.runs(), device=device)
    options = ["--device", device, "--memory", f"{(plan.memory - plan.disk // 2) // 1000}kB"]

    def steps(out: str) -> list[Path]:
        return list(folder.glob(f"{out}.checkpoint/steps/*/[a-z]*"))

    def start(out: str) -> "subprocess.Popen[bytes]":
        """A fit that has finished its first step."""
        command = ["fit", str(study.folder / "study.toml"), "--out", str(folder / out), *options]
        process = subprocess.Popen(
            [sys.executable, "-m", "calcarine", *command],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        while process.poll() is None and not steps(out):
            time.sleep(0.01)
        return process

    seconds, _ = timed(start("whole").wait)
    expected = study.sample(cal.load(folder / "whole" / "model.zarr"))
    same = resumed = 0
    moments = np.random.default_rng(0).uniform(0, 0.95, 2 if report.quick else 20) * seconds
    for index, moment in enumerate(moments):
        process = start(out := f"try{index}")
        time.sleep(moment)
        process.kill()
        process.wait()
        if not (folder / out).exists():
            resumed += bool(steps(out))
            start(out).wait()
        same += np.array_equal(study.sample(cal.load(folder / out / "model.zarr")), expected)
    figure = f"{same} of {len(moments)} end in identical predictions, {resumed} from kept steps"
    report.row("kill -9 at random moments", figure, "all", same == len(moments) and resumed > 0)


CASES = {
    "long": long,
    "wide": wide,
    "both": both,
    "adding": adding,
    "dask": dask_input,
    "workers": workers,
    "kills": kills,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = arguments.parse_args(argv)
    report = Report("Long and wide recordings from disk, simulated", options.quick)
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](report, Path(folder), options.device)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
