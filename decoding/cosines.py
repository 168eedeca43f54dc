"""Scaling columns and rows, so that products of rows are cosines."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def level_and_spread(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Of each column. A constant one has an infinite spread, so that it scales to zero."""
    spread = values.std(axis=0, dtype=np.float64)
    return values.mean(axis=0, dtype=np.float64), np.where(spread > 0, spread, np.inf)


def unit_rows(values: NDArray[Any]) -> NDArray[np.float32]:
    """Each row at length one, or at zero if that is what it is."""
    values = np.asarray(values, np.result_type(values, np.float32))
    lengths = np.linalg.norm(values, axis=-1, keepdims=True)
    return np.asarray(values / np.where(lengths > 0, lengths, 1), np.float32)
