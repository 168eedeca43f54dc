"""From a layer's activations to a bounded number of named columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.features.maps import FeatureMap
from streams.errors import InputError

Tensor = Any
"""A torch tensor. Only its methods are used, so that this module loads without torch."""

_COARSEST, _USUAL_WIDTH = 3, 5000
# For a readout: the finest grid, the most cells of a map that stays whole, and the width aimed at.
_FINEST, _WHOLE_CELLS, _MAP_WIDTH = 7, 64, 13_000
_PATCH_SIZES = (16, 14, 32, 8, 4, 7, 64)
_MOST_EXTRA_TOKENS = 9


@dataclass(frozen=True)
class Pooling:
    """`Network`'s settings of the same names."""

    grid: int | None
    width: int | None
    field: Sequence[float] | None
    keeps_maps: bool


class PooledLayer:
    """Pools batches of one layer, whose activations for frames of `frame` pixels have `shape`."""

    def __init__(
        self, name: str, shape: Sequence[int], frame: tuple[int, int], pooling: Pooling
    ) -> None:
        self.name, self.frame = name, frame
        self.tokens = len(shape) == 2
        self.places = _patches(shape[0], frame) if self.tokens else None
        self.channels = shape[-1] if self.places else math.prod(shape)
        if len(shape) == 3:
            self.channels, self.places = shape[0], (shape[1], shape[2])
        self.cells = self._cells(pooling) if self.places else (1, 1)
        row, column = np.indices(self.cells).reshape(2, -1) + 0.5
        self.x, self.y = column / self.cells[1] * frame[1] / frame[0], row / self.cells[0]
        self.weights = self._weights(pooling.field)
        pooled = self.channels * len(self.x)
        whole = pooling.keeps_maps and pooling.width is None and self.places
        self.width = pooled if whole else min(pooled, pooling.width or _USUAL_WIDTH)
        self.projection = _projection(pooled, self.width) if pooled > self.width else None

    def _cells(self, pooling: Pooling) -> tuple[int, int]:
        assert self.places is not None
        rows, columns = self.places
        side, width = pooling.grid, pooling.width or _USUAL_WIDTH
        if side is None and pooling.keeps_maps and pooling.width is None:
            if rows * columns > min(_WHOLE_CELLS, _MAP_WIDTH // self.channels):
                side = max(_COARSEST, min(_FINEST, math.isqrt(_MAP_WIDTH // self.channels)))
        elif side is None and self.channels * rows * columns > width:
            # An odd grid has a cell at the centre, where the eyes usually are.
            side = max(_COARSEST, (math.isqrt(width // self.channels) - 1) | 1)
        return min(side or rows, rows), min(side or columns, columns)

    def _weights(self, field: Sequence[float] | None) -> NDArray[np.float32] | None:
        if field is None or len(self.x) == 1:
            return None
        x, y, width = field
        if x > self.frame[1] / self.frame[0]:
            raise InputError(f"the field's x of {x:g} frame heights lies outside the frame")
        distance = ((self.x - x) ** 2 + (self.y - y) ** 2) / (2 * width**2)
        return np.asarray(np.exp(distance.min() - distance), np.float32)

    def __call__(self, activations: Tensor) -> Tensor:
        """(n, width). Columns run by channel, then row, then column."""
        from encoding.alignment.networks.backend import nn

        values = activations.float()
        if self.places and self.tokens:
            values = values[:, -math.prod(self.places) :].transpose(1, 2).unflatten(2, self.places)
        if self.places and self.cells != self.places:
            values = nn.functional.adaptive_avg_pool2d(values, self.cells)
        if self.weights is not None:
            values = values * values.new_tensor(self.weights).reshape(self.cells)
        values = values.reshape(len(values), -1)
        if self.projection is not None:
            picks, signs = self.projection
            values = (values[:, picks] * values.new_tensor(signs)).sum(1)
        return values

    @property
    def map(self) -> FeatureMap:
        if self.projection is not None:
            return FeatureMap(self.name, self.width)
        return FeatureMap(self.name, self.channels, *self.cells, self.frame[1] / self.frame[0])

    def describe(self) -> dict[str, NDArray[Any]]:
        """Each column's name, layer, channel and centre, of which a projection has only two."""
        channel, cell = np.divmod(np.arange(self.width), len(self.x))
        x, y = self.x[cell], self.y[cell]
        names = [f"{self.name} channel {k}" for k in channel]
        if self.projection is not None:
            names = [f"{self.name} projection {k}" for k in range(self.width)]
            channel = np.full(self.width, -1)
        elif len(self.x) > 1:
            places = zip(names, *np.divmod(cell, self.cells[1]), strict=True)
            names = [f"{name} row {row} column {column}" for name, row, column in places]
        if self.projection is not None or not self.places:
            x = y = np.full(self.width, np.nan)
        layer = np.full(self.width, self.name)
        return {"name": np.array(names), "layer": layer, "channel": channel, "x": x, "y": y}


def _patches(tokens: int, frame: tuple[int, int]) -> tuple[int, int] | None:
    """The grid of a transformer's last tokens, which follow any class and register tokens."""
    grids = [(frame[0] // side, frame[1] // side) for side in _PATCH_SIZES]
    fitting = [
        g for g in grids if 0 <= tokens - math.prod(g) <= min(_MOST_EXTRA_TOKENS, math.prod(g))
    ]
    return max(fitting, key=math.prod, default=None)


def _projection(inputs: int, outputs: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """A count sketch: each input goes with a random sign into one output, (terms, outputs).

    It keeps inner products on average. Saved models rely on it, so it comes from the one NumPy
    generator whose numbers never change.
    """
    rng, terms = np.random.RandomState(0), -(-inputs // outputs)
    order = rng.permutation(terms * outputs).reshape(terms, outputs)
    # Spare places are all in the last term, so that no output is empty.
    order = np.r_[order[order < inputs], order[order >= inputs]].reshape(terms, outputs)
    signs = rng.choice([-1, 1], order.shape) * (order < inputs)
    return (order % inputs).astype(np.int64), signs.astype(np.float32)
