"""Bounded samples of the training runs, which do not depend on the order that those come in."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.recording import Inputs
from streams.matrices import Matrix, rows_a_block
from streams.sources import MappedSource

Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]
Values = NDArray[np.float64]

_TELLING_ROWS, _TELLING_COLUMNS = 64, 8


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Some `rows` of one run, as (rows, columns) of each feature space and of the response."""

    run: Inputs
    rows: Indices
    features: list[Values]
    response: Values

    @classmethod
    def of(cls, run: Inputs, rows: Indices, features: int, channels: int) -> "Excerpt":
        """With at most so many `features` of each space, and so many `channels`."""
        shown = [read_rows(matrix, rows, features) for matrix in run.features]
        return cls(run, rows, shown, read_rows(run.response, rows, channels))

    @property
    def valid(self) -> Flags:
        """Which of the rows are valid."""
        valid = self.run.valid
        return np.ones(len(self.rows), bool) if valid is None else valid[self.rows]


def valid_rows(run: Inputs) -> Indices:
    """The places of a run's valid samples."""
    return np.arange(len(run.response)) if run.valid is None else np.flatnonzero(run.valid)


def read_rows(matrix: Matrix, rows: Indices, most_columns: int) -> Values:
    """Ascending `rows` of a matrix, in the same few columns of any matrix of its width."""
    width = matrix.shape[1]
    columns: Any = slice(None)
    if width > most_columns:  # at random, as even steps can keep to one edge of a volume
        columns = np.sort(np.random.default_rng(0).choice(width, most_columns, replace=False))
    step = rows_a_block(matrix)
    if isinstance(matrix, np.ndarray):
        whole = isinstance(columns, slice)
        return np.asarray(matrix[rows] if whole else matrix[np.ix_(rows, columns)], np.float64)
    borders = np.diff(rows // step) > 0
    if isinstance(getattr(matrix, "source", None), MappedSource):  # seeking is free
        borders |= np.diff(rows) > 1
    groups = np.split(rows, np.flatnonzero(borders) + 1)
    parts = [matrix[g[0] : g[-1] + 1][:, columns][g - g[0]] for g in groups]
    return np.concatenate(parts, dtype=np.float64)


def in_own_order(runs: Sequence[Inputs]) -> list[Inputs]:
    """The longest runs first, and those of one length in an order that their content gives."""

    def place(run: Inputs) -> tuple[int, bytes]:
        head = read_rows(run.response, valid_rows(run)[:_TELLING_ROWS], _TELLING_COLUMNS)
        rises = head[1:] > head[:-1]  # whatever the offset, the scale and the dtype
        return -run.count, hashlib.sha256(rises.tobytes()).digest()

    return sorted(runs, key=place)


def about_mean(values: Values) -> Values:
    """Columns less their means: exactly zero in one that is constant, or anywhere not finite."""
    values = np.where(np.isfinite(values).all(axis=0), values, 0)
    values -= values[0].copy()
    return np.asarray(values - values.mean(axis=0))
