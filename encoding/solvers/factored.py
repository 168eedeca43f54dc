"""Weights over lags and pixels that are never built, because few spatial filters make them all."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class FactoredWeights:
    """A (units, inputs) matrix. In each band, a unit's weights at a lag are a mix of `filters`.

    For each band, `mixes` holds (units, lags, filters) and `filters` holds (filters, features).
    """

    mixes: list[Floats]
    filters: list[Floats]

    @classmethod
    def of(cls, weights: Any) -> "FactoredWeights":
        """A dense matrix is one lag, at which each unit has a filter of its own."""
        if isinstance(weights, cls):
            return weights
        dense = np.asarray(weights, np.float64)
        if len(dense) <= dense.shape[1]:
            return cls([np.eye(len(dense))[:, None]], [dense])
        return cls([dense[:, None]], [np.eye(dense.shape[1])])

    @property
    def _bands(self) -> list[tuple[Floats, Floats, slice]]:
        bands, first = [], 0
        for mix, filters in zip(self.mixes, self.filters, strict=True):
            bands.append((mix, filters, slice(first, first + mix.shape[1] * filters.shape[1])))
            first = bands[-1][2].stop
        return bands

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.mixes[0]), self._bands[-1][2].stop

    def __getitem__(self, units: Any) -> "FactoredWeights":
        return FactoredWeights([mix[units] for mix in self.mixes], self.filters)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        dense = np.empty(self.shape, dtype or np.float64)
        for mix, filters, place in self._bands:
            rows = mix.reshape(len(mix) * mix.shape[1], len(filters)) @ filters
            dense[:, place] = rows.reshape(len(mix), place.stop - place.start)
        return dense

    def __matmul__(self, inputs: Floats) -> Floats:
        """For `inputs` of (inputs,) or (inputs, samples)."""
        total = np.zeros((self.shape[0], *inputs.shape[1:]))
        for mix, filters, place in self._bands:
            by_lag = inputs[place].reshape(mix.shape[1], filters.shape[1], -1)
            total += np.tensordot(mix, filters @ by_lag, 2).reshape(total.shape)
        return total

    def __mul__(self, factors: Floats) -> "FactoredWeights":
        """Each column times its factor, which must be the same at every lag."""
        scaled = [filters * factors[place][: filters.shape[1]] for _, filters, place in self._bands]
        return FactoredWeights(self.mixes, scaled)

    def combined(self, shares: Floats) -> Floats:
        """`shares @ self`, dense."""
        mixes = [np.tensordot(shares, mix, 1) for mix in self.mixes]
        return np.asarray(FactoredWeights(mixes, self.filters))

    def coordinates(self) -> Floats:
        """A narrow matrix whose rows have the same inner products as these."""
        parts = []
        for mix, filters, _ in self._bands:
            sizes, vectors = np.linalg.eigh(filters @ filters.T)
            root = vectors * np.sqrt(np.maximum(sizes, 0))
            parts.append((mix @ root).reshape(len(mix), mix.shape[1] * len(filters)))
        return np.hstack(parts)
