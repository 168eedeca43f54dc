"""Peak memory of every call that takes `memory`, on data that are large in one dimension at a time.

    python benchmarks/budget.py [--quick] [--only Encoder.fit ...] [--shapes runs ...]

A call must stay within its budget plus 10%, beyond the interpreter and its inputs. If it refuses
and names a budget that would do, it must stay within that one. A fit must also be within a factor
of two of its plan, and take no longer than its size demands. The peak is the resident set's, which
needs Linux. With --quick, it is what Python and NumPy allocate.
"""

import ctypes
import gc
import logging
import re
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from budget_calls import CALLS, Data, Job, Size, taking_memory
from harness import Report, parser

import calcarine as cal
from streams.compute.memory import parse_size

BUDGET, SLACK = "100MB", 1.1
# A refusal that names more than this is taken at its word.
LARGEST = 2e9
SHAPES = {
    "samples": Size(samples=250_000, features=4, channels=16),
    "days": Size(samples=5_000_000, features=4, channels=2),
    "runs": Size(runs=2000, samples=60),
    "channels": Size(channels=50_000),
    "features": Size(features=20_000),
    "spaces": Size(spaces=24, channels=100),
    "absent": Size(runs=10, samples=100, features=400, channels=2000, absent=100),
}
# The other calls are slow on the longest shape.
ONLY = {"days": ("Encoder.fit", "Model.score", "RidgeCV", "cross_validate", "bootstrap")}
Peak = Callable[[Callable[[], Any]], int]


def resident_peak(job: Callable[[], Any]) -> int:
    """The most resident bytes that `job` adds."""

    def status(field: str) -> int:
        found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(found[1])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # starts this process's high-water mark afresh
    before = status("VmRSS")
    job()
    return status("VmHWM") - before


def traced_peak(job: Callable[[], Any]) -> int:
    """The most bytes that Python and NumPy allocate for `job`."""
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@dataclass(frozen=True)
class Outcome:
    """The `peak` under the last `budget` that was tried, which is None if that was refused."""

    budget: int
    peak: int | None
    seconds: float

    @property
    def holds(self) -> bool:
        return self.peak is None or self.peak <= SLACK * self.budget


def measure(job: Job, memory: str, peak: Peak) -> Outcome:
    """Under `memory` or, if that is refused, under the budget that the refusal names."""
    while True:
        started = time.process_time()
        try:
            found = peak(lambda: job(memory=memory))  # noqa: B023
            return Outcome(parse_size(memory), found, time.process_time() - started)
        except cal.InputError as error:
            # Some sizes are refused under any budget. Any other error is a fault of this script's.
            if not re.search(r"memory=|channels=slice|features at most", str(error)):
                raise
            named = re.search(r"memory=['\"]([^'\"]+)", str(error))
            if not named or not parse_size(memory) < parse_size(named[1]) <= LARGEST:
                return Outcome(parse_size(memory), None, time.process_time() - started)
            memory = named[1]


def sweep(report: Report, shape: str, size: Size, names: Sequence[str], memory: str) -> None:
    peak = traced_peak if report.quick else resident_peak
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as folder:
        warm, data = Data(Size(), Path(small)), Data(size, Path(folder))
        for name in names:
            CALLS[name](warm)(memory=None)  # imports count as the interpreter
            try:
                found = measure(CALLS[name](data), memory, peak)
            except cal.InputError as error:
                report.row(f"{shape}: {name}", f"failed: {error}", "within 110%", False)
                continue
            figure = "refused" if found.peak is None else f"{found.peak / 1e6:,.0f} MB"
            figure += f" under {found.budget / 1e6:,.0f} MB, {found.seconds:.1f} CPU-s"
            report.row(f"{shape}: {name}", figure, "within 110%", found.holds)
            if name == "Encoder.fit" and found.peak:
                planned = data.encoder().plan(data.train, memory=found.budget).memory
                ratio = found.peak / planned
                figure = f"{planned / 1e6:,.0f} MB, and the peak is {ratio:.2f} of it"
                report.row(f"{shape}: its plan", figure, "0.5 to 2", 0.5 <= ratio <= 2)


def scaling(report: Report, shape: str, size: Size) -> None:
    """A fit's time, against that of one which is a tenth as large in the dimension of `shape`."""
    dimension = "samples" if shape == "days" else shape
    value, costs = getattr(size, dimension), []
    for each in (replace(size, **{dimension: value // 10}), size):
        data = Data(each, Path())
        fit, plan = CALLS["Encoder.fit"](data), data.encoder().plan(data.train)
        # A plan does not know how many sets of runs the channels were recorded in.
        absent = np.array([np.isnan(y[0]) for _, y in data.arrays["train"]])
        operations = plan.operations * np.unique(absent, axis=1).shape[1]
        costs.append((measure(fit, "2GB", lambda job: job() and 0).seconds, operations))
    slower, arithmetic = np.divide(costs[1], costs[0])
    growth = value / (value // 10)
    figure = f"{slower:.1f} times the time, for {arithmetic:.1f} times the operations"
    met = slower <= 1.5 * max(growth, arithmetic)
    report.row(f"{shape}: {growth:.0f} times as many", figure, "within 1.5 of the growth", met)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=CALLS, default=list(CALLS))
    options.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options.add_argument("--memory", default=BUDGET)
    chosen = options.parse_args(arguments)
    if uncovered := taking_memory() - CALLS.keys():
        sys.exit(f"these take `memory`, but are not in budget_calls.py: {sorted(uncovered)}")
    logging.getLogger("calcarine").setLevel(logging.ERROR)
    report = Report("Peak memory", chosen.quick)
    for shape in ["small"] if chosen.quick else chosen.shapes:
        names = [name for name in chosen.only if name in ONLY.get(shape, CALLS)]
        sweep(report, shape, SHAPES.get(shape, Size()), names, chosen.memory)
        if "Encoder.fit" in names and not chosen.quick:
            scaling(report, shape, SHAPES[shape])
    return report.status


if __name__ == "__main__":
    sys.exit(main())
