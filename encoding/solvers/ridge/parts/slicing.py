"""What was summed or formed for all the bands, as some of them need it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, band_slices
from encoding.design.recording import Recording
from encoding.solvers.ridge.from_samples import Products
from encoding.solvers.ridge.pooling import Cell
from streams.matrices import Indices, LazyMatrix, Matrix


class _SomeColumns(LazyMatrix):
    """If it is `square`, it has only the same rows."""

    def __init__(self, matrix: Matrix, columns: Indices, square: bool = False) -> None:
        self.matrix, self.columns, self.dtype = matrix, columns, matrix.dtype
        self.rows = columns if square else np.arange(len(matrix))
        self.shape = (len(self.rows), len(columns))

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        rows = self.rows[start:stop]
        return self.matrix[rows[0] : rows[-1] + 1][np.ix_(rows - rows[0], self.columns[columns])]


def recording_of(recording: Recording, kept: Sequence[int]) -> Recording:
    features = [recording.features[at] for at in kept] if recording.features else []
    summaries = [recording.feature_summaries[at] for at in kept]
    return replace(recording, features=features, feature_summaries=summaries)


def cell_of(cell: Cell, bands: Sequence[Band], kept: Sequence[int]) -> Cell:
    if len(kept) == len(bands):
        return cell
    places, moments = band_slices(bands), cell.moments
    columns = np.concatenate([np.arange(places[at].start, places[at].stop) for at in kept])
    assert moments.gram is not None
    sliced = replace(
        moments,
        means=np.asarray(moments.means)[:, columns],
        gram=_SomeColumns(moments.gram, columns, square=True),
        targets=[replace(t, products=_SomeColumns(t.products, columns)) for t in moments.targets],
    )
    return replace(cell, moments=sliced)


def kernels_of(products: Products, kept: Sequence[int]) -> Products:
    kernels, means = [products.kernels[at] for at in kept], np.asarray(products.means)[list(kept)]
    return replace(products, kernels=kernels, means=means)
