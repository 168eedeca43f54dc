"""Kernels between samples, and the fits that are sums of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, design_rows
from encoding.design.lazy import LazyDesign
from encoding.solvers.polynomial import PolynomialNetwork
from encoding.solvers.predictor import Predictor
from encoding.solvers.settings import RegressorSettings
from streams.compute.devices import Array, Device, to_host
from streams.errors import InputError
from streams.matrices import Matrix, stored_rows
from streams.sources import spans
from streams.storage.records import storable

TILE = 2**21
"""Entries of a kernel that are made at a time: few enough to stay in the processor's cache."""


@storable("kernel")
@dataclass(frozen=True, eq=False)
class Kernel:
    """k(x + origin, c + origin), for rows x and c of a design that is about its mean.

    linear: x·c;  polynomial: (γ x·c + coef0)^degree;  rbf: exp(−γ‖x − c‖²);
    tanh: tanh(γ x·c + coef0).
    """

    name: str
    degree: int
    gamma: float
    coef0: float
    origin: NDArray[np.float64]

    @property
    def definite(self) -> bool:
        """Whether no kernel matrix has a negative eigenvalue."""
        return self.name != "tanh" and self.coef0 >= 0

    def affine(self, centres: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """(W, b) such that the kernel is a function of x Wᵀ + b, less γ‖x‖² for the RBF."""
        centres = centres + self.origin
        if self.name == "rbf":
            return 2 * self.gamma * centres, -self.gamma * np.vecdot(centres, centres)
        return self.gamma * centres, self.gamma * (centres @ self.origin) + self.coef0

    def against(self, centres: NDArray[Any], device: Device, dtype: Any) -> "KernelColumns":
        weights, biases = self.affine(centres)
        parts = [weights.T, biases[None, :]]
        if self.name == "rbf":
            parts.append(np.full((1, len(biases)), -self.gamma))
        return KernelColumns(self, device.put(np.concatenate(parts, dtype=dtype)), device)

    def among(self, rows: NDArray[Any], device: Device) -> Array:
        """The kernel matrix of `rows`, in float64."""
        matrix = device.zeros((len(rows),) * 2, np.float64)
        step = max(256, TILE // max(rows.shape))
        for low, high in spans(0, len(rows), step):
            columns = self.against(rows[low:high], device, np.float64)
            for first, last in spans(0, high, step):
                with np.errstate(over="ignore"):
                    tile = columns(device.put(rows[first:last], np.float64))
                matrix[first:last, low:high], matrix[low:high, first:last] = tile, tile.T
        if not float(device.xp.max(device.xp.linalg.diagonal(matrix))) < 1e150:
            raise InputError(
                f"the {self.name} kernel overflows at gamma={self.gamma:g}; lower it, or leave it "
                "out so that it follows the data"
            )
        return matrix


@dataclass(frozen=True, eq=False)
class KernelColumns:
    """The kernel against fixed centres: (samples, columns) to (samples, centres), on a device."""

    kernel: Kernel
    weights: Array
    device: Device

    def __call__(self, rows: Array) -> Array:
        xp, name = self.device.xp, self.kernel.name
        rows = xp.astype(rows, self.weights.dtype, copy=False)
        # With the constants as extra columns, one product makes the whole argument.
        parts = [rows, xp.ones_like(rows[:, :1])]
        if name == "rbf":
            parts.append(xp.vecdot(rows, rows)[:, None])
        argument = xp.concat(parts, axis=1) @ self.weights
        if name in ("rbf", "tanh"):
            function = xp.exp if name == "rbf" else xp.tanh
            return function(argument, out=argument) if self.device.is_host else function(argument)
        # Repeated products are many times quicker than a general power.
        power = argument if self.kernel.degree == 1 else argument * argument
        for _ in range(self.kernel.degree - 2):
            power *= argument
        return power


@storable("kernel fit")
@dataclass(frozen=True, eq=False)
class KernelFit(Predictor):
    """ŷ = Σ_j a_j k(x, centres_j) + intercept. `blocks` hold a, a row a target."""

    kernel: Kernel
    centres: Matrix
    blocks: list[Matrix]
    intercept: NDArray[np.float64]
    alpha: NDArray[np.float64]
    cv_r2: NDArray[np.float64]
    fitted: NDArray[np.intp]
    """The targets without a fault. The others' `alpha` is NaN."""
    solver: str
    """Either "exact", or how the Nyström system was solved: "direct" or "iterative"."""

    def predict_windows(
        self, bands: Sequence[Band], windows: Sequence[Array], device: Device
    ) -> Array:
        # The terms of the sum are large and of both signs, which float32 would not survive.
        xp, rows = device.xp, design_rows(bands, windows, device)
        rows = xp.astype(rows, xp.float64, copy=False)
        predicted = device.zeros((rows.shape[0], len(self.intercept)), np.float64)
        for first, last in spans(0, len(self.centres), max(64, TILE // max(rows.shape))):
            tile = self.kernel.against(self.centres[first:last], device, np.float64)(rows)
            start = 0
            for block in self.blocks:
                part = tile @ device.put(block[:, first:last], np.float64).T
                predicted[:, start : start + len(block)] += part
                start += len(block)
        return xp.take(predicted + device.put(self.intercept), device.put(self.fitted), axis=1)

    def slopes(self, targets: NDArray[np.intp]) -> NDArray[np.float64]:
        """∇ Σ_j a_j φ(w_j·x + b_j) = Σ_j a_j φ′(b_j) w_j at x = 0."""
        duals, kernel = np.empty((len(targets), len(self.centres))), self.kernel
        for where, rows in stored_rows(self.blocks, self.fitted[targets]):
            duals[where] = rows
        slopes = np.zeros((len(targets), self.centres.shape[1]))
        for first, last in spans(
            0, len(self.centres) * bool(len(targets)), max(64, TILE // slopes.shape[1])
        ):
            weights, biases = kernel.affine(self.centres[first:last])
            if kernel.name == "rbf":
                gains = np.exp(biases)
            elif kernel.name == "tanh":
                gains = 1 - np.tanh(biases) ** 2
            else:
                gains = kernel.degree * biases ** (kernel.degree - 1)
            slopes += (duals[:, first:last] * gains) @ weights
        return slopes

    def settings(self) -> RegressorSettings:
        kernel, exact = self.kernel, self.solver == "exact"
        values = {
            "kernel": kernel.name,
            "degree": kernel.degree,
            "gamma": kernel.gamma,
            "coef0": kernel.coef0,
            "center": not kernel.origin.any(),
            "n_centers": None if exact else len(self.centres),
            "alphas": np.unique(self.alpha[self.fitted]),
            "fit_intercept": bool(np.any(self.intercept[self.fitted])),
            "solver": "auto" if exact else self.solver,
        }
        return RegressorSettings("KernelRidgeCV", "calcarine", values)

    def highest_power(self) -> int:
        return self.kernel.degree * (self.kernel.name in ("linear", "polynomial"))

    def polynomial(self, target: int) -> PolynomialNetwork:
        if self.kernel.name not in ("linear", "polynomial"):
            raise InputError(
                f"the {self.kernel.name} kernel is no polynomial, so it has no finite Volterra "
                'series; fit with kernel="polynomial"'
            )
        target, edges = int(self.fitted[target]), np.cumsum([0, *map(len, self.blocks)])
        index = int(np.searchsorted(edges, target, side="right")) - 1
        row = target - int(edges[index])
        weights, biases = self.kernel.affine(np.asarray(self.centres))
        return PolynomialNetwork(
            weights,
            biases,
            np.full(len(biases), self.kernel.degree),
            self.blocks[index][row : row + 1][0].astype(np.float64),
            float(self.intercept[target]),
        )


def chosen_rows(
    design: LazyDesign, runs: Sequence[int], positions: NDArray[np.intp]
) -> Iterator[NDArray[Any]]:
    """The rows at ascending `positions` among the valid samples of `runs`, some at a time."""
    on_host = replace(
        design, task=replace(design.task, resources=replace(design.resources, device=Device()))
    )
    step = max(64, TILE // design.shape[1])
    waiting: list[NDArray[Any]] = []
    seen = 0
    for run in runs:
        for first, last in spans(0, design.recordings[run].length, step):
            valid = np.flatnonzero(design.cells[run][first:last] >= 0)
            low, high = np.searchsorted(positions, [seen, seen + len(valid)])
            if high > low:
                rows = to_host(on_host.rows(run, first, last))
                waiting.append(rows[valid[positions[low:high] - seen]])
            seen += len(valid)
            if sum(map(len, waiting)) >= 1024:
                rows, waiting = np.concatenate(waiting), []
                yield from np.array_split(rows, len(rows) // 1024)
    if waiting:
        yield np.concatenate(waiting)
