"""Every model, feature space and command through each interface, on simulated data.

Each cell of the table is seconds for a small and a large input, with an empty cache.

Arrays: the estimator on a ready lagged design, a feature space alone, or the Python call on
    what is already in memory.
Files: an Encoder that fits five runs and scores a sixth, or the Python call, from files.
Command: a fresh process, so with its imports. `fit` also hashes its inputs, keeps checkpoints,
    saves the model and writes the report.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from harness import run_measured
from interfaces_commands import COMMANDS
from interfaces_fits import FEATURES, MODELS
from interfaces_studies import OUT, Case, Job, Scale
from interfaces_units import UNITS

CASES = MODELS | FEATURES | COMMANDS | UNITS
ENCODER_ADDS = 0.15
"""At most, to the estimator's time on a large input."""
_WORTH_REPEATING = 0.5  # seconds

Clock = Callable[[], float]
Times = list[float | None]


def cpu_time() -> float:
    return time.process_time() + sum(os.times()[2:4])


def python(*arguments: object) -> Job:
    return partial(run_measured, [sys.executable, *arguments])


def seconds(job: Job, clock: Clock, before: Job | None = None, repeats: int = 1) -> float:
    """The best of `repeats`, or of more if the job is quick."""
    times: list[float] = []
    while len(times) < repeats or (sum(times) < _WORTH_REPEATING and len(times) < 3):
        for folder in (OUT, Path(os.environ["CALCARINE_CACHE"])):
            shutil.rmtree(folder, ignore_errors=True)
        if before:
            before()
        started = clock()
        job()
        times.append(clock() - started)
    return min(times)


def measure(case: Case, clock: Clock, warm_up: bool, command: bool = True) -> Times:
    """Arrays, files, command and peer. With `warm_up`, no call pays for loading a library."""

    def inside(job: Job | None) -> float | None:
        return None if job is None else seconds(job, clock, case.before, 1 + warm_up)

    times = [inside(case.arrays), inside(case.files), None, inside(case.peer and case.peer[1])]
    if command:
        times[2] = seconds(python("-m", "calcarine", *case.command), clock, case.before)
    return times


def row(name: str, sizes: Sequence[str], times: Sequence[Times], peer: str) -> str:
    def shown(value: float) -> str:
        return f"{value:.{3 if value < 0.1 else 2 if value < 1 else 1}f}"

    cells = [
        " / ".join(shown(each) for each in column if each is not None)
        for column in zip(*times, strict=True)
    ]
    return f"| {' | '.join([name, ' / '.join(dict.fromkeys(sizes)), *cells, peer])} |"


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary working folder, with a cache of its own."""
    usual = os.environ.copy()
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        os.environ.update(quiet, CALCARINE_CACHE=str(Path(name, "cache")))
        try:
            yield Path(name)
        finally:
            os.environ.clear()
            os.environ.update(usual)


def starting(clock: Clock) -> list[str]:
    """Prints two rows, and returns the targets that they miss."""
    peer, missed = seconds(python("-c", "import sklearn"), clock, repeats=3), []
    jobs = {"import calcarine": ("-c", "import calcarine"), "--help": ("-m", "calcarine", "--help")}
    for name, arguments in jobs.items():
        ours = seconds(python(*arguments), clock, repeats=3)
        print(row(f"`{name}`", [], [[None, None, ours, peer]], "`import sklearn`"), flush=True)
        missed += [f"{name} is slower than importing scikit-learn"] * (ours >= peer)
    return missed


def main(argv: Sequence[str] | None = None) -> int:
    arguments = argparse.ArgumentParser(description=__doc__)
    names = [*CASES, "start"]
    arguments.add_argument("--only", nargs="+", choices=names, metavar="NAME", help=" ".join(names))
    arguments.add_argument("--quick", action="store_true", help="small inputs, in Python only")
    arguments.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = arguments.parse_args(argv)
    clock, missed = cpu_time if options.cpu_time else time.perf_counter, []
    print(
        "| Job | Size | Arrays | Files | Command | Peer | The peer or floor |\n" + "|---" * 7 + "|"
    )
    with scratch() as folder:
        scales = [Scale(False, folder / "small"), Scale(True, folder / "large")]
        scales = scales[: 1 if options.quick else 2]
        for scale in scales:
            scale.root.mkdir()
        for name in options.only or names:
            if name == "start":
                missed += starting(clock)
                continue
            sizes, times = [], []
            for scale in scales:
                case = CASES[name](scale)
                sizes.append(case.size)
                times.append(measure(case, clock, not scale.large, not options.quick))
            print(row(name, sizes, times, case.peer[0] if case.peer else ""), flush=True)
            if name in MODELS and scale.large:
                added = times[-1][1] / times[-1][0] - 1
                missed += [f"{name}: Encoder adds {added:.0%}"] * (added > ENCODER_ADDS)
    for line in missed:
        print(f"MISSED: {line}", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
