"""The arrays that users give an estimator, as the matrices that the solvers take."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_array

from streams.chunked.labelled import without_labels
from streams.compute.devices import dtype_of, is_device_array, is_on_card, to_host
from streams.compute.resident import Resident
from streams.errors import InputError
from streams.matrices import Flattened, LazyMatrix, Matrix
from streams.stream import Stream


def checked_array(values: Any, name: str, **options: Any) -> Any:
    """A checked array. One on disk, on a card or in Dask stays where it is."""
    values = without_labels(values)
    if is_device_array(values) and not (is_on_card(values) and _is_plain(values)):
        values = to_host(values)
    lazy = isinstance(values, np.memmap | Stream) or getattr(values, "chunks", None) is not None
    if lazy or is_device_array(values):
        if len(values.shape) not in ((2,) if options.get("ensure_2d", True) else (1, 2)):
            raise InputError(f"{name} must be (samples, columns), not {values.shape}")
        return values
    return check_array(values, dtype="numeric", ensure_all_finite=False, input_name=name, **options)


def _is_plain(values: Any) -> bool:
    """Whether scikit-learn's check would have nothing to say or to convert."""
    return 0 not in values.shape and dtype_of(values).kind in "fiu"


class _Columns(LazyMatrix):
    def __init__(self, matrix: LazyMatrix, columns: range) -> None:
        self.matrix, self.columns, self.seeks_columns = matrix, columns, matrix.seeks_columns
        self.shape, self.dtype = (len(matrix), len(columns)), matrix.dtype
        self.spooled = matrix.spooled

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        chosen = self.columns[columns]
        return self.matrix.read(start, stop, slice(chosen.start, chosen.stop, chosen.step))


def band_matrices(values: Any, widths: Sequence[int] | None) -> list[Matrix]:
    """(samples, columns) matrices, one a band."""
    if type(values) is np.ndarray:
        matrix = values.reshape(len(values), -1)
        return [*np.split(matrix, np.cumsum(widths or [0])[:-1], axis=1)]
    if is_device_array(values):
        matrix = values.reshape(len(values), -1)
        cuts = np.cumsum([0, *(widths or matrix.shape[1:])]).tolist()
        return [Resident(matrix[:, first:last]) for first, last in pairwise(cuts)]
    lazy = Flattened(values if isinstance(values, Stream) else Stream.from_array(values, rate=1))
    edges = np.cumsum([0, *(widths or lazy.shape[1:])]).tolist()
    return [_Columns(lazy, range(edges[i], edges[i + 1])) for i in range(len(edges) - 1)]
