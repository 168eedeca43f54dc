"""How a ridge fit will be done, and what it will take."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import Device, to_host
from streams.compute.memory import format_size
from streams.sources import BLOCK_BYTES

SMALL_GRAM = 1000
"""Up to this many columns, single precision does not speed a decomposition up."""
SPAN = 2**18
"""Samples whose moments are summed in one step."""

_FEW_COLUMNS = 200
_SMALLEST_THREADED = 150

_DESCRIPTIONS = {
    "dual": "exact, from the kernel between samples",
    "primal": "exact, from the design's singular vectors",
    "moments": "exact, from streamed moments",
    "iterative": "preconditioned conjugate gradients",
}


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
    """Bytes that the caller holds meanwhile."""
    remedy: str = ""
    """How to need less memory, if not by fewer features."""

    @property
    def shares_axes(self) -> bool:
        """Whether iterating in the eigenvectors of all the data beats diagonalising each fold."""
        wide = self.columns > max(_FEW_COLUMNS, 4 * self.targets)
        return wide and self.samples > 20 * self.columns


@dataclass(frozen=True, eq=False)
class Plan:
    """How a fit will be done. `print(plan)` describes it.

    Attributes
    ----------
    solver : {"dual", "primal", "moments", "iterative"}
    screened : bool
        Whether only the penalties near each target's estimated best are scored exactly.
    block : int
        Targets fitted at a time.
    memory, disk : int
        Peak bytes, beyond what the interpreter and the inputs already take.
    """

    shape: Shape
    solver: str
    dtype: np.dtype[Any]
    screened: bool
    block: int
    rows: int
    spills: bool
    memory: int
    budget: int
    disk: int
    operations: float
    device: Device

    @property
    def rereads(self) -> bool:
        """Whether inputs that are slow to read are worth a copy."""
        shape = self.shape
        small = 8 * shape.new_samples * (shape.features + shape.targets) < self.budget - self.memory
        return small or self.solver != "moments" or self.block < shape.targets

    @property
    def readers(self) -> int:
        """How many runs may be read at once, each with a few blocks in hand."""
        return 1 + (self.budget - self.memory) // (8 * BLOCK_BYTES)

    @property
    def factorisers(self) -> int:
        """How many p x p decompositions may run at once. Each makes poor use of several cores."""
        p = self.shape.columns
        if not _SMALLEST_THREADED <= p <= SMALL_GRAM or not self.device.is_host:
            return 1
        return 1 + (self.budget - self.memory) // (48 * p**2)

    @cached_property
    def seconds(self) -> float:
        """A rough time on one worker, from this device's measured speed. Features are extra."""
        matrix = self.device.put(np.ones((1024 if self.device.is_host else 4096,) * 2), self.dtype)
        times = []
        for _ in range(3):
            started = time.perf_counter()
            to_host((matrix @ (2 * matrix))[:1, :1])
            times.append(time.perf_counter() - started)
        shape = self.shape
        reading = shape.new_samples * (shape.features + shape.targets) * 1e-8
        return float(1.3 * self.operations * min(times) / (2 * matrix.shape[0] ** 3) + reading)

    def __str__(self) -> str:
        shape = self.shape
        search = "screened, then scored exactly" if self.screened else "all scored"
        lines = {
            "data": f"{shape.samples:,} samples in {shape.runs} runs x {shape.columns:,} columns "
            f"x {shape.targets:,} targets",
            "solver": f"{self.solver} ({_DESCRIPTIONS[self.solver]})",
            "device": f"{self.device.name}, in {self.dtype}",
            "penalties": f"{search}, on {len(shape.folds)} folds",
            "blocks": f"{self.block:,} targets at a time",
            "memory": f"{format_size(self.memory)} of {format_size(self.budget)}",
            "disk": f"{format_size(self.disk)} of scratch files" if self.spills else "none needed",
            "time": f"about {_format_time(self.seconds)}, and whatever the features take",
        }
        return "\n".join(f"{key:<10}{text}" for key, text in lines.items())


def _format_time(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds > 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"
