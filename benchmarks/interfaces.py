"""Every model, feature space and command through each interface, on simulated data.

Each cell of the table is seconds for a small and a large input, with an empty cache on disk. In the
first two columns the libraries are loaded, as are WordNet, surfaces and the index of word vectors.

Arrays: the estimator on a ready lagged design, a feature space alone, or the Python call on
    what is already in memory.
Files: an Encoder that fits five runs and scores a sixth, or the Python call, from files.
Command: a fresh process, so with its imports. `fit` also saves the model, and writes the maps
    and the report.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
import time
import traceback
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


def measure(case: Case, clock: Clock, warm_up: bool, command: bool) -> Times:
    """Arrays, files, command and peer. With `warm_up`, no call pays for loading a library."""

    def inside(job: Job | None) -> float | None:
        return None if job is None else seconds(job, clock, case.before, 1 + warm_up)

    times = [inside(case.arrays), inside(case.files), None, inside(case.peer and case.peer[1])]
    if command and case.command:
        times[2] = seconds(python("-m", "calcarine", *case.command), clock, case.before)
    return times


def encoder_adds(case: Case, times: Times, clock: Clock) -> float | None:
    """How much, if that misses the target. A first miss earns both sides a second timing."""
    if times[1] > (1 + ENCODER_ADDS) * times[0]:
        for column, job in enumerate((case.arrays, case.files)):
            times[column] = min(times[column], seconds(job, clock))
    added = times[1] / times[0] - 1
    return added if added > ENCODER_ADDS else None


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


def timing(name: str, scales: Sequence[Scale], clock: Clock) -> list[str]:
    """Prints a job's row, and returns the targets that it misses."""
    sizes, times, large = [], [], scales[-1].large
    for scale in scales:
        case = CASES[name](scale)
        sizes.append(case.size)
        times.append(measure(case, clock, warm_up=not scale.large, command=large))
    added = encoder_adds(case, times[-1], clock) if large and name in MODELS else None
    print(row(name, sizes, times, case.peer[0] if case.peer else ""), flush=True)
    return [f"{name}: Encoder adds {added:.0%}"] if added else []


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
            try:
                missed += starting(clock) if name == "start" else timing(name, scales, clock)
            except Exception:  # one broken job should not cost the rest of a long run
                missed.append(f"{name} failed\n{traceback.format_exc()}")
    for line in missed:
        print(f"MISSED: {line}", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
