"""Where the weights of logistic regressions live: among the columns, or among the samples.

Many regressions share each product with the data, so arrays here are (regressions, ...).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.cleaning import centred, summarize
from streams.compute.algebra import eigh, zeroed
from streams.compute.devices import Array, Device, add_up, rows_of, to_host
from streams.compute.resident import fetch
from streams.errors import InputError, first_true
from streams.matrices import Matrix
from streams.sources import spans

Rows = NDArray[np.intp]

# Up to this width, all of the covariance's eigenvectors are worth their cost.
NARROW = 2048
_LEADING = 128
_BLOCK_BYTES = 2**27


class ScaledResponses:
    """Responses about their mean, scaled to a mean squared length of 1, read a block at a time."""

    def __init__(self, matrix: Matrix, device: Device, budget: int) -> None:
        self.matrix, self.device = matrix, device
        self.count, self.width = len(matrix), int(matrix.shape[1])
        self.block_values = min(_BLOCK_BYTES, min(budget, device.room or budget) // 16) // 4
        summary = summarize(matrix, None, device=device)
        self.unused = ~(summary.variance > 0)
        if (column := first_true(np.isnan(summary.variance) & ~summary.absent)) is not None:
            values = matrix[:, column : column + 1][:, 0]
            sample = int(np.isfinite(values).argmin())
            raise InputError(
                f"column {column} of the responses is {values[sample]} in sample {sample}; "
                "leave out each sample or channel that has NaN or inf"
            )
        if self.unused.all():
            raise InputError(f"no response varies over the {self.count} sample(s) given")
        self.mean = np.where(self.unused, 0, summary.mean)
        self.scale = float(np.sqrt(summary.variance[~self.unused].sum()))

    def read(self, rows: Rows, columns: slice = slice(None)) -> Array:
        """Rising `rows`, in float32 on the device."""
        mean, device = self.mean[columns], self.device
        values = device.empty((len(rows), len(mean)), np.float32)
        height = max(1, min(self.block_values // 4, device.tile(2**20)) // len(mean))
        edges = np.flatnonzero(np.diff(rows // height, prepend=-1, append=-1)).tolist()
        for low, high in pairwise(edges):
            first, last = int(rows[low]), int(rows[high - 1]) + 1
            block = fetch(self.matrix, device, slice(first, last), columns)
            block = rows_of(block, rows[low:high] - first, device)
            part = centred(block, mean, np.float32, values[low:high, :], device)
            part *= 1 / self.scale
        return zeroed(values, self.unused[columns], device, axis=1)

    def by_rows(self, rows: Rows) -> Iterator[tuple[slice, Array]]:
        for first, last in spans(0, len(rows), max(1, self.block_values // self.width)):
            yield slice(first, last), self.read(rows[first:last])

    def by_columns(self, rows: Rows) -> Iterator[tuple[slice, Array]]:
        for first, last in spans(0, self.width, max(1, self.block_values // len(rows))):
            yield slice(first, last), self.read(rows, slice(first, last))

    def kernel(self, rows: Rows) -> Array:
        kernel = self.device.zeros((len(rows), len(rows)), np.float32)
        for _, block in self.by_columns(rows):
            kernel += block @ block.T
        return kernel


class CoefficientSpace(ABC):
    """Coefficients for the regressions on `count` samples, `size` of them each.

    Attributes
    ----------
    values : The leading eigenvalues of XᵀX, descending, which precondition the descent.
    weak : An eigenvalue that is typical of the weak directions.
    """

    device: Device
    count: int
    size: int
    values: Array
    weak: float

    @abstractmethod
    def gradient(self, residuals: Array) -> Array:
        """The coefficients of the weights Xᵀr."""

    @abstractmethod
    def logits(self, coefficients: Array) -> Array:
        """Xw."""

    @abstractmethod
    def image(self, coefficients: Array, logits: Array) -> Array:
        """The vector whose dot product with other coefficients is that of the two weights."""

    @abstractmethod
    def precondition(self, gradient: Array, curvature: Array) -> Array:
        """Divide by `curvature` along the leading directions, and by its last along the rest."""


class Primal(CoefficientSpace):
    """The coefficients are the weights. Unless `resident`, each product reads the samples."""

    def __init__(self, samples: ScaledResponses, rows: Rows, resident: bool) -> None:
        self.samples, self.rows, self.device = samples, rows, samples.device
        self.count, self.size = len(rows), samples.width
        self.held = list(samples.by_rows(rows)) if resident else None
        xp = self.device.xp
        if self.size <= min(NARROW, self.count) and 2 * self.size**2 <= samples.block_values:
            gram = add_up(xp.astype(block.T @ block, xp.float64) for _, block in self._blocks())
            values, vectors = _descending(gram, self.device)
            self.weak = float(np.quantile(values[values > 1e-9 * values[0]], 0.1))
        else:
            values, vectors = _leading(
                lambda weights: self.gradient(self.logits(weights)),
                self,
                samples.block_values // self.size,
            )
            trace = sum(float(xp.sum(xp.vecdot(block, block))) for _, block in self._blocks())
            self.weak = _mean_of_rest(trace, values, min(self.count, self.size))
        self.values, self.vectors = self.device.put(values, np.float32), vectors

    def _blocks(self) -> Any:
        return self.held or self.samples.by_rows(self.rows)

    def gradient(self, residuals: Array) -> Array:
        return add_up(residuals[:, rows] @ block for rows, block in self._blocks())

    def logits(self, coefficients: Array) -> Array:
        return self.device.xp.concat(
            [coefficients @ block.T for _, block in self._blocks()], axis=1
        )

    def image(self, coefficients: Array, logits: Array) -> Array:
        return coefficients

    def precondition(self, gradient: Array, curvature: Array) -> Array:
        along = gradient @ self.vectors.T
        if self.vectors.shape[0] == self.size:
            return (along / curvature) @ self.vectors
        rest = 1 / curvature[:, -1:]
        return gradient * rest + (along * (1 / curvature - rest)) @ self.vectors


class Dual(CoefficientSpace):
    """The weights are Xᵀa, so that a step takes one product with the kernel K = XXᵀ."""

    def __init__(self, kernel: Array, device: Device) -> None:
        self.kernel, self.device = kernel, device
        self.count = self.size = kernel.shape[0]
        values, self.vectors = _leading(self.logits, self, _LEADING)
        self.weak = _mean_of_rest(float(device.xp.linalg.trace(kernel)), values, self.size)
        self.values = device.put(values, np.float32)
        self.images = self.logits(self.vectors) / self.values[:, None]

    def gradient(self, residuals: Array) -> Array:
        return residuals

    def logits(self, coefficients: Array) -> Array:
        return coefficients @ self.kernel

    def image(self, coefficients: Array, logits: Array) -> Array:
        return logits

    def precondition(self, gradient: Array, curvature: Array) -> Array:
        rest = 1 / curvature[:, -1:]
        along = gradient @ self.images.T
        return gradient * rest + (along * (1 / curvature - rest)) @ self.vectors


def _descending(matrix: Array, device: Device) -> tuple[NDArray[np.float64], Array]:
    """Positive eigenvalues on the host, and float32 eigenvectors as rows."""
    xp = device.xp
    values, vectors = eigh(matrix, device)
    floor = max(1e-12 * values[-1], 1e-20)
    return np.maximum(values[::-1], floor), xp.astype(xp.flip(vectors, axis=0), xp.float32)


def _leading(
    apply: Callable[[Array], Array], space: CoefficientSpace, most: int
) -> tuple[NDArray[np.float64], Array]:
    """Rough leading eigenpairs of a symmetric map, by subspace iteration.

    Their accuracy bears only on how quickly the descent converges.
    """
    device, xp = space.device, space.device.xp
    rank = max(1, min(space.count // 4, space.size // 4, _LEADING, most))
    basis = device.put(np.random.default_rng(0).standard_normal((rank, space.size), np.float32))
    for _ in range(2):
        with device.checked():
            basis = xp.linalg.qr(apply(basis).T)[0].T
    values, rotation = _descending(xp.astype(apply(basis) @ basis.T, xp.float64), device)
    resolved = values >= 1e-6 * values[0]
    return values[resolved], (rotation @ basis)[: int(resolved.sum()), :]


def _mean_of_rest(trace: float, values: NDArray[np.float64], rank: int) -> float:
    return float(max(trace - to_host(values).sum(), 1e-6 * trace) / max(rank - len(values), 1))
