"""What a job would do and take, worked out before it is run."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from streams.compute.memory import format_size
from streams.errors import InputError

Job = TypeVar("Job", bound=Callable[..., Any])


@dataclass(frozen=True)
class Stage:
    """A part of a job.

    Attributes
    ----------
    steps : How many workers it can keep busy. None for a fit, whose own steps they share.
    seconds : A rough time on one worker, or NaN if it is not known.
    memory : Peak bytes on each worker, or 0 if it works in blocks that shrink with the budget.
    disk : Bytes that it writes.
    """

    name: str
    steps: int | None
    seconds: float
    memory: int = 0
    disk: int = 0
    note: str = ""

    def seconds_on(self, workers: int) -> float:
        """The least time on so many workers."""
        if self.steps is None:
            return self.seconds / workers
        return self.seconds * math.ceil(self.steps / workers) / max(self.steps, 1)


@dataclass(frozen=True)
class JobPlan:
    """The `stages` of a job, for so many `workers`. `print` shows them as a table."""

    stages: Sequence[Stage]
    workers: int = 1

    @property
    def seconds(self) -> float:
        """The least time on its workers, roughly."""
        return sum(stage.seconds_on(self.workers) for stage in self.stages)

    def __str__(self) -> str:
        counts = sorted({1, self.workers})
        times = [f"{count} worker{'s' * (count > 1)}" for count in counts]
        rows = [["stage", "steps", *times, "memory", "disk", ""]]
        for each in self.stages:
            steps = "-" if each.steps is None else f"{each.steps:,}"
            times = [format_time(each.seconds_on(count)) for count in counts]
            sizes = [format_size(size) if size else "-" for size in (each.memory, each.disk)]
            rows.append([each.name.lower(), steps, *times, *sizes, each.note])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_time(seconds: float) -> str:
    if math.isnan(seconds):
        return "not known"
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds > 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s" if seconds else "-"


def planned_by(planner: Callable[..., JobPlan]) -> Callable[[Job], Job]:
    """Let `plan` take a job. The `planner` gets those of the job's arguments that it names."""

    def mark(job: Job) -> Job:
        job.planner = planner  # type: ignore[attr-defined]
        return job

    return mark


def plan(job: Callable[..., Any], /, *arguments: Any, **options: Any) -> JobPlan:
    """What `job(*arguments, **options)` would do, with its steps, time, memory and disk.

    Nothing is fitted. What the job would refuse at its start is refused here.

    Parameters
    ----------
    job : function or method
        `cross_validate`, `partition_variance`, `permutation_test`, `fit_study`, an Encoder's `fit`
        or `extract`, a Decoder's `fit`, or a Prior's `index`.
    """
    if (planner := getattr(job, "planner", None)) is None:
        raise InputError(
            f"there is no plan for {getattr(job, '__name__', type(job).__name__)}; pass a job "
            "without calling it, as in plan(cross_validate, encoder, runs), and see help(plan)"
        )
    given = inspect.signature(job).bind(*arguments, **options)
    given.apply_defaults()
    named = inspect.signature(planner).parameters
    owner = [job.__self__] if inspect.ismethod(job) else []
    found: JobPlan = planner(*owner, **{k: v for k, v in given.arguments.items() if k in named})
    return found
