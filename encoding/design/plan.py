"""How a fit will be done, and what it will take."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from encoding.design.resources import Resources
from streams.compute.cluster import current_client
from streams.compute.devices import Device, to_host
from streams.compute.memory import OutOfMemoryError, format_size
from streams.compute.stages import Stage, format_time
from streams.compute.work import Workspace
from streams.sources import BLOCK_BYTES

# Inputs that are slow to read again are copied if they take no more of the budget than this.
_KEPT_SHARE = 0.25
# The order of the matrix product by which a device is timed.
_HOST_PRODUCT, _CARD_PRODUCT = 1024, 4096


class CardTooSmallError(OutOfMemoryError):
    """The host has room for a fit, and its card has not."""


class TooCoarseError(Exception):
    """Single precision does not resolve this design. The fit starts again, as a `precise` task."""


@dataclass(frozen=True, eq=False)
class Shape:
    """How large a fit is. `new_samples` are those not yet summed into an earlier fit."""

    samples: int
    new_samples: int
    runs: int
    features: int
    columns: int
    targets: int
    folds: NDArray[np.integer]
    """Samples that each fold leaves out."""
    longest_projected: int = 0
    """The longest run with drift or confounds to remove, whose design is built whole."""
    precise: bool = False
    """Whether float64 is needed at any size."""
    held: int = 0
    """Bytes that the regressor holds meanwhile, wherever the work is."""
    cells: int = 0
    """How many cells are summed apart, once a survey has found channels that some runs lack."""
    most_rows: int | None = None
    """How many samples to read at a time, if the usual number would not fit."""
    callers: int = 0
    """Bytes that the caller holds meanwhile, on the host."""


@dataclass(frozen=True)
class Step:
    """A stage of a fit, named as its progress is. `operations` are NaN if they cannot be known."""

    name: str
    operations: float


class _Task(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def resources(self) -> Resources: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """How a fit will be done. `print(plan)` describes it.

    Attributes
    ----------
    solver, method : How it is fitted, in a word and in a phrase.
    steps : Its stages, with the floating-point operations of each.
    memory, disk : Peak bytes, beyond what the interpreter and the inputs already take.
    working : On a card, the peak bytes that a step needs there. By default they are `memory`. The
        rest of the card's room keeps inputs and results between steps.
    spills : Whether the steps' results go to scratch files.
    chunks : The bytes of scratch files that the chunks of Dask, Zarr or HDF5 inputs take besides.
    keeps : Which of "features" and "responses" the fit holds on to, and so needs copies of.
    seed : Of any random choice, which a checkpoint must share.
    remedy : How else to need less memory.
    details : More lines to print.
    """

    shape: Shape
    solver: str
    steps: Sequence[Step]
    memory: int
    budget: int
    device: Device
    dtype: np.dtype[Any]
    method: str = ""
    disk: int = 0
    working: int | None = None
    spills: bool = False
    chunks: int = 0
    keeps: tuple[str, ...] = ()
    seed: int = 0
    remedy: str = "or use fewer features or lags"
    details: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, task: _Task, solver: str, steps: Sequence[Step], memory: int, **more: Any) -> Self:
        """For a `task`, with any other attributes by name."""
        resources = task.resources
        given: dict[str, Any] = {"shape": task.shape, "dtype": task.dtype, **more}
        given.setdefault("budget", resources.budget)
        return cls(solver=solver, steps=steps, memory=int(memory), device=resources.device, **given)

    @property
    def operations(self) -> float:
        return float(sum(step.operations for step in self.steps))

    def within_budget(self) -> Self:
        """Itself, or else a refusal that names a budget that would do."""
        shape = self.shape
        if self.memory > self.budget:
            raise OutOfMemoryError(
                f"fitting {shape.samples:,} samples x {shape.columns:,} columns x "
                f"{shape.targets:,} targets needs {format_size(self.memory)} of memory, but the "
                f'budget is {format_size(self.budget)}; pass memory="'
                f'{format_size(1.02 * self.memory)}" or more, {self.remedy}'
            )
        if self.on_card > self.device.room:
            raise CardTooSmallError(
                f"fitting {shape.samples:,} samples x {shape.columns:,} columns x "
                f"{shape.targets:,} targets needs {format_size(self.on_card)} of memory on "
                f"{self.device.name}, which has room for {format_size(self.device.room)}; pass "
                f'device="cpu", {self.remedy}'
            )
        return self

    @property
    def on_card(self) -> int:
        """The bytes that its steps need on a card, and none on the processor."""
        return 0 if self.device.is_host else self.memory if self.working is None else self.working

    @property
    def scratch(self) -> int:
        """The bytes of all its scratch files."""
        return self.disk * self.spills + self.chunks

    @property
    def rereads(self) -> bool:
        """Whether inputs that are slow to read are worth a copy."""
        shape = self.shape
        size = self.dtype.itemsize * shape.new_samples * (shape.features + shape.targets)
        return size < _KEPT_SHARE * self.budget

    @property
    def readers(self) -> int:
        """How many runs may be read at once, each with a few blocks in hand."""
        return 1 + (self.budget - self.memory) // (8 * BLOCK_BYTES)

    @cached_property
    def pace(self) -> float:
        """The seconds that an operation takes on a worker's device, as measured."""
        return seconds_an_operation(Workspace(client=current_client()), self.device, self.dtype)

    @property
    def seconds(self) -> float:
        """A rough time on one worker, from its device's measured speed. Features are extra."""
        return self.seconds_at(self.pace)

    def seconds_at(self, pace: float) -> float:
        shape = self.shape
        reading = shape.new_samples * (shape.features + shape.targets) * 1e-8
        return float(1.3 * self.operations * pace + reading)

    def as_stage(self) -> Stage:
        return Stage("Fitting", None, self.seconds, self.memory, self.scratch, self.solver)

    def __str__(self) -> str:
        shape = self.shape
        wait = "not known for this regressor"
        if not math.isnan(self.operations):
            wait = f"about {format_time(self.seconds)}, and whatever the features take"
        on_card = f"{format_size(self.on_card)} of {format_size(self.device.room)} at work"
        writes = self.spills or self.chunks
        lines = {
            "data": f"{shape.samples:,} samples in {shape.runs} runs x {shape.columns:,} columns "
            f"x {shape.targets:,} targets",
            "solver": f"{self.solver} ({self.method})" if self.method else self.solver,
            "device": f"{self.device.name}, in {self.dtype}",
            **self.details,
            "steps": ", ".join(step.name.lower() for step in self.steps),
            "memory": f"{format_size(self.memory)} of {format_size(self.budget)}",
            **({} if self.device.is_host else {"card": on_card}),
            "disk": f"{format_size(self.scratch)} of scratch files" if writes else "none needed",
            "time": wait,
        }
        return "\n".join(f"{key:<10}{text}" for key, text in lines.items())


def seconds_an_operation(work: Workspace, device: Device, dtype: Any) -> float:
    """In a matrix product, where `work` runs its steps."""
    return work.call(_timed, device, dtype, _HOST_PRODUCT if device.is_host else _CARD_PRODUCT)


def _timed(device: Device, dtype: np.dtype[Any], size: int) -> float:
    matrix, times = device.put(np.ones((size, size)), dtype), []
    for _ in range(3):
        started = time.perf_counter()
        to_host((matrix @ (2 * matrix))[:1, :1])
        times.append(time.perf_counter() - started)
    return min(times) / (2 * size**3)
