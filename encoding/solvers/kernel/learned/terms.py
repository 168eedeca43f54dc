"""A learned kernel: a weighted sum of plain kernels, each on its own view of the columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from encoding.solvers.kernel.function import Kernel, KernelFit
from encoding.solvers.polynomial import PolynomialNetwork, weighted_sum
from streams.compute.devices import HOST, Array, Device, add_up, dtype_of
from streams.matrices import Indices, Values, stored_rows
from streams.storage.records import storable


@storable("kernel term")
@dataclass(frozen=True, eq=False)
class Term:
    """weight · k(z, z′), where z is what the `metric` makes of the columns `start` to `stop`.

    The metric is a factor for each column, or a matrix of (columns, directions). It gives z a total
    variance of 1.
    """

    kernel: Kernel
    start: int
    stop: int
    metric: Values
    weight: float = 1.0

    @classmethod
    def of(cls, kernel: Kernel, start: int, metric: Values, weight: float = 1.0) -> "Term":
        """With the name and the constants of `kernel`."""
        kernel = replace(kernel, origin=np.zeros(metric.shape[-1]))
        return cls(kernel, start, start + len(metric), metric, weight)

    @property
    def has_directions(self) -> bool:
        return len(self.metric.shape) == 2

    @property
    def is_linear(self) -> bool:
        return self.kernel.name == "linear"

    def view(self, rows: Array, device: Device = HOST, dtype: Any = np.float64) -> Array:
        """z, (samples, directions)."""
        return _through(rows[:, self.start : self.stop], device.put(self.metric, dtype), device)

    def back(self, vectors: Values, width: int) -> Values:
        """Rows of weights on z, as weights on all `width` columns."""
        metric, whole = np.asarray(self.metric), np.zeros((len(vectors), width))
        whole[:, self.start : self.stop] = _through(vectors, metric.T, HOST)
        return whole

    def gradients(
        self,
        points: Array,
        centres: Array,
        duals: Array,
        device: Device = HOST,
        axes: Array | None = None,
    ) -> Iterator[Array]:
        """∇_z Σ_j a_j · weight · k(z, c_j), (points, directions), for each column a of `duals`.

        `points` and `centres` are values of z. With `axes` as columns, it is taken along those.
        """
        kernel, scale = self.kernel, self.weight * self.kernel.gamma
        if kernel.name in ("rbf", "tanh"):
            gains = kernel.against(centres, device, np.float64)(points)
            gains = 2 * scale * gains if kernel.name == "rbf" else scale * (1 - gains * gains)
        else:
            argument = kernel.gamma * (points @ centres.T) + kernel.coef0
            gains = scale * kernel.degree * argument ** (kernel.degree - 1)
        if axes is not None:
            points, centres = points @ axes, centres @ axes
        for column in range(duals.shape[1]):
            dual = duals[:, column : column + 1]
            towards = gains @ (dual * centres)
            yield towards - (gains @ dual) * points if kernel.name == "rbf" else towards


def _through(rows: Array, metric: Array, device: Device) -> Array:
    rows = device.xp.astype(rows, metric.dtype, copy=False)
    return rows @ metric if metric.ndim == 2 else rows * metric


@storable("learned kernel")
@dataclass(frozen=True, eq=False)
class LearnedKernel(Kernel):
    """The sum of its `terms`. Its name and constants are those of the first."""

    terms: list[Term]

    @classmethod
    def of(cls, terms: list[Term]) -> "LearnedKernel":
        first = terms[0].kernel
        return cls(first.name, first.degree, first.gamma, first.coef0, np.zeros(0), terms)

    @property
    def has_directions(self) -> bool:
        return any(term.has_directions for term in self.terms)

    @property
    def has_linear_part(self) -> bool:
        return any(term.is_linear for term in self.terms)

    def in_memory(self) -> "LearnedKernel":
        """With no metric left in a step's files."""
        return self.of([replace(term, metric=np.asarray(term.metric)) for term in self.terms])

    def affine(self, centres: Array, device: Device = HOST) -> tuple[Array, Array]:
        raise TypeError("a sum of kernels is no function of one product; ask each of its terms")

    def against(self, centres: Array, device: Device, dtype: Any) -> Any:
        parts = [
            (device.put(t.metric, dtype), t.kernel.against(t.view(centres, device), device, dtype))
            for t in self.terms
        ]

        def columns(rows: Array) -> Array:
            tiles = (
                against(_through(rows[:, term.start : term.stop], metric, device))
                for term, (metric, against) in zip(self.terms, parts, strict=True)
            )
            return self._weighted(tiles)

        return columns

    def among(self, rows: Array, device: Device, single: bool = False) -> Array:
        def matrix(term: Term) -> Array:
            dtype = dtype_of(rows) if single and not term.has_directions else np.float64
            return term.kernel.among(term.view(rows, device, dtype), device, single)

        return self._weighted(map(matrix, self.terms))

    def _weighted(self, matrices: Iterator[Array]) -> Array:
        """The sum of a matrix for each term, which it overwrites."""
        total: Any = None
        for term in self.terms:
            matrix = next(matrices)
            if term.weight != 1:
                matrix *= term.weight
            if total is None:
                total = matrix
            else:
                total += matrix
            del matrix
        return total


@storable("learned kernel fit")
@dataclass(frozen=True, eq=False)
class LearnedKernelFit(KernelFit):
    """A KernelFit whose slopes and polynomial are the sums of its terms'."""

    kernel: LearnedKernel

    def _by_term(self) -> Iterator[tuple[Term, KernelFit]]:
        for term in self.kernel.terms:
            own: dict[str, Any] = {
                "kernel": term.kernel,
                "centres": term.view(np.asarray(self.centres)),
            }
            yield term, KernelFit(**vars(self) | own)

    def slopes(self, targets: Indices) -> Values:
        width = self.centres.shape[1]
        if not len(targets):
            return np.zeros((0, width))
        return add_up(t.weight * t.back(fit.slopes(targets), width) for t, fit in self._by_term())

    def gradients(self, target: int, most: int) -> Values:
        """(points, columns): a target's gradient at up to `most` of the centres."""
        centres = np.asarray(self.centres)
        ((_, duals),) = stored_rows(self.blocks, self.fitted[[target]])

        def part(term: Term) -> Values:
            seen = term.view(centres)
            (found,) = term.gradients(seen[:: -(-len(seen) // most)], seen, duals.T)
            return term.back(found, centres.shape[1])

        return add_up(map(part, self.kernel.terms))

    def polynomial(self, target: int) -> PolynomialNetwork:
        parts, width = [], self.centres.shape[1]
        for term, fit in self._by_term():
            own = fit.polynomial(target)
            parts.append(replace(own, weights=term.back(own.weights, width)))
        total = weighted_sum(parts, [term.weight for term in self.kernel.terms])
        return replace(total, intercept=parts[0].intercept)
