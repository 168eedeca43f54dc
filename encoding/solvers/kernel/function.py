"""Kernels between samples, and the fits that are sums of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, design_rows
from encoding.design.lazy import LazyDesign
from encoding.solvers.polynomial import PolynomialNetwork
from encoding.solvers.predictor import Predictor
from encoding.solvers.settings import RegressorSettings
from streams.compute.devices import HOST, Array, Device, rows_of
from streams.compute.resident import fetch
from streams.errors import InputError
from streams.matrices import Matrix, stored_rows
from streams.sources import spans
from streams.storage.records import storable

TILE = 2**21
"""Entries of a kernel that are made at a time: few enough to stay in the processor's cache."""
# Inner products are most of a kernel's cost from this many columns on, and float32 holds them well
# enough while γ‖x‖² stays below _SHORT.
_WIDE, _SHORT = 256, 10


def tile_height(device: Device, width: int, least: int) -> int:
    """How many rows of `width` entries are made at a time."""
    return max(least, device.tile(TILE) // width)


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

    def affine(self, centres: Array, device: Device = HOST) -> tuple[Array, Array]:
        """(W, b) in float64: the kernel is a function of x Wᵀ + b, less γ‖x‖² for the RBF."""
        origin = device.put(self.origin)
        centres = device.put(centres, np.float64) + origin
        if self.name == "rbf":
            return 2 * self.gamma * centres, -self.gamma * device.xp.vecdot(centres, centres)
        return self.gamma * centres, self.gamma * (centres @ origin) + self.coef0

    def against(self, centres: Array, device: Device, dtype: Any) -> "KernelColumns":
        weights, biases = self.affine(centres, device)
        parts = [weights.T, biases[None, :]]
        if self.name == "rbf":
            parts.append(device.xp.full_like(parts[1], -self.gamma))
        return KernelColumns(self, device.put(device.xp.concat(parts), dtype), device)

    def of_argument(self, argument: Array, device: Device) -> Array:
        """The kernel, from what `affine` describes. May overwrite `argument`."""
        if self.name in ("rbf", "tanh"):
            function = device.xp.exp if self.name == "rbf" else device.xp.tanh
            return function(argument, out=argument) if device.is_host else function(argument)
        # Repeated products are many times quicker than a general power.
        power = argument if self.degree == 1 else argument * argument
        for _ in range(self.degree - 2):
            power *= argument
        return power

    def among(self, rows: Array, device: Device, single: bool = False) -> Array:
        """The kernel matrix, in float64, of `rows` that lie on the `device`.

        If it will be solved in `single` precision, the inner products of wide rows are made in it.
        """
        count, width = rows.shape
        matrix = device.empty((count, count), np.float64)
        step = tile_height(device, max(count, width), 256)
        single &= width >= _WIDE and not self.origin.any()
        biases = self._biases(rows, device) if single else None
        for own in starmap(slice, spans(0, count, step)):
            made = self._against_own(rows, own, biases, device)
            for other in starmap(slice, spans(0, own.stop, step)):
                with np.errstate(over="ignore"):
                    tile = made(other)
                matrix[other, own], matrix[own, other] = tile, tile.T
        if not float(device.xp.max(device.xp.linalg.diagonal(matrix))) < 1e150:
            raise InputError(
                f"the {self.name} kernel overflows at gamma={self.gamma:g}; lower it, or leave it "
                "out so that it follows the data"
            )
        return matrix

    def _biases(self, rows: Array, device: Device) -> Array | None:
        """What each of two rows adds to the argument. None if float32 would lose their product."""
        lengths = device.put(device.xp.vecdot(rows, rows), np.float64)
        if self.name != "linear" and not self.gamma * float(device.xp.max(lengths)) < _SHORT:
            return None
        return -self.gamma * lengths if self.name == "rbf" else 0 * lengths + self.coef0 / 2

    def _against_own(
        self, rows: Array, own: slice, biases: Array | None, device: Device
    ) -> Callable[[slice], Array]:
        """What gives the kernel between any of the `rows` and those at `own`."""
        if biases is None:
            columns = self.against(rows[own, :], device, np.float64)
            return lambda other: columns(rows[other, :])
        weights = rows[own, :] * (self.gamma * (2 if self.name == "rbf" else 1))

        def made(other: slice) -> Array:
            # The rest is in float64, or a nearly constant kernel would lose what varies.
            argument = device.put(rows[other, :] @ weights.T, np.float64)
            argument += biases[other, None] + biases[own]
            return self.of_argument(argument, device)

        return made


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
        return self.kernel.of_argument(xp.concat(parts, axis=1) @ self.weights, self.device)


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
        widest = max(*rows.shape, 0 if device.is_host else max(map(len, self.blocks)))
        for some in starmap(slice, spans(0, len(self.centres), tile_height(device, widest, 64))):
            tile = self.kernel.against(fetch(self.centres, device, some), device, np.float64)(rows)
            start = 0
            for block in self.blocks:
                duals = fetch(block, device, columns=some, dtype=np.float64)
                predicted[:, start : start + len(block)] += tile @ duals.T
                start += len(block)
        predicted += device.put(self.intercept)
        return rows_of(predicted.T, self.fitted, device).T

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
    design: LazyDesign, runs: Sequence[int], positions: NDArray[np.intp], lot: int = 1024
) -> Iterator[Array]:
    """The rows at ascending `positions` among the valid samples of `runs`, on the device.

    They come at most two `lot`s at a time.
    """
    device, seen = design.resources.device, 0
    waiting: list[Array] = []
    for run in runs:
        recording = design.recordings[run]
        low, high = np.searchsorted(positions, [seen, seen + recording.count])
        own, seen = positions[low:high] - seen, seen + recording.count
        own = own if recording.valid is None else np.flatnonzero(recording.valid)[own]
        for first, last in spans(0, recording.length, tile_height(device, design.shape[1], 64)):
            low, high = np.searchsorted(own, [first, last])
            if high > low:
                rows = design.rows(run, first, last)
                waiting.append(rows_of(rows, own[low:high] - first, device))
            if (count := sum(each.shape[0] for each in waiting)) >= lot:
                rows, waiting = joined(waiting, device), []
                yield from (rows[a:b, :] for a, b in spans(0, count, -(-count // (count // lot))))
    if waiting:
        yield joined(waiting, device)


def joined(parts: Sequence[Array], device: Device, axis: int = 0) -> Array:
    """As `concat`, with no copy of a sole part."""
    return parts[0] if len(parts) == 1 else device.xp.concat(parts, axis=axis)
