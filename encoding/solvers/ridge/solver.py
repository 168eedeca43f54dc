"""What every solver of ridge states: its costs, what it keeps, and how it prepares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from encoding.design.plan import Plan, Shape, Step
from encoding.solvers.ridge.moments import BLOCK_ROWS, SPAN
from encoding.solvers.ridge.pooling import Cell
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Choice, Chooser
from encoding.solvers.ridge.weightings import band_weightings
from streams.compute.devices import HOST, Device
from streams.compute.work import Workspace
from streams.matrices import Indices, Values

EIGH = 10
"""What an eigendecomposition of order n costs, in n³ operations of a matrix product."""

FEWEST_ROWS = 256


class Prepared(Protocol):
    def __call__(self, columns: slice, targets: Indices, chooser: Chooser = ..., /) -> Choice:
        """Fit some `targets` within a block of the response's `columns`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RidgePlan(Plan):
    """`block` targets and `rows` samples are taken at a time.

    If `screened`, only the penalties near each target's estimated best are scored exactly.
    `is_dual` and `reads_once` are the solver's.
    """

    screened: bool
    block: int
    rows: int
    is_dual: bool = False
    reads_once: bool = False

    @property
    def rereads(self) -> bool:
        shape = self.shape
        small = 8 * shape.new_samples * (shape.features + shape.targets) < self.budget - self.memory
        return small or not self.reads_once or self.block < shape.targets


@dataclass(frozen=True)
class RidgeCosts:
    """What a solver needs, in operations and in bytes.

    Attributes
    ----------
    preparing : The steps before the targets are fitted.
    fitting : Operations to fit all the targets, scoring aside.
    scoring : Operations to score one penalty of one weighting, for all the targets.
    setting_up : Peak bytes while it prepares.
    solving, each_target : Peak bytes while it fits a block, and what each target adds.
    kept : Bytes of the steps' results, which go to disk if the budget cannot hold them.
    """

    preparing: list[Step]
    fitting: float
    scoring: float
    setting_up: float
    solving: float
    each_target: float
    kept: float


@dataclass(frozen=True, eq=False)
class RidgeJob:
    """What a fit gives its solver.

    Attributes
    ----------
    labels : For each run, the cell of each sample.
    weightings : γ, (candidates, bands).
    cells : The moments of every cell, if the solver `needs_moments`.
    refinable : Whether the fit could start again in float64.
    products : A sample solver's, if another fit has formed them.
    """

    work: Workspace
    plan: RidgePlan
    labels: Sequence[NDArray[Any]]
    weightings: Values
    cells: Sequence[Cell] = ()
    refinable: bool = True
    products: Any = None


class RidgeSolver(ABC):
    """One way to solve a `Problem`.

    Attributes
    ----------
    name, method : What plans and stored fits call it, in a word and in a phrase.
    eagerness : How many times sooner it screens plain ridge than banded, as less can be lost.
    is_dual : Whether it finds a coefficient for each sample, and not for each column.
    is_exact : Whether it diagonalises. Only then can its fit take more runs.
    needs_moments : Whether the moments of every cell are summed first.
    reads_once : Whether that sum is its only pass over the inputs, for each block of targets.
    """

    name: str
    method: str
    eagerness = 10
    is_exact = True
    is_dual = needs_moments = reads_once = False

    @abstractmethod
    def costs(
        self, shape: Shape, size: int, n_alphas: int, n_weightings: int, n_bands: int
    ) -> RidgeCosts:
        """For numbers of `size` bytes, and `n_alphas` penalties of each weighting of the bands."""

    @abstractmethod
    def prepare(self, job: RidgeJob, problem: Problem) -> Prepared:
        """Do all the work that does not depend on the targets.

        Raises TooCoarseError if float32 loses a part of the design.
        """

    def weightings(self, sizes: Values, count: int) -> Values:
        """Those that it prepares, for bands of these `sizes`, when `count` are asked for."""
        return band_weightings(sizes, count)

    def most_weightings(self, count: int) -> int:
        return count

    def rows(self, shape: Shape, device: Device = HOST) -> int:
        """How many samples it reads at a time. A card's are a tile, which `costs` leave out."""
        width = shape.features if self.reads_once else shape.columns
        on_card = min(device.tile(0) // max(shape.columns, shape.targets), SPAN)
        # Adding a block's products to the sums costs as much as a few hundred of its rows.
        wanted = max(2**22 // width, 2 * width * self.reads_once)
        usual = shape.most_rows or int(np.clip(wanted, FEWEST_ROWS, BLOCK_ROWS))
        return min(shape.samples, max(usual, on_card))

    def keeps(self, updatable: bool) -> tuple[str, ...]:
        """Which of "features" and "responses" its fit holds on to."""
        if updatable and not self.needs_moments:
            return ("features", "responses")
        return ("features",) if self.is_dual else ()
