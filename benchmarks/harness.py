"""What the benchmarks have in common: arguments, timing and the table of results."""

import argparse
import compileall
import contextlib
import functools
import os
import platform
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--quick", action="store_true", help="small sizes, and no targets")
    arguments.add_argument(
        "--device", default="cpu", help='"cpu", "cuda", "cuda:1" or "torch:cuda"'
    )
    return arguments


def timed(job: Callable[[], T], repeats: int = 1) -> tuple[float, T]:
    """The shortest wall time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - started)
    return min(times), result


def run_measured(command: Sequence[Any], **options: Any) -> tuple[float, int, str]:
    """A command's wall time, its peak resident bytes as seen every 10 ms, and what it printed."""
    import psutil

    _compile_sources()
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=printed, stderr=errors, **options)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        seconds = time.perf_counter() - started
        printed.seek(0), errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{errors.read()[-2000:]}")
        return seconds, peak, printed.read()


@functools.cache
def _compile_sources() -> None:
    """As installing does, and as the peers' are. Python may have been told to keep no bytecode."""
    for package in ("calcarine", "decoding", "encoding", "streams"):
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)


@dataclass
class Report:
    """Prints each row as it comes. With `quick` sizes, no target is judged."""

    title: str
    quick: bool = False
    missed: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        print(f"{self.title} ({os.cpu_count()} cores, {platform.machine()})", flush=True)

    def row(self, name: str, figure: str, target: str = "", met: bool = True) -> None:
        verdict = "" if self.quick or not target else f"  [{target}: {'met' if met else 'MISSED'}]"
        print(f"  {name:<58}{figure}{verdict}", flush=True)
        if verdict and not met:
            self.missed.append(name)

    @property
    def status(self) -> int:
        return int(bool(self.missed))
