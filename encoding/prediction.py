"""A model's predicted response, computed as it is read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.contract import Fit
from streams.compute.devices import Device
from streams.matrices import Flags, LazyMatrix, Matrix
from streams.sources import Origins, Source


class Prediction(Source):
    """NaN at the samples that `gaps` flags."""

    computed = True

    def __init__(
        self,
        solution: Fit,
        features: list[Matrix],
        only: list[int] | None,
        device: Device,
        name: str,
        gaps: Flags | None = None,
    ) -> None:
        self.solution, self.features, self.only = solution, features, only
        self.device, self.name, self.gaps = device, name, gaps
        self.shape, self.dtype = (len(features[0]), len(solution.faults)), solution.dtype

    @property
    def block(self) -> int:
        return max(super().block, 256)  # each block reads all the weights

    def origins(self, start: int, stop: int) -> Origins:
        for band, features in zip(self.solution.bands, self.features, strict=True):
            first, last = max(0, start - band.last), min(len(features), stop - band.first)
            if isinstance(features, LazyMatrix) and first < last:
                yield from features.origins(first, last)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.read_columns(start, stop, slice(None))

    def read_columns(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        values = self.solution.predict(
            self.features, start, stop, self.device, columns, self.only, self.name
        )
        return (
            values if self.gaps is None else np.where(self.gaps[start:stop, None], np.nan, values)
        )
