"""What the benchmarks have in common: arguments, timing and the table of results."""

import argparse
import os
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--quick", action="store_true", help="small sizes, and no targets")
    arguments.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return arguments


def timed(job: Callable[[], T], repeats: int = 1) -> tuple[float, T]:
    """The shortest wall time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - started)
    return min(times), result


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
