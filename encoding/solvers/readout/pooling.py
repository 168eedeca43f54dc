"""A band's features as one field sees them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.features.maps import FeatureMap
from streams.compute.devices import Array, Device, dtype_of
from streams.compute.resident import DeviceMatrix, fetch
from streams.matrices import Matrix, Values, rows_a_block
from streams.sources import spans


class Pooler:
    """Multiplies each channel of each of `layers` by that layer's (cells, directions) matrix.

    Pooled columns run by layer, then channel, then direction.
    """

    def __init__(self, layers: Sequence[FeatureMap], matrices: Sequence[Matrix]) -> None:
        self.layers = layers
        self.matrices: list[Values] = [np.asarray(each) for each in matrices]
        pairs = zip(layers, self.matrices, strict=True)
        self.width = sum(layer.channels * matrix.shape[1] for layer, matrix in pairs)

    def parts(self, start: int, stop: int) -> Iterator[tuple[slice, Values, slice]]:
        """For pooled columns [start, stop): the features to read, their matrix, what to keep."""
        first = pooled = 0
        for layer, matrix in zip(self.layers, self.matrices, strict=True):
            cells, each = matrix.shape
            low, high = max(start - pooled, 0), min(stop - pooled, layer.channels * each)
            if low < high:
                a, b = low // each, -(-high // each)
                kept = slice(low - a * each, high - a * each)
                yield slice(first + a * cells, first + b * cells), matrix, kept
            first, pooled = first + layer.width, pooled + layer.channels * each

    def __call__(self, values: Array, device: Device) -> Array:
        """(samples, pooled columns), from (samples, features)."""
        parts = self.parts(0, self.width)
        pooled = [_times(values[:, own], matrix, device) for own, matrix, _ in parts]
        return device.xp.concat(pooled, axis=1)

    def spread(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Rows of weights on the pooled columns, as weights on the features."""
        pairs = zip(self.layers, self.matrices, strict=True)
        edges = np.cumsum([layer.channels * matrix.shape[1] for layer, matrix in pairs])
        parts = zip(np.split(weights, edges[:-1], axis=1), self.matrices, strict=True)
        return np.concatenate([_times(own, matrix.T, Device()) for own, matrix in parts], axis=1)


def _times(values: Array, matrix: Values, device: Device) -> Array:
    flat = device.xp.reshape(values, (-1, len(matrix)))
    return device.xp.reshape(flat @ device.put(matrix, dtype_of(values)), (values.shape[0], -1))


class PooledFeatures(DeviceMatrix):
    """Features, pooled as they are read."""

    def __init__(self, features: Matrix, pooler: Pooler) -> None:
        self.features, self.pooler = features, pooler
        self.shape, self.dtype = (len(features), pooler.width), features.dtype

    def read_on(self, device: Device, start: int, stop: int, columns: slice) -> Array:
        first, last, step = columns.indices(self.shape[1])
        values = device.empty((stop - start, max(0, last - first)), self.dtype)
        for top, bottom in spans(start, stop, rows_a_block(self.features)):
            done = 0
            for own, matrix, kept in self.pooler.parts(first, last):
                block = fetch(self.features, device, slice(top, bottom), own)
                place = slice(done, done := done + kept.stop - kept.start)
                values[top - start : bottom - start, place] = _times(block, matrix, device)[:, kept]
        return values[:, ::step]
