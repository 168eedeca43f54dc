"""Polynomial networks, and the Volterra series that they are."""

import math
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streams.errors import InputError, check_count
from streams.sources import BLOCK_BYTES, spans
from streams.storage.records import storable

MOST_ENTRIES = 2**27
"""Of a dense kernel or a list of coefficients: 1.07 GB in float64."""


def count_coefficients(inputs: int, order: int) -> int:
    """How many coefficients a Volterra series has, up to and including `order`.

    >>> count_coefficients(1000, 2)
    501501
    """
    return math.comb(inputs + order, order)


@storable("polynomial network")
@dataclass(frozen=True, eq=False)
class PolynomialNetwork:
    """f(x) = intercept + Σ_j outputs_j (weights_j · x + biases_j) ^ powers_j, for one target.

    `weights` is an array or FactoredWeights of (units, inputs). The other arrays are (units,).
    """

    weights: Any
    biases: NDArray[np.float64]
    powers: NDArray[np.integer]
    outputs: NDArray[np.float64]
    intercept: float = 0.0

    @property
    def order(self) -> int:
        return int(self.powers.max(initial=0))

    @property
    def n_inputs(self) -> int:
        return int(self.weights.shape[1])

    @property
    def n_coefficients(self) -> int:
        return count_coefficients(self.n_inputs, self.order)

    def predict(self, X: ArrayLike) -> NDArray[np.float64]:
        drive = (self.weights @ np.asarray(X, np.float64).T).T + self.biases
        return np.asarray(drive**self.powers @ self.outputs + self.intercept)

    def of_unscaled(
        self, centre: NDArray[np.float64], factors: NDArray[np.float64]
    ) -> "PolynomialNetwork":
        """The network that gives, for x, what this one gives for (x − centre) · factors."""
        weights = self.weights * factors
        return replace(self, weights=weights, biases=self.biases - weights @ centre)

    def gains(self, k: int, about: ArrayLike | None = None) -> NDArray[np.float64]:
        """g, for which the order-k kernel is Σ_j g_j weights_j ⊗ ... ⊗ weights_j.

        g_j = C(p_j, k) · outputs_j · (weights_j · about + biases_j) ^ (p_j − k).
        """
        check_count("k", k, 0)
        drive = self.biases
        if about is not None:
            point = np.asarray(about, np.float64).ravel()
            if len(point) not in (1, self.n_inputs) or not np.isfinite(point).all():
                raise InputError(
                    f"`about` must be one finite number or {self.n_inputs}, one for each input; "
                    f"it has {len(point)}"
                )
            drive = drive + self.weights @ np.broadcast_to(point, self.n_inputs)
        ways = np.array([math.comb(power, k) for power in self.powers.tolist()])
        return np.asarray(ways * self.outputs * drive ** np.maximum(self.powers.astype(int) - k, 0))

    def volterra_kernel(self, k: int, about: ArrayLike | None = None) -> NDArray[np.float64]:
        """The symmetric tensor H_k in f(x) = Σ_k H_k · (x − about)^⊗k, with k axes of inputs.

        `about` is zero by default. A kernel of more than 2²⁷ entries is refused.
        """
        gains, size = self.gains(k, about), self.n_inputs
        if k == 0:
            return np.asarray(gains.sum() + self.intercept)
        _refuse_large(size**k, f"the order-{k} kernel of {size:,} inputs")
        units = np.flatnonzero(gains)
        kernel = np.zeros((size ** (k - k // 2), size ** (k // 2)))
        for first, last in spans(0, len(units), max(1, BLOCK_BYTES // (8 * len(kernel)))):
            weights = np.asarray(self.weights[units[first:last]], np.float64)
            left = _outer_power(weights, k - k // 2) * gains[units[first:last], None]
            kernel += left.T @ _outer_power(weights, k // 2)
        return kernel.reshape((size,) * k)

    def coefficients(
        self, k: int, about: ArrayLike | None = None
    ) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """The distinct monomials of degree k in x − about, and their coefficients.

        A monomial is a row of k ascending inputs, so [0, 0, 2] is x₀²x₂. They come in the order of
        scikit-learn's PolynomialFeatures.
        """
        gains, size = self.gains(k, about), self.n_inputs
        if k == 0:
            return np.zeros((1, 0), np.int32), self.volterra_kernel(0, about).reshape(1)
        count = math.comb(size + k - 1, k)
        _refuse_large(count * k, f"the list of degree-{k} monomials of {size:,} inputs")
        row: Any = np.dtype((np.int32, (k,)))
        monomials = np.fromiter(combinations_with_replacement(range(size), k), row, count)
        columns = np.ascontiguousarray(np.asarray(self.weights[gains != 0]).T, np.float64)
        values = np.empty(count)
        for first, last in spans(0, count, max(1, BLOCK_BYTES // (8 * k * len(gains) + 8))):
            block = monomials[first:last]
            repeats = [np.sum(block[:, : i + 1] == block[:, i, None], axis=1) for i in range(k)]
            orderings = math.factorial(k) / np.prod(repeats, axis=0)
            values[first:last] = orderings * (columns[block].prod(axis=1) @ gains[gains != 0])
        return monomials, values


def weighted_sum(networks: list[PolynomialNetwork], gains: list[float]) -> PolynomialNetwork:
    """Of networks with dense weights. One with no gain adds no units."""
    parts = [(each, gain) for each, gain in zip(networks, gains, strict=True) if gain]
    return PolynomialNetwork(
        np.vstack([each.weights for each, _ in parts]),
        np.concatenate([each.biases for each, _ in parts]),
        np.concatenate([each.powers for each, _ in parts]),
        np.concatenate([gain * each.outputs for each, gain in parts]),
        float(sum(gain * each.intercept for each, gain in parts)),
    )


def _outer_power(rows: NDArray[np.float64], power: int) -> NDArray[np.float64]:
    """Each row's outer product with itself `power` times, flattened."""
    product = np.ones((len(rows), 1))
    for _ in range(power):
        product = (product[:, :, None] * rows[:, None, :]).reshape(len(rows), -1)
    return product


def _refuse_large(entries: int, what: str) -> None:
    if entries > MOST_ENTRIES:
        raise InputError(
            f"{what} has {entries:,} entries, and at most {MOST_ENTRIES:,} are built; "
            "`volterra(fit).components(k)` decomposes a kernel without building it"
        )
